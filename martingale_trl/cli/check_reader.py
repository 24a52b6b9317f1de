"""`martingale check_reader --readout judge --judge_model MODEL`"""

import logging
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from martingale_trl.cli.output import show
from martingale_trl.cli.sampling_flags import add_reader_flags, build_reader
from martingale_trl.evals.reader_check import DEFAULT_QUESTIONS, ReaderCheck, check_reader
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.reporting.rows import interval, number
from martingale_trl.reporting.tables import align

logger = logging.getLogger(__name__)

_LABELS = {"slope": "Slope of a true Bayesian", "swap_gap": "Gap between the two options"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max_questions",
        type=int,
        default=DEFAULT_QUESTIONS,
        metavar="N",
        help="how many questions, each with four traces (default: %(default)s)",
    )
    parser.add_argument("--output", metavar="FILE", help="keep the readings (.jsonl); run again to resume")
    add_reader_flags(parser, default="judge")


def run(args: Namespace) -> None:
    keep_freed_memory()
    check = check_reader(build_reader(args), args.max_questions, args.output)
    for warning in check.warnings:
        logger.warning(warning)
    show(args, f"{_table(check)}\n\n{check.finding}", asdict(check))


def _table(check: ReaderCheck) -> str:
    rows = [["", "Value", "95% interval"]]
    for name, figure in check.figures.items():
        label = _LABELS.get(name, name.replace("_", ", ").capitalize())
        rows.append([label, number(figure.value, "+z.3f"), interval(figure.ci_low, figure.ci_high)])
    counts = {"Traces": check.n_traces, "Unreadable": sum(check.dropped_by_cause.values())}
    counts |= {f"  {cause}": count for cause, count in check.dropped_by_cause.items()}
    return align(rows + [[label, f"{count:,}", ""] for label, count in counts.items()])
