"""Plant a bias: supervised fine-tuning of a LoRA adapter on targets, and merging it into the weights."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.data.records import describe_drops
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.plant.config import FineTuning
from martingale_trl.experiments.plant.example_tokens import encode_examples
from martingale_trl.experiments.plant.examples import Example
from martingale_trl.extras import require_extra
from martingale_trl.hardware import fastest_dtype
from martingale_trl.hub_errors import loading
from martingale_trl.training.checkpoints import last_complete_checkpoint
from martingale_trl.training.logs import use_quiet_progress
from martingale_trl.training.output_folder import hide_local_base
from martingale_trl.training.sharding import weights_are_finite

logger = logging.getLogger(__name__)


def fine_tune(
    model: str,
    examples: Sequence[Example],
    output_dir: Path,
    settings: FineTuning,
    seed: int,
    chat_template_kwargs: dict[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Train an adapter and save it in `output_dir`, going on from any whole checkpoint there.

    Under a launcher every rank calls this. The main one gets the run's counts, and the others None.
    """
    args = _sft_config(settings, output_dir, seed)
    chat = ChatTokenizer(model, chat_template_kwargs)
    encoded = encode_examples(examples, chat, settings.max_length)
    if args.should_log:
        logger.info(
            f"Training on {encoded.n_examples:,} examples; {describe_drops(encoded.dropped_by_cause)}"
        )
    with loading("the model", model):
        trainer = SFTTrainer(
            model=model,
            args=args,
            train_dataset=Dataset.from_list([asdict(row) for row in encoded.rows]),
            processing_class=chat.tokenizer,
            peft_config=LoraConfig(
                r=settings.lora_r,
                lora_alpha=settings.lora_alpha,
                lora_dropout=settings.lora_dropout,
                target_modules=settings.lora_target_modules,
                task_type="CAUSAL_LM",
            ),
        )
    use_quiet_progress(trainer)
    checkpoint = last_complete_checkpoint(output_dir)
    result = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if not result.global_step:
        raise MartingaleError("fine-tuning made no step. Give more examples, or check sft_options.")
    if not (weights_are_finite(trainer.model, trainer.accelerator) and math.isfinite(result.training_loss)):
        raise MartingaleError(
            "fine-tuning diverged: its loss or a weight is not finite. Lower learning_rate."
        )
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():  # So that a shared adapter names none of this machine's folders.
        hide_local_base(output_dir)
        (output_dir / "training_args.bin").unlink(missing_ok=True)
    trainer.accelerator.wait_for_everyone()
    summary = encoded.counts() | {"steps": result.global_step, "dtype": args.model_init_kwargs["dtype"]}
    return summary if trainer.is_world_process_zero() else None


def merge_adapter(model: str, adapter: Path, folder: Path, dtype: str) -> None:
    """Write `model` with the adapter in its weights.

    A bias must be merged before martingale training, whose KL term pulls toward the model with its adapter
    off: it would remove an unmerged bias on its own, and fake a success. Merging needs whole weights, so it
    runs on the CPU in one process, after any ZeRO ranks have ended.
    """
    with loading("the model", model):
        base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    merged = PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
    merged.save_pretrained(folder)
    AutoTokenizer.from_pretrained(adapter).save_pretrained(folder)


def check_sft_options(settings: FineTuning) -> None:
    """By name only: building the config would insist on the hardware that it is meant for."""
    if unknown := sorted(settings.sft_options.keys() - {setting.name for setting in fields(SFTConfig)}):
        raise MartingaleError(f"sft_options: SFTConfig has no {', '.join(unknown)}. Check the spelling.")
    if "wandb" in (settings.sft_options.get("report_to") or ()):
        require_extra("wandb", needed_by="sft_options.report_to")


def _sft_config(settings: FineTuning, output_dir: Path, seed: int) -> SFTConfig:
    check_sft_options(settings)
    options = settings.sft_options
    has_gpu = torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")
    dtype = settings.dtype or fastest_dtype(options.get("use_cpu", not has_gpu))
    ours = {
        "bf16": dtype == "bfloat16",
        "use_cpu": not (has_gpu or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")),
        "logging_nan_inf_filter": False,
        "save_steps": 100,
        "save_total_limit": 2,
    }
    loaded_as = {"model_init_kwargs": options.get("model_init_kwargs", {}) | {"dtype": dtype}}
    try:
        return SFTConfig(
            output_dir=str(output_dir),
            learning_rate=settings.learning_rate,
            warmup_steps=settings.warmup_steps,
            num_train_epochs=settings.num_train_epochs,
            per_device_train_batch_size=settings.per_device_train_batch_size,
            gradient_accumulation_steps=settings.gradient_accumulation_steps,
            activation_checkpointing=settings.activation_checkpointing,
            max_length=None,  # Long rows are dropped, never cut.
            seed=seed,
            **ours | options | loaded_as,
        )
    except (TypeError, ValueError) as error:
        raise MartingaleError(f"training: {error}") from None
