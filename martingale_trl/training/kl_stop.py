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

WATCHED = ("answer_kl", "reasoning_kl")
_FILE_NAME = "recent_kl.json"
_ROWS_AVERAGED = 64
_NOISE = 0.1  # What a token that is meant to stay may drift by, as the steps move other tokens.


class KlStop(TrainerCallback):
    def __init__(self) -> None:
        self.begin(None, None, 1, None)

    def begin(
        self, expected: float | None, ratio: float | None, rows_per_step: int, checkpoint: Path | None
    ) -> None:
        """`expected` is of the answer. Without it or without a `ratio`, no round is stopped."""
        steps = math.ceil(_ROWS_AVERAGED / rows_per_step)
        self._rows, self._recent = steps * rows_per_step, deque[list[float]](maxlen=steps)
        self._of_step = np.zeros(len(WATCHED))
        self._limits: tuple[float, ...] = ()
        if expected is None or ratio is None:
            return
        self._limits = (max(ratio * expected, _NOISE), _NOISE)
        if checkpoint is not None:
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
        for place, limit in enumerate(self._limits):
            if (mean := sum(step[place] for step in self._recent) / self._rows) > limit:
                return f"{WATCHED[place]} is {mean:.2g}, over its limit of {limit:.2g}"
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
