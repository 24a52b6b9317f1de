"""The squared error of both slots' means, on questions whose exact Bayesian beliefs are known.

    loss = (q - exact_posterior)² + (mu - exact_prior)²
    cost = (q - exact_posterior)²

Where outcomes are drawn from those beliefs, this has `brier_loss`'s gradient on average, without their noise.
"""

from martingale_trl.data.records import exact_beliefs
from martingale_trl.objectives.brier_loss import squared_errors
from martingale_trl.objectives.slots import ScoredRollout, SlotLoss, SlotObjective


def exact_loss(rollout: ScoredRollout, _: None) -> SlotLoss | None:
    exact = exact_beliefs(rollout.record)
    return None if exact is None else squared_errors(rollout, *exact)


OBJECTIVES = {"exact_loss": SlotObjective(exact_loss, needs_exact_beliefs=True)}
