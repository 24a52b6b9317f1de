"""Which checkpoints are safe to write and to resume from."""

import json
import logging
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from martingale_trl.errors import MartingaleError
from martingale_trl.training.config import MartingaleConfig

logger = logging.getLogger(__name__)

_STATE = "trainer_state.json"


def is_complete(checkpoint: Path) -> bool:
    """The trainer writes its state last, so a readable one vouches for the files before it."""
    try:
        json.loads((checkpoint / _STATE).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    return True


def mark_incomplete(checkpoint: Path) -> None:
    """Before a save, in case an earlier run left a checkpoint of the same step."""
    (checkpoint / _STATE).unlink(missing_ok=True)


def last_complete_checkpoint(output_dir: Path) -> Path | None:
    folders = [path for path in output_dir.glob("checkpoint-*") if path.name.partition("-")[2].isdigit()]
    for folder in sorted(folders, key=lambda path: int(path.name.partition("-")[2]), reverse=True):
        if is_complete(folder):
            return folder
        logger.warning(f"Skipping {folder}: it was only partly saved.")
    return None


def checkpoint_to_resume(requested: str | Path | bool, output_dir: Path) -> Path:
    if isinstance(requested, bool):
        if (last := last_complete_checkpoint(output_dir)) is None:
            raise MartingaleError(f"{output_dir} has no complete checkpoint. Start without resuming.")
        return last
    if not is_complete(Path(requested)):
        raise MartingaleError(f"{requested} is missing or only partly saved. Resume from an earlier one.")
    return Path(requested)


def weights_are_finite(model: nn.Module, accelerator: Accelerator) -> bool:
    """Of the trained weights. Under ZeRO-3 every rank must call it, as each holds a shard."""
    broken = torch.zeros((), device=accelerator.device)
    for weight in model.parameters():
        if weight.requires_grad:
            broken += (~getattr(weight, "ds_tensor", weight).isfinite()).any().to(broken.device)
    if any(hasattr(weight, "ds_tensor") for weight in model.parameters()):
        broken = accelerator.reduce(broken, "sum")
    return not broken.item()


def divergence_error(what: str, steps: int, args: MartingaleConfig) -> MartingaleError:
    last = last_complete_checkpoint(Path(args.output_dir))
    kept = f"The last good checkpoint is {last}." if last else "No checkpoint had been saved."
    return MartingaleError(
        f"{what} after {steps} steps, so training stopped. {kept} "
        "Lower learning_rate or reward_scale, or use bf16 in place of fp16."
    )
