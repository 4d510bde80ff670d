"""Keel against tokenizers and transformers, on small tokenizers with every supported setting."""

import itertools
import json
import random
import unicodedata

import libkeel
import pytest
import sample_texts
import tokenizers
import vocabularies
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

SCHEMES = ["always", "first", "never"]
BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[\p{Lu}\p{Lt}]+|\p{N}|[\p{P}\p{S}]+"
)


def trained(byte_tokens=range(256), **settings):
    """A tokenizer whose merges cross every kind of boundary, so that a wrong split shows."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    texts = list(sample_texts.fuzz(150, ["<s>", "ab", "a b"]))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [word for text in texts for word, _ in byte_level.pre_tokenize_str(text)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2500, show_progress=False)
    tokenizer.train_from_iterator(texts + spelled + [t.replace(" ", "▁") for t in texts], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocab = model["vocab"]
    for token in ["<unk>", *(f"<0x{byte:02X}>" for byte in byte_tokens)]:
        vocab.setdefault(token, len(vocab))
    merges = [tuple(pair) for pair in model["merges"]]
    return tokenizers.Tokenizer(models.BPE(vocab, merges, **settings))


@pytest.fixture(scope="module")
def base():
    return trained(byte_fallback=True).to_str()


@pytest.fixture
def oracle(base):
    return tokenizers.Tokenizer.from_str(base)


@pytest.fixture
def open_in_keel(build, tmp_path):
    def save_and_open(oracle):
        oracle.save(str(tmp_path / "tokenizer.json"))
        return libkeel.Tokenizer(build, tmp_path)

    return save_and_open


def assert_alike(keel, oracle, phrases=("ab", "a b"), count=150):
    for text in sample_texts.fuzz(count, phrases):
        tokens = oracle.encode(text).ids
        assert keel.encode(text, add_special=True) == tokens, ascii(text)
        assert keel.decode(tokens) == oracle.decode(tokens, skip_special_tokens=False), ascii(text)


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(
            pre_tokenizers.Metaspace("▁", *case)
            for case in itertools.product(SCHEMES, [True, False])
        ),
        *(
            pre_tokenizers.ByteLevel(add_prefix_space=space, use_regex=regex)
            for space, regex in itertools.product([True, False], repeat=2)
        ),
        pre_tokenizers.Digits(individual_digits=True),
        pre_tokenizers.Digits(individual_digits=False),
        pre_tokenizers.Split(".", "isolated"),
        pre_tokenizers.Split(Regex(CASED_WORDS), "isolated"),
        pre_tokenizers.Split(Regex(r"\p{Han}+|\d{2}|[\u3040-\u30ff]|^.|\S$"), "isolated"),
        pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), pre_tokenizers.Metaspace(prepend_scheme="first")]
        ),
        pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel()]),
    ],
    ids=str,
)
def test_pre_tokenizers(oracle, open_in_keel, pre_tokenizer):
    oracle.pre_tokenizer = pre_tokenizer
    oracle.add_special_tokens(["<s>"])
    assert_alike(open_in_keel(oracle), oracle, ["<s>", "ab"])


@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("pattern", [r"\s", r"\p{L}*"])
def test_split_behaviors(oracle, open_in_keel, behavior, invert, pattern):
    oracle.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), behavior, invert)
    assert_alike(open_in_keel(oracle), oracle)


@pytest.mark.parametrize(
    "decoder",
    [
        *(decoders.Metaspace(prepend_scheme=scheme) for scheme in SCHEMES),
        decoders.ByteLevel(),
        decoders.Fuse(),
        decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 0, 0)]),
        decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
        decoders.Sequence([decoders.Replace("▁", ""), decoders.Fuse(), decoders.Strip(" ", 1, 0)]),
    ],
    ids=str,
)
def test_decoders(oracle, open_in_keel, decoder):
    oracle.pre_tokenizer = pre_tokenizers.Metaspace()
    oracle.decoder = decoder
    oracle.add_tokens(["a b", "é好"])
    assert_alike(open_in_keel(oracle), oracle, ["a b", "é好"])


@pytest.mark.parametrize("fuse_unk", [False, True])
@pytest.mark.parametrize("byte_fallback", [False, True])
@pytest.mark.parametrize("unk_token", [None, "<unk>"])
def test_unknown_characters(open_in_keel, fuse_unk, byte_fallback, unk_token):
    settings = {"unk_token": unk_token} if unk_token else {}
    oracle = trained(range(0xE8), fuse_unk=fuse_unk, byte_fallback=byte_fallback, **settings)
    keel = open_in_keel(oracle)
    for text in sample_texts.fuzz(300, seed=1):
        assert keel.encode(text) == oracle.encode(text).ids, ascii(text)


@pytest.mark.parametrize("seed", range(24))
def test_added_tokens(oracle, open_in_keel, seed):
    rng = random.Random(seed)
    oracle.normalizer = rng.choice(
        [
            normalizers.NFC(),
            normalizers.Replace("  ", "_"),
            normalizers.Replace("\n", ""),
            normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        ]
    )
    oracle.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=rng.choice(SCHEMES))
    oracle.decoder = decoders.Replace("▁", " ")
    phrases = ["<s>", "<s>>", "s><", "<", "ab", "abab", "a b", "e\u0301", "好"]
    flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    oracle.add_tokens(
        [AddedToken(text, **{flag: rng.random() < 0.4 for flag in flags}) for text in phrases]
    )
    assert_alike(open_in_keel(oracle), oracle, phrases, count=250)


def test_template_puts_tokens_on_both_sides(oracle, open_in_keel):
    oracle.post_processor = processors.TemplateProcessing(
        single="two $A one",
        special_tokens=[("one", 5), {"id": "two", "ids": [7, 8], "tokens": ["x", "y"]}],
    )
    keel = open_in_keel(oracle)
    assert_alike(keel, oracle, count=20)
    assert keel.encode("") == []


def test_nfc_of_marks_in_any_order(oracle, open_in_keel):
    oracle.normalizer = normalizers.NFC()
    oracle.decoder = decoders.ByteFallback()
    keel = open_in_keel(oracle)
    characters = [chr(c) for c in range(0x30000) if not 0xD800 <= c <= 0xDFFF]
    marks = [c for c in characters if unicodedata.category(c)[0] == "M"]
    composite = [c for c in characters if unicodedata.normalize("NFD", c) != c]
    rng = random.Random(0)
    texts = [f"a\u0345{mark}\u0334" for mark in marks] + ["가\u11a7", "\U00011935\U00011930"]
    for character in composite:
        parts = [
            *unicodedata.normalize("NFD", character),
            rng.choice(marks),
            rng.choice(marks[:60]),
        ]
        texts.append(character + parts[0] + "".join(rng.sample(parts[1:], len(parts) - 1)))
    for start in range(0, len(texts), 20):
        text = " ".join(texts[start : start + 20])
        assert keel.decode(keel.encode(text)) == oracle.normalizer.normalize_str(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kept",
    ["Lu", "Ll", "Lt", "Lm", "Lo", "M", "Nd", "N", "P", "S", "space", "digits", "word", "nfc"],
)
def test_class_of_every_scalar(oracle, open_in_keel, kept):
    context = "{}"
    if kept == "digits":
        oracle.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), pre_tokenizers.Metaspace()]
        )
    elif kept == "word":
        oracle.add_tokens([AddedToken("ab", single_word=True), AddedToken("<s>", rstrip=True)])
        context = "<s>{}ab "
    elif kept == "nfc":
        oracle.normalizer = normalizers.NFC()
        context = "a\u0345{}\u0334"
    else:
        pattern = r"\s+" if kept == "space" else rf"\p{{{kept}}}+"
        oracle.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    keel = open_in_keel(oracle)
    scalars = sample_texts.scalars()
    for start in range(0, len(scalars), 256):
        text = "".join(map(context.format, scalars[start : start + 256]))
        same = keel.encode(text) == oracle.encode(text).ids
        assert same, f"from U+{ord(scalars[start]):04X}"


def test_layouts_of_the_file(oracle, open_in_keel, build, tmp_path):
    """Merges as strings, escaped and sorted keys, and an editor's line ends and byte order mark."""
    oracle.pre_tokenizer = pre_tokenizers.Split(Regex(vocabularies.LLAMA3_WORDS), "isolated")
    file = json.loads(oracle.to_str())
    pairs = file["model"]["merges"]
    file["model"]["merges"] = [" ".join(pair) for pair in pairs if " " not in "".join(pair)]
    text = json.dumps(file, sort_keys=True, indent="\t")
    (tmp_path / "tokenizer.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_alike(libkeel.Tokenizer(build, tmp_path), tokenizers.Tokenizer.from_str(text))


def token(content, **flags):
    return {"content": content, "normalized": False, "special": False, **flags}


CONFIGS = {
    "roles add tokens in a fixed order": {
        "tokenizer_config.json": {
            "image_token": "<image>",
            "pad_token": "<pad>",
            "eos_token": {"__type": "AddedToken", **token("</s>", lstrip=True)},
            "bos_token": "<s>",
            "unk_token": None,
            "additional_special_tokens": ["<a>", "<plain>"],
            "model_max_length": 10**30,
        }
    },
    "listed tokens win": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "10001": token("<b>", special=True),
                "9999": token("<a>"),
                "10000": token("<pad>"),
                "1": token("<s>", special=True, rstrip=True),
            },
            "pad_token": "<pad>",
            "eos_token": "<plain>",
            "extra_special_tokens": {"image_token": "<image>"},
        },
        "special_tokens_map.json": {"bos_token": "</s>"},
    },
    "the older map wins": {
        "tokenizer_config.json": {"eos_token": "<a>", "additional_special_tokens": ["<b>"]},
        "special_tokens_map.json": {
            "eos_token": token("</s>", rstrip=True),
            "additional_special_tokens": ["<pad>"],
        },
    },
    "the map alone": {
        "special_tokens_map.json": {"bos_token": "<s>", "additional_special_tokens": ["<a>"]}
    },
    "add_bos_token yields to tokenizer.json": {
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "add_bos_token": True,
            "add_eos_token": True,
            "add_prefix_space": True,
            "clean_up_tokenization_spaces": True,
            "extra_special_tokens": ["<a>"],
        }
    },
}


@pytest.mark.parametrize("files", CONFIGS.values(), ids=CONFIGS.keys())
def test_files_beside_tokenizer_json(oracle, open_in_keel, tmp_path, files):
    from transformers import TokenizersBackend

    oracle.decoder = decoders.ByteFallback()
    oracle.add_special_tokens(["<s>"])
    oracle.add_tokens(["<plain>"])
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    keel = open_in_keel(oracle)
    expected = TokenizersBackend.from_pretrained(tmp_path)
    assert len(keel) == len(expected)
    for role in [*expected.SPECIAL_TOKENS_ATTRIBUTES, "image_token"]:
        assert keel.special_token(role) == getattr(expected, f"{role}_id", None), role
    phrases = ["<s>", "</s>", "<a>", "<b>", "<pad>", "<plain>", "<image>", " ."]
    for text in sample_texts.fuzz(200, phrases):
        tokens = expected.encode(text)
        assert keel.encode(text, add_special=True) == tokens, ascii(text)
        assert keel.decode(tokens, True) == expected.decode(tokens, skip_special_tokens=True)
