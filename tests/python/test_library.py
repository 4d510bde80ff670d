"""The shared library as another program meets it."""

import re
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parents[2]


def test_the_shared_library_exports_exactly_what_the_header_declares(build):
    command = ["nm", "--dynamic", "--defined-only", "--just-symbols", build / "libkeel.so"]
    exported = set(subprocess.check_output(command, text=True).split())
    header = (ROOT / "include/keel.h").read_text()
    declared = set(re.findall(r"^KEEL_API [^(]*\b(keel_\w+)\(", header, re.MULTILINE))
    assert "keel_engine_submit" in declared
    assert exported == declared


def test_the_example_continues_a_text_as_transformers_does(build, smollm2):
    prompt = "The three primary colors are"
    output = subprocess.check_output([build / "examples/generate", smollm2, prompt], text=True)

    tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm2)
    generated = tokenizer.encode(output.removesuffix("\n"))
    assert len(generated) == 32
    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer.encode(prompt) + generated[:-1]])).logits[0]
    assert logits[-32:].argmax(-1).tolist() == generated


def test_the_example_reports_a_missing_model(build, tmp_path):
    command = [build / "examples/generate", tmp_path / "absent", "Hi"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "absent" in result.stderr
