"""The critic's loss on the final number's slot. Tensor names end in their axes: B rows, K tokens, D tenths.

The target is the starting policy's distribution over the number, moved by -m, which removes the bias once:

    loss = KL(target || policy) + beta * KL(reference || policy)

It is least at (target + beta * reference) / (1 + beta), and a row with no bias stays as it is. The reward's
own gradient, drawn or summed over the slot, vanishes where a slot is sure of the number that it copies.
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
    """Each row's two terms, and what the logs show beside them. A shift is -m."""
    tenths_D = torch.arange(10, device=shifts_B.device)
    is_elsewhere_DK = (10 * slots.values_K + 1e-4).floor() != tenths_D[:, None]

    def by_tenth(logps_BK: Tensor) -> Tensor:
        return logps_BK[:, None].masked_fill(is_elsewhere_DK, -1e30).logsumexp(-1)

    # Each tenth's chance goes to the two tenths around its new place.
    places_BD = (tenths_D + 10 * shifts_B[:, None]).clamp(0, 9)
    shares_BDD = (1 - (places_BD[..., None] - tenths_D).abs()).clamp(min=0)
    target_BD = (by_tenth(slots.old_logps_BK).exp()[..., None] * shares_BDD).sum(1)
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
