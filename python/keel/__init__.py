"""LLM inference whose answers do not drift. docs/python.md is the guide.

>>> llm = keel.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> llm.generate("The three primary colors are", max_tokens=8, temperature=0).text
"""

from typing import TYPE_CHECKING

from keel import _c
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

__version__: str

if not TYPE_CHECKING:  # or a type checker would allow any name

    def __getattr__(name: str) -> str:
        if name != "__version__":
            raise AttributeError(f"module 'keel' has no attribute {name!r}")
        return _c.library().keel_version().decode()
