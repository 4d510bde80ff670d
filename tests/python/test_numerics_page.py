"""Keel gives the bits that docs/numerics.md defines, and the same ones as long as its version.

KEEL_TEST_DEVICE=cuda runs it on a GPU. With `pytest --noconftest` it needs only numpy and xxhash.
"""

import functools
import json
import math
import os
import subprocess
import zlib
from pathlib import Path

import numerics_oracle as oracle
import numpy as np
import pytest

KEEL = Path(os.environ.get("KEEL_BUILD", Path(__file__).parents[2] / "build")) / "keel"
DEVICE = os.environ.get("KEEL_TEST_DEVICE", "cpu")
VOCABULARY = 101

# Never edit an entry. If a bit must change, raise the profile's version and add one.
PINNED = {
    "keel-portable-v1": {
        "qwen3": "de6c3180259a98d6",
        "qwen2": "09aa497a7f9868fa",
        "llama3": "8b0eeeb2465347cb",
        "loud": "80a953622ff2de3d",
        "mscale": "db79e1b912d74801",
        "all": "9769473ba288d65c",
    },
    "keel-hopper-v1": {
        "qwen3": "4bc0c6f90aec782a",
        "qwen2": "80c54b77360936c2",
        "llama3": "266c266975503759",
        "loud": "3a4d6da4940fb961",
        "mscale": "af893b2692060eed",
        "all": "4d467d46b7c49b3f",
    },
}

LLAMA3 = {"low_freq_factor": 1.1, "high_freq_factor": 4.3, "original_max_position_embeddings": 70}
YARN = {"rope_type": "yarn", "factor": 3.3, "original_max_position_embeddings": 300}

# "sizes" are hidden, feed-forward, heads, KV heads and head size. "loud" multiplies some matrices.
MODELS = {
    # Head norms, and three splits of keys.
    "qwen3": {
        "family": "qwen3",
        "dtype": "BF16",
        "sizes": (37, 45, 2, 1, 22),
        "rope": {"rope_theta": 1e6, **YARN},
        "prompt": 261,
    },
    # Biases, many runs in a dot product, and several groups of squares in each running sum.
    "qwen2": {
        "family": "qwen2",
        "dtype": "F16",
        "sizes": (2099, 139, 6, 2, 6),
        "rope": {"rope_theta": 1e4, "rope_type": "default"},
        "prompt": 29,
        "config": {"num_hidden_layers": 1},
    },
    # Every bias, weights that hopper must round, and a tied head.
    "llama3": {
        "family": "llama",
        "dtype": "F32",
        "sizes": (29, 35, 1, 1, 46),
        "rope": {"rope_theta": 500, "rope_type": "llama3", "factor": 7.7, **LLAMA3},
        "prompt": 131,
        "config": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    },
    # Values past F16's range, and scores and gates past their clamps.
    "loud": {
        "family": "mistral",
        "dtype": "F32",
        "sizes": (19, 21, 1, 1, 10),
        "rope": {"rope_theta": 1e4, "rope_type": "linear", "factor": 2.7},
        "prompt": 140,
        "loud": {"q_proj": 64, "v_proj": 2**16, "o_proj": 2**-16, "gate_proj": 64},
    },
    # YaRN's other settings, and a head as large as the real ones.
    "mscale": {
        "family": "qwen3",
        "dtype": "BF16",
        "sizes": (24, 40, 2, 1, 128),
        "rope": {"rope_theta": 1e4, **YARN, "truncate": False, "mscale": 0.9, "mscale_all_dim": 2},
        "prompt": 12,
    },
}

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.9}
BIAS = {"logit_bias": {"0": 4.1, "7": 3.3, "50": -100, "100": 2.9}}
SAMPLING = {
    "greedy": {"temperature": 0, **PENALTIES, **BIAS},
    "nearly greedy": {"temperature": 1e-40},
    "plain": {"temperature": 1, "seed": 2**64 - 1},
    "hot": {"temperature": 1.9, "seed": -5},
    "top_k": {"temperature": 1.3, "top_k": 5},
    "top_p": {"temperature": 0.9, "top_p": 0.6},
    "top_p of 0": {"temperature": 1, "top_p": 0},
    "min_p": {"temperature": 1.1, "min_p": 0.2},
    "penalties": {"temperature": 0.4, **PENALTIES},
    "bias": {"temperature": 0.8, **BIAS},
    "all": {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "min_p": 0.15, **PENALTIES, **BIAS},
}


def integers(name, count, limit):
    """Numbers below the limit that depend on the name alone."""
    counters = np.arange(count, dtype=np.uint64) + (zlib.crc32(name.encode()) << 32)
    return (oracle.mix(counters) % limit).astype(np.int64)


def configuration(model):
    spec = MODELS[model]
    keys = "hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
    return {
        "model_type": spec["family"],
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_parameters": spec["rope"],
        **dict(zip(keys.split(), spec["sizes"], strict=True)),
        **spec.get("config", {}),
    }


def shapes(model):
    config = configuration(model)
    hidden, inner, heads, kv_heads, size = MODELS[model]["sizes"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (heads * size, hidden),
        "self_attn.k_proj": (kv_heads * size, hidden),
        "self_attn.v_proj": (kv_heads * size, hidden),
        "self_attn.o_proj": (hidden, heads * size),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    biased = [name for name in layer if name.endswith("proj") and config.get("mlp_bias")]
    if config["model_type"] == "qwen2":
        biased = [f"self_attn.{name}_proj" for name in "qkv"]
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{name}_norm": (size,) for name in "qk"}
    found = {"model.embed_tokens.weight": (VOCABULARY, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (VOCABULARY, hidden)
    for i in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{i}.{name}.weight": shape for name, shape in layer.items()}
        found |= {f"model.layers.{i}.{name}.bias": layer[name][:1] for name in biased}
    return found


@functools.cache
def tensors(model):
    """Random float32 values that the model's type holds exactly."""
    spec, found = MODELS[model], {}
    narrow = {"BF16": oracle.bf16, "F16": oracle.f16, "F32": np.float32}[spec["dtype"]]
    for name, shape in shapes(model).items():
        x = integers(name, math.prod(shape), 2**32).reshape(shape) / 2**31 - 1
        x = 1 + x / 2 if name.endswith("norm.weight") else x * 2 / math.sqrt(shape[-1])
        found[name] = narrow(np.float32(x * spec.get("loud", {}).get(name.split(".")[-2], 1)))
    return found


def write_model(model, folder):
    """Writes the safetensors file by hand, as numpy has no bfloat16."""
    dtype, header, data = MODELS[model]["dtype"], {}, b""
    for name, x in tensors(model).items():
        stored = np.uint16(x.view(np.uint32) >> 16) if dtype == "BF16" else x
        start, data = len(data), data + (np.float16(x) if dtype == "F16" else stored).tobytes()
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    config = configuration(model) | {"sliding_window": None}
    (folder / "config.json").write_text(json.dumps(config))


def scoring_request(model):
    prompt = integers("prompt", MODELS[model]["prompt"], VOCABULARY).tolist()
    return {"prompt": prompt, "echo": True, "max_tokens": 4, "temperature": 1, "seed": 1}


def sampling_request(settings):
    return {"prompt": [7, 93, 7, 41], "max_tokens": 16, "n": 2, "seed": 12, **SAMPLING[settings]}


@pytest.fixture(scope="module", params=oracle.PROFILES)
def profile(request):
    return request.param


@pytest.fixture(scope="module")
def answers(profile, tmp_path_factory):
    """Keel's answers, by the name of a model or of sampling settings."""
    extras = {"ignore_eos": True, "logprobs": 5, "return_token_ids": True}
    extras |= {"return_logits_hash": True}
    found = {}
    for model in MODELS:
        requests = {model: scoring_request(model)}
        if model == "qwen3":
            requests |= {settings: sampling_request(settings) for settings in SAMPLING}
        folder = tmp_path_factory.mktemp(model)
        write_model(model, folder)
        command = [KEEL, "batch", folder, "-", "--device", DEVICE, "--numerics", profile]
        lines = "\n".join(json.dumps(request | extras) for request in requests.values())
        result = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stdout[:2000] + result.stderr
        found |= zip(requests, map(json.loads, result.stdout.splitlines()), strict=True)
    return found


def check_logprobs(reported, rows, tokens):
    """The rows are the logits behind the tokens, which are the last ones reported."""
    chosen, tops = (reported[key][-len(rows) :] for key in ("token_logprobs", "top_logprobs"))
    for row, token, logprob, top in zip(rows, tokens, chosen, tops, strict=True):
        expected = oracle.logprobs(row)
        assert np.float32(logprob) == expected[token]
        listed = {f"token_id:{i}": expected[i] for i in [*oracle.ranked(row)[:5], token]}
        assert {name: np.float32(value) for name, value in top.items()} == listed


def check(profile, model, request, answer):
    """One pass over Keel's tokens will do: if each is the oracle's next, so is the whole output."""
    prompt, config = request["prompt"], configuration(model)
    assert len(answer["choices"]) == request.get("n", 1)
    for index, choice in enumerate(answer["choices"]):
        output = choice["token_ids"]
        tokens = prompt + output
        rows = oracle.forward(oracle.PROFILES[profile], config, tensors(model), tokens[:-1])
        assert rows.dtype == np.float32
        assert np.isfinite(rows).all()
        first = 1 if request.get("echo") else len(prompt)
        assert choice["logits_hash"] == oracle.logits_hash(rows[first - 1 :])
        check_logprobs(choice["logprobs"], rows[first - 1 :], tokens[first:])
        steps = enumerate(rows[-request["max_tokens"] :])
        assert output == [oracle.draw(row, request, index, output[:i]) for i, row in steps]


@pytest.mark.parametrize("model", MODELS)
def test_logits_are_the_pages(profile, answers, model):
    check(profile, model, scoring_request(model), answers[model])


@pytest.mark.parametrize("settings", SAMPLING)
def test_draws_are_the_pages(profile, answers, settings):
    check(profile, "qwen3", sampling_request(settings), answers[settings])


def test_bits_change_only_with_the_version(profile, answers):
    (fingerprint,) = {answer["system_fingerprint"].rsplit("-", 1)[0] for answer in answers.values()}
    assert fingerprint.startswith(f"keel-{profile}-")
    hashes = {name: answers[name]["choices"][-1]["logits_hash"] for name in [*MODELS, "all"]}
    assert hashes == PINNED.get(fingerprint)


def test_the_oracles_fma_rounds_once():
    """The exact sum lies just under a tie, on which rounding first to float64 would land."""
    a, b, c = np.float32([[1 + 2**-23], [2**-24 - 2**-47], [1 + 2**-23]])
    assert np.float32(np.float64(a) * b + c) == 1 + 2**-22
    assert oracle.fma(a, b, c) == c
    assert oracle.fma(-a, b, -c) == -c
