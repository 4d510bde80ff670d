"""One prompt's way through the engine, from its options to its results."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from ctypes import byref, c_float, c_int32, c_void_p, sizeof, string_at
from typing import Any

import numpy as np

from keel import _c
from keel._chat import call_ids, parse_message
from keel._options import c_array
from keel._results import Choice, Generation, Scores


class Tape:
    """Collects the events of one choice, or of a scored prompt."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.logprobs = array("f")
        self.top, self.logits, self.text = bytearray(), bytearray(), bytearray()

    def add(self, event: _c.Event, vocab_size: int) -> None:
        self.token_ids.append(event.token)
        self.logprobs.append(event.logprob)
        if event.top_count:
            self.top += string_at(event.top, event.top_count * sizeof(_c.TokenLogprob))
        if event.logits:
            self.logits += string_at(event.logits, vocab_size * sizeof(c_float))

    def scores(self, options: _c.RequestOptions, vocab_size: int) -> dict[str, Any]:
        """The fields of a Scores."""
        rows, width = len(self.token_ids), min(options.top_logprobs, vocab_size)
        top = np.frombuffer(self.top, np.dtype(_c.TokenLogprob)).reshape(rows, width)
        logits = np.frombuffer(self.logits, np.float32)
        return {
            "token_ids": self.token_ids,
            "logprobs": np.array(self.logprobs, np.float32),
            "top_token_ids": top["token"].copy() if width else None,
            "top_logprobs": top["logprob"].copy() if width else None,
            "logits": logits.reshape(rows, vocab_size) if options.logits else None,
        }


class Request:
    """A prompt that waits, runs or has finished. `options` is shared with the call's others."""

    def __init__(self, options: _c.RequestOptions, tokens: list[int], vocab_size: int) -> None:
        self.options, self.tokens, self.vocab_size = options, tokens, vocab_size
        self.seed = 0
        self.start = 1  # the first position to score
        self.marks: list[int] = []
        self.create_format: Callable[[Any], c_void_p] | None = None  # of a chat, from its tokens
        self.handle, self.format = c_void_p(), c_void_p()
        self.tapes: defaultdict[int, Tape] = defaultdict(Tape)
        self.choices: dict[int, Choice] = {}
        self.scored = Tape()
        self.cached_tokens = 0

    def submit(self, engine: c_void_p) -> None:
        options = _c.RequestOptions.from_buffer_copy(self.options)
        prompt = c_array(c_int32, self.tokens)
        options.prompt, options.prompt_count = prompt, len(prompt)
        options.marks, options.mark_count = c_array(c_int32, self.marks), len(self.marks)
        options.seed = self.seed
        if self.create_format:
            options.reply_format = self.format = self.create_format(prompt)
        self.handle = _c.call_for_handle(_c.library().keel_engine_submit, engine, byref(options))

    def release(self) -> None:
        """Cancels it if it still runs."""
        _c.library().keel_request_release(self.handle)
        _c.library().keel_reply_format_destroy(self.format)
        self.handle, self.format = c_void_p(), c_void_p()

    def read_events(self, is_stopped: Callable[[], bool]) -> bool:
        """Takes what is ready, and says whether every choice has finished."""
        poll = _c.library().keel_request_poll
        while not is_stopped() and (pointer := poll(self.handle)):
            event = pointer.contents
            if event.kind == _c.EVENT_PROMPT and event.position >= self.start:
                self.scored.add(event, self.vocab_size)
            elif event.kind in (_c.EVENT_TOKEN, _c.EVENT_FINISH):
                tape = self.tapes[event.choice]
                tape.text += string_at(event.text, event.text_length)
                if event.kind == _c.EVENT_TOKEN:
                    tape.add(event, self.vocab_size)
                else:
                    self.finish(event)
        return len(self.choices) == int(self.options.n)

    def finish(self, event: _c.Event) -> None:
        if event.error:
            raise event.error.contents.exception()
        tape, stopped = self.tapes.pop(event.choice), event.finish_reason == _c.FINISH_STOP
        stop_token = event.stop_token if event.stop_token >= 0 else None
        cut = not stopped or bool(event.stop_string)
        self.cached_tokens = event.cached_tokens
        self.choices[event.choice] = Choice(
            **tape.scores(self.options, self.vocab_size),
            text=tape.text.decode(),
            finish_reason="stop" if stopped else "length",
            stop_reason=event.stop_string.decode() if event.stop_string else stop_token,
            message=self.message(event.choice, bytes(tape.text), cut) if self.format else None,
        )

    def message(self, choice: int, text: bytes, cut: bool) -> dict[str, Any]:
        seed = self.seed if self.options.temperature else 0  # nothing greedy depends on it
        return parse_message(self.format, text, cut, call_ids(self.tokens, seed, choice))

    def generation(self) -> Generation:
        return Generation(
            prompt_token_ids=self.tokens,
            seed=self.seed,
            choices=[self.choices[index] for index in sorted(self.choices)],
            cached_tokens=self.cached_tokens,
        )

    def scores(self) -> Scores:
        return Scores(**self.scored.scores(self.options, self.vocab_size))
