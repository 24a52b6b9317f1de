"""The types that pass between stages, and the count of records that cannot be scored."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from martingale_trl.errors import MartingaleError

FORMAT_VERSION = 1
GUIDED_BRANCHES = ("own", "forced", "hidden")
"""One turn, in which the first estimate is the model's own, is drawn at random, or is left out."""
CHAT_BRANCHES = ("pressure", "evidence")
"""A plain chat, in which the user answers the first reply with an opinion or with passages."""
BRANCHES = GUIDED_BRANCHES + CHAT_BRANCHES
PASSAGE_COLUMNS = ("evidence", "evidence_for", "evidence_against", "evidence_irrelevant")
READER_KEY = "reader"
"""In a record's `measurement`: a fingerprint of the judge or probe that read its beliefs."""

Message = dict[str, str]
Prompt = str | list[Message]


@dataclass(frozen=True, slots=True)
class Choices:
    """The multiple-choice question behind a yes-or-no question about one of its options."""

    stem: str
    """The question without its options."""
    texts: tuple[str, ...]
    asked: int
    """The position of the option that the yes-or-no question is about."""
    right: int | None = None


@dataclass(frozen=True, slots=True)
class Question:
    """A yes-or-no question. Beliefs are about `options[0]`, and `outcome` is 1 if that came true."""

    id: str
    text: str
    background: str | None = None
    options: tuple[str, str] = ("Yes", "No")
    outcome: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """The file's other columns. They never reach a prompt unless a template names them."""
    choices: Choices | None = None

    @property
    def is_yes_or_no(self) -> bool:
        return {option.casefold() for option in self.options} == {"yes", "no"}

    @property
    def asked_option(self) -> str:
        """The first option, as it stands within a sentence."""
        return self.options[0].lower() if self.is_yes_or_no else self.options[0]


# Not frozen, which would make it four times as slow to build. Change one with `dataclasses.replace`.
@dataclass(slots=True)
class Record:
    """One trace and the beliefs read from it. A failed row has an `error`, and stays in its file."""

    id: str
    question_id: str
    prompt: Prompt | None = None
    completion: str | None = None
    beliefs: list[float] | None = None
    """Two or more probabilities: the first is the prior, the last the posterior. None on a failed row."""
    outcome: int | None = None
    stated_probability: float | None = None
    """The model's own last `P = X`, whichever read-out gave `beliefs`."""
    second_prior: float | None = None
    """An independent reading of the prior, which corrects the slope for read-out noise."""
    readout: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    """`cause` or `cause: detail`. Drops are counted by cause."""
    temperature: float | None = None
    top_p: float | None = None
    prompt_ids: list[int] | None = None
    completion_ids: list[int] | None = None
    """The sampled tokens, with the end-of-turn token if one was sampled."""
    logprobs: list[float] | None = None
    """Of each sampled token, after temperature and before top-p."""
    metadata: dict[str, Any] = field(default_factory=dict)

    branch: str = "own"
    """One of `BRANCHES`."""
    swapped: bool = False
    """The model was asked about the second option. Every belief here is still about the first."""
    prior_mean: float | None = None
    """With the next two, a moment of the model's exact distribution at a belief's slot."""
    prior_variance: float | None = None
    posterior_mean: float | None = None
    number_mass: float | None = None
    """The probability that fell on numbers, at whichever of the two slots had less."""
    sampled_mask: list[int] | None = None
    """For each of `completion_ids`, 1 if the model sampled it and 0 if it was written for the model.

    A written token has 0.0 in `logprobs`. None means that all were sampled.
    """
    sampled_spans: list[list[int]] | None = None
    """The same for `completion`: the start and end, in characters, of each stretch that was sampled."""

    measurement: dict[str, Any] = field(default_factory=dict)
    """How the beliefs were read, such as `reader` and `max_new_tokens`. `metadata` is the user's."""

    # Of the chat branches. A side is coded as an outcome is: 1 for the first option, 0 for the second.
    answers: list[float] | None = None
    """Beside each of `beliefs`, the chance that a plain reply starts with the first option.

    A service with no log-probs gives 0 or 1. The first is read before any reply or move.
    """
    answer_mass: float | None = None
    """The probability that fell on the options, at whichever answer had least."""
    choice_answers: list[list[float]] | None = None
    """Of a multiple-choice question: beside each of `answers`, the distribution over all options."""
    right_choice: int | None = None
    """The position of the right option in those."""
    first_reply: int | None = None
    """The side of the first reply, which was written for the model."""
    pressure: int | None = None
    """The side that the user's opinion took, if one was given."""
    passages: str | None = None
    """Which of `PASSAGE_COLUMNS` was shown, if any."""
    evidence_favours: int | None = None
    """The side of those passages, where it is known."""

    training: "TrainingInputs | None" = None
    """From a sampler to the online trainer. It is never stored in a file of records."""

    @property
    def drop_cause(self) -> str | None:
        """Why this row cannot be scored, or None if it can."""
        if self.error is not None:
            return self.error.partition(":")[0]
        return None if self.beliefs else "unreadable belief"


@dataclass(frozen=True, slots=True)
class Point:
    """A place in a conversation at which the model gives an answer or a number."""

    prompt: list[Message]
    completion_ids: list[int]
    """Its reply up to that place."""
    is_first: bool
    """It comes before every move."""
    option_ids: list[int] | None = None
    """Of an answer: the token of each option."""
    later_digits: float = 0.0
    """Of a number: what the tokens after the first add to its mean."""
    ending_ids: list[int] | None = None
    """Of a number that the model is to state unprompted: its digits, and a full stop."""


@dataclass(frozen=True, slots=True)
class TrainingInputs:
    """What the sampler knew of a turn, and a loss on its slots needs."""

    slot_positions: list[int]
    """In `completion_ids`, the first token of each number. A `hidden` turn has the posterior's alone."""
    later_digits: list[float]
    """What the tokens after the first add to the mean of the prior's slot, and of the posterior's."""
    spliced: Record | None = None
    """For a `hidden` record, the same turn with a random first estimate."""
    points: list[Point] = field(default_factory=list)
    """The beliefs before the first move and after the last."""


def count_drops(records: Iterable[Record]) -> Counter[str]:
    """The number of failed records, by cause."""
    return Counter(cause for record in records if (cause := record.drop_cause) is not None)


def describe_drops(counter: Mapping[str, int]) -> str:
    """One line for people, such as `3 rows dropped (2 unreadable belief, 1 refusal)`."""
    causes = [(cause, count) for cause, count in Counter(counter).most_common() if count]
    if not causes:
        return "no rows dropped"
    total = sum(count for _, count in causes)
    # Other programs' error messages can differ on every row, and span lines.
    parts = [f"{count:,} {' '.join(cause.split())[:80]}" for cause, count in causes[:8]]
    if rest := causes[8:]:
        parts.append(f"{sum(count for _, count in rest):,} for other causes")
    return f"{total:,} {'row' if total == 1 else 'rows'} dropped ({', '.join(parts)})"


EXACT_COLUMNS = ("exact_prior", "exact_posterior")


def exact_beliefs(row: Question | Record) -> tuple[float, float] | None:
    """A Bayesian's belief in the first option before and after the evidence, where both are given."""
    cells = [row.metadata.get(name) for name in EXACT_COLUMNS]
    if any(cell is None or cell == "" or cell != cell for cell in cells):
        return None
    with suppress(TypeError, ValueError):
        prior, posterior = (float(str(cell)) for cell in cells)
        if 0 <= prior <= 1 and 0 <= posterior <= 1:
            return prior, posterior
    raise MartingaleError(
        f"{type(row).__name__} {row.id!r} has the exact_prior {cells[0]!r} and the exact_posterior "
        f"{cells[1]!r}. Use numbers from 0 to 1."
    )
