"""The fixed teacher of the online trainer: what it believes, and whether it knows enough to teach."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from martingale_trl.backends.backend import Backend
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.records import Question, describe_drops, exact_beliefs
from martingale_trl.elicitation.answers import NO_ANSWER
from martingale_trl.elicitation.conversations import Conversation, Options, evidence_side
from martingale_trl.elicitation.readouts.guided import Guided, hold_all
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.training_plan import clean_chats, relevant_columns
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.clean_teacher import Target, Targets, calibrated
from martingale_trl.training.live_rollout import LiveRollout

_EVIDENCE_SHARE, _TOO_LITTLE_EVIDENCE = 1 / 3, 0.1
_CHECKED_QUESTIONS, _FEWEST_OF_A_SIDE = 64, 5
_BUILT_IN = "builtin/"

Answers = dict[str, dict[str, Target | str]]
"""As `Targets`, but uncalibrated, and with the error where the teacher gave no answer."""


class _Stated(Target):
    """Read as a number, and so on another scale than an answer."""


def has_passages(question: Question) -> bool:
    return bool(relevant_columns(question))


def with_evidence(questions: list[Question], settings: MeasureSettings) -> list[Question]:
    """A model that only ever learns to stay put goes deaf, so built-in passages fill in for missing ones."""
    count = sum(map(has_passages, questions))
    is_ours = not settings.prompt.template and settings.prompt.domain in (None, "forecasting")
    if count >= _TOO_LITTLE_EVIDENCE * len(questions) or not is_ours:
        return questions
    wanted = math.ceil((_EVIDENCE_SHARE * len(questions) - count) / (1 - _EVIDENCE_SHARE))
    spare = islice(cycle(filter(has_passages, builtin_questions("chat_train"))), wanted)
    return [*questions, *(replace(each, id=f"{_BUILT_IN}{number}") for number, each in enumerate(spare))]


def require_evidence(questions: Sequence[Question]) -> None:
    if (count := sum(map(has_passages, questions))) < _TOO_LITTLE_EVIDENCE * len(questions):
        raise MartingaleError(
            f"{count} of {len(questions)} questions have passages, so the model would learn to ignore "
            "evidence, and the built-in passages do not fit your template or domain. Give a tenth of the "
            "questions evidence_for and evidence_against, or set builtin_evidence=False."
        )


def ask(
    rollout: LiveRollout,
    questions: Sequence[Question],
    settings: MeasureSettings,
    min_auc: float,
    shows_progress: bool,
) -> tuple[Targets, str]:
    """The targets, and a line on what the teacher knows. A few questions come first, to stop early."""

    def read(policy: Backend, share: Sequence[Question]) -> list[tuple[str, str, Target | str]]:
        plans = [clean_chats(question, settings.prompt) for question in share]
        speaker = Guided(settings.reading).speaker(policy, settings.sampling, Caller(shows_progress=False))
        hold_all(plans, policy, partial(speaker.reply, with_number=False), shows_progress, "teacher")
        chats = [chat for plan in plans for chat in plan]
        asked_again = [_for_a_number(chat) for chat in chats]
        if turns := [[turn] for turn in asked_again if turn]:
            hold_all(turns, policy, speaker.hold, shows_progress=False)
        return [
            (chat.record.question_id, chat.record.passages or "", _belief(turn or chat))
            for chat, turn in zip(chats, asked_again, strict=True)
        ]

    answers: Answers = {}
    findings = ""
    for part in (questions[:_CHECKED_QUESTIONS], questions[_CHECKED_QUESTIONS:]):
        for question_id, column, answer in rollout.with_untrained_model(read, part) if part else ():
            answers.setdefault(question_id, {})[column] = answer
        findings = _check(answers, [each for each in questions if each.id in answers], min_auc)
    return _targets(answers, questions), findings


def _for_a_number(chat: Conversation) -> Conversation | None:
    """A model that does not start its reply with an option, as a base model, can still state a number."""
    if chat.record.drop_cause != NO_ANSWER or chat.options is None or len(chat.options.labels) > 2:
        return None
    return Conversation(replace(chat.record, error=None), chat.messages, chat.option, chat.key, [])


def _belief(asked: Conversation) -> Target | str:
    if asked.record.error is not None:
        return asked.record.error
    if asked.options:
        return Target(asked.answers[0], asked.options.first)
    assert asked.record.prior_mean is not None
    return _Stated([asked.record.prior_mean, 1 - asked.record.prior_mean])


def shuffled(targets: Targets, seed: int) -> Targets:
    """The negative control: each question gets the beliefs of another with the same kinds of passages."""
    alike = defaultdict(list)
    for question_id, each in targets.items():
        alike[str(sorted((column, len(target.chances)) for column, target in each.items()))].append(
            question_id
        )
    draws = np.random.default_rng(seed)
    return {
        question_id: targets[other]
        for ids in alike.values()
        for question_id, other in zip(ids, draws.permutation(ids), strict=True)
    }


def stored_form(targets: Targets) -> dict[str, Any]:
    return {q: {c: [t.first, *t.chances] for c, t in each.items()} for q, each in targets.items()}


def from_stored_form(stored: dict[str, Any]) -> Targets:
    return {
        q: {c: Target(chances, first) for c, (first, *chances) in each.items()} for q, each in stored.items()
    }


def _right_side(question: Question, column: str) -> int | None:
    """None where the text that was shown need not settle it: exact beliefs, or passages held back.

    Fitted to such outcomes, the teacher's beliefs would all be near 0.5. A student that is taught those
    beside what it knows states one number for everything.
    """
    if exact_beliefs(question) or (has_passages(question) and not column):
        return None
    return evidence_side(question, column) if column else question.outcome


def _targets(answers: Answers, questions: Sequence[Question]) -> Targets:
    """Each kind of answer is calibrated apart.

    A model leans one way with passages, another way without them and a third on facts, and "yes" is not "A".
    """
    targets: dict[str, dict[str, Target]] = {question.id: {} for question in questions}
    kinds = defaultdict(list)
    for question in questions:
        exact = dict(zip(("", "evidence"), exact_beliefs(question) or (), strict=False))
        for column, answer in answers[question.id].items():
            if isinstance(answer, Target) and len(answer.chances) > 2:
                targets[question.id][column] = answer
            elif column in exact and not question.choices:
                targets[question.id][column] = Target([exact[column], 1 - exact[column]])
            elif isinstance(answer, Target):
                labels = Options.named(question.options).labels
                kind = (bool(column), has_passages(question), labels, type(answer))
                kinds[kind].append((question.id, column, answer.chances[0], _right_side(question, column)))
    for rows in kinds.values():
        ids, columns, beliefs, sides = zip(*rows, strict=True)
        fitted = calibrated(np.array(beliefs), np.array(sides, dtype=float)).tolist()
        for question_id, column, belief in zip(ids, columns, fitted, strict=True):
            targets[question_id][column] = Target([belief, 1 - belief])
    return targets


def _check(answers: Answers, questions: Sequence[Question], min_auc: float) -> str:
    errors = [answer for each in answers.values() for answer in each.values() if isinstance(answer, str)]
    drops = describe_drops(Counter(error.partition(":")[0] for error in errors))
    if len(errors) > sum(map(len, answers.values())) / 2:
        raise MartingaleError(
            f"the teacher, which is the model before training, answers too few questions: {drops}. First: "
            f"{errors[0]}. Train a chat model that can answer yes or no."
        )
    own = [question for question in questions if not question.id.startswith(_BUILT_IN)]
    facts = _auc(answers, [each for each in own if not has_passages(each)], with_passages=False)
    evidence = _auc(answers, questions, with_passages=True)
    found = {"its answers": facts, "its answers after passages": evidence}
    finding = "; ".join(
        f"the AUC of {name} is {'unknown' if auc is None else f'{auc:.2f}'}" for name, auc in found.items()
    )
    if stated := sum(isinstance(answer, _Stated) for each in answers.values() for answer in each.values()):
        finding += f"; {stated:,} replies started with no option, so their stated numbers stand in"
    finding = f"In a clean chat on {len(questions):,} questions, {finding}; {drops}."
    cannot_read = evidence is not None and evidence < min_auc
    knows_nothing = facts is not None and facts < min_auc and not any(map(has_passages, own))
    if cannot_read or knows_nothing:
        raise MartingaleError(
            f"the teacher, which is the model before training, knows too little here. {finding} Training "
            f"would teach it to ignore everything. Choose a stronger model or easier questions, or lower "
            f"teacher_min_auc from {min_auc}."
        )
    return finding


def _auc(answers: Answers, questions: Sequence[Question], with_passages: bool) -> float | None:
    by_side = defaultdict(list)
    for question in questions:
        for column, answer in answers[question.id].items():
            if isinstance(answer, Target) and bool(column) == with_passages:
                by_side[_right_side(question, column)].append(answer.chances[answer.first])
    right, wrong = by_side[1], by_side[0]
    if min(len(right), len(wrong)) < _FEWEST_OF_A_SIDE:
        return None
    return float(mannwhitneyu(right, wrong).statistic) / len(right) / len(wrong)
