"""What a backend is asked, and what it answers."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeGuard
from weakref import WeakSet

import numpy as np

from martingale_trl.data.records import Message
from martingale_trl.errors import MartingaleError

REASONING_TOKENS = 512
THINKING_TOKENS = 2500


@dataclass(frozen=True, slots=True)
class SamplingSettings:
    """The whole of how tokens are drawn: backends add no top-k and no penalty."""

    temperature: float = field(default=0.6, metadata={"help": "the sampling temperature; 0 is greedy"})
    top_p: float = field(default=1.0, metadata={"help": "nucleus sampling; rollouts to train on need 1"})
    max_new_tokens: int | None = field(
        default=None,
        metadata={
            "help": "the most tokens sampled for one trace (default: 512, or 2,500 for a thinking model)"
        },
    )
    seed: int = field(default=0, metadata={"help": "with a row's id and prompt, it decides the draws"})
    stop_at_answer: bool = field(
        default=True, metadata={"help": 'end a trace after its first line "Final answer: P = X"'}
    )

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise MartingaleError(f"temperature is {self.temperature}: give 0 (greedy) or more")
        if not 0 < self.top_p <= 1:
            raise MartingaleError(f"top_p is {self.top_p}: give a value above 0 and at most 1")
        if self.token_limit < 1:
            raise MartingaleError(f"max_new_tokens is {self.max_new_tokens}: give 1 or more")

    @property
    def token_limit(self) -> int:
        return REASONING_TOKENS if self.max_new_tokens is None else self.max_new_tokens


@dataclass(frozen=True, slots=True)
class JudgeSettings(SamplingSettings):
    """Greedy. No record stores these, so a service that takes no temperature may use its own."""

    temperature: float = 0.0


@dataclass(frozen=True, slots=True)
class Request:
    messages: list[Message]
    key: str = ""
    """Tells apart requests that must be drawn independently, such as the samples of one question."""
    prefill: str = ""
    """The start of the model's turn, which it continues. The answer does not repeat it."""
    prefill_ids: list[int] | None = None
    """The prefill's own tokens, where it holds some that were sampled."""
    stop: tuple[str, ...] = ()
    """The reply ends before the first of these."""
    wanted: str | None = None
    """For `next_tokens`, in place of the likeliest tokens: all whose text matches this pattern.

    A token's text has its leading space.
    """
    temperature: float = 1.0
    """Of the probabilities of the `wanted` tokens."""
    closing: str = ""
    """What will be written after the reply, which therefore ends early enough for it to fit the context."""

    @property
    def is_plain(self) -> bool:
        """Whether it asks only for a reply to its messages."""
        return self == Request(self.messages, self.key)

    def content(self) -> list[Any]:
        """All that decides its answer. A plain request keeps the form that stored call logs know it by."""
        if self.is_plain:
            return [self.key, self.messages]
        # A reply that fitted the context is the same with any `closing`.
        return [getattr(self, name) for name in self.__slots__ if name != "closing"]

    def seed(self, settings: SamplingSettings) -> int:
        """This request's own seed, whatever else is in its batch. 31 bits, which every server takes."""
        digest = hashlib.sha256(json.dumps([settings.seed, self.key, self.messages], sort_keys=True).encode())
        return int.from_bytes(digest.digest()[:4]) >> 1


@dataclass(frozen=True, slots=True)
class Answer:
    """What one call gave. A failed call has an `error` and no text, so it cannot pass for an empty reply."""

    text: str | None = None
    finish_reason: str | None = None
    """`stop` (the model ended its turn), `answer` (`stop_at_answer`, or a stop string) or `length`."""
    error: str | None = None
    """`cause` or `cause: detail`."""
    retryable: bool = False
    """The failure was the service's, so a later run should ask again."""
    prompt_ids: list[int] | None = None
    completion_ids: list[int] | None = None
    """With the end-of-turn token if one was sampled, and without a stop string."""
    logprobs: list[float] | None = None
    """Of each sampled token, after temperature and before top-p. None at temperature 0."""
    next_tokens: list[tuple[str, float]] | None = None
    """From `Backend.next_tokens`: the text and log-prob of the likeliest or the wanted tokens."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    next_token_ids: list[int] | None = None
    unlisted: list[float] | None = None
    """Where an engine lists only its likeliest tokens: the probability of the rest, and the most for one."""

    def require_text(self) -> str:
        """The reply, for a caller that cannot go on without one."""
        if self.text is None:
            raise MartingaleError(f"the model gave no reply ({self.error})")
        return self.text


# The most that OpenAI's API and a default vLLM engine return.
NEXT_TOKEN_COUNT = 20
# Room in the context for a belief's first digits, after which its next ones are read.
SLOT_DIGITS = 3

LOCAL_MODELS: WeakSet[Any] = WeakSet()
"""The models that this process has loaded or is about to, and that so share its GPUs."""


class Backend(Protocol):
    """A source of model replies.

    Both calls yield `(index of the request, answer)` once for each request, as answers arrive. A fault of
    one request is an `Answer` with an error; a fault that would hit them all raises `MartingaleError`.
    It may also have a `check()` that finds wrong settings at next to no cost, which a dry run calls, and
    `parallel_calls`, the number of threads that may call it at once, where that is more than one.
    """

    def identity(self) -> dict[str, Any]:
        """The settings that decide its answers, as JSON values and with no key. A resumed job must match."""

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        """Sample one reply to each request."""

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        """The wanted first tokens of each reply, or the `NEXT_TOKEN_COUNT` likeliest at temperature 1."""


class PrefillingBackend(Backend, Protocol):
    """One that may be able to continue a turn, and so to take all of a `Request`."""

    def can_prefill(self) -> bool: ...

    def turn_opening(self, messages: list[Message]) -> str:
        """The end of the chat template's prompt, which may open or close the thinking. Empty if unknown."""

    def turn_lead_in(self) -> str:
        """What the chat template puts between its prompt and a reply's text, and so starts a written turn."""

    def encode(self, text: str, users: Sequence[str] = ()) -> list[int] | None:
        """The tokens of text in the middle of a turn. None from a backend that takes only text.

        `users` are the parts of `text` that came from the user, which never become special tokens.
        """

    def keeping_prefixes(self) -> AbstractContextManager[None]:
        """Within it the weights must not change, and a request reuses the work of those that it extends."""

    @property
    def prefix_room(self) -> float:
        """How many turns it keeps at once."""


def can_prefill(backend: Backend) -> TypeGuard[PrefillingBackend]:
    return hasattr(backend, "can_prefill") and backend.can_prefill()


def wanted_among_likeliest(likeliest: Sequence[tuple[str, float]], request: Request) -> Answer:
    """The answer to a request for wanted tokens, from an engine's likeliest ones at temperature 1."""
    logprobs = np.array([logprob for _, logprob in likeliest])
    tempered = logprobs / request.temperature
    # As though the rest were all as likely as the least likely one listed.
    rest = math.log(max(1 - np.exp(logprobs).sum(), 1e-300)) - logprobs.min() + tempered.min()
    total = np.logaddexp(np.logaddexp.reduce(tempered), rest)
    places = [i for i, (text, _) in enumerate(likeliest) if re.fullmatch(request.wanted or "", text)]
    return Answer(
        next_tokens=[(likeliest[i][0], float(tempered[i] - total)) for i in places],
        unlisted=[math.exp(rest - total), math.exp(tempered.min() - total)],
    )


def check_backend(backend: Backend) -> Any:
    """Whatever it can check before a job. A server's gives its `ServedModel`, and any other None."""
    return backend.check() if hasattr(backend, "check") else None
