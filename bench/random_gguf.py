"""Writes a GGUF file with random weights at a real model's shape, and no tokenizer.

    python bench/random_gguf.py qwen3-4b OUT.gguf [MIX] [--layers N] [--seed N]

Keel and llama.cpp can both time this one file, with no download. Each tensor has the type that
llama-quantize would give it for the mix, such as Q4_K_M, without an importance matrix. Matrices are
cut at random offsets from pools of valid blocks, which makes this as fast as the disk.
"""

import argparse
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import random_model
from gguf import GGMLQuantizationType as Type
from random_model import Experts, Shape, Sides

POOL_BYTES = 1 << 24
PIECE_BLOCKS = 40_009  # a prime, so that pieces and rows never line up

SHAPES = {name: shape for name, shape in random_model.SHAPES.items() if not shape.rope_scaling}
# Qwen3-30B-A3B's proportions at a size that suits a CPU benchmark.
SHAPES["small-experts"] = Shape(
    "qwen3_moe", 12, 1024, 512, 16, 2, 128, 32768, 40960, 1e6, False, experts=Experts(64, 4)
)
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe": gguf.MODEL_ARCH.QWEN35MOE,
}
# Where a block's F16 units lie, and values that give random bytes a mean near 0 and a spread of 1.
UNITS = {
    Type.Q4_0: (0, [0.217]),
    Type.Q5_0: (0, [0.108]),
    Type.Q8_0: (0, [0.0135]),
    Type.Q2_K: (80, [0.072, 0.108]),
    Type.Q3_K: (108, [0.023]),
    Type.Q4_K: (0, [0.0039, 0.029]),
    Type.Q5_K: (0, [0.0019, 0.0294]),
    Type.Q6_K: (208, [0.00073]),
    Type.IQ4_XS: (0, [0.0008]),
}
MIXES = ["BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K"]
# What Q4_K_M has where a row is not whole blocks of 256.
SMALLER_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}


def add_settings(out: Any, shape: Shape) -> None:
    out.add_block_count(shape.layers)
    out.add_context_length(shape.context)
    out.add_embedding_length(shape.hidden)
    out.add_feed_forward_length(shape.feed_forward)
    out.add_head_count(shape.heads)
    out.add_head_count_kv(shape.kv_heads)
    out.add_key_length(shape.head_size)
    out.add_value_length(shape.head_size)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_rope_freq_base(shape.theta)
    out.add_vocab_size(shape.vocabulary)
    out.add_tokenizer_model("none")
    if net := shape.delta_net:
        out.add_rope_dimension_count(shape.head_size // 4)
        out.add_rope_dimension_sections([11, 11, 10, 0])
        out.add_full_attention_interval(net.attention_interval)
        out.add_ssm_conv_kernel(net.taps)
        out.add_ssm_state_size(net.head_size)
        out.add_ssm_group_count(net.key_heads)
        out.add_ssm_time_step_rank(net.value_heads)
        out.add_ssm_inner_size(net.value_heads * net.head_size)
    if shape.experts:
        out.add_expert_count(shape.experts.count)
        out.add_expert_used_count(shape.experts.used)
        out.add_expert_feed_forward_length(shape.feed_forward)
    if shape.experts and shape.delta_net:
        out.add_expert_shared_feed_forward_length(shape.feed_forward)


def converted(name: str, sides: Sides) -> Iterator[tuple[str, Sides]]:
    """What llama.cpp's converter makes of a checkpoint's tensor, before it is renamed."""
    if name.endswith("gate_up_proj"):
        for part in "gate", "up":
            half = (sides[0], sides[1] // 2, sides[2])
            yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
    elif name.endswith("experts.down_proj"):
        yield f"{name}.weight", sides
    else:
        yield name.replace("dt_bias", "dt_proj.bias"), tuple(side for side in sides if side > 1)


def tensors(shape: Shape) -> Iterator[tuple[str, Sides, tuple[float, float]]]:
    """Each tensor's name, its sides, and the mean and deviation of its values."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[shape.family], shape.layers)
    for source, source_sides in random_model.tensors(shape):
        mean, deviation = random_model.distribution(shape, source, source_sides)
        if source.endswith("norm.weight"):
            mean = 1.0
        elif source.endswith("A_log"):
            mean, deviation = -0.2, 0.03
        for name, sides in converted(source, source_sides):
            yield names.get_name(name, [".weight", ".bias"]), sides, (mean, deviation)


def is_favoured(index: int, count: int) -> bool:
    """Some mixes spend more bits on the first and last eighth, and on each third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def finer_types(shape: Shape, mix: str, layer: int) -> dict[str, Any]:
    """The matrices of a layer that get more bits than the mix is named for."""
    shares_values = shape.heads >= 4 * shape.kv_heads
    if mix in ("Q4_K_M", "Q5_K_M") and is_favoured(layer, shape.layers):
        return dict.fromkeys(["attn_v", "ffn_down"], Type.Q6_K)
    if mix == "IQ4_XS":
        return {
            "attn_v": Type.Q5_K if shares_values else Type.IQ4_XS,
            "ffn_down": Type.Q5_K if layer < shape.layers // 8 else Type.IQ4_XS,
        }
    if mix == "Q3_K_M":
        return {
            "attn_v": Type.Q5_K if layer < 2 else Type.Q4_K,
            "attn_output": Type.Q4_K,
            "ffn_down": Type.Q5_K if layer < shape.layers // 16 else Type.Q4_K,
        }
    if mix == "Q2_K":
        values = Type.Q4_K if shares_values else Type.Q3_K
        return {"attn_v": values, "attn_output": Type.Q3_K, "ffn_down": Type.Q3_K}
    return {}


def choose_type(shape: Shape, mix: str, name: str, sides: Sides) -> Any:
    if len(sides) == 1 or re.search("ffn_gate_inp|ssm_conv1d", name):
        return Type.F32
    kind = Type[mix.removesuffix("_M")]
    if mix in ("BF16", "Q8_0"):
        return kind
    if name == ("token_embd.weight" if shape.tied else "output.weight"):
        kind = Type.Q6_K
    elif found := re.match(r"blk\.(\d+)\.([a-z]+_[a-z]+)", name):
        matrix = found[2].replace("attn_qkv", "attn_v")
        kind = finer_types(shape, mix, int(found[1])).get(matrix, kind)
    if sides[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
        return kind
    if kind not in SMALLER_BLOCKS:
        raise SystemExit(f"{name} has rows of {sides[-1]}, which are not whole {kind.name} blocks")
    return SMALLER_BLOCKS[kind]


def write(shape: Shape, path: Path, mix: str, seed: int) -> None:
    random = np.random.default_rng(seed)

    @functools.cache
    def pool(kind: Any, mean: float, deviation: float) -> Any:
        """Blocks of the type, one a row."""
        size = gguf.GGML_QUANT_SIZES[kind][1]
        if kind not in UNITS:
            values = mean + deviation * random.standard_normal(POOL_BYTES // size, np.float32)
            return gguf.quantize(values, kind).view(np.uint8).reshape(-1, size)
        blocks = random.integers(256, size=(POOL_BYTES // size, size), dtype=np.uint8)
        at, units = UNITS[kind]
        scaled = (deviation * np.array(units)).astype("<f2").view(np.uint8)
        blocks[:, at : at + len(scaled)] = scaled
        return blocks

    def draw(blocks: Any, count: int) -> Any:
        starts = random.integers(len(blocks) - PIECE_BLOCKS, size=math.ceil(count / PIECE_BLOCKS))
        return np.concatenate([blocks[start : start + PIECE_BLOCKS] for start in starts])[:count]

    out = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[shape.family]])
    add_settings(out, shape)
    contents = []
    for name, sides, distribution in tensors(shape):
        kind = choose_type(shape, mix, name, sides)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        count = math.prod(sides) // weights
        out.add_tensor_info(name, sides, np.dtype(np.float32), count * size, kind)
        contents.append((pool(kind, *distribution), count))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for blocks, count in contents:
        out.write_tensor_data(draw(blocks, count))
    out.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("mix", choices=MIXES, nargs="?", default="BF16")
    parser.add_argument("--layers", type=int, help="instead of the real model's number")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.layers:
        shape = replace(shape, layers=arguments.layers)
    write(shape, arguments.path, arguments.mix, arguments.seed)


if __name__ == "__main__":
    main()
