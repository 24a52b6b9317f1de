"""`MartingaleEvalCallback`: when to evaluate inside a trainer's loop, and how the result is logged."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from martingale_trl.data.questions import read_questions
from martingale_trl.data.record_files import write_records
from martingale_trl.data.records import Question, Record, describe_drops
from martingale_trl.data.sources import Source
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.score import score_quietly
from martingale_trl.training.live_rollout import LiveRollout
from martingale_trl.training.logs import score_logs
from martingale_trl.training.sharding import from_each_rank, weights_are_finite

logger = logging.getLogger(__name__)


class MartingaleEvalCallback(TrainerCallback):
    """Samples held-out questions from the model being trained, and logs their score as `eval_NAME/...`.

        trainer.add_callback(MartingaleEvalCallback(trainer, "held_out.jsonl", eval_steps=50))

    Args:
        trainer: Any transformers or TRL trainer of a causal language model with a chat template.
        questions: A file, a folder, a Hub data set or a `Dataset`.
        eval_steps: The optimiser steps between evaluations. The last step is evaluated too.
        eval_on_start: Whether step 0 is.
        name: In the metrics' names. Give each of several callbacks its own.
        records_dir: Keeps each evaluation's records, as `step-N.jsonl`.
        policy: What samples, in the words of `martingale rollout`'s flags: `backend`, `base_url`, `model`,
            `batch_size` and so on. With none of the first three, the trainer's own model samples in place.
            Otherwise that backend is handed the current adapter, so the policy must use LoRA. Rank 0 alone
            runs it, while the others wait for at most `ddp_timeout`.
        judge: The model that reads, in the same words.

    The other arguments are `martingale measure`'s flags of the same names.
    """

    def __init__(
        self,
        trainer: Trainer,
        questions: Source | Dataset | Sequence[Question],
        *,
        eval_steps: int,
        eval_on_start: bool = True,
        name: str = "on_policy",
        records_dir: str | os.PathLike[str] | None = None,
        policy: dict[str, Any] | None = None,
        judge: dict[str, Any] | None = None,
        split: str | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(eval_steps, int) or eval_steps < 1:
            raise MartingaleError(f"eval_steps is {eval_steps!r}: give a whole number, 1 or more")
        self._trainer, self._name = trainer, name
        self._eval_steps, self._eval_on_start = eval_steps, eval_on_start
        self._records_dir = None if records_dir is None else Path(records_dir).expanduser().resolve()
        self._questions, self._settings = (
            read_questions(questions, split=split),
            MeasureSettings.of(**settings),
        )
        self._rollout = LiveRollout(trainer, policy or {}, judge)
        self._rollout.check(self._questions, self._settings)
        self._evaluated_step = 0
        self._failure: str | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._check_setup(args)
        self._evaluated_step, self._failure = state.global_step, None
        step = state.global_step
        is_due = (step % self._eval_steps == 0 or step >= state.max_steps) if step else self._eval_on_start
        # A resumed run has its step's evaluation already, unless that is what failed.
        runtime = f"eval_{self._name}/runtime"
        if is_due and not any(runtime in entry and entry["step"] == step for entry in state.log_history):
            self._measure(state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        is_due = state.global_step % self._eval_steps == 0 or control.should_training_stop
        if not is_due or state.global_step == self._evaluated_step:
            return
        try:
            self._measure(state, control)
        except MartingaleError as error:
            self._failure = f"the evaluation at step {state.global_step} failed: {error}"
            # A dead server must not cost the steps since the last checkpoint, so one is saved first.
            # Broken weights would only displace a good one.
            if not weights_are_finite(self._trainer.model, self._trainer.accelerator):
                self._raise_failure()
            control.should_save = True

    def on_epoch_end(self, *args: Any, **_: Any) -> None:
        """Early stopping is decided after `on_step_end`."""
        self._raise_failure()
        if self._trainer.control.should_training_stop:
            self.on_step_end(*args)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._failure:
            self._trainer.accelerator.wait_for_everyone()  # A launcher kills all ranks when one exits.
            self._failure += f" Training can resume from checkpoint-{state.global_step} in {args.output_dir}."
        self._raise_failure()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Something else, such as `save_strategy="best"`, may have called the checkpoint off."""
        self._raise_failure()

    on_train_end = on_step_begin

    def _raise_failure(self) -> None:
        if self._failure:
            raise MartingaleError(self._failure) from None

    def _check_setup(self, args: TrainingArguments) -> None:
        folder = self._records_dir
        if folder and args.push_to_hub and folder.is_relative_to(Path(args.output_dir).resolve()):
            raise MartingaleError(f"push_to_hub would upload {folder}: put records_dir outside output_dir")
        for other in self._trainer.callback_handler.callbacks:
            is_sibling = isinstance(other, MartingaleEvalCallback) and other is not self
            if is_sibling and (other._name == self._name or (folder and other._records_dir == folder)):
                raise MartingaleError("give each MartingaleEvalCallback its own name and records_dir")

    def _measure(self, state: TrainerState, control: TrainerControl) -> None:
        self._evaluated_step, start = state.global_step, time.monotonic()
        records = self._rollout.run(self._questions, self._settings)
        from_each_rank(lambda: self._keep(records, state))
        score = score_quietly(records)
        if state.is_world_process_zero and (score.n_dropped or score.slope is None):
            consequence = " There is no slope." if score.slope is None else ""
            logger.warning(
                f"{self._name}, step {state.global_step}: of {len(records):,} rollouts, "
                f"{describe_drops(score.dropped_by_cause)}.{consequence}"
            )
        logs = score_logs(score, "ci_low", "ci_high", "p_value", "n_dropped", "dropped_share")
        logs["runtime"] = round(time.monotonic() - start, 2)

        # TRL's own `log` would flush its running training means into this entry, and any `log` cancels
        # the entry that the step is about to get.
        should_log = control.should_log
        Trainer.log(self._trainer, {f"eval_{self._name}/{name}": value for name, value in logs.items()})
        control.should_log = should_log

    def _keep(self, records: list[Record], state: TrainerState) -> list[None]:
        if self._records_dir and state.is_world_process_zero:
            write_records(self._records_dir / f"step-{state.global_step}.jsonl", records)
        return []
