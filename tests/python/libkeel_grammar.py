"""A ctypes binding of grammars and matchers."""

import ctypes
import json
import weakref
from collections.abc import Iterable, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_size_t, c_uint8, c_void_p

import numpy as np
from libkeel import INVALID_ARGUMENT, KeelError, Tokenizer, call

JSON_SCHEMA, REGEX, CHOICE, PARTS = range(4)


class MatcherOptions(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("end_tokens", POINTER(c_int32)),
        ("end_token_count", c_size_t),
        ("vocabulary_size", c_int32),
        ("reserved", c_uint8 * 4),
    ]


class Grammar:
    """`source` is a pattern, or the value to give as JSON."""

    def __init__(self, tokenizer: Tokenizer, kind: int, source):
        self.tokenizer = tokenizer
        self.handle = c_void_p()
        data = (source if kind == REGEX else json.dumps(source)).encode()
        arguments = tokenizer.handle, kind, c_char_p(data), c_size_t(len(data)), byref(self.handle)
        call(tokenizer.library.keel_grammar_compile, *arguments)
        weakref.finalize(self, tokenizer.library.keel_grammar_release, self.handle)


class Matcher:
    def __init__(self, grammar: Grammar, end_tokens: Sequence[int] = (), vocabulary: int = 0):
        self.tokenizer = grammar.tokenizer
        self.library = grammar.tokenizer.library
        self.library.keel_matcher_is_complete.restype = c_bool
        self.library.keel_matcher_is_finished.restype = c_bool
        self.vocabulary = vocabulary or len(grammar.tokenizer)
        self.handle = c_void_p()
        ends = (c_int32 * len(end_tokens))(*end_tokens)
        options = MatcherOptions(ctypes.sizeof(MatcherOptions), ends, len(ends), vocabulary)
        call(self.library.keel_matcher_create, grammar.handle, byref(options), byref(self.handle))
        weakref.finalize(self, self.library.keel_matcher_destroy, self.handle)

    def raw_mask(self) -> bytes | None:
        words = c_void_p()
        call(self.library.keel_matcher_get_mask, self.handle, byref(words))
        return ctypes.string_at(words, (self.vocabulary + 7) // 8) if words else None

    def mask(self) -> np.ndarray:
        """A boolean for each token."""
        raw = self.raw_mask()
        if raw is None:
            return np.ones(self.vocabulary, bool)
        bits = np.unpackbits(np.frombuffer(raw, np.uint8), count=self.vocabulary, bitorder="little")
        return bits.view(bool)

    def accept(self, token: int) -> bool:
        try:
            call(self.library.keel_matcher_accept, self.handle, int(token))
        except KeelError as error:
            if error.status != INVALID_ARGUMENT:
                raise
            return False
        return True

    def follow(self, tokens: Iterable[int]) -> bool:
        """Starts over and takes the tokens, until one is refused. The mask must agree."""
        self.reset()
        for token in tokens:
            raw = self.raw_mask()
            allowed = raw is None or bool(raw[token // 8] >> token % 8 & 1)
            assert self.accept(token) == allowed
            if not allowed:
                return False
        return True

    def matches(self, text: str) -> bool:
        return self.follow(self.tokenizer.encode(text)) and self.is_complete()

    def is_complete(self) -> bool:
        return self.library.keel_matcher_is_complete(self.handle)

    def is_finished(self) -> bool:
        return self.library.keel_matcher_is_finished(self.handle)

    def reset(self) -> None:
        self.library.keel_matcher_reset(self.handle)
