"""Patterns and masks, held to Python's regular expressions."""

import itertools
import json
import random
import re

import pytest
import regex
from libkeel import INVALID_ARGUMENT, UNSUPPORTED, KeelError, Tokenizer
from libkeel_grammar import CHOICE, JSON_SCHEMA, PARTS, REGEX, Grammar, Matcher

ATOMS = ["a", "b", "1", ".", "[ab]", "[^a]", r"\d", r"\D", "[a-]", r"\x61", "é", "^", "$", "()"]
QUANTIFIERS = ["", "", "", "?", "*", "+", "{2}", "{1,2}", "{,2}", "{2,}", "*?"]
TEXTS = ["".join(text) for n in range(4) for text in itertools.product("ab1é", repeat=n)]


def random_pattern(rng: random.Random, depth: int = 0, no_ahead: bool = False) -> str:
    def piece() -> str:
        quantifier = rng.choice(QUANTIFIERS)
        if depth < 2 and not no_ahead and rng.random() < 0.1:
            return f"(?{rng.choice('=!')}{random_pattern(rng, depth + 1, True)})"
        if depth < 2 and rng.random() < 0.3:
            inside = random_pattern(rng, depth + 1, no_ahead or quantifier not in ("", "?"))
            return f"({rng.choice(['', '?:'])}{inside}){quantifier}"
        atom = rng.choice(ATOMS)
        return atom if atom in "^$" else atom + quantifier

    branches = range(rng.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in branches)


def accepted(vocabulary, kind, source, texts) -> list[str]:
    try:
        matcher = vocabulary.matcher(kind, source)
    except KeelError as error:
        if not re.search("no text matches|no value satisfies", str(error)):
            raise
        return []
    spell = json.dumps if kind == JSON_SCHEMA else str
    return [text for text in texts if matcher.follow([*spell(text).encode(), vocabulary.end])]


def test_generated_patterns(small_vocabulary):
    for seed in range(80):
        pattern = random_pattern(random.Random(seed))
        whole = [text for text in TEXTS if re.fullmatch(pattern, text)]
        assert accepted(small_vocabulary, REGEX, pattern, TEXTS) == whole, pattern
        schema = {"type": "string", "pattern": pattern}
        found = [text for text in TEXTS if re.search(pattern, text)]
        assert accepted(small_vocabulary, JSON_SCHEMA, schema, TEXTS) == found, pattern


@pytest.mark.parametrize(
    "pattern", [r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", r"[^\W\d]", r"[\w\W]", r"[^\s,]"]
)
def test_a_class_holds_what_it_does_in_both_readings(small_vocabulary, pattern):
    texts = list("a_7é٣日 \t\x1c-,😀")
    flags = [re.ASCII, re.UNICODE]
    expected = [text for text in texts if all(re.fullmatch(pattern, text, f) for f in flags)]
    assert accepted(small_vocabulary, REGEX, pattern, texts) == expected


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"\p{Lu}\p{L}\P{N}", "É日-"),
        (r"\u00e9\u{1F600}\uD83D\uDE00\U0001F600", "é😀😀😀"),
        (r"(?<a>x)(?P<b>y)\.\/\t\0", "xy./\t\0"),
        (r"\012\00\0123[\041]\08", "\n\0\n3!\x008"),
        (r"\Aa{b}{\z", "a{b}{"),
        (r"[\w-.][^]", "-\n"),
        ("", ""),
    ],
)
def test_other_syntax(small_vocabulary, pattern, text):
    assert accepted(small_vocabulary, REGEX, pattern, [text, text + "a", "a"]) == [text]


@pytest.mark.parametrize(
    ("status", "patterns"),
    [
        (INVALID_ARGUMENT, r"( ) [a *a a** a{2,1} [b-a] \ \q \x4 \u{110000} a{99999} (?<a a^"),
        (UNSUPPORTED, r"(a)\1 (?<=a)b \ba (?i)a a++ [[:alpha:]] \p{Greek} ((?!a).)*"),
    ],
)
def test_refusals(small_vocabulary, status, patterns):
    for pattern in patterns.split():
        with pytest.raises(KeelError) as caught:
            Grammar(small_vocabulary, REGEX, pattern)
        assert caught.value.status == status, pattern


def test_choices(small_vocabulary):
    choices = ["a", "ab", "é.", "", "ab"]
    texts = ["", "a", "ab", "é.", "b", "éa", "abc"]
    assert accepted(small_vocabulary, CHOICE, choices, texts) == texts[:4]
    for wrong in [[], [1], "a"]:
        with pytest.raises(KeelError):
            Grammar(small_vocabulary, CHOICE, wrong)


CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})'
WHOLE_MASKS = [
    ({"json": {"type": "string"}}, f'"{CHARACTER}*"', '"ab'),
    ({"json": {"type": "string", "maxLength": 9}}, f'"{CHARACTER}{{0,9}}"', '"ab'),
    ({"json": {"type": "string", "minLength": 6, "maxLength": 35}}, f'"{CHARACTER}{{6,35}}"', '"a'),
    ({"regex": r"[a-z ]{2,12}\.\d+"}, r"[a-z ]{2,12}\.[0-9]+", "the"),
    ({"regex": r"\p{L}{0,6}"}, r"\p{L}{0,6}", "é"),
    ({"sequence": [{"free": {"until": "ing"}}, " "]}, "(?s)(?:(?!ing).)*ing ", "go"),
]


@pytest.mark.parametrize("name", ["mistral", pytest.param("qwen", marks=pytest.mark.slow)])
def test_whole_masks_of_real_vocabularies(build, vocabulary, name):
    tokenizer = Tokenizer(build, vocabulary(name))
    texts = {}
    for token in range(len(tokenizer)):
        text = tokenizer.token_bytes(token).decode(errors="replace")
        if "\ufffd" not in text and tokenizer.decode([token, token], skip_special=True):
            texts[token] = text
    ids = {text: token for token, text in texts.items()}
    for part, pattern, prefix in WHOLE_MASKS:
        matcher = Matcher(Grammar(tokenizer, PARTS, part))
        assert matcher.follow(ids[character] for character in prefix)
        mask, can_start = matcher.mask().tolist(), regex.compile(pattern).fullmatch
        wrong = [
            t for i, t in texts.items() if mask[i] != bool(can_start(prefix + t, partial=True))
        ]
        assert not wrong, part
