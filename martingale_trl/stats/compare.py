"""Compare two runs on the questions that they share."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from martingale_trl.data.records import READER_KEY, Record
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.belief_table import SETTINGS, BeliefTable
from martingale_trl.stats.caveats import listed
from martingale_trl.stats.estimators import Estimators
from martingale_trl.stats.guardrails import ACCURACY_METRICS, GuardrailAlarm, guardrail_alarms
from martingale_trl.stats.resampling import MIN_QUESTIONS, Change, Figures, bootstrap
from martingale_trl.stats.score import Score, score_beliefs
from martingale_trl.stats.verdict import Verdict, decide, judged_biases, questions_needed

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
_COMPARED_IF_PRESENT = (
    "drift", "anchoring", "violation", "mean_update", "hidden_drift", "information", "order_update",
    "prior_mean_sd", "posterior_mean_sd", "brier_prior_mean", "brier_posterior_mean", "brier_hidden_mean",
    "auc_prior_mean", "auc_posterior_mean", "auc_hidden_mean", "evidence_use",
)  # fmt: skip
# Columns that say which run a row is of. They differ by design.
_NAMES_OF_RUNS = {"model", "adapter", "checkpoint", "step", "round", "run", "arm", "seed"}


@dataclass(frozen=True, slots=True)
class Comparison:
    """Every figure, the two scores included, is of the shared questions only."""

    verdict: Verdict
    reason: str
    judged_by: tuple[str, ...]
    """The figures whose size should fall."""
    failed_guards: tuple[str, ...]
    doubtful_guards: tuple[str, ...]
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
    if comparison.before.slope is None and comparison.before.anchoring is None:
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
    old, new = _resample(tables, seed)

    names = [*COMPARED_FIGURES, *(name for name in _COMPARED_IF_PRESENT if name in old and name in new)]
    changes = {name: Change.of(new[name] - old[name], n_readable, alpha) for name in names}
    judged = judged_biases(before, after)
    for name in dict.fromkeys(["slope", *judged]):
        # Any one of the judged figures can earn the verdict, so they share its error rate.
        shared_alpha = alpha / len(judged) if name in judged else alpha
        changes[f"abs_{name}"] = Change.of(np.abs(new[name]) - np.abs(old[name]), n_readable, shared_alpha)
    sizes = {name: changes[f"abs_{name}"] for name in judged}
    if not {"slope", "drift"} & {*judged}:  # Then the guardrail must watch the straight part too.
        old, new = (
            run | {"violation_beyond_slope": run["violation"]} if "violation" in run else run
            for run in (old, new)
        )

    alarms = [
        *(guardrail_alarms(old, new, n_questions, alpha) if n_questions >= MIN_QUESTIONS else ()),
        *further,
    ]
    verdict, reason = decide(before, after, sizes, alarms, n_readable, alpha)
    if verdict == "improved" and "paired_brier_posterior" not in old:
        reason += " Too few questions have an outcome to check accuracy."
    if differences := dict(_differences(*tables)):
        reason += f" The runs were not measured alike ({', '.join(differences)})."
    n_only_before, n_only_after = (len(run.question_ids) - n_questions for run in (whole_before, whole_after))
    can_estimate_need = verdict == "inconclusive" and n_readable >= MIN_QUESTIONS
    return Comparison(
        verdict=verdict,
        reason=reason,
        judged_by=judged,
        failed_guards=tuple(alarm.name for alarm in alarms if alarm.state == "failed"),
        doubtful_guards=tuple(alarm.name for alarm in alarms if alarm.state == "doubtful"),
        questions_needed=questions_needed(old, new, sizes, n_questions) if can_estimate_need else None,
        n_questions=n_questions,
        n_only_before=n_only_before,
        n_only_after=n_only_after,
        changes=changes,
        before=before,
        after=after,
        differences=differences,
        warnings=(
            *_difference_warnings(differences),
            *_pairing_warnings(tables, n_only_before, n_only_after),
            *_noise_warnings(before, after),
            *(f"{'Both runs' if each in after.warnings else 'Before'}: {each}" for each in before.warnings),
            *(f"After: {each}" for each in after.warnings if each not in before.warnings),
        ),
    )


def _resample(tables: Sequence[BeliefTable], seed: int) -> list[Figures]:
    runs = [Estimators(table).of_comparison() for table in tables]
    for name in ACCURACY_METRICS:
        # As a guardrail, accuracy is of the same questions in both runs.
        if all(name in run for run in runs):
            in_both = np.all([run[name].sums_QK[:, :1] > 0 for run in runs], axis=0)
            for run in runs if in_both.sum() >= MIN_QUESTIONS else ():
                run[f"paired_{name}"] = replace(run[name], sums_QK=run[name].sums_QK * in_both)
    return bootstrap(runs, seed)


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


def _differences(before: BeliefTable, after: BeliefTable) -> Iterator[tuple[str, str]]:
    old, new = (
        {name: {repr(value)} for name, value in run.constants.items() if name.lower() not in _NAMES_OF_RUNS}
        | {name: set(map(str, run.setting(name))) for name in SETTINGS}
        | run.design()
        for run in (before, after)
    )
    for name, values in old.items():
        if values and new.get(name) and values != new[name]:
            shown = [" and ".join(sorted(each))[:120] for each in (values, new[name])]
            yield name, f"{shown[0]} before, {shown[1]} after"
    prompts = [run.prompt_hashes() for run in (before, after)]
    if changed := np.count_nonzero((prompts[0] != prompts[1]) & (prompts[0] * prompts[1] != 0)):
        yield "prompts", f"they differ on {changed:,} of {len(before.question_ids):,} questions"


def _difference_warnings(differences: Mapping[str, str]) -> Iterator[str]:
    for name, detail in differences.items():
        if name == "readout":
            yield f"The runs use different read-outs ({detail}), which alone can change the slope's sign."
        elif name != READER_KEY:
            yield f"The runs differ in their {name} ({detail}), which alone can move the figures."
        elif "readout" not in differences:
            yield (
                "The runs were read by different judges, probes or wordings, which alone can move the slope. "
                "Read both with one, by `martingale reread`."
            )


def _pairing_warnings(tables: Sequence[BeliefTable], n_only_before: int, n_only_after: int) -> Iterator[str]:
    if n_only_before or n_only_after:
        yield (
            f"Questions left out for want of a pair: {n_only_before} only in the first run, "
            f"{n_only_after} only in the second."
        )
    readable = np.all([table.total(1, table.own["question"]) for table in tables], axis=0)
    old, new = (table.total(np.isfinite(table.own["outcome"]), table.own["question"]) > 0 for table in tables)
    if n_one_sided := np.count_nonzero(readable & (old != new)):
        yield (
            f"Questions with an outcome in one run only: {n_one_sided}. The Brier scores are not comparable."
        )
    if any(table.is_numbered_by_row for table in tables):
        yield "Rows are paired by their number. Unless both files have one order, add a question_id column."


def _noise_warnings(before: Score, after: Score) -> Iterator[str]:
    old, new = before.noise_corrected, after.noise_corrected
    if not (old and new):
        return
    if (abs(new.slope) < abs(old.slope)) != (abs(new.uncorrected_slope) < abs(old.uncorrected_slope)):
        yield (
            "The verdict rests on the uncorrected slopes. Corrected for read-out noise, the slope's size "
            f"moves the other way, from {old.slope:+.3f} to {new.slope:+.3f}."
        )
