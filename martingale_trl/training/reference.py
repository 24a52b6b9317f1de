"""Log-probs of the frozen models that the loss compares the policy with.

Both trainers compute them ahead, for a round or for a generation batch, and store them under each row's
content. So they meet their own row however it is shuffled, no frozen model stays in memory, and KL and PPO
share one forward pass wherever their models coincide.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from numpy.typing import NDArray
from peft import PeftConfig
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import BitsAndBytesConfig

from martingale_trl.errors import MartingaleError
from martingale_trl.training import sharding
from martingale_trl.training.batches import MicroBatch, Schedule
from martingale_trl.training.checkpoints import FORMAT_VERSION
from martingale_trl.training.config import MartingaleConfig, PolicyConfig, loss_settings
from martingale_trl.training.dataset import PreparedDataset
from martingale_trl.training.logprobs import TokenScorer
from martingale_trl.training.models import (
    Model,
    adapter_off,
    adapter_off_is_base,
    evaluating,
    load_model,
)
from martingale_trl.training.tokenization import TokenizedRecord

logger = logging.getLogger(__name__)

Source = Literal["start", "adapter_off", "ref_model"]
_Scorer = Callable[[Sequence[TokenizedRecord]], tuple[Sequence[Tensor], Sequence[Tensor]]]

FILE_NAME = "anchor_logps.safetensors"  # as in the checkpoints of every release


def _key(source: Source, row: TokenizedRecord, of_slots: bool = False) -> str:
    return f"{source}/{row.key}{'/slots' if of_slots else ''}"


class ReferenceLogprobs:
    _keeps_slots = False

    def __init__(
        self,
        args: PolicyConfig,
        ref_model: str | Model | None = None,
        quantization: BitsAndBytesConfig | None = None,
    ) -> None:
        self._args, self._ref_model, self._quantization = args, ref_model, quantization
        self._logps: dict[str, NDArray[np.float32]] = {}

    def score(
        self,
        source: Source,
        passes: Sequence[Sequence[TokenizedRecord]],
        model: nn.Module,
        scorer: TokenScorer,
        accelerator: Accelerator,
        shows_progress: bool = False,
    ) -> None:
        """Every rank must call it, with the rows of the same number of forward passes."""
        found = []
        with torch.no_grad(), self._scorer_for(source, model, scorer, accelerator) as score:
            for rows in tqdm(passes, desc="Reference log-probs", disable=not shows_progress):
                for row, logps, slots in zip(rows, *score(rows), strict=True):
                    found.append((_key(source, row), logps.cpu().numpy()))
                    if row.slots and self._keeps_slots:
                        found.append((_key(source, row, of_slots=True), slots.cpu().numpy()))
        # Every rank keeps every row: the next epoch splits them anew.
        self._logps = dict(gather_object(found)) | self._logps

    def of(self, source: Source, row: TokenizedRecord, of_slots: bool = False) -> Tensor:
        return torch.tensor(self._logps[_key(source, row, of_slots)], device=self._args.device)

    @contextmanager
    def _scorer_for(
        self, source: Source, model: nn.Module, scorer: TokenScorer, accelerator: Accelerator
    ) -> Iterator[_Scorer]:
        if source == "ref_model":
            with accelerator.autocast(), self._ref_model_scorer(scorer.number_ids, accelerator) as score:
                yield score
            return
        bare = accelerator.unwrap_model(model)
        with evaluating(model), adapter_off(bare) if source == "adapter_off" else nullcontext():
            yield partial(scorer.with_slots, model)

    @contextmanager
    def _ref_model_scorer(self, number_ids: list[int], accelerator: Accelerator) -> Iterator[_Scorer]:
        """A model given by name is loaded for this pass only. An object goes back where it was."""
        reference: Model = self._ref_model
        if is_ours := isinstance(reference, str):
            reference = load_model(reference, self._args, self._quantization, frozen=True)
        scorer, home = TokenScorer(reference, self._args, number_ids), reference.device
        if sharding.shards_weights(self._args):
            with sharding.sharded_like_the_policy(reference, accelerator) as sharded:
                yield partial(scorer.with_slots, sharded)
        elif getattr(reference, "hf_device_map", None):
            yield partial(scorer.with_slots, reference.eval())
        else:
            yield partial(scorer.with_slots, reference.to(self._args.device).eval())
            if not is_ours:
                reference.to(home)


class RoundReferences(ReferenceLogprobs):
    """Which frozen models `MartingaleTrainer` needs, for which rows, and their place in a checkpoint."""

    _keeps_slots = True

    def __init__(
        self,
        model: str | Model,
        args: MartingaleConfig,
        adapter: PeftConfig | None,
        adapter_is_new: bool,
        ref_model: str | Model | None,
        quantization: BitsAndBytesConfig | None,
    ) -> None:
        super().__init__(args, ref_model, quantization)
        self._requests: list[tuple[Schedule, int | None]] = []
        self._uncovered: set[PreparedDataset] = set()
        loss = loss_settings(args)
        self._rows: str | None = None
        self.policy_has_moved = False

        # The adapter-off model stays at hand all through training, so it stands in wherever it is equal.
        adapter_is_identity = adapter_is_new and getattr(adapter, "init_lora_weights", False) is not False
        start: Source = "adapter_off" if adapter_is_identity and adapter_off_is_base(adapter) else "start"
        needs_old = loss.clip_epsilon > 0 or loss.reweights or loss.shifts_slot
        self._old: Source | None = start if needs_old else None
        self._reference: Source | None
        if loss.beta == 0:
            self._reference = None
        elif ref_model is not None:
            self._reference = "ref_model"
        elif loss.kl_reference == "start" or adapter is None or adapter_is_identity:
            self._reference = start
        elif adapter_off_is_base(adapter):
            self._reference = "adapter_off"
        else:
            raise MartingaleError(
                "this adapter changes the base weights, so turning it off does not give the base model. "
                "Pass ref_model, or use kl_reference='start'."
            )
        self._sources = sorted({source for source in (self._old, self._reference) if source is not None})

    def request(self, schedule: Schedule, steps: int | None = None) -> None:
        """Note rows to score at the next forward pass: before that, a sharded model cannot run."""
        self._requests.append((schedule, steps))

    def request_for_training(self, first_epoch: Schedule, evaluations: Sequence[Schedule]) -> None:
        needs_start = "start" in self._sources
        are_new_rows = self._rows not in (None, first_epoch.data.fingerprint)
        if self.policy_has_moved and (
            are_new_rows or (needs_start and not self._has("start", first_epoch, None))
        ):
            raise MartingaleError(
                "the rows differ from those that this round began with. Restore them, or begin a new round "
                "with these weights as the model."
            )
        self._rows = first_epoch.data.fingerprint
        if not needs_start:
            self.request(first_epoch, self._args.max_steps if self._args.max_steps > 0 else None)
            return
        # The starting policy will be gone by the first evaluation, or when a resumed run takes more steps.
        for schedule in (first_epoch, *evaluations):
            self.request(schedule)

    def score_requested(self, model: nn.Module, scorer: TokenScorer, accelerator: Accelerator) -> None:
        while self._requests:
            schedule, steps = self._requests.pop(0)
            for source in self._sources:
                if self._has(source, schedule, steps):
                    continue
                if source == "start" and self.policy_has_moved:
                    self._uncovered.add(schedule.data)
                    logger.warning(
                        "These rows were not scored before training began, so their loss and KL cannot be "
                        "computed. Give them to the trainer as eval_dataset from the start."
                    )
                    continue
                passes = [batch.rows for batch in schedule.micro_batches(steps)]
                self.score(source, passes, model, scorer, accelerator, self._args.shows_progress)
                if source == "ref_model":  # A patched model refers to itself, so only a collection frees it.
                    clear_device_cache(garbage_collection=True)

    def cover(self, data: PreparedDataset) -> bool:
        return data not in self._uncovered

    def lookup(
        self, batch: MicroBatch, of_slots: bool = False
    ) -> tuple[list[Tensor] | None, list[Tensor] | None]:
        """The rows' old log-probs and their reference log-probs; None where the loss has no use for them."""

        def logps_of(source: Source | None) -> list[Tensor] | None:
            if source is None or not self.cover(batch.data):
                return None
            return [self.of(source, row, of_slots) for row in batch.rows]

        return logps_of(self._old), logps_of(self._reference)

    def save(self, checkpoint: Path) -> None:
        save_file(self._logps, checkpoint / FILE_NAME, {"format_version": str(FORMAT_VERSION)})

    def load(self, checkpoint: Path) -> None:
        with safe_open(checkpoint / FILE_NAME, "numpy") as file:
            self._logps = {key: file.get_tensor(key) for key in file.offset_keys()}
        self.policy_has_moved = True

    def _has(self, source: Source, schedule: Schedule, steps: int | None) -> bool:
        rows = schedule.data.rows
        return all(_key(source, rows[i]) in self._logps for step in schedule.steps[:steps] for i in step)
