"""Arms by seeds: each figure's mean over seeds, and paired changes whose intervals cover seeds and questions.

A change is the mean over S seeds of a difference measured on the same Q questions. Other seeds or other
questions would each move it, so its 95% margin is

    sqrt(t(S - 1)² * seed variance + t(Q - 1)² * question variance)

The seed variance is the sample variance of the S differences, over S. The question variance comes from a
bootstrap with the same draws for every run, less the part that differs between seeds, which the seed
variance already holds. Each term keeps its own t (Banerjee's interval): pooled degrees of freedom cover too
little with two or three seeds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.compare import COMPARED_FIGURES, SCORE_FIELDS, compare_beliefs, on_shared_questions
from martingale_trl.stats.estimators import Estimators
from martingale_trl.stats.guardrails import GuardrailAlarm
from martingale_trl.stats.regression import Floats
from martingale_trl.stats.resampling import MIN_QUESTIONS, Figures, bootstrap

FIGURES = (*COMPARED_FIGURES, "abs_slope")
"""Every sweep has these. Any other figure of a score is summarised where some run has it."""
_BIASES = ("slope", "drift", "anchoring", "sway", "chat_anchoring")


@dataclass(frozen=True)
class FinishedRun:
    """Rollouts of the held-out questions. Runs may share one `before`."""

    before: Sequence[Record]
    after: Sequence[Record]
    alarms: Sequence[GuardrailAlarm] = ()
    """Those that entered the run's own verdict."""


@dataclass(frozen=True, slots=True)
class OverSeeds:
    mean: float | None
    sd: float | None
    n: int
    """The seeds in which the figure exists."""


@dataclass(frozen=True, slots=True)
class PairedChange:
    estimate: float | None
    ci_low: float | None
    ci_high: float | None
    n: int
    """Seeds. With one, the interval covers the choice of questions only."""


@dataclass(frozen=True)
class ArmSummary:
    """Figures go by the names of the score's fields, and `abs_slope` and the like for the size of a bias."""

    verdicts: dict[int, str]
    """Of each finished seed against its start, as the run itself gives it."""
    failures: dict[int, str]
    """Why each other seed failed."""
    before: dict[str, OverSeeds]
    after: dict[str, OverSeeds]
    against_start: dict[str, PairedChange]
    against_control: dict[str, PairedChange] | None
    """On the seeds that both arms finished. None for the control itself."""


@dataclass(frozen=True)
class SweepSummary:
    arms: dict[str, ArmSummary]
    control: str
    n_questions: int
    warnings: tuple[str, ...]


def summarise_sweep(
    arms: Mapping[str, Mapping[int, FinishedRun | str]], control: str | None = None
) -> SweepSummary:
    """Every figure is of the questions that all finished runs were asked.

    Args:
        arms: By arm and seed, the finished run, or a sentence on why it failed.
        control: The arm that the others are compared with. By default the first.
    """
    control = next(iter(arms), "") if control is None else control
    if control not in arms:
        raise MartingaleError(f"The control {control!r} is not an arm. Choose from: {', '.join(arms)}.")
    finished = {
        (arm, number): run
        for arm, runs in arms.items()
        for number, run in sorted(runs.items())
        if isinstance(run, FinishedRun)
    }
    whole = [BeliefTable.from_records(side) for run in finished.values() for side in (run.before, run.after)]
    sides = on_shared_questions(*whole) if whole else []
    questions = sides[0].question_ids if sides else []
    n_left_out = len({question for table in whole for question in table.question_ids}) - len(questions)
    figures = _resample(sides)
    names = list(figures[0]) if figures else FIGURES
    starts, ends = (dict(zip(finished, figures[side::2], strict=True)) for side in (0, 1))
    comparisons = {
        key: compare_beliefs(before, after, alarms=finished[key].alarms)
        for key, before, after in zip(finished, sides[::2], sides[1::2], strict=True)
    }

    def changes(pairs: list[tuple[Figures, Figures]]) -> dict[str, PairedChange]:
        return {
            name: paired_change([new[name] - old[name] for old, new in pairs], len(questions))
            for name in names
        }

    summaries = {}
    for arm, runs in arms.items():
        keys = [key for key in finished if key[0] == arm]
        with_control = [(ends[control, n], ends[arm, n]) for _, n in keys if (control, n) in ends]
        summaries[arm] = ArmSummary(
            verdicts={key[1]: comparisons[key].verdict for key in keys},
            failures={number: run for number, run in sorted(runs.items()) if isinstance(run, str)},
            before={name: _over_seeds([starts[key][name][0] for key in keys]) for name in names},
            after={name: _over_seeds([ends[key][name][0] for key in keys]) for name in names},
            against_start=changes([(starts[key], ends[key]) for key in keys]),
            against_control=None if arm == control else changes(with_control),
        )
    warnings = []
    if n_left_out:
        warnings.append(f"{n_left_out:,} questions are left out, as not every run was asked them.")
    warnings += _missing_seed_warnings(summaries)
    warnings += dict.fromkeys(warning for each in comparisons.values() for warning in each.warnings)
    return SweepSummary(summaries, control, len(questions), tuple(warnings))


def _resample(tables: Sequence[BeliefTable]) -> list[Figures]:
    """Every run gets the same names. A figure that it lacks is NaN."""
    if not tables:
        return []
    runs = bootstrap([Estimators(table).of_comparison() for table in tables], seed=0)
    names = [name for name in SCORE_FIELDS if any(name in run for run in runs)]
    missing = np.full_like(runs[0]["slope"], np.nan)
    runs = [{name: run.get(name, missing) for name in names} for run in runs]
    return [run | {f"abs_{name}": np.abs(run[name]) for name in _BIASES if name in run} for run in runs]


def paired_change(differences: Sequence[Floats], n_questions: int) -> PairedChange:
    """From each seed's difference on the data itself, at index 0, and on each resample of the questions."""
    existing = [difference for difference in differences if np.isfinite(difference[0])]
    if not existing:
        return PairedChange(None, None, None, 0)
    differences_SR, n_seeds = np.array(existing), len(existing)
    estimate = float(differences_SR[:, 0].mean())
    if n_questions < MIN_QUESTIONS or not np.isfinite(differences_SR).all():
        return PairedChange(estimate, None, None, n_seeds)
    shifts_SR = differences_SR[:, 1:] - differences_SR[:, :1]
    question_variance, squared_margin = shifts_SR.mean(axis=0).var(), 0.0
    if n_seeds > 1:
        squared_margin = stdtrit(n_seeds - 1, 0.975) ** 2 * differences_SR[:, 0].var(ddof=1) / n_seeds
        question_variance -= (shifts_SR - shifts_SR.mean(axis=0)).var(axis=1).sum() / (n_seeds - 1) / n_seeds
    question_variance = max(question_variance, 0) * n_questions / (n_questions - 1)
    margin = float(np.sqrt(squared_margin + stdtrit(n_questions - 1, 0.975) ** 2 * question_variance))
    return PairedChange(estimate, estimate - margin, estimate + margin, n_seeds)


def _over_seeds(values: Sequence[float]) -> OverSeeds:
    existing = np.array([value for value in values if np.isfinite(value)])
    n = len(existing)
    return OverSeeds(float(existing.mean()) if n else None, float(existing.std(ddof=1)) if n > 1 else None, n)


def _missing_seed_warnings(arms: Mapping[str, ArmSummary]) -> list[str]:
    warnings = []
    for name, arm in arms.items():
        asked, measured = len(arm.verdicts) + len(arm.failures), arm.after["slope"].n
        if 0 < measured < asked:
            warnings.append(
                f"Arm {name!r} has a slope in only {measured} of {asked} seeds. Its means leave out the "
                "others, which may flatter it."
            )
    return warnings
