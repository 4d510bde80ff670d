"""The chat templates of libkeel.so, and a small tokenizer to try them with."""

import ctypes
import json
import weakref
from ctypes import byref, c_void_p
from pathlib import Path

import libkeel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from keel._c import Chat

TEMPLATES = Path(__file__).parents[1] / "templates"
CONTROL_TOKENS = ["<s>", "</s>", "<|open|>", "<|close|>", "<|system|>", "<|user|>", "<|assistant|>"]


def as_json(value) -> bytes | None:
    """Bytes are taken as JSON already."""
    return value if value is None or isinstance(value, bytes) else json.dumps(value).encode()


def make_chat(messages, tools=None, arguments=None, **flags) -> Chat:
    return Chat(ctypes.sizeof(Chat), as_json(messages), as_json(tools), as_json(arguments), **flags)


class ChatTemplate:
    def __init__(self, tokenizer: libkeel.Tokenizer, folder: Path):
        self.tokenizer = tokenizer
        self.library = tokenizer.library
        self.handle = c_void_p()
        function = self.library.keel_chat_template_open
        libkeel.call(function, bytes(folder), tokenizer.handle, byref(self.handle))
        weakref.finalize(self, self.library.keel_chat_template_close, self.handle)

    def render(self, messages, **options) -> str:
        chat = make_chat(messages, **options)
        function = self.library.keel_chat_render
        return libkeel.call_for_text(function, self.handle, byref(chat))

    def encode(self, messages, **options) -> list[int]:
        chat = make_chat(messages, **options)
        function = self.library.keel_chat_encode
        return libkeel.call_for_tokens(function, self.handle, byref(chat))


def save_byte_tokenizer(folder: Path) -> PreTrainedTokenizerFast:
    """One token a byte, plus CONTROL_TOKENS. Like Llama 3's, it adds a BOS to plain text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(CONTROL_TOKENS)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


class Workbench:
    """Keel and transformers side by side, on the byte tokenizer."""

    def __init__(self, build: Path, folder: Path):
        self.folder = folder
        self.oracle = save_byte_tokenizer(folder)
        self.tokenizer = libkeel.Tokenizer(build, folder)

    def compile(self, source: str) -> ChatTemplate:
        (self.folder / "chat_template.jinja").write_bytes(source.encode())
        return ChatTemplate(self.tokenizer, self.folder)

    def expect(self, source: str, messages, tools=None, arguments=None, **flags) -> str:
        """What transformers renders, given the options of ChatTemplate.render."""
        return self.oracle.apply_chat_template(
            messages,
            tools=tools,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=not any(flags.values()),
            continue_final_message=flags.get("continue_final_message", False),
            **arguments or {},
        )
