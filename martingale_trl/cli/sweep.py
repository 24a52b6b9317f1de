"""`martingale sweep X.yaml`"""

from argparse import Namespace

from martingale_trl.cli import run as run_command
from martingale_trl.cli.output import show
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.pages import PAGE
from martingale_trl.reporting.sweep_results import sweep_table
from martingale_trl.runs.sweep import prepare_sweep, read_sweep, run_sweep, summarise

add_arguments = run_command.add_arguments


def run(args: Namespace) -> None:
    sweep = read_sweep(args.config, args.overrides)
    if args.dry_run:
        return run_command.show_dry_run(args, list(prepare_sweep(sweep).values()))
    result = run_sweep(sweep, redo=args.redo)
    table = sweep_table(summarise(sweep.folder, result))
    show(args, f"{table}\n\nReport: {sweep.folder.report / PAGE}", result)
    if failed := sum(run["error"] is not None for run in result["runs"]):
        raise MartingaleError(
            f"{failed} of {len(result['runs'])} runs failed. Run again to retry only those."
        )
