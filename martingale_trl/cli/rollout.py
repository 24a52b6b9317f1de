"""`martingale rollout`: `measure` without the report."""

from argparse import ArgumentParser, Namespace

from martingale_trl.cli.sampling_flags import (
    add_measuring_flags,
    add_output_flag,
    measuring_flags,
    print_score,
)
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.measuring import sample_records


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("questions", help="a file, a folder, a Hub data set or builtin:PART")
    add_output_flag(parser)
    add_measuring_flags(parser)


def run(args: Namespace) -> None:
    keep_freed_memory()
    settings = measuring_flags(args)
    print_score(sample_records(settings.pop("model"), args.questions, args.output, **settings), args)
