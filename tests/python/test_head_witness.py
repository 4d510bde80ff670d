"""The trace identifies the head by what happened, in a model where widths say nothing.

`make mutants` shows that this fails when it should. KEEL_TEST_DEVICE=cuda runs it on a GPU.
"""

import numpy as np
import pytest
from gate_files import DEVICE, TOKENS, trace, write_checkpoint
from gguf_convert import convert
from program import batch

VOCABULARY = 32
COLLIDING = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "layer_types": ["full_attention"] * 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.0},
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
KERNELS = {
    "default": ["--numerics", "auto"],
    "portable": [],
    "reference": ["--device", "cpu", "--cpu-isa", "scalar"],
}


@pytest.fixture(scope="module", params=["tied", "untied"])
def model(request, tmp_path_factory):
    folder, tied = tmp_path_factory.mktemp("witness"), request.param == "tied"
    checkpoint = write_checkpoint(folder / "model", **COLLIDING, tie_word_embeddings=tied)
    return convert(checkpoint, folder / f"{request.param}.gguf", "F16")


def only_head(report):
    heads = [op for op in report["ops"] if op["head"]]
    assert len(heads) == 1
    return heads[0]


@pytest.mark.parametrize("kernels", KERNELS)
def test_one_head_is_seen_and_ran_on_the_kept_weight(build, model, kernels):
    report = trace(build, model, *KERNELS[kernels])
    matmuls = [op for op in report["ops"] if op["kind"] == "matmul"]
    assert sum(op["outputs"][0]["width"] == VOCABULARY for op in matmuls) == 5

    head = only_head(report)
    assert head["weight"] == ("token_embd.weight" if model.stem == "tied" else "output.weight")
    assert (head["stored_type"], head["computed_type"]) == ("F16", "F16")
    assert head["device"] == ("cpu" if kernels == "reference" else DEVICE)
    assert head["kernel"].startswith("reference/") == (report["device_name"] == "scalar")

    # Its output is what an untraced request gets.
    request = {"prompt": TOKENS, "max_tokens": 1, "return_logits_hash": True}
    flags = ["--device", report["device"], "--numerics", report["numerics"]]
    (answer,) = batch(build, model, [request], *flags)
    assert head["outputs"][0]["hash"] == answer["choices"][0]["logits_hash"]


def test_kept_and_expanded_logits_are_finite_and_equal(build, model, tmp_path):
    logits = []
    for computed, flags in ("F16", []), ("F32", ["--expand-weights"]):
        head = only_head(trace(build, model, "-o", tmp_path / "values.npz", *flags))
        assert (head["stored_type"], head["computed_type"]) == ("F16", computed)
        logits.append(np.load(tmp_path / "values.npz")[head["outputs"][0]["array"]])
    assert np.isfinite(logits).all()
    assert np.ptp(logits[0]) > 1
    assert logits[0].tobytes() == logits[1].tobytes()
