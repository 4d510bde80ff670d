"""keel gate gives the right verdict for each planted fault. test_oracle.py has those that need
transformers."""

import hashlib
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from gate_files import (
    ENGINE,
    REQUESTS,
    check,
    diff,
    faulty_build,
    first_differences,
    load_weights,
    paired,
    read_json,
    record,
    save_weights,
    suggested_oracle,
    token_lines,
    write_checkpoint,
    write_json,
    write_lines,
    write_npy_layout,
)
from hip_double import use_double
from program import batch, keel, user, write_scripted_model

COMMITTED = Path(__file__).parents[1] / "anchors" / "smollm2-portable.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gate") / "model")


@pytest.fixture(scope="module")
def anchor(build, model):
    """Recorded on the reference: one anchor serves every device of a profile."""
    record(build, model, model.parent / "anchor.json", "--device", "cpu", "--cpu-isa", "scalar")
    return model.parent / "anchor.json"


@pytest.fixture
def faulty(build, model):
    return faulty_build(build, model)


def test_smollm2_gives_the_committed_anchor(build, smollm2):
    check(build, smollm2, COMMITTED, "pass", "--reference-cases", 1)


def test_an_anchor_holds_what_keel_batch_gives(build, model, anchor):
    asked = {"temperature": 0, "logprobs": 5, "return_token_ids": True}
    answers = batch(build, model, [request | asked for request in REQUESTS], *ENGINE)
    document = read_json(anchor)
    for case, answer in zip(document["cases"], answers, strict=True):
        (choice,) = answer["choices"]
        assert case["token_ids"] == choice["token_ids"]
        tops = [
            {f"token_id:{token}": value for token, value in top} for top in case["top_logprobs"]
        ]
        assert tops == choice["logprobs"]["top_logprobs"]
        assert len(set(case["logits_hashes"])) == 12
    weights = hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()
    assert document["model"]["weights"] == weights


def test_pass_runs_the_cases_and_then_the_page_boundaries(build, model, anchor):
    cases = check(build, model, anchor, "pass")["cases"]
    runs = [(run, index) for run in ["anchor", "page-boundary"] for index in range(3)]
    assert [(case["run"], case["case"]) for case in cases] == runs
    assert all(case["first_difference"] is None and case["pages"] > 1 for case in cases)


def test_every_kind_of_request_replays(build, scripted, tmp_path):
    requests = [
        {"messages": user("hi")},
        {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", "stop": "END"}},
        {
            "prompt": ["h", "i"],
            "n": 2,
            "temperature": 2,
            "seed": [1, str(2**64 - 2)],
            "max_tokens": 4,
        },
        {"prompt": "k", "temperature": 1.5, "repetition_penalty": 1.2, "max_tokens": 4},
    ]
    record(build, scripted, tmp_path / "anchor.json", requests=requests)
    ids = [{**each.get("body", each), "return_token_ids": True} for each in requests]
    answers = batch(build, scripted, ids, "--temperature", 0, "--seed", 0, *ENGINE)
    expected = [choice["token_ids"] for answer in answers for choice in answer["choices"]]
    assert [line["token_ids"] for line in token_lines(tmp_path / "anchor.json")] == expected
    assert len(check(build, scripted, tmp_path / "anchor.json", "pass")["cases"]) == 14


def test_record_never_overwrites_and_writes_nothing_on_bad_input(build, model, anchor, tmp_path):
    before = anchor.read_bytes()
    assert "will not be overwritten" in record(build, model, anchor, status=2).stderr
    assert anchor.read_bytes() == before
    for requests, message in [
        ([], "no requests"),
        ([REQUESTS[0], {"prompt": [1], "top_p": 7}], "line 2: top_p"),
        ([{"prompt": [1], "max_tokens": 0}], "max_tokens is 0"),
        ([REQUESTS[0], {"prompt": [1] * 100}], "case 1"),
    ]:
        result = record(build, model, tmp_path / "new.json", requests=requests, status=2)
        assert message in result.stderr
        assert [path.name for path in tmp_path.iterdir()] == ["new.prompts"]


# ---- artifact ----


def test_a_changed_weight(build, anchor, tmp_path):
    changed = write_checkpoint(tmp_path / "changed")
    weights = load_weights(changed)
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] += 1e-3
    save_weights(changed, weights)
    report = check(build, changed, anchor, "artifact")
    assert "weights" in report["evidence"]
    assert "config" not in report["evidence"]
    assert first_differences(report) == [0] * 6

    record(build, changed, tmp_path / "changed.json")
    report = diff(build, anchor, tmp_path / "changed.json", status=1)
    assert not report["same_model"]
    assert all(0 < case["logprob_change"] < 0.01 for case in report["cases"])


def test_the_anchor_of_another_config_tokenizer_or_profile(build, model, anchor, tmp_path):
    other = write_checkpoint(tmp_path / "other", rms_norm_eps=1e-5)
    assert "config" in check(build, other, anchor, "artifact")["evidence"]
    later = write_json(tmp_path / "later.json", read_json(anchor) | {"numerics_version": 99})
    assert "portable v99" in check(build, model, later, "artifact")["evidence"]
    report = check(build, model, anchor, "artifact", "--device", "cpu", "--numerics", "hopper")
    assert "--numerics portable" in report["next"]

    scripted = write_scripted_model(tmp_path / "scripted")
    record(build, scripted, tmp_path / "scripted.json", requests=[{"prompt": "a"}])
    (scripted / "chat_template.jinja").write_text("{{ messages }}")
    assert "tokenizer" in check(build, scripted, tmp_path / "scripted.json", "artifact")["evidence"]


def test_tokens_of_a_larger_vocabulary(build, model, anchor, tmp_path):
    lines = [{"prompt": [1, 12522], "token_ids": [3]}, *token_lines(anchor)]
    report = check(build, model, write_lines(tmp_path / "tokens.jsonl", lines), "artifact")
    assert "12522" in report["evidence"]
    assert first_differences(report) == [0, None, None, None] * 2


# ---- Another engine's tokens ----


def test_tokens_pass_as_json_lines_and_in_the_npy_layout(build, model, anchor, tmp_path):
    lines = token_lines(anchor)
    check(build, model, write_lines(tmp_path / "tokens.jsonl", lines), "pass")
    check(build, model, write_npy_layout(tmp_path, lines), "pass")
    (tmp_path / "p1_prompt.i32").unlink()
    assert "p1_prompt.i32" in keel(build, "gate", "check", model, tmp_path, status=2).stderr


def test_a_runner_up_is_a_near_tie_up_to_the_threshold(build, model, anchor, tmp_path):
    (best, high), (second, low) = read_json(anchor)["cases"][1]["top_logprobs"][4][:2]
    lines = token_lines(anchor)
    start = lines[1]["token_ids"][:4] + [second]
    request = {"prompt": lines[1]["prompt"] + start, "max_tokens": 5, "return_token_ids": True}
    (answer,) = batch(build, model, [request], "--temperature", 0, *ENGINE)
    lines[1]["token_ids"] = start + answer["choices"][0]["token_ids"]
    path, gap = write_lines(tmp_path / "tokens.jsonl", lines), high - low

    report = check(build, model, path, "near-tie", "--near-tie", gap * 1.01)
    assert first_differences(report) == [None, 4, None] * 2
    expected = {"position": 4, "token": second, "best": best, "nats": pytest.approx(gap, abs=1e-6)}
    assert report["cases"][1]["gaps"] == [expected]
    assert "reference" not in report["evidence"]
    flags = ["--near-tie", gap * 1.01, "--reference-cases", 0]
    assert "reference has not run 1 of" in check(build, model, path, "near-tie", *flags)["evidence"]
    report = check(build, model, path, "inconclusive", "--near-tie", gap * 0.99)
    assert "oracle.py score" in report["next"]

    # A gap after the first difference counts too.
    lines[1]["token_ids"][-1] += 1
    report = check(build, model, write_lines(path, lines), "inconclusive", "--near-tie", gap * 1.01)
    assert [each["position"] for each in report["cases"][1]["gaps"]] == [4, 9]


# ---- inconclusive ----


def test_a_wrong_token_in_keels_anchor_is_never_a_near_tie(build, model, anchor, tmp_path):
    document = read_json(anchor)
    document["cases"][0]["token_ids"][9] += 1
    document["cases"][2]["logits_hashes"][3] = "0" * 16
    path = write_json(tmp_path / "it's wrong.json", document)
    report = check(build, model, path, "inconclusive", "--near-tie", 100)
    assert first_differences(report) == [9, None, 3] * 2
    assert [case["tokens"] for case in report["cases"]] == [12] * 6
    assert [case["reference"] for case in report["cases"][:3]] == ["agrees", None, "agrees"]
    assert "/it'\\''s wrong.json' oracle.json" in report["next"]
    report = check(build, model, path, "inconclusive", "--reference-cases", 1)
    assert "--reference-cases" in report["next"]


def test_it_names_the_script_that_came_with_it(build, model, tmp_path, monkeypatch):
    prefix = tmp_path / "a prefix"
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(build / "keel", prefix / "bin")
    monkeypatch.chdir(tmp_path)
    assert suggested_oracle(prefix / "bin", model, tmp_path)[1] == "KEEL_SOURCE/scripts/oracle.py"
    for script in prefix / "scripts/oracle.py", prefix / "share/keel/scripts/oracle.py":
        script.parent.mkdir(parents=True)
        script.touch()
        assert suggested_oracle(prefix / "bin", model, tmp_path)[1] == str(script)
    monkeypatch.chdir(prefix / "share/keel")
    assert suggested_oracle(prefix / "bin", model, tmp_path)[1] == "scripts/oracle.py"


def test_a_context_too_short_for_the_anchor(build, model, anchor):
    for length in 7, 12:
        report = check(build, model, anchor, "inconclusive", "--max-model-len", length)
        assert "--max-model-len" in report["next"]


# ---- execution ----


@pytest.mark.parametrize(
    ("fault", "op", "run"),
    [
        ("imprecise", "layers.0.mlp.swiglu", "anchor"),
        ("head_norm", "layers.0.attn.q_norm", "anchor"),
        ("nan", "layers.0.mlp.swiglu", "anchor"),
        ("page", "layers.0.attn.attend", "page-boundary"),
        ("sample", "sample", "anchor"),
    ],
)
def test_a_faulty_kernel_is_named(faulty, model, anchor, monkeypatch, fault, op, run):
    monkeypatch.setenv("KEEL_FAULT", fault)
    report = check(faulty, model, anchor, "execution")
    assert (report["departure"]["op"]["name"], report["departure"]["run"]) == (op, run)
    assert op in report["evidence"]
    assert ("not finite" in report["evidence"]) == (fault == "nan")
    assert first_differences(report)[3:] == [0, 0, 0]


def test_the_commands_that_it_suggests_show_the_values(
    faulty, model, anchor, tmp_path, monkeypatch
):
    monkeypatch.setenv("KEEL_FAULT", "page")
    monkeypatch.chdir(tmp_path)
    _, *commands = map(shlex.split, check(faulty, model, anchor, "execution")["next"].splitlines())
    for (_, *arguments), status in zip(commands, [0, 0, 1], strict=True):
        text = keel(faulty, *arguments, status=status).stdout
    assert "First difference: layers.0.attn.attend" in text


def test_a_faulty_kernel_outranks_a_near_tie(faulty, model, anchor, tmp_path, monkeypatch):
    path = write_lines(tmp_path / "tokens.jsonl", token_lines(anchor))
    check(faulty, model, path, "pass")
    for fault, flags in [("head_norm", []), ("page", ["--reference-cases", 0])]:
        monkeypatch.setenv("KEEL_FAULT", fault)
        check(faulty, model, path, "execution", "--near-tie", 100, *flags)


def test_a_gpu_that_fails_its_start_up_check(build, model, anchor, tmp_path, monkeypatch):
    use_double(build, monkeypatch, wrong="portable_thin")
    receipt = tmp_path / "receipt.json"
    report = check(build, model, anchor, "execution", "--device", "rocm", "--receipt", receipt)
    assert "the op layers.0." in report["evidence"]
    assert first_differences(report) == [0] * 6
    assert read_json(receipt)["outcome"]["verdict"] == "execution"
    other = write_checkpoint(tmp_path / "other", rms_norm_eps=1e-5)
    check(build, other, anchor, "artifact", "--device", "rocm")

    report = check(build, model, anchor, "pass", "--device", "auto", "--receipt", receipt)
    assert report["runtime"]["device"] == "cpu"
    assert "failed its start-up check" in report["notice"]
    assert read_json(receipt)["notices"] == [report["notice"]]
    text = keel(build, "gate", "check", model, anchor, *ENGINE, "--device", "auto").stdout
    assert report["notice"] in text


def test_a_nan_in_a_weight(build, anchor, tmp_path):
    broken = write_checkpoint(tmp_path / "broken")
    weights = load_weights(broken)
    weights["model.layers.1.mlp.down_proj.weight"][2, 2] = np.nan
    save_weights(broken, weights)
    check(build, broken, anchor, "artifact")
    path = write_lines(tmp_path / "tokens.jsonl", token_lines(anchor))
    report = check(build, broken, path, "execution", "--near-tie", 1e30)
    assert report["departure"]["op"]["weight"] == "model.layers.1.mlp.down_proj.weight"
    assert "NaN" in record(build, broken, tmp_path / "new.json", status=1).stderr
    assert not (tmp_path / "new.json").exists()


# ---- Evidence ----


def test_a_damaged_anchor_gets_no_verdict(build, model, anchor, tmp_path):
    whole, document = anchor.read_text(), read_json(anchor)
    case = document["cases"][0]
    for text, message in [
        (whole[: len(whole) // 2], "cut short"),
        (json.dumps(document | {"cases": []}), "no cases"),
        (json.dumps(document | {"version": 2}), "upgrade Keel"),
        (json.dumps(document | {"cases": [case | {"token_ids": [1]}]}), "1 tokens and 12"),
        (json.dumps(document | {"cases": [case | {"logits_hashes": []}]}), "position 0 lacks"),
        (json.dumps(document | {"cases": [case | {"logprobs": [np.nan] * 12}]}), "not a valid"),
    ]:
        (tmp_path / "bad.json").write_text(text)
        result = keel(build, "gate", "check", model, tmp_path / "bad.json", "--json", status=2)
        assert (message in result.stderr, result.stdout) == (True, ""), result.stderr


def test_receipts_pair_and_notice_a_cut_short_anchor(build, model, anchor, tmp_path):
    lines = token_lines(anchor)
    good, bad = tmp_path / "good.json", tmp_path / "bad.json"
    path = write_lines(tmp_path / "tokens.jsonl", lines)
    check(build, model, path, "pass", "--receipt", good, "--lock", tmp_path / "lock")
    assert sum(json.loads(good.read_text())["kernels"].values()) > 0
    keel(build, "gate", "verify", good)
    write_lines(path, lines[:2])
    assert "tokens.jsonl" in keel(build, "gate", "verify", good, status=1).stdout

    lines[1]["token_ids"][2] += 1
    check(build, model, write_lines(path, lines), "inconclusive", "--receipt", bad)
    assert "anchor case 1" in keel(build, "diff", good, bad, status=1).stdout


def test_a_near_tie_is_no_failure_in_a_receipt(build, model, anchor, tmp_path):
    lines, path = token_lines(anchor), tmp_path / "tokens.jsonl"
    exact, tied, wrong = (tmp_path / f"{name}.json" for name in ["exact", "tied", "wrong"])
    (_, high), (second, low) = read_json(anchor)["cases"][0]["top_logprobs"][-1][:2]
    flags = ["--near-tie", (high - low) * 1.01, "--receipt"]
    check(build, model, write_lines(path, lines), "pass", *flags, exact)
    lines[0]["token_ids"][-1] = second
    check(build, model, write_lines(path, lines), "near-tie", *flags, tied)
    assert set(paired(build, exact, tied, status=0).values()) == {"pass"}

    lines[1]["token_ids"][2] += 1
    check(build, model, write_lines(path, lines), "inconclusive", *flags, wrong)
    failed = [name for name, result in paired(build, tied, wrong, 1).items() if result != "pass"]
    assert failed == ["anchor case 1", "page-boundary case 1", "verdict"]
