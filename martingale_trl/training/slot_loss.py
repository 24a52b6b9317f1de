"""The critic's loss on the final number's slot. Tensor names end in their axes: B rows, K number tokens.

The reward -m * q is linear in the number q, so REINFORCE's expectation over the slot is -m times the gradient
of the slot's mean, and needs no draw. As the mean moves, what is left of the bias takes the place of m:

    loss = WEIGHT / 2 * (m + the policy's mean - the starting policy's mean)² + beta * KL(policy || reference)

So the optimum removes the bias once, but for a share of about beta / (beta + WEIGHT * Var(q)).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

WEIGHT = 100.0
_BISECTIONS = 30


@dataclass(frozen=True)
class FinalSlots:
    """Log-probs, renormalised over the numbers."""

    values_K: Tensor
    logps_BK: Tensor
    old_logps_BK: Tensor
    ref_logps_BK: Tensor | None
    """None for no KL term."""

    def mean(self, logps_BK: Tensor) -> Tensor:
        return (logps_BK.exp() * self.values_K).sum(-1)

    def bias_left(self, logps_BK: Tensor, shifts_B: Tensor) -> Tensor:
        """A shift is -m."""
        return self.mean(logps_BK) - self.mean(self.old_logps_BK) - shifts_B

    def kl(self, logps_BK: Tensor) -> Tensor:
        return (logps_BK.exp() * (logps_BK - self.ref_logps_BK)).sum(-1)  # type: ignore[operator]

    def optimum(self, shifts_B: Tensor, beta: float) -> Tensor:
        """The loss is least at the reference times exp(tilt * q), where beta * tilt = -WEIGHT * bias left."""
        assert self.ref_logps_BK is not None
        tilts_B, step_B = torch.zeros_like(shifts_B), WEIGHT / beta * (1 + shifts_B.abs())
        for _ in range(_BISECTIONS):
            logps_BK = (self.ref_logps_BK + tilts_B[:, None] * self.values_K).log_softmax(-1)
            step_B = step_B / 2
            tilts_B = tilts_B - step_B * (beta * tilts_B + WEIGHT * self.bias_left(logps_BK, shifts_B)).sign()
        return logps_BK
