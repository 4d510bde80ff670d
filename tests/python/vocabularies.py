"""Real vocabularies, taken from their makers' packages and laid out as their checkpoints are."""

import hashlib
import json
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")


def package_file(package, path):
    return Path(distribution(package).locate_file(f"{package}/{path}"))


def byte_level(ranks, pattern, ignore_merges, first_tokens=()):
    """A tokenizer from a tiktoken file, with `first_tokens` before its vocabulary."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    vocab, merges = TikTokenConverter().extract_vocab_merges_from_model(str(ranks))
    vocab = {token: i for i, token in enumerate([*first_tokens, *vocab])}
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def start_with(tokenizer, token):
    return processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


def qwen():
    tokenizer = byte_level(package_file("dashscope", "resources/qwen.tiktoken"), QWEN_WORDS, False)
    tokenizer.normalizer = normalizers.NFC()
    special = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end
        quad_start quad_end vision_start vision_end vision_pad image_pad video_pad"""
    plain = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|>
        <|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>"""
    tokenizer.add_special_tokens([f"<|{name}|>" for name in special.split()])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain.split()])
    return tokenizer, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}


def llama3():
    ranks = package_file("llama_models", "llama3/tokenizer.model")
    tokenizer = byte_level(ranks, LLAMA3_WORDS, True)
    names = """begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1
        finetune_right_pad_id reserved_special_token_2 start_header_id end_header_id eom_id eot_id
        python_tag"""
    reserved = [f"reserved_special_token_{i}" for i in range(3, 248)]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names.split() + reserved])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), start_with(tokenizer, "<|begin_of_text|>")]
    )
    return tokenizer, {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}


def sentencepiece(name):
    from sentencepiece import SentencePieceProcessor
    from transformers.tokenization_utils_base import generate_merges

    model = SentencePieceProcessor(model_file=str(package_file("mistral_common", f"data/{name}")))
    vocab = {model.id_to_piece(i): i for i in range(len(model))}
    merges = generate_merges(vocab, {piece: model.get_score(i) for piece, i in vocab.items()})
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(
        [piece for piece, i in vocab.items() if model.is_control(i) or model.is_unknown(i)]
    )
    tokenizer.post_processor = start_with(tokenizer, "<s>")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def mistral():
    tokenizer, config = sentencepiece("mistral_instruct_tokenizer_240323.model.v3")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer, config


def mistral_v1():
    """The older layout, in which a normalizer marks the spaces."""
    tokenizer, config = sentencepiece("tokenizer.model.v1")
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return tokenizer, config


def tekken():
    """Mistral's byte-level vocabulary."""
    source = json.loads(package_file("mistral_common", "data/tekken_240718.json").read_bytes())
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    special += [f"<SPECIAL_{i}>" for i in range(5, source["config"]["default_num_special_tokens"])]
    entries = source["vocab"][: source["config"]["default_vocab_size"] - len(special)]
    with tempfile.NamedTemporaryFile("w") as ranks:
        ranks.writelines(f"{entry['token_bytes']} {entry['rank']}\n" for entry in entries)
        ranks.flush()
        tokenizer = byte_level(ranks.name, source["config"]["pattern"], True, special)
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = start_with(tokenizer, "<s>")
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


RECIPES = {recipe.__name__: recipe for recipe in (qwen, llama3, mistral, mistral_v1, tekken)}


def folder(name, cache):
    """A folder with the named tokenizer, made on first use and again when this file changes."""
    result = cache / f"{name}-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]}"
    if not (result / "tokenizer_config.json").exists():
        tokenizer, config = RECIPES[name]()
        result.mkdir(parents=True, exist_ok=True)
        tokenizer.save(str(result / "tokenizer.json"))
        (result / "tokenizer_config.json").write_text(json.dumps(config))
    return result
