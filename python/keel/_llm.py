"""The class that users meet."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int32, c_void_p, sizeof
from typing import Any, NoReturn, Self, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from keel import _c, _options
from keel._chat import ChatEncoder
from keel._engine import Call, Engine, blame, locate
from keel._errors import InvalidArgumentError
from keel._options import ChatOptions, GenerateOptions, assign, c_array, for_each, token_list
from keel._request import Request
from keel._results import Generation, Scores

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Prompt: TypeAlias = str | TokenIds
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


class LLM:
    """A model, loaded on a device.

    `model` is a folder, a GGUF file or a Hugging Face name, and the keywords are the engine's flags
    on the command line. Any number of threads may call an LLM at once, and their prompts are
    batched together, which changes no bit of a result. Ctrl-C cancels a call and nothing else.
    """

    fingerprint: str
    """The `system_fingerprint` of a response. Where it is equal, so are the logits."""
    device: str
    vocab_size: int
    """The number of logits in a row."""
    max_model_len: int

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | None = None,
        numerics: str | None = None,
        cpu_isa: str | None = None,
        gpu_kernels: str | None = None,
        threads: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        block_size: int | None = None,
        num_blocks: int | None = None,
        num_state_slots: int | None = None,
        gpu_memory_utilization: float | None = None,
        enable_prefix_caching: bool = True,
        enforce_eager: bool = False,
        expand_weights: bool = False,
    ) -> None:
        options = _c.Options(size=sizeof(_c.Options))
        assign(
            options,
            device=device,
            numerics=numerics,
            cpu_isa=cpu_isa,
            gpu_kernels=gpu_kernels,
            threads=threads,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            num_blocks=num_blocks,
            num_state_slots=num_state_slots,
            gpu_memory_utilization=gpu_memory_utilization,
            disable_prefix_caching=not enable_prefix_caching,
            enforce_eager=enforce_eager,
            expand_weights=expand_weights,
        )
        self._engine = Engine()
        self._close = weakref.finalize(self, self._engine.close)
        try:
            self._engine.load(locate(os.fsdecode(model)), options)
            self._describe()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Frees the model. Calls in progress on other threads stop, and raise KeelError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an LLM cannot be pickled or copied; create it in the process that uses it")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text; by default those that `generate` would give it."""
        flags = _c.ENCODE_ADD_SPECIAL if add_special_tokens else 0
        data, encode = _options.utf8(text), _c.library().keel_tokenizer_encode
        with self._engine.in_use():
            return _c.call_for_tokens(encode, self._tokenizer(), data, len(data), flags)

    def decode(self, token_ids: TokenIds, *, skip_special_tokens: bool = False) -> str:
        flags = _c.DECODE_SKIP_SPECIAL if skip_special_tokens else 0
        tokens = c_array(c_int32, token_list("token_ids", token_ids))
        decode = _c.library().keel_tokenizer_decode
        with self._engine.in_use():
            return _c.call_for_text(decode, self._tokenizer(), tokens, len(tokens), flags)

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of them
        self, prompts: Prompt, **options: Unpack[GenerateOptions]
    ) -> Generation: ...
    @overload
    def generate(
        self, prompts: Sequence[Prompt], **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    def generate(self, prompts: Any, **options: Any) -> Generation | list[Generation]:
        """Continues a text or a list of token ids. A list of prompts gives a list of results."""
        options = _options.given(options, GenerateOptions.__optional_keys__)
        batch, is_one = _as_batch(prompts, lambda first: isinstance(first, int))

        def work(call: Call) -> list[Generation]:
            shared = self._sampling(options)
            requests = self._prepare(call, batch, lambda prompt: self._request(shared, prompt))
            with contextlib.ExitStack() as stack:
                if part := _options.grammar_part(options):
                    shared.grammar = grammar = self._compile(part.encode())
                    stack.callback(_c.library().keel_grammar_release, grammar)
                return self._sample(call, requests, options.get("seed"))

        results = self._engine.call(work)
        return results[0] if is_one else results

    @overload
    def chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Generation: ...
    @overload
    def chat(
        self, messages: Sequence[Conversation], **options: Unpack[ChatOptions]
    ) -> list[Generation]: ...
    def chat(self, messages: Any, **options: Any) -> Generation | list[Generation]:
        """Answers a list of OpenAI messages. A list of such lists gives a list of results."""
        options = _options.given(options, ChatOptions.__optional_keys__)
        if isinstance(messages, (str, Mapping)):
            raise TypeError('messages must be a list, such as [{"role": "user", "content": "Hi"}]')
        batch, is_one = _as_batch(messages, lambda first: isinstance(first, Mapping))

        def work(call: Call) -> list[Generation]:
            shared, encoder = self._sampling(options), ChatEncoder(self._engine.model, options)

            def make_request(conversation: Conversation) -> Request:
                tokens, marks = encoder.encode(conversation)
                request = self._request(shared, tokens)
                request.marks, request.create_format = marks, encoder.create_format
                return request

            return self._sample(call, self._prepare(call, batch, make_request), options.get("seed"))

        results = self._engine.call(work)
        return results[0] if is_one else results

    @overload
    def score(  # type: ignore[overload-overlap]
        self, token_ids: Prompt, *, start: int = 1, top_logprobs: int = 0, logits: bool = False
    ) -> Scores: ...
    @overload
    def score(
        self,
        token_ids: Sequence[Prompt],
        *,
        start: int | Sequence[int] = 1,
        top_logprobs: int = 0,
        logits: bool = False,
    ) -> list[Scores]: ...
    def score(
        self, token_ids: Any, *, start: Any = 1, top_logprobs: int = 0, logits: bool = False
    ) -> Scores | list[Scores]:
        """Scores token_ids[start:], each token given all before it. A list gives a list.

        The scores of generated tokens are those that `generate` or `chat` gave, bit for bit.
        """
        batch, is_one = _as_batch(token_ids, lambda first: isinstance(first, int))
        jobs = list(zip(batch, for_each("start", start, len(batch)), strict=True))

        def work(call: Call) -> list[Scores]:
            shared = self._defaults()
            assign(shared, max_tokens=0, prompt_logprobs=True)
            assign(shared, top_logprobs=top_logprobs, logits=logits)

            def make_request(job: tuple[Prompt, int]) -> Request:
                request = self._request(shared, job[0])
                request.start, length = job[1], len(request.tokens)
                if request.start not in range(1, length + 1):
                    message = f"start must be from 1 to the length of {length}, not {job[1]!r}"
                    raise InvalidArgumentError(message, "start")
                return request

            requests = self._prepare(call, jobs, make_request)
            call.run(requests, self._window)
            return [request.scores() for request in requests]

        results = self._engine.call(work)
        return results[0] if is_one else results

    def _describe(self) -> None:
        library, engine = _c.library(), self._engine
        model = library.keel_model_get_info(engine.model).contents
        runtime = library.keel_engine_get_info(engine.handle).contents
        profile = f"{runtime.numerics.decode()}-v{runtime.numerics_version}"
        expanded = "-expanded" if runtime.dequantized else ""
        self.fingerprint = (
            f"keel-{profile}-{library.keel_model_digest(engine.model):016x}{expanded}"
        )
        self.device = runtime.device.decode()
        self.vocab_size, self.max_model_len = model.vocabulary_size, runtime.max_model_len
        self._window = 2 * runtime.max_num_seqs  # so that a free place never waits for Python
        for text in filter(None, [*model.warnings[: model.warning_count], runtime.notice]):
            warnings.warn(text.decode(errors="replace"), stacklevel=3)

    def _tokenizer(self) -> c_void_p:
        if not self._engine.tokenizer:
            raise InvalidArgumentError("this model has no tokenizer, so it runs on token ids only")
        return self._engine.tokenizer

    def _compile(self, part: bytes) -> c_void_p:
        arguments = self._tokenizer(), _c.GRAMMAR_PARTS, part, len(part)
        return _c.call_for_handle(_c.library().keel_grammar_compile, *arguments)

    def _defaults(self) -> _c.RequestOptions:
        """The model's own sampling settings, and a fresh seed."""
        options = _c.RequestOptions()
        _c.library().keel_request_defaults(self._engine.model, byref(options), sizeof(options))
        return options

    def _sampling(self, options: Mapping[str, Any]) -> _c.RequestOptions:
        shared = self._defaults()
        shared.logprobs = True
        _options.set_sampling(shared, options)
        return shared

    def _request(self, shared: _c.RequestOptions, prompt: Prompt) -> Request:
        tokens = self.encode(prompt) if isinstance(prompt, str) else prompt
        tokens = token_list("prompt", tokens, self.vocab_size)
        if not 1 <= len(tokens) <= self.max_model_len:
            message = f"a prompt must have from 1 to {self.max_model_len} tokens, not {len(tokens)}"
            raise InvalidArgumentError(message, "prompt")
        return Request(shared, tokens, self.vocab_size)

    def _prepare(
        self, call: Call, batch: list[Any], make_request: Callable[[Any], Request]
    ) -> list[Request]:
        """Checks every prompt before any runs, so that a bad one wastes no work."""
        requests = []
        for index, item in enumerate(batch):
            call.check()
            try:
                requests.append(make_request(item))
            except Exception as error:
                blame(error, index, len(batch))
                raise
        return requests

    def _sample(self, call: Call, requests: list[Request], seed: object) -> list[Generation]:
        for request, value in zip(requests, for_each("seed", seed, len(requests)), strict=True):
            own = self._defaults()
            assign(own, seed=value)
            request.seed = own.seed
        call.run(requests, self._window)
        return [request.generation() for request in requests]


def _as_batch(given: Any, is_element: Callable[[object], bool]) -> tuple[list[Any], bool]:
    """Gives a list of prompts, and whether `given` was a single one."""
    if isinstance(given, (str, bytes)):
        return [given], True
    if isinstance(given, Mapping):
        raise TypeError("prompts must be a text, a list of token ids or a list of either")
    items = list(_options.plain(given))
    is_one = bool(items) and is_element(_options.plain(items[0]))
    return ([items] if is_one else items), is_one
