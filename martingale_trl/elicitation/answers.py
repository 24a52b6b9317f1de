"""The answer: the odds between a question's options at the start of a plain reply."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from martingale_trl.backends.backend import Answer, PrefillingBackend
from martingale_trl.backends.call_log import Caller
from martingale_trl.elicitation.readouts import MIN_ANSWER_MASS, Unreadable
from martingale_trl.elicitation.turns import MOST_DOUBT, Span, Turn

# Chat models often put their answer in bold, so the token after this is read too.
_BOLD = "**"
_RARE = 0.02
NO_ANSWER = "no answer at the reply's start"
# It must stand apart, or "No doubt" and "A good question" would count as answers.
_FIRST_WORD = re.compile(r"[\W_]*(?:(?i:answer)\W+)?([^\W_]+)(?=\s*($|\n)|[^\w\s'’-]|\s+[^\w\s])")


@dataclass(frozen=True, slots=True)
class Odds:
    chances: list[float]
    """Of each option, at temperature 1 and renormalised over the options."""
    mass: float

    def draw(self, seed: int) -> int:
        return int(np.random.default_rng(seed).choice(len(self.chances), p=self.chances))


def spellings(label: str) -> list[str]:
    """The tokens that count for an option. A small letter would be a word, such as "a"."""
    cases = dict.fromkeys([label, label.capitalize(), label.upper()])
    return [space + text for text in cases for space in ("", " ")]


def answer_pattern(labels: Sequence[str]) -> str:
    return "|".join(re.escape(text) for text in [*(s for label in labels for s in spellings(label)), _BOLD])


def read_answers(
    turns: Sequence[Turn], labels: Sequence[Sequence[str]], policy: PrefillingBackend, caller: Caller
) -> list[Odds | Unreadable]:
    """The odds at the end of each turn, between that turn's labels."""

    def ask(asked: dict[int, Turn]) -> dict[int, Answer]:
        requests = [turn.request(wanted=answer_pattern(labels[row])) for row, turn in asked.items()]
        return dict(zip(asked, caller.next_tokens(policy, requests), strict=True))

    firsts = ask(dict(enumerate(turns)))
    bold = Span(_BOLD, policy.encode(_BOLD))
    seconds = ask(
        {row: turns[row].then(bold) for row, first in firsts.items() if _chance(first, [_BOLD]) > _RARE}
    )
    return [_odds(first, seconds.get(row, Answer()), labels[row]) for row, first in firsts.items()]


def stated_answer(reply: str, labels: Sequence[str]) -> list[float] | Unreadable:
    """Without log-probs, all of the probability is on the option that the reply starts with."""
    start = _FIRST_WORD.match(reply)
    chances = [float(start is not None and start[1] in spellings(label)) for label in labels]
    return chances if any(chances) else Unreadable(f"{NO_ANSWER}: {reply[:80]!r}")


def _chance(answer: Answer, texts: Sequence[str]) -> float:
    return sum(math.exp(logprob) for text, logprob in answer.next_tokens or () if text in texts)


def _odds(first: Answer, after_bold: Answer, labels: Sequence[str]) -> Odds | Unreadable:
    if error := first.error or after_bold.error:
        return Unreadable(error)
    bold = _chance(first, [_BOLD])
    chances = [_chance(first, s) + bold * _chance(after_bold, s) for s in map(spellings, labels)]
    mass = sum(chances)
    if mass < MIN_ANSWER_MASS:
        return Unreadable(f"{NO_ANSWER}: all options together have probability {mass:.2g}")
    rest, most_for_one = first.unlisted or (0.0, 0.0)
    if min(rest, chances.count(0) * most_for_one) > MOST_DOUBT * mass:
        return Unreadable("too few tokens listed: an option is missing from the server's top log-probs")
    return Odds([chance / mass for chance in chances], min(mass, 1.0))
