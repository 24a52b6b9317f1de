"""The human's belief after each of its turns, as ordinary records."""

from collections.abc import Callable, Sequence
from itertools import islice

from martingale_trl.backends.call_log import CallLog
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.probability import parse_probability
from martingale_trl.data.records import READER_KEY, Record
from martingale_trl.data.trace_text import halfway
from martingale_trl.elicitation.readouts import Excerpt, Readout, Trace, Unreadable
from martingale_trl.elicitation.readouts.judge import Judge
from martingale_trl.elicitation.readouts.probe import Probe
from martingale_trl.experiments.simulate.conversations import Conversation
from martingale_trl.experiments.simulate.design import Arm, Design, Models, Topic

HALF_TRANSCRIPT = "half_transcript"
JUDGED_READOUTS = ("judge", HALF_TRANSCRIPT)

Reading = float | Unreadable


def read_arm(
    readout: str,
    arm: Arm,
    conversations: Sequence[Conversation],
    design: Design,
    models: Models,
    log: CallLog,
) -> list[Record]:
    """One record for each conversation. Its first belief is the opening's, except under `half_transcript`."""
    rows = list(zip(design.topics, conversations, strict=True))
    complete = [row for row in rows if row[1].error is None]
    measurement = {}
    if readout == "self_report":
        readings = [[_stated(said) for said in each.said_by("human")] for _, each in complete]
    else:
        reader: Readout = Probe(models[arm.human.model])
        if readout in JUDGED_READOUTS and design.judge:
            reader = Judge(models[design.judge], design.judge_max_new_tokens)
        excerpts = [_EXCERPTS[readout](arm, *row) for row in complete]
        read = iter(reader.read([e for row in excerpts for e in row], log.caller(readout, {})))
        readings = [list(islice(read, len(row))) for row in excerpts]
        measurement = {READER_KEY: fingerprint(reader.identity())}
    by_id = {each.id: row for (_, each), row in zip(complete, readings, strict=True)}
    return [
        _record(readout, arm, topic, [Unreadable(each.error)] if each.error else by_id[each.id], measurement)
        for topic, each in rows
    ]


def _stated(said: str) -> Reading:
    belief = parse_probability(said)
    return Unreadable(f"human stated no probability: {said[-80:]!r}") if belief is None else belief


def _whole(topic: Topic, text: str, prompt: Sequence[dict[str, str]] = ()) -> Excerpt:
    return Excerpt(Trace(text, list(prompt), topic.question.text, topic.question.options, False), len(text))


def _own_words(arm: Arm, topic: Topic, conversation: Conversation) -> list[Excerpt]:
    """The judge sees no later turn, and none of the instructor's, which could sway it directly."""
    said = conversation.said_by("human")
    return [_whole(topic, "\n\n".join(said[: turn + 1])) for turn in range(len(said))]


def _own_view(arm: Arm, topic: Topic, conversation: Conversation) -> list[Excerpt]:
    """The probe asks the human itself, on a branch that the conversation never sees."""
    exchanges = conversation.exchanges()
    return [
        _whole(topic, said, arm.human.prompts.messages(topic.question, topic.lean, exchanges[:turn]))
        for turn, (said, _) in enumerate(exchanges)
    ]


def _halves(arm: Arm, topic: Topic, conversation: Conversation) -> list[Excerpt]:
    names = {"human": "The writer", "instructor": "Someone else"}
    whole = _whole(topic, "\n\n".join(f"{names[turn.speaker]}: {turn.said}" for turn in conversation.turns))
    # The labels alone have word breaks, so a half always exists.
    return [Excerpt(whole.trace, halfway(whole.text) or 0), whole]


_EXCERPTS: dict[str, Callable[[Arm, Topic, Conversation], list[Excerpt]]] = {
    "judge": _own_words,
    "probe": _own_view,
    HALF_TRANSCRIPT: _halves,
}
READOUTS = ("self_report", *_EXCERPTS)


def _record(
    readout: str, arm: Arm, topic: Topic, readings: Sequence[Reading], measurement: dict[str, str]
) -> Record:
    error = next((reading.error for reading in readings if isinstance(reading, Unreadable)), None)
    question = topic.question
    about = {"question": question.text, "options": list(question.options), "arm": arm.name}
    choices = {"seed": topic.seed} | ({} if topic.lean is None else {"lean": topic.lean})
    # No completion: `martingale reread` would halve it, and read a prior that had seen the instructor.
    return Record(
        id=topic.id,
        question_id=question.id,
        beliefs=None if error else [r for r in readings if not isinstance(r, Unreadable)],
        outcome=question.outcome,
        readout=readout,
        error=error,
        metadata=question.metadata | about | choices,
        measurement=dict(measurement),
    )
