"""From messages to a prompt, and from a reply's text to a message."""

import ctypes
import itertools
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, byref, c_int32, c_size_t, c_void_p, sizeof, string_at
from typing import Any

from keel import _c
from keel._errors import InvalidArgumentError, UnsupportedError
from keel._options import assign, grammar_part, to_json

TOOL_CHOICES = {
    "auto": _c.TOOL_CHOICE_AUTO,
    "none": _c.TOOL_CHOICE_NONE,
    "required": _c.TOOL_CHOICE_REQUIRED,
}


class ChatEncoder:
    """The model's template, with the options of one call."""

    def __init__(self, model: c_void_p, options: Mapping[str, Any]) -> None:
        library = _c.library()
        self.template = _c.call_for_handle(library.keel_model_get_chat_template, model)
        tools = to_json(options.get("tools") or None)
        if tools and library.keel_chat_template_tool_format(self.template) == _c.TOOLS_GENERIC:
            message = "this model's template has no format of tool calls that Keel knows"
            raise UnsupportedError(message, "tools")
        tool_choice = options.get("tool_choice", "auto")
        if tool_choice not in list(TOOL_CHOICES):
            raise InvalidArgumentError("tool_choice must be auto, none or required", "tool_choice")

        continues = options.get("continue_final_message", False)
        if continues and "json_schema" in options:
            message = "json_schema does not go with continue_final_message: it would start anew"
            raise InvalidArgumentError(message, "json_schema")
        self.chat = _c.Chat(size=sizeof(_c.Chat))
        assign(
            self.chat,
            tools=tools,
            template_arguments=to_json(options.get("chat_template_kwargs")),
            omit_generation_prompt=continues or not options.get("add_generation_prompt", True),
            continue_final_message=continues,
            parse_control_tokens=options.get("parse_control_tokens"),
            hoist_system_messages=options.get("hoist_system_messages"),
        )
        self.reply = _c.ReplyOptions(size=sizeof(_c.ReplyOptions))
        assign(
            self.reply,
            tools=tools,
            answer=grammar_part(options),
            tool_choice=TOOL_CHOICES[tool_choice],
            thinking_budget=options.get("thinking_token_budget"),
            limit_thinking=options.get("thinking_token_budget", -1) != -1,
        )

    def encode(self, messages: object) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and its marks."""
        assign(self.chat, messages=to_json(messages) or "null")
        tokens, marks = [(POINTER(c_int32)(), c_size_t()) for _ in range(2)]
        arguments = self.template, byref(self.chat), *map(byref, (*tokens, *marks))
        _c.call(_c.library().keel_chat_encode_with_marks, *arguments)
        return _c.take_tokens(*tokens), _c.take_tokens(*marks)

    def create_format(self, prompt: "ctypes.Array[c_int32]") -> c_void_p:
        self.reply.prompt, self.reply.prompt_count = prompt, len(prompt)
        create = _c.library().keel_reply_format_create
        return _c.call_for_handle(create, self.template, byref(self.reply))


def split_reply(reply_format: c_void_p, text: bytes, cut: bool) -> list[tuple[int, bytes]]:
    """The kind and the text of each piece."""
    library, pieces = _c.library(), []

    def keep(_: int, piece: "ctypes._Pointer[_c.ReplyPiece]") -> None:
        pieces.append((piece[0].kind, string_at(piece[0].text, piece[0].length)))

    listener = _c.ReplyListener(keep)
    parser = _c.call_for_handle(library.keel_reply_parser_create, reply_format, listener, None)
    try:
        _c.call(library.keel_reply_parser_push, parser, text, len(text))
        _c.call(library.keel_reply_parser_finish, parser, cut)
    finally:
        library.keel_reply_parser_destroy(parser)
    return pieces


def call_ids(prompt: Sequence[int], seed: int, choice: int) -> Iterator[str]:
    """The ids that the server gives a reply's calls: they replay, and differ between turns."""

    def chain(so_far: int, value: int) -> int:
        return (so_far * 0x9E3779B97F4A7C15 + value) % 2**64

    state = chain(seed + 1, choice)
    for token in prompt:
        state = chain(state, token)
        state ^= state >> 32
    for index in itertools.count():
        yield f"call_{chain(state, index):016x}"


def parse_message(
    reply_format: c_void_p, text: bytes, cut: bool, ids: Iterator[str]
) -> dict[str, Any]:
    reasoning, content = bytearray(), bytearray()
    calls: list[tuple[bytes, bytearray]] = []
    for kind, piece in split_reply(reply_format, text, cut):
        if kind == _c.PIECE_REASONING:
            reasoning += piece
        elif kind == _c.PIECE_CONTENT:
            content += piece
        elif kind == _c.PIECE_CALL:
            calls.append((piece, bytearray()))
        elif kind == _c.PIECE_ARGUMENTS:
            calls[-1][1].extend(piece)

    message: dict[str, Any] = {"role": "assistant", "content": content.decode()}
    if reasoning:
        message["reasoning_content"] = reasoning.decode()
    for name, arguments in calls:
        function = {"name": name.decode(), "arguments": arguments.decode()}
        call = {"id": next(ids), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    return message
