"""One training pass on stored rollouts.

accelerate launch recipes/martingale.py --config recipes/smollm2-135m/lora.yaml --dataset_name rollouts.jsonl
"""

from martingale_trl.errors import exit_on_error
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.training.recipe import build_trainer, parse_recipe


def main() -> None:
    recipe = parse_recipe()
    args = recipe.training
    if args.device.type == "cpu":
        keep_freed_memory()
    trainer = build_trainer(recipe)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_state()
    trainer.create_model_card()
    trainer.save_model()  # With --push_to_hub, this uploads it too.
    trainer.end()


if __name__ == "__main__":
    with exit_on_error():
        main()
