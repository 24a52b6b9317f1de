"""Every figure of a table of beliefs, in the form that the jackknife and the bootstrap take."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from martingale_trl.data.records import BRANCHES, CHAT_BRANCHES
from martingale_trl.stats.accuracy import brier
from martingale_trl.stats.belief_table import BeliefTable, is_branch
from martingale_trl.stats.chat import chat_statistics
from martingale_trl.stats.guided import Branch, guided_statistics
from martingale_trl.stats.regression import ROUND_OFF, Floats, Indices, fit_line, has_spread
from martingale_trl.stats.resampling import Statistic, mean_over_questions
from martingale_trl.stats.violation import PredictableUpdate

ZERO_UPDATE_BELOW = 0.02


def is_zero_update(update: Floats) -> NDArray[np.bool_]:
    # 0.30 - 0.28 is just under 0.02 in floating point and 0.52 - 0.50 just over; both are real steps.
    return np.abs(update) < ZERO_UPDATE_BELOW - ROUND_OFF


class Estimators:
    """Statistics go by the names of the score's fields."""

    def __init__(self, table: BeliefTable) -> None:
        self.table = table
        self.own, self.hidden = (Branch(table, n) if table.is_guided else None for n in ("own", "hidden"))

    @cached_property
    def of_score(self) -> dict[str, Statistic]:
        """Those that a score takes from here, with jackknife intervals."""
        if self.own and self.hidden:
            statistics = guided_statistics(self.table, self.own, self.hidden)
            exact = self.own.mean(self.own.rows["exact_posterior"] - self.own.rows["exact_prior"])
            update = self.own.mean(self.own.update_without_noise)
            question = np.arange(len(exact))
        else:
            statistics = {"mean_update": self._mean_over_pairs(self.table.pairs.update)}
            rows = self.table.own
            exact, question = rows["exact_posterior"] - rows["exact_prior"], rows["question"]
            update = rows["posterior"] - rows["prior"]
        if (known := np.isfinite(exact)).any():
            statistics["evidence_use"] = self._regression(exact[known], update[known], question[known])
        if len(chat := self.table.natural_chat):
            pairs = self.table.pairs_of(chat)
            statistics["chat_slope"] = self._regression(pairs.prior, pairs.update, pairs.question)
        return statistics | chat_statistics(self.table)

    @cached_property
    def predictable_update(self) -> PredictableUpdate:
        if self.own and self.own.has_moments:
            return self.own.predictable_update()
        pairs = self.table.pairs
        return PredictableUpdate(pairs.prior, pairs.update, pairs.question, len(self.table.question_ids))

    def slope(self) -> Statistic:
        pairs = self.table.pairs
        return self._regression(pairs.prior, pairs.update, pairs.question)

    def of_beliefs(self) -> dict[str, Statistic]:
        """The slope and its guardrail metrics, which any beliefs have."""
        table, pairs, rows, slope = self.table, self.table.pairs, self.table.scored, self.slope()
        return {
            "slope": slope,
            "mean_abs_update": self._mean_over_pairs(np.abs(pairs.update)),
            "zero_update_share": self._mean_over_pairs(is_zero_update(pairs.update)),
            "prior_sd": Statistic(slope.sums_QK, _prior_sd),
            "dropped_share": table.mean_over_rows(table.rows["length"] == 0, table.rows["question"]),
            "token_limit_share": self._token_limit_share(),
            "brier_prior": brier(table, rows, rows["prior"]),
            "brier_posterior": brier(table, rows, rows["posterior"]),
        }

    def of_comparison(self) -> dict[str, Statistic]:
        """All that a verdict may need."""
        curve, pairs = self.predictable_update, self.table.pairs
        fitted = fit_line(pairs.prior, pairs.update).predict(pairs.prior) if has_spread(pairs.prior) else 0
        statistics = {
            "violation": curve.size(),
            "violation_beyond_slope": curve.size_beyond_slope(),
            "mean_abs_residual": self._mean_over_pairs(np.abs(pairs.update - fitted)),
            "zero_residual_share": self._mean_over_pairs(is_zero_update(pairs.update - fitted)),
        }
        if self.own:
            repeated = self.own.repeated(self.own.update_without_noise)
            statistics["information_without_noise"] = mean_over_questions(repeated)
        if self.own and not self.own.has_moments:
            statistics["prior_mean_sd"] = self.own.repeatable_prior_sd()
        statistics |= self.of_score | self.dropped_by_branch()
        return {name: each for name, each in statistics.items() if each.n_questions} | self.of_beliefs()

    def dropped_by_branch(self) -> dict[str, Statistic]:
        """In the share of all rows, the other branches would dilute the loss of one."""
        rows, shares = self.table.rows, {}
        for name in BRANCHES if rows["branch"].any() else ():
            failed = np.where(is_branch(rows, name), rows["length"] == 0, np.nan)
            shares[f"dropped_{name}_share"] = self.table.mean_over_rows(failed, rows["question"])
        return shares

    def _token_limit_share(self) -> Statistic:
        """A chat's short replies must not dilute the share among the traces of one turn."""
        table = self.table
        counted = is_branch(table.rows, *CHAT_BRANCHES) == table.scores_chat
        return table.mean_over_rows(table.hit_token_limit()[counted], table.rows["question"][counted])

    def _regression(self, x: Floats, y: Floats, questions: Indices) -> Statistic:
        x = x - x.sum() / max(len(x), 1)  # keeps the sums from cancelling
        return Statistic(
            np.column_stack([self.table.total(t, questions) for t in (1, x, x**2, y, x * y)]), _slope
        )

    def _mean_over_pairs(self, values: Floats | NDArray[np.bool_]) -> Statistic:
        return self.table.mean_over_rows(values, self.table.pairs.question)


def _prior_sd(totals: Floats) -> Floats:
    n, total, squares = totals.T[:3]
    return np.where(n > 1, np.sqrt(np.maximum(squares - total**2 / n, 0) / (n - 1)), np.nan)


def _slope(totals: Floats) -> Floats:
    n, prior, squares, update, products = totals.T
    slope = (products - prior * update / n) / (squares - prior**2 / n)
    return np.where(_prior_sd(totals) > ROUND_OFF, slope, np.nan)
