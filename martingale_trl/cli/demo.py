"""`martingale demo`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from martingale_trl.cli.output import libraries_to_stderr, show

_PLANTED = "The bias was planted by fine-tuning: these figures say nothing about the original model."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--questions", metavar="FILE", help="your questions, in place of generated ones")
    parser.add_argument(
        "--output_dir",
        metavar="FOLDER",
        type=Path,
        default="martingale-demo",
        help="run again to resume (default: %(default)s)",
    )
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="default: %(default)s")


def run(args: Namespace) -> None:
    from martingale_trl.hardware import keep_freed_memory, use_one_gpu
    from martingale_trl.reporting.plots import save_update_plot
    from martingale_trl.reporting.tables import comparison_table
    from martingale_trl.runs.folder import RunFolder
    from martingale_trl.stats.compare import compare_records

    keep_freed_memory()
    use_one_gpu()
    folder = RunFolder(args.output_dir)
    with libraries_to_stderr():
        from martingale_trl.runs.demo import DemoSettings, run_demo

        before, after = run_demo(folder, DemoSettings(seed=args.seed), args.questions)
    save_update_plot({"Planted bias": before, "After training": after}, folder.update_plot)
    comparison = compare_records(before, after)
    show(
        args,
        f"{comparison_table(comparison)}\n\n{_PLANTED}\nPlot: {folder.update_plot}",
        comparison.to_dict() | {"bias_was_planted": True, "plot": str(folder.update_plot)},
    )
