"""Fixtures that every Python test may use."""

import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
import vocabularies
from gguf_files import Shelf
from huggingface_hub import snapshot_download
from llama_cpp import LlamaCpp
from program import write_scripted_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILD = Path(os.environ.get("KEEL_BUILD", Path(__file__).parents[2] / "build")).resolve()
sys.path.insert(0, str(BUILD / "python"))  # the Python package, over that build


@pytest.fixture(scope="session")
def build() -> Path:
    """The build folder under test."""
    return BUILD


@pytest.fixture(scope="session")
def smollm2() -> Path:
    """The folder of the one real checkpoint that the tests run."""
    patterns = ["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
    return Path(snapshot_download(SMOLLM2, allow_patterns=patterns))


@pytest.fixture(scope="session")
def vocabulary(build: Path, smollm2: Path) -> Callable[[str], Path]:
    """Gives the folder of a real tokenizer: "smollm2", or a name in vocabularies.RECIPES."""
    cache = build / "vocabularies"
    return lambda name: smollm2 if name == "smollm2" else vocabularies.folder(name, cache)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory) -> Path:
    """A tiny model with a tokenizer and a template, whose greedy replies program.py lists."""
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def attentive(tmp_path_factory) -> Path:
    """The scripted model, with a long context and logits that depend on all of it."""
    from serving import write_attentive_model  # importing the official client takes a second

    return write_attentive_model(tmp_path_factory.mktemp("attentive"))


@pytest.fixture(scope="session")
def workbench(build: Path, tmp_path_factory: pytest.TempPathFactory):
    """Keel's chat templates beside those of transformers."""
    from libkeel_chat import Workbench  # importing transformers takes seconds

    return Workbench(build, tmp_path_factory.mktemp("workbench"))


@pytest.fixture(scope="session")
def llama_cpp() -> LlamaCpp:
    """conda-forge's llama.cpp, installed on first use. Its programs are in `folder`."""
    return LlamaCpp.install()


@pytest.fixture(scope="session")
def shelf(build: Path) -> Shelf:
    """Makes GGUF files of checkpoints, and keeps them between runs."""
    return Shelf.open(build)


@pytest.fixture(scope="session")
def smollm2_gguf(shelf: Shelf, smollm2: Path) -> Callable[[str], Path]:
    """Gives SmolLM2 as a GGUF file in "BF16", "F16" or a mix such as "Q8_0" or "Q4_K_M"."""
    return lambda kind: shelf.gguf("smollm2", smollm2, kind, "smollm")


@pytest.fixture(scope="session")
def small_vocabulary(build: Path, tmp_path_factory: pytest.TempPathFactory):
    """A tokenizer for testing grammars."""
    from small_vocabulary import SmallVocabulary

    return SmallVocabulary(build, tmp_path_factory.mktemp("small_vocabulary"))


@pytest.fixture
def ctrl_c():
    """Interrupts the tests' own process, even if that started in the background."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, usual)
