"""Which checkpoints are safe to write and to resume from."""

import json
import logging
from pathlib import Path

from martingale_trl.errors import MartingaleError
from martingale_trl.training.config import PolicyConfig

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


def steps_in(checkpoint: Path) -> int:
    return json.loads((checkpoint / _STATE).read_text(encoding="utf-8"))["global_step"]


def divergence_error(what: str, steps: int, args: PolicyConfig) -> MartingaleError:
    return MartingaleError(
        f"{what} after {steps} steps, so training stopped. {_what_is_kept(args)} "
        "Lower learning_rate or reward_scale, or use bf16 in place of fp16."
    )


def stopping_error(cause: str, steps: int, args: PolicyConfig) -> MartingaleError:
    return MartingaleError(
        f"{cause.rstrip('.')}. Training stopped after {steps} steps. {_what_is_kept(args)}"
    )


def _what_is_kept(args: PolicyConfig) -> str:
    last = last_complete_checkpoint(Path(args.output_dir))
    return f"The last good checkpoint is {last}." if last else "No checkpoint had been saved."
