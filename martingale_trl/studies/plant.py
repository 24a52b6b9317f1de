"""Plant a bias by supervised fine-tuning, and merge it into the weights."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from martingale_trl.data.records import Message
from martingale_trl.hardware import fastest_dtype
from martingale_trl.training.progress import use_quiet_progress


def plant_bias(model: str, examples: Sequence[tuple[list[Message], str]], folder: Path, seed: int) -> None:
    """Fine-tune `model` on the targets of `(prompt, target)` pairs. `folder` appears only when complete.

    The adapter is merged because the trainer's KL term pulls toward the model with its adapter off:
    it would remove an unmerged bias on its own, and fake a success.
    """
    rows = [
        {"prompt": prompt, "completion": [{"role": "assistant", "content": target}]}
        for prompt, target in examples
    ]
    dtype = fastest_dtype()
    with TemporaryDirectory(dir=folder.parent) as scratch:
        trainer = SFTTrainer(
            model=model,
            args=SFTConfig(
                output_dir=scratch,
                model_init_kwargs={"dtype": dtype},
                bf16=dtype == "bfloat16",
                use_cpu=not torch.cuda.is_available(),
                learning_rate=1e-3,
                warmup_steps=4,
                num_train_epochs=1,
                per_device_train_batch_size=8,
                train_sampling_strategy="group_by_length",
                activation_checkpointing=False,
                max_length=None,
                save_strategy="no",
                seed=seed,
            ),
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        use_quiet_progress(trainer)
        trainer.train()
        merged = Path(scratch) / "merged"
        trainer.model.merge_and_unload().save_pretrained(merged)
        trainer.processing_class.save_pretrained(merged)
        merged.rename(folder)
