"""A few hundred tokens that straddle JSON's syntax, markers and characters in awkward ways."""

import json
import random
from pathlib import Path

import numpy as np
from libkeel import Tokenizer
from libkeel_grammar import Grammar, Matcher

WORDS = r"""{" ": ":" ", "," "} "] }, ], [] {} ]} }} :[ :{ ,{ "" \" \\ \n \u \u00 d83d \ud
    true false null ru 00 12 99 -1 .5 0. e- 1e 0, 1} ab abc why answer é 日本 😀 a" é"
    </ think think> >a >{ <tool _call> parameter =a"""
PIECES = [*WORDS.split(), "  ", "\n\n", "\n  ", ": ", ', "', " a", ">\n", "\n</", "x" * 40]
BROKEN = [b"\xe6\x97", b"\xf0\x9f", b"\x98\x80", b'\xa9"', b"a\xc3", b"\xed\xa0", b"\xe0\x80"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CONTROL = ["<|end|>", "<|python_tag|>"]


def byte_alphabet() -> dict[int, str]:
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {byte: chr(byte) for byte in visible} | {b: chr(256 + i) for i, b in enumerate(hidden)}


class SmallVocabulary(Tokenizer):
    def __init__(self, build: Path, folder: Path):
        import tokenizers

        alphabet = byte_alphabet()
        pieces = [bytes([byte]) for byte in range(256)] + [p.encode() for p in PIECES] + BROKEN
        spellings = ["".join(alphabet[byte] for byte in piece) for piece in pieces]
        source = tokenizers.Tokenizer(
            tokenizers.models.BPE({spelling: i for i, spelling in enumerate(spellings)}, [])
        )
        source.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        source.decoder = tokenizers.decoders.ByteLevel()
        source.add_tokens(ADDED)
        source.add_special_tokens(CONTROL)
        source.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": CONTROL[0]}))
        super().__init__(build, folder)
        self.pieces = pieces + [text.encode() for text in ADDED + CONTROL]
        self.ids = {piece: i for i, piece in enumerate(self.pieces)}
        self.end = self.ids[b"<|end|>"]

    def matcher(self, kind: int, source) -> Matcher:
        return Matcher(Grammar(self, kind, source), [self.end])

    def split(self, text: str, rng: random.Random) -> list[int]:
        """One of the many ways to spell the text."""
        data, tokens = text.encode(), []
        while data:
            starts = [data[:n] for n in range(1, min(len(data), 12) + 1) if data[:n] in self.ids]
            piece = starts[-1] if rng.random() < 0.7 else rng.choice(starts)
            tokens.append(self.ids[piece])
            data = data[len(piece) :]
        return tokens

    def wander(self, matcher: Matcher, rng: random.Random, limit: int = 300) -> bytes | None:
        """A random reply, which grows keener to close what it has opened; None if it is cut."""
        closes = np.array([piece[-1:] in b'"]}@' for piece in self.pieces])
        closes[self.end] = True
        matcher.reset()
        reply = b""
        for step in range(limit):
            mask = matcher.mask()
            keen = rng.random() < 0.1 + step / 100 and (mask & closes).any()
            token = int(rng.choice(np.flatnonzero(mask & closes if keen else mask)))
            assert matcher.accept(token), (reply, self.pieces[token])
            if token == self.end:
                return reply
            reply += self.pieces[token]
        return None
