"""The loss, as a pure function. Tensor names end in their axes: B rows, T scored tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from martingale_trl.objectives.slots import k3
from martingale_trl.training.slot_loss import Slots, slot_losses


@dataclass(frozen=True)
class LossSettings:
    reweights: bool
    logprob_reduction: str
    clip_epsilon: float
    beta: float
    disable_dropout: bool
    credits_answer: bool = False
    kl_reference: str = "base"
    shifts_slot: bool = False
    """An advantage is how far the final number's mean should move, and slot_loss.py has the loss."""


@dataclass(frozen=True)
class LossInputs:
    logps_BT: Tensor
    """The policy's log-prob of each scored token; 0 past a row's end, as in the two below."""
    old_logps_BT: Tensor | None
    """The policy's at the start of the round. None for plain REINFORCE."""
    ref_logps_BT: Tensor | None
    """The reference model's. None for no KL term."""
    scored_BT: Tensor
    """False only past a row's end."""
    loss_mask_BT: Tensor
    advantages_B: Tensor
    slots: Slots | None = None


def row_losses(inputs: LossInputs, settings: LossSettings) -> tuple[Tensor, dict[str, Tensor]]:
    """Each row's loss, and its metrics. The step's loss is their mean over the global batch."""

    def over_credited(values_BT: Tensor) -> Tensor:
        total_B = (values_BT * inputs.loss_mask_BT).sum(-1)
        return total_B if settings.logprob_reduction == "sum" else total_B / inputs.loss_mask_BT.sum(-1)

    advantages_B, slots = inputs.advantages_B, inputs.slots
    logp_B = over_credited(inputs.logps_BT)
    metrics = {"logps": logp_B}

    if slots is not None:
        # The critic: KL(target || policy) on the final number's slot
        metrics |= slot_losses(slots, advantages_B, settings.beta)
        loss_B = metrics["policy_loss"]
    elif inputs.old_logps_BT is None:
        # REINFORCE: -advantage * l
        loss_B = -advantages_B * logp_B
    elif settings.reweights:
        # Projection: -(w - 1) * sum(log policy) + sum(r - 1 - log r), with r each token's ratio to the start
        metrics["start_kl"] = over_credited(k3(inputs.logps_BT - inputs.old_logps_BT))
        loss_B = -advantages_B * logp_B + metrics["start_kl"]
    else:
        # PPO: -min(r * advantage, clip(r, 1 - eps, 1 + eps) * advantage), with r = exp(l - l_old)
        ratio_B = over_credited(inputs.logps_BT - inputs.old_logps_BT).exp()
        free_B = ratio_B * advantages_B
        clipped_B = ratio_B.clamp(1 - settings.clip_epsilon, 1 + settings.clip_epsilon) * advantages_B
        loss_B = -torch.minimum(free_B, clipped_B)
        metrics |= {"ratio": ratio_B, "clip_ratio": (clipped_B < free_B).float()}
    metrics["policy_loss"] = loss_B

    if inputs.ref_logps_BT is not None:
        # k3 = exp(x) - 1 - x for each token, with x = log ref - log policy
        x_BT = inputs.ref_logps_BT - inputs.logps_BT
        if slots is None:
            metrics["kl"] = (k3(x_BT) * inputs.scored_BT).sum(-1) / inputs.scored_BT.sum(-1)
        else:  # A sum, since in a mean long reasoning would weaken the answer's KL.
            others_BT = inputs.scored_BT & ~inputs.loss_mask_BT
            metrics["kl"] = metrics["answer_kl"] + k3(x_BT * others_BT).sum(-1)
            # x² / 2, since one token can dominate a step's k3.
            metrics["reasoning_kl"] = (x_BT**2 / 2 * others_BT).sum(-1) / others_BT.sum(-1).clamp(min=1)
        loss_B = loss_B + settings.beta * metrics["kl"]

    return loss_B, {name: values_B.detach() for name, values_B in metrics.items()}
