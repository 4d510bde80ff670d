"""Seeded text that is hard on tokenizers."""

import random

WORDS = """the The THE don't I'LL we've it'S 'ſ camelCaseWord ǅungla naïve Straße ﬁn İstanbul 7 42
    12345678 3.14 ١٢٣ ²³ ½ Ⅷ 〇 привет Ελληνικά مرحبا שלום नमस्ते สวัสดี 你好世界 こんにちは カタカナ
    한국어 🦊 👩‍👩‍👧 🇫🇷 ❤️ ... !!! -- // {"a":[1]} x_y ▁ ▁▁ Ġ Ċ <0x0A> <| |> < > / _"""
SPACES = [" "] * 6 + ["\n", "\n\n", "\r\n", "\t", "  ", " \n ", "\0"]
SPACES += list("\v\f\r\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff")
BLOCKS = [
    (0x00, 0x7F),
    (0x80, 0x24F),
    (0x300, 0x36F),  # combining marks
    (0x370, 0xFFF),
    (0x1100, 0x11FF),  # Hangul letters, which compose
    (0x1AB0, 0x1FFF),
    (0x2000, 0x33FF),
    (0xAC00, 0xAC40),
    (0xF900, 0xFFFF),
    (0x10000, 0x11FFF),
    (0x1F300, 0x1FAFF),
    (0x20000, 0x33000),
    (0x10FFF0, 0x10FFFF),
]


def fragment(rng, phrases):
    kind = rng.randrange(8)
    if kind < 2:
        return rng.choice(WORDS.split())
    if kind < 4:
        return rng.choice(SPACES) * rng.choice([1, 1, 1, 2, 3, 17])
    if kind < 6 or not phrases:
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(*block)) for _ in range(rng.randint(1, 4)))
    phrase = rng.choice(phrases)
    cut = rng.randint(0, len(phrase))
    return rng.choice([phrase, phrase, phrase, phrase[:cut], phrase[cut:]])


def fuzz(count, phrases=(), seed=0):
    """Texts of many scripts and kinds of white space, with `phrases` whole and cut among them."""
    rng = random.Random(seed)
    for _ in range(count):
        yield "".join(fragment(rng, phrases) for _ in range(rng.randrange(14)))


def scalars():
    return [chr(c) for c in range(0x110000) if not 0xD800 <= c <= 0xDFFF]
