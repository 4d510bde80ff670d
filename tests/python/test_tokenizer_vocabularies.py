"""Keel against the tokenizers library, on real vocabularies."""

import random
import unicodedata
from types import SimpleNamespace

import libkeel
import pytest
import sample_texts
import tokenizers

NAMES = ["qwen", "llama3", "mistral", "mistral_v1", "smollm2"]


@pytest.fixture(scope="module", params=[*NAMES, pytest.param("tekken", marks=pytest.mark.slow)])
def real(request, build, vocabulary):
    folder = vocabulary(request.param)
    oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = oracle.get_added_tokens_decoder()
    return SimpleNamespace(
        keel=libkeel.Tokenizer(build, folder),
        oracle=oracle,
        added=[added[i].content for i in sorted(added)][:30],
        control={i for i, token in added.items() if token.special},
    )


def assert_encodes_alike(real, texts):
    expected = real.oracle.encode_batch_fast(texts, add_special_tokens=False)
    for text, encoding in zip(texts, expected, strict=True):
        same = real.keel.encode(text) == encoding.ids
        assert same, ascii(text[:200])


def test_qwen_gives_its_published_ids(build, vocabulary):
    qwen = libkeel.Tokenizer(build, vocabulary("qwen"))
    assert qwen.encode("Once upon a time,") == [12522, 5193, 264, 882, 11]
    assert qwen.special_token("eos_token") == 151645
    # Added tokens that are not special stay whole in literal text.
    assert qwen.encode("<think>", literal=True) == [151667]


def test_fuzzed_text(real):
    for text in sample_texts.fuzz(2000, real.added):
        tokens = real.oracle.encode(text).ids
        assert real.keel.encode(text, add_special=True) == tokens, ascii(text)
        assert real.keel.decode(tokens) == real.oracle.decode(tokens, skip_special_tokens=False)


def test_literal_text_holds_no_control_token(real):
    real.oracle.encode_special_tokens = True
    try:
        for text in sample_texts.fuzz(500, real.added, seed=1):
            tokens = real.keel.encode(text, literal=True)
            assert tokens == real.oracle.encode(text, add_special_tokens=False).ids, ascii(text)
            assert not real.control.intersection(tokens)
    finally:
        real.oracle.encode_special_tokens = False


def test_every_token_decodes_alike(real):
    assert len(real.keel) == real.oracle.get_vocab_size()
    tokens = range(len(real.keel) + 10)
    for start in range(0, len(tokens), 50):
        chunk = list(tokens[start : start + 50])
        assert real.keel.decode(chunk) == real.oracle.decode(chunk, skip_special_tokens=False)


def test_random_tokens_decode_alike(real):
    """The first ids are control tokens and single bytes, which mostly make invalid UTF-8."""
    rng = random.Random(2)
    size = len(real.keel)
    ranges = [(0, 300), (0, 1300), (0, size), (size - 30, size + 5)]
    for _ in range(2000):
        tokens = [rng.randrange(*rng.choice(ranges)) for _ in range(rng.randrange(8))]
        skip = rng.random() < 0.5
        assert real.keel.decode(tokens, skip) == real.oracle.decode(tokens, skip), tokens


def test_token_bytes_join_to_the_text(real):
    text = "a 🦊 ate 𠜎 and\n쀍"
    joined = b"".join(map(real.keel.token_bytes, real.keel.encode(text)))
    assert joined.removeprefix(b" ") == text.encode()
    assert real.keel.token_bytes(-1) is None
    assert real.keel.token_bytes(len(real.keel)) is None


@pytest.mark.parametrize("size", [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_long_runs(real, size):
    units = [" ", "\n", " \n", "a", "A", "ab", "1", "!", "\0", "<|", "好", "\u0301\u0323"]
    texts = [unit * (size // len(unit.encode())) + "x" for unit in units]
    texts.append("".join(random.Random(3).choices("etaoinshr", k=size)))
    assert_encodes_alike(real, texts)


@pytest.mark.slow
def test_every_scalar(real):
    scalars = sample_texts.scalars()
    for start in range(0, len(scalars), 256):
        text = "".join(f"a{scalar} " for scalar in scalars[start : start + 256])
        assert_encodes_alike(real, [text])


def test_decomposed_text(real):
    composite = [c for c in map(chr, range(0x12000)) if unicodedata.normalize("NFD", c) != c]
    text = unicodedata.normalize("NFD", " ".join(composite[::3]))
    assert_encodes_alike(real, [text])
