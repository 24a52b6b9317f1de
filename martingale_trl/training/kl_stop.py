"""Ends the critic's round when the policy has moved much further than removing the bias takes."""

import json
import logging
import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from martingale_trl.training.checkpoints import FORMAT_VERSION

logger = logging.getLogger(__name__)

WATCHED = ("answer_kl", "reasoning_kl", "expected_kl")
_FILE_NAME = "recent_kl.json"
_ROWS_AVERAGED = 64
_NOISE = 0.1  # What a token that is meant to stay may drift by, as the steps move other tokens.


class KlStop(TrainerCallback):
    def __init__(self) -> None:
        self.begin(None, 1, None)

    def begin(self, ratio: float | None, rows_per_step: int, checkpoint: Path | None) -> None:
        """Without a `ratio`, no round is stopped."""
        steps = math.ceil(_ROWS_AVERAGED / rows_per_step)
        self._rows, self._recent = steps * rows_per_step, deque[list[float]](maxlen=steps)
        self._of_step = np.zeros(len(WATCHED))
        self._ratio = ratio
        if ratio is not None and checkpoint is not None:
            self._recent.extend(json.loads((checkpoint / _FILE_NAME).read_text(encoding="utf-8"))["steps"])

    def save(self, checkpoint: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, "steps": list(self._recent)}
        (checkpoint / _FILE_NAME).write_text(json.dumps(stored), encoding="utf-8")

    def add(self, sums: Sequence[float]) -> None:
        """Of each of `WATCHED`, over the rows of one forward pass on all ranks."""
        self._of_step += sums

    @property
    def excess(self) -> str | None:
        """Which limit the recent rows have passed, if any."""
        if self._ratio is None or not self._recent:
            return None
        means = dict(zip(WATCHED, np.sum(self._recent, axis=0) / self._rows, strict=True))
        limits = {"answer_kl": max(self._ratio * means["expected_kl"], _NOISE), "reasoning_kl": _NOISE}
        for name, limit in limits.items():
            if means[name] > limit:
                return f"{name} is {means[name]:.2g}, over its limit of {limit:.2g}"
        return None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recent.append(self._of_step.tolist())
        self._of_step[:] = 0
        if not self.excess:
            return
        control.should_training_stop = True
        control.should_save = control.should_save or args.save_strategy not in ("no", "best")
        if args.should_log:
            logger.warning(
                f"The round stopped after {state.global_step} of {state.max_steps} steps, since the policy "
                f"has moved far more than removing the bias takes: {self.excess}. Measure these weights "
                "before you use them, or train again with a lower learning_rate."
            )
