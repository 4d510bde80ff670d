"""keel trace, and keel diff on traces."""

import json
import re

import numpy as np
import pytest
from gate_files import (
    DEVICE,
    ENGINE,
    TOKENS,
    diff,
    load_weights,
    save_weights,
    trace,
    write_checkpoint,
    write_json,
)
from program import ID, batch, keel

REFERENCE = ["--device", "cpu", "--cpu-isa", "scalar"]
ATTENTION = ["q", "k", "v", "q_norm", "k_norm", "q_rope", "k_rope", "attend", "out"]
MLP = ["gate", "up", "swiglu", "down"]
LAYER = [f"attn.{op}" for op in ATTENTION] + [f"mlp.{op}" for op in MLP]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("trace") / "model")


@pytest.fixture(scope="module")
def saved(build, model):
    """The reference's trace, with its values."""
    trace(build, model, *REFERENCE, "-o", model.parent / "saved.npz")
    return model.parent / "saved.npz"


def load(path):
    arrays = dict(np.load(path))
    return json.loads(arrays.pop("trace").tobytes()), arrays


def save(path, document, arrays):
    np.savez(path, trace=np.frombuffer(json.dumps(document).encode(), np.uint8), **arrays)
    return path


def test_every_op_is_listed_with_its_weight_and_kernel(build, model):
    report = trace(build, model)
    ops = {op["name"]: op for op in report["ops"]}
    layers = [f"layers.{index}.{op}" for index in range(2) for op in LAYER]
    assert [op["name"] for op in report["ops"]] == ["embed", *layers, "lm_head"]
    assert {op["device"] for op in ops.values()} == {DEVICE}
    keys = ops["layers.1.attn.k"]
    assert keys["weight"] == "model.layers.1.self_attn.k_proj.weight"
    assert keys["norm"] == "model.layers.1.input_layernorm.weight"
    assert (keys["stored_type"], keys["computed_type"]) == ("F32", "F32")
    assert (keys["weight_shape"], keys["input_widths"], keys["rows"]) == ([32, 40], [40], 8)
    assert ops["layers.0.attn.q_norm"]["weight"] == "model.layers.0.self_attn.q_norm.weight"
    kernels = [op["kernel"] for op in ops.values()]
    assert {each["kernel"]: each["ops"] for each in report["kernels"]} == {
        kernel: kernels.count(kernel) for kernel in kernels
    }
    assert not any(op["unfused"] for op in ops.values())


def test_the_summary_shows_the_reference_when_it_runs(build, model):
    text = keel(build, "trace", model, "--token-ids", "[1, 2]", *REFERENCE).stdout
    assert re.search(r"^ +15  reference/matmul on cpu$", text, re.MULTILINE)
    assert text.count("(head)") == 1


def test_tracing_changes_no_bit(build, model, tmp_path):
    request = {"prompt": TOKENS, "max_tokens": 1, "return_logits_hash": True}
    expected = batch(build, model, [request], *ENGINE)[0]["choices"][0]["logits_hash"]
    for flags in [], ["-o", tmp_path / "values.npz"], ["--max-num-batched-tokens", 3]:
        (head,) = (op for op in trace(build, model, *flags)["ops"] if op["head"])
        assert head["outputs"][0]["hash"] == expected


def test_numpy_reads_values_that_fit_the_weights(model, saved):
    (document, values), weights = load(saved), load_weights(model)
    assert list(values) == [op["name"] for op in document["ops"]]
    assert np.array_equal(values["embed"], weights["model.embed_tokens.weight"][TOKENS])
    last = values["layers.1.mlp.down"][-1]
    normed = last / np.sqrt(np.mean(last**2) + 1e-6) * weights["model.norm.weight"]
    assert np.abs(values["lm_head"][0] - weights["lm_head.weight"] @ normed).max() < 1e-5


def test_a_device_equals_the_reference_by_values_and_by_hashes(build, model, saved, tmp_path):
    unfused = trace(build, model, "-o", tmp_path / "device.npz")
    fused = trace(build, model, "--max-num-batched-tokens", 3)
    by_values = diff(build, tmp_path / "device.npz", saved, status=0)
    by_hashes = diff(build, write_json(tmp_path / "device.json", fused), saved, status=0)
    assert by_values["tolerance"] == by_hashes["tolerance"] == 0
    assert min(by_values["compared"], by_hashes["compared"]) >= 14
    hidden = {op["name"] for op in fused["ops"] if not op["outputs"][0]["hash"]}
    shown = [op for op in unfused["ops"] if op["name"] in hidden and op["outputs"][0]["hash"]]
    assert all(op["unfused"] for op in shown)


def test_diff_finds_the_op_position_and_element_of_a_changed_weight(build, saved, tmp_path):
    changed = write_checkpoint(tmp_path / "changed")
    weights = load_weights(changed)
    weights["model.layers.1.self_attn.v_proj.weight"][7, 3] += 1e-3
    save_weights(changed, weights)
    hashes = trace(build, changed, *REFERENCE, "-o", tmp_path / "changed.npz")
    first = diff(build, saved, tmp_path / "changed.npz", status=1)["first_difference"]
    assert (first["op"], first["position"], first["element"]) == ("layers.1.attn.v", 0, 7)
    assert first["weight"] == "model.layers.1.self_attn.v_proj.weight"
    a, b = (load(path)[1]["layers.1.attn.v"][0] for path in [saved, tmp_path / "changed.npz"])
    assert list(np.float32(first["values"])) == [a[7], b[7]]
    norm = max(np.linalg.norm(a), np.linalg.norm(b))
    assert first["relative_error"] == pytest.approx(abs(a[7] - b[7]) / norm, rel=1e-4)
    assert diff(build, saved, tmp_path / "changed.npz", "--tolerance", 0.01, status=0)["same"]

    first = diff(build, saved, write_json(tmp_path / "h.json", hashes), status=1)[
        "first_difference"
    ]
    assert (first["op"], first["position"], first["element"]) == ("layers.1.attn.v", 0, None)


def test_an_output_in_bf16_equals_the_rounding_of_one_in_f32(build, model, tmp_path):
    wide = trace(build, model, "--device", "cpu", "--numerics", "hopper", "-o", tmp_path / "a.npz")
    document, values = load(tmp_path / "a.npz")
    op = next(op for op in document["ops"] if op["name"] == "layers.0.mlp.swiglu")
    bits = values[op["name"]].view(np.uint32)
    values[op["name"]] = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    (output,) = op["outputs"]
    output["row_hashes"] = output["bf16_row_hashes"]
    for output["type"], status in ("F32", 1), ("BF16", 0):
        diff(build, tmp_path / "a.npz", save(tmp_path / "b.npz", document, values), status=status)
        hashes = write_json(tmp_path / "b.json", document), write_json(tmp_path / "a.json", wide)
        diff(build, *hashes, status=status)


def test_a_slightly_wrong_rotary_base_shows_through_coarse_matmuls(build, saved, tmp_path):
    near = {"rope_type": "default", "rope_theta": 1.5e4}
    path, hopper = tmp_path / "a.npz", ["--device", "cpu", "--numerics", "hopper"]
    trace(build, write_checkpoint(tmp_path / "near", rope_parameters=near), *hopper, "-o", path)
    first = diff(build, path, saved, status=1)["first_difference"]
    assert first["op"] == "layers.0.attn.q_rope"
    assert first["input_error"] < 0.01 < first["relative_error"] < 0.25
    assert "a rotation should keep" in keel(build, "diff", path, saved, status=1).stdout
    diff(build, path, saved, "--tolerance", 0.25, status=0)


@pytest.mark.parametrize(
    ("noisy", "left_out", "status"),
    [
        (["q_norm", "q_rope"], [], 0),
        (["q", "q_rope"], [], 1),
        (["q", "q_rope"], ["q_norm"], 0),
        (["q_rope"], ["q_norm"], 1),
        (["q_rope"], ["q_norm", "q"], 0),
    ],
)
def test_a_rotation_is_held_to_its_own_input(build, saved, tmp_path, noisy, left_out, status):
    document, values = load(saved)
    absent = [f"layers.1.attn.{name}" for name in left_out]
    document["ops"] = [op for op in document["ops"] if op["name"] not in absent]
    fine = save(tmp_path / "fine.npz", document, values)
    for name in noisy:
        values[f"layers.1.attn.{name}"][5] *= 1.2
    coarse = save(tmp_path / "coarse.npz", document | {"numerics": "hopper"}, values)
    assert diff(build, fine, coarse, status=status)["differing"] == status


def test_a_nan_differs_even_from_itself(build, saved, tmp_path):
    document, values = load(saved)
    values["layers.0.mlp.up"][4, 2] = np.nan
    path = save(tmp_path / "nan.npz", document, values)
    for other, flags in (path, []), (saved, ["--tolerance", 1e9]):
        first = diff(build, path, other, *flags, status=1)["first_difference"]
        assert (first["op"], first["position"], first["element"]) == ("layers.0.mlp.up", 4, 2)
        assert first["not_finite"]


def test_the_map_is_self_contained_and_names_stay_text(build, saved, tmp_path):
    document, values = load(saved)
    document["ops"][0]["name"] = '"><script>'
    plain = save(tmp_path / "<b>.npz", document, values)
    values["layers.1.mlp.up"][5] *= 1.5
    changed = save(tmp_path / "changed.npz", document, values)
    diff(build, plain, changed, "--html", tmp_path / "map.html", status=1)
    page = (tmp_path / "map.html").read_text()
    assert not re.search(r"<script|<b>|src=|href=|url\(", page)
    (row,) = re.findall(r"<tr><th>layers\.1</th>(.*)", page)
    assert re.findall(r'class="(\w+)"', row) == ["same"] * 5 + ["s6"] + ["same"] * 2
    assert "0.333: layers.1.mlp.up at position 5" in row


def test_a_prefix_is_not_the_same_trace(build, model, saved, tmp_path):
    shorter = write_json(tmp_path / "short.json", trace(build, model, tokens=TOKENS[:3]))
    report = diff(build, saved, shorter, status=1)
    assert (report["same_tokens"], report["first_difference"]) == (False, None)


def test_damaged_traces_are_refused(build, saved, tmp_path):
    whole, (document, values) = saved.read_bytes(), load(saved)
    middle = whole.index(values["layers.0.attn.q"].tobytes())
    contents = {"cut short": whole[:-100], "checksum": whole[:middle] + b"!!" + whole[middle + 2 :]}
    for message, content in contents.items():
        (tmp_path / "bad.npz").write_bytes(content)
        assert message in keel(build, "diff", saved, tmp_path / "bad.npz", status=2).stderr
    for message, changed, arrays in [
        ("must be float32", document, values | {"embed": values["embed"][:2]}),
        ("no array named embed", document, {}),
        ("op 0 is damaged", document | {"token_ids": [1]}, values),
        ("upgrade Keel", document | {"version": 2}, values),
    ]:
        path = save(tmp_path / "bad.npz", changed, arrays)
        assert message in keel(build, "diff", saved, path, status=2).stderr


def test_a_text_prompt_is_tokenized(build, scripted):
    report = json.loads(keel(build, "trace", scripted, "ab", "--json", *ENGINE).stdout)
    assert report["token_ids"] == [ID[piece] for piece in ["<s>", "▁", "a", "b"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a PROMPT or --token-ids"),
        (["text", "--token-ids", "1"], "either a PROMPT or --token-ids"),
        (["text"], "no tokenizer"),
        (["--token-ids", "1,97"], "from 0 to 96, not '97'"),
        (["--token-ids", "1,2.5"], "not '2.5'"),
        (["--token-ids", "-1"], "not '-1'"),
        (["--token-ids", ""], "empty"),
        (["--token-ids", "1,2,3", "--max-model-len", 2], "has 3 tokens"),
        (["--token-ids", "1", "-o", "/nowhere/x.npz"], "cannot write"),
    ],
)
def test_bad_prompts(build, model, arguments, message):
    assert message in keel(build, "trace", model, *ENGINE, *arguments, status=2).stderr
