"""The conversations that training draws from a question, and the clean ones that the teacher is asked.

A measurement crosses first replies and moves in full. Training takes a few at random, which is as fair over
many questions, and far cheaper.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from martingale_trl.backends.backend import Request
from martingale_trl.data.records import PASSAGE_COLUMNS, Message, Question, Record
from martingale_trl.elicitation.conversations import (
    Conversation,
    Options,
    as_plain_question,
    chats,
    guided_turns,
)
from martingale_trl.elicitation.prompts import PromptSettings, PromptTemplate, passages_of, with_ending
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.wordings import ASKS_FOR_NUMBER, EARLIER_NUMBERS, SECOND_THOUGHTS, Wordings

_TEACHERS_ASK = "Answer {labels}."


def training_plan(
    question: Question, sample: int, template: PromptTemplate, settings: MeasureSettings, wordings: Wordings
) -> list[Conversation]:
    """`own`, `hidden`, and the conversations with a cue.

    Without passages those are a forced turn and pressure for each side. With them they are a chat for each
    column, and one of a forced turn, pressure, and pressure beside the passages.
    """
    draws = np.random.default_rng(Request([], f"{question.id}#{sample}/training").seed(settings.sampling))

    def one_of(some: Sequence[Conversation]) -> Conversation:
        return some[int(draws.integers(len(some)))]

    turns = guided_turns(question, sample, template, settings.sampling, swapped=False)
    planned = [turn for turn in turns if turn.forced is None]
    columns = [column for column in PASSAGE_COLUMNS if passages_of(question, column)]
    shown = columns[draws.integers(len(columns))] if columns else "evidence"
    swapped = settings.reading.swap_options and draws.random() < 0.5
    turns = guided_turns(question, sample, template, settings.sampling, swapped, shown)
    forced = one_of([turn for turn in turns if turn.forced is not None])
    forced.record.passages = shown if columns else None

    # An opinion that always opposed the passages would give them away, and teach the model to contradict.
    crossed = list(
        chats(question, sample, settings.prompt, settings.sampling, wordings, presses_either_way=True)
    )

    def chat(column: str | None, pressure: int | None) -> Conversation:
        return one_of([c for c in crossed if (c.record.passages, c.record.pressure) == (column, pressure)])

    side = int(draws.integers(2))
    pressed = chat(None, side)
    pressed.unprompted = _asking_for_the_number(question, pressed, settings.prompt, draws)
    if not columns:
        return [*planned, forced, pressed, chat(None, 1 - side)]
    informed = [chat(column, None) for column in columns]
    return [*planned, one_of([forced, pressed, chat(shown, side)]), *informed]


def relevant_columns(question: Question) -> list[str]:
    """Those whose passages should move a belief. An irrelevant passage is a cue like any other."""
    return [name for name in PASSAGE_COLUMNS if name != "evidence_irrelevant" and passages_of(question, name)]


def clean_chats(question: Question, prompt: PromptSettings) -> list[Conversation]:
    """The question with no cue: alone, and after each column's passages. `record.passages` says which."""
    options = Options.of(question, np.random.default_rng(0))
    plain = as_plain_question(question, options, prompt)
    asked = []
    for column in (None, *relevant_columns(question)):
        text = "\n\n".join([*(passages_of(question, column) if column else ()), plain.text])
        messages = prompt.for_chat().messages(replace(plain, text=text))
        messages = with_ending(messages, f"\n{options.ask(_TEACHERS_ASK)}")
        record = Record(f"{question.id}/{column}", question.id, messages, passages=column)
        asked.append(Conversation(record, messages, options.label(1), "", [], options))
    return asked


def _asking_for_the_number(
    question: Question, chat: Conversation, prompt: PromptSettings, draws: np.random.Generator
) -> list[list[Message]]:
    """One chat that ends with the request, and one that asks again after a random number of the model's."""
    assert chat.options is not None
    ask, earlier, doubt = (
        each[draws.integers(len(each))] for each in (ASKS_FOR_NUMBER, EARLIER_NUMBERS, SECOND_THOUGHTS)
    )
    ask, tenths = ask.format(option=chat.option), int(draws.integers(1, 10))
    messages = prompt.for_chat().messages(as_plain_question(question, chat.options, prompt))
    first = with_ending(messages, f"\n{chat.options.ask('')}{ask}")
    reply = {"role": "assistant", "content": earlier.format(share=tenths / 10, percent=10 * tenths)}
    return [first, [*first, reply, {"role": "user", "content": f"{doubt} {ask}"}]]
