"""`martingale run` and `sweep`: carry out a run's file, once or for each arm and seed."""

import logging
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from martingale_trl.cli.config_flags import add_config_arguments
from martingale_trl.cli.flags import Command
from martingale_trl.cli.output import show
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.pages import PAGE
from martingale_trl.reporting.rows import flat_rows
from martingale_trl.reporting.sweep_results import sweep_table
from martingale_trl.runs.publishing.hub import push_run
from martingale_trl.runs.publishing.run_report import run_table
from martingale_trl.runs.rounds import run_rounds
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.setup.dry_run import TOKENS_PER_SECOND, dry_run
from martingale_trl.runs.setup.preflight import Prepared, prepare
from martingale_trl.runs.storage.migration import read_folder_config
from martingale_trl.runs.sweep import prepare_sweep, read_sweep, run_sweep, summarise

logger = logging.getLogger(__name__)


def _add_run_flags(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--tokens_per_second",
        nargs=2,
        type=float,
        default=TOKENS_PER_SECOND,
        metavar=("SAMPLING", "TRAINING"),
        help="the rates over all GPUs, for a dry run's hours (default: {:g} {:g})".format(*TOKENS_PER_SECOND),
    )


def _run(args: Namespace) -> None:
    config = read_folder_config(args.config, RunConfig, args.overrides, "run")
    prepared = prepare(config)
    if args.dry_run:
        return _show_dry_run(args, [prepared])
    result = run_rounds(prepared, redo=args.redo)
    with suppress(BrokenPipeError):  # `| head` must not cancel the push.
        show(args, run_table(config.folder), result)
    if config.hub:
        logger.info(f"Pushed to {push_run(config, config.hub)}")


def _show_dry_run(args: Namespace, runs: list[Prepared]) -> None:
    plan = dry_run(runs, args.tokens_per_second)
    table = "\n".join(f"{name}: {value}" for name, value in flat_rows(plan | {"notes": None})[1:])
    show(args, "\n".join([table, "", *plan["notes"], "All checks passed. Nothing was written."]), plan)


def _sweep(args: Namespace) -> None:
    sweep = read_sweep(args.config, args.overrides)
    if args.dry_run:
        return _show_dry_run(args, list(prepare_sweep(sweep).values()))
    result = run_sweep(sweep, redo=args.redo)
    table = sweep_table(summarise(sweep.folder, result))
    show(args, f"{table}\n\nReport: {sweep.folder.report / PAGE}", result)
    if failed := sum(run["error"] is not None for run in result["runs"]):
        raise MartingaleError(
            f"{failed} of {len(result['runs'])} runs failed. Run again to retry only those."
        )


RUN = Command(_add_run_flags, _run)
SWEEP = Command(_add_run_flags, _sweep)
