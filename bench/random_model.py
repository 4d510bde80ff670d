"""Writes a BF16 checkpoint with random weights at a real model's shape, and no tokenizer.

    python bench/random_model.py qwen3-4b FOLDER [--layers N] [--seed N]

Speed does not depend on what the weights are, so benchmarks need no download. Matrices are cut at
random offsets from one pool of normal values, which makes this as fast as the disk.
"""

import argparse
import functools
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

POOL_SIZE = 1 << 22
PIECE_SIZE = 1_000_003  # a prime, so that pieces and rows never line up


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
}


def config(shape: Shape) -> dict[str, Any]:
    return {
        "architectures": [f"{shape.family.capitalize()}ForCausalLM"],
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
    }


def layer_tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield "input_layernorm.weight", (shape.hidden,)
    for letter, rows in ("q", queries), ("k", keys), ("v", keys):
        yield f"self_attn.{letter}_proj.weight", (rows, shape.hidden)
        if shape.family == "qwen2":
            yield f"self_attn.{letter}_proj.bias", (rows,)
    if shape.family == "qwen3":
        yield "self_attn.q_norm.weight", (shape.head_size,)
        yield "self_attn.k_norm.weight", (shape.head_size,)
    yield "self_attn.o_proj.weight", (shape.hidden, queries)
    yield "post_attention_layernorm.weight", (shape.hidden,)
    yield "mlp.gate_proj.weight", (shape.feed_forward, shape.hidden)
    yield "mlp.up_proj.weight", (shape.feed_forward, shape.hidden)
    yield "mlp.down_proj.weight", (shape.hidden, shape.feed_forward)


def tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "model.embed_tokens.weight", (shape.vocabulary, shape.hidden)
    for layer in range(shape.layers):
        for name, sides in layer_tensors(shape):
            yield f"model.layers.{layer}.{name}", sides
    yield "model.norm.weight", (shape.hidden,)
    if not shape.tied:
        yield "lm_head.weight", (shape.vocabulary, shape.hidden)


def distribution(name: str, sides: tuple[int, ...]) -> tuple[float, float]:
    """A mean and deviation under which every activation and logit is about 1 in size."""
    if len(sides) == 2:
        return 0.0, sides[1] ** -0.5
    return (0.0 if name.endswith(".bias") else 1.0), 0.2


def header(shape: Shape) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    begin = 0
    for name, sides in tensors(shape):
        end = begin + 2 * math.prod(sides)
        entries[name] = {"dtype": "BF16", "shape": sides, "data_offsets": [begin, end]}
        begin = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write(shape: Shape, folder: Path, seed: int) -> None:
    random = np.random.default_rng(seed)
    normal = random.standard_normal(POOL_SIZE, dtype=np.float32)

    @functools.cache
    def pool(mean: float, deviation: float) -> Any:
        return ((mean + deviation * normal).view(np.uint32) >> 16).astype("<u2")

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(shape), indent=2) + "\n")
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header(shape))
        for name, sides in tensors(shape):
            values = pool(*distribution(name, sides))
            for left in range(math.prod(sides), 0, -PIECE_SIZE):
                start = random.integers(POOL_SIZE - PIECE_SIZE)
                file.write(values[start : start + min(left, PIECE_SIZE)])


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
