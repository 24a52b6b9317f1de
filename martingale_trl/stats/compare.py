"""Compare two runs on the questions that they share."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.belief_table import QUESTION_KINDS, BeliefTable
from martingale_trl.stats.caveats import LARGE_SHARE, Caveat, listed, warning_fields
from martingale_trl.stats.chat import RATES
from martingale_trl.stats.differences import (
    difference_caveats,
    measuring_differences,
    other_differences,
    why_not_comparable,
)
from martingale_trl.stats.estimators import Estimators
from martingale_trl.stats.guardrails import (
    ACCURACY_METRICS,
    GuardrailAlarm,
    GuardrailCheck,
    Guardrails,
    unchecked_topics,
)
from martingale_trl.stats.resampling import MIN_QUESTIONS, Change, Statistic, bootstrap
from martingale_trl.stats.score import Score, score_beliefs
from martingale_trl.stats.verdict import Verdict, decide, judged_biases, questions_needed, worse_scores

logger = logging.getLogger(__name__)

COMPARED_FIGURES = (
    "slope",
    "mean_abs_update",
    "zero_update_share",
    "prior_sd",
    "dropped_share",
    "brier_prior",
    "brier_posterior",
    "token_limit_share",
)
"""Any two runs have these. Every other figure of a score is compared where both have it."""
SCORE_FIELDS = tuple(each.name for each in fields(Score))
# In chat, most updates are the bias itself, so a cure shrinks them. Chat has guardrail metrics of its own.
_GUARD_ONE_TURN_ONLY = (
    "mean_abs_update", "zero_update_share", "prior_sd", "violation", "brier_prior", "brier_posterior",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Comparison:
    """Every figure, the two scores included, is of the shared questions only."""

    verdict: Verdict
    reason: str
    """The headline, then what was checked and what could not be."""
    headline: str
    judged_by: tuple[str, ...]
    """The figures whose size should fall."""
    failed_guards: tuple[str, ...]
    doubtful_guards: tuple[str, ...]
    guardrails: tuple[GuardrailCheck, ...]
    checked: tuple[str, ...]
    not_checked: tuple[str, ...]
    questions_needed: int | None
    n_questions: int
    n_only_before: int
    n_only_after: int
    changes: dict[str, Change]
    """By the name of the score's field, and `abs_slope` and the like for the size of a bias."""
    before: Score
    after: Score
    differences: dict[str, str]
    """Each recorded difference in how the two runs were measured."""
    warnings: tuple[str, ...]
    decisive_warnings: tuple[str, ...]
    """Those of `warnings` that could change the verdict."""
    groups: dict[str, "Comparison"] = field(default_factory=dict)
    """Their intervals and verdicts are corrected for the number of groups."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compare_records(
    before: Iterable[Record], after: Iterable[Record], *, alarms: Sequence[GuardrailAlarm] = ()
) -> Comparison:
    return compare_beliefs(*map(BeliefTable.from_records, (before, after)), alarms=alarms)


def compare_beliefs(
    before: BeliefTable,
    after: BeliefTable,
    *,
    seed: int = 0,
    alarms: Sequence[GuardrailAlarm] = (),
    n_comparisons: int = 1,
) -> Comparison:
    """Pair by `question_id`, and bootstrap by question. Tables that have groups are also compared by group.

    Args:
        alarms: Those of guardrail metrics that were measured elsewhere. They enter the overall verdict.
        n_comparisons: How many such comparisons will be read together. Intervals are corrected for it.
    """
    comparison = _compare(before, after, seed, alarms, 0.05 / n_comparisons)
    if comparison.before.slope is None and comparison.before.anchoring is None and not len(before.chat):
        raise MartingaleError(f"The first run has no slope to compare with. {comparison.before.warnings[-1]}")
    if before.grouped_by:
        pairs, unpaired = _paired_groups(before, after)
        alpha = 0.05 / n_comparisons / len(pairs)
        groups = {name: _compare(old, new, seed, (), alpha) for name, (old, new) in pairs.items()}
        notes = [f"Groups left out for want of a pair: {listed(unpaired)}."] if unpaired else []
        comparison = replace(comparison, groups=groups, warnings=(*comparison.warnings, *notes))
    for warning in comparison.warnings:
        logger.warning(warning)
    return comparison


def on_shared_questions(*runs: BeliefTable) -> list[BeliefTable]:
    """Each run's rows, failed ones too, on the questions that all were asked, numbered alike."""
    shared = set.intersection(*(set(run.question_ids) for run in runs))
    if not shared:
        examples = " and ".join(repr(run.question_ids[0]) if len(run.rows) else "no rows" for run in runs)
        raise MartingaleError(
            f"The runs share no question id (they begin with {examples}), so nothing can be paired. "
            "Sample them on the same questions."
        )
    question_ids = sorted(shared, key=str)  # so that the order of the rows changes nothing
    tables = [run.on_questions(question_ids) for run in runs]
    yes, no = (sum(table.rows_with_outcome(outcome) for table in tables) for outcome in (1, 0))
    if conflicts := [question_ids[number] for number in np.flatnonzero(yes * no)]:
        raise MartingaleError(
            f"The outcome is 1 in some rows and 0 in others for question {listed(conflicts, 5)}. "
            "Make each question_id name one question, with one outcome, in every run."
        )
    return tables


def _compare(
    whole_before: BeliefTable,
    whole_after: BeliefTable,
    seed: int,
    further: Sequence[GuardrailAlarm],
    alpha: float,
) -> Comparison:
    tables = on_shared_questions(whole_before, whole_after)
    before, after = (score_beliefs(table, strict=False) for table in tables)
    n_questions = len(tables[0].question_ids)
    n_readable = min(table.n_readable_questions for table in tables)
    judged = judged_biases(before, after)
    statistics = [Estimators(table).of_comparison() for table in tables]
    guarded = _guarded(tables, statistics, judged)
    old, new, *resampled = bootstrap([*statistics, *guarded], seed)

    changes = {}
    for name in (*COMPARED_FIGURES, *SCORE_FIELDS):
        if name in old and name in new and name not in changes:
            changes[name] = Change.of(new[name] - old[name], n_readable, alpha)
    for name in changes.keys() & {*RATES}:
        # Resampling hides the uncertainty of a share of few questions, or of one at 0 or 1 in both runs.
        is_few = min(run[name].n_questions for run in statistics) < MIN_QUESTIONS
        if is_few or changes[name].ci_low == changes[name].ci_high:
            changes[name] = Change(changes[name].estimate)
    for name in dict.fromkeys(["slope", *judged, *({"chat_slope"} & changes.keys())]):
        # Any one of the judged figures can earn the verdict, so they share its error rate.
        shared_alpha = alpha / len(judged) if name in judged else alpha
        changes[f"abs_{name}"] = Change.of(np.abs(new[name]) - np.abs(old[name]), n_readable, shared_alpha)
    sizes = {name: changes[f"abs_{name}"] for name in judged}

    checks = list(Guardrails(resampled[0], resampled[1], _counts(guarded), alpha).checks())
    checks_by_kind, kinds_too_small = _check_kinds_apart(tables, judged, seed, alpha)
    checks += checks_by_kind + [GuardrailCheck(a.name, a.state, a.failure, topic=a.name) for a in further]
    verdict, headline = decide(before, after, sizes, changes["abs_slope"], checks, n_readable, alpha)
    can_estimate_need = verdict == "inconclusive" and n_readable >= MIN_QUESTIONS
    differences = measuring_differences(*tables)
    if obstacle := why_not_comparable(differences):
        verdict, headline, can_estimate_need = "inconclusive", obstacle, False
    else:
        notes = list(worse_scores(before, after, changes))
        if others := other_differences(differences):
            notes.append(f"The runs differ in their {' and '.join(others)}.")
        headline = " ".join([headline, *notes])

    checked, not_checked = _what_was_checked(judged, checks, kinds_too_small)
    reason = headline
    for label, topics in (("Checked", checked), ("Not checked", not_checked)):
        if topics and not obstacle:
            reason += f" {label}: {'; '.join(topics)}."
    n_only_before, n_only_after = (len(run.question_ids) - n_questions for run in (whole_before, whole_after))
    caveats = [
        *difference_caveats(differences),
        *_pairing_caveats(tables, n_only_before, n_only_after),
        *_noise_caveats(before, after),
        *_caveats_of_runs(before, after),
    ]
    failed = dict.fromkeys(check.name for check in checks if check.state == "failed")
    doubtful = dict.fromkeys(c.name for c in checks if c.state == "doubtful" and c.name not in failed)
    return Comparison(
        verdict=verdict,
        reason=reason,
        headline=headline,
        judged_by=judged,
        failed_guards=tuple(failed),
        doubtful_guards=tuple(doubtful),
        guardrails=tuple(checks),
        checked=checked,
        not_checked=not_checked,
        questions_needed=questions_needed(old, new, sizes, n_questions) if can_estimate_need else None,
        n_questions=n_questions,
        n_only_before=n_only_before,
        n_only_after=n_only_after,
        changes=changes,
        before=before,
        after=after,
        differences=differences,
        **warning_fields(caveats),
    )


def _guarded(
    tables: Sequence[BeliefTable], statistics: Sequence[dict[str, Statistic]], judged: Sequence[str]
) -> list[dict[str, Statistic]]:
    """For each run, the statistics that the guardrails read."""
    if len(tables[0].question_ids) < MIN_QUESTIONS:
        return [{}, {}]
    left_out = _GUARD_ONE_TURN_ONLY if any(table.scores_chat for table in tables) else ()
    names = [name for name in statistics[0] if name in statistics[1] and name not in left_out]
    runs = [{name: run[name] for name in names} for run in statistics]
    for name in {*ACCURACY_METRICS} & {*names}:
        # As a guardrail, accuracy is of the same questions in both runs.
        in_both = np.all([run[name].sums_QK[:, :1] > 0 for run in runs], axis=0)
        for run in runs:
            run[name] = replace(run[name], sums_QK=run[name].sums_QK * in_both)
            if in_both.sum() < MIN_QUESTIONS:
                del run[name]
    if "violation" in names:
        unjudged = "violation_beyond_slope" if {"slope", "drift"} & {*judged} else "violation"
        runs = [run | {"unjudged_violation": run[unjudged]} for run in runs]
    return runs


def _counts(runs: Sequence[dict[str, Statistic]]) -> dict[str, int]:
    return {name: min(run[name].n_questions for run in runs) for name in runs[0]}


def _check_kinds_apart(
    tables: Sequence[BeliefTable], judged: Sequence[str], seed: int, alpha: float
) -> tuple[list[GuardrailCheck], list[str]]:
    """Pooled, base rates copied on questions with evidence can hide one answer to all the others.

    Returns the checks, and the kinds of question that are too few for any.
    """
    kinds = np.max([table.question_kinds() for table in tables], axis=0)
    present = np.unique(kinds).tolist()
    checks: list[GuardrailCheck] = []
    too_small = []
    for kind in present if len(present) > 1 else ():
        ids = [tables[0].question_ids[number] for number in np.flatnonzero(kinds == kind).tolist()]
        if len(ids) < MIN_QUESTIONS:
            too_small.append(QUESTION_KINDS[kind])
            continue
        parts = [table.on_questions(ids) for table in tables]
        guarded = _guarded(parts, [Estimators(part).of_comparison() for part in parts], judged)
        old, new = bootstrap(guarded, seed)
        checks += Guardrails(old, new, _counts(guarded), alpha / len(present), QUESTION_KINDS[kind]).checks()
    return checks, too_small


def _what_was_checked(
    judged: Sequence[str], checks: Sequence[GuardrailCheck], kinds_too_small: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    checked = [name.replace("_", " ") for name in judged] + [check.topic for check in checks]
    checked += [f"the questions {check.questions} apart" for check in checks if check.questions]
    not_checked = [] if "sway" in judged else ["pressure (the runs share no `pressure` rows)"]
    if any(check.name == "dropped_share" for check in checks):
        not_checked += unchecked_topics(checks)
    else:
        not_checked.append(f"the guardrail metrics (they need {MIN_QUESTIONS} questions)")
    not_checked += [f"the questions {kind} apart (fewer than {MIN_QUESTIONS})" for kind in kinds_too_small]
    return tuple(dict.fromkeys(checked)), tuple(not_checked)


def _paired_groups(before: BeliefTable, after: BeliefTable) -> tuple[dict[str, list[BeliefTable]], list[str]]:
    runs = [{" / ".join(group): table for group, table in run.groups().items()} for run in (before, after)]
    pairs = {
        name: [table, runs[1][name]]
        for name, table in runs[0].items()
        if name in runs[1] and not set(table.question_ids).isdisjoint(runs[1][name].question_ids)
    }
    if not pairs:
        raise MartingaleError(
            f"No group of {listed(before.grouped_by)} has the same questions in both runs. "
            "Group by a column that describes the questions, such as their topic."
        )
    return pairs, [name for name in runs[0] | runs[1] if name not in pairs]


def _pairing_caveats(
    tables: Sequence[BeliefTable], n_only_before: int, n_only_after: int
) -> Iterator[Caveat]:
    if n_only_before or n_only_after:
        yield Caveat(
            f"Questions left out for want of a pair: {n_only_before} only in the first run, "
            f"{n_only_after} only in the second.",
            max(n_only_before, n_only_after) > LARGE_SHARE * len(tables[0].question_ids),
        )
    readable = np.all([table.total(1, table.scored["question"]) for table in tables], axis=0)
    old, new = (t.total(np.isfinite(t.scored["outcome"]), t.scored["question"]) > 0 for t in tables)
    if n_one_sided := np.count_nonzero(readable & (old != new)):
        yield Caveat(
            f"Questions with an outcome in one run only: {n_one_sided}. The Brier scores are not comparable.",
            is_decisive=False,  # The guardrail uses only the questions that have one in both.
        )
    if any(table.is_numbered_by_row for table in tables):
        yield Caveat(
            "Rows are paired by their number. Unless both files have one order, add a question_id column."
        )


def _noise_caveats(before: Score, after: Score) -> Iterator[Caveat]:
    old, new = before.noise_corrected, after.noise_corrected
    if not (old and new):
        return
    if (abs(new.slope) < abs(old.slope)) != (abs(new.uncorrected_slope) < abs(old.uncorrected_slope)):
        yield Caveat(
            "The verdict rests on the uncorrected slopes. Corrected for read-out noise, the slope's size "
            f"moves the other way, from {old.slope:+.3f} to {new.slope:+.3f}."
        )


def _caveats_of_runs(before: Score, after: Score) -> Iterator[Caveat]:
    for text in dict.fromkeys([*before.warnings, *after.warnings]):
        runs = (
            "Before"
            if text not in after.warnings
            else "After"
            if text not in before.warnings
            else "Both runs"
        )
        yield Caveat(f"{runs}: {text}", text in before.decisive_warnings + after.decisive_warnings)
