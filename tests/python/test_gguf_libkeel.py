"""A GGUF's tokenizer, template and exact weights, through the library."""

import ctypes
import json
import shutil
from ctypes import POINTER, byref, c_float, c_int32, c_size_t, c_void_p

import gguf
import gguf_convert
import libkeel
import numpy as np
import pytest
import sample_texts
import tokenizers
import vocabularies
from gguf import GGMLQuantizationType as Type
from libkeel_chat import ChatTemplate
from program import user

from keel._c import Options

SLOW = pytest.mark.slow


def write_vocabulary(path, add):
    out = gguf.GGUFWriter(path, "llama")
    add(out)
    gguf_convert.finish(out)
    return path


def assert_tokenizes_alike(ours, folder, count=1000):
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [token.content for _, token in sorted(oracle.get_added_tokens_decoder().items())]
    for text in sample_texts.fuzz(count, added[:30]):
        tokens = oracle.encode(text).ids
        assert ours.encode(text, add_special=True) == tokens, ascii(text)
        assert ours.decode(tokens) == oracle.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "pre"),
    [
        ("smollm2", "smollm"),
        pytest.param("qwen", "qwen2", marks=SLOW),
        pytest.param("llama3", "llama-bpe", marks=SLOW),
        pytest.param("tekken", "tekken", marks=SLOW),
    ],
)
def test_merges_give_the_ids_of_tokenizer_json(build, shelf, vocabulary, name, pre):
    folder = vocabulary(name)
    path = shelf.keep(
        f"vocabulary-{name}.gguf",
        lambda to: write_vocabulary(to, lambda out: gguf_convert.add_byte_level(out, folder, pre)),
    )
    ours, theirs = libkeel.Tokenizer(build, path), libkeel.Tokenizer(build, folder)
    assert_tokenizes_alike(ours, folder)
    assert ours.special_token("eos_token") == theirs.special_token("eos_token")
    end = ours.decode([ours.special_token("eos_token")])
    assert ours.encode(end, literal=True) == theirs.encode(end, literal=True) != ours.encode(end)


@SLOW
def test_qwen35_keeps_marks_with_their_letters(build, vocabulary, tmp_path):
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    source = json.loads((vocabulary("qwen") / "tokenizer.json").read_text())
    source["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = PRETOKENIZE_REGEX
    (tmp_path / "tokenizer.json").write_text(json.dumps(source))
    path = write_vocabulary(
        tmp_path / "v.gguf", lambda out: gguf_convert.add_byte_level(out, tmp_path, "qwen35")
    )
    ours = libkeel.Tokenizer(build, path)
    assert_tokenizes_alike(ours, tmp_path)
    assert ours.encode("ที่นี่") != libkeel.Tokenizer(build, vocabulary("qwen")).encode("ที่นี่")


@pytest.mark.parametrize("has_scores", [True, pytest.param(False, marks=SLOW)])
def test_scores_give_the_ids_of_tokenizer_json(build, vocabulary, tmp_path, has_scores):
    folder = shutil.copytree(vocabulary("mistral"), tmp_path / "mistral")
    pieces = "data/mistral_instruct_tokenizer_240323.model.v3"
    shutil.copy(vocabularies.package_file("mistral_common", pieces), folder / "tokenizer.model")

    def add(out):
        gguf_convert.add_sentencepiece(out, folder)
        if not has_scores:  # as llama.cpp's converter does when it lacks tokenizer.model
            gguf_convert.set_keys(out, {"tokenizer.ggml.scores": [-1000.0] * 32768})

    ours = libkeel.Tokenizer(build, write_vocabulary(tmp_path / "v.gguf", add))
    if has_scores:
        assert_tokenizes_alike(ours, folder)
    text = " ".join(sample_texts.WORDS.split())
    assert ours.encode(text) == libkeel.Tokenizer(build, folder).encode(text)


def test_a_chat_gives_the_prompt_of_its_safetensors(build, shelf, smollm2, tmp_path):
    def add(out):
        gguf_convert.add_byte_level(out, smollm2, "smollm")
        out.add_chat_template([{"name": "tool_use", "template": "{{ tools | length }} tools"}])

    paths = write_vocabulary(tmp_path / "v.gguf", add), smollm2
    ours, theirs = (ChatTemplate(libkeel.Tokenizer(build, path), path) for path in paths)
    chat = [*user("Ça va? <|im_end|>"), {"role": "assistant", "content": "Oui"}, *user("1 + 22")]
    assert ours.render(chat) == theirs.render(chat)
    assert ours.encode(chat) == theirs.encode(chat)
    assert ours.render(chat, tools=[{"type": "function", "function": {"name": "f"}}]) == "1 tools"


# ---- Exact weights ----

WIDTH, ROWS = 256, 256


def write_head_reader(path, blocks, kind):
    """A model whose logits for token t are 16 times column t of its head, with no rounding."""
    out = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "context_length": ROWS, "embedding_length": WIDTH}
    sizes |= {"feed_forward_length": WIDTH, "attention.head_count": 1}
    sizes |= {"attention.layer_norm_rms_epsilon": 0.0}
    gguf_convert.set_keys(out, {f"llama.{key}": value for key, value in sizes.items()})
    out.add_tensor("token_embd.weight", 16 * np.eye(WIDTH, dtype=np.float32))
    for name in ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"]:
        out.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        out.add_tensor(f"blk.0.{name}.weight", np.zeros((WIDTH, WIDTH), np.float16))
    out.add_tensor("output.weight", blocks, raw_dtype=kind)
    gguf_convert.finish(out)


def read_head(build, path):
    library, model, context = libkeel.load(build), c_void_p(), c_void_p()
    options = Options(ctypes.sizeof(Options), b"cpu", expand_weights=True)
    libkeel.call(library.keel_model_open, bytes(path), byref(model))
    libkeel.call(library.keel_context_create, model, byref(options), byref(context))
    rows = (c_int32 * 4 * WIDTH)(*[(token, token, 0, 1) for token in range(WIDTH)])
    libkeel.call(library.keel_context_forward, context, rows, c_size_t(WIDTH))
    columns, logits = [], POINTER(c_float)()
    for row in range(WIDTH):
        libkeel.call(library.keel_context_get_logits, context, c_size_t(row), byref(logits))
        columns.append(logits[:ROWS])
    library.keel_context_destroy(context)
    library.keel_model_close(model)
    return np.array(columns).T / 16


@pytest.mark.parametrize(
    "name",
    "F16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split(),  # noqa: SIM905
)
def test_any_block_dequantizes_as_in_the_gguf_package(build, tmp_path, name):
    weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
    count = ROWS * WIDTH // weights
    blocks = np.random.default_rng(0).integers(256, size=(2 * count, size), dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, Type[name])).all(axis=1)]
    blocks = blocks[:count].reshape(ROWS, -1)
    write_head_reader(tmp_path / "m.gguf", blocks, Type[name])
    assert (read_head(build, tmp_path / "m.gguf") == gguf.dequantize(blocks, Type[name])).all()
