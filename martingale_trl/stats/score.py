"""The Martingale Score, with the figures that show what it misses and whether a low one is honest."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from martingale_trl.data.records import Record, describe_drops
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.accuracy import accuracy, binned_means
from martingale_trl.stats.belief_table import BeliefTable, Group, Pairs
from martingale_trl.stats.caveats import Caveat, influential_questions, score_caveats, warning_fields
from martingale_trl.stats.chat import RATES, count_incomplete_crossings
from martingale_trl.stats.estimators import Estimators
from martingale_trl.stats.findings import describe_score
from martingale_trl.stats.noise import correct_for_noise
from martingale_trl.stats.regression import (
    ROUND_OFF,
    Line,
    Uncertainty,
    fit_line,
    has_spread,
    slope_uncertainty,
)
from martingale_trl.stats.score_fields import STDERRS_FOR_POWER
from martingale_trl.stats.score_fields import Score as Score

logger = logging.getLogger(__name__)

_FIELDS = {each.name for each in fields(Score)}
_PLANNED_FIGURES = ("slope", "drift", "anchoring", "mean_update", "sway", "chat_anchoring")


def martingale_score(
    prior: ArrayLike,
    posterior: ArrayLike,
    *,
    outcome: ArrayLike | None = None,
    question_id: Iterable[Hashable] | None = None,
    second_prior: ArrayLike | None = None,
    clustered: bool = True,
) -> Score:
    """Fit `posterior - prior = intercept + slope * prior`. A Bayesian reasoner has slope 0.

    Args:
        prior, posterior: one probability a row. Give a longer trajectory as its consecutive pairs.
        outcome: 1, 0, or None where unresolved. Adds Brier and log scores and calibration error.
        question_id: rows with one id form one cluster. By default each row is its own question.
        second_prior: an independent reading of each prior, or None. Adds the noise-corrected slope.
        clustered: False gives the plain t-test, which takes all rows as independent.
    """
    table = BeliefTable.from_columns(prior, posterior, outcome, question_id, second_prior)
    return _logged(score_beliefs(table, clustered=clustered))


def score_records(records: Iterable[Record], *, clustered: bool = True) -> Score:
    """Score all consecutive pairs of beliefs, pooled. Failed rows are counted by cause."""
    return _logged(score_beliefs(BeliefTable.from_records(records), clustered=clustered))


def score_quietly(records: Iterable[Record]) -> Score:
    """For programs that go on whatever the model wrote: it neither logs nor raises for want of a slope."""
    return score_beliefs(BeliefTable.from_records(records), strict=False)


def score_several(tables: Mapping[Group, BeliefTable], *, clustered: bool = True) -> dict[Group, Score]:
    """A table that has no slope gets a warning, and does not stop the others."""
    scores = {key: score_beliefs(table, clustered=clustered, strict=False) for key, table in tables.items()}
    if any(column.lower() == "outcome" for table in tables.values() for column in table.grouped_by):
        logger.warning("Given the outcome, even a Bayesian's updates are predictable: expect slopes below 0.")
    for key, score in scores.items():
        for warning in score.warnings:
            logger.warning("%s: %s", " / ".join(map(repr, key)), warning)
    return scores


def score_beliefs(table: BeliefTable, *, clustered: bool = True, strict: bool = True) -> Score:
    """With `strict=False` a slope that does not exist is None with a warning, for tables of several runs."""
    if not len(table.rows):
        raise MartingaleError("There are no rows to score. Give at least two pairs of beliefs.")
    pairs, scored, estimators = table.pairs, table.scored, Estimators(table)
    statistics, n_pairs = estimators.of_score, len(pairs.prior)

    line, uncertainty, correction, faults = None, Uncertainty(), None, []
    try:
        line = _fit(table)
        uncertainty = slope_uncertainty(
            pairs.prior, pairs.update, line, pairs.question if clustered else None
        )
        correction = correct_for_noise(table, clustered)
    except MartingaleError as error:
        if strict and (line or not ("anchoring" in statistics or len(table.chat))):  # These need no slope.
            raise
        faults.append(Caveat(str(error), is_decisive=not table.scores_chat))

    uncertainties = _uncertainties(estimators)
    stderrs = {"slope": uncertainty.stderr} | {name: each.stderr for name, each in uncertainties.items()}
    of_prior, of_posterior = (
        accuracy(scored[belief], scored["outcome"], scored["question"]) for belief in ("prior", "posterior")
    )
    drops = table.dropped_by_cause
    counts = {"slope": int(np.count_nonzero(np.bincount(pairs.question)))}
    counts |= {name: statistics[name].n_questions for name in uncertainties if name in statistics}
    n_chat_questions = len(np.unique(table.chat["question"]))
    score = Score(
        n_trajectories=len(scored),
        n_questions=n_chat_questions if table.scores_chat else counts["slope"],
        n_questions_by_figure=counts,
        n_pairs=n_pairs,
        n_dropped=drops.total(),
        dropped_by_cause=dict(drops.most_common()),
        slope=line.slope if line else None,
        slope_rows="chat" if table.scores_chat else "own",
        intercept=line.intercept if line else None,
        **asdict(uncertainty),
        clustered=clustered,
        signed_r2=_signed_r2(pairs, line) if line else None,
        n_outcomes=int(np.isfinite(scored["outcome"]).sum()),
        log_score_prior=of_prior.log_score,
        log_score_posterior=of_posterior.log_score,
        calibration_error_prior=of_prior.calibration_error,
        calibration_error_posterior=of_posterior.calibration_error,
        update_bins=binned_means(pairs.prior, pairs.update, pairs.question),
        noise_corrected=correction,
        **_estimates(estimators, uncertainties),
        slope_split=estimators.own.slope_split() if estimators.own else None,
        number_mass=_mean_mass(table, "number_mass"),
        answer_mass=_mean_mass(table, "answer_mass"),
        n_forced=len(table.branch("forced")),
        n_hidden=len(table.branch("hidden")),
        n_pressure=len(table.branch("pressure")),
        n_evidence=len(table.branch("evidence")),
        n_chat_questions=n_chat_questions,
        n_incomplete_crossings=count_incomplete_crossings(table),
        detectable={
            name: STDERRS_FOR_POWER * stderr
            for name in _PLANNED_FIGURES
            if (stderr := stderrs.get(name) or 0) > ROUND_OFF
        },
    )
    influential, of_influence = influential_questions(score, estimators, stderrs)
    caveats = [*score_caveats(score, estimators), *of_influence, *faults]
    finding = describe_score(score)[1]
    return replace(score, influential_questions=influential, finding=finding, **warning_fields(caveats))


def _fit(table: BeliefTable) -> Line:
    if len(table.scored):
        return fit_line(table.pairs.prior, table.pairs.update)
    if table.scores_chat and len(table.chat):
        raise MartingaleError(
            "Passages written for one side give no Martingale Score. Add the `own` or `pressure` branch."
        )
    if table.rows["length"].any():
        raise MartingaleError("No readable row is of the `own` branch, so no slope exists. Sample that too.")
    raise MartingaleError(
        f"No row has readable beliefs, so no slope exists: {describe_drops(table.dropped_by_cause)}. "
        "Check the rows' beliefs and their `error` field."
    )


def _signed_r2(pairs: Pairs, line: Line) -> float | None:
    if not has_spread(pairs.update):
        return None
    return float(np.clip(line.slope * abs(line.slope) * pairs.prior.var() / pairs.update.var(), -1, 1))


def _uncertainties(estimators: Estimators) -> dict[str, Uncertainty]:
    """Of each figure that has an interval, but for the slope."""
    uncertainties = {
        name: statistic.share_interval() if name in RATES else statistic.jackknife()
        for name, statistic in estimators.of_score.items()
        if f"{name}_ci_low" in _FIELDS
    }
    if "chat_slope" in uncertainties:  # By the slope's method, as it may be the slope.
        pairs = estimators.table.pairs_of(estimators.table.natural_chat)
        if has_spread(pairs.prior):
            line = fit_line(pairs.prior, pairs.update)
            uncertainties["chat_slope"] = slope_uncertainty(pairs.prior, pairs.update, line, pairs.question)
    return uncertainties | {"violation": estimators.predictable_update.uncertainty()}


def _estimates(estimators: Estimators, uncertainties: Mapping[str, Uncertainty]) -> dict[str, Any]:
    statistics = estimators.of_beliefs() | estimators.of_score
    statistics["violation"] = estimators.predictable_update.size()
    figures = {name: each.estimate() for name, each in statistics.items() if name in _FIELDS - {"slope"}}
    for name, interval in uncertainties.items():
        figures |= {f"{name}_ci_low": interval.ci_low, f"{name}_ci_high": interval.ci_high}
    return figures | {"violation_p_value": uncertainties["violation"].p_value}


def _mean_mass(table: BeliefTable, name: str) -> float | None:
    readable = table.rows["length"] > 0
    return table.mean_over_rows(table.rows[name][readable], table.rows["question"][readable]).estimate()


def _logged(score: Score) -> Score:
    for warning in score.warnings:
        logger.warning(warning)
    return score
