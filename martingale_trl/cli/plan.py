"""`martingale plan X.yaml`"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from martingale_trl.cli.config_flags import add_set_argument
from martingale_trl.cli.output import show
from martingale_trl.hardware import STRATEGIES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="X.yaml", help="a file for `martingale run`, or for martingale_trl.train"
    )
    parser.add_argument(
        "--gpus",
        metavar="N",
        type=int,
        help="the GPUs of all nodes together; a recipe needs it, a run has its own",
    )
    parser.add_argument(
        "--gpu_memory", metavar="GIB", type=float, required=True, help="the memory of each GPU"
    )
    parser.add_argument(
        "--strategy",
        choices=STRATEGIES,
        help="the sharding (default: a run's own; else zero3 for LoRA, fsdp2 for all weights, "
        "and ddp for one GPU or a quantized model)",
    )
    add_set_argument(parser)


def run(args: Namespace) -> None:
    from martingale_trl.reporting.tables import plan_table
    from martingale_trl.runs.setup.memory_plan import plan_file

    plan = plan_file(args.config, args.gpus, args.gpu_memory, args.strategy, args.overrides)
    show(args, plan_table(plan), asdict(plan))
