"""The critic's loss on the final number's slot. Tensor names end in their axes: B rows, K tokens, D tenths.

The aim is the starting policy's mean number less the fitted bias m, so a round removes the bias once. The
target shares all chance between the two tenths around that aim:

    loss = KL(target || policy) + beta * KL(reference || policy)

It is least at (target + beta * reference) / (1 + beta). REINFORCE on the drawn number would learn next to
nothing from a slot that is sure of the number that it copies.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class FinalSlots:
    """Log-probs, renormalised over the number tokens."""

    values_K: Tensor
    logps_BK: Tensor
    old_logps_BK: Tensor
    ref_logps_BK: Tensor | None
    """None for no KL term."""


def slot_losses(slots: FinalSlots, shifts_B: Tensor, beta: float) -> dict[str, Tensor]:
    """Each row's two terms, and what the logs show beside them. A shift moves the aim."""
    tenths_D = torch.arange(10, device=shifts_B.device)
    is_elsewhere_DK = (10 * slots.values_K + 1e-4).floor() != tenths_D[:, None]

    def by_tenth(logps_BK: Tensor) -> Tensor:
        return logps_BK[:, None].masked_fill(is_elsewhere_DK, -1e30).logsumexp(-1)

    aims_B = ((by_tenth(slots.old_logps_BK).exp() * tenths_D).sum(-1) + 10 * shifts_B).clamp(0, 9)
    target_BD = (1 - (aims_B[:, None] - tenths_D).abs()).clamp(min=0)
    logps_BD = by_tenth(slots.logps_BK)
    found = {
        "policy_loss": _kl(target_BD, logps_BD),
        "bias_left": ((logps_BD.exp() - target_BD) * tenths_D / 10).sum(-1).abs(),
    }
    if slots.ref_logps_BK is not None:
        reference_BD = by_tenth(slots.ref_logps_BK).exp()
        optimum_BD = (target_BD + beta * reference_BD) / (1 + beta)
        found["answer_kl"] = _kl(slots.ref_logps_BK.exp(), slots.logps_BK)
        found["expected_kl"] = _kl(reference_BD, optimum_BD.log().clamp(min=-1e30))
    return found


def _kl(chances: Tensor, logps: Tensor) -> Tensor:
    return (chances.xlogy(chances) - chances * logps).sum(-1)
