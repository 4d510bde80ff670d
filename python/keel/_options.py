"""The options of a call, and their way into C structs.

ctypes would wrap a large integer, end a string at NUL and take a number for an address, so values
pass through here.
"""

import ctypes
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_char_p, c_int32
from typing import Any, Literal, TypedDict

from keel import _c
from keel._errors import InvalidArgumentError


class GenerateOptions(TypedDict, total=False):
    """The keywords of LLM.generate. They mean what they do in a request; None is the default."""

    max_tokens: int | None
    n: int | None
    seed: int | Sequence[int] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None
    top_logprobs: int | None
    logits: bool | None
    cache_salt: str | None


class ChatOptions(GenerateOptions, total=False):
    """The keywords of LLM.chat."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | None
    thinking_token_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    parse_control_tokens: bool | None
    hoist_system_messages: bool | None


def given(options: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """The options that are not None."""
    if unknown := options.keys() - known:
        names = ", ".join(sorted(known))
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {names}")
    return {name: value for name, value in options.items() if value is not None}


def plain(value: Any) -> Any:
    """Turns numpy's, pandas' and PyTorch's arrays and scalars into lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def to_json(value: object) -> str | None:
    def convert(item: object) -> object:
        if isinstance(item, Mapping):
            return dict(item)
        if (converted := plain(item)) is item:
            raise TypeError(f"a {type(item).__name__} cannot be written as JSON")
        return converted

    return None if value is None else json.dumps(value, default=convert)


def utf8(text: str) -> bytes:
    """Half a surrogate pair becomes U+FFFD, as it does in a request."""
    try:
        return str.encode(text)
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace").encode()


def c_string(name: str, text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {text!r}")
    if "\0" in text:
        raise InvalidArgumentError(f"{name} must not hold a NUL", name)
    return utf8(text)


def token_list(name: str, tokens: Any, limit: int = 2**31) -> list[int]:
    try:
        if isinstance(tokens, (bytes, bytearray)):
            raise TypeError("they are bytes")
        result = list(map(operator.index, plain(tokens)))
    except TypeError as cause:
        raise TypeError(f"{name} must be a list of token ids: {cause}") from None
    for token in (min(result), max(result)) if result else ():
        if not 0 <= token < limit:
            raise InvalidArgumentError(f"{name} has token {token}, which the model lacks", name)
    return result


def c_array(kind: Any, items: Sequence[object]) -> Any:
    return (kind * len(items))(*items)


def assign(struct: ctypes.Structure, **values: Any) -> None:
    """Sets the fields of strings, numbers and flags whose values are not None."""
    kinds = {field[0]: field[1] for field in struct._fields_}
    for name, value in values.items():
        if (value := plain(value)) is None:
            continue
        try:
            setattr(struct, name, c_string(name, value) if kinds[name] is c_char_p else value)
        except TypeError:
            raise TypeError(f"{name} cannot be {value!r}") from None
        if isinstance(stored := getattr(struct, name), int) and stored != value:
            raise InvalidArgumentError(f"{name} cannot be {value!r}", name)


def for_each(name: str, value: Any, count: int) -> list[Any]:
    """Gives each of `count` prompts its value of an option that may be a list."""
    if isinstance(value := plain(value), str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        message = f"a list of {name}s needs one for each prompt: {count}, not {len(value)}"
        raise InvalidArgumentError(message, name)
    return list(value)


def choice_list(choice: Any) -> list[str]:
    texts = plain(choice)
    is_list = isinstance(texts, Sequence) and not isinstance(texts, str)
    if not is_list or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"choice must be a list of strings, not {choice!r}")
    if not texts:
        raise InvalidArgumentError("choice must hold at least one string", "choice")
    return list(texts)


def grammar_part(options: Mapping[str, Any]) -> str | None:
    """The format of the text, as a part of KEEL_GRAMMAR_PARTS."""
    kinds = {"json_schema": "json", "regex": "regex", "choice": "choice"}
    names = [name for name in kinds if name in options]
    if len(names) > 1:
        raise InvalidArgumentError(f"{names[1]} does not go with {names[0]}", names[1])
    if not names:
        return None
    value = options[names[0]]
    part = {kinds[names[0]]: choice_list(value) if "choice" in options else value}
    return to_json(part | {"name": "json_schema"} if "json" in part else part)


def bias_pairs(bias: Any) -> list[tuple[int, float]]:
    try:
        bias = dict(bias)
        amounts = [ctypes.c_float(amount).value for amount in bias.values()]
        return list(zip(token_list("logit_bias", bias), amounts, strict=True))
    except TypeError:
        raise TypeError("logit_bias must map token ids, as integers, to numbers") from None


def set_sampling(request: _c.RequestOptions, options: Mapping[str, Any]) -> None:
    """Sets what the prompts of a call share."""
    scalars = ["max_tokens", "n", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
    scalars += ["presence_penalty", "frequency_penalty", "ignore_eos", "top_logprobs", "logits"]
    assign(request, **{name: options.get(name) for name in [*scalars, "cache_salt"]})
    if request.top_k == -1:  # vLLM's way to turn it off
        request.top_k = 0
    request.keep_special_tokens = not options.get("skip_special_tokens", True)

    stop = options.get("stop", [])
    stops = [c_string("stop", text) for text in ([stop] if isinstance(stop, str) else stop)]
    request.stop, request.stop_count = c_array(c_char_p, stops), len(stops)
    ends = token_list("stop_token_ids", options.get("stop_token_ids", []))
    request.stop_token_ids, request.stop_token_count = c_array(c_int32, ends), len(ends)
    pairs = bias_pairs(options.get("logit_bias", {}))
    request.logit_bias, request.logit_bias_count = c_array(_c.LogitBias, pairs), len(pairs)
