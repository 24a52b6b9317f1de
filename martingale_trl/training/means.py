"""Metrics averaged over rows, whatever pass or rank they ran on."""

import math
from collections import defaultdict

import torch
from accelerate import Accelerator
from torch import Tensor

from martingale_trl.training.batches import MicroBatch


class RunningMeans:
    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._rows = self._tokens = 0

    def add(self, metrics: dict[str, Tensor], batch: MicroBatch, accelerator: Accelerator) -> bool:
        """Add each row's metrics, from all ranks at once. False if any is not finite."""
        sums = torch.stack([values_B.sum() for values_B in metrics.values()])
        counts = sums.new_tensor([len(batch.rows), sum(map(len, batch.rows))])
        counted = torch.cat([sums, counts]) * bool(batch.weight)
        *totals, rows, tokens = accelerator.reduce(counted, "sum").tolist()
        for name, total in zip(metrics, totals, strict=True):
            self._sums[name] += total
        self._rows += round(rows)
        self._tokens += round(tokens)
        return all(map(math.isfinite, totals))

    def take(self) -> dict[str, float]:
        """The means since the last call, and the count of all tokens so far."""
        means = {name: total / self._rows for name, total in self._sums.items()}
        self._sums.clear()
        self._rows = 0
        return means | {"num_tokens": self._tokens}
