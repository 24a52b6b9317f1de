"""How well beliefs forecast outcomes."""

from dataclasses import dataclass

import numpy as np

from martingale_trl.stats.bins import Bin, binned_means
from martingale_trl.stats.regression import Floats, Indices

# Models do state 0 and 1. Without a floor, one sure miss would make the mean log score infinite.
_LOG_SCORE_FLOOR = 1e-4


@dataclass(frozen=True, slots=True)
class Accuracy:
    brier: float | None = None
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
        brier=float(np.mean((belief - outcome) ** 2)),
        log_score=float(np.log(np.maximum(belief_in_truth, _LOG_SCORE_FLOOR)).mean()),
        calibration_error=sum(each.n * abs(each.mean - each.mean_belief) for each in bins) / len(belief),
        calibration_bins=bins,
    )
