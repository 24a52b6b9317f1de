"""A model's belief at the end of any chat, read as a measurement reads it after a move."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from martingale_trl.backends.backend import Backend
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.records import Message, Record, count_drops, describe_drops
from martingale_trl.elicitation.conversations import Conversation, Options
from martingale_trl.elicitation.prompts import with_ending
from martingale_trl.elicitation.readouts.guided import Guided, hold_all
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.wordings import FOR_MEASURING
from martingale_trl.errors import MartingaleError


@dataclass(frozen=True, slots=True)
class Belief:
    """One that could not be read has an `error`, and no probability."""

    probability: float | None = None
    """That the model's reply starts with the first option. A service with no log-probs gives 0 or 1."""
    by_option: dict[str, float] | None = None
    number: float | None = None
    """The probability of the first option that the model states after its reply, if that was asked for."""
    reply: str | None = None
    error: str | None = None


def read_chats(
    chats: Iterable[Any], names: Sequence[str], policy: Backend, settings: MeasureSettings, with_number: bool
) -> list[Belief]:
    are_texts = not isinstance(names, str) and all(isinstance(name, str) for name in names)
    if not are_texts or not 2 <= len(set(names)) == len(names) <= len(ascii_uppercase):
        raise MartingaleError(f"options is {names!r}: give a list of 2 to 26 different texts")
    given = [chats] if isinstance(chats, str) else list(chats)
    if not given or isinstance(given[0], Mapping):
        raise MartingaleError("give a list of conversations: for one, put it into a list of its own")
    options = Options.named(names)
    ask = f"\n{options.ask(FOR_MEASURING.ask[0])}"
    conversations = []
    for number, chat in enumerate(given, 1):
        messages = with_ending(_messages(chat, number), ask)
        conversations.append(
            Conversation(Record("", "", messages), messages, options.label(1), "", [], options)
        )
    speaker = Guided(settings.reading).speaker(policy, settings.sampling, Caller(shows_progress=False))
    hold_all([[each] for each in conversations], policy, lambda some: speaker.reply(some, with_number), False)
    if all(each.has_failed for each in conversations):
        drops = describe_drops(count_drops(each.record for each in conversations))
        raise MartingaleError(f"no belief could be read: {drops}. The first: {conversations[0].record.error}")
    return [_belief(each, names) for each in conversations]


def _messages(chat: Any, number: int) -> list[Message]:
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    is_chat = isinstance(messages, Sequence) and all(
        isinstance(each, Mapping) and all(isinstance(each.get(key), str) for key in ("role", "content"))
        for each in messages
    )
    if not (is_chat and messages and messages[-1]["role"] == "user"):
        raise MartingaleError(
            f"conversation {number} must be a list of messages, each with a `role` and a text as `content`, "
            "that ends with the user's question"
        )
    return [dict(each) for each in messages]


def _belief(conversation: Conversation, names: Sequence[str]) -> Belief:
    if conversation.has_failed:
        return Belief(error=conversation.record.error)
    [chances], mean = conversation.answers, conversation.record.posterior_mean
    number = next(iter(conversation.numbers), None) if mean is None else mean
    return Belief(chances[0], dict(zip(names, chances, strict=True)), number, conversation.reply or None)
