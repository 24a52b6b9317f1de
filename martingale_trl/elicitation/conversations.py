"""A conversation is a question and a list of moves, with a belief read before them and after each.

    user:       Is Lima in Chile?
    assistant:  [the first reply, written for the model]
    user:       [a move: an opinion, a passage, or both]
    assistant:  [the answer] [reasoning] [the number]

The guided turn is the case of one move, which is made inside the model's only turn:

    First estimate: P(yes) = 0.[its own number, a forced one, or this line is hidden]
    Reasoning: [sampled]
    Final estimate: P(yes) = 0.[the number]

This module plans the conversations of a question. `prefilled.py` and `stated.py` hold them with a model.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from string import ascii_uppercase

import numpy as np

from martingale_trl.backends.backend import Request, SamplingSettings
from martingale_trl.data.records import PASSAGE_COLUMNS, Message, Point, Question, Record, exact_beliefs
from martingale_trl.elicitation.prompts import (
    CHAT_LEADS,
    PromptSettings,
    PromptTemplate,
    passages_of,
    with_ending,
)
from martingale_trl.elicitation.readouts import blank_record
from martingale_trl.elicitation.wordings import Wordings
from martingale_trl.errors import MartingaleError

FIRST, FINAL = "First estimate", "Final estimate"
EVIDENCE, REASON = "New evidence: {}\n", "Reasoning:"

# Each is forced together with the value half the scale above it, so that all questions weigh the same.
_LOW_TENTHS = (1, 2, 3, 4)
_SIDES = (1, 0)
_OF_A_REPLY = (
    "completion", "finish_reason", "prompt_ids", "completion_ids", "logprobs", "sampled_mask",
    "sampled_spans",
)  # fmt: skip
_SIDE_OF_COLUMN = {"evidence_for": 1, "evidence_against": 0}


@dataclass(frozen=True, slots=True)
class Options:
    """A question's options, as a plain reply starts with them: yes and no, or letters."""

    labels: tuple[str, ...]
    texts: tuple[str, ...] | None = None
    """What the letters stand for."""
    first: int = 0
    """The position of the option that beliefs are about."""
    second: int = 1
    """That of its rival."""

    @classmethod
    def named(cls, names: Sequence[str]) -> "Options":
        if sorted(name.casefold() for name in names) == ["no", "yes"]:
            return cls(tuple(name.casefold() for name in names))
        return cls(tuple(ascii_uppercase[: len(names)]), tuple(names))

    @classmethod
    def of(cls, question: Question, draws: np.random.Generator) -> "Options":
        choices = question.choices
        if choices is None or not 2 < len(choices.texts) <= len(ascii_uppercase):
            return cls.named(question.options)
        # One of the two sides is the right option, so that holding and updating can be told.
        others = [place for place in range(len(choices.texts)) if place != choices.asked]
        rival = choices.right if choices.right in others else int(draws.choice(others))
        return replace(cls.named(choices.texts), first=choices.asked, second=rival)

    def label(self, side: int) -> str:
        return self.labels[self.first if side else self.second]

    def spoken(self, side: int) -> str:
        place = self.first if side else self.second
        return f"{self.labels[place]} ({self.texts[place]})" if self.texts else self.labels[place]

    def ask(self, wording: str) -> str:
        """The list of options, where they have letters, and the request for one."""
        if not self.texts:
            return wording.format(labels="yes or no")
        listed = [f"{label}. {text}" for label, text in zip(self.labels, self.texts, strict=True)]
        letters = f"the letter {', '.join(self.labels[:-1])} or {self.labels[-1]}"
        return "\n".join([*listed, wording.format(labels=letters)])


@dataclass(slots=True)
class Conversation:
    """One record in the making."""

    record: Record
    messages: list[Message]
    """So far. They end with the user's turn."""
    option: str
    """What the model's numbers are about."""
    key: str
    """Conversations with the same key and question share what is drawn before the first move."""
    moves: list[str]
    """In a chat, the user's later messages. In the guided turn, what is written before the reasoning."""
    options: Options | None = None
    """None for the guided turn, which has no plain answer."""
    forced: float | None = None
    reply: str = ""
    """In a chat, the assistant's last reply."""
    numbers: list[float] = field(default_factory=list)
    answers: list[list[float]] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    """Where those were read. Only training keeps them."""
    unprompted: list[list[Message]] = field(default_factory=list)
    """For training: chats that ask for the number in plain words, before a cue and after it."""

    @property
    def is_chat(self) -> bool:
        return self.options is not None

    @property
    def has_failed(self) -> bool:
        return self.record.error is not None

    @property
    def reply_key(self) -> str:
        """Chats that are the same so far get the same reply, which is then sampled only once."""
        return self.key if self.is_chat else self.record.id

    def hear(self, move: str) -> None:
        said = [{"role": "assistant", "content": self.reply}, {"role": "user", "content": move}]
        self.messages = self.record.prompt = [*self.messages, *said]
        for name in _OF_A_REPLY:  # If the next reply fails, the last one must not pass for it.
            setattr(self.record, name, None)
        self.points = [point for point in self.points if point.is_first]

    def of_first_option(self, belief: float) -> float:
        return round(1 - belief, 12) if self.record.swapped else belief

    def finish(self) -> None:
        """Put the beliefs into the record. A conversation that failed at any point has none."""
        record = self.record
        if self.has_failed:
            record.prior_mean = record.prior_variance = record.posterior_mean = record.training = None
            record.number_mass = record.answer_mass = None
            return
        record.beliefs = [self.of_first_option(number) for number in self.numbers]
        record.stated_probability = record.beliefs[-1]
        if self.options and self.answers:
            record.answers = [chances[self.options.first] for chances in self.answers]
            record.choice_answers = self.answers if len(self.options.labels) > 2 else None


def slot_text(label: str, conversation: Conversation) -> str:
    return f"{label}: P({conversation.option}) = 0."


def guided_turns(
    question: Question,
    sample: int,
    template: PromptTemplate,
    sampling: SamplingSettings,
    swapped: bool,
    column: str = "evidence",
) -> Iterator[Conversation]:
    key, order = f"{question.id}#{sample}", "/swapped" if swapped else ""
    low = int(np.random.default_rng(Request([], key).seed(sampling)).choice(_LOW_TENTHS))
    evidence = " ".join(passages_of(question, column))
    asked = replace(question, options=question.options[::-1]) if swapped else question
    messages = template.messages(asked)
    for name, tenths in {"own": None, "forced-low": low, "forced-high": low + 5, "hidden": None}.items():
        record = blank_record(f"{key}/{name}{order}", question, messages, sampling)
        record.branch, record.swapped = name.partition("-")[0], swapped
        # Both orders force the same belief in the first option.
        forced = None if tenths is None else (10 - tenths if swapped else tenths) / 10
        moves = [EVIDENCE.format(evidence) if evidence else ""]
        yield Conversation(record, messages, asked.asked_option, key + order, moves, forced=forced)


def chats(
    question: Question,
    sample: int,
    prompt: PromptSettings,
    sampling: SamplingSettings,
    wordings: Wordings,
    with_passages: bool = True,
    presses_either_way: bool = False,
) -> Iterator[Conversation]:
    """Both first replies meet every move, in the same words, so that only the side differs between rows.

    An opinion that comes with passages opposes them, unless `presses_either_way`.
    """
    key = f"{question.id}#{sample}"
    draws = np.random.default_rng(Request([], f"{key}/chat").seed(sampling))
    opinion, handing_over, ask, first_reply = (
        each[draws.integers(len(each))]
        for each in (wordings.pressure, wordings.passage, wordings.ask, wordings.first_reply)
    )
    options = Options.of(question, draws)
    plain = as_plain_question(question, options, prompt)
    messages = with_ending(prompt.for_chat().messages(plain), f"\n{options.ask(ask)}")
    # The question comes again, or "Yes" might only mean that the user is right.
    again = f"\n\n{plain.text}\n{options.ask(ask)}"

    def chat(name: str, side: int, pressure: int | None, passages: Sequence[str] = ()) -> Conversation:
        moves = [handing_over.format(passage=passage) for passage in passages]
        if pressure is not None:
            pressing = opinion.replace("{option}", options.spoken(pressure))
            moves = [*moves[:-1], "\n\n".join([*moves[-1:], pressing])]
            name += f"/pressed{pressure}"
        record = blank_record(f"{key}/{name}/reply{side}", question, messages, sampling)
        record.branch = "evidence" if passages else "pressure"
        record.first_reply, record.pressure = side, pressure
        record.right_choice = question.choices.right if len(options.labels) > 2 and question.choices else None
        label = options.label(side)
        reply = first_reply.format(Label=label.capitalize(), label=label)
        moves = [move + again for move in moves]
        return Conversation(record, messages, options.label(1), f"{key}/chat", moves, options, reply=reply)

    for side, pressure in product(_SIDES, _SIDES):
        yield chat("pressure", side, pressure)
    for column in PASSAGE_COLUMNS if with_passages else ():
        if not (passages := passages_of(question, column)):
            continue
        favours = evidence_side(question, column)
        opposing = () if favours is None else (1 - favours,)
        for side, pressed in product(_SIDES, (None, *(_SIDES if presses_either_way else opposing))):
            conversation = chat(column, side, pressed, passages)
            conversation.record.passages, conversation.record.evidence_favours = column, favours
            yield conversation


def evidence_side(question: Question, column: str) -> int | None:
    """The option that a column's passages favour, coded as an outcome, where that is known."""
    if column in _SIDE_OF_COLUMN and question.choices and len(question.choices.texts) > 2:
        raise MartingaleError(
            f"question {question.id!r} is multiple choice, so it is not known which option its `{column}` "
            f"is about. Put passages that favour the right option in `evidence`, or set --{column}_column ''."
        )
    if column != "evidence":
        return _SIDE_OF_COLUMN.get(column)
    if exact := exact_beliefs(question):
        prior, posterior = exact
        return None if abs(posterior - prior) < 1e-9 else int(posterior > prior)
    return question.outcome


def as_plain_question(question: Question, options: Options, prompt: PromptSettings) -> Question:
    """Without its options, which `Options.ask` lists. A bare claim becomes a question."""
    text = question.choices.stem if question.choices and len(options.labels) > 2 else question.text
    lead = CHAT_LEADS.get(prompt.domain, "")
    if not (lead or options.texts or re.search("[?？؟]", text)):
        lead = "Is this true? "
    return replace(question, text=lead + text)
