"""RLOO with both rewards: python examples/rloo.py MODEL QUESTIONS.jsonl OUTPUT_DIR [TRL's flags]"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from trl import RLOOConfig, RLOOTrainer, TrlParser

from martingale_trl import BrierReward, MartingaleReward

TEMPLATE = (
    '{question}\n\nFirst state your probability of yes as "P = X". '
    'Then reason, and end with the line "Final answer: P = X".'
)

model, questions, output_dir, *flags = sys.argv[1:]
parser = TrlParser(RLOOConfig)
# The martingale reward is far smaller than the Brier reward, and than the KL penalty that RLOO adds to them.
parser.set_defaults(output_dir=output_dir, reward_weights=[50.0, 1.0], max_completion_length=1024)
(args,) = parser.parse_args_and_config(flags)

rows = load_dataset("json", data_files=questions, split="train")  # BrierReward reads its `outcome` column.
trainer = RLOOTrainer(
    model=model,
    args=args,
    reward_funcs=[MartingaleReward(), BrierReward()],
    train_dataset=rows.map(lambda row: {"prompt": [{"role": "user", "content": TEMPLATE.format(**row)}]}),
    peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
