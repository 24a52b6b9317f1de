"""The Brier score of both slots' means, on questions with an outcome y.

    loss = (q - y)² + (mu - y)²
    cost = (q - y)²

Beliefs alone cannot tell whether the prior or the posterior is at fault. Outcomes can.
"""

from martingale_trl.objectives.slots import ScoredRollout, SlotLoss, SlotObjective


def brier_loss(rollout: ScoredRollout, _: None) -> SlotLoss | None:
    if (outcome := rollout.record.outcome) is None:
        return None
    posterior_error = (rollout.turn.posterior.mean - outcome) ** 2
    return SlotLoss(posterior_error + (rollout.prior.mean - outcome) ** 2, cost=posterior_error.item())


OBJECTIVES = {"brier_loss": SlotObjective(brier_loss, needs_outcome=True)}
