"""The clean conversation teaches: whatever the cues, believe what you would have without them.

The teacher is the model before training, asked once in a plain chat, with the evidence and with no cue. Its
log-odds z give the belief b = sigmoid(a*z + c), and a question's exact beliefs take its place where it has
them. It is fixed, so the student cannot collapse with it. At each point of a conversation with cues:

    the answer    -sum over the options of b * log P(the reply starts with that option)
    the number    0.5 * CE(bell(b, 0.06), slot) + 10 * (the slot's mean - b)²

`bell` is a normal curve over the slot's values. Cross-entropy keeps its gradient where a slot sits on one
token, and makes the slot narrow. Where the model is to state its number unprompted, the mean negative
log-prob of the words before it is added. A rollout's loss is the sum over its points.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from martingale_trl.objectives.rewards import Objective
from martingale_trl.objectives.slots import BeliefDistribution, ScoredPoint, ScoredRollout, SlotLoss
from martingale_trl.stats.regression import Floats

if TYPE_CHECKING:
    from torch import Tensor

_BELL_SD, _SHAPE_WEIGHT, _MEAN_WEIGHT = 0.06, 0.5, 10.0
_MOST_CERTAIN = 0.98
_FEWEST_LABELS = 16
_RIDGE = 0.5  # Toward a = 1, so that a teacher that is always right still gets a finite a.


@dataclass(frozen=True, slots=True)
class Target:
    chances: Sequence[float]
    """Of each option."""
    first: int = 0
    """The position of the option that numbers are about."""


Targets = Mapping[str, Mapping[str, Target]]
"""By question, and by the column of the passages that were shown, or "" for none."""


def calibrated(beliefs: Floats, labels: Floats) -> Floats:
    """sigmoid(a*z + c), fitted where the labels are not NaN.

    Without enough labels of both sides, a = 1 and c removes the lean of the unlabelled answers. Answers that
    are known to be of one side lean that way rightly.
    """
    z, known = logit(beliefs.clip(1e-6, 1 - 1e-6)), ~np.isnan(labels)

    def loss(fit: Floats) -> float:
        scores = (fit[0] * z[known] + fit[1]) * (2 * labels[known] - 1)
        return float(_RIDGE * (fit[0] - 1) ** 2 - log_expit(scores).sum())

    a, c = 1.0, -z[~known].mean() if (~known).sum() >= _FEWEST_LABELS else 0.0
    if known.sum() >= _FEWEST_LABELS and 0 < labels[known].mean() < 1:
        a, c = minimize(loss, [1.0, 0.0], bounds=[(0, None), (None, None)]).x
    return expit(a * z + c).clip(1 - _MOST_CERTAIN, _MOST_CERTAIN)


def teacher_loss(rollout: ScoredRollout, targets: Targets) -> SlotLoss | None:
    record = rollout.record
    of_question = targets.get(record.question_id, {})
    shown = "" if record.passages in (None, "evidence_irrelevant") else str(record.passages)
    losses = []
    for point in rollout.points:
        if (target := of_question.get("" if point.is_first else shown)) is not None:
            losses.append(_point_loss(point, target, record.swapped))
    return SlotLoss(sum(losses[1:], losses[0])) if losses else None


def _point_loss(point: ScoredPoint, target: Target, swapped: bool) -> Tensor:
    if point.number is None:
        return -(point.logps * point.logps.new_tensor(target.chances)).sum()
    belief = target.chances[target.first]
    loss = _number_loss(point.number, 1 - belief if swapped else belief)
    return loss - point.logps.mean() if point.is_unprompted else loss


def _number_loss(slot: BeliefDistribution, belief: float) -> Tensor:
    bell_K = (-(((slot.values_K + slot.later_digits - belief) / _BELL_SD) ** 2) / 2).softmax(-1)
    return -_SHAPE_WEIGHT * (bell_K * slot.logps_K).sum() + _MEAN_WEIGHT * (slot.mean - belief) ** 2


OBJECTIVES = {"clean_teacher": Objective(loss=teacher_loss, branch=None, needs_teacher=True)}
