"""`martingale demo`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from martingale_trl.cli.config_flags import add_redo_argument
from martingale_trl.cli.flags import add_flags, from_flags
from martingale_trl.cli.output import show
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.experiments.demo import DemoFolder, DemoSettings, run_demo, split_questions
from martingale_trl.experiments.natural_demo import NaturalDemoSettings, run_natural_demo
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.runs.publishing.run_report import run_table

_PLANTED = "The bias was planted by fine-tuning: these figures say nothing about the original model."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--natural",
        action="store_true",
        help="train away an untouched model's own anchoring, and plant no bias",
    )
    parser.add_argument("--questions", metavar="FILE", help="your questions, in place of the demo's own")
    parser.add_argument(
        "--output_dir",
        metavar="FOLDER",
        type=Path,
        default="martingale-demo",
        help="for all results; run again to resume (default: %(default)s)",
    )
    parser.add_argument(
        "--seed", metavar="N", type=int, default=0, help="the demo's seed (default: %(default)s)"
    )
    add_redo_argument(parser)
    add_flags(parser.add_argument_group("reading a file"), QuestionFormat)


def run(args: Namespace) -> None:
    folder, settings = DemoFolder(args.output_dir.expanduser()), DemoSettings(seed=args.seed)
    file_format = from_flags(args, QuestionFormat)
    if args.natural:
        keep_freed_memory()
        parts = None if args.questions is None else split_questions(settings, args.questions, file_format)
        comparison, page = run_natural_demo(
            folder, NaturalDemoSettings(seed=args.seed), parts, redo=args.redo
        )
        return show(
            args, f"{comparison!r}\n\nReport: {page}", comparison.to_dict() | {"bias_was_planted": False}
        )
    result = run_demo(folder, settings, args.questions, redo=args.redo, file_format=file_format)
    table = f"{run_table(folder.run)}\nPlot: {folder.update_plot}\n\n{_PLANTED}"
    show(args, table, result["test"] | {"bias_was_planted": True, "plot": str(folder.update_plot)})
