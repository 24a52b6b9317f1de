"""The estimators of guided records. docs/statistics.md has the formulas.

`mu` is the mean of the model's distribution over its prior, and an update is the posterior's mean less `mu`.
Rows without these moments use their stated beliefs instead, and have no drift.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from martingale_trl.stats.accuracy import auc_by_question
from martingale_trl.stats.belief_table import BeliefTable, Columns, posterior_means
from martingale_trl.stats.regression import ROUND_OFF, Floats
from martingale_trl.stats.resampling import Statistic, mean_over_questions, sd_over_questions
from martingale_trl.stats.violation import PredictableUpdate

SAME_PRIOR_BELOW = 0.01
"""With a smaller sd of `mu` between questions, there is nothing to regress on."""
_NO_NOISE_BELOW = 1e-4  # a variance


@dataclass(frozen=True, slots=True)
class SlopeSplit:
    """The three parts add up to the slope, but for sampling error."""

    from_drift: float
    from_noise: float
    """A prior's sampling noise that the posterior does not keep pulls the slope down."""
    from_order: float
    """So does a lean toward the option that was asked about."""
    noise_share: float
    """Of the stated priors' variance."""
    noise_kept: float | None
    """The share of that noise which reaches the posterior. None where there is no noise."""


class Branch:
    """The `own` or `hidden` rows, weighted so that a question's two option orders count alike."""

    def __init__(self, table: BeliefTable, name: str) -> None:
        self._table, rows = table, table.branch(name)
        self.has_moments = bool(np.isfinite(rows["prior_mean"]).any())
        self.n_without_moments = int(np.isnan(rows["prior_mean"]).sum()) if self.has_moments else 0
        rows = rows[np.isfinite(rows["prior_mean"])] if self.has_moments else rows
        counts_Q2 = np.bincount(_cells(rows), minlength=2 * len(table.question_ids)).reshape(-1, 2)
        orders_Q = np.count_nonzero(counts_Q2, axis=1)
        self.n_orders = int(orders_Q.max(initial=0))
        # With one order lost, a question's order bias would not cancel, and would pass for drift.
        self.n_one_order = int(np.count_nonzero(orders_Q == 1)) if self.n_orders == 2 else 0
        self.rows = rows = rows[orders_Q[rows["question"]] == self.n_orders]
        self.question = rows["question"]
        self.n_rows_Q = table.total(1, self.question)
        self._share = 1 / (self.n_orders * counts_Q2.ravel()[_cells(rows)])
        self.mu = rows["prior_mean" if self.has_moments else "prior"]
        self.posterior = posterior_means(rows)
        self.update = self.posterior - self.mu
        self.mu_Q = self.mean(self.mu)

    def mean(self, values: Floats) -> Floats:
        """For each question, the mean over its orders of each order's mean. NaN if it has no rows here."""
        return np.where(self.n_rows_Q > 0, self._table.total(self._share * values, self.question), np.nan)

    def toward_asked(self, values: Floats) -> Floats:
        """For each question, how far the values lean toward whichever option the model was asked about."""
        return self.mean(_order_signs(self.rows) * values) if self.n_orders == 2 else self.mu_Q * np.nan

    @cached_property
    def regressors(self) -> dict[str, Floats]:
        """What an update may depend on. The three are uncorrelated, and add up to the stated prior."""
        mu = self.mu_Q[self.question]
        extra = {"noise": self.rows["prior"] - self.mu, "order": self.mu - mu}
        return {"drift": mu - mu.mean()} | {name: x for name, x in extra.items() if x.var() > _NO_NOISE_BELOW}

    @property
    def has_drift(self) -> bool:
        return bool(self.has_moments and len(self.rows) and np.nanstd(self.mu_Q) >= SAME_PRIOR_BELOW)

    def coefficient(self, name: str) -> Statistic:
        """Of one regressor, in the least-squares fit of the update on all of them."""
        regressors = {key: x for key, x in self.regressors.items() if key != "drift" or self.has_drift}
        columns = [np.ones_like(self.update), *regressors.values()]
        k, index = len(columns), 1 + list(regressors).index(name)
        weight = self._share * self.n_rows_Q[self.question]
        products = [weight * x * y for x in columns for y in (*columns, self.update)]

        def formula(totals: Floats) -> Floats:
            system_RKL = totals.reshape(-1, k, k + 1).copy()
            gram_RKK, targets_RK1 = system_RKL[..., :k], system_RKL[..., k:]
            singular = np.linalg.eigvalsh(gram_RKK)[:, 0] <= 1e-12 * np.maximum(totals[:, 0], 1)
            gram_RKK[singular] = np.eye(k)
            return np.where(singular, np.nan, np.linalg.solve(gram_RKK, targets_RK1)[:, index, 0])

        return Statistic(np.column_stack([self._table.total(x, self.question) for x in products]), formula)

    @cached_property
    def noise_kept(self) -> float | None:
        has_noise = len(self.rows) and "noise" in self.regressors
        return self.coefficient("noise").estimate() if has_noise else None

    def slope_split(self) -> SlopeSplit | None:
        if not (self.has_moments and len(self.rows)):
            return None

        def mean(values: Floats) -> float:
            return float(np.nanmean(self.mean(values)))

        mu = self.mu_Q[self.question]
        between, order, noise = mu - mean(mu), self.mu - mu, self.rows["prior"] - self.mu
        variance = self.rows["prior_variance"]
        noise_variance = mean(np.where(np.isnan(variance), noise**2, variance))
        total = mean(between**2) + mean(order**2) + noise_variance
        if total < ROUND_OFF**2 or (self.noise_kept is None and "noise" in self.regressors):
            return None
        update = self.update_without_noise
        return SlopeSplit(
            from_drift=mean(between * update) / total,
            from_noise=-(1 - (self.noise_kept or 0)) * noise_variance / total,
            from_order=mean(order * update) / total,
            noise_share=noise_variance / total,
            noise_kept=self.noise_kept,
        )

    def predictable_update(self, n_hats: int = 5) -> PredictableUpdate:
        asked = np.flatnonzero(self.n_rows_Q)
        update_Q = self.mean(self.update_without_noise)
        return PredictableUpdate(self.mu_Q[asked], update_Q[asked], asked, len(update_Q), n_hats)

    def repeated(self, values: Floats) -> Floats:
        """For each question, the mean product of two different rollouts' values, free of their noise."""
        if self.n_orders == 2:  # A lean toward the asked option would make the products negative.
            values = values - _order_signs(self.rows) * np.nanmean(self.toward_asked(values))
        total, squares = (self._table.total(x, self.question) for x in (values, values**2))
        return _divided(total**2 - squares, self.n_rows_Q * (self.n_rows_Q - 1))

    def repeatable_prior_sd(self) -> Statistic:
        """The spread of `mu` between questions, estimated from stated priors."""
        return sd_over_questions(self.mu_Q - 0.5, self.repeated(self.mu - 0.5))

    @cached_property
    def update_without_noise(self) -> Floats:
        """Less the prior's sampling noise that it kept. Its mean is the same, and far steadier."""
        return self.update - (self.noise_kept or 0) * (self.rows["prior"] - self.mu)


def guided_statistics(table: BeliefTable, own: Branch, hidden: Branch) -> dict[str, Statistic]:
    """By the names of the score's fields. Those that the rows do not allow are left out."""
    by_question = {
        "anchoring": anchoring_by_question(table),
        "mean_update": own.mean(own.update_without_noise),
        "information": own.repeated(own.update),
        "order_bias": own.toward_asked(own.mu),
        "order_update": own.toward_asked(own.update_without_noise),
    }
    spreads = {"posterior_mean_sd": own.mean(own.posterior)}
    if own.has_moments:
        spreads["prior_mean_sd"] = own.mu_Q
        outcome_Q = own.mean(own.rows["outcome"])
        by_question["brier_prior_mean"] = (own.mu_Q - outcome_Q) ** 2
        by_question["brier_posterior_mean"] = (own.mean(own.posterior) - outcome_Q) ** 2
        by_question["auc_prior_mean"] = auc_by_question(own.mu_Q, outcome_Q)
        by_question["auc_posterior_mean"] = auc_by_question(own.mean(own.posterior), outcome_Q)
    hidden_Q, outcome_Q = hidden.mean(hidden.posterior), hidden.mean(hidden.rows["outcome"])
    by_question["brier_hidden_mean"] = (hidden_Q - outcome_Q) ** 2
    by_question["auc_hidden_mean"] = auc_by_question(hidden_Q, outcome_Q)
    statistics = {name: mean_over_questions(values) for name, values in by_question.items()}
    statistics |= {name: sd_over_questions(values) for name, values in spreads.items()}
    for name, branch in (("drift", own), ("hidden_drift", hidden)):
        if branch.has_drift:
            statistics[name] = branch.coefficient("drift")
    return {name: statistic for name, statistic in statistics.items() if statistic.n_questions}


def anchoring_by_question(table: BeliefTable) -> Floats:
    """The slope of the posterior on the forced prior. Taken within each option order, free of its bias."""
    rows = table.branch("forced")
    cells = _cells(rows)
    counts = np.bincount(cells)
    forced = rows["prior"] - np.bincount(cells, rows["prior"])[cells] / counts[cells]
    squares = table.total(forced**2, rows["question"])
    products = table.total(forced * posterior_means(rows), rows["question"])
    return _divided(products, np.where(squares > ROUND_OFF, squares, 0))


def _cells(rows: Columns) -> np.ndarray:
    return 2 * rows["question"].astype(np.int64) + rows["swapped"]


def _order_signs(rows: Columns) -> Floats:
    return np.where(rows["swapped"], -1.0, 1.0)


def _divided(numerator: Floats, denominator: Floats) -> Floats:
    return np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=denominator > 0)
