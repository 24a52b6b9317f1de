"""`martingale rollout`, `reread` and `check_reader`: traces to beliefs."""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from martingale_trl.cli.flags import Command, add_file_group, add_flags
from martingale_trl.cli.output import show
from martingale_trl.cli.sampling_flags import (
    add_measuring_flags,
    add_output_flag,
    add_reader_flags,
    build_reader,
    measuring_flags,
    print_score,
)
from martingale_trl.data.file_format import FileFormat
from martingale_trl.data.record_files import read_traces
from martingale_trl.elicitation.rollout import add_second_prior, reread
from martingale_trl.evals.reader_check import DEFAULT_QUESTIONS, ReaderCheck, check_reader
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.measuring import sample_records
from martingale_trl.reporting.rows import interval, number
from martingale_trl.reporting.tables import align

logger = logging.getLogger(__name__)

_LABELS = {"slope": "Slope of a true Bayesian", "swap_gap": "Gap between the two options"}


def _add_rollout_flags(parser: ArgumentParser) -> None:
    parser.add_argument("questions", help="a file, a folder, a Hub data set or builtin:PART")
    add_output_flag(parser)
    add_measuring_flags(parser)


def _rollout(args: Namespace) -> None:
    keep_freed_memory()
    settings = measuring_flags(args)
    print_score(sample_records(settings.pop("model"), args.questions, args.output, **settings), args)


def _add_reread_flags(parser: ArgumentParser) -> None:
    parser.add_argument("records", help="a file of traces, such as `martingale rollout` writes")
    add_output_flag(parser)
    parser.add_argument(
        "--second_prior",
        action="store_true",
        help="keep the beliefs, and add this read-out's view of each prior, for the noise-corrected slope",
    )
    add_reader_flags(parser, default="self_report")
    add_flags(add_file_group(parser), FileFormat, without=["outcome_column"])


def _reread(args: Namespace) -> None:
    keep_freed_memory()
    records = read_traces(args.records, split=args.split, encoding=args.encoding)
    read = add_second_prior if args.second_prior else reread
    records = read(records, args.output, readout=build_reader(args))
    print_score(records, args)


def _add_check_reader_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max_questions",
        type=int,
        default=DEFAULT_QUESTIONS,
        metavar="N",
        help="how many questions, each with four traces (default: %(default)s)",
    )
    parser.add_argument("--output", metavar="FILE", help="keep the readings (.jsonl); run again to resume")
    add_reader_flags(parser, default="judge")


def _check_reader(args: Namespace) -> None:
    keep_freed_memory()
    check = check_reader(build_reader(args), args.max_questions, args.output)
    for warning in check.warnings:
        logger.warning(warning)
    show(args, f"{_check_table(check)}\n\n{check.finding}", asdict(check))


def _check_table(check: ReaderCheck) -> str:
    rows = [["", "Value", "95% interval"]]
    for name, figure in check.figures.items():
        label = _LABELS.get(name, name.replace("_", ", ").capitalize())
        rows.append([label, number(figure.value, "+z.3f"), interval(figure.ci_low, figure.ci_high)])
    counts = {"Traces": check.n_traces, "Unreadable": sum(check.dropped_by_cause.values())}
    counts |= {f"  {cause}": count for cause, count in check.dropped_by_cause.items()}
    return align(rows + [[label, f"{count:,}", ""] for label, count in counts.items()])


ROLLOUT = Command(_add_rollout_flags, _rollout)
REREAD = Command(_add_reread_flags, _reread)
CHECK_READER = Command(_add_check_reader_flags, _check_reader)
