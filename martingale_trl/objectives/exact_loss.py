"""The squared error of both slots' means, on questions whose exact Bayesian beliefs are known.

    loss = (q - exact_posterior)² + (mu - exact_prior)²
    cost = (q - exact_posterior)²

Where outcomes are drawn from those beliefs, this has `brier_loss`'s gradient on average, without their noise.
"""

from martingale_trl.data.records import exact_beliefs
from martingale_trl.objectives.slots import ScoredRollout, SlotLoss, SlotObjective


def exact_loss(rollout: ScoredRollout, _: None) -> SlotLoss | None:
    if (exact := exact_beliefs(rollout.record)) is None:
        return None
    prior, posterior = exact
    posterior_error = (rollout.turn.posterior.mean - posterior) ** 2
    return SlotLoss(posterior_error + (rollout.prior.mean - prior) ** 2, cost=posterior_error.item())


OBJECTIVES = {"exact_loss": SlotObjective(exact_loss)}
