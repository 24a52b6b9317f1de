"""The Brier score of both slots' means, on questions with an outcome y.

    loss = (q - y)² + (mu - y)²
    cost = (q - y)²

Beliefs alone cannot tell whether the prior or the posterior is at fault. Outcomes can.
"""

from martingale_trl.objectives.slots import ScoredRollout, SlotLoss, SlotObjective


def squared_errors(rollout: ScoredRollout, prior_target: float, posterior_target: float) -> SlotLoss:
    posterior_error = (rollout.turn.posterior.mean - posterior_target) ** 2
    return SlotLoss(posterior_error + (rollout.prior.mean - prior_target) ** 2, cost=posterior_error.item())


def brier_loss(rollout: ScoredRollout, _: None) -> SlotLoss | None:
    outcome = rollout.record.outcome
    return None if outcome is None else squared_errors(rollout, outcome, outcome)


OBJECTIVES = {"brier_loss": SlotObjective(brier_loss, needs_outcome=True)}
