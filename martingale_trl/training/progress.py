"""A training progress bar that leaves standard output to the command's result."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer


class _QuietProgress(ProgressCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=logs["loss"])


def use_quiet_progress(trainer: Trainer) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(_QuietProgress())
