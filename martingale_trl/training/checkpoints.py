"""Which checkpoints are safe to write and to resume from, and the settings that each one stores."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from peft import PeftConfig

from martingale_trl.data.fingerprints import changed_settings
from martingale_trl.errors import MartingaleError, refuse_newer_format
from martingale_trl.training.config import PolicyConfig

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Of every file that we add to a checkpoint. Version 1 had no file of settings: see migration.py."""
_STATE, _SETTINGS = "trainer_state.json", "settings.json"

# A resumed training may change these: they set its speed, its place, or what it reports and saves.
_FREE_PREFIXES = (
    "activation_", "dataloader_", "ddp_", "do_", "eval_", "fsdp", "gradient_checkpointing", "hub_",
    "include_", "log_", "logging_", "save_", "torch_", "trackio_", "vllm_",
)  # fmt: skip
_FREE = {
    "accelerator_config", "auto_find_batch_size", "batch_eval_metrics", "bf16_full_eval", "dataset_num_proc",
    "debug", "deepspeed", "disable_tqdm", "enable_jit_checkpoint", "fp16_full_eval", "full_determinism",
    "liger_kernel_config", "local_rank", "output_dir", "overwrite_output_dir", "pad_to_multiple_of",
    "padding_free", "parallelism_config", "per_device_eval_batch_size", "prediction_loss_only", "project",
    "push_to_hub", "report_to", "restore_callback_states_from_checkpoint", "resume_from_checkpoint",
    "run_name", "sampler", "skip_memory_metrics", "tf32", "trust_remote_code", "use_cache", "use_cpu",
    "use_liger_kernel", "use_vllm", "vocab_chunk_size",
}  # fmt: skip
# Of these the trainer stores what follows from them: the global batch, the count of steps, the weights.
_STORED_BY_EFFECT = {
    "gradient_accumulation_steps", "max_steps", "model_init_kwargs", "num_train_epochs",
    "per_device_train_batch_size",
}  # fmt: skip
_NOT_OF_THE_ADAPTER = {
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
}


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


def all_checkpoints(output_dir: Path) -> list[Path]:
    """The latest first, complete or not."""
    folders = [path for path in output_dir.glob("checkpoint-*") if path.name.partition("-")[2].isdigit()]
    return sorted(folders, key=lambda path: int(path.name.partition("-")[2]), reverse=True)


def last_complete_checkpoint(
    output_dir: Path, fits: Callable[[int], bool] = lambda steps: True
) -> Path | None:
    for folder in all_checkpoints(output_dir):
        if not is_complete(folder):
            logger.warning(f"Skipping {folder}: it was only partly saved.")
        elif fits(steps_in(folder)):
            return folder
    return None


def checkpoint_to_resume(requested: str | Path | bool, output_dir: Path, fits: Callable[[int], bool]) -> Path:
    """True means the last one after whose steps training can go on, or else the last, to be refused."""
    if isinstance(requested, bool):
        last = last_complete_checkpoint(output_dir, fits)
        last = last or next(filter(is_complete, all_checkpoints(output_dir)), None)
        if last is None:
            raise MartingaleError(f"{output_dir} has no complete checkpoint. Start without resuming.")
        return last
    if not is_complete(Path(requested)):
        raise MartingaleError(f"{requested} is missing or only partly saved. Resume from an earlier one.")
    return Path(requested)


def state_of(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / _STATE).read_text(encoding="utf-8"))


def steps_in(checkpoint: Path) -> int:
    return state_of(checkpoint)["global_step"]


def config_settings(args: PolicyConfig) -> dict[str, Any]:
    """All that is not named as free, so that a new setting is compared without a word here."""
    names = {each.name for each in fields(args)} - _FREE - _STORED_BY_EFFECT
    compared = [name for name in sorted(names) if not name.startswith(_FREE_PREFIXES)]
    return {name: getattr(args, name) for name in (*compared, "save_only_model")}


def adapter_settings(adapter: PeftConfig) -> dict[str, Any]:
    return {
        f"adapter.{name}": sorted(value) if isinstance(value, set) else value
        for name, value in adapter.to_dict().items()
        if name not in _NOT_OF_THE_ADAPTER
    }


def store_settings(checkpoint: Path, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    stored = {"format_version": FORMAT_VERSION, "settings": settings, "defaults": defaults}
    (checkpoint / _SETTINGS).write_text(json.dumps(stored, indent=2, default=str), encoding="utf-8")


def stored_settings(checkpoint: Path) -> dict[str, Any] | None:
    """Its `settings`, and the `defaults` that it began under. None for a checkpoint of version 1."""
    if not (checkpoint / _SETTINGS).exists():
        return None
    stored = json.loads((checkpoint / _SETTINGS).read_text(encoding="utf-8"))
    refuse_newer_format(checkpoint, stored["format_version"], FORMAT_VERSION)
    return stored


def require_same_settings(checkpoint: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A name that only one side has is of another version of a library, or another kind of launch."""
    shared = [name for name in now if name in before]
    old, new = ({name: side[name] for name in shared} for side in (before, now))
    if changes := changed_settings(old, new):
        raise MartingaleError(
            f"the settings differ from those of {checkpoint}: {'; '.join(changes)}. Restore them, or begin a "
            "new training with its weights as the model."
        )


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
