"""keel probe on Keel itself, its records, and keel diff on two of them."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from hip_double import use_double
from program import ID, VOCABULARY, keel, scripted_logits, write_scripted_model
from safetensors.numpy import load_file, save_file


def probe(build, model, *flags, status=0):
    result = keel(build, "probe", model, "--json", "--threads=1", *flags, status=status)
    return json.loads(result.stdout)


def changed_copy(model, folder, change):
    """A copy of the model, with `change` added to the head's weights for token 9."""
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][9] += change
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_keel_gives_the_same_bits_all_three_ways(build, attentive):
    record = probe(build, attentive, "--lengths", "6,5,6,7", "--exact")
    assert (record["completed"], record["verdict"]) == (True, "identical")
    assert record["microbatches"] == [20, 1, 2, 1]
    assert record["last_rows"] == [5, 10, 16, 23]
    assert [way["way"] for way in record["ways"]] == ["alone", "combined", "microbatched"]
    assert (record["first"], record["graphs"]) == ("alone", True)
    assert len({sample["logits_hash"] for sample in record["samples"]}) == 4


def test_the_order_and_graphs_are_recorded(build, attentive):
    flags = ["--combined-first", "--enforce-eager", "--repeats=1", "--max-num-batched-tokens=16"]
    record = probe(build, attentive, "--lengths=40,3,17", "--exact", *flags)
    assert (record["first"], record["graphs"]) == ("combined", False)
    assert [way["way"] for way in record["ways"]] == ["combined", "alone", "microbatched"]
    assert [way["repeatable"] for way in record["ways"]] == [None] * 3


def test_the_saved_logits_are_the_models(build, scripted, tmp_path):
    path = tmp_path / "record.json"
    printed = probe(build, scripted, "--prompt=a b", "--prompt=c", "--output", path)
    record = json.loads(path.read_text())
    assert record == printed
    assert (record["format"], record["version"]) == ("keel-probe", 1)
    assert record["prompts"] == [[ID[t] for t in ["<s>", *text]] for text in ["▁a▁b", "▁c"]]
    data = (tmp_path / record["logits"]["file"]).read_bytes()
    assert hashlib.sha256(data).hexdigest() == record["logits"]["sha256"]
    last_tokens = [record["prompts"][sample["prompt"]][-1] for sample in record["samples"]]
    logits = np.frombuffer(data, "<f4").reshape(-1, VOCABULARY)
    np.testing.assert_allclose(logits, scripted_logits()[last_tokens], atol=1e-4, equal_nan=False)


def test_a_model_needs_no_tokenizer(build, tmp_path):
    model = write_scripted_model(tmp_path, tokenizer=False)
    assert "identical: " in keel(build, "probe", model).stdout
    assert "needs a model with a tokenizer" in probe(build, model, "--prompt=a", status=2)["error"]


def test_it_says_why_it_passed_over_a_gpu(build, scripted, tmp_path, monkeypatch):
    use_double(build, monkeypatch, wrong="portable_thin")
    flags = ["--lengths=2", "--repeats=1", "--receipt", tmp_path / "a.json"]
    text = keel(build, "probe", scripted, *flags).stdout
    notice = json.loads((tmp_path / "a.probe.json").read_text())["notice"]
    assert "failed its start-up check" in notice
    assert notice in text
    assert json.loads((tmp_path / "a.json").read_text())["notices"] == [notice]


def test_nan_is_corruption_even_when_it_repeats(build, scripted, tmp_path):
    result = keel(build, "probe", changed_copy(scripted, tmp_path / "nan", np.nan), status=1)
    assert "alone, repeat 0, prompt 0: invalid values" in result.stdout
    assert "corruption: Even a prompt alone" in result.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lengths=300"], "the model's context is 256"),
        (["--lengths=2147483647,2147483647"], "more than 65536 tokens"),
        (["--ubatch-size=3"], "at least the number of prompts, 4"),
        (["--numerics=none"], "none"),
        (["--llama-cpp=missing.so"], "cannot read missing.so"),
    ],
)
def test_an_error_replaces_an_earlier_success(build, scripted, tmp_path, flags, cause):
    record, receipt = tmp_path / "a.probe.json", tmp_path / "a.json"
    probe(build, scripted, "--repeats=1", "--output", record)
    assert cause in keel(build, "probe", scripted, *flags, "--receipt", receipt, status=2).stderr
    failed = json.loads(record.read_text())
    assert (failed["completed"], failed["verdict"]) == (False, None)
    assert cause in failed["error"]
    assert json.loads(receipt.read_text())["outcome"]["completed"] is False
    assert "record of a failed probe" in keel(build, "diff", record, record, status=2).stderr


@pytest.mark.parametrize(
    "flags",
    [["--lengths=0"], ["--lengths=1,,2"], ["--lengths=2", "--prompt=a"], ["--prompt=a"] * 17],
)
def test_bad_usage(build, scripted, flags):
    assert "--" in keel(build, "probe", scripted, *flags, status=2).stderr


@pytest.mark.parametrize("flag", ["--output", "--receipt"])
def test_another_kind_of_file_is_not_overwritten(build, scripted, tmp_path, flag):
    path = tmp_path / "notes.json"
    path.write_text('{"mine": 1}')
    assert "not be overwritten" in keel(build, "probe", scripted, flag, path, status=2).stderr
    assert path.read_text() == '{"mine": 1}'


def test_diff_finds_the_first_logit_that_differs(build, scripted, tmp_path):
    a, b, c = (tmp_path / f"{name}.json" for name in "abc")
    prompts = probe(build, scripted, "--output", a)["prompts"]
    probe(build, scripted, "--combined-first", "--repeats=1", "--output", b)
    assert "identical: 0 of 12 paired samples" in keel(build, "diff", a, b).stdout

    probe(build, changed_copy(scripted, tmp_path / "changed", 0.01), "--output", c)
    found = json.loads(keel(build, "diff", a, c, "--json", status=1).stdout)
    assert (found["result"], found["differing"]) == ("drift", 24)
    first = found["first_difference"]
    assert [first[key] for key in ["way", "prompt", "position", "element"]] == ["alone", 0, 5, 9]
    assert first["a"] == pytest.approx(scripted_logits()[prompts[0][-1], 9], abs=1e-4)
    assert first["b"] - first["a"] == pytest.approx(0.01 * VOCABULARY**0.5, abs=1e-4)


def test_diff_refuses_what_it_cannot_compare(build, scripted, tmp_path):
    a, b, logits = tmp_path / "a.json", tmp_path / "b.json", tmp_path / "b.json.f32"
    probe(build, scripted, "--output", a)
    probe(build, scripted, "--lengths=2,3", "--output", b)
    assert "different prompts" in keel(build, "diff", a, b, status=2).stderr
    data = logits.read_bytes()
    logits.write_bytes(data[:-1] + b"\x01")
    assert "does not have the hash" in keel(build, "diff", b, b, status=2).stderr
    logits.write_bytes(data[:-4])
    assert "b.json.f32 is cut short" in keel(build, "diff", b, b, status=2).stderr
    b.write_text(b.read_text()[:500])
    assert "b.json is cut short" in keel(build, "diff", a, b, status=2).stderr
