"""Figures of several arms on the same conversations, and their paired differences from a control."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.chat import chat_statistics
from martingale_trl.stats.estimators import Estimators
from martingale_trl.stats.resampling import Change, Figures, Statistic, bootstrap, bootstrap_p_value
from martingale_trl.stats.score import Score, score_quietly

_OF_ANY_ROWS = ("slope", "mean_abs_update", "brier_prior", "brier_posterior", "dropped_share")


@dataclass(frozen=True, slots=True)
class Difference:
    """An arm minus its control."""

    n_trajectories: int
    """Rows that are readable in both. Every figure but `dropped_share` is of these alone."""
    n_questions: int
    figures: dict[str, Change]
    p_value: float | None
    """Of the difference in `slope`."""


def arm_figures(records: Sequence[Record]) -> tuple[Score, dict[str, Change]]:
    """The score as `martingale score` gives it, and the main figures with bootstrap intervals.

    The score's own cluster-robust interval is too narrow on the few dozen questions of a typical study.
    """
    whole, ends = _resample([records, _ends(records)], _question_ids(records))
    resampled = whole | {"end_to_end_slope": ends["slope"]}
    del resampled["dropped_share"]
    figures = {name: Change.of(values, _n_questions(records, name)) for name, values in resampled.items()}
    return score_quietly(records), figures


def paired_difference(arm: Sequence[Record], control: Sequence[Record]) -> Difference:
    """Rows pair by `id`. One that either arm lost is left out of both, so both start from the same priors."""
    control_of = {record.id: record for record in control}
    if sorted(record.id for record in arm) != sorted(control_of) or len(control_of) < len(control):
        raise MartingaleError("An arm and its control hold different rows. Write both again from one study.")
    pairs = [(a, control_of[a.id]) for a in arm if not (a.drop_cause or control_of[a.id].drop_cause)]
    kept = [[pair[side] for pair in pairs] for side in (0, 1)]
    questions = _question_ids(kept[0])
    ours, theirs, our_ends, their_ends = _resample([*kept, *map(_ends, kept)], questions or [""])
    differences = {name: ours[name] - theirs[name] for name in ours if name in theirs}
    differences["end_to_end_slope"] = our_ends["slope"] - their_ends["slope"]
    figures = {name: Change.of(values, _n_questions(kept[0], name)) for name, values in differences.items()}

    asked = _question_ids(arm)
    ours, theirs = _resample([arm, control], asked)
    figures["dropped_share"] = Change.of(ours["dropped_share"] - theirs["dropped_share"], len(asked))
    has_interval = figures["slope"].ci_low is not None
    p_value = bootstrap_p_value(differences["slope"], len(questions)) if has_interval else None
    return Difference(len(pairs), len(questions), figures, p_value)


def _resample(runs: Sequence[Sequence[Record]], question_ids: Sequence[str]) -> list[Figures]:
    tables = (BeliefTable.from_records(records).on_questions(question_ids) for records in runs)
    return bootstrap([_statistics(table) for table in tables], seed=0)


def _statistics(table: BeliefTable) -> dict[str, Statistic]:
    of_beliefs = Estimators(table).of_beliefs()
    return {name: of_beliefs[name] for name in _OF_ANY_ROWS} | chat_statistics(table)


def _ends(records: Sequence[Record]) -> list[Record]:
    return [replace(r, beliefs=r.beliefs and [r.beliefs[0], r.beliefs[-1]], answers=None) for r in records]


def _question_ids(records: Sequence[Record]) -> list[str]:
    return sorted({record.question_id for record in records})


def _n_questions(records: Sequence[Record], figure: str) -> int:
    """Those that the figure rests on."""
    rows = [
        r for r in records if not r.drop_cause and (r.outcome is not None or not figure.startswith("brier"))
    ]
    return len(_question_ids(rows))
