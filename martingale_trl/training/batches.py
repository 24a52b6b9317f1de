"""Which rows each rank trains on, step by step.

Every rank derives the same schedule from the seed. So a step's rows, advantages and denominator do
not depend on how the step is split over ranks and accumulation, and no rank has to ask another.
"""

import heapq
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from martingale_trl.errors import MartingaleError
from martingale_trl.training.config import MartingaleConfig, PolicyConfig
from martingale_trl.training.dataset import PreparedDataset, advantages_for_loss
from martingale_trl.training.tokenization import TokenizedRecord

logger = logging.getLogger(__name__)

_SMALLEST_SOUND_FIT = 64
Row = TypeVar("Row")


def split_step(
    groups: Sequence[list[Row]],
    tokens_of: Callable[[Row], int],
    passes: int,
    rows_per_pass: int,
    args: PolicyConfig,
) -> list[tuple[list[Row], float]]:
    """This rank's `passes` forward passes of one step: their rows, and each row's share of the step's mean.

    Passes get about equal tokens: the longest group first, each to the lightest pass that has room.
    """

    def tokens(rows: list[Row]) -> int:
        return sum(map(tokens_of, rows))

    shares: list[list[Row]] = [[] for _ in range(passes * args.world_size)]
    with_room = [(0, number) for number in range(len(shares))]
    for group in sorted(groups, key=tokens, reverse=True):
        while group:
            load, number = heapq.heappop(with_room)
            room = rows_per_pass - len(shares[number])
            taken, group = group[:room], group[room:]
            shares[number] += taken
            if len(taken) < room:
                heapq.heappush(with_room, (load + tokens(taken), number))
    # Ranks wait for each other after every forward pass, so like sizes run side by side.
    ours = sorted(shares, key=tokens, reverse=True)[args.process_index :: args.world_size]
    rows = [row for group in groups for row in group]
    # A rank that skipped a forward pass would hang the others, so it runs a filler of no weight.
    return [(share, 1 / len(rows)) if share else ([min(rows, key=tokens_of)], 0.0) for share in ours]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The rows of one forward pass."""

    data: PreparedDataset
    rows: list[TokenizedRecord]
    advantages: list[float]
    weight: float
    """Each row's share of the step's mean: 1 / rows in the global batch. 0 for a filler."""


@dataclass(frozen=True)
class Schedule:
    """One epoch of a round. A step is `passes_per_step` forward passes on each of the ranks."""

    data: PreparedDataset
    args: MartingaleConfig
    rows_per_pass: int
    passes_per_step: int
    shuffle_seed: tuple[int, int] | None
    refit_each_step: bool

    @classmethod
    def for_training(
        cls, data: PreparedDataset, args: MartingaleConfig, rows_per_pass: int, epoch: int
    ) -> "Schedule":
        seed = args.seed if args.data_seed is None else args.data_seed
        return cls(
            data,
            args,
            rows_per_pass,
            passes_per_step=args.gradient_accumulation_steps,
            shuffle_seed=None if args.train_sampling_strategy == "sequential" else (seed, epoch),
            refit_each_step=args.ols_scope == "batch",
        )

    @classmethod
    def for_evaluation(cls, data: PreparedDataset, args: MartingaleConfig) -> "Schedule":
        """All rows as a single step."""
        rows_per_pass = args.per_device_eval_batch_size
        passes = math.ceil(len(data.rows) / (rows_per_pass * args.world_size))
        return cls(data, args, rows_per_pass, passes, shuffle_seed=None, refit_each_step=False)

    @property
    def rows_per_step(self) -> int:
        return self.rows_per_pass * self.passes_per_step * self.args.world_size

    @cached_property
    def steps(self) -> list[list[int]]:
        """Each step's global batch, as indices into the round's rows."""
        groups: dict[bytes | int, list[int]] = {}
        for index in self.data.in_order() if self.shuffle_seed is None else range(len(self.data.rows)):
            groups.setdefault(self._group_of(index), []).append(index)
        shuffled = list(groups.values())
        if self.shuffle_seed is not None:
            np.random.default_rng(self.shuffle_seed).shuffle(shuffled)
        order = [index for group in shuffled for index in group]
        return [order[i : i + self.rows_per_step] for i in range(0, len(order), self.rows_per_step)]

    @cached_property
    def advantages(self) -> list[dict[int, float]]:
        """For each step, its rows' advantages by index."""
        return [dict(zip(step, self._advantages_of(step), strict=True)) for step in self.steps]

    def micro_batches(self, steps: int | None = None) -> list[MicroBatch]:
        """This rank's forward passes for the first `steps` steps. Every rank gets the same number."""
        rows, batches = self.data.rows, []
        for step, advantages in zip(self.steps[:steps], self.advantages, strict=False):
            groups = [list(group) for _, group in groupby(step, self._group_of)]
            for chosen, weight in split_step(
                groups, lambda index: len(rows[index]), self.passes_per_step, self.rows_per_pass, self.args
            ):
                batches.append(
                    MicroBatch(self.data, [rows[i] for i in chosen], [advantages[i] for i in chosen], weight)
                )
        return batches

    def tokens(self, steps: int | None = None) -> int:
        """In the first `steps` steps, on all ranks."""
        return sum(len(self.data.rows[index]) for step in self.steps[:steps] for index in step)

    def check_batch_fits(self) -> None:
        """Warn where refitting on each step is unsound, and fail where it leaves nothing to learn."""
        if not self.refit_each_step:
            return
        flat = sum(not any(step.values()) for step in self.advantages)
        if flat == len(self.steps):
            raise MartingaleError(
                f"every advantage is zero: no global batch of {self.rows_per_step} rows has the spread to "
                "fit a reward on. Use ols_scope='round', or a larger batch."
            )
        if flat and self.args.should_log:
            logger.warning(f"{flat} of {len(self.steps)} steps have no spread to fit, so zero advantages.")
        if self.rows_per_step < _SMALLEST_SOUND_FIT and self.args.should_log:
            logger.warning(
                f"ols_scope='batch' fits on only {self.rows_per_step} rows. A row then predicts its own "
                f"update, which rewards not updating. Use ols_scope='round', or {_SMALLEST_SOUND_FIT} rows."
            )

    def _group_of(self, index: int) -> bytes | int:
        return self.data.rows[index].prompt_ids.tobytes() if self.args.share_prompts else index

    def _advantages_of(self, step: list[int]) -> Iterable[float]:
        if not self.refit_each_step:
            return self.data.advantages.values[step].tolist()
        try:
            return advantages_for_loss([self.data.rows[index] for index in step], self.args).values.tolist()
        except MartingaleError:  # No line fits these priors. `check_batch_fits` counts such steps.
            return [0.0] * len(step)


class ScheduleLoader(DataLoader):
    """This rank's micro-batches. Accelerate must not prepare it: it would share them out again."""

    def __init__(self, schedule_of: Callable[[int], Schedule], current_epoch: Callable[[], int]) -> None:
        self.data = schedule_of(0).data
        # Its own generator keeps the loader from drawing on the random stream that dropout uses.
        super().__init__(
            _Passes(schedule_of, current_epoch), collate_fn=itemgetter(0), generator=torch.Generator()
        )


class _Passes(Dataset):
    """The epoch is asked for at each fetch, as resuming rebuilds the loader and keeps only this object."""

    def __init__(self, schedule_of: Callable[[int], Schedule], current_epoch: Callable[[], int]) -> None:
        self._batches_of = lru_cache(maxsize=1)(lambda epoch: schedule_of(epoch).micro_batches())
        self._current_epoch = current_epoch

    def __len__(self) -> int:
        return len(self._batches_of(self._current_epoch()))

    def __getitem__(self, index: int) -> dict[str, Any]:
        batch = self._batches_of(self._current_epoch())[index]
        tokens = np.concatenate([ids for row in batch.rows for ids in (row.prompt_ids, row.completion_ids)])
        # `Trainer` counts tokens in input_ids. The rest stays in an object, since under DeepSpeed it casts
        # every float tensor to bf16, which would round the advantages.
        return {"input_ids": torch.tensor(tokens, dtype=torch.long)[None], "micro_batch": batch}
