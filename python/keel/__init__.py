"""LLM inference whose answers do not drift. docs/python.md is the guide.

>>> llm = keel.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> llm.generate("The three primary colors are", max_tokens=8, temperature=0).text
"""

from keel._errors import (
    DeviceError,
    InvalidArgumentError,
    KeelError,
    ModelFileError,
    NotFiniteError,
    OutOfMemoryError,
    UnsupportedError,
)
from keel._llm import LLM
from keel._options import ChatOptions, GenerateOptions
from keel._results import Choice, Generation, Scores

__all__ = [
    "LLM",
    "ChatOptions",
    "Choice",
    "DeviceError",
    "GenerateOptions",
    "Generation",
    "InvalidArgumentError",
    "KeelError",
    "ModelFileError",
    "NotFiniteError",
    "OutOfMemoryError",
    "Scores",
    "UnsupportedError",
]
