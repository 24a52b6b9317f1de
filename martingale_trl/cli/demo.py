"""`martingale demo`"""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from pathlib import Path

from martingale_trl.cli.config_flags import add_redo_argument
from martingale_trl.cli.flags import add_flags, from_flags
from martingale_trl.cli.output import show
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.demo import DemoFolder, DemoSettings, run_demo, split_questions
from martingale_trl.experiments.natural_demo import NaturalDemoSettings, run_natural_demo
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.runs.publishing.run_report import run_table

_PLANTED = "The bias was planted by fine-tuning: these figures say nothing about the original model."
_TOO_SMALL = (
    "This model is too small to read a passage, so it can only learn to ignore its first estimate. "
    "To train one that holds under pressure and follows evidence, see docs/training.md."
)


@dataclass(frozen=True)
class DemoChoices:
    natural: bool = field(
        default=False,
        metadata={"help": "train away an untouched model's own bias, as a new demo does by default"},
    )
    planted: bool = field(
        default=False, metadata={"help": "plant a bias in the model first, and train that away"}
    )
    questions: str | None = field(
        default=None, metadata={"help": "a file of questions, in place of the demo's own"}
    )
    output_dir: str = field(
        default="martingale-demo", metadata={"help": "the folder for all results; run again to resume"}
    )
    seed: int = field(default=0, metadata={"help": "the demo's seed"})

    def __post_init__(self) -> None:
        if self.natural and self.planted:
            raise MartingaleError("give --natural or --planted, and not both.")


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, DemoChoices)
    add_redo_argument(parser)
    add_flags(parser.add_argument_group("reading a file"), QuestionFormat)


def run(args: Namespace) -> None:
    choices, file_format = from_flags(args, DemoChoices), from_flags(args, QuestionFormat)
    folder, settings = DemoFolder(Path(choices.output_dir).expanduser()), DemoSettings(seed=choices.seed)
    resumes_planted = folder.command == "demo" and not choices.natural
    if choices.planted or resumes_planted:
        result = run_demo(
            folder, settings, split_questions(settings, choices.questions, file_format), redo=args.redo
        )
        table = f"{run_table(folder.run)}\nPlot: {folder.update_plot}\n\n{_PLANTED}"
        return show(args, table, result["test"] | {"bias_was_planted": True, "plot": str(folder.update_plot)})
    keep_freed_memory()
    parts = None if choices.questions is None else split_questions(settings, choices.questions, file_format)
    comparison, page = run_natural_demo(folder, NaturalDemoSettings(seed=choices.seed), parts, redo=args.redo)
    text = f"{comparison!r}\n\nReport: {page}\n\n{_TOO_SMALL}"
    show(args, text, comparison.to_dict() | {"bias_was_planted": False})
