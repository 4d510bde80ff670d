"""What calls give back. Later releases may add fields."""

import dataclasses
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """Tokens, and what the model made of each. Row i of every array belongs to token_ids[i].

    Logprobs come from the raw logits, before bias, penalties, temperature and filters. Two results
    are equal if every bit is.
    """

    token_ids: list[int]
    logprobs: NDArray[np.float32]
    top_token_ids: NDArray[np.int32] | None
    """With `top_logprobs`: the likeliest tokens at each position, likeliest first."""
    top_logprobs: NDArray[np.float32] | None
    logits: NDArray[np.float32] | None
    """With `logits`: the whole row that predicted each token."""

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_same(value, getattr(other, name)) for name, value in vars(self).items())


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Choice(Scores):
    """One reply. Its tokens include the one that stopped it, and its text does not."""

    text: str
    finish_reason: Literal["stop", "length"]
    stop_reason: str | int | None
    """The entry of `stop` or `stop_token_ids` that ended it."""
    message: dict[str, Any] | None
    """In a chat: the text as an OpenAI message, with any `reasoning_content` and `tool_calls`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """The replies to one prompt."""

    prompt_token_ids: list[int]
    seed: int
    """Given again, it gives the same choices."""
    choices: list[Choice]
    cached_tokens: int = dataclasses.field(compare=False)
    """How many of the prompt's tokens came from the prefix cache."""

    @property
    def text(self) -> str:
        """That of the first choice."""
        return self.choices[0].text


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return bool(np.array_equal(ours.view(np.int32), theirs.view(np.int32)))
    return type(ours) is type(theirs) and ours == theirs
