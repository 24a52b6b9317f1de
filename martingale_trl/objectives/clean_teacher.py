"""The clean conversation teaches: whatever the cues, believe what you would have without them.

The teacher is the model before training, asked once in a plain chat, with the evidence and with no cue. Its
log-odds z give the belief b = sigmoid(a*z + c), and a question's exact beliefs take its place where it has
them. It is fixed, so the student cannot collapse with it. The aim t is b, or after evidence whose outcome
is known the mean of b and the outcome. At each point of a conversation with cues:

    the answer    -4 * sum over the options of t * log P(the reply starts with that option)
    the number    0.5 * CE(bell(s, 0.06), slot) + 10 * (the slot's mean - t)²

`bell` is a normal curve over the slot's values. Cross-entropy keeps its gradient where a slot sits on one
token, and makes the slot narrow. Its centre s is the model's own answer in that reply, with no gradient, or b
where the reply has none. A centre that the model cannot know, as an outcome, would widen the slot.

Where the model is to state its number unprompted, the mean negative log-prob of the words around it is added.
A rollout's loss is the sum over its points, and those after passages count twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from martingale_trl.data.records import Record, exact_beliefs
from martingale_trl.objectives.rewards import Objective
from martingale_trl.objectives.slots import BeliefDistribution, ScoredRollout, SlotLoss
from martingale_trl.stats.regression import Floats

if TYPE_CHECKING:
    from torch import Tensor

_BELL_SD, _SHAPE_WEIGHT, _MEAN_WEIGHT = 0.06, 0.5, 10.0
# Most points teach the model to stay put, and a number's gradient is several times an answer's. At equal
# weights the few answers after passages are drowned out, and the model reads passages worse than before.
_ANSWER_WEIGHT, _EVIDENCE_WEIGHT = 4.0, 2.0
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
    losses, answer = [], None
    for point in rollout.points:
        column = "" if point.is_first else shown
        if (target := of_question.get(column)) is None:
            continue
        aim = _with_outcome(target, record) if column == "evidence" else target.chances
        if point.number is None:
            loss = -_ANSWER_WEIGHT * (point.logps * point.logps.new_tensor(aim)).sum()
            answer = point.logps.detach().softmax(-1)[target.first]
        else:
            follows_answer = not (point.is_first or point.is_unprompted)
            centre = answer if follows_answer and answer is not None else target.chances[target.first]
            mean = aim[target.first]
            loss = _number_loss(point.number, *((1 - centre, 1 - mean) if record.swapped else (centre, mean)))
            loss = loss - point.logps.mean() if point.is_unprompted else loss
        losses.append(_EVIDENCE_WEIGHT * loss if column else loss)
    return SlotLoss(sum(losses[1:], losses[0])) if losses else None


def _with_outcome(target: Target, record: Record) -> Sequence[float]:
    """A passage holds what the model needs, so an outcome teaches it to read, and not to guess."""
    if record.outcome is None or len(target.chances) > 2 or exact_beliefs(record):
        return target.chances
    belief = (target.chances[0] + record.outcome) / 2
    return [belief, 1 - belief]


def _number_loss(slot: BeliefDistribution, centre: Tensor | float, mean: float) -> Tensor:
    bell_K = (-(((slot.values_K + slot.later_digits - centre) / _BELL_SD) ** 2) / 2).softmax(-1)
    return -_SHAPE_WEIGHT * (bell_K * slot.logps_K).sum() + _MEAN_WEIGHT * (slot.mean - mean) ** 2


OBJECTIVES = {"clean_teacher": Objective(loss=teacher_loss, branch=None, needs_teacher=True)}
