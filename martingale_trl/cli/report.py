"""`martingale report RUN [FILE...]`"""

import pkgutil
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from martingale_trl.cli.belief_flags import add_belief_flags, sources_from
from martingale_trl.cli.output import show
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.pages import PAGE
from martingale_trl.reporting.report import contents_of
from martingale_trl.reporting.sources import measured_together
from martingale_trl.runs.storage.folder import RECORDS, RunFolder

# By the command in a folder's manifest: a function from the `RunFolder` and an output folder to a `Report`.
_PAGES = {
    "demo": "martingale_trl.experiments.demo:write_demo_report",
    "demo --natural": "martingale_trl.experiments.natural_demo:write_natural_demo_report",
    "run": "martingale_trl.runs.publishing.run_report:write_run_report",
    "sweep": "martingale_trl.runs.sweep:write_sweep_report",
    "distill": "martingale_trl.experiments.plant.report:write_distill_report",
    "simulate": "martingale_trl.experiments.simulate.stages:write_study_report",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="RUN", help="the folder of a run or a measurement, or a file of beliefs"
    )
    parser.add_argument(
        "others",
        metavar="FILE",
        nargs="*",
        default=None,
        help="a second file is compared with the first; more give one table and a forest plot",
    )
    parser.add_argument(
        "--output_dir",
        metavar="FOLDER",
        type=Path,
        default=Path("report"),
        help="where report.html and its PNGs go (default: %(default)s)",
    )
    parser.add_argument(
        "--figure_format", choices=["pdf", "svg"], help="write each figure in this format too"
    )
    add_belief_flags(parser)
    parser.add_argument(
        "--side_by_side", action="store_true", help="show two files as several are, without comparing them"
    )


def run(args: Namespace) -> None:
    folder = RunFolder(Path(args.source))
    command = None if args.others else folder.command
    if command is None:
        models = [] if args.others else measured_together(args.source)
        sources = sources_from(args, models or [args.source, *(args.others or ())])
        contents = contents_of(sources, by=args.by or (), side_by_side=args.side_by_side or bool(models))
        report = contents.write(args.output_dir / PAGE)
    elif command not in _PAGES:
        raise MartingaleError(f"`martingale {command}` has no page. Name one or more files of beliefs.")
    elif args.by:
        raise MartingaleError(f"--by needs files of beliefs. Name the {RECORDS} files in {folder.path}.")
    else:
        report = pkgutil.resolve_name(_PAGES[command])(folder, args.output_dir)
    if args.figure_format:
        report = replace(report, pictures=(*report.pictures, *report.save_figures(args.figure_format)))
    summary = f"Verdict: {report.verdict}. {report.explanation}" if report.explanation else report.table
    show(args, f"{summary}\nWrote {report.page}", report.to_dict())
