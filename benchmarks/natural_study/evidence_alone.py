"""Can the 360M learn to use evidence at all: python -m benchmarks.natural_study.evidence_alone

It trains on the exact beliefs of 500 questions with evidence and nothing else, and measures on 100 others.
"""

from tempfile import TemporaryDirectory

from peft import LoraConfig

from benchmarks.natural_study.cell import EXACT, MEASURED_WITH, Cell
from martingale_trl import OnlineMartingaleConfig, OnlineMartingaleTrainer, measure
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.hardware import keep_freed_memory, use_one_gpu


def main() -> None:
    use_one_gpu()
    keep_freed_memory()
    questions = builtin_questions("evidence_train")
    with TemporaryDirectory() as folder:
        args = OnlineMartingaleConfig(
            output_dir=folder,
            objectives={"exact_loss": 10},
            max_completion_length=16,
            steps_per_generation=8,
            readout_settings={"swap_options": False},
        )
        trainer = OnlineMartingaleTrainer(
            model=Cell("360M", EXACT).model,
            args=args,
            train_dataset=questions[:500],
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        )
        trainer.train()
    how = MEASURED_WITH | {"tokenizer": trainer.processing_class, "branches": ("own",)}
    print(measure(trainer.model, questions[500:], **how))


if __name__ == "__main__":
    main()
