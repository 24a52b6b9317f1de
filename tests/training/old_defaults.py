"""Trainings that leave unset what has a new default. Run under 0.2.0, this made old_defaults.zip."""

import shutil
from pathlib import Path

from tests.training.guided_model import online_trainer
from tests.training.helpers import lora, make_trainer


def trainer(online, folder, **settings):
    settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"} | settings
    settings = {"learning_rate": UNSET_RATE[online], "per_device_train_batch_size": 2} | settings
    if online:
        return online_trainer(folder, max_completion_length=None, peft_config=lora(r=1), **settings)
    return make_trainer(folder, max_length=30, peft_config=lora(r=1), **settings)


UNSET_RATE = {False: None, True: None}

if __name__ == "__main__":
    UNSET_RATE = {False: 1e-6, True: 1.5e-4}  # The helpers would put in a rate of their own.
    for is_online, name in enumerate(["offline", "online"]):
        trainer(bool(is_online), name).train()
        kept = Path("kept", name)
        unneeded = shutil.ignore_patterns("README.md", "tokenizer*", "*.jinja", "training_args.bin")
        shutil.copytree(f"{name}/checkpoint-1", kept / "checkpoint-1", ignore=unneeded)
        shutil.copy(f"{name}/checkpoint-3/adapter_model.safetensors", kept / "end.safetensors")
    shutil.make_archive("old_defaults", "zip", "kept")
