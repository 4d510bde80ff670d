"""Keel gives the bits that docs/numerics.md defines, and the same ones as long as its version.

KEEL_TEST_DEVICE=cuda runs it on a GPU. With `pytest --noconftest` it needs only numpy and xxhash.
"""

import functools
import itertools
import json
import math
import os
import subprocess
import zlib
from pathlib import Path

import numerics_gguf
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
        "quantized": "6e281054e7490bb1",
        "hybrid": "5d6d341f492b2eea",
        "experts": "27d6a85d3767957a",
        "hybrid experts": "ecf2dbadc29a2c3e",
    },
    "keel-hopper-v1": {
        "qwen3": "4bc0c6f90aec782a",
        "qwen2": "80c54b77360936c2",
        "llama3": "266c266975503759",
        "loud": "3a4d6da4940fb961",
        "mscale": "af893b2692060eed",
        "all": "4d467d46b7c49b3f",
        "quantized": "2c86c3d0a922e9f4",
        "hybrid": "75517d47d7bcfe37",
        "experts": "ff1e9e280cf278fd",
        "hybrid experts": "c98603354382ae8d",
    },
    "keel-ampere-v1": {
        "qwen3": "47b1402cc3e12ac2",
        "qwen2": "940b43822c2a53f4",
        "llama3": "07802ba8072943f1",
        "loud": "6e37b1031efa27dc",
        "mscale": "57b11715411eacee",
        "all": "1c71053f82bf6df7",
        "quantized": "26a596b49c8bf4c0",
        "hybrid": "09a2949bc5c3999d",
        "experts": "a0aaf8dc38476e59",
        "hybrid experts": "8e2f6e8d5b628487",
    },
}
# Users store fingerprints, which end in these digests, so they never change.
DIGESTS = {
    "qwen3": "b0f88c679a5c1a25",
    "qwen2": "338c4617ebcd0c3a",
    "llama3": "c61677b50bf1adc2",
    "loud": "db5d1716f6d35f9e",
    "mscale": "917da2a0d819476d",
    "quantized": "d8c536849ce24df3",
    "hybrid": "204af31699135ee8",
    "experts": "d4351ed6a69efcc4",
    "hybrid experts": "0b1f875b79decb53",
}

LLAMA3 = {"low_freq_factor": 1.1, "high_freq_factor": 4.3, "original_max_position_embeddings": 70}
YARN = {"rope_type": "yarn", "factor": 3.3, "original_max_position_embeddings": 300}
QUARTER = {"rope_theta": 1e7, "rope_type": "default", "partial_rotary_factor": 0.25}


def delta_net(key_heads, value_heads, key_size, value_size, taps):
    return {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": value_size,
        "linear_conv_kernel_dim": taps,
    }


def experts(count, used, size):
    return {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": size}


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
    # Every quantized type, dealt to the matrices in turn.
    "quantized": {
        "family": "qwen3",
        "dtype": "F32",
        "quantized": True,
        "sizes": (256, 256, 4, 1, 64),
        "rope": {"rope_theta": 1e6, "rope_type": "default"},
        "prompt": 5,
    },
    # Odd sizes, YaRN on a part of each head, and decays from nearly none to their floor.
    "hybrid": {
        "family": "qwen3_5_text",
        "dtype": "BF16",
        "sizes": (37, 45, 2, 1, 24),
        "rope": QUARTER | YARN,
        "prompt": 40,
        "config": delta_net(2, 6, 19, 21, 3),
        "loud": {"in_proj_a": 4, "linear_attn": 4},
    },
    # More experts than running sums, and weights that are not normalized.
    "experts": {
        "family": "qwen3_moe",
        "dtype": "F16",
        "sizes": (29, 8, 2, 1, 10),
        "rope": {"rope_theta": 1e6, "rope_type": "default"},
        "prompt": 14,
        "config": experts(37, 3, 17) | {"num_hidden_layers": 1},
    },
    # A shared expert, and heads as large as the real ones.
    "hybrid experts": {
        "family": "qwen3_5_moe_text",
        "dtype": "BF16",
        "sizes": (64, 32, 2, 1, 256),
        "rope": QUARTER,
        "prompt": 17,
        "config": delta_net(1, 2, 128, 128, 4)
        | experts(4, 3, 32)
        | {"shared_expert_intermediate_size": 32},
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


def attention_shapes(config):
    hidden, size, family = config["hidden_size"], config["head_dim"], config["model_type"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    found = {
        "self_attn.q_proj.weight": (queries * (2 if "qwen3_5" in family else 1), hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
    }
    if family == "qwen2":
        found |= {f"self_attn.{x}_proj.bias": (queries if x == "q" else keys,) for x in "qkv"}
    if "qwen3" in family:
        found |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    return found


def delta_net_shapes(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    rows = {"qkv": channels, "z": values, "a": heads, "b": heads}
    return {f"linear_attn.in_proj_{name}.weight": (rows[name], hidden) for name in rows} | {
        "linear_attn.conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.A_log": (heads,),
        "linear_attn.norm.weight": (config["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden, values),
    }


def mlp_shapes(config):
    hidden, found, sizes = config["hidden_size"], {}, {"mlp": config["intermediate_size"]}
    if count := config.get("num_experts"):
        found["mlp.gate.weight"] = (count, hidden)
        sizes = {f"mlp.experts.{i}": config["moe_intermediate_size"] for i in range(count)}
    if shared := config.get("shared_expert_intermediate_size"):
        found["mlp.shared_expert_gate.weight"] = (1, hidden)
        sizes["mlp.shared_expert"] = shared
    for module, size in sizes.items():
        found |= {f"{module}.{name}_proj.weight": (size, hidden) for name in ("gate", "up")}
        found[f"{module}.down_proj.weight"] = (hidden, size)
    return found


def shapes(model):
    config = configuration(model)
    hidden = config["hidden_size"]
    found = {"model.embed_tokens.weight": (VOCABULARY, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (VOCABULARY, hidden)
    kinds = config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])
    for i, kind in enumerate(kinds):
        layer = {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        layer |= attention_shapes(config) if kind == "full_attention" else delta_net_shapes(config)
        layer |= mlp_shapes(config)
        if config.get("mlp_bias"):
            matrices = [name for name in layer if name.endswith("proj.weight")]
            layer |= {name.replace("weight", "bias"): layer[name][:1] for name in matrices}
        found |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return found


@functools.cache
def quantized_matrices(model):
    """The type, shape and blocks of each. The embedding gets a type with a min."""
    kinds, found = itertools.cycle(["Q5_K", *numerics_gguf.TYPES]), {}
    for name, shape in shapes(model).items():
        if MODELS[model].get("quantized") and len(shape) == 2:
            kind, draw = next(kinds), functools.partial(integers, name)
            found[name] = kind, shape, numerics_gguf.random_blocks(kind, shape, draw)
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
    for name, (kind, shape, blocks) in quantized_matrices(model).items():
        found[name] = numerics_gguf.unpack(kind, blocks, shape[0])
    return found


def write_safetensors(model, folder):
    """Writes the file by hand, as numpy has no bfloat16."""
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
    return folder


def write_gguf(model, folder):
    stored = {name: ("F32", shape, tensors(model)[name]) for name, shape in shapes(model).items()}
    stored |= quantized_matrices(model)
    numerics_gguf.write(folder / "model.gguf", configuration(model), stored)
    return folder / "model.gguf"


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
        write = write_gguf if MODELS[model].get("quantized") else write_safetensors
        path = write(model, tmp_path_factory.mktemp("model"))
        command = [KEEL, "batch", path, "-", "--device", DEVICE, "--numerics", profile]
        lines = "\n".join(json.dumps(request | extras) for request in requests.values())
        result = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=120)
        if "its fastest profile is" in result.stderr:
            pytest.skip(result.stderr)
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


def test_a_models_digest_never_changes(answers):
    digests = {name: answers[name]["system_fingerprint"].rsplit("-", 1)[1] for name in MODELS}
    assert digests == DIGESTS


def test_the_oracles_fma_rounds_once():
    """The exact sum lies just under a tie, on which rounding first to float64 would land."""
    a, b, c = np.float32([[1 + 2**-23], [2**-24 - 2**-47], [1 + 2**-23]])
    assert np.float32(np.float64(a) * b + c) == 1 + 2**-22
    assert oracle.fma(a, b, c) == c
    assert oracle.fma(-a, b, -c) == -c
