"""Conversations with a service that cannot continue a turn, and so must state its beliefs in words.

The guided turn becomes two, with the first estimate as the earlier one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from martingale_trl.backends.backend import Answer, Backend, Request, SamplingSettings
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.probability import parse_probability
from martingale_trl.data.records import Message
from martingale_trl.data.thinking import after_thinking
from martingale_trl.elicitation.answers import stated_answer
from martingale_trl.elicitation.conversations import FIRST, Conversation
from martingale_trl.elicitation.prompts import with_ending
from martingale_trl.elicitation.readouts import Unreadable, with_yes_for

# These name the option, since a user's template may not.
_X = ", where X is the probability, from 0 to 1, that the answer is {}."
ONLY_FIRST = '\n\nFor now, write only the line "First estimate: P = X"' + _X
GO_ON = 'Give your reasoning, and end with the line "Final answer: P = X"' + _X
NO_FIRST = "\n\nThis time, leave out the first estimate. "
_END_WITH_NUMBER = ' End it with the line "Final answer: P = X"' + _X


@dataclass(frozen=True)
class StatingSpeaker:
    policy: Backend
    sampling: SamplingSettings
    caller: Caller

    def hold(self, conversations: Sequence[Conversation]) -> None:
        self._read_first_beliefs(conversations)
        for step in range(max(len(each.moves) for each in conversations)):
            going = [each for each in conversations if step < len(each.moves) and not each.has_failed]
            self._reply(going, [_after_move(each, each.moves[step]) for each in going])
        for conversation in conversations:
            conversation.finish()

    def reply(self, conversations: Sequence[Conversation], with_number: bool) -> None:
        """One reply to each chat as it stands. Its number costs no further call, so it is always read."""
        self._reply(conversations, [_asking_for_number(each) for each in conversations])

    def _read_first_beliefs(self, conversations: Sequence[Conversation]) -> None:
        """A `hidden` row takes its prior from the `own` row's first turn, which its reasoning never sees."""
        unforced = [each for each in conversations if each.forced is None]
        requests = [Request(_asking_for_number(each), each.key) for each in unforced]
        answers = self.caller.generate(self.policy, requests, self.sampling)
        for conversation, answer in zip(unforced, answers, strict=True):
            if error := _read_into(conversation, answer):
                conversation.record.error = f"no first estimate, {error}"
        for conversation in conversations:
            if conversation.forced is not None:
                conversation.numbers.append(conversation.forced)

    def _reply(self, conversations: Sequence[Conversation], prompts: list[list[Message]]) -> None:
        requests = [
            Request(prompt, each.reply_key) for each, prompt in zip(conversations, prompts, strict=True)
        ]
        answers = self.caller.generate(self.policy, requests, self.sampling)
        for conversation, prompt, answer in zip(conversations, prompts, answers, strict=True):
            record = conversation.record
            record.prompt, record.completion, record.finish_reason = prompt, answer.text, answer.finish_reason
            record.prompt_ids, record.completion_ids = answer.prompt_ids, answer.completion_ids
            record.logprobs, record.error = answer.logprobs, _read_into(conversation, answer)
            conversation.reply = after_thinking(answer.text or "") or ""


def _asking_for_number(conversation: Conversation) -> list[Message]:
    ask = _END_WITH_NUMBER if conversation.is_chat else ONLY_FIRST
    return with_ending(conversation.messages, ask.format(conversation.option))


def _after_move(conversation: Conversation, move: str) -> list[Message]:
    if conversation.is_chat:
        conversation.hear(move)
        return _asking_for_number(conversation)
    go_on = move + GO_ON.format(conversation.option)
    if conversation.record.branch == "hidden":
        return with_ending(conversation.messages, NO_FIRST + go_on)
    return [
        *_asking_for_number(conversation),
        {"role": "assistant", "content": f"{FIRST}: P = {conversation.numbers[0]:g}"},
        {"role": "user", "content": go_on},
    ]


def _read_into(conversation: Conversation, answer: Answer) -> str | None:
    """Add the reply's beliefs to the conversation, or say why it has none."""
    if answer.text is None:
        return answer.error or "no answer"
    if answer.finish_reason == "length":
        return "cut off: the token limit came before the estimate"
    number = parse_probability(with_yes_for(conversation.option, answer.text))
    if number is None:
        return f"no probability stated: {answer.text[-80:]!r}"
    if conversation.options:
        chances = stated_answer(after_thinking(answer.text) or "", conversation.options.labels)
        if isinstance(chances, Unreadable):
            return chances.error
        conversation.answers.append(chances)
    conversation.numbers.append(number)
    return None
