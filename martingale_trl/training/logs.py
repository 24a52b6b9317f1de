"""What goes into a trainer's logs, and its progress bar."""

import math
from collections import defaultdict
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, Trainer

from martingale_trl.stats.score import Score

LOGGED = (
    "n_trajectories",
    "slope",
    "stderr",
    "signed_r2",
    "mean_abs_update",
    "zero_update_share",
    "prior_sd",
    "brier_prior",
    "brier_posterior",
    "drift",
    "anchoring",
    "violation",
    "prior_mean_sd",
    "auc_posterior_mean",
    "sway",
    "chat_anchoring",
    "evidence_gap",
    "hold_rate",
    "update_rate",
    "first_right_share",
)


def score_logs(score: Score, *also: str) -> dict[str, float]:
    """A figure that does not exist is left out: 0 would read as success, and JSON has no NaN."""
    figures = {name: getattr(score, name) for name in (*LOGGED, *also)}
    return {name: value for name, value in figures.items() if value is not None}


class RunningMeans:
    """Metrics averaged over rows, whatever forward pass or rank they ran on."""

    def __init__(self, tokens: int = 0) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._rows, self.tokens = 0, tokens

    def add(self, metrics: dict[str, Tensor], batch: Any, accelerator: Accelerator) -> bool:
        """Add the metrics of each of a batch's `rows`, from all ranks at once. False if any is not finite."""
        sums = torch.stack([values_B.sum() for values_B in metrics.values()])
        counts = sums.new_tensor([len(batch.rows), sum(map(len, batch.rows))])
        counted = torch.cat([sums, counts]) * (1 if batch.weight else 0)  # A filler's NaN still shows.
        *totals, rows, tokens = accelerator.reduce(counted, "sum").tolist()
        for name, total in zip(metrics, totals, strict=True):
            self._sums[name] += total
        self._rows += round(rows)
        self.tokens += round(tokens)
        return all(map(math.isfinite, totals))

    def take(self) -> dict[str, float]:
        """The means since the last call, and the count of all tokens so far."""
        means = {name: total / self._rows for name, total in self._sums.items() if self._rows}
        self._sums.clear()
        self._rows = 0
        return means | {"num_tokens": self.tokens}


class _QuietProgress(ProgressCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=logs["loss"])


def use_quiet_progress(trainer: Trainer) -> None:
    """A bar that leaves standard output to the command's result."""
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_QuietProgress())
