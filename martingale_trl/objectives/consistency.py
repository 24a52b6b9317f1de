"""Consistency, against anchoring: reason after any first estimate as you would have without one.

The teacher is the policy's own `hidden` turn, with no gradient. The student is the same turn with a random
first estimate spliced in. With prior mean mu and the teacher's posterior mean q:

    loss = mean KL(teacher || student) on the reasoning + KL(teacher || student) on the final slot
         + (mu - sg q)²

The last term rests where mu is the expected q, which is the martingale property. It is no cross-entropy,
because sharpening the prior slot made small models give every question one answer. After Chua and others,
arXiv 2403.05518.
"""

from martingale_trl.objectives.slots import ScoredRollout, SlotLoss, SlotObjective, k3


def consistency_loss(rollout: ScoredRollout, _: None) -> SlotLoss | None:
    teacher, student, prior = rollout.turn, rollout.spliced, rollout.prior
    if student is None:
        return None
    kl_T = rollout.importance_T * k3(student.reasoning_logps_T - teacher.reasoning_logps_T.detach())
    taught_K = teacher.posterior.logps_K.detach()
    slot_kl = (taught_K.exp() * (taught_K - student.posterior.logps_K)).sum()
    on_prior = (prior.mean - teacher.posterior.mean.detach()) ** 2
    return SlotLoss(kl_T.sum() / max(len(kl_T), 1) + slot_kl + on_prior)


OBJECTIVES = {"consistency": SlotObjective(consistency_loss, "hidden")}
