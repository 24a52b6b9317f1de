"""Sampling the next generation batch while this one trains, and how long each side waits for the other."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from safetensors.torch import load_file, save_file
from torch import Tensor

from martingale_trl.data.records import Question, Record
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError

Weights: TypeAlias = dict[str, Tensor]
Batch: TypeAlias = tuple[list[Question], MeasureSettings]
_Start = Callable[[list[Question], MeasureSettings, Weights], Callable[[], list[Record]]]

_FILE = "sampler_adapter.safetensors"  # Not in a folder, which `Trainer` would load as a second adapter.


class SamplingAhead:
    """Each generation batch is sampled with the adapter as it was when the batch before began to train.

    That lag is the same whichever side is faster, so the weights do not depend on timing.
    """

    def __init__(self, start: _Start, checkpoint: Path | None) -> None:
        self._start = start
        self._under_way: Callable[[], list[Record]] | None = None
        self._lagging: Weights | None = None
        """The adapter that samples the batch that is taken next."""
        if checkpoint is not None:
            if not (checkpoint / _FILE).exists():
                raise MartingaleError(
                    f"{checkpoint} has no {_FILE}, which sampling ahead needs. Resume with sample_ahead "
                    "unset, or from another checkpoint."
                )
            self._lagging = load_file(checkpoint / _FILE)

    def take(self, batch: Batch, following: Batch | None, current: Weights) -> tuple[list[Record], Weights]:
        """The batch's records, and the adapter that wrote them. `following` is begun with the current one."""
        writer, self._lagging = self._lagging or current, current
        finish = self._under_way or self._start(*batch, writer)
        # Before the wait, so that the server goes straight on.
        self._under_way = None if following is None else self._start(*following, current)
        return finish(), writer

    def store(self, checkpoint: Path) -> None:
        save_file(self._lagging or {}, checkpoint / _FILE)


class IdleClock:
    """It starts with the first sampling after a `reset`. A sampler is idle while it has no batch to do."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.sampling, self.waiting = _Stopwatch(), _Stopwatch()

    def shares(self) -> dict[str, float]:
        if not (starts := [each.first for each in (self.sampling, self.waiting) if each.first is not None]):
            return {}
        sampled, waited = self.sampling.seconds, self.waiting.seconds
        elapsed = time.perf_counter() - min(starts)
        return {"idle/sampler": 1 - sampled / elapsed, "idle/trainer": waited / elapsed}


class _Stopwatch:
    """The time in which at least one thread was within a call of it."""

    def __init__(self) -> None:
        self.first: float | None = None
        self._lock, self._within, self._since, self._earlier = threading.Lock(), 0, 0.0, 0.0

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._earlier + (time.perf_counter() - self._since if self._within else 0)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._earlier += now - self._since if self._within else 0
            self._within, self._since, self.first = self._within + change, now, self.first or now
