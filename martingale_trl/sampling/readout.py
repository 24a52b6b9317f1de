"""What a read-out is: a choice of places in a trace, and a way to read the belief held at each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from martingale_trl.data.records import Message
from martingale_trl.sampling.backend import Backend
from martingale_trl.sampling.call_log import Caller

# Room for a judge that thinks before it answers. One that does not stops after a line.
JUDGE_MAX_NEW_TOKENS = 2048


@dataclass(frozen=True, slots=True)
class Trace:
    text: str
    prompt: list[Message]
    question: str
    options: tuple[str, str]
    is_cut_off: bool
    """The token limit ended it, not the model."""


@dataclass(frozen=True, slots=True)
class Excerpt:
    """A trace up to the character offset `end`."""

    trace: Trace
    end: int

    @property
    def text(self) -> str:
        return self.trace.text[: self.end]

    @property
    def is_whole(self) -> bool:
        return self.end >= len(self.trace.text) and not self.trace.is_cut_off


@dataclass(frozen=True, slots=True)
class Unreadable:
    error: str
    """`cause` or `cause: detail`."""


@dataclass(frozen=True, slots=True)
class ReaderModels:
    """The models that a read-out chosen by name may call."""

    judge: Backend | None = None
    policy: Backend | None = None
    judge_max_new_tokens: int = JUDGE_MAX_NEW_TOKENS


class Readout(Protocol):
    name: str
    needs_stated_prior: bool
    """Whether the built-in prompts should ask for a probability before the reasoning."""

    def identity(self) -> dict[str, Any]:
        """Whatever decides `read`'s results. Two read-outs that share it are one reader."""

    def cuts(self, trace: Trace) -> list[int] | Unreadable:
        """The offsets at which to read: the prior's first and the posterior's last."""

    def read(self, excerpts: Sequence[Excerpt], caller: Caller) -> Sequence[float | Unreadable]:
        """The belief in the first option at the end of each excerpt. Models are called through `caller`."""
