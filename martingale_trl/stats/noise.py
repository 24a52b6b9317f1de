"""The slope corrected for read-out noise.

An error in the prior enters the update with the opposite sign, and drags the slope down. A second reading
of the prior does not share that error, so it serves as an instrument: slope = cov(q - p1, p2) / cov(p1, p2).
"""

from dataclasses import asdict, dataclass

import numpy as np

from martingale_trl.errors import MartingaleError
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.regression import (
    ROUND_OFF,
    fit_line,
    has_spread,
    instrumented_line,
    slope_uncertainty,
)

_WEAK_BELOW_F = 10  # the usual rule of thumb for one instrument


@dataclass(frozen=True, slots=True)
class NoiseCorrection:
    """Fitted on the first update of the trajectories that have a second prior."""

    n_trajectories: int
    slope: float
    stderr: float | None
    ci_low: float | None
    ci_high: float | None
    p_value: float | None
    uncorrected_slope: float
    """On the same rows."""
    reliability: float
    """The correlation of the two readings: the share of a reading's variance that is signal."""
    identical_share: float
    first_stage_f: float | None
    weak_instrument: bool


def correct_for_noise(table: BeliefTable, clustered: bool) -> NoiseCorrection | None:
    """None if no row has a second prior."""
    rows = table.own[np.isfinite(table.own["second_prior"])]
    if not len(rows):
        return None
    first, second = rows["prior"], rows["second_prior"]
    update = table.beliefs[rows["start"] + 1] - first
    clusters = rows["question"] if clustered else None
    if not has_spread(first - second):
        raise MartingaleError(
            "second_prior only repeats the prior, so it cannot correct read-out noise. A judge at "
            "temperature 0 repeats itself: use another judge or read-out, or leave second_prior out."
        )
    reliability = float(np.corrcoef(first, second)[0, 1]) if has_spread(first) and has_spread(second) else 0.0
    if abs(reliability) < ROUND_OFF:
        raise MartingaleError(
            "second_prior does not vary with the prior, so it cannot correct read-out noise. "
            "Read again with another judge or read-out, or leave second_prior out."
        )
    line = instrumented_line(first, update, instrument=second)
    first_stage = fit_line(second, first)
    first_stage_stderr = slope_uncertainty(second, first, first_stage, clusters).stderr
    first_stage_f = (first_stage.slope / first_stage_stderr) ** 2 if first_stage_stderr else None
    return NoiseCorrection(
        n_trajectories=len(first),
        slope=line.slope,
        **asdict(slope_uncertainty(first, update, line, clusters, instrument=second)),
        uncorrected_slope=fit_line(first, update).slope,
        reliability=reliability,
        identical_share=float(np.mean(np.abs(first - second) <= ROUND_OFF)),
        first_stage_f=first_stage_f,
        weak_instrument=reliability < 0 or first_stage_f is None or first_stage_f < _WEAK_BELOW_F,
    )
