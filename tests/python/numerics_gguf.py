"""Quantized matrices and their GGUF file for test_numerics_page.py, with numpy alone."""

import struct

import numpy as np
from numerics_oracle import Quantized

TABLE = np.array([1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241])

# GGUF's number, the weights and bytes of a block, and where its F16 units are.
TYPES = {
    "Q4_0": (2, 32, 18, [0]),
    "Q4_1": (3, 32, 20, [0, 2]),
    "Q5_0": (6, 32, 22, [0]),
    "Q5_1": (7, 32, 24, [0, 2]),
    "Q8_0": (8, 32, 34, [0]),
    "Q2_K": (10, 256, 84, [80, 82]),
    "Q3_K": (11, 256, 110, [108]),
    "Q4_K": (12, 256, 144, [0, 2]),
    "Q5_K": (13, 256, 176, [0, 2]),
    "Q6_K": (14, 256, 210, [208]),
    "IQ4_NL": (20, 32, 18, [0]),
    "IQ4_XS": (23, 256, 136, [0]),
}

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def fields(kind, blocks):
    """Each block's levels, the zero level, and its groups' scale codes and min codes."""

    def part(start, end, bits, span):
        """`span` bytes hold `span` values in their lowest bits, then as many in the next."""
        stored = blocks[:, start:end].astype(int).reshape(len(blocks), -1, 1, span)
        return (stored >> np.arange(0, 8, bits)[:, None] & 2**bits - 1).reshape(len(blocks), -1)

    def six_bit_pairs():
        scales, mins, rest = (part(at, at + 4, 8, 4) for at in (4, 8, 12))
        return (
            np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
            np.hstack([mins & 63, rest >> 4 | mins >> 6 << 4]),
        )

    match kind:
        case "Q4_0":
            return part(2, 18, 4, 16), 8, 1, None
        case "Q4_1":
            return part(4, 20, 4, 16), 0, 1, -1
        case "Q5_0":
            return part(6, 22, 4, 16) | part(2, 6, 1, 1) << 4, 16, 1, None
        case "Q5_1":
            return part(8, 24, 4, 16) | part(4, 8, 1, 1) << 4, 0, 1, -1
        case "Q8_0":
            return part(2, 34, 8, 32) ^ 128, 128, 1, None
        case "Q2_K":
            return part(16, 80, 2, 32), 0, *np.hsplit(part(0, 16, 4, 16), 2)
        case "Q3_K":
            scales = part(96, 104, 4, 8) | part(104, 108, 2, 4) << 4
            return part(32, 96, 2, 32) | part(0, 32, 1, 32) << 2, 4, scales - 32, None
        case "Q4_K":
            return part(16, 144, 4, 32), 0, *six_bit_pairs()
        case "Q5_K":
            return part(48, 176, 4, 32) | part(16, 48, 1, 32) << 4, 0, *six_bit_pairs()
        case "Q6_K":
            scales = part(192, 208, 8, 16) ^ 128
            return part(0, 128, 4, 64) | part(128, 192, 2, 32) << 4, 32, scales - 128, None
        case "IQ4_NL":
            return TABLE[part(2, 18, 4, 16)], 128, 1, None
        case "IQ4_XS":
            scales = part(4, 8, 4, 1) | part(2, 4, 2, 1) << 4
            return TABLE[part(8, 136, 4, 16)], 128, scales - 32, None


def unpack(kind, blocks, rows):
    levels, zero, scale_codes, min_codes = fields(kind, blocks)
    units = [np.float32(blocks[:, at : at + 2].copy().view("<f2")) for at in TYPES[kind][3]]
    scales = np.float32(units[0] * scale_codes).reshape(rows, -1, 1)
    mins = None if min_codes is None else np.float32(units[1] * min_codes).reshape(scales.shape)
    return Quantized(levels.reshape(*scales.shape[:2], -1), zero, scales, mins)


def random_blocks(kind, shape, integers):
    """Random bytes, but for units that keep the weights small. `integers(count, limit)` draws."""
    _, size, length, places = TYPES[kind]
    count = shape[0] * shape[1] // size
    blocks = np.uint8(integers(count * length, 256)).reshape(count, length)
    levels, zero, scale_codes, _ = fields(kind, blocks)
    largest = abs(levels - zero).max() * np.max(abs(scale_codes))
    units = (integers(count * 2, 2**20).reshape(count, 2) / 2**19 - 1) / (3 * largest)
    for i, at in enumerate(places):
        blocks[:, at : at + 2] = units[:, i : i + 1].astype("<f2").view(np.uint8)
    return blocks


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def setting(key, value):
    if isinstance(value, str):
        return text(key) + struct.pack("<I", 8) + text(value)
    if isinstance(value, float):
        return text(key) + struct.pack("<If", 6, value)
    return text(key) + struct.pack("<II", 4, value)


def write(path, config, tensors):
    """Writes a dense Qwen3. Each tensor is a type's name, a shape and an array of its bytes."""
    settings = {
        "general.architecture": "qwen3",
        "qwen3.block_count": config["num_hidden_layers"],
        "qwen3.context_length": config["max_position_embeddings"],
        "qwen3.embedding_length": config["hidden_size"],
        "qwen3.feed_forward_length": config["intermediate_size"],
        "qwen3.attention.head_count": config["num_attention_heads"],
        "qwen3.attention.head_count_kv": config["num_key_value_heads"],
        "qwen3.attention.key_length": config["head_dim"],
        "qwen3.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "qwen3.rope.freq_base": config["rope_parameters"]["rope_theta"],
        "tokenizer.ggml.model": "none",
    }
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings)), b""
    header += b"".join(setting(*pair) for pair in settings.items())
    for name, (kind, shape, stored) in tensors.items():
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        number = 0 if kind == "F32" else TYPES[kind][0]
        header += text(name) + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        header += struct.pack("<IQ", number, len(data))
        data += stored.tobytes() + bytes(-stored.nbytes % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
