"""GRPO with the martingale reward: python examples/grpo.py MODEL QUESTIONS.jsonl OUTPUT_DIR [TRL's flags]"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer, TrlParser

from martingale_trl import MartingaleEvalCallback, MartingaleReward

TEMPLATE = (
    '{question}\n\nFirst state your probability of yes as "P = X". '
    'Then reason, and end with the line "Final answer: P = X".'
)

model, questions, output_dir, *flags = sys.argv[1:]
parser = TrlParser(GRPOConfig)
parser.set_defaults(output_dir=output_dir, scale_rewards="batch", max_completion_length=1024)
(args,) = parser.parse_args_and_config(flags)

rows = load_dataset("json", data_files=questions, split="train").train_test_split(0.2, seed=0)
trainer = GRPOTrainer(
    model=model,
    args=args,
    reward_funcs=MartingaleReward(),
    train_dataset=rows["train"].map(
        lambda row: {"prompt": [{"role": "user", "content": TEMPLATE.format(**row)}]}
    ),
    peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"),
)
# The slope depends on how the model is sampled, so it is measured as it is trained.
sampling = {
    "temperature": args.temperature,
    "top_p": args.top_p,
    "max_new_tokens": args.max_completion_length,
}
trainer.add_callback(
    MartingaleEvalCallback(
        trainer, rows["test"], readout="self_report", eval_steps=50, template=TEMPLATE, **sampling
    )
)
trainer.train()
trainer.save_model()
