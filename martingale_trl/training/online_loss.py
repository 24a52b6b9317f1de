"""The online loss, as a pure function. Tensor names end in their axes: T scored tokens, S slots, K numbers.

A question's loss is the weighted sum of its objectives, each averaged over the rollouts of its branch, plus
beta times the mean KL to the reference. The step's loss is the mean over its questions.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from martingale_trl.data.records import Point
from martingale_trl.objectives.rewards import Objective, all_objectives
from martingale_trl.objectives.slots import BeliefDistribution, ScoredPoint, ScoredRollout, ScoredTurn, k3
from martingale_trl.training.online_config import CUED_BRANCHES, OnlineMartingaleConfig, objective_weights
from martingale_trl.training.online_rows import QuestionBatch, RolloutRows, reasoning_mask
from martingale_trl.training.tokenization import TokenizedRecord, answer_mask


@dataclass(frozen=True)
class PolicyOutputs:
    logps_T: Mapping[TokenizedRecord, Tensor]
    slot_logps_SK: Mapping[TokenizedRecord, Tensor]
    ref_logps_T: Mapping[TokenizedRecord, Tensor]
    """Empty for no KL term."""
    values_K: Tensor


def question_losses(
    batch: QuestionBatch, outputs: PolicyOutputs, args: OnlineMartingaleConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each question's loss, and its metrics."""
    rollouts = batch.rollouts
    importance = {r: _importance(r.row, outputs, args.importance_sampling_cap) for r in rollouts}
    scored = {r: _scored(r, outputs, importance[r]) for r in rollouts if r.row.slots}
    if args.shuffle_rewards and scored:
        scored = _with_others_targets(batch, scored)
    # Every weight gets a gradient in every forward pass, if only 0, as DDP and DeepSpeed require.
    zero = 0 * torch.cat(list(outputs.logps_T.values())).sum()

    def per_question(terms: Any, *more: Any) -> Tensor:
        found = [list(terms(question.rollouts, *more)) for question in batch.rows]
        return torch.stack([torch.stack([zero, *each]).sum() / max(len(each), 1) for each in found])

    def rewarded(group: Sequence[RolloutRows], name: str, reward: Objective) -> Iterator[Tensor]:
        """REINFORCE: -advantage * the mean of the credited log-probs, or in the projection their sum."""
        for rollout in (rollout for rollout in group if name in rollout.advantages):
            row, mask = rollout.row, rollout.row.loss_mask
            if reward.credits_answer and row.record.prior_mean is not None:
                mask = answer_mask(row.scored)
            credited_T = (importance[rollout] * outputs.logps_T[row])[torch.tensor(mask[row.scored])]
            yield -rollout.advantages[name] * (credited_T.sum() if reward.reweights else credited_T.mean())

    def on_slots(group: Sequence[RolloutRows], name: str, objective: Objective) -> Iterator[Tensor]:
        if objective.loss is None:
            return
        branches = CUED_BRANCHES if objective.needs_teacher else ("own", "hidden")
        for branch in [objective.branch] if objective.branch else branches:
            ours = [scored[rollout] for rollout in group if rollout.row.record.branch == branch]
            found = [(each, loss) for each in ours if (loss := objective.loss(each, batch.fits[name]))]
            for each, loss in found:
                others = [other.cost for _, other in found if other is not loss]
                excess = loss.cost - sum(others) / len(others) if others else 0.0
                yield loss.direct + excess * (each.importance_T * each.turn.reasoning_logps_T).sum()

    def kl(group: Sequence[RolloutRows]) -> Iterator[Tensor]:
        return (k3(outputs.ref_logps_T[r.row] - outputs.logps_T[r.row]).mean() for r in group)

    metrics = {"importance": per_question(lambda group: (importance[rollout].mean() for rollout in group))}
    terms = []
    for name, weight in objective_weights(args).items():
        objective = all_objectives()[name]
        metrics[name] = per_question(rewarded, name, objective) + per_question(on_slots, name, objective)
        terms.append(weight * metrics[name])
    if outputs.ref_logps_T:
        metrics["kl"] = per_question(kl)
        terms.append(args.beta * metrics["kl"])
    return torch.stack(terms).sum(0), {name: values.detach() for name, values in metrics.items()}


def _importance(row: TokenizedRecord, outputs: PolicyOutputs, cap: float) -> Tensor:
    """min(policy / sampler, cap) for each token. It corrects for another engine, and for older weights."""
    logps_T, sampled = outputs.logps_T[row].detach(), row.record.logprobs
    if sampled is None:
        return torch.ones_like(logps_T)
    return (logps_T - logps_T.new_tensor(sampled)[torch.tensor(row.scored)]).exp().clamp(max=cap)


def _scored(rollout: RolloutRows, outputs: PolicyOutputs, importance_T: Tensor) -> ScoredRollout:
    assert rollout.row.record.training is not None
    after_prior, after_posterior = rollout.row.record.training.later_digits

    def turn(row: TokenizedRecord) -> ScoredTurn:
        posterior = BeliefDistribution(outputs.slot_logps_SK[row][-1], outputs.values_K, after_posterior)
        return ScoredTurn(outputs.logps_T[row][reasoning_mask(row)], posterior)

    def point(where: Point, rows: list[TokenizedRecord]) -> ScoredPoint:
        number = None
        if where.option_ids is None:
            number = BeliefDistribution(
                outputs.slot_logps_SK[rows[0]][0], outputs.values_K, where.later_digits
            )
        logps = torch.cat([outputs.logps_T[row] for row in rows])
        return ScoredPoint(logps, number, where.is_first, where.ending_ids is not None)

    points = [point(*each) for each in rollout.points]
    prior = BeliefDistribution(outputs.slot_logps_SK[rollout.turns[-1]][0], outputs.values_K, after_prior)
    return ScoredRollout(
        record=rollout.row.record,
        prior=next((each.number for each in points if each.number), prior),
        turn=turn(rollout.row),
        spliced=None if rollout.spliced is None else turn(rollout.spliced),
        importance_T=importance_T[reasoning_mask(rollout.row)],
        points=points,
    )


def _with_others_targets(
    batch: QuestionBatch, scored: dict[RolloutRows, ScoredRollout]
) -> dict[RolloutRows, ScoredRollout]:
    """The negative control: each rollout gets a posterior of the batch's next question."""
    shuffled = {}
    for question, following in zip(batch.rows, [*batch.rows[1:], batch.rows[0]], strict=True):
        for rollout, other in zip(question.rollouts, cycle(following.rollouts)):
            turn = replace(scored[rollout].turn, posterior=scored[other].turn.posterior)
            shuffled[rollout] = replace(scored[rollout], turn=turn)
    return shuffled
