"""Statistics as functions of sums over questions, so that resampling questions never revisits the rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv, ndtr, ndtri, stdtr, stdtrit

from martingale_trl.errors import MartingaleError
from martingale_trl.stats.regression import ROUND_OFF, Floats, Indices, Uncertainty, t_test

Figures = dict[str, Floats]
"""Each figure's value on the data itself, at index 0, then on each resample. NaN where it does not exist."""

MIN_QUESTIONS = 10
"""For an interval from the bootstrap, and so for a verdict."""

_N_RESAMPLES = 2000
_FEW_EVENTS = 2.5
_WEIGHTS_AT_ONCE = 1_000_000  # bounds memory on large files


@dataclass(frozen=True, slots=True)
class Statistic:
    sums_QK: Floats
    """A row for each question. The first column is its weight, which is 0 where it takes no part."""
    formula: Callable[[Floats], Floats]
    """From column totals, a row for each resample, to the statistic's value on each."""

    def of_totals(self, totals_RK: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.formula(totals_RK)

    @property
    def n_questions(self) -> int:
        return int(np.count_nonzero(self.sums_QK[:, 0]))

    def estimate(self, without: Indices | Sequence[int] = ()) -> float | None:
        totals_K = self.sums_QK.sum(axis=0) - self.sums_QK[list(without)].sum(axis=0)
        [value] = self.of_totals(totals_K[None])
        return float(value) if np.isfinite(value) else None

    def leave_one_out(self) -> tuple[Indices, Floats]:
        """The questions that take part, and the statistic without each."""
        questions = np.flatnonzero(self.sums_QK[:, 0])
        totals_QK = self.sums_QK[questions]
        return questions, self.of_totals(np.subtract(self.sums_QK.sum(axis=0), totals_QK, out=totals_QK))

    def jackknife(self) -> Uncertainty:
        estimate, (_, values) = self.estimate(), self.leave_one_out()
        if estimate is None or len(values) < 2 or not np.isfinite(values).all():
            return Uncertainty()
        return t_test(estimate, (len(values) - 1) * float(values.var()), len(values) - 1)

    def share_interval(self) -> Uncertainty:
        """For a `ratio` that is a share: Wilson's interval, which keeps its width at 0 and 1.

        Its count is that of the independent rows which would give the jackknife's variance.
        """
        share, stderr = self.estimate(), self.jackknife().stderr
        if share is None:
            return Uncertainty()
        count = float(self.n_questions)
        if stderr is not None and stderr > ROUND_OFF:
            count = float(np.clip(share * (1 - share) / stderr**2, count, self.sums_QK[:, 0].sum()))
        return Uncertainty(stderr, _least_share(share, count), 1 - _least_share(1 - share, count))


def _least_share(share: float, count: float) -> float:
    """The low end of Wilson's 95% interval, with the repair of Brown, Cai and DasGupta (2001)."""
    z, n_events = float(ndtri(0.975)), share * count
    if n_events < ROUND_OFF:
        return 0.0
    low = (n_events + z**2 / 2 - z * np.sqrt(n_events * (1 - share) + z**2 / 4)) / (count + z**2)
    if n_events < _FEW_EVENTS:  # There Wilson's end is too high, and Poisson's bound takes its place.
        low = min(low, gammaincinv(n_events, 0.05) / count)
    return float(low)


def ratio(numerator: Floats, denominator: Floats) -> Statistic:
    return Statistic(np.column_stack([denominator, numerator]), lambda totals: totals[:, 1] / totals[:, 0])


def mean_over_questions(values: Floats) -> Statistic:
    """Questions whose value is NaN take no part."""
    return ratio(np.nan_to_num(values), np.isfinite(values).astype(np.float64))


def sd_over_questions(values: Floats, squares: Floats | None = None) -> Statistic:
    if squares is None:
        mean = np.nansum(values) / max(np.isfinite(values).sum(), 1)
        values = values - mean  # keeps the sums from cancelling
        squares = values**2

    def formula(totals: Floats) -> Floats:
        n, total, squares = totals.T
        return np.sqrt(np.maximum(squares / n - (total / n) ** 2, 0))

    present = np.isfinite(squares)
    return Statistic(np.nan_to_num(np.column_stack([present, present * values, squares])), formula)


def bootstrap(runs: Sequence[Mapping[str, Statistic]], seed: int) -> list[Figures]:
    """Draw questions with replacement. Every run gets the same draws, which is what pairs them."""
    if seed < 0:
        raise MartingaleError(f"The bootstrap's seed is {seed}. Use 0 or more.")
    statistics = [statistic for run in runs for statistic in run.values()]
    n_questions = len(statistics[0].sums_QK)
    generator = np.random.default_rng(seed)
    totals = [[each.sums_QK.sum(axis=0, keepdims=True)] for each in statistics]
    at_once = max(1, _WEIGHTS_AT_ONCE // n_questions)
    for start in range(0, _N_RESAMPLES, at_once):
        draws_RQ = generator.integers(n_questions, size=(min(at_once, _N_RESAMPLES - start), n_questions))
        draws_RQ += n_questions * np.arange(len(draws_RQ))[:, None]
        counts_RQ = (
            np.bincount(draws_RQ.ravel(), minlength=draws_RQ.size).reshape(draws_RQ.shape).astype(float)
        )
        for each, its_totals in zip(statistics, totals, strict=True):
            its_totals.append(counts_RQ @ each.sums_QK)
    values = (each.of_totals(np.concatenate(its)) for each, its in zip(statistics, totals, strict=True))
    return [{name: next(values) for name in run} for run in runs]


def percentile_interval(
    figure: Floats, n_questions: int, alpha: float = 0.05
) -> tuple[float, float] | tuple[None, None]:
    """Widened as a t interval is, as plain percentiles are narrow on few questions."""
    tail = ndtr(stdtrit(n_questions - 1, 0.025) * np.sqrt(n_questions / (n_questions - 1)))
    # A resample on which the figure does not exist counts against both ends.
    low = np.quantile(np.where(np.isnan(figure[1:]), -np.inf, figure[1:]), tail, method="lower")
    high = np.quantile(np.where(np.isnan(figure[1:]), np.inf, figure[1:]), 1 - tail, method="higher")
    if not np.isfinite([low, high]).all():
        return None, None
    # Too few resamples lie in the far tails, so a stricter interval is the 95% one, stretched.
    stretch = stdtrit(n_questions - 1, alpha / 2) / stdtrit(n_questions - 1, 0.025) - 1
    return float(low - stretch * abs(figure[0] - low)), float(high + stretch * abs(high - figure[0]))


def bootstrap_p_value(figure: Floats, n_questions: int) -> float:
    """A t-test on the bootstrap's standard error: a count of resamples is too coarse for many tests."""
    if abs(figure[0]) < ROUND_OFF:
        return 1.0
    stderr = np.nanstd(figure[1:]) * np.sqrt(n_questions / (n_questions - 1))
    return float(2 * stdtr(n_questions - 1, -abs(figure[0]) / max(stderr, ROUND_OFF)))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjusted so that the chance of any false finding among them all is at most the level."""
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p_value, index) in enumerate(sorted((p, i) for i, p in enumerate(p_values) if p is not None)):
        adjusted[index] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_value))
    return adjusted


@dataclass(frozen=True, slots=True)
class Change:
    """After minus before, with its paired interval."""

    estimate: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None

    @classmethod
    def of(cls, resampled: Floats, n_questions: int, alpha: float = 0.05) -> "Change":
        """From a figure's value on the data itself, at index 0, and on each resample."""
        if np.isnan(resampled[0]):
            return cls()
        if n_questions < MIN_QUESTIONS:
            return cls(float(resampled[0]))
        return cls(float(resampled[0]), *percentile_interval(resampled, n_questions, alpha))
