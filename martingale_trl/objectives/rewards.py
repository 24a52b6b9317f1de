"""What an objective is, and how it is found: every file of this folder may list some in its `OBJECTIVES`.

An objective has a reward, a loss on a guided turn's slots, or both. A reward turns the beliefs of a whole
group of rows into one advantage a row, in float64, and serves both trainers. A loss is differentiated
through the types of slots.py, and serves the online trainer.
"""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError

if TYPE_CHECKING:
    from martingale_trl.objectives.slots import ScoredRollout, SlotLoss

# Not taken from stats, since the loss must load without scipy.
Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

# A spread below this is round-off. Dividing by it would turn noise into full-size advantages.
_FLAT = 1e-12


@dataclass(frozen=True)
class RewardSettings:
    """The fields of a trainer's config that shape the reward."""

    reward_mode: str
    info_eps: float
    info_coef: float
    brier_source: str
    combined_weight: float
    scale_rewards: str
    reward_scale: float
    shuffle_rewards: bool = False
    seed: int = 0
    projection_degree: int = 2
    projection_guards: bool = True
    projection_mean_abs_update: float | None = None
    projection_zero_update_share: float | None = None
    projection_shrink: bool = True
    projection_min_effective_share: float = 0.5


@dataclass(frozen=True)
class Advantages:
    rewards: Floats
    values: Floats
    metrics: dict[str, float] = field(default_factory=dict)
    """For the trainer's logs."""
    warnings: Sequence[str] = ()
    shifts: Floats | None = None
    """How far each row's final number, as it is written, should move on average, if the reward knows."""


Terms = dict[str, Floats]
"""The named parts of a reward, each with one value a row."""


@dataclass(frozen=True)
class Objective:
    reward: Callable[[Sequence[Record], RewardSettings], Terms | Advantages] | None = None
    """A reward's terms, which are then summed, centred and scaled; or else finished advantages."""
    missing_input: Callable[[Record, RewardSettings], str | None] = lambda record, settings: None
    """What a readable row lacks, as a drop cause."""
    reweights: bool = False
    """The advantages are weights minus 1, and the loss comes to rest at the reweighted policy."""
    credits_answer: bool = False
    """On records with a mean prior, only the final number gets credit."""
    reward_branches: tuple[str, ...] = ("own",)
    """Those whose rows the reward is given."""
    needs_outcome: bool = False
    needs_exact_beliefs: bool = False
    needs_teacher: bool = False
    """It trains on conversations with cues, and gets the teacher's beliefs in place of `fit`'s result."""
    loss: "Callable[[ScoredRollout, Any], SlotLoss | None] | None" = None
    """Of a rollout and the result of `fit`. None where the rollout lacks what it needs."""
    fit: Callable[[Sequence[Record]], Any] = lambda earlier: None
    """On the `own` rollouts of earlier steps. It is given none until a whole window has been sampled."""
    branch: str | None = "own"
    """The branch that it needs sampled. None takes whichever the other objectives need."""


@cache
def all_objectives() -> dict[str, Objective]:
    found: dict[str, Objective] = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        listed = getattr(import_module(f"{__package__}.{module.name}"), "OBJECTIVES", {})
        if taken := found.keys() & listed.keys():
            raise MartingaleError(f"objectives/{module.name}.py: {min(taken)!r} is listed twice. Rename one.")
        found |= listed
    return dict(sorted(found.items()))


def objectives() -> dict[str, Objective]:
    """The rewards, by `reward_mode`."""
    return {name: each for name, each in all_objectives().items() if each.reward}


def missing_input(record: Record, settings: RewardSettings) -> str | None:
    return objectives()[settings.reward_mode].missing_input(record, settings)


def compute_advantages(records: Sequence[Record], settings: RewardSettings) -> Advantages:
    """For rows that lack no input."""
    reward = objectives()[settings.reward_mode].reward
    assert reward is not None
    found = reward(records, settings)
    advantages = found if isinstance(found, Advantages) else _centred(found, settings)
    if advantages.values.shape != (len(records),) or not np.isfinite(advantages.values).all():
        raise MartingaleError(f"reward_mode={settings.reward_mode!r} must give each row one finite number.")
    if settings.shuffle_rewards:
        order = np.random.default_rng(settings.seed).permutation(len(records))
        shifts = None if advantages.shifts is None else advantages.shifts[order]
        return replace(advantages, values=advantages.values[order], shifts=shifts)
    return advantages


def _centred(terms: Terms, settings: RewardSettings) -> Advantages:
    """advantage = (reward - mean) [/ sd] * reward_scale"""
    rewards = np.sum(list(terms.values()), axis=0)
    if not (spread := spread_of(rewards)):
        return Advantages(rewards, np.zeros_like(rewards))
    centred = rewards - rewards.mean()
    scale = settings.reward_scale / (spread if settings.scale_rewards == "std" else 1.0)
    # cov(term, reward) / var(reward), which sum to 1
    shares = {f"variance_share/{name}": float(t @ centred / (centred @ centred)) for name, t in terms.items()}
    return Advantages(rewards, centred * scale, shares)


def belief_pairs(records: Sequence[Record]) -> tuple[Indices, Floats, Floats]:
    """For every consecutive pair of beliefs: its row's number, the prior p, and the update d = q - p."""
    pairs = [(row, *pair) for row, record in enumerate(records) for pair in pairwise(record.beliefs or ())]
    row, prior, posterior = np.array(pairs, dtype=np.float64).T
    return row.astype(np.int64), prior, posterior - prior


def spread_of(values: Floats) -> float:
    """The sample standard deviation, or 0 where there is none beyond round-off."""
    spread = float(values.std(ddof=1)) if len(values) > 1 else 0.0
    return 0.0 if spread < _FLAT else spread
