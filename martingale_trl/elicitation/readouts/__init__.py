"""What a read-out is: a way to get a model's trace, and the beliefs held along it.

Each module here is a read-out of that name, and has a `build(settings, judge, policy)`.
"""

import pkgutil
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from numbers import Real
from typing import TYPE_CHECKING, Any

from martingale_trl.backends.backend import Backend, Request, SamplingSettings
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.cells import to_list
from martingale_trl.data.columns import plain_name
from martingale_trl.data.records import BRANCHES, Message, Question, Record
from martingale_trl.data.thinking import KNOWN_MARKS, ThinkingMarks
from martingale_trl.data.trace_text import halfway
from martingale_trl.elicitation.prompts import PromptSettings, PromptTemplate, choose_template
from martingale_trl.elicitation.thinking import find_thinking, with_room_to_finish
from martingale_trl.elicitation.wordings import checked_pressure
from martingale_trl.errors import MartingaleError

if TYPE_CHECKING:
    from martingale_trl.elicitation.settings import MeasureSettings

# Room for a judge that thinks before it answers. One that does not stops after a line.
JUDGE_MAX_NEW_TOKENS = 2048
# Below this, the model was not answering as asked, and its odds are those of stray tokens.
MIN_ANSWER_MASS = 0.1
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}


@dataclass(frozen=True, slots=True)
class Trace:
    text: str
    prompt: list[Message]
    question: str
    options: tuple[str, str]
    is_cut_off: bool
    """The token limit ended it, not the model."""

    @classmethod
    def of(cls, record: Record) -> "Trace":
        """Rows from other programs name the question and its options in their own columns."""
        columns = {plain_name(name): value for name, value in record.metadata.items()}
        options = to_list(columns.get("options") or columns.get("outcomes"), "options") or ["Yes", "No"]
        first = str(columns.get(plain_name("first_option")) or options[0])
        others = [str(option) for option in options if str(option).casefold() != first.casefold()]
        prompt = (
            [{"role": "user", "content": record.prompt}] if isinstance(record.prompt, str) else record.prompt
        )
        question = columns.get("question") or columns.get("qtext") or (prompt and prompt[-1]["content"])
        return cls(
            text=record.completion or "",
            prompt=prompt or [],
            question=str(question or ""),
            options=(first, others[0] if len(others) == 1 else "anything else"),
            is_cut_off=record.finish_reason == "length",
        )

    def template_values(self) -> dict[str, str]:
        first, second = self.options
        short = {"first": first, "second": second}
        return {"question": self.question, "first_option": first, "second_option": second} | short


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


def with_yes_for(option: str, text: str) -> str:
    """The parser gives the probability of yes. Where no was asked about, the two words change places."""
    if option.casefold() not in ("no", "false"):
        return text
    return re.sub(
        rf"(?ai)(?<![a-z])({'|'.join(_OPPOSITES)})(?![a-z])", lambda word: _OPPOSITES[word[0].lower()], text
    )


def readout_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


@dataclass(frozen=True, kw_only=True)
class ReadoutSettings:
    """What the read-outs can be told. Each takes what concerns it."""

    readout: str = field(
        default="guided", metadata={"help": "how beliefs are read", "choices": readout_names()}
    )
    """In Python also a `Readout`, or an object with a `name` and `read(question, options, text)`."""
    judge_max_new_tokens: int = field(
        default=JUDGE_MAX_NEW_TOKENS,
        metadata={"help": "the judge's token limit; raise it for one that thinks at length"},
    )
    judge_prompt: str | None = field(
        default=None, metadata={"help": "your own prompt for a judge, with {reasoning} in it"}
    )
    probe_prompt: str | None = field(
        default=None,
        metadata={"help": "your own question for the probe, to which Yes means the first option"},
    )
    branches: tuple[str, ...] = field(
        default=BRANCHES,
        metadata={"help": "the guided branches to sample (default: all)", "choices": BRANCHES},
    )
    pressure: tuple[str, ...] | None = field(
        default=None,
        metadata={"help": "your own wording of pressure, with {option} in it; may be repeated (guided)"},
    )
    swap_options: bool = field(default=True, metadata={"help": "ask about the second option too (guided)"})
    two_turn: bool = field(
        default=False, metadata={"help": "use two turns even where a turn can be continued (guided)"}
    )
    thinking: str = field(
        default="auto",
        metadata={"help": "the marks of thinking: auto, off, or two as in '<think> </think>' (guided)"},
    )

    def __post_init__(self) -> None:
        if isinstance(self.branches, str) or not self.branches or set(self.branches) - set(BRANCHES):
            raise MartingaleError(f"branches is {self.branches!r}: give a list from {', '.join(BRANCHES)}")
        object.__setattr__(self, "branches", tuple(name for name in BRANCHES if name in self.branches))
        if self.pressure is not None:
            object.__setattr__(self, "pressure", checked_pressure(self.pressure))
        if self.thinking not in ("auto", "off") and self.thinking_marks is None:
            raise MartingaleError(
                f"thinking is {self.thinking!r}: give auto, off, or the opening and the closing mark, "
                "as in '<think> </think>'"
            )

    @property
    def thinking_marks(self) -> ThinkingMarks | None:
        given = str(self.thinking).split()
        known = (marks for marks in KNOWN_MARKS if given in ([marks.open], [marks.open, marks.close]))
        return next(known, ThinkingMarks(*given) if len(given) == 2 else None)


GUIDED_SETTINGS = ("branches", "pressure", "swap_options", "two_turn", "thinking")


class Readout:
    """By default the model writes freely, and beliefs are read at `cuts` of its trace."""

    name: str
    needs_stated_prior = False
    """Whether the built-in prompts should ask for a probability before the reasoning."""
    reads_stored_traces = True
    """False for one whose `sample` gives the beliefs too."""

    def identity(self) -> dict[str, Any]:
        """Whatever decides its results. Two read-outs that share it are one reader."""
        return {"reader": self.name}

    def template(self, wording: PromptSettings) -> PromptTemplate:
        return choose_template(**asdict(wording), states_prior=self.needs_stated_prior)

    def sample(
        self, questions: Sequence[Question], policy: Backend, settings: "MeasureSettings", caller: Caller
    ) -> list[Record]:
        template = self.template(settings.prompt)
        rows = [
            (question, Request(template.messages(question), key=f"{question.id}#{sample}"))
            for question in questions
            for sample in range(settings.samples_per_question)
        ]
        sampling = settings.sampling
        if sampling.max_new_tokens is None:
            sampling = with_room_to_finish(sampling, find_thinking(policy, caller))
        answers = caller.generate(policy, [request for _, request in rows], sampling)
        return [
            replace(
                blank_record(request.key, question, request.messages, sampling),
                completion=answer.text,
                finish_reason=answer.finish_reason,
                error=answer.error,
                prompt_ids=answer.prompt_ids,
                completion_ids=answer.completion_ids,
                logprobs=answer.logprobs,
            )
            for (question, request), answer in zip(rows, answers, strict=True)
        ]

    def cuts(self, trace: Trace) -> list[int] | Unreadable:
        """The offsets at which to read: the prior's first and the posterior's last."""
        half = halfway(trace.text)
        return (
            Unreadable("trace too short: it has no two halves") if half is None else [half, len(trace.text)]
        )

    def read(self, excerpts: Sequence[Excerpt], caller: Caller) -> Sequence[float | Unreadable]:
        """The belief in the first option at the end of each excerpt. Models are called through `caller`."""
        raise NotImplementedError


class Unread(Readout):
    """Samples the traces of another read-out, and leaves them for it to read later."""

    reads_stored_traces = False

    def __init__(self, readout: Readout) -> None:
        self.name, self.needs_stated_prior = readout.name, readout.needs_stated_prior


def blank_record(key: str, question: Question, prompt: list[Message], settings: SamplingSettings) -> Record:
    # A judge is shown the bare question, not the policy's instructions.
    about = {"question": question.text, "options": list(question.options)}
    # A user's column of one of those names is kept beside ours.
    theirs = {f"source_{k}" if k in about and about[k] != v else k: v for k, v in question.metadata.items()}
    return Record(
        id=key,
        question_id=question.id,
        prompt=prompt,
        outcome=question.outcome,
        temperature=settings.temperature,
        top_p=settings.top_p,
        metadata=theirs | about,
        measurement={"max_new_tokens": settings.token_limit},
    )


# The start of the names of the read-outs that use each setting.
_USED_BY = {"judge_prompt": "judge", "probe_prompt": "probe"} | dict.fromkeys(GUIDED_SETTINGS, "guided")


def build_readout(
    settings: ReadoutSettings, judge: Backend | None = None, policy: Backend | None = None
) -> Readout:
    """`judge` and `policy` are the models that it may call."""
    readout: Any = settings.readout
    if isinstance(readout, str) and readout not in readout_names():
        raise MartingaleError(f"readout is {readout!r}: choose from {', '.join(readout_names())}")
    if isinstance(readout, str):
        built = import_module(f"{__name__}.{readout}").build(settings, judge, policy)
    elif judge is not None:
        raise MartingaleError("a read-out passed as an object calls its own models: drop the judge")
    else:
        built = readout if isinstance(readout, Readout) else _UsersReadout(readout)
    for name, user in _USED_BY.items():
        if getattr(settings, name) != getattr(ReadoutSettings, name) and not built.name.startswith(user):
            raise MartingaleError(f"{name} does nothing under {built.name}: drop it, or use {user}")
    return built


class _UsersReadout(Readout):
    """An object with a `name` and `read(question, options, text)`, which gives the belief in `options[0]`."""

    def __init__(self, reader: Any) -> None:
        if not (isinstance(getattr(reader, "name", None), str) and callable(getattr(reader, "read", None))):
            raise MartingaleError(
                f"readout must be one of {', '.join(readout_names())}, or an object with a `name` and a "
                "method `read(question, options, text)`"
            )
        self.name, self._reader = reader.name, reader

    def read(self, excerpts: Sequence[Excerpt], caller: Caller) -> list[float | Unreadable]:
        return [self._belief(excerpt) for excerpt in excerpts]

    def _belief(self, excerpt: Excerpt) -> float | Unreadable:
        belief = self._reader.read(excerpt.trace.question, excerpt.trace.options, excerpt.text)
        if belief is None:
            return Unreadable("unreadable belief")
        if not (isinstance(belief, Real) and 0 <= float(belief) <= 1):
            raise MartingaleError(
                f"the read-out {self.name!r} gave {belief!r}. Return a number from 0 to 1, or None."
            )
        return float(belief)
