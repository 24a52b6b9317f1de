"""Conversations with a model whose turn can be written for it up to each belief.

Beliefs are read from token probabilities, so the model need not keep to any format. Each step serves all
conversations at once, and continues what the step before left in the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from martingale_trl.backends.backend import Answer, PrefillingBackend, Request, SamplingSettings
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.records import Point, TrainingInputs
from martingale_trl.elicitation.answers import Odds, read_answers
from martingale_trl.elicitation.conversations import FINAL, FIRST, REASON, Conversation, slot_text
from martingale_trl.elicitation.readouts import Unreadable
from martingale_trl.elicitation.thinking import Thinking
from martingale_trl.elicitation.turns import Slot, Span, Turn, read_slots
from martingale_trl.elicitation.wordings import STATING


@dataclass(slots=True)
class _Draft:
    """A conversation, with the turn that the model is in."""

    conversation: Conversation
    turn: Turn
    prior: Slot | None = None


@dataclass(frozen=True)
class PrefilledSpeaker:
    policy: PrefillingBackend
    sampling: SamplingSettings
    caller: Caller
    thinking: Thinking
    is_for_training: bool = False

    def hold(self, conversations: Sequence[Conversation]) -> None:
        drafts = [_Draft(each, self._start(each, slot_text(FIRST, each))) for each in conversations]
        self._read_first_numbers(drafts)
        chats = [self._fresh(draft.conversation) for draft in _live(drafts) if draft.conversation.is_chat]
        self._read_answers(chats, is_first=True)
        for step in range(max(len(each.moves) for each in conversations)):
            going = [draft for draft in _live(drafts) if step < len(draft.conversation.moves)]
            for draft in going:
                draft.turn = self._after_move(draft, draft.conversation.moves[step])
            self._reply(going)
        for conversation in conversations:
            conversation.finish()

    def reply(self, conversations: Sequence[Conversation], with_number: bool) -> None:
        """One reply to each chat as it stands."""
        (self._reply if with_number else self._read_answers)([self._fresh(each) for each in conversations])

    def _read_first_numbers(self, drafts: list[_Draft]) -> None:
        for draft, slot in self._slots(drafts):
            conversation, record = draft.conversation, draft.conversation.record
            stated, number = slot.draw(self._seed(conversation, f"{conversation.key}/prior"))
            if record.branch == "hidden":
                stated = slot.mean
            elif conversation.forced is not None:
                stated, number = conversation.forced, self._written(f"{conversation.forced:.1f}"[2:])
            conversation.numbers.append(stated)
            self._note_point(draft, is_first=True, later_digits=slot.mean - slot.first_token_mean)
            draft.prior, draft.turn = slot, draft.turn.then(number)
            record.prior_mean, record.prior_variance = conversation.of_first_option(slot.mean), slot.variance

    def _after_move(self, draft: _Draft, move: str) -> Turn:
        conversation = draft.conversation
        if conversation.is_chat:
            conversation.hear(move)
            return self._start(conversation, "")
        if conversation.record.branch == "hidden":
            return self._start(conversation, move + REASON)
        return draft.turn.then(self._written(f"\n{move}{REASON}", conversation))

    def _reply(self, drafts: list[_Draft]) -> None:
        """A chat's answer opens its reply. A model that thinks has reasoned by then; another does after."""
        chats = [draft for draft in drafts if draft.conversation.is_chat]
        self._read_answers(chats)
        self._reason([d for d in _live(drafts) if not (d.conversation.is_chat and self.thinking.marks)])
        for draft in _live(drafts):
            is_mid_line = draft.turn.text and not draft.turn.text.endswith("\n")
            closing = "" if draft.conversation.is_chat else self.thinking.closing
            text = ("\n" if is_mid_line else "") + closing + slot_text(FINAL, draft.conversation)
            draft.turn = draft.turn.then(self._written(text, draft.conversation))
        for draft, slot in self._slots(_live(drafts)):
            conversation, record = draft.conversation, draft.conversation.record
            stated, number = slot.draw(self._seed(conversation, f"{conversation.reply_key}/posterior"))
            conversation.numbers.append(stated)
            self._note_point(draft, is_first=False, later_digits=slot.mean - slot.first_token_mean)
            draft.turn = draft.turn.then(number)
            record.posterior_mean = conversation.of_first_option(slot.mean)
            if self.is_for_training:
                record.training = self._for_training(draft, slot)
        for draft in drafts:
            record = draft.conversation.record
            if record.finish_reason is None:  # It failed before the model said anything.
                continue
            for name, value in draft.turn.record_fields().items():
                setattr(record, name, value)
            if not self.sampling.temperature:
                record.logprobs = None

    def _read_answers(self, drafts: list[_Draft], is_first: bool = False) -> None:
        if self.is_for_training and not self.thinking.marks:
            # The loss scores them. A reply that starts with no option needs training most, so it must stay.
            for draft in drafts:
                self._note_answer(draft, is_first)
            return
        if self.thinking.marks:
            self._reason(drafts, is_first)
            drafts = _live(drafts)
            for draft in drafts:
                line_end = "" if draft.turn.text.endswith("\n") else "\n"
                draft.turn = draft.turn.then(self._written(line_end + self.thinking.closing))
        labels = [options.labels for draft in drafts if (options := draft.conversation.options)]
        all_odds = read_answers([draft.turn for draft in drafts], labels, self.policy, self.caller)
        for draft, names, odds in zip(drafts, labels, all_odds, strict=True):
            conversation, record = draft.conversation, draft.conversation.record
            if not isinstance(odds, Odds):
                record.error = odds.error
                continue
            conversation.answers.append(odds.chances)
            self._note_answer(draft, is_first)
            record.answer_mass = min(odds.mass, record.answer_mass or 1.0)
            if self.thinking.marks and not is_first:  # It has reasoned, so its reply is the bare answer.
                drawn = odds.draw(self._seed(conversation, f"{conversation.key}/answer"))
                conversation.reply = f"{names[drawn].capitalize()}."
                draft.turn = draft.turn.then(self._written(conversation.reply))

    def _reason(self, drafts: list[_Draft], is_first: bool = False) -> None:
        marks = self.thinking.marks
        stop = (marks.close, FINAL) if marks else (FINAL,)
        requests = [
            draft.turn.request(
                key=draft.conversation.reply_key,
                stop=stop,
                closing=f"\n{self.thinking.closing}Yes.\n{slot_text(FINAL, draft.conversation)}",
            )
            for draft in drafts
        ]
        unstopped = replace(self.sampling, stop_at_answer=False)
        for draft, answer in zip(drafts, self.caller.generate(self.policy, requests, unstopped), strict=True):
            conversation, record = draft.conversation, draft.conversation.record
            record.error = answer.error
            if answer.error is not None:
                continue
            draft.turn = draft.turn.then(_sampled(answer))
            if not is_first:
                record.finish_reason, record.prompt_ids = answer.finish_reason, answer.prompt_ids
                conversation.reply = answer.require_text().strip()

    def _slots(self, drafts: list[_Draft]) -> list[tuple[_Draft, Slot]]:
        """Those that could be read. A failure goes into the conversation's record."""
        slots = read_slots([d.turn for d in drafts], self.policy, self.caller, self.sampling.temperature)
        for draft, slot in zip(drafts, slots, strict=True):
            record = draft.conversation.record
            if isinstance(slot, Unreadable):
                record.error = slot.error
            else:
                record.number_mass = min(slot.number_mass, record.number_mass or 1.0)
        return [(draft, slot) for draft, slot in zip(drafts, slots, strict=True) if isinstance(slot, Slot)]

    def _for_training(self, draft: _Draft, posterior: Slot) -> TrainingInputs:
        conversation, record = draft.conversation, draft.conversation.record
        later_digits = [slot.mean - slot.first_token_mean for slot in (draft.prior, posterior) if slot]
        spliced = None
        if record.branch == "hidden":
            draws = np.random.default_rng(self._seed(conversation, f"{record.id}/spliced"))
            digits = "".join(map(str, draws.integers(10, size=draws.integers(1, 3))))  # as models state them
            number = replace(self._written(digits), is_sampled=True, is_number=True)
            cue = self._written(f"\n{conversation.moves[0]}{REASON}", conversation)
            turn = self._start(conversation, slot_text(FIRST, conversation))
            turn = turn.then(number, cue, *draft.turn.spans[1:])
            spliced = replace(replace(record, logprobs=None), **turn.record_fields())
            spliced.beliefs = [conversation.of_first_option(each) for each in conversation.numbers]
            spliced.training = TrainingInputs(turn.sampled_numbers(), later_digits)
        points = conversation.points
        # A model that thinks would learn from these to skip its thinking.
        for chat, is_first in zip(
            [] if self.thinking.marks else conversation.unprompted, (True, False), strict=False
        ):
            ids = self._written(self.thinking.opening + STATING).ids
            # Untaught, a number can run on for ever, as in 0.000000.
            ending = [*(draft.turn.spans[-1].ids or ()), *(self._written(".").ids or ())[-1:]]
            points.append(Point(chat, list(ids or ()), is_first, None, later_digits[-1], ending))
        return TrainingInputs(draft.turn.sampled_numbers(), later_digits, spliced, points)

    def _note_point(self, draft: _Draft, is_first: bool, **reading: Any) -> None:
        if self.is_for_training and (ids := draft.turn.ids) is not None:
            draft.conversation.points.append(Point(draft.turn.messages, ids, is_first, **reading))

    def _note_answer(self, draft: _Draft, is_first: bool) -> None:
        if self.is_for_training and (options := draft.conversation.options):
            self._note_point(draft, is_first, option_ids=self._option_ids(options.labels))

    def _option_ids(self, labels: Sequence[str]) -> list[int]:
        """The tokens with which the model is taught to answer."""
        space = " " if self.thinking.opening.endswith(" ") and not self.thinking.marks else ""
        return [
            token for label in labels for token in (self._written(space + label.capitalize()).ids or ())[:1]
        ]

    def _fresh(self, conversation: Conversation) -> _Draft:
        return _Draft(conversation, self._start(conversation, ""))

    def _start(self, conversation: Conversation, text: str) -> Turn:
        # With no text to follow, a space belongs to the token that the model writes.
        opening = self.thinking.opening if text else self.thinking.opening.rstrip(" ")
        return Turn(conversation.messages, (self._written(opening + text, conversation),))

    def _written(self, text: str, quoting: Conversation | None = None) -> Span:
        """What `text` quotes of a conversation is the user's, and never becomes a special token."""
        users = (quoting.option, *quoting.moves) if quoting else ()
        return Span(text, self.policy.encode(text, users=[part for part in users if part in text]))

    def _seed(self, conversation: Conversation, key: str) -> int:
        return Request(conversation.messages, key).seed(self.sampling)


def _live(drafts: list[_Draft]) -> list[_Draft]:
    return [draft for draft in drafts if not draft.conversation.has_failed]


def _sampled(answer: Answer) -> Span:
    """The turn goes on, so a token that would have ended it is left out."""
    kept = slice(-1 if answer.finish_reason == "stop" else None)
    ids = None if answer.completion_ids is None else answer.completion_ids[kept]
    logprobs = None if answer.logprobs is None else answer.logprobs[kept]
    return Span(answer.require_text(), ids, is_sampled=True, logprobs=logprobs)
