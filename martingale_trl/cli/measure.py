"""`martingale measure MODEL...`"""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from martingale_trl.cli.output import show
from martingale_trl.cli.sampling_flags import add_measuring_flags, measuring_flags
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.measuring import DEFAULT_FOLDER, DEFAULT_PART, DEFAULT_QUESTIONS, measure, model_folders
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.reporting.pages import PAGE, check_replaceable
from martingale_trl.reporting.report import report
from martingale_trl.reporting.rows import power_sentence
from martingale_trl.reporting.tables import score_table

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        metavar="MODEL",
        nargs="+",
        help="a Hub name, a model's or adapter's folder, or a served name",
    )
    add(
        "--questions",
        metavar="FILE",
        help=f"a file, a Hub data set or builtin:PART (default: {DEFAULT_QUESTIONS} of {DEFAULT_PART})",
    )
    add(
        "--output_dir",
        metavar="FOLDER",
        type=Path,
        help="for the records and the report; run again to resume (default: measurements/MODEL)",
    )
    add_measuring_flags(parser, with_model=False)


def run(args: Namespace) -> None:
    keep_freed_memory()
    settings, folders = measuring_flags(args), model_folders(args.models, args.output_dir)
    joint_page = (args.output_dir or DEFAULT_FOLDER) / PAGE
    if len(folders) > 1:
        check_replaceable(joint_page)
    measured = {
        model: measure(model, args.questions, output_dir=to, **settings) for model, to in folders.items()
    }
    for model, measurement in measured.items():
        for warning in measurement.score.decisive_warnings:
            logger.warning(f"{model}: {warning}" if len(measured) > 1 else warning)
    if len(measured) == 1:
        [model] = measured
        score = measured[model].score
        notes = filter(None, [score.finding, power_sentence(score), f"Report: {folders[model] / PAGE}"])
        return show(args, "\n".join([score_table({model: score}, brief=True), "", *notes]), score.to_dict())
    named_runs = [Measurement(each.records, model) for model, each in measured.items()]
    several = report(*named_runs, path=joint_page, side_by_side=True)
    show(args, repr(several), {model: each.score.to_dict() for model, each in measured.items()})
