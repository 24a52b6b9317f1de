"""Rewards for `GRPOTrainer` and `RLOOTrainer`, read from the probabilities that the model states."""

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar

from martingale_trl.data.records import Record, describe_drops
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.regression import Line
from martingale_trl.stats.score import Score
from martingale_trl.training.logs import score_logs
from martingale_trl.training.sharding import from_each_rank
from martingale_trl.training.trl.reward_state import RewardCall, Window

logger = logging.getLogger(__name__)

# How far below the worst possible readable completion an unreadable one scores. A large gap would swamp
# the other rewards of its batch, once they are scaled by their standard deviation.
_UNREADABLE_MARGIN = 0.01
# A run whose first this many completions are all unreadable will not recover.
_HOPELESS_AFTER = 1024


@dataclass(frozen=True)
class _Rewards:
    values: list[float | None]
    """None where the reward does not apply, which TRL leaves out of the group's baseline."""
    n_rewarded: int
    """How many were judged by their beliefs, and not only by being readable."""
    logs: dict[str, float]


@dataclass(kw_only=True)
class _BeliefReward(ABC):
    """Reads each rank's completions, rewards the global batch, keeps the window and logs."""

    window_size: int = 512

    name: ClassVar[str]
    _needs: ClassVar[str]

    def __post_init__(self) -> None:
        if self.window_size < 2:
            raise MartingaleError(f"window_size is {self.window_size}: give 2 or more")
        self.__name__ = self.name  # TRL's name for it in the logs
        self._warned: set[str] = set()

    @abstractmethod
    def _fault(self, record: Record) -> str | None:
        """Why this reward cannot read the completion."""

    @abstractmethod
    def _rewards(self, batch: Sequence[Record], window: Window) -> _Rewards: ...

    def __call__(self, **arguments: Any) -> list[float | None]:
        call = RewardCall(arguments)
        self._check(call)
        # The text stays on its rank.
        by_rank = from_each_rank(lambda: [replace(record, completion=None) for record in call.records()])
        batch = list(chain.from_iterable(by_rank))
        window = self._window(call)
        rewards = self._rewards(batch, window)
        faults = Counter(fault for record in batch if (fault := self._fault(record)))
        logs = rewards.logs | {"dropped_share": faults.total() / len(batch)}

        if call.is_training:
            window.add(batch, self.window_size)
            window.n_readable += len(batch) - faults.total()
            window.n_rewarded += rewards.n_rewarded
            window.save(call.trainer.state, self._key)
            self._require_progress(call, window, faults)
            logs |= score_logs(score) if (score := window.score()) else {}
        for name, value in logs.items():
            arguments["log_metric"](f"{self.name}/{name}", value)

        rank = call.trainer.accelerator.process_index
        own, start = by_rank[rank], sum(map(len, by_rank[:rank]))
        arguments["log_extra"](f"{self.name}/error", [self._fault(record) or "" for record in own])
        return rewards.values[start : start + len(own)]

    @property
    def _key(self) -> str:
        return f"{self.name}_reward_window"

    def _window(self, call: RewardCall) -> Window:
        window = Window.load(call.trainer.state, self._key)
        if window is None and call.is_training and call.trainer.state.global_step:
            self._warn(
                call,
                f"starting with an empty window at step {call.trainer.state.global_step}: "
                "the earlier steps, or the checkpoint, were made without this reward.",
            )
        return window or Window()

    def _check(self, call: RewardCall) -> None:
        if sum(type(reward) is type(self) for reward in call.trainer.reward_funcs) > 1:
            raise MartingaleError(
                f"reward_funcs has more than one {type(self).__name__}, and they would share one window. "
                "Keep one, and set reward_weights."
            )
        for distortion in call.distortions():
            self._warn(call, distortion)

    def _require_progress(self, call: RewardCall, window: Window, faults: Counter[str]) -> None:
        is_hopeless = not window.n_readable and window.n_seen >= _HOPELESS_AFTER
        if window.n_rewarded or not (is_hopeless or call.is_in_last_step):
            return
        problem = f"no completion has been rewarded. That takes {self._needs}."
        if any(_may_be_teaching(reward, call) for reward in call.trainer.reward_funcs):
            self._warn(call, problem)
            return
        raise MartingaleError(
            f"{type(self).__name__}: {problem} So far {window.n_readable:,} of {window.n_seen:,} were "
            f"readable; in the last batch, {describe_drops(faults)}. Check the prompt, the data set, "
            "max_completion_length and the run's length. log_completions=True shows the completions."
        )

    def _warn(self, call: RewardCall, message: str) -> None:
        if message not in self._warned and call.trainer.accelerator.is_main_process:
            logger.warning(f"{type(self).__name__}: {message}")
        self._warned.add(message)


@dataclass(kw_only=True)
class MartingaleReward(_BeliefReward):
    """`-(d - m)*m - info_coef * max(0, info_eps - |d|)`, for `reward_funcs=`.

    `d` is the completion's last stated probability less its first, `p`. `m = a + b*p` is the update that
    earlier batches predict. The batch itself is left out of the fit, which would reward not updating.

    Args:
        window_size: How many of the latest training completions are fitted, over all ranks. The fit lags by
            about half of this, and training can overshoot by as much. A smaller window is noisier.
        min_questions: With fewer distinct prompts readable in the window, `m` is 0.
        residual: False gives `MartingaleTrainer`'s `-d*m`. Its mean at a prior is `-m²`, so it also
            rewards moving the prior to where `m` is 0, which narrows the priors.
        info_coef: Weight of the penalty on updates smaller than `info_eps`.
        info_eps: The smallest update that counts as an update.
    """

    min_questions: int = 16
    residual: bool = True
    info_coef: float = 0.0
    info_eps: float = 0.02

    name = "martingale"
    _needs = (
        "completions that state a first and a last probability, on min_questions distinct prompts within "
        "window_size completions, with priors that differ"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.min_questions <= self.window_size:
            raise MartingaleError(f"min_questions is {self.min_questions}: give from 2 to window_size")
        for name in ("info_coef", "info_eps"):
            if not 0 <= getattr(self, name) < math.inf:
                raise MartingaleError(f"{name} is {getattr(self, name)}: give 0 or more")

    def _check(self, call: RewardCall) -> None:
        super()._check(call)
        args = call.trainer.args
        needed = self.min_questions * args.num_generations
        if max(self.window_size, args.generation_batch_size) < needed:
            raise MartingaleError(
                f"a window_size of {self.window_size} never holds min_questions={self.min_questions} prompts "
                f"at num_generations={args.num_generations}. Raise window_size well above {needed}."
            )

    def _fault(self, record: Record) -> str | None:
        return record.drop_cause

    def _rewards(self, batch: Sequence[Record], window: Window) -> _Rewards:
        fit = self._fit(window.score())
        line = fit or Line(0.0, 0.0)
        unreadable = -_largest_bias(line) - self.info_coef * self.info_eps - _UNREADABLE_MARGIN
        values: list[float | None] = [
            self._reward(line, *record.beliefs) if record.beliefs else unreadable for record in batch
        ]
        n_rewarded = sum(bool(record.beliefs) for record in batch) if fit else 0
        return _Rewards(values, n_rewarded, {"has_fit": float(fit is not None)})

    def _fit(self, score: Score | None) -> Line | None:
        if score is None or score.slope is None or score.intercept is None:
            return None
        return Line(score.intercept, score.slope) if score.n_questions >= self.min_questions else None

    def _reward(self, line: Line, prior: float, posterior: float) -> float:
        update = posterior - prior
        predicted = line.intercept + line.slope * prior
        bias = (update - predicted if self.residual else update) * predicted
        return -bias - self.info_coef * max(0.0, self.info_eps - abs(update))


@dataclass(kw_only=True)
class BrierReward(_BeliefReward):
    """`-(y - s)²`, for `reward_funcs=`: `y` is the `outcome` column, `s` the last stated probability.

    Args:
        window_size: How many of the latest training completions the logged figures cover.
    """

    name = "brier"
    _needs = "completions that end with a probability, on rows that have an outcome"

    def _check(self, call: RewardCall) -> None:
        super()._check(call)
        if "outcome" not in call.arguments:
            raise MartingaleError(
                "BrierReward needs an `outcome` column: 1 if the first option came true, 0 if not, None if "
                "unresolved. Add it to the data set, and leave remove_unused_columns off."
            )

    def _fault(self, record: Record) -> str | None:
        if record.stated_probability is not None:
            return None
        return "cut off" if record.finish_reason == "length" else "no final probability"

    def _rewards(self, batch: Sequence[Record], window: Window) -> _Rewards:
        values: list[float | None] = []
        for record in batch:
            if record.stated_probability is None:
                values.append(-1 - _UNREADABLE_MARGIN)
            elif record.outcome is None:
                values.append(None)
            else:
                values.append(-((record.outcome - record.stated_probability) ** 2))
        resolved = [record for record in batch if record.outcome is not None]
        n_rewarded = sum(record.stated_probability is not None for record in resolved)
        return _Rewards(values, n_rewarded, {"no_outcome_share": 1 - len(resolved) / len(batch)})


def _may_be_teaching(reward: object, call: RewardCall) -> bool:
    if not isinstance(reward, _BeliefReward):
        return True
    window = Window.load(call.trainer.state, reward._key)
    return window is not None and window.n_rewarded > 0


def _largest_bias(line: Line) -> float:
    """The most that `d*m`, and so `(d - m)*m`, can be: at a posterior of 0 or 1, a parabola in the prior."""
    largest = 0.0
    for posterior in (0.0, 1.0):
        vertex = (posterior - line.intercept / line.slope) / 2 if line.slope else 0.0
        for prior in (0.0, 1.0, min(max(vertex, 0.0), 1.0)):
            largest = max(largest, (posterior - prior) * (line.intercept + line.slope * prior))
    return largest
