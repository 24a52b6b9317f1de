import numpy as np
import pytest
import torch

from martingale_trl.data.records import Record
from martingale_trl.objectives.brier_loss import brier_loss
from martingale_trl.objectives.consistency import consistency_loss
from martingale_trl.objectives.critic_0_2 import critic_loss, fit_critic
from martingale_trl.objectives.exact_loss import exact_loss
from martingale_trl.objectives.slots import BeliefDistribution, ScoredRollout, ScoredTurn

TENTHS = torch.arange(10, dtype=torch.float64) / 10
NO_REASONING = torch.zeros(0, dtype=torch.float64)


def logits_of(chances):
    return (torch.tensor(chances, dtype=torch.float64) + 1e-12).log().requires_grad_()


def around(mean):
    """Spread over several digits, since a slot that is sure of one digit has no gradient to test."""
    return np.clip(2 - 10 * np.abs(TENTHS.numpy() - mean), 0, None) / 4


def rollout(prior, posterior, spliced=None, values=TENTHS, stated=0.5, outcome=None, **metadata):
    def turn(logits):
        return ScoredTurn(NO_REASONING, BeliefDistribution(logits.log_softmax(-1), values))

    record = Record("r", "q", beliefs=[stated, 0.5], outcome=outcome, metadata=metadata)
    student = None if spliced is None else turn(spliced)
    return ScoredRollout(record, turn(prior).posterior, turn(posterior), student, NO_REASONING)


def test_the_critics_worked_example():
    prior, posterior = logits_of([0.25, 0.5, 0.25]), logits_of([0.1, 0.3, 0.6])
    scored = rollout(prior, posterior, values=TENTHS[6:9], stated=0.8, outcome=1)
    critic, brier = critic_loss(scored, np.array([0.04] * 11 + [0.5])), brier_loss(scored, None)
    (critic.direct + 0.15 * brier.direct).backward()
    assert critic.cost + 0.15 * brier.cost == pytest.approx(0.013875)
    assert prior.grad.tolist() == pytest.approx([0.0045, -0.0025, -0.002])
    assert posterior.grad.tolist() == pytest.approx([-0.000225, -0.000225, 0.00045])


def test_exact_beliefs_give_the_brier_losss_mean_gradient():
    # A base rate of 0.3, and a clue that 80% of the yeses show, against 10% of the others.
    joint = {(1, 1): 0.3 * 0.8, (1, 0): 0.7 * 0.1, (0, 1): 0.3 * 0.2, (0, 0): 0.7 * 0.9}
    prior, posteriors = logits_of(around(0.6)), [logits_of(around(0.4)), logits_of(around(0.5))]

    def mean_gradient(loss):
        total = 0
        for (clue, outcome), chance in joint.items():
            exact = {
                "exact_prior": 0.3,
                "exact_posterior": joint[clue, 1] / (joint[clue, 0] + joint[clue, 1]),
            }
            total = (
                total + chance * loss(rollout(prior, posteriors[clue], outcome=outcome, **exact), None).direct
            )
        return torch.cat(torch.autograd.grad(total, [prior, *posteriors]))

    assert mean_gradient(brier_loss).abs().max() > 1e-3
    torch.testing.assert_close(mean_gradient(exact_loss), mean_gradient(brier_loss))
    assert exact_loss(rollout(prior, posteriors[0], outcome=1), None) is None


def test_tokens_of_several_digits_count_toward_their_tenth():
    values = torch.tensor([0.6, 0.65, 0.7, 0.70, 0.799], dtype=torch.float64)
    slot = BeliefDistribution(logits_of([0.2, 0.2, 0.3, 0.2, 0.1]).log_softmax(-1), values, later_digits=0.01)
    assert slot.mean.item() == pytest.approx(0.6799 + 0.01)
    assert slot.twohot_loss(slot.mean).item() == pytest.approx(-0.4 * np.log(0.4) - 0.6 * np.log(0.6))
    assert slot.twohot_loss(slot.mean + 1).item() == pytest.approx(-np.log(0.6))


def gradient_norm(update, anchoring, with_critic):
    """Of the objectives, summed over every outcome and stated prior that one question can have.

    Reasoning finds a sign that is right 3 times in 5, so a Bayesian goes from 0.5 to 0.4 or 0.6.
    """
    # The critic also asks for a prior that is stated without noise.
    prior = logits_of(np.eye(10)[5] if with_critic else around(0.5))
    cases = [(sign, y, 0.3 if (sign > 0) == y else 0.2) for sign in (-1, 1) for y in (0, 1)]
    posteriors = {sign: logits_of(around(0.5 + sign * 0.1 + update)) for sign in (-1, 1)}
    spliced = {
        s: logits_of((1 - anchoring) * around(0.5 + s * 0.1 + update) + anchoring * around(0.8))
        for s in (-1, 1)
    }
    earlier = [
        Record("", "", beliefs=[0.5, 0], prior_mean=0.5, posterior_mean=0.5 + s * 0.1 + update)
        for s in (-1, 1)
    ]
    total = 0
    for sign, outcome, chance in cases:
        scored = rollout(prior, posteriors[sign], spliced[sign], outcome=outcome)
        losses = [brier_loss(scored, None), consistency_loss(scored, None)]
        losses += [critic_loss(scored, fit_critic(earlier))] * with_critic
        total = total + chance * sum(loss.direct for loss in losses)
    total.backward()
    return max(logits.grad.abs().max().item() for logits in (prior, *posteriors.values(), *spliced.values()))


@pytest.mark.parametrize("with_critic", [False, True])
def test_the_objectives_rest_on_a_rational_policy_and_move_one_that_is_not(with_critic):
    assert gradient_norm(update=0, anchoring=0, with_critic=with_critic) < 1e-9
    assert gradient_norm(update=0.15, anchoring=0, with_critic=with_critic) > 1e-3
    assert gradient_norm(update=0, anchoring=0.5, with_critic=with_critic) > 1e-3
