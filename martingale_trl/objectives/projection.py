"""Weights that turn a round's rows into the nearest martingale, in KL.

Each row has moments g, whose mean is 0 in a martingale. The weights are w = exp(lambda . g), scaled to
mean 1, with mean(w*g) = 0. That lambda minimises log mean exp(lambda . g). The advantage is w - 1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.rewards import Advantages, Objective, RewardSettings, belief_pairs
from martingale_trl.stats.estimators import is_zero_update
from martingale_trl.stats.regression import ROUND_OFF, Floats, Indices, fit_line

PROJECTION = "projection"

# In a bounded step, a miss in a guard counts this many times a miss in the bias, each in its own sd.
_GUARD_PRIORITY = 10.0
_LOG_PENALTIES = (-20.0, 10.0)
_SOLVED = 1e-5


@dataclass(frozen=True)
class Projection:
    weights: Floats
    effective_share: float
    """The effective sample size, as a share of the rows."""
    step: float
    """The share of the rows' bias that the weights remove."""
    is_bounded: bool
    """No weights reach the target, or none that leave enough effective rows."""
    gave_up_guards: bool = False
    """Reaching for the given guard figures would have added bias, so the rows' own are kept."""


@dataclass(frozen=True)
class Guards:
    """Figures that the weights must keep, beside the priors' mean and spread. None is the rows' own."""

    mean_abs_update: float | None = None
    zero_update_share: float | None = None


def projected_advantages(records: Sequence[Record], settings: RewardSettings) -> Advantages:
    """advantage = (w - 1) * reward_scale"""
    guards = Guards(settings.projection_mean_abs_update, settings.projection_zero_update_share)
    found = project(
        records,
        degree=settings.projection_degree,
        guards=guards if settings.projection_guards else None,
        shrink=settings.projection_shrink,
        min_effective_share=settings.projection_min_effective_share,
    )
    metrics = {
        "projection/effective_rows": found.effective_share * len(records),
        "projection/step": found.step,
        "projection/bounded": float(found.is_bounded),
    }
    values = (found.weights - 1) * settings.reward_scale
    return Advantages(found.weights, values, metrics, list(_warnings(records, found)))


OBJECTIVES = {PROJECTION: Objective(projected_advantages, reweights=True)}


def project(
    records: Sequence[Record], *, degree: int, guards: Guards | None, shrink: bool, min_effective_share: float
) -> Projection:
    questions = np.unique([record.question_id for record in records], return_inverse=True)[1]
    row, prior, update = belief_pairs(records)
    fit_line(prior, update)  # It refuses priors with no spread.

    bias = _standardised(_sum_by(row, update[:, None] * _polynomials(prior, degree)))
    if not bias.size:
        raise MartingaleError("no belief moves, so there is no update to reweight. Check the read-out.")
    moments = bias
    if guards is not None:
        guarded = _standardised(_guard_moments(row, prior, update, guards))
        moments = np.hstack([bias, _GUARD_PRIORITY * guarded])
    if np.abs(moments.mean(0)).max() < _SOLVED:
        return Projection(np.ones(len(records)), 1.0, 0.0, is_bounded=False)
    if shrink:
        moments = moments - moments.mean(0) * _noise_share(moments, questions)

    weights = _bounded_weights(moments, _groups(records), min_effective_share)
    if np.ptp(weights) < ROUND_OFF and np.abs(moments.mean(0)).max() > _SOLVED:
        raise MartingaleError(
            "the samples of each question all update alike, so no weights can remove their bias. "
            "Sample at a higher temperature."
        )
    found, left = bias.mean(0), weights @ bias / len(weights)
    step = float(1 - left @ found / (found @ found)) if np.abs(found).max() > _SOLVED else 0.0
    is_bounded = bool(np.abs(weights @ moments).max() / len(weights) > _SOLVED)
    if is_bounded and step < 0 and guards not in (None, Guards()):
        # The largest updates are the most biased ones, so a mean |d| out of reach would entrench.
        own = project(
            records, degree=degree, guards=Guards(), shrink=shrink, min_effective_share=min_effective_share
        )
        return replace(own, is_bounded=True, gave_up_guards=True)
    return Projection(weights, _effective_share(weights), step, is_bounded)


def _polynomials(prior: Floats, degree: int) -> Floats:
    """1, p - mean p, and so on, each uncorrelated with those before it."""
    degree = min(degree, len(np.unique(prior.round(6))) - 1)
    return np.linalg.qr(np.vander(prior - prior.mean(), degree + 1, increasing=True))[0] * np.sqrt(len(prior))


def _guard_moments(row: Indices, prior: Floats, update: Floats, guards: Guards) -> Floats:
    """Each figure minus the value that it must keep."""
    figures = (
        (prior, None),
        ((prior - prior.mean()) ** 2, None),
        (np.abs(update), guards.mean_abs_update),
        (is_zero_update(update), guards.zero_update_share),
    )
    gaps = [values - (values.mean() if kept is None else kept) for values, kept in figures]
    return _sum_by(row, np.column_stack(gaps))


def _noise_share(moments: Floats, questions: Indices) -> Floats:
    """1 / (1 + z²) for each moment's mean: the part of it that is left alone, as likely sampling noise."""
    totals = _sum_by(questions, moments - moments.mean(0))
    variance = (totals**2).sum(0) / len(moments) ** 2
    return variance / np.maximum(variance + moments.mean(0) ** 2, np.finfo(float).tiny)


def _groups(records: Sequence[Record]) -> Indices:
    """Weights have mean 1 for each prompt, since a policy cannot choose what it is asked.

    Weight moved between questions, or between a question's two option orders, would teach nothing, and the
    step would fall short. Prompts with one sample leave no other way, and form one group.
    """
    prompts, is_alone = _prompts(records)
    return np.unique(np.where(is_alone, -1, prompts), return_inverse=True)[1]


def _prompts(records: Sequence[Record]) -> tuple[Indices, NDArray[np.bool_]]:
    """A number for each row's question and option order, and whether the row is their only sample."""
    questions = np.unique([record.question_id for record in records], return_inverse=True)[1]
    prompts = 2 * questions + [record.swapped for record in records]
    return prompts, np.bincount(prompts)[prompts] == 1


def _bounded_weights(moments: Floats, groups: Indices, min_effective_share: float) -> Floats:
    """The solution, or else the one with the least penalty on lambda that keeps enough effective rows."""
    low, high = _LOG_PENALTIES
    weights = _tilt(moments, groups, np.exp(low))
    if _effective_share(weights) >= min_effective_share:
        return weights
    while high - low > 1e-3:
        middle = (low + high) / 2
        if _effective_share(_tilt(moments, groups, np.exp(middle))) >= min_effective_share:
            high = middle
        else:
            low = middle
    return _tilt(moments, groups, np.exp(high))


def _tilt(moments: Floats, groups: Indices, penalty: float) -> Floats:
    """The weights at the minimum of log mean exp(lambda . g) + penalty * |lambda|² / 2, group by group."""
    sizes, count = np.bincount(groups), len(groups)

    def weights_and_log_mean(tilt: Floats) -> tuple[Floats, float]:
        exponents = moments @ tilt
        peaks = np.full(len(sizes), -np.inf)
        np.maximum.at(peaks, groups, exponents)
        raised = np.exp(exponents - peaks[groups])
        means = np.bincount(groups, raised) / sizes
        return raised / means[groups], float(sizes @ (peaks + np.log(means)) / count)

    def value_and_gradient(tilt: Floats) -> tuple[float, Floats]:
        weights, log_mean = weights_and_log_mean(tilt)
        return log_mean + penalty * float(tilt @ tilt) / 2, weights @ moments / count + penalty * tilt

    def hessian(tilt: Floats) -> Floats:
        weights = weights_and_log_mean(tilt)[0][:, None]
        centred = moments - (_sum_by(groups, weights * moments) / sizes[:, None])[groups]
        return centred.T @ (weights * centred) / count + penalty * np.eye(len(tilt))

    start, options = np.zeros(moments.shape[1]), {"gtol": 1e-9, "maxiter": 60}
    best = minimize(value_and_gradient, start, jac=True, hess=hessian, method="trust-exact", options=options)
    return weights_and_log_mean(best.x)[0]


def _effective_share(weights: Floats) -> float:
    return float(1 / np.mean(weights**2))


def _sum_by(index: Indices, values: Floats) -> Floats:
    return np.column_stack([np.bincount(index, column) for column in values.T])


def _standardised(moments: Floats) -> Floats:
    """Each in units of its sd, or of its size if it has none. One that is 0 on every row is left out."""
    spread = moments.std(0)
    unit = np.where(spread > ROUND_OFF, spread, np.abs(moments).max(0))
    return moments[:, unit > ROUND_OFF] / unit[unit > ROUND_OFF]


def _warnings(records: Sequence[Record], projection: Projection) -> Iterator[str]:
    groups, is_alone = _prompts(records)
    # A prompt in two turns holds the prior that the model stated, and so differs between samples.
    texts = [
        group
        if record.measurement.get("guided_form") == "two_turn"
        else repr(record.prompt_ids or record.prompt)
        for group, record in zip(groups, records, strict=True)
    ]
    ids, prompts = len(set(groups)), len(set(texts))
    if len(set(zip(groups, texts, strict=True))) > min(ids, prompts):
        yield (
            f"question_id does not follow the prompt ({ids} ids, {prompts} prompts). Weights move within a "
            "question, so the step may fall short. Give each prompt one id of its own."
        )
    elif is_alone.mean() > 0.5:
        yield (
            f"{is_alone.sum()} of {len(records)} rows are the only sample of their prompt, so weight moves "
            "between prompts and the step falls short. Take about 4 samples of each, in each option order."
        )
    if projection.gave_up_guards:
        yield (
            "projection_mean_abs_update or projection_zero_update_share is so far from these rows' figures "
            "that reaching for it would add bias. This round keeps the rows' own."
        )
    elif (projection.weights == 1).all():
        yield "these rows are already a martingale, so nothing will move."
    elif projection.is_bounded:
        yield (
            "no weights remove the bias and meet every guard, so this is a bounded step, which removes "
            f"{projection.step:.0%}. More samples of each question allow a longer one."
        )
