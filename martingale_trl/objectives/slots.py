"""What an objective's loss is given and gives: one rollout's belief slots, under the policy being trained.

Tensor names end in their axes: K number tokens, D tenths, T reasoning tokens. Only methods of tensors are
used, so that listing the objectives loads no torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from martingale_trl.data.records import Record
from martingale_trl.objectives.rewards import Objective

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class BeliefDistribution:
    """The policy's distribution over the token that follows "0.", renormalised over numbers."""

    logps_K: Tensor
    values_K: Tensor
    later_digits: float = 0.0
    """What the tokens after this one add to the mean, as the sampler read it."""

    @property
    def mean(self) -> Tensor:
        return (self.logps_K.exp() * self.values_K).sum() + self.later_digits

    @property
    def variance(self) -> Tensor:
        return (self.logps_K.exp() * (self.values_K + self.later_digits - self.mean) ** 2).sum()

    def twohot_loss(self, target: Tensor) -> Tensor:
        """CE(twohot(sg target), slot): the two tenths around the target share its mass."""
        tenths_D, logps_D = by_tenth(self.values_K, self.logps_K)
        return -(shifted_twohot(tenths_D, logps_D, target - self.mean).detach() * logps_D).sum()


def by_tenth(values_K: Tensor, logps: Tensor) -> tuple[Tensor, Tensor]:
    """The tenths that the tokens fall in, and the log-prob of each. The last axis goes from K to D."""
    tenths_K = (10 * values_K + 1e-4).floor()
    tenths_D = tenths_K.unique()
    return tenths_D, logps[..., None, :].masked_fill(tenths_K != tenths_D[:, None], -1e30).logsumexp(-1)


def shifted_twohot(tenths_D: Tensor, logps: Tensor, shift: Tensor) -> Tensor:
    """All chance on the two tenths around the mean of `logps` plus `shift`."""
    place = ((logps.exp() * tenths_D).sum(-1) + 10 * shift).clamp(tenths_D[0], tenths_D[-1])
    return (1 - (tenths_D - place[..., None]).abs()).clamp(min=0)


@dataclass(frozen=True)
class ScoredTurn:
    """A guided turn under the policy being trained."""

    reasoning_logps_T: Tensor
    posterior: BeliefDistribution


@dataclass(frozen=True)
class ScoredPoint:
    """An answer or a number under the policy being trained."""

    logps: Tensor
    """Of an answer, each option's, over the whole vocabulary. Of an unprompted number, its words'."""
    number: BeliefDistribution | None
    is_first: bool
    is_unprompted: bool


@dataclass(frozen=True)
class ScoredRollout:
    record: Record
    prior: BeliefDistribution
    turn: ScoredTurn
    spliced: ScoredTurn | None
    """For a `hidden` rollout: the same reasoning, after a first estimate that was drawn at random."""
    importance_T: Tensor
    """The policy's probability of each reasoning token over the sampler's, capped. It has no gradient."""
    points: Sequence[ScoredPoint] = ()
    """On the branches with a cue: the beliefs before it and after it."""


@dataclass(frozen=True)
class SlotLoss:
    direct: Tensor
    """Differentiated as it is."""
    cost: float = 0.0
    """For the reasoning, which gets sg[cost - the question's other rollouts' mean] * sum(log policy)."""


def SlotObjective(
    loss: Callable[[ScoredRollout, Any], SlotLoss | None],
    branch: str | None = None,
    fit: Callable[[Sequence[Record]], Any] = Objective.fit,
    **needs: Any,
) -> Objective:
    """An `Objective` that has a loss and no reward."""
    return Objective(loss=loss, branch=branch, fit=fit, **needs)


def k3(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(p || q) from a token drawn from p, where log_ratio = log q - log p."""
    return log_ratio.expm1() - log_ratio
