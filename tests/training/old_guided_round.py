"""A round on guided records with no `reward_mode`. Run under 0.2.0, on the JSON of `cued_rows()`, this made
old_guided_round.zip."""

import json
import shutil
import sys
from pathlib import Path

from tests.training.helpers import lora, make_trainer

WEIGHTS = "checkpoint-%d/adapter_model.safetensors"


def trainer(folder, rows):
    rows = [row for row in rows if row["pressure"] is None]  # 0.2.0 had no chats.
    settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
    return make_trainer(folder, rows, peft_config=lora(r=1), **settings)


if __name__ == "__main__":
    trainer("round", json.loads(Path(sys.argv[1]).read_text())).train()
    unneeded = shutil.ignore_patterns("README.md", "tokenizer*", "*.jinja", "training_args.bin")
    shutil.copytree("round/checkpoint-1", "kept/checkpoint-1", ignore=unneeded)
    shutil.copy(f"round/{WEIGHTS % 3}", "kept/end.safetensors")
    shutil.make_archive("old_guided_round", "zip", "kept")
