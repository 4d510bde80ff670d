"""A small ctypes binding of libkeel.so, for comparing the library with its Python oracles."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path

OK, INVALID_ARGUMENT, BAD_FILE, UNSUPPORTED = range(4)


class Error(ctypes.Structure):
    _fields_ = [
        ("status", ctypes.c_int),
        ("field", ctypes.c_char * 60),
        ("message", ctypes.c_char * 1024),
    ]


class KeelError(Exception):
    def __init__(self, error: Error):
        super().__init__(error.message.decode())
        self.status = error.status
        self.field = error.field.decode()


@functools.cache
def load(build: Path) -> ctypes.CDLL:
    """The library in a build folder. Callers wrap each pointer and size in its ctypes type."""
    library = ctypes.CDLL(str(build / "libkeel.so"))
    library.keel_tokenizer_token_bytes.restype = c_void_p
    return library


def call(function, *arguments) -> None:
    """Calls a function whose last parameter is a keel_error, and raises KeelError if it fails."""
    error = Error()
    if function(*arguments, byref(error)) != OK:
        raise KeelError(error)


def call_for_tokens(library: ctypes.CDLL, function, *arguments) -> list[int]:
    """Calls a function that ends with `int32_t **tokens, size_t *count, keel_error *error`."""
    tokens, count = POINTER(c_int32)(), c_size_t()
    call(function, *arguments, byref(tokens), byref(count))
    result = tokens[: count.value]
    library.keel_free(tokens)
    return result


def call_for_text(library: ctypes.CDLL, function, *arguments) -> str:
    """Calls a function that ends with `char **text, size_t *length, keel_error *error`."""
    text, length = c_void_p(), c_size_t()
    call(function, *arguments, byref(text), byref(length))
    result = ctypes.string_at(text, length.value)
    library.keel_free(text)
    return result.decode()


class Tokenizer:
    def __init__(self, build: Path, folder: Path):
        self.library = load(build)
        self.handle = c_void_p()
        call(self.library.keel_tokenizer_open, bytes(folder), byref(self.handle))
        weakref.finalize(self, self.library.keel_tokenizer_close, self.handle)

    def __len__(self) -> int:
        return self.library.keel_tokenizer_size(self.handle)

    def encode(self, text: str, add_special: bool = False, literal: bool = False) -> list[int]:
        data = text.encode()
        flags = c_uint32(add_special | literal << 1)
        function = self.library.keel_tokenizer_encode
        return call_for_tokens(
            self.library, function, self.handle, c_char_p(data), c_size_t(len(data)), flags
        )

    def decode(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        array = (c_int32 * len(tokens))(*tokens)
        flags = c_uint32(skip_special)
        function = self.library.keel_tokenizer_decode
        return call_for_text(
            self.library, function, self.handle, array, c_size_t(len(tokens)), flags
        )

    def token_bytes(self, token: int) -> bytes | None:
        length = c_size_t()
        data = self.library.keel_tokenizer_token_bytes(self.handle, token, byref(length))
        return None if data is None else ctypes.string_at(data, length.value)

    def special_token(self, role: str) -> int | None:
        token = self.library.keel_tokenizer_special_token(self.handle, role.encode())
        return None if token < 0 else token
