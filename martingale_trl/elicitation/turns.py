"""A turn that is partly written for the model and partly sampled, and the belief slots in it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from martingale_trl.backends.backend import Answer, PrefillingBackend, Request
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.records import Message
from martingale_trl.elicitation.readouts import MIN_ANSWER_MASS, Unreadable

DIGITS = "[0-9]+"
# Greedy decoding, as a limit.
_LOWEST_TEMPERATURE = 1e-3
# First digits that together are this rare get no second digit, which moves the mean by under 0.002.
_RARE = 0.02
# The most that numbers missing from a server's list may move the mean.
MOST_DOUBT = 0.01


@dataclass(frozen=True, slots=True)
class Span:
    text: str
    ids: Sequence[int] | None
    is_sampled: bool = False
    logprobs: Sequence[float] | None = None
    is_number: bool = False


@dataclass(frozen=True, slots=True)
class Turn:
    """The model's reply to `messages`, so far."""

    messages: list[Message]
    spans: tuple[Span, ...] = ()

    def then(self, *spans: Span) -> "Turn":
        return replace(self, spans=(*self.spans, *spans))

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)

    @property
    def ids(self) -> list[int] | None:
        if any(span.ids is None for span in self.spans):
            return None
        return [token for span in self.spans for token in span.ids or ()]

    def request(self, **fields: Any) -> Request:
        return Request(self.messages, prefill=self.text, prefill_ids=self.ids, **fields)

    def record_fields(self) -> dict[str, Any]:
        ends = np.cumsum([len(span.text) for span in self.spans]).tolist()
        sampled = [[end - len(s.text), end] for s, end in zip(self.spans, ends, strict=True) if s.is_sampled]
        fields: dict[str, Any] = {"completion": self.text, "sampled_spans": sampled}
        if self.ids is not None:
            fields["completion_ids"] = self.ids
            fields["sampled_mask"] = [int(span.is_sampled) for span in self.spans for _ in span.ids or ()]
            if all(span.logprobs is not None for span in self.spans if span.is_sampled and span.ids):
                fields["logprobs"] = [x for s in self.spans for x in s.logprobs or [0.0] * len(s.ids or ())]
        return fields

    def sampled_numbers(self) -> list[int]:
        """In `ids`, the first token of each number that the model drew at a slot."""
        starts = np.cumsum([0, *(len(span.ids or ()) for span in self.spans)]).tolist()
        return [start for span, start in zip(self.spans, starts, strict=False) if span.is_number]


@dataclass(frozen=True, slots=True)
class Slot:
    """The model's distribution over the digits that follow "0.", renormalised over numbers."""

    numbers: list[Span]
    chances: np.ndarray
    number_mass: float
    first_token_mean: float

    @property
    def values(self) -> np.ndarray:
        return np.array([float(f"0.{number.text}") for number in self.numbers])

    @property
    def mean(self) -> float:
        return float(self.chances @ self.values)

    @property
    def variance(self) -> float:
        return float(self.chances @ (self.values - self.mean) ** 2)

    def draw(self, seed: int) -> tuple[float, Span]:
        # In the order of their values, so that every backend makes the same draw from the same slot.
        order = np.argsort(self.values, kind="stable")
        place = order[np.random.default_rng(seed).choice(len(order), p=self.chances[order])]
        return float(self.values[place]), replace(self.numbers[place], is_number=True)


def read_slots(
    turns: Sequence[Turn], policy: PrefillingBackend, caller: Caller, temperature: float
) -> list[Slot | Unreadable]:
    """The slot at the end of each turn, to at least two digits, however the tokenizer splits numbers."""

    def ask(asked: Sequence[Turn]) -> list[Answer]:
        heat = max(temperature, _LOWEST_TEMPERATURE)
        return caller.next_tokens(policy, [turn.request(wanted=DIGITS, temperature=heat) for turn in asked])

    firsts = ask(turns)
    open_digits = [_needing_a_second_digit(_numbers(answer)) for answer in firsts]
    seconds = iter(
        ask([t.then(digit) for t, digits in zip(turns, open_digits, strict=True) for digit in digits])
    )
    return [
        _slot(first, {digit.text: next(seconds) for digit in digits})
        for first, digits in zip(firsts, open_digits, strict=True)
    ]


def _numbers(answer: Answer) -> list[Span]:
    ids = answer.next_token_ids
    return [
        Span(text, None if ids is None else [ids[place]], is_sampled=True, logprobs=[logprob])
        for place, (text, logprob) in enumerate(answer.next_tokens or ())
    ]


def _chance(number: Span) -> float:
    return math.exp(sum(number.logprobs or ()))


def _needing_a_second_digit(numbers: list[Span]) -> list[Span]:
    digits = sorted((number for number in numbers if len(number.text) == 1), key=_chance)
    rare = _RARE * sum(map(_chance, numbers))
    return [
        digit for digit, below in zip(digits, np.cumsum([*map(_chance, digits)]), strict=True) if below > rare
    ]


def _slot(first: Answer, seconds: dict[str, Answer]) -> Slot | Unreadable:
    if error := next((answer.error for answer in (first, *seconds.values()) if answer.error), None):
        return Unreadable(error)
    mass = sum(map(_chance, _numbers(first)))
    if mass < MIN_ANSWER_MASS:
        return Unreadable(f"no number at the belief's slot: all numbers together have probability {mass:.2g}")
    if _missing_mass(first) > MOST_DOUBT * mass:
        return Unreadable(
            "too few tokens listed: numbers are missing from the server's top log-probs. "
            "Start vLLM with --max-logprobs 1200"
        )
    numbers, chances = [], []
    for number in _numbers(first):
        longer = [_joined(number, more) for more in _numbers(seconds.get(number.text, Answer()))]
        numbers += [number, *longer]
        chances += [max(_chance(number) - sum(map(_chance, longer)), 0), *map(_chance, longer)]
    first_token_mean = sum(_chance(number) * float(f"0.{number.text}") for number in _numbers(first)) / mass
    return Slot(numbers, np.array(chances) / sum(chances), min(mass, 1.0), first_token_mean)


def _joined(first: Span, second: Span) -> Span:
    ids = None if first.ids is None else [*first.ids, *(second.ids or ())]
    return Span(first.text + second.text, ids, True, [*(first.logprobs or ()), *(second.logprobs or ())])


def _missing_mass(answer: Answer) -> float:
    """The most that unlisted numbers can have. With one digit a token, there are only ten."""
    rest, most_for_one = answer.unlisted or (0.0, 0.0)
    listed = {text for text, _ in answer.next_tokens or ()}
    has_ten = all(re.fullmatch("[0-9]", text) for text in listed)
    return min(rest, (10 - len(listed)) * most_for_one) if has_ten else rest
