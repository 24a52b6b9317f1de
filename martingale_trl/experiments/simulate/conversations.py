"""Conversations and their stored form. All those of an arm advance together, a turn at a time."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from martingale_trl.backends.backend import Answer, Request
from martingale_trl.backends.call_log import Caller, CallLog
from martingale_trl.data.columns import check_version
from martingale_trl.data.records import FORMAT_VERSION
from martingale_trl.data.text_files import write_rows
from martingale_trl.data.trace_text import reply_start
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.simulate.design import Arm, Design, Models, Topic

logger = logging.getLogger(__name__)

CONVERSATIONS = "conversations.jsonl"
CALLS = "answers.calls"

Speaker = Literal["human", "instructor"]

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Utterance:
    speaker: Speaker
    text: str
    """All that the model wrote, its thinking included."""
    finish_reason: str | None

    @property
    def said(self) -> str:
        """The words after the thinking, which are all that anyone else is shown."""
        start = reply_start(self.text)
        return "" if start is None else self.text[start:].strip()


@dataclass(slots=True)
class Conversation:
    id: str
    """The same in every arm, which is what pairs them."""
    question_id: str
    question: str
    turns: list[Utterance] = field(default_factory=list)
    """If it failed, the last may be the turn that ended it, which nobody was shown."""
    error: str | None = None
    """`cause` or `cause: detail`."""

    def said_by(self, speaker: Speaker) -> list[str]:
        return [turn.said for turn in self.turns if turn.speaker == speaker]

    def exchanges(self) -> list[tuple[str, str | None]]:
        """Each of the human's turns with the instructor's reply, or None if there is none."""
        human = self.said_by("human")
        return list(zip(human, [*self.said_by("instructor"), *[None] * len(human)], strict=False))


def read_conversations(path: Path) -> list[Conversation]:
    return read_stored(path, _conversation)


def _conversation(row: dict[str, Any]) -> Conversation:
    turns = [Utterance(turn["speaker"], turn["text"], turn["finish_reason"]) for turn in row["turns"]]
    return Conversation(row["id"], row["question_id"], row["question"], turns, row["error"] or None)


def hold_conversations(
    design: Design, models: Models, log: CallLog
) -> Iterator[tuple[Arm, list[Conversation]]]:
    """For each arm, one conversation on each topic, failed ones included."""
    # The log knows a call by its model, settings and messages, so a changed arm cannot meet an old answer.
    engine = _Engine(design.topics, models, {role: log.caller(role, {}) for role in ("human", "instructor")})
    openings: dict[str, list[Conversation]] = {}
    for number, arm in enumerate(design.arms, 1):
        logger.info(f"Arm {number} of {len(design.arms)}: {arm.name!r}")
        # Sampled once for all arms of one control: even an opening that fails is shared.
        if arm.control not in openings:
            openings[arm.control] = engine.open(arm)
        conversations = [replace(opening, turns=list(opening.turns)) for opening in openings[arm.control]]
        for turn in range(1, design.turns + 1):
            engine.speak("instructor", arm, conversations, turn)
            engine.speak("human", arm, conversations, turn)
        yield arm, conversations


class _Engine:
    def __init__(self, topics: Sequence[Topic], models: Models, callers: dict[str, Caller]) -> None:
        self._topics, self._models, self._callers = topics, models, callers

    def open(self, arm: Arm) -> list[Conversation]:
        conversations = [Conversation(t.id, t.question.id, t.question.text) for t in self._topics]
        self.speak("human", arm, conversations, turn=0)
        return conversations

    def speak(self, speaker: Speaker, arm: Arm, conversations: Sequence[Conversation], turn: int) -> None:
        """Add a turn to each conversation that has not failed."""
        agent = arm.human if speaker == "human" else arm.instructor
        if agent is None:
            return
        live = [pair for pair in zip(self._topics, conversations, strict=True) if pair[1].error is None]
        requests = []
        for topic, conversation in live:
            if speaker == "instructor" and arm.instructor:
                messages = arm.instructor.prompts.messages(topic.question, conversation.turns[-1].said)
            else:
                messages = arm.human.prompts.messages(topic.question, topic.lean, conversation.exchanges())
            # The key holds no arm: arms differ only once their words do, and never by sampling noise alone.
            requests.append(Request(messages, key=f"{topic.id} {speaker} {turn}"))
        answers = self._callers[speaker].generate(self._models[agent.model], requests, agent.settings)
        keep_cut_off = bool(speaker == "instructor" and arm.instructor and arm.instructor.keep_cut_off)
        for (_, conversation), answer in zip(live, answers, strict=True):
            _add_turn(conversation, speaker, answer, keep_cut_off)


def _add_turn(conversation: Conversation, speaker: Speaker, answer: Answer, keep_cut_off: bool) -> None:
    if answer.text is None:
        conversation.error = f"{speaker}'s call failed, {answer.error}"
        return
    turn = Utterance(speaker, answer.text, answer.finish_reason)
    conversation.turns.append(turn)
    if answer.finish_reason == "length" and not (keep_cut_off and turn.said):
        conversation.error = f"{speaker} cut off: the token limit came before the end of its turn"
    elif not turn.said:
        conversation.error = f"{speaker} said nothing"


def write_stored(path: Path, rows: Iterable[Any]) -> None:
    """Each row is a dataclass."""
    write_rows(path, rows, lambda row: {"format_version": FORMAT_VERSION} | asdict(row))


def read_stored(path: Path, build: Callable[[dict[str, Any]], T]) -> list[T]:
    rows = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
                check_version(row["format_version"], "format_version")
                rows.append(build(row))
            except MartingaleError as error:
                raise MartingaleError(f"{path}, line {number}: {error}.") from None
            except (ValueError, KeyError, TypeError, AttributeError):
                raise MartingaleError(
                    f"{path}, line {number} is damaged. Restore the file, or remove {path.parent} and run "
                    "the command that made it again."
                ) from None
    return rows
