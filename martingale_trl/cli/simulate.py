"""`martingale simulate X.yaml`"""

from argparse import Namespace

from martingale_trl.cli.config_flags import add_config_arguments
from martingale_trl.cli.output import show
from martingale_trl.experiments.simulate.stages import plan_study, read_study, run_study
from martingale_trl.hardware import keep_freed_memory

add_arguments = add_config_arguments


def run(args: Namespace) -> None:
    keep_freed_memory()
    design, folder = read_study(args.config, args.overrides)
    table, result = (plan_study if args.dry_run else run_study)(design, folder, redo=args.redo)
    show(args, table, result)
