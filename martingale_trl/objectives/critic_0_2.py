"""What `critic` meant in 0.2.0. The migrations give this name to a training that began under that release.

With prior mean mu, stated prior p, posterior mean q and update u = q - mu, the fit is u = m(mu) + a*(p - mu).

    push = sg[m(mu) + a*(p - mu)]
    loss = push*q - sg[m(mu)]*mu + 0.005 * [the prior's variance > 0.001] * CE(twohot(sg mu), prior slot)
    cost = push*u
"""

from collections.abc import Sequence

import numpy as np

from martingale_trl.data.records import Record
from martingale_trl.objectives.slots import ScoredRollout, SlotLoss, SlotObjective
from martingale_trl.stats.regression import Floats

_KNOTS = np.linspace(0, 1, 11)
_RIDGE = np.diag([1e-3] * len(_KNOTS) + [1e-5])
_SHARPENING, _SHARP_VARIANCE = 0.005, 0.001


def fit_critic(earlier: Sequence[Record]) -> Floats:
    """m at each knot, and then a. With no rollouts, all are 0."""
    if not earlier:
        return np.zeros(len(_RIDGE))
    rows = [(r.prior_mean, (r.beliefs or ())[0], r.posterior_mean) for r in earlier]  # type: ignore[misc]
    mu, stated, posterior = np.array(rows, dtype=np.float64).T
    hats = np.clip(1 - 10 * np.abs(mu[:, None] - _KNOTS), 0, None)
    features = np.column_stack([hats, stated - mu])
    return np.linalg.solve(features.T @ features / len(mu) + _RIDGE, features.T @ (posterior - mu) / len(mu))


def critic_loss(rollout: ScoredRollout, fitted: Floats) -> SlotLoss:
    prior, mu, q = rollout.prior, rollout.prior.mean, rollout.turn.posterior.mean
    stated, *_ = rollout.record.beliefs or []
    m = float(np.interp(mu.item(), _KNOTS, fitted[:-1]))
    push = m + float(fitted[-1]) * (stated - mu.item())
    sharpening = _SHARPENING * prior.twohot_loss(mu) if prior.variance.item() > _SHARP_VARIANCE else 0.0
    return SlotLoss(push * q - m * mu + sharpening, cost=push * (q - mu).item())


OBJECTIVES = {"critic_0_2": SlotObjective(critic_loss, "own", fit_critic)}
