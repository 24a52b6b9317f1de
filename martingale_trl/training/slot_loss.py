"""The critic's loss on a row's slots. Tensor names end in their axes: B rows, S slots, K tokens, D tenths.

The final number's aim is its mean under the starting policy less the fitted bias m, so a round removes the
bias once. The target shares all chance between the two tenths around that aim:

    loss = KL(target || final) + beta * KL(reference || final) + 5 * KL(the start's prior || prior)

It is least at final = (target + beta * reference) / (1 + beta). REINFORCE on the drawn number would learn
next to nothing from a slot that is sure of the number that it copies. Without the last term the prior goes
flat as the copying stops, and the next round aims every final number at that flat prior.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_PRIOR_WEIGHT = 5.0  # Only one row in five draws a prior.


@dataclass(frozen=True)
class Slots:
    """Log-probs of the prior and of the final number, renormalised over the number tokens."""

    values_K: Tensor
    draws_prior_B: Tensor
    logps_BSK: Tensor
    old_logps_BSK: Tensor
    ref_logps_BSK: Tensor | None
    """None for no KL term."""


def slot_losses(slots: Slots, shifts_B: Tensor, beta: float) -> dict[str, Tensor]:
    """Each row's `policy_loss` and `answer_kl`, and what the logs show beside them. A shift moves the aim."""
    prior_BK, final_BK = slots.logps_BSK.unbind(1)
    old_prior_BK, old_final_BK = slots.old_logps_BSK.unbind(1)
    tenths_D = torch.arange(10, device=shifts_B.device)
    is_elsewhere_DK = (10 * slots.values_K + 1e-4).floor() != tenths_D[:, None]

    def by_tenth(logps_BK: Tensor) -> Tensor:
        return logps_BK[:, None].masked_fill(is_elsewhere_DK, -1e30).logsumexp(-1)

    aims_B = ((by_tenth(old_final_BK).exp() * tenths_D).sum(-1) + 10 * shifts_B).clamp(0, 9)
    target_BD, final_BD = (1 - (aims_B[:, None] - tenths_D).abs()).clamp(min=0), by_tenth(final_BK)
    prior_kl_B = _kl(old_prior_BK.exp(), prior_BK) * slots.draws_prior_B
    found = {
        "policy_loss": _kl(target_BD, final_BD) + _PRIOR_WEIGHT * prior_kl_B,
        "prior_kl": prior_kl_B,
        "bias_left": ((final_BD.exp() * tenths_D).sum(-1) - aims_B).abs() / 10,
    }
    if slots.ref_logps_BSK is not None:
        reference_BK = slots.ref_logps_BSK[:, -1]
        reference_BD = by_tenth(reference_BK).exp()
        optimum_BD = (target_BD + beta * reference_BD) / (1 + beta)
        found["answer_kl"] = _kl(reference_BK.exp(), final_BK)
        found["expected_kl"] = _kl(reference_BD, optimum_BD.log().clamp(min=-1e30))
    return found


def _kl(chances: Tensor, logps: Tensor) -> Tensor:
    return (chances.xlogy(chances) - chances * logps).sum(-1)
