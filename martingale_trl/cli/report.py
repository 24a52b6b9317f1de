"""`martingale report RUN [AFTER]`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from martingale_trl.cli.output import show
from martingale_trl.data.record_files import read_records
from martingale_trl.reporting.report import write_report
from martingale_trl.reporting.training_curves import read_curves
from martingale_trl.runs.folder import RunFolder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run folder, or a file of beliefs")
    parser.add_argument("after", metavar="AFTER", nargs="?", help="a second file, to compare with the first")
    parser.add_argument("--split", help="which split of a data set to read")
    parser.add_argument(
        "--output_dir",
        metavar="FOLDER",
        type=Path,
        default=Path("report"),
        help="where report.html and its PNGs go (default: %(default)s)",
    )


def run(args: Namespace) -> None:
    sources, curves = [args.source] if args.after is None else [args.source, args.after], None
    folder = RunFolder(Path(args.source))
    if args.after is None and (folder.before.is_file() or folder.after.is_file()):
        sources = [str(folder.before), str(folder.after)]
        curves = read_curves(folder.trainer_state) if folder.trainer_state.is_file() else None
    runs = [read_records(source, split=args.split) for source in sources]
    report = write_report(args.output_dir, *runs, curves=curves, sources=sources)
    show(args, f"Verdict: {report.verdict}. {report.explanation}\nWrote {report.page}", report.to_dict())
