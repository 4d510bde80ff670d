"""The part of keel.h that the package uses, for ctypes.

A struct has the name of its C type in camel case. It leaves out `reserved` fields, which are
padding, and may end early, as in an older header. A test holds all this to the header.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from keel._errors import BY_STATUS, KeelError

NATIVE = Path(__file__).parent / "native"

ENCODE_ADD_SPECIAL = 1
DECODE_SKIP_SPECIAL = 1
GRAMMAR_PARTS = 3
TOOLS_GENERIC = 0
TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED = range(3)
PIECE_REASONING, PIECE_CONTENT, PIECE_CALL, PIECE_ARGUMENTS = range(4)
EVENT_PROMPT, EVENT_TOKEN, EVENT_FINISH = range(3)
FINISH_STOP = 1


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Error(Structure):
    _fields_ = [("status", c_int32), ("field", c_char * 60), ("message", c_char * 1024)]

    def exception(self) -> KeelError:
        kind = BY_STATUS.get(self.status, KeelError)
        return kind(self.message.decode(errors="replace"), self.field.decode())


class Chat(Structure):
    _fields_ = [
        ("size", c_size_t),
        *fields(c_char_p, "messages tools template_arguments"),
        *fields(c_bool, "omit_generation_prompt continue_final_message"),
        *fields(c_bool, "parse_control_tokens hoist_system_messages"),
    ]


class ReplyOptions(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("prompt", POINTER(c_int32)),
        ("prompt_count", c_size_t),
        ("tools", c_char_p),
        ("allowed_tools", POINTER(c_char_p)),
        ("allowed_tool_count", c_size_t),
        ("answer", c_char_p),
        *fields(c_int32, "tool_choice thinking_budget"),
        *fields(c_bool, "limit_thinking single_call keep_reasoning_in_content"),
    ]


class ReplyPiece(Structure):
    _fields_ = [("kind", c_int32), ("text", POINTER(c_char)), ("length", c_size_t)]


class ModelInfo(Structure):
    _fields_ = [
        ("architecture", c_char_p),
        *fields(c_int32, "layers hidden_size feed_forward_size heads kv_heads head_size"),
        *fields(c_int32, "vocabulary_size context_length"),
        ("tied_head", c_bool),
        ("rotary", c_char_p),
        *fields(c_uint64, "parameters weight_bytes kv_bytes_per_token"),
        ("tensor_count", c_size_t),
        ("eos_tokens", POINTER(c_int32)),
        ("eos_token_count", c_size_t),
        ("warnings", POINTER(c_char_p)),
        ("warning_count", c_size_t),
    ]


class Options(Structure):
    _fields_ = [
        ("size", c_size_t),
        *fields(c_char_p, "device numerics cpu_isa"),
        *fields(c_int32, "threads max_model_len max_num_seqs max_num_batched_tokens"),
        *fields(c_int32, "block_size num_blocks"),
        ("gpu_memory_utilization", c_float),
        *fields(c_bool, "disable_prefix_caching enforce_eager"),
        ("num_state_slots", c_int32),
        ("expand_weights", c_bool),
        ("gpu_kernels", c_char_p),
    ]


class RuntimeInfo(Structure):
    _fields_ = [
        *fields(c_char_p, "device device_name numerics"),
        *fields(c_int32, "numerics_version threads max_model_len max_num_seqs"),
        *fields(c_int32, "max_num_batched_tokens block_size num_blocks"),
        ("notice", c_char_p),
        ("num_state_slots", c_int32),
        ("dequantized", c_bool),
    ]


class LogitBias(Structure):
    _fields_ = [("token", c_int32), ("bias", c_float)]


class RequestOptions(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("prompt", POINTER(c_int32)),
        ("prompt_count", c_size_t),
        *fields(c_int32, "max_tokens n"),
        ("seed", c_uint64),
        ("temperature", c_float),
        ("top_k", c_int32),
        *fields(c_float, "top_p min_p repetition_penalty presence_penalty frequency_penalty"),
        ("logit_bias", POINTER(LogitBias)),
        ("logit_bias_count", c_size_t),
        ("stop", POINTER(c_char_p)),
        ("stop_count", c_size_t),
        ("stop_token_ids", POINTER(c_int32)),
        ("stop_token_count", c_size_t),
        *fields(c_bool, "ignore_eos keep_special_tokens"),
        *fields(c_bool, "logprobs prompt_logprobs logits logits_hash"),
        ("top_logprobs", c_int32),
        ("cache_salt", c_char_p),
        *fields(c_void_p, "notify notify_argument"),
        ("marks", POINTER(c_int32)),
        ("mark_count", c_size_t),
        ("grammar", c_void_p),
        ("embedding", c_bool),
        ("embedding_size", c_int32),
        ("reply_format", c_void_p),
    ]


class TokenLogprob(Structure):
    _fields_ = [("token", c_int32), ("logprob", c_float)]


class Event(Structure):
    _fields_ = [
        *fields(c_int32, "kind choice"),
        ("text", POINTER(c_char)),
        ("text_length", c_size_t),
        *fields(c_int32, "token position"),
        ("logprob", c_float),
        ("top_count", c_int32),
        ("top", POINTER(TokenLogprob)),
        ("logits", POINTER(c_float)),
        ("logits_hash", c_uint64),
        ("finish_reason", c_int32),
        ("stop_string", c_char_p),
        *fields(c_int32, "stop_token cached_tokens"),
        ("error", POINTER(Error)),
    ]


ReplyListener = ctypes.CFUNCTYPE(None, c_void_p, POINTER(ReplyPiece))

# Each function's result and parameters.
_STATUS, _POINTER = c_int32, c_void_p
FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "keel_version": (c_char_p, []),
    "keel_free": (None, [_POINTER]),
    "keel_tokenizer_encode": (_STATUS, [_POINTER, _POINTER, c_size_t, c_uint32, *[_POINTER] * 3]),
    "keel_tokenizer_decode": (_STATUS, [_POINTER, _POINTER, c_size_t, c_uint32, *[_POINTER] * 3]),
    "keel_chat_encode_with_marks": (_STATUS, [_POINTER] * 7),
    "keel_chat_template_tool_format": (c_int32, [_POINTER]),
    "keel_grammar_compile": (_STATUS, [_POINTER, c_int32, _POINTER, c_size_t, _POINTER, _POINTER]),
    "keel_grammar_release": (None, [_POINTER]),
    "keel_reply_format_create": (_STATUS, [_POINTER] * 4),
    "keel_reply_format_destroy": (None, [_POINTER]),
    "keel_reply_parser_create": (_STATUS, [_POINTER] * 5),
    "keel_reply_parser_destroy": (None, [_POINTER]),
    "keel_reply_parser_push": (_STATUS, [_POINTER, _POINTER, c_size_t, _POINTER]),
    "keel_reply_parser_finish": (_STATUS, [_POINTER, c_bool, _POINTER]),
    "keel_model_open": (_STATUS, [_POINTER] * 3),
    "keel_model_close": (None, [_POINTER]),
    "keel_model_get_info": (POINTER(ModelInfo), [_POINTER]),
    "keel_model_digest": (c_uint64, [_POINTER]),
    "keel_model_get_tokenizer": (_STATUS, [_POINTER] * 3),
    "keel_model_get_chat_template": (_STATUS, [_POINTER] * 3),
    "keel_engine_create": (_STATUS, [_POINTER] * 4),
    "keel_engine_destroy": (None, [_POINTER]),
    "keel_engine_get_info": (POINTER(RuntimeInfo), [_POINTER]),
    "keel_request_defaults": (None, [_POINTER, _POINTER, c_size_t]),
    "keel_engine_submit": (_STATUS, [_POINTER] * 4),
    "keel_request_poll": (POINTER(Event), [_POINTER]),
    "keel_request_release": (None, [_POINTER]),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads on first use. Each call into it lets other Python threads run."""
    loaded = ctypes.CDLL(str(NATIVE / "libkeel.so"))
    for name, (result, parameters) in FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded


def call(function: Callable[..., int], *arguments: object) -> None:
    """Calls a function whose last parameter is a keel_error, and raises that if it fails."""
    error = Error()
    if function(*arguments, byref(error)):
        raise error.exception()


def call_for_handle(function: Callable[..., int], *arguments: object) -> c_void_p:
    """Calls a function that ends with `T **handle, keel_error *error`."""
    handle = c_void_p()
    call(function, *arguments, byref(handle))
    return handle


def call_for_tokens(function: Callable[..., int], *arguments: object) -> list[int]:
    """Calls a function that ends with `int32_t **tokens, size_t *count, keel_error *error`."""
    tokens, count = POINTER(c_int32)(), c_size_t()
    call(function, *arguments, byref(tokens), byref(count))
    return take_tokens(tokens, count)


def call_for_text(function: Callable[..., int], *arguments: object) -> str:
    """Calls a function that ends with `char **text, size_t *length, keel_error *error`."""
    text, length = c_void_p(), c_size_t()
    call(function, *arguments, byref(text), byref(length))
    result = ctypes.string_at(text, length.value)
    library().keel_free(text)
    return result.decode()


def take_tokens(tokens: "ctypes._Pointer[c_int32]", count: c_size_t) -> list[int]:
    """Copies an array that the library has allocated, and frees it."""
    result = list(tokens[: count.value])
    library().keel_free(tokens)
    return result
