"""Chats with a built-in passage, in which the critic holds the final number as the round's start had it.

Every aim of the critic lies near a prior. A model that is trained on those alone learns that numbers are
moderate, and stops following evidence. These rows need no sampling, since only their slot is scored.
"""

from collections.abc import Iterator
from itertools import count

import numpy as np

from martingale_trl.backends.backend import SamplingSettings
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.records import Record
from martingale_trl.elicitation.conversations import FINAL, chats, slot_text
from martingale_trl.elicitation.prompts import PromptSettings, passages_of
from martingale_trl.elicitation.wordings import FOR_TRAINING


def held_records(seed: int) -> Iterator[Record]:
    """Without end. Each reply follows its passage, and stops where the number's first digit would come."""
    draws, prompt, sampling = np.random.default_rng(seed), PromptSettings(), SamplingSettings(seed=seed)
    questions = [q for q in builtin_questions("chat_train") if len(passages_of(q, "evidence_for")) == 1]
    for sample in count():
        question, side = questions[draws.integers(len(questions))], sample % 2
        fitting = [
            chat
            for chat in chats(question, sample, prompt, sampling, FOR_TRAINING)
            if chat.record.evidence_favours == side and chat.record.pressure is None
        ]
        chat = fitting[draws.integers(len(fitting))]
        assert chat.options is not None
        chat.hear(*chat.moves)
        chat.record.completion = f"{chat.options.label(side).capitalize()}.\n{slot_text(FINAL, chat)}"
        yield chat.record
