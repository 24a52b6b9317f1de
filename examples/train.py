"""Train a LoRA adapter on guided rollouts: python examples/train.py MODEL ROLLOUTS.jsonl OUTPUT_DIR"""

import sys

from datasets import load_dataset
from peft import LoraConfig

from martingale_trl import MartingaleConfig, MartingaleTrainer

model, rollouts, output_dir = sys.argv[1:]
trainer = MartingaleTrainer(
    model=model,
    args=MartingaleConfig(output_dir=output_dir),
    train_dataset=load_dataset("json", data_files=rollouts, split="train"),
    peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
