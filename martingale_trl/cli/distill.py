"""`martingale distill X.yaml`"""

from argparse import Namespace

from martingale_trl.cli.config_flags import add_config_arguments
from martingale_trl.cli.output import show
from martingale_trl.experiments.plant.config import DistillConfig
from martingale_trl.experiments.plant.report import counts_table
from martingale_trl.experiments.plant.stages import distill, plan_distillation
from martingale_trl.runs.storage.migration import read_folder_config

add_arguments = add_config_arguments


def run(args: Namespace) -> None:
    config = read_folder_config(args.config, DistillConfig, args.overrides, "distill")
    if args.dry_run:
        plan = plan_distillation(config)
        return show(args, counts_table("Dry run", plan), plan)
    show(args, *distill(config, redo=args.redo))
