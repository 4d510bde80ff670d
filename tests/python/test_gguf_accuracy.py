"""SmolLM2's GGUF files against transformers in float32 on their dequantized weights, and the memory
that they take. Run with -s to see the figures."""

import json

import gguf_checkpoints
import gguf_convert
import numpy as np
import pytest
import torch
import transformers
from program import keel, peak_memory
from test_accuracy import TEXT, keel_logprobs, mean_error

pytestmark = pytest.mark.slow

# Python's own documentation supplies more prose and code.
LONG_TEXT = TEXT + json.__doc__


@pytest.fixture(scope="module")
def reference(smollm2):
    """Gives the logprobs of tokens under a file's weights."""

    @torch.no_grad()
    def logprobs(path, tokens, dtype=torch.float32):
        weights = gguf_convert.dequantized_weights(path, smollm2)
        model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=dtype)
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.from_numpy(weights[name]))
        return pick(model(torch.tensor([tokens])).logits[0], tokens)

    return logprobs


def pick(logits, tokens):
    return logits[:-1].float().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].double()


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_portable_errs_no_more_than_llama_cpp(build, smollm2_gguf, llama_cpp, reference, kind):
    path = smollm2_gguf(kind)
    tokens, logits = llama_cpp.logits(path, LONG_TEXT)
    assert json.loads(keel(build, "tokenize", path, stdin=LONG_TEXT).stdout) == tokens
    expected = reference(path, tokens)
    ours = (keel_logprobs(build, path, tokens) - expected).abs()
    theirs = (pick(torch.from_numpy(logits), tokens) - expected).abs()
    noise = (ours - theirs).std() / np.sqrt(len(ours))
    print(
        f"{kind}, {len(tokens)} tokens: {ours.mean():.4f}; llama.cpp: {theirs.mean():.4f}; "
        f"standard error of the difference: {noise:.4f}"
    )
    assert ours.mean() <= 1.1 * theirs.mean()


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_hopper_errs_less_than_transformers_in_bf16(build, smollm2_gguf, reference, kind):
    path = smollm2_gguf(kind)
    tokens = json.loads(keel(build, "tokenize", path, stdin=TEXT).stdout)[:32]
    expected = reference(path, tokens)
    ours = mean_error(keel_logprobs(build, path, tokens, "hopper"), expected)
    theirs = mean_error(reference(path, tokens, torch.bfloat16), expected)
    print(f"hopper, {kind}: {ours:.4f}; transformers in BF16: {theirs:.4f}")
    assert ours < theirs


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_K_M"])
def test_peak_memory(build, smollm2_gguf, kind):
    path, length = smollm2_gguf(kind), 256
    facts = json.loads(keel(build, "inspect", path, "--json", "--max-model-len", length).stdout)
    request = {"prompt": list(range(length)), "echo": True, "logprobs": 20, "max_tokens": 1}
    peak = peak_memory(build, path, json.dumps(request) + "\n", "--device=cpu")
    print(f"{kind}: peak {peak / 1e6:.0f} MB for a file of {path.stat().st_size / 1e6:.0f} MB")
    # Well inside the promised 200 MB, so that a second copy of these small weights would show.
    assert peak <= path.stat().st_size + facts["kv_bytes"] + 80e6


def test_peak_memory_of_wide_experts(build, tmp_path):
    sizes = {"hidden_size": 4096, "num_experts": 16, "num_experts_per_tok": 16}
    settings = gguf_checkpoints.SIZES | gguf_checkpoints.EXPERTS | sizes
    config = transformers.AutoConfig.for_model("qwen3_moe", **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    facts = json.loads(keel(build, "inspect", tmp_path, "--json").stdout)
    line = json.dumps({"prompt": [1] * 512, "max_tokens": 1}) + "\n"
    assert peak_memory(build, tmp_path, line, "--device=cpu") <= facts["total_bytes"] + 200e6
