"""scripts/oracle.py, and the verdicts and differences that rest on it."""

import hashlib
import runpy
import shlex
import shutil
from pathlib import Path

import gguf_checkpoints
import pytest
import torch
import transformers
from gate_files import (
    ENGINE,
    QWEN3,
    REQUESTS,
    TOKENS,
    check,
    diff,
    faulty_build,
    load_weights,
    paired,
    read_json,
    record,
    save_weights,
    suggested_oracle,
    token_lines,
    trace,
    write_checkpoint,
    write_json,
    write_lines,
    write_npy_layout,
)
from program import batch, keel
from test_accuracy import HYBRID_EXPERTS, randomize

MAIN = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "oracle.py"))["main"]
IDS = ",".join(map(str, TOKENS))


def run_oracle(*arguments):
    """Gives the file that it wrote."""
    MAIN(list(map(str, arguments)))
    return arguments[-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("oracle") / "model")


@pytest.fixture(scope="module")
def anchor(build, model):
    record(build, model, model.parent / "anchor.json")
    return model.parent / "anchor.json"


@pytest.fixture(scope="module")
def oracle(model, anchor):
    return run_oracle("score", model, anchor, model.parent / "oracle.json")


@pytest.fixture(scope="module")
def oracle_trace(model):
    return run_oracle("trace", model, "--token-ids", IDS, "-o", model.parent / "oracle.npz")


def with_wrong_base(folder):
    return write_checkpoint(folder, rope_parameters={"rope_type": "default", "rope_theta": 1e5})


def with_swapped_weights(folder):
    weights = load_weights(write_checkpoint(folder))
    gate, up = (f"model.layers.1.mlp.{name}_proj.weight" for name in ["gate", "up"])
    save_weights(folder, weights | {gate: weights[up], up: weights[gate]})
    return folder


# ---- keel gate check ----


def test_keel_agrees_with_the_oracle(build, model, anchor, oracle):
    report = check(build, model, anchor, "pass", "--oracle", oracle)
    assert all(0 < case["oracle_error"] < 0.01 for case in report["cases"])


def test_a_wrong_token_is_the_anchors_fault_even_within_a_near_tie(build, model, anchor, tmp_path):
    document, lines = read_json(anchor), token_lines(anchor)
    runner_up = document["cases"][1]["top_logprobs"][9][1][0]
    lines[1]["token_ids"][9] = document["cases"][1]["token_ids"][9] = runner_up
    for path in [
        write_json(tmp_path / "anchor.json", document),
        write_lines(tmp_path / "tokens.jsonl", lines),
        write_npy_layout(tmp_path, lines),
    ]:
        oracle = run_oracle("score", model, path, path.with_suffix(".oracle"))
        report = check(build, model, path, "anchor", "--oracle", oracle, "--near-tie", 100)
        assert "case 1, position 9" in report["evidence"]
    # The reference has a vote too.
    check(build, model, path, "inconclusive", "--oracle", oracle, "--reference-cases", 0)


def with_a_tie(build, model, anchor, folder, last_token_shift):
    """Tokens with Keel's runner-up at position 1, and an oracle that puts it first. Gives the
    arguments of `check` that follow the verdict too."""
    case = read_json(anchor)["cases"][0]
    (_, high), (second, low) = case["top_logprobs"][1][:2]
    start = [case["token_ids"][0], second]
    request = {"prompt": case["prompt"] + start, "max_tokens": 10, "return_token_ids": True}
    (answer,) = batch(build, model, [request], "--temperature", 0, *ENGINE)
    tokens = start + answer["choices"][0]["token_ids"]
    tokens[-1] += last_token_shift
    path = write_lines(folder / "tokens.jsonl", [{"prompt": case["prompt"], "token_ids": tokens}])
    document = read_json(run_oracle("score", model, path, folder / "oracle.json"))
    for scored in document["cases"]:
        put_runner_up_first(scored["top_logprobs"][1])
    margin = (high - low) * 1.01
    oracle = write_json(folder / "oracle.json", document)
    return path, ["--oracle", oracle, "--tolerance", margin, "--near-tie", margin]


def put_runner_up_first(top):
    top[0][0], top[1][0] = top[1][0], top[0][0]


def test_a_near_tie_alone_leaves_the_anchor_standing(build, model, anchor, tmp_path):
    path, flags = with_a_tie(build, model, anchor, tmp_path, last_token_shift=0)
    check(build, model, path, "near-tie", *flags)
    advice = check(build, model, path, "inconclusive", *flags, "--near-tie", 0)["next"]
    assert ("--near-tie" in advice, "--tolerance" in advice) == (True, False)


def test_a_near_tie_does_not_hide_a_later_wrong_token(build, model, anchor, tmp_path):
    path, flags = with_a_tie(build, model, anchor, tmp_path, last_token_shift=1)
    for more in [], ["--near-tie", 100]:
        assert "position 11" in check(build, model, path, "anchor", *flags, *more)["evidence"]

    # Keel and the oracle need not agree on what the token should have been.
    document = read_json(tmp_path / "oracle.json")
    put_runner_up_first(document["cases"][0]["top_logprobs"][11])
    write_json(tmp_path / "oracle.json", document)
    check(build, model, path, "anchor", *flags, "--tolerance", 100)


def test_the_reference_votes_on_a_later_gap_too(build, model, anchor, tmp_path, monkeypatch):
    path, flags = with_a_tie(build, model, anchor, tmp_path, last_token_shift=1)
    monkeypatch.setenv("KEEL_FAULT", "late")
    departure = check(faulty_build(build, model), model, path, "execution", *flags)["departure"]
    assert (departure["position"], departure["op"]["name"]) == (9, "layers.0.attn.attend")


def test_the_gaps_of_a_sampled_anchor_do_not_outvote_it(build, model, tmp_path):
    path = tmp_path / "anchor.json"
    record(build, model, path, requests=[REQUESTS[0] | {"temperature": 2, "seed": 1}])
    oracle = run_oracle("score", model, path, tmp_path / "oracle.json")
    document = read_json(path)
    document["cases"][0]["logits_hashes"][0] = "f" * 16
    report = check(build, model, write_json(path, document), "inconclusive", "--oracle", oracle)
    assert report["cases"][0]["gaps"]


def test_wrong_logprobs_are_the_anchors_fault_but_a_hash_alone_is_undecided(
    build, model, anchor, oracle, tmp_path
):
    document = read_json(anchor)
    document["cases"][0]["logits_hashes"][2] = "f" * 16
    path = write_json(tmp_path / "anchor.json", document)
    assert "scalar" in check(build, model, path, "inconclusive", "--oracle", oracle)["next"]
    document["cases"][0]["top_logprobs"][2][3][1] -= 0.2
    check(build, model, write_json(path, document), "anchor", "--oracle", oracle)


def test_keel_misreading_a_model_is_execution(build, anchor, oracle, tmp_path):
    """The oracle's hashes are forged, so that Keel seems to read its files with a wrong base."""
    misread = with_wrong_base(tmp_path / "misread")
    record(build, misread, tmp_path / "own.json")
    check(build, misread, tmp_path / "own.json", "artifact", "--oracle", oracle)
    hashes = read_json(tmp_path / "own.json")["model"]
    forged = write_json(tmp_path / "oracle.json", read_json(oracle) | {"model": hashes})
    report = check(build, misread, tmp_path / "own.json", "execution", "--oracle", forged)
    assert "oracle.py trace" in report["next"]


def test_an_oracle_that_lacks_a_case_or_is_cut_short(build, model, anchor, oracle, tmp_path):
    document = read_json(oracle)
    path = write_json(tmp_path / "oracle.json", document | {"cases": document["cases"][:2]})
    assert "case 2" in check(build, model, anchor, "inconclusive", "--oracle", path)["evidence"]
    path.write_bytes(oracle.read_bytes()[:-500])
    result = keel(build, "gate", "check", model, anchor, "--oracle", path, status=2)
    assert "cut short" in result.stderr


def test_the_commands_that_it_suggests_run_beside_earlier_files(
    build, model, anchor, oracle, tmp_path, monkeypatch
):
    def follow(advice):
        for program, *arguments in map(shlex.split, advice.splitlines()[1:]):
            if program == "keel":
                keel(build, *arguments)
            else:
                written = run_oracle(*arguments[1:])
        return written

    monkeypatch.chdir(tmp_path)
    document = read_json(oracle)
    path = write_json(tmp_path / "oracle.json", document | {"cases": document["cases"][:2]})
    (tmp_path / "oracle.npz").touch()
    advice = check(build, model, anchor, "inconclusive", "--oracle", path)["next"]
    written = follow(advice)
    assert f"--oracle {written}:" in advice
    follow(check(build, model, anchor, "execution", "--oracle", written, "--tolerance", 0)["next"])


def test_it_gives_the_oracle_a_gguf_file_and_not_its_folder(build, shelf, tmp_path):
    (tmp_path / "folder").mkdir()
    shutil.copy(shelf.tiny_gguf("llama"), tmp_path / "folder/model.gguf")
    command = suggested_oracle(build, tmp_path / "folder", tmp_path)
    assert command[2:4] == ["score", str(tmp_path / "folder/model.gguf")]


def test_receipts_pair_on_what_only_the_oracle_shows(build, model, anchor, oracle, tmp_path):
    def receipt(verdict, document):
        path, kept = write_json(tmp_path / "oracle.json", document), tmp_path / f"{verdict}.json"
        check(build, model, anchor, verdict, "--oracle", path, "--receipt", kept)
        return kept

    def not_passing(baseline, candidate, status):
        results = paired(build, baseline, candidate, status)
        return {name: result for name, result in results.items() if result != "pass"}

    document = read_json(oracle)
    good = receipt("pass", document)
    other = receipt("artifact", document | {"model": document["model"] | {"config": "0" * 64}})
    document["cases"][2]["top_logprobs"][5][0][1] -= 0.2
    departing = receipt("execution", document)
    names = ["anchor case 2", "page-boundary case 2", "verdict"]
    assert not_passing(good, departing, 1) == dict.fromkeys(names, "new failure")
    assert not_passing(departing, good, 0) == dict.fromkeys(names, "fixed")
    assert not_passing(good, other, 1) == {"verdict": "new failure"}
    assert not_passing(other, other, 0) == {"verdict": "same failure"}


# ---- keel gate replace ----


def test_the_oracle_takes_a_folder_and_refuses_a_later_anchor(model, anchor, tmp_path, capsys):
    write_npy_layout(tmp_path, token_lines(anchor))
    scored = run_oracle("score", model, tmp_path, tmp_path / "oracle.json")
    assert token_lines(scored) == token_lines(anchor)
    later = write_json(tmp_path / "later.json", read_json(anchor) | {"version": 2})
    with pytest.raises(SystemExit):
        run_oracle("score", model, later, tmp_path / "later.oracle")
    assert "from a later release" in capsys.readouterr().err


def test_replace_needs_a_reason_and_an_oracle_that_agrees(build, model, anchor, oracle, tmp_path):
    path = tmp_path / "anchor.json"
    path.write_bytes(anchor.read_bytes())
    wrong = read_json(oracle)
    wrong["cases"][2]["top_logprobs"][5][0][1] -= 0.2
    wrong = write_json(tmp_path / "wrong.json", wrong)
    other = write_lines(tmp_path / "other.jsonl", [{"prompt": [1, 2]}])
    changed = with_wrong_base(tmp_path / "changed")
    for arguments, status, message in [
        ([model, path, "--oracle", oracle], 2, "--reason"),
        ([model, path, "--oracle", oracle, "--reason", " "], 2, "--reason"),
        ([model, path, "--reason", "why"], 2, "--oracle"),
        ([model, path, "--reason", "why", "--oracle", wrong], 1, "case 2, position 5"),
        ([model, other, path, "--reason", "why", "--oracle", oracle], 1, "has not scored"),
        ([changed, path, "--reason", "why", "--oracle", oracle], 1, "config"),
    ]:
        assert message in keel(build, "gate", "replace", *arguments, *ENGINE, status=status).stderr
        assert path.read_bytes() == anchor.read_bytes()


def test_replace_keeps_the_history(build, model, anchor, tmp_path):
    document = read_json(anchor)
    document["cases"][0]["token_ids"][3] += 1
    path = write_json(tmp_path / "anchor.json", document)
    oracle = run_oracle("score", model, path, tmp_path / "oracle.json")
    history = []
    for reason, prompts in ("a typo", []), ("fewer", [write_lines(tmp_path / "p", REQUESTS[:1])]):
        history.append((hashlib.sha256(path.read_bytes()).hexdigest(), reason))
        flags = ["--reason", reason, "--oracle", oracle, *ENGINE]
        keel(build, "gate", "replace", model, *prompts, path, *flags)
        check(build, model, path, "pass")
    assert [(each["sha256"], each["reason"]) for each in read_json(path)["replaces"]] == history
    assert token_lines(path) == token_lines(anchor)[:1]


# ---- Traces ----


def test_the_oracle_has_every_op_of_keels(build, model, oracle_trace, tmp_path):
    ops = trace(build, model, "--device", "cpu", "-o", tmp_path / "keel.npz")["ops"]
    assert diff(build, tmp_path / "keel.npz", oracle_trace, status=0)["compared"] == len(ops)


@pytest.mark.parametrize(
    ("plant", "op", "position"),
    [(with_wrong_base, "layers.0.attn.q_rope", 1), (with_swapped_weights, "layers.1.mlp.gate", 7)],
)
def test_a_trace_points_at_the_planted_fault(build, oracle_trace, tmp_path, plant, op, position):
    trace(build, plant(tmp_path / "planted"), "--device", "cpu", "-o", tmp_path / "keel.npz")
    first = diff(build, tmp_path / "keel.npz", oracle_trace, status=1)["first_difference"]
    assert first["op"] == op
    assert first["position"] <= position


def test_a_hybrid_with_experts_in_shards(build, tmp_path):
    torch.manual_seed(0)
    settings = {key: QWEN3[key] for key in QWEN3 if key not in ("model_type", "rope_parameters")}
    config = transformers.AutoConfig.for_model("qwen3_5_moe_text", **settings | HYBRID_EXPERTS)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    randomize(model)
    folder = tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="200KB")
    trace(build, folder, "--device", "cpu", "-o", tmp_path / "keel.npz")
    theirs = run_oracle("trace", folder, "--token-ids", IDS, "-o", tmp_path / "oracle.npz")
    # The embedding and the head, two DeltaNet blocks, one of attention, and three of experts.
    shared_ops = 2 + 2 * 7 + 9 + 3 * 7
    assert diff(build, tmp_path / "keel.npz", theirs, status=0)["compared"] == shared_ops
    record(build, folder, tmp_path / "anchor.json")
    oracle = run_oracle("score", folder, tmp_path / "anchor.json", tmp_path / "oracle.json")
    check(build, folder, tmp_path / "anchor.json", "pass", "--oracle", oracle)


# ---- GGUF, which transformers reads only with accelerate ----


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(gguf_checkpoints.CASES.keys() - {"wide"}))
def test_keel_agrees_with_the_oracle_on_a_gguf(build, shelf, tmp_path, name):
    model = shelf.tiny_gguf(name)
    record(build, model, tmp_path / "anchor.json", requests=REQUESTS[:1])
    oracle = run_oracle("score", model, tmp_path / "anchor.json", tmp_path / "oracle.json")
    check(build, model, tmp_path / "anchor.json", "pass", "--oracle", oracle, "--tolerance", 0.01)
    trace(build, model, "--device", "cpu", "-o", tmp_path / "keel.npz")
    theirs = run_oracle("trace", model, "--token-ids", IDS, "-o", tmp_path / "oracle.npz")
    diff(build, tmp_path / "keel.npz", theirs, status=0)


@pytest.mark.slow
def test_the_oracle_refuses_a_part_of_a_model(shelf, llama_cpp, anchor, tmp_path, capsys):
    parts = llama_cpp.split(shelf.tiny_gguf("llama"), tmp_path / "m", "--split-max-tensors", 20)
    with pytest.raises(SystemExit):
        run_oracle("score", parts[0], anchor, tmp_path / "oracle.json")
    assert "merge" in capsys.readouterr().err


@pytest.mark.slow
def test_the_committed_anchor_agrees_with_the_oracle(build, smollm2, tmp_path):
    anchor = Path(__file__).parents[1] / "anchors" / "smollm2-portable.json"
    oracle = run_oracle("score", smollm2, anchor, tmp_path / "oracle.json")
    check(build, smollm2, anchor, "pass", "--oracle", oracle)
