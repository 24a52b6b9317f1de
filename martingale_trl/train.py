"""The training recipes, for any launcher. As a module, it trains one round on stored rollouts.

accelerate launch --module martingale_trl.train --config X.yaml --dataset_name rollouts.jsonl
"""

import os

from martingale_trl.errors import exit_on_error, show_our_messages
from martingale_trl.hardware import keep_freed_memory, use_one_gpu

__all__ = ["main"]


def main(online: bool = False) -> None:
    """Reads the command line. Bad input ends the process with one message."""
    if "LOCAL_RANK" not in os.environ:
        use_one_gpu()
    show_our_messages()
    with exit_on_error():
        # These may start CUDA.
        from martingale_trl.training.output_folder import refuse_to_replace
        from martingale_trl.training.recipe import build_trainer, parse_recipe
        from martingale_trl.training.trainer import as_requested

        recipe = parse_recipe(online=online)
        args = recipe.training
        if args.device.type == "cpu":
            keep_freed_memory()
        if not as_requested(args.resume_from_checkpoint):
            refuse_to_replace(args)  # Before any weights load.
        trainer = build_trainer(recipe)
        with trainer.output_folder.held():
            trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
            trainer.save_state()
            trainer.create_model_card()
            trainer.save_model()  # With --push_to_hub, this uploads it too.
        trainer.end()


if __name__ == "__main__":
    main()
