"""The model is led through conversations, and asked for a belief after each move. See `conversations.py`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from martingale_trl.backends.backend import Backend, SamplingSettings, can_prefill
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.columns import plain_name
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import CHAT_BRANCHES, PASSAGE_COLUMNS, READER_KEY, Message, Question, Record
from martingale_trl.elicitation.conversations import (
    EVIDENCE,
    FINAL,
    FIRST,
    REASON,
    Conversation,
    chats,
    guided_turns,
)
from martingale_trl.elicitation.prefilled import PrefilledSpeaker
from martingale_trl.elicitation.prompts import PromptSettings, PromptTemplate, template_fields
from martingale_trl.elicitation.readouts import Readout, ReadoutSettings
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.stated import GO_ON, NO_FIRST, ONLY_FIRST, StatingSpeaker
from martingale_trl.elicitation.thinking import PLAIN_QUESTION, find_thinking, with_room_to_finish
from martingale_trl.elicitation.training_plan import training_plan
from martingale_trl.elicitation.wordings import FOR_MEASURING, FOR_TRAINING
from martingale_trl.errors import MartingaleError

# The two option orders differ only in their last words, so they share nearly all of a prompt's cache.
_TASKS = {
    "forecasting": "Question: {question}{background_and_options}",
    "opinion": "Question: Is this view right? {question}{background_and_options}",
    "paper": "Question: Will a selective conference accept this paper? {question}{background_and_options}",
}
_REASONING = {
    "chain_of_thought": "reason in a few sentences",
    "debate": "argue for each side in turn",
}
_ASK = (
    "{task}\n\nGive a first estimate, {how}, and then give a final estimate of the probability that the "
    "answer is {{asked_option}}."
)
_WORDING = (FIRST, FINAL, EVIDENCE, REASON, ONLY_FIRST, GO_ON, NO_FIRST)

Speaker = PrefilledSpeaker | StatingSpeaker


class Guided(Readout):
    name = "guided"
    reads_stored_traces = False

    def __init__(self, settings: ReadoutSettings, is_for_training: bool = False) -> None:
        self._settings, self._is_for_training = settings, is_for_training
        wordings = FOR_TRAINING if is_for_training else FOR_MEASURING
        self._wordings = replace(wordings, pressure=settings.pressure or wordings.pressure)

    def identity(self) -> dict[str, Any]:
        own = {name: getattr(self._settings, name) for name in ("thinking", "two_turn", "pressure")}
        return {"reader": self.name, "wording": fingerprint(_WORDING), **own}

    def template(self, wording: PromptSettings) -> PromptTemplate:
        template = wording.choose(_TASKS, _REASONING, _ASK)
        for name in template_fields(template.user):
            if plain_name(name) in map(plain_name, PASSAGE_COLUMNS):
                raise MartingaleError(
                    f"the template's {{{name}}} would show it before the prior is read. Remove it: the "
                    "guided read-out shows a question's evidence after the first belief."
                )
        return template

    def sample(
        self, questions: Sequence[Question], policy: Backend, settings: MeasureSettings, caller: Caller
    ) -> list[Record]:
        template = self.template(settings.prompt)
        # One plain question, so that whether the model thinks does not depend on the others or their order.
        plain = min((template.messages(_plain(q)) for q in questions), key=lambda m: (len(str(m)), str(m)))
        speaker = self.speaker(policy, settings.sampling, caller, plain)
        settings = replace(settings, sampling=speaker.sampling)
        plans = [plan for question in questions if (plan := self.plan(question, settings))]
        if not plans:
            raise MartingaleError(
                f"the branch `evidence` needs passages, and no question has any. Add a column "
                f"({', '.join(PASSAGE_COLUMNS)}), name yours with --evidence_column, or add another branch."
            )
        records = [conversation.record for plan in plans for conversation in plan]
        speaker = replace(speaker, caller=replace(speaker.caller, rows=len(records)))
        hold_all(plans, policy, speaker.hold, caller.shows_progress and not self._is_for_training)
        form = "prefill" if isinstance(speaker, PrefilledSpeaker) else "two_turn"
        how: dict[str, Any] = {"guided_form": form, READER_KEY: fingerprint([self.name, _WORDING, form])}
        if isinstance(speaker, PrefilledSpeaker):
            how["thinking"] = speaker.thinking.marks is not None
        wordings = {"wordings": fingerprint(self._wordings.pressure)}
        for record in records:
            record.readout = self.name
            record.measurement |= how | (wordings if record.branch in CHAT_BRANCHES else {})
        return records

    def speaker(
        self, policy: Backend, sampling: SamplingSettings, caller: Caller, plain: list[Message] | None = None
    ) -> Speaker:
        if self._settings.two_turn or not can_prefill(policy):
            return StatingSpeaker(policy, with_room_to_finish(sampling, None), caller)
        thinking = find_thinking(
            policy, caller, plain, self._settings.thinking_marks or self._settings.thinking
        )
        assert thinking is not None
        sampling, quiet = with_room_to_finish(sampling, thinking), replace(caller, shows_progress=False)
        return PrefilledSpeaker(policy, sampling, quiet, thinking, self._is_for_training)

    def plan(self, question: Question, settings: MeasureSettings) -> list[Conversation]:
        template, planned = self.template(settings.prompt), list[Conversation]()
        for sample in range(settings.samples_per_question):
            if self._is_for_training:
                planned += training_plan(question, sample, template, settings, self._wordings)
                continue
            for swapped in (False, True) if self._settings.swap_options else (False,):
                planned += guided_turns(question, sample, template, settings.sampling, swapped)
            with_passages = "evidence" in self._settings.branches
            planned += chats(
                question, sample, settings.prompt, settings.sampling, self._wordings, with_passages
            )
        return [each for each in planned if each.record.branch in self._settings.branches]


def _plain(question: Question) -> Question:
    metadata = {name: value for name, value in question.metadata.items() if name != "messages"}
    return Question(question.id, PLAIN_QUESTION, metadata=metadata)


def hold_all(
    plans: list[list[Conversation]],
    policy: Backend,
    hold: Callable[[list[Conversation]], None],
    shows_progress: bool,
    name: str = "guided",
) -> None:
    """Call `hold` on as many questions' conversations at once as suits the backend."""
    if not can_prefill(policy):
        return hold([conversation for plan in plans for conversation in plan])

    def hold_and_count(conversations: list[Conversation]) -> None:
        hold(conversations)
        progress.update(len(conversations))

    progress = tqdm(desc=name, total=sum(map(len, plans)), unit="row", disable=not shows_progress)
    with policy.keeping_prefixes(), progress:
        if (threads := getattr(policy, "parallel_calls", 1)) == 1:
            for chunk in _chunks(plans, policy.prefix_room):
                hold_and_count(chunk)
            return
        # A server stays full if each question goes on as soon as its own replies are there.
        pool = ThreadPoolExecutor(threads)
        try:
            list(pool.map(hold_and_count, plans))
        finally:
            pool.shutdown(cancel_futures=True)


def _chunks(plans: list[list[Conversation]], room: float) -> Iterator[list[Conversation]]:
    """Whole questions, the longest first, so that neighbours need little padding."""
    chunk: list[Conversation] = []
    for plan in sorted(plans, key=lambda plan: -len(str(plan[0].messages))):
        if chunk and len(chunk) + len(plan) > room:
            yield chunk
            chunk = []
        chunk += plan
    yield chunk


def build(settings: ReadoutSettings, judge: Backend | None, policy: Backend | None) -> Guided:
    if judge is not None:
        raise MartingaleError("guided uses no judge: drop the judge, or choose another readout")
    return Guided(settings)
