"""How well beliefs forecast outcomes, and means within ten equal bins of a belief."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from martingale_trl.stats.belief_table import BeliefTable, Columns
from martingale_trl.stats.regression import ROUND_OFF, Floats, Indices, mean_uncertainty
from martingale_trl.stats.resampling import Statistic

_N_BINS = 10
# Models do state 0 and 1. Without a floor, one sure miss would make the mean log score infinite.
_LOG_SCORE_FLOOR = 1e-4


@dataclass(frozen=True, slots=True)
class Bin:
    """The rows whose belief lies in [low, high); the last bin includes 1."""

    low: float
    high: float
    n: int
    mean_belief: float
    mean: float
    """Of the binned quantity, with its 95% interval clustered by question."""
    ci_low: float | None
    ci_high: float | None


def binned_means(belief: Floats, values: Floats, questions: Indices) -> tuple[Bin, ...]:
    """The mean of `values` in each bin of `belief` that has any rows."""
    # Stated beliefs often sit exactly on an edge, and must not slip below it through round-off.
    bin_of_row = np.minimum(((belief + ROUND_OFF) * _N_BINS).astype(np.int64), _N_BINS - 1)
    bins = []
    for index in range(_N_BINS):
        if len(rows := np.flatnonzero(bin_of_row == index)):
            uncertainty = mean_uncertainty(values[rows], questions[rows])
            bins.append(
                Bin(
                    low=index / _N_BINS,
                    high=(index + 1) / _N_BINS,
                    n=len(rows),
                    mean_belief=float(belief[rows].mean()),
                    mean=float(values[rows].mean()),
                    ci_low=uncertainty.ci_low,
                    ci_high=uncertainty.ci_high,
                )
            )
    return tuple(bins)


@dataclass(frozen=True, slots=True)
class Accuracy:
    log_score: float | None = None
    calibration_error: float | None = None
    calibration_bins: tuple[Bin, ...] = ()


def accuracy(belief: Floats, outcome: Floats, questions: Indices) -> Accuracy:
    """Over the rows that have an outcome. An unresolved question is left out, never counted as a no."""
    resolved = ~np.isnan(outcome)
    if not resolved.any():
        return Accuracy()
    belief, outcome = belief[resolved], outcome[resolved]
    belief_in_truth = np.where(outcome == 1, belief, 1 - belief)
    bins = binned_means(belief, outcome, questions[resolved])
    return Accuracy(
        log_score=float(np.log(np.maximum(belief_in_truth, _LOG_SCORE_FLOOR)).mean()),
        calibration_error=sum(each.n * abs(each.mean - each.mean_belief) for each in bins) / len(belief),
        calibration_bins=bins,
    )


def auc_by_question(belief: Floats, outcome: Floats) -> Floats:
    """Values whose mean is the area under the ROC curve, and whose spread gives DeLong's standard error."""
    belief, values = np.round(belief, 9), np.full(len(belief), np.nan)  # Round-off must not break a tie.
    yes, no = (np.isfinite(belief) & (outcome == side) for side in (1, 0))
    if not (yes.any() and no.any()):
        return values
    for ours, theirs, sign in ((yes, no, 1), (no, yes, -1)):
        rivals, own = np.sort(sign * belief[theirs]), sign * belief[ours]
        wins = (np.searchsorted(rivals, own, "left") + np.searchsorted(rivals, own, "right")) / (
            2 * len(rivals)
        )
        values[ours] = wins.mean() + (wins - wins.mean()) * (yes | no).sum() / ours.sum()
    return values


def brier(table: BeliefTable, rows: Columns, belief: Floats) -> Statistic:
    """The mean squared error of one belief a row, over the rows that have an outcome."""
    return table.mean_over_rows((belief - rows["outcome"]) ** 2, rows["question"])


def brier_by_question(table: BeliefTable, belief: str) -> dict[Hashable, float]:
    """Each resolved question's mean Brier score, of the `prior` or the `posterior`."""
    counts, errors = brier(table, table.scored, table.scored[belief]).sums_QK.T
    return {table.question_ids[n]: float(errors[n] / counts[n]) for n in np.flatnonzero(counts).tolist()}
