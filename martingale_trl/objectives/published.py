"""The published rewards A, B and C, with prior p, posterior q, update d = q - p and outcome y."""

from collections.abc import Sequence

import numpy as np

from martingale_trl.data.records import Record
from martingale_trl.objectives.rewards import Objective, RewardSettings, Terms, belief_pairs, spread_of
from martingale_trl.stats.regression import fit_line


def martingale_terms(records: Sequence[Record], settings: RewardSettings) -> Terms:
    """A = -d*m - info_coef * max(0, info_eps - |d|), where m = a + b*p is the fitted update.

    The fit pools every consecutive pair of beliefs, and a row's reward is the sum over its pairs.
    """
    row, prior, update = belief_pairs(records)
    line = fit_line(prior, update)
    terms = {
        "bias": -update * (line.intercept + line.slope * prior),
        "information": -settings.info_coef * np.maximum(0, settings.info_eps - np.abs(update)),
    }
    return {name: np.bincount(row, term).astype(np.float64) for name, term in terms.items()}


def brier_terms(records: Sequence[Record], settings: RewardSettings) -> Terms:
    """B = -(y - s)², where s is the posterior or the model's own stated probability."""
    outcome = np.array([record.outcome for record in records], dtype=np.float64)
    forecast = np.array([_forecast(record, settings) for record in records], dtype=np.float64)
    return {"brier": -((outcome - forecast) ** 2)}


def combined_terms(records: Sequence[Record], settings: RewardSettings) -> Terms:
    """C = w*z(A) + (1 - w)*z(B). A reward that is the same on every row adds nothing."""
    combined = {}
    weight = settings.combined_weight
    for share, reward in ((weight, martingale_terms), (1 - weight, brier_terms)):
        terms = reward(records, settings)
        spread = spread_of(np.sum(list(terms.values()), axis=0))
        for name, term in terms.items():
            combined[name] = (term - term.mean()) * (share / spread if spread else 0.0)
    return combined


def _forecast(record: Record, settings: RewardSettings) -> float | None:
    if settings.brier_source == "stated":
        return record.stated_probability
    return record.beliefs[-1] if record.beliefs else None


def _missing_for_brier(record: Record, settings: RewardSettings) -> str | None:
    if record.outcome is None:
        return "no outcome"
    return "no stated_probability" if _forecast(record, settings) is None else None


OBJECTIVES = {
    "martingale": Objective(martingale_terms),
    "brier": Objective(brier_terms, _missing_for_brier, needs_outcome=True),
    "combined": Objective(combined_terms, _missing_for_brier, needs_outcome=True),
}
