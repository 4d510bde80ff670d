"""Writes a BF16 checkpoint with random weights at a real model's shape, and no tokenizer.

    python bench/random_model.py qwen3-4b FOLDER [--layers N] [--seed N]

Speed does not depend on what the weights are, so benchmarks need no download. Matrices are cut at
random offsets from one pool of normal values, which makes this as fast as the disk. A large model
is written as shards, side by side.
"""

import argparse
import functools
import json
import math
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

POOL_SIZE = 1 << 22
PIECE_SIZE = 1_000_003  # a prime, so that pieces and rows never line up
SHARD_BYTES = 17 * 10**9

Sides = tuple[int, ...]
Tensor = tuple[str, Sides]


@dataclass(frozen=True)
class DeltaNet:
    """Every layer but each fourth has this in place of attention, which is then gated."""

    key_heads: int
    value_heads: int
    head_size: int = 128
    taps: int = 4
    attention_interval: int = 4


@dataclass(frozen=True)
class Experts:
    """Each is as wide as the shape's feed_forward, and so is a hybrid's shared one."""

    count: int
    used: int


@dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    theta: float
    tied: bool = True
    rope_scaling: dict[str, Any] | None = None
    delta_net: DeltaNet | None = None
    experts: Experts | None = None


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

SHAPES = {
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960, 1e6),
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, 40960, 1e6),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, 1e6, tied=False),
    "qwen2.5-0.5b": Shape("qwen2", 24, 896, 4864, 14, 2, 64, 151936, 32768, 1e6),
    "llama-3.2-1b": Shape(
        "llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, rope_scaling=LLAMA3_SCALING
    ),
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5),
    "qwen3.5-0.8b": Shape(
        "qwen3_5", 24, 1024, 3584, 8, 2, 256, 248320, 262144, 1e7, delta_net=DeltaNet(16, 16)
    ),
    "qwen3.5-4b": Shape(
        "qwen3_5", 32, 2560, 9216, 16, 4, 256, 248320, 262144, 1e7, delta_net=DeltaNet(16, 32)
    ),
    "qwen3-30b-a3b": Shape(
        "qwen3_moe", 48, 2048, 768, 32, 4, 128, 151936, 40960, 1e6, False, experts=Experts(128, 8)
    ),
    "qwen3.5-35b-a3b": Shape(
        "qwen3_5_moe", 40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, False,
        delta_net=DeltaNet(16, 32), experts=Experts(256, 8),
    ),
}  # fmt: skip


def family_settings(shape: Shape) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if net := shape.delta_net:
        settings |= {
            "model_type": f"{shape.family}_text",
            "partial_rotary_factor": 0.25,
            "full_attention_interval": net.attention_interval,
            "linear_num_key_heads": net.key_heads,
            "linear_num_value_heads": net.value_heads,
            "linear_key_head_dim": net.head_size,
            "linear_value_head_dim": net.head_size,
            "linear_conv_kernel_dim": net.taps,
        }
    if shape.experts:
        settings |= {
            "num_experts": shape.experts.count,
            "num_experts_per_tok": shape.experts.used,
            "moe_intermediate_size": shape.feed_forward,
            "norm_topk_prob": True,
        }
    if shape.experts and shape.delta_net:
        settings["shared_expert_intermediate_size"] = shape.feed_forward
    return settings


def config(shape: Shape) -> dict[str, Any]:
    return {
        "architectures": [f"{shape.family.capitalize().replace('_moe', 'Moe')}ForCausalLM"],
        "model_type": shape.family,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.feed_forward,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.context,
        "rope_theta": shape.theta,
        "rope_scaling": shape.rope_scaling,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": shape.tied,
        "eos_token_id": None,
        "torch_dtype": "bfloat16",
        **family_settings(shape),
    }


def attention_tensors(shape: Shape) -> Iterator[Tensor]:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    gates = queries if shape.delta_net else 0
    for letter, rows in ("q", queries + gates), ("k", keys), ("v", keys):
        yield f"self_attn.{letter}_proj.weight", (rows, shape.hidden)
        if shape.family == "qwen2":
            yield f"self_attn.{letter}_proj.bias", (rows,)
    if shape.family.startswith("qwen3"):
        yield "self_attn.q_norm.weight", (shape.head_size,)
        yield "self_attn.k_norm.weight", (shape.head_size,)
    yield "self_attn.o_proj.weight", (shape.hidden, queries)


def delta_net_tensors(hidden: int, net: DeltaNet) -> Iterator[Tensor]:
    heads, values = net.value_heads, net.value_heads * net.head_size
    channels = 2 * net.key_heads * net.head_size + values
    for name, rows in ("qkv", channels), ("z", values), ("a", heads), ("b", heads):
        yield f"linear_attn.in_proj_{name}.weight", (rows, hidden)
    yield "linear_attn.conv1d.weight", (channels, 1, net.taps)
    yield "linear_attn.dt_bias", (heads,)
    yield "linear_attn.A_log", (heads,)
    yield "linear_attn.norm.weight", (net.head_size,)
    yield "linear_attn.out_proj.weight", (hidden, values)


def mlp_tensors(shape: Shape, module: str) -> Iterator[Tensor]:
    yield f"{module}.gate_proj.weight", (shape.feed_forward, shape.hidden)
    yield f"{module}.up_proj.weight", (shape.feed_forward, shape.hidden)
    yield f"{module}.down_proj.weight", (shape.hidden, shape.feed_forward)


def expert_tensors(shape: Shape, count: int) -> Iterator[Tensor]:
    yield "mlp.gate.weight", (count, shape.hidden)
    yield "mlp.experts.gate_up_proj", (count, 2 * shape.feed_forward, shape.hidden)
    yield "mlp.experts.down_proj", (count, shape.hidden, shape.feed_forward)
    if shape.delta_net:
        yield from mlp_tensors(shape, "mlp.shared_expert")
        yield "mlp.shared_expert_gate.weight", (1, shape.hidden)


def layer_tensors(shape: Shape, layer: int) -> Iterator[Tensor]:
    yield "input_layernorm.weight", (shape.hidden,)
    if shape.delta_net and (layer + 1) % shape.delta_net.attention_interval:
        yield from delta_net_tensors(shape.hidden, shape.delta_net)
    else:
        yield from attention_tensors(shape)
    yield "post_attention_layernorm.weight", (shape.hidden,)
    if shape.experts:
        yield from expert_tensors(shape, shape.experts.count)
    else:
        yield from mlp_tensors(shape, "mlp")


def tensors(shape: Shape) -> Iterator[Tensor]:
    yield "model.embed_tokens.weight", (shape.vocabulary, shape.hidden)
    for layer in range(shape.layers):
        for name, sides in layer_tensors(shape, layer):
            yield f"model.layers.{layer}.{name}", sides
    yield "model.norm.weight", (shape.hidden,)
    if not shape.tied:
        yield "lm_head.weight", (shape.vocabulary, shape.hidden)


def distribution(shape: Shape, name: str, sides: Sides) -> tuple[float, float]:
    """A mean and deviation under which every normed activation and logit is about 1 in size."""
    if shape.experts and "embed_tokens" in name:
        # Random attention adds much the same to every row. Unless the token outweighs that, the
        # later layers send all rows to the same few experts, which is too fast.
        return 0.0, 16.0
    if len(sides) > 1:
        return 0.0, sides[-1] ** -0.5
    if name.endswith("A_log"):
        return -2.0, 1.0
    zero_centred = shape.delta_net and "linear_attn.norm" not in name
    return (0.0 if name.endswith("bias") or zero_centred else 1.0), 0.2


def header(shard: list[Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    begin = 0
    for name, sides in shard:
        end = begin + 2 * math.prod(sides)
        entries[name] = {"dtype": "BF16", "shape": sides, "data_offsets": [begin, end]}
        begin = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def shards(shape: Shape) -> dict[str, list[Tensor]]:
    """The tensors of each file, by its name."""
    found: dict[int, list[Tensor]] = {}
    begin = 0
    for name, sides in tensors(shape):
        found.setdefault(begin // SHARD_BYTES + 1, []).append((name, sides))
        begin += 2 * math.prod(sides)
    if len(found) == 1:
        return {"model.safetensors": found[1]}
    return {f"model-{i:05}-of-{len(found):05}.safetensors": shard for i, shard in found.items()}


def write_file(path: Path, pieces: list[Any]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)


def write(shape: Shape, folder: Path, seed: int) -> None:
    random = np.random.default_rng(seed)
    normal = random.standard_normal(POOL_SIZE, dtype=np.float32)

    @functools.cache
    def pool(mean: float, deviation: float) -> Any:
        return ((mean + deviation * normal).view(np.uint32) >> 16).astype("<u2")

    def pieces(shard: list[Tensor]) -> Iterator[Any]:
        yield header(shard)
        for name, sides in shard:
            values = pool(*distribution(shape, name, sides))
            for left in range(math.prod(sides), 0, -PIECE_SIZE):
                start = random.integers(POOL_SIZE - PIECE_SIZE)
                yield values[start : start + min(left, PIECE_SIZE)]

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(shape), indent=2) + "\n")
    files = shards(shape)
    if len(files) > 1:
        places = {name: file for file, shard in files.items() for name, _ in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with ThreadPoolExecutor(len(files)) as threads:
        contents = [list(pieces(shard)) for shard in files.values()]
        list(threads.map(write_file, [folder / file for file in files], contents))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="instead of the real model's number")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.layers:
        shape = replace(shape, layers=arguments.layers)
    write(shape, arguments.folder, arguments.seed)


if __name__ == "__main__":
    main()
