"""What the Python package leaves out of libkeel.so, for comparing it with its Python oracles."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int32, c_size_t, c_void_p
from pathlib import Path

from keel import KeelError as KeelError
from keel import _c
from keel._c import call, call_for_text, call_for_tokens

OK, INVALID_ARGUMENT, BAD_FILE, UNSUPPORTED = range(4)


def load(build: Path) -> ctypes.CDLL:
    """For a function that the package does not declare, wrap pointers and sizes in their types."""
    assert (_c.NATIVE / "libkeel.so").samefile(build / "libkeel.so")
    library = _c.library()
    library.keel_tokenizer_token_bytes.restype = c_void_p
    return library


class Tokenizer:
    def __init__(self, build: Path, folder: Path):
        self.library = load(build)
        self.handle = c_void_p()
        call(self.library.keel_tokenizer_open, bytes(folder), byref(self.handle))
        weakref.finalize(self, self.library.keel_tokenizer_close, self.handle)

    def __len__(self) -> int:
        return self.library.keel_tokenizer_size(self.handle)

    def encode(self, text: str, add_special: bool = False, literal: bool = False) -> list[int]:
        data, flags = text.encode(), add_special | literal << 1
        function = self.library.keel_tokenizer_encode
        return call_for_tokens(function, self.handle, data, len(data), flags)

    def decode(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        array = (c_int32 * len(tokens))(*tokens)
        function = self.library.keel_tokenizer_decode
        return call_for_text(function, self.handle, array, len(tokens), skip_special)

    def token_bytes(self, token: int) -> bytes | None:
        length = c_size_t()
        data = self.library.keel_tokenizer_token_bytes(self.handle, token, byref(length))
        return None if data is None else ctypes.string_at(data, length.value)

    def special_token(self, role: str) -> int | None:
        token = self.library.keel_tokenizer_special_token(self.handle, role.encode())
        return None if token < 0 else token
