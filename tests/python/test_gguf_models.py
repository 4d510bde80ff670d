"""GGUF models against their safetensors, llama.cpp and the `gguf` package."""

import json
import shutil

import gguf
import gguf_convert
import numpy as np
import pytest
from gguf_checkpoints import CASES
from program import batch, keel
from safetensors.numpy import save_file
from serving import serve

TEXT = "The keel is the first part of a wooden ship to be laid down; all 40 frames rest on it."
REQUEST = {"prompt": TEXT, "echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0}
# llama-quantize's name for a mix that, with --pure, has only this type.
PURE = {kind: kind for kind in ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q6_K", "IQ4_NL", "IQ4_XS"]}
PURE |= {"Q2_K": "Q2_K", "Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S"}


def slow_but(quick, cases):
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in sorted(cases)]


def score(build, model, *flags):
    """The logprob of each token but the first."""
    (answer,) = batch(build, model, [REQUEST], "--device=cpu", *flags)
    logprobs = np.array(answer["choices"][0]["logprobs"]["token_logprobs"][1:-1], np.float64)
    assert np.isfinite(logprobs).all()
    return logprobs


def score_with(llama_cpp, model):
    tokens, logits = llama_cpp.logits(model, TEXT)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return logprobs[np.arange(len(tokens) - 1), tokens[1:]]


def distance(ours, theirs):
    return np.abs(ours - theirs).mean()


def inspect(build, model, *flags):
    return json.loads(keel(build, "inspect", model, "--json", *flags).stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_gguf_gives_the_logits_of_its_safetensors(build, shelf, name):
    ours, theirs = score(build, shelf.tiny_gguf(name)), score(build, shelf.tiny_checkpoint(name))
    # The converter rounds Llama 3's divisors, and reorders the terms of Gated DeltaNet's output.
    if name == "llama3" or "linear_attention" in CASES[name][1].get("layer_types", []):
        assert distance(ours, theirs) < 1e-4
    else:
        assert ours.tolist() == theirs.tolist()


# llama.cpp aborts on a hybrid with no recurrent layer, and has no place for a hybrid's biases.
@pytest.mark.parametrize(
    "name", slow_but(["llama", "qwen35-moe"], CASES.keys() - {"qwen35-all-full", "qwen35-biased"})
)
def test_llama_cpp_reads_the_same_model_in_each_file(build, shelf, llama_cpp, name):
    model = shelf.tiny_gguf(name, "F32")
    assert distance(score(build, model), score_with(llama_cpp, model)) < 0.002


def test_both_formats_have_one_fingerprint(build, shelf):
    models = shelf.tiny_gguf("llama"), shelf.tiny_checkpoint("llama")
    assert len({batch(build, each, [REQUEST])[0]["system_fingerprint"] for each in models}) == 1


def write_dequantized(model, checkpoint, folder):
    shutil.copytree(checkpoint, folder)
    save_file(gguf_convert.dequantized_weights(model, checkpoint), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kind", slow_but(["Q4_K"], PURE))
def test_each_type_that_llama_quantize_writes(build, shelf, llama_cpp, tmp_path, kind):
    model = shelf.tiny_gguf("wide", PURE[kind], "--pure")
    assert {each["type"] for each in inspect(build, model)["types"]} == {kind, "F32"}
    exact = score(build, write_dequantized(model, shelf.tiny_checkpoint("wide"), tmp_path / "f32"))
    assert score(build, model, "--expand-weights").tolist() == exact.tolist()
    kept = score(build, model)
    assert kept.tolist() == score(build, model, "--cpu-isa=scalar").tolist()
    # Both round their inputs to 8 bits, which on so few tokens errs by a varying amount.
    assert 0 < distance(kept, exact) < 1.5 * distance(score_with(llama_cpp, model), exact) < 0.05


@pytest.mark.parametrize("name", slow_but(["qwen35-moe"], ["qwen3-moe", "qwen35", "qwen35-moe"]))
def test_quantized_hybrids_and_experts(build, shelf, llama_cpp, name):
    model = shelf.tiny_gguf(name, "Q5_1")
    exact = score(build, model, "--expand-weights")
    # A median, since rounding now and then picks another expert.
    for logprobs in score(build, model), score_with(llama_cpp, model):
        assert 0 < np.median(np.abs(logprobs - exact)) < 0.03


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen35-moe"])
@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_expanding_float_weights_changes_no_bit(build, shelf, name, kind):
    model, request = shelf.tiny_gguf(name, kind), REQUEST | {"return_logits_hash": True}
    assert inspect(build, model)["tied_head"] == (name == "qwen3")
    (kept,), (expanded,) = (batch(build, model, [request], *f) for f in [[], ["--expand-weights"]])
    assert np.isfinite(kept["choices"][0]["logprobs"]["token_logprobs"][1:]).all()
    assert kept["choices"] == expanded["choices"]
    assert kept["system_fingerprint"] == expanded["system_fingerprint"]


def test_expanding_quantized_weights_shows_in_the_fingerprint_and_the_trace(build, shelf):
    model = shelf.tiny_gguf("qwen3", "Q8_0")
    (kept,), (expanded,) = (batch(build, model, [REQUEST], *f) for f in [[], ["--expand-weights"]])
    assert expanded["system_fingerprint"] == kept["system_fingerprint"] + "-expanded"
    trace = keel(build, "trace", model, "Hi", "--expand-weights").stdout
    (head,) = {line for line in trace.splitlines() if "lm_head" in line and "token_embd" in line}
    assert "Q8_0" in head
    assert "F32" in head


def test_gates_and_ups_may_be_one_stack_and_draft_layers_are_skipped(build, shelf, tmp_path):
    out = gguf_convert.start(
        shelf.tiny_checkpoint("qwen35-moe"), tmp_path / "m.gguf", "F32", "qwen2"
    )
    for layer in 0, 1:
        halves = [out.tensors[0].pop(f"blk.{layer}.ffn_{x}_exps.weight") for x in ("gate", "up")]
        fused = np.concatenate([half.tensor for half in halves], axis=1)
        out.add_tensor(f"blk.{layer}.ffn_gate_up_exps.weight", fused)
    out.add_tensor("blk.2.nextn.enorm.weight", np.ones(64, np.float32))
    gguf_convert.set_keys(out, {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1})
    gguf_convert.finish(out)
    assert score(build, out.path).tolist() == score(build, shelf.tiny_gguf("qwen35-moe")).tolist()
    assert "skipped 1 tensor" in inspect(build, out.path)["warnings"][0]


def test_qwen35_as_ollama_writes_it(build, shelf, tmp_path):
    out = gguf_convert.start(
        shelf.tiny_checkpoint("qwen35-moe"), tmp_path / "m.gguf", "F32", "qwen2"
    )
    out.add_tensor("blk.0.ssm_dt", out.tensors[0].pop("blk.0.ssm_dt.bias").tensor)
    for name in "v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight":
        out.add_tensor(name, np.ones(64, np.float32))
    keys = {"qwen35moe.attention.head_count_kv": [0, 2], "qwen35moe.feed_forward_length": 0}
    gguf_convert.set_keys(out, keys)
    gguf_convert.finish(out)
    assert score(build, out.path).tolist() == score(build, shelf.tiny_gguf("qwen35-moe")).tolist()
    assert "skipped 3 tensors" in inspect(build, out.path)["warnings"][0]


def test_inspect_adds_up_types_and_memory(build, shelf):
    model = shelf.tiny_gguf("qwen35-moe", "Q5_1")
    facts = inspect(build, model, "--max-model-len", 100)
    tensors = gguf.GGUFReader(model).tensors
    for each in facts["types"]:
        sizes = [tensor.n_bytes for tensor in tensors if tensor.tensor_type.name == each["type"]]
        assert (each["tensors"], each["bytes"]) == (len(sizes), sum(sizes))
    weights = sum(tensor.n_bytes for tensor in tensors)
    pages = 100 * 2 * (2 * 64) * 2  # keys and values of one layer, in 16 bits
    state = 4 * (4 * 32 * 32 + 3 * 8 * 32)  # a matrix a value head, and three inputs a channel
    assert (facts["state_bytes"], facts["total_bytes"]) == (state, weights + pages + state)
    assert (facts["recurrent"]["layers"], facts["experts"]["per_token"]) == (1, 2)
    assert "2 of 6 of size 32" in keel(build, "inspect", model).stdout


@pytest.mark.parametrize(
    "command",
    [
        ["run", "Hi", "--max-tokens=2"],
        ["tokenize"],
        ["bench", "--input-len=8", "--output-len=2"],
        ["pull"],
        ["probe"],
    ],
    ids=lambda command: command[0],
)
def test_commands_take_a_gguf(build, shelf, command):
    assert keel(build, command[0], shelf.tiny_gguf("qwen3", "Q8_0"), *command[1:], stdin="").stdout


def test_a_gguf_is_served_and_gated(build, shelf, tmp_path):
    model = shelf.tiny_gguf("qwen35-moe", "Q5_1")
    request = {"prompt": TEXT, "max_tokens": 3, "temperature": 0}
    (expected,) = batch(build, model, [request], "--device=cpu")
    with serve(build, model) as server:
        reply = server.client().completions.create(model=expected["model"], **request)
    assert reply.system_fingerprint == expected["system_fingerprint"]
    assert reply.choices[0].text == expected["choices"][0]["text"]
    prompts, anchor = tmp_path / "prompts.jsonl", tmp_path / "anchor"
    prompts.write_text(json.dumps(request))
    keel(build, "gate", "record", model, prompts, anchor)
    assert "verdict: pass" in keel(build, "gate", "check", model, anchor).stdout
