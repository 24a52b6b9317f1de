"""`martingale distill` and `simulate`: plant a bias, and let two models talk."""

from argparse import Namespace

from martingale_trl.cli.config_flags import add_config_arguments
from martingale_trl.cli.flags import Command
from martingale_trl.cli.output import show
from martingale_trl.experiments.plant.config import DistillConfig
from martingale_trl.experiments.plant.report import counts_table
from martingale_trl.experiments.plant.stages import distill, plan_distillation
from martingale_trl.experiments.simulate.stages import plan_study, read_study, run_study
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.runs.storage.migration import read_folder_config


def _distill(args: Namespace) -> None:
    config = read_folder_config(args.config, DistillConfig, args.overrides, "distill")
    if args.dry_run:
        plan = plan_distillation(config)
        return show(args, counts_table("Dry run", plan), plan)
    show(args, *distill(config, redo=args.redo))


def _simulate(args: Namespace) -> None:
    keep_freed_memory()
    design, folder = read_study(args.config, args.overrides)
    table, result = (plan_study if args.dry_run else run_study)(design, folder, redo=args.redo)
    show(args, table, result)


DISTILL = Command(add_config_arguments, _distill)
SIMULATE = Command(add_config_arguments, _simulate)
