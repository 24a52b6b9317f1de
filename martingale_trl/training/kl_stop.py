"""Ends the critic's round when the policy has moved much further than removing the bias takes."""

import json
import logging
import math
from collections import deque
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from martingale_trl.training.checkpoints import FORMAT_VERSION

logger = logging.getLogger(__name__)

_FILE_NAME = "recent_kl.json"
_ROWS_AVERAGED = 64
_LEAST_LIMIT = 0.1  # A round with next to no bias is not ended by the noise of its steps.


class KlStop(TrainerCallback):
    def __init__(self) -> None:
        self.begin(None, None, 1, None)

    def begin(
        self, expected: float | None, ratio: float | None, rows_per_step: int, checkpoint: Path | None
    ) -> None:
        """With no `expected` KL or no `ratio`, it never stops."""
        self._expected, self._of_step = expected, 0.0
        self._limit = math.inf if expected is None or ratio is None else max(ratio * expected, _LEAST_LIMIT)
        steps = math.ceil(_ROWS_AVERAGED / rows_per_step)
        self._rows, self._recent = steps * rows_per_step, deque[float](maxlen=steps)
        if checkpoint is not None and self._limit < math.inf:
            self._recent.extend(json.loads((checkpoint / _FILE_NAME).read_text(encoding="utf-8"))["steps"])

    def save(self, checkpoint: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, "steps": list(self._recent)}
        (checkpoint / _FILE_NAME).write_text(json.dumps(stored), encoding="utf-8")

    def add(self, kl: float) -> None:
        """The sum over the rows of one forward pass, on all ranks."""
        self._of_step += kl

    @property
    def _mean(self) -> float:
        return sum(self._recent) / self._rows

    @property
    def is_past_limit(self) -> bool:
        return self._mean > self._limit

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._recent.append(self._of_step)
        self._of_step = 0.0
        if not self.is_past_limit:
            return
        control.should_training_stop = True
        control.should_save = control.should_save or args.save_strategy not in ("no", "best")
        if args.should_log:
            logger.warning(
                f"The round stopped after {state.global_step} of {state.max_steps} steps: its KL is "
                f"{self._mean:.2g}, and removing the bias takes about {self._expected:.2g}. "
                "Measure these weights before you use them, or train again with a lower learning_rate."
            )
