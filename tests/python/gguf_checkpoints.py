"""Tiny checkpoints that transformers makes, one for each thing that GGUF stores in its own way."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from vocabularies import QWEN_WORDS

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 288,  # wider than the tokenizer, as real heads are
    "max_position_embeddings": 1024,
    "eos_token_id": 258,
}
# With as many value heads as key heads, their order in the file would not matter.
HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
UNROTATED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.0}

CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": SCALED | LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": LINEAR}),
    "qwen2": ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", HYBRID),
    "qwen35-moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen35-all-full": ("qwen3_5_text", HYBRID | {"layer_types": ["full_attention"] * 2}),
    "qwen35-biased": ("qwen3_5_text", HYBRID | {"attention_bias": True}),
    "qwen35-unrotated": ("qwen3_5_text", HYBRID | {"rope_parameters": UNROTATED}),
    # K-quants need rows of 256.
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}),
}

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder):
    """A token for each byte, "th", <|im_start|> and <|im_end|>."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("t", "h")]))
    words = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write(name, folder):
    import torch  # takes seconds, and the shelf usually has the result
    import transformers

    family, settings = CASES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weights in model.parameters():
        if weights.ndim == 1:
            weights.data += 0.3 * torch.randn_like(weights)
        else:
            weights.data.normal_(std=weights.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder)
