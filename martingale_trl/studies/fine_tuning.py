"""The settings of the fine-tuning step, under TRL's names. Reading them loads no torch."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from martingale_trl.errors import MartingaleError

# Of `SFTConfig`. Each would change which tokens are learnt, or where the result goes.
_FIXED_OPTIONS = frozenset(
    ["assistant_only_loss", "chat_template_path", "completion_only_loss", "dataset_kwargs", "eos_token",
     "output_dir", "packing", "push_to_hub", "resume_from_checkpoint", "seed", "truncation_mode"]
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class FineTuning:
    lora_r: int = 32
    lora_alpha: int = 64
    lora_dropout: float = 0.0
    lora_target_modules: str | list[str] = "all-linear"
    learning_rate: float = 1e-4
    warmup_steps: int = 0
    num_train_epochs: float = 2.0
    per_device_train_batch_size: int = 4
    gradient_accumulation_steps: int = 1
    max_length: int | None = 2048
    """A longer example is dropped and counted."""
    activation_checkpointing: bool = True
    dtype: Literal["bfloat16", "float32"] | None = None
    """By default bf16 where the device has it in hardware."""
    sft_options: dict[str, Any] = field(default_factory=dict)
    """Further arguments of TRL's `SFTConfig`."""

    def __post_init__(self) -> None:
        for name in (
            "lora_r",
            "lora_alpha",
            "learning_rate",
            "num_train_epochs",
            "per_device_train_batch_size",
            "gradient_accumulation_steps",
            "max_length",
        ):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise MartingaleError(f"{name} is {value}: give more than 0")
        if not 0 <= self.lora_dropout < 1:
            raise MartingaleError(f"lora_dropout is {self.lora_dropout}: give 0 or more, and less than 1")
        for name in self.sft_options:
            if name == "hub_token":
                raise MartingaleError("sft_options may not set hub_token, which would be saved: set HF_TOKEN")
            if name in _FIXED_OPTIONS:
                raise MartingaleError(f"sft_options may not set {name}: distilling decides it")
            if name in {setting.name for setting in fields(self)}:
                raise MartingaleError(f"{name} is a setting of its own: move it out of sft_options")
