"""The types that pass between stages."""

from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1
READER_KEY = "reader"
"""In a record's metadata: a fingerprint of the judge or probe that read its beliefs."""

Message = dict[str, str]
Prompt = str | list[Message]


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

    @property
    def drop_cause(self) -> str | None:
        """Why this row cannot be scored, or None if it can."""
        if self.error is not None:
            return self.error.partition(":")[0]
        return None if self.beliefs else "unreadable belief"
