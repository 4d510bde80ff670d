"""Writes a checkpoint as GGUF in the form that llama.cpp's converter gives, and reads one back.

Names and special tokens come from the `gguf` package. The tests confirm the rest by having
llama.cpp run these files."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from safetensors import deserialize

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
}
# llama-quantize and the converter leave these matrices in F32, as they do all vectors.
UNQUANTIZED = re.compile("ffn_gate_inp|ssm_conv1d")


def read_config(folder):
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config.setdefault("rope_parameters", {"rope_theta": config.get("rope_theta")})
    return config


def read_weights(folder):
    """Every tensor of model.safetensors, in float32."""
    for name, stored in sorted(deserialize((folder / "model.safetensors").read_bytes())):
        values = gguf.dequantize(np.frombuffer(stored["data"], np.uint8), Type[stored["dtype"]])
        yield name, values.reshape(stored["shape"])


# ---- Settings ----


def add_rotary(out, config):
    rope, width = config["rope_parameters"], config["head_dim"]
    out.add_rope_freq_base(rope["rope_theta"])
    out.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    kind = rope.get("rope_type")
    if kind in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(kind))
        out.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "llama3":
        frequencies = rope["rope_theta"] ** -(np.arange(0, width, 2) / width)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        divisors = 1 / (kept + (1 - kept) / rope["factor"])
        out.add_tensor("rope_freqs.weight", divisors.astype(np.float32))


def add_recurrent_settings(out, config):
    out.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    out.add_ssm_state_size(config["linear_key_head_dim"])
    out.add_ssm_group_count(config["linear_num_key_heads"])
    out.add_ssm_time_step_rank(config["linear_num_value_heads"])
    out.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    out.add_full_attention_interval(
        [*config["layer_types"], "full_attention"].index("full_attention") + 1
    )
    out.add_rope_dimension_sections([11, 11, 10, 0])


def add_settings(out, config):
    writers = {
        "num_hidden_layers": out.add_block_count,
        "max_position_embeddings": out.add_context_length,
        "hidden_size": out.add_embedding_length,
        "intermediate_size": out.add_feed_forward_length,
        "num_attention_heads": out.add_head_count,
        "num_key_value_heads": out.add_head_count_kv,
        "rms_norm_eps": out.add_layer_norm_rms_eps,
        "vocab_size": out.add_vocab_size,
        "num_experts": out.add_expert_count,
        "num_local_experts": out.add_expert_count,
        "num_experts_per_tok": out.add_expert_used_count,
        "moe_intermediate_size": out.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": out.add_expert_shared_feed_forward_length,
    }
    for key in filter(config.get, writers):
        writers[key](config[key])
    out.add_key_length(config["head_dim"])
    out.add_value_length(config["head_dim"])
    add_rotary(out, config)
    if "linear_num_key_heads" in config:
        add_recurrent_settings(out, config)


# ---- Tokenizers ----


def add_byte_level(out, folder, pre, size=None):
    source = json.loads((folder / "tokenizer.json").read_text())
    known = {id_: (text, TokenType.NORMAL) for text, id_ in source["model"]["vocab"].items()}
    for token in source["added_tokens"]:
        is_control = token["special"] or re.fullmatch(r"<\|.*\|>", token["content"])
        kind = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        known[token["id"]] = (token["content"], kind)
    tokens = [known.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size or len(known))]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(pre)
    out.add_token_list([text for text, _ in tokens])
    out.add_token_types([int(kind) for _, kind in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out, quiet=True)


def add_sentencepiece(out, folder):
    """From the folder's tokenizer.model."""
    texts, scores, kinds = zip(*gguf.vocab.SentencePieceVocab(folder).all_tokens(), strict=True)
    out.add_tokenizer_model("llama")
    out.add_tokenizer_pre("default")
    out.add_token_list(texts)
    out.add_token_scores(scores)
    out.add_token_types([int(kind) for kind in kinds])
    gguf.SpecialVocab(folder).add_to_gguf(out, quiet=True)


# ---- Tensors ----


def row_order(config, name, rows):
    """For each row of a Llama's GGUF tensor, the row of the checkpoint's that it holds."""
    order = np.arange(rows)
    if config["model_type"] in ("llama", "mistral") and re.search("[qk]_proj", name):
        order = order.reshape(-1, 2, config["head_dim"] // 2).swapaxes(1, 2)
    return order.ravel()


def deal_value_heads(config, values, axis=0, size=None):
    """Reorders the value heads at the end of an axis, so that they take the key heads in turn."""
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size = size or config["linear_value_head_dim"]
    order = np.arange(values.shape[axis])
    order[-heads * size :] = order[-heads * size :].reshape(keys, -1, size).swapaxes(0, 1).ravel()
    return values.take(order, axis)


def convert_recurrent(config, name, values):
    if name.endswith(".norm.weight"):
        return name, values
    if name.endswith("A_log"):
        return name, deal_value_heads(config, -np.exp(values), size=1)
    if re.search(r"dt_bias|in_proj_[ab]\.", name):
        return name.replace("dt_bias", "dt_proj.bias"), deal_value_heads(config, values, size=1)
    if "conv1d" in name:
        return name, deal_value_heads(config, values[:, 0])
    return name, deal_value_heads(config, values, axis=int("out_proj" in name))


def stack_experts(weights):
    experts = {}
    for name, values in weights:
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts.setdefault(found[1] + found[3], {})[int(found[2])] = values
        elif name.endswith("experts.gate_up_proj"):
            for part, half in zip(["gate", "up"], np.split(values, 2, axis=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), values
    for name, each in experts.items():
        yield name, np.stack([each[number] for number in range(len(each))])


def gguf_name(config, name):
    names = gguf.get_tensor_name_map(
        ARCHITECTURES[config["model_type"]], config["num_hidden_layers"]
    )
    return names.get_name(name.replace("language_model.", ""), [".weight", ".bias"])


def convert_tensors(config, weights):
    for name, values in stack_experts(weights):
        if ".linear_attn." in name:
            name, values = convert_recurrent(config, name, values)
        elif name.endswith("norm.weight") and "linear_num_key_heads" in config:
            values = values + 1
        elif name.endswith("shared_expert_gate.weight"):
            values = values[0]
        yield gguf_name(config, name), values[row_order(config, name, len(values))]


def set_keys(out, keys):
    """Overrides metadata. None removes a key, and a whole number is stored as llama.cpp expects."""
    for key, value in keys.items():
        out.kv_data[0].pop(key, None)
        if type(value) is int:
            out.add_uint32(key, value)
        elif value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def finish(out):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def start(folder, path, kind="BF16", pre=None):
    """A writer that holds a checkpoint, with its tokenizer if `pre` names the kind."""
    config = read_config(folder)
    out = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config["model_type"]]])
    add_settings(out, config)
    if pre:
        add_byte_level(out, folder, pre, config["vocab_size"])
    else:
        out.add_tokenizer_model("none")
    for name, values in convert_tensors(config, read_weights(folder)):
        stored = Type.F32 if values.ndim == 1 or UNQUANTIZED.search(name) else Type[kind]
        out.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    return out


def convert(folder, path, kind="BF16", pre=None):
    finish(start(folder, path, kind, pre))
    return path


def dequantized_weights(path, folder):
    """The float32 weights of a dense model's GGUF, as the checkpoint in `folder` lays them out."""
    config = read_config(folder)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights = {}
    for name, _ in deserialize((folder / "model.safetensors").read_bytes()):
        tensor = stored[gguf_name(config, name)]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        weights[name] = values[np.argsort(row_order(config, name, len(values)))]
    return weights
