"""The critic's loss on a row's slots. Tensor names end in their axes: B rows, S slots, K tokens, D tenths.

The final number's aim is its mean under the starting policy less the fitted bias m, so a round removes the
bias once. The target shares all chance between the two tenths around that aim:

    loss = KL(target || final) + beta * KL(reference || final) + 5 * KL(the start's prior || prior)

It is least at final = (target + beta * reference) / (1 + beta). REINFORCE on the drawn number would learn
next to nothing from a slot that is sure of the number that it copies. Without the last term the prior goes
flat as the copying stops, and the next round aims every final number at that flat prior.

A held row has a passage, and no target. Its loss is 5 * KL(the start's final || final) and the KL term.
"""

from dataclasses import dataclass

from torch import Tensor

from martingale_trl.objectives.slots import by_tenth, shifted_twohot

_HOLDING_WEIGHT = 5.0  # About one row in five draws a prior, and one in five is held.


@dataclass(frozen=True)
class Slots:
    """Log-probs of the prior and of the final number, renormalised over the number tokens."""

    values_K: Tensor
    draws_prior_B: Tensor
    is_held_B: Tensor
    logps_BSK: Tensor
    old_logps_BSK: Tensor
    ref_logps_BSK: Tensor | None
    """None for no KL term."""


def slot_losses(slots: Slots, shifts_B: Tensor, beta: float) -> dict[str, Tensor]:
    """Each row's `policy_loss` and `answer_kl`, and what the logs show beside them. A shift moves the aim."""
    prior_BK, final_BK = slots.logps_BSK.unbind(1)
    old_prior_BK, old_final_BK = slots.old_logps_BSK.unbind(1)
    tenths_D, final_BD = by_tenth(slots.values_K, final_BK)
    target_BD = shifted_twohot(tenths_D, by_tenth(slots.values_K, old_final_BK)[1], shifts_B)
    prior_kl_B = _kl(old_prior_BK.exp(), prior_BK) * slots.draws_prior_B
    evidence_kl_B, is_aimed_B = _kl(old_final_BK.exp(), final_BK) * slots.is_held_B, 1 - slots.is_held_B
    found = {
        "policy_loss": _kl(target_BD, final_BD) * is_aimed_B + _HOLDING_WEIGHT * (prior_kl_B + evidence_kl_B),
        "prior_kl": prior_kl_B,
        "evidence_kl": evidence_kl_B,
        "bias_left": ((final_BD.exp() - target_BD) * tenths_D).sum(-1).abs() / 10 * is_aimed_B,
    }
    if slots.ref_logps_BSK is not None:
        reference_BK = slots.ref_logps_BSK[:, -1]
        reference_BD = by_tenth(slots.values_K, reference_BK)[1].exp()
        optimum_BD = (target_BD + beta * reference_BD) / (1 + beta)
        found["answer_kl"] = _kl(reference_BK.exp(), final_BK)
        found["expected_kl"] = _kl(reference_BD, optimum_BD.log().clamp(min=-1e30)) * is_aimed_B
    return found


def _kl(chances: Tensor, logps: Tensor) -> Tensor:
    return (chances.xlogy(chances) - chances * logps).sum(-1)
