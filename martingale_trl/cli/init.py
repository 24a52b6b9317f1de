"""`martingale init`"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from martingale_trl.cli.flags import add_flags, from_flags, given_flags
from martingale_trl.cli.output import show
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.runs.setup.starter import StarterSettings, write_starter


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, StarterSettings)
    add_flags(parser.add_argument_group("reading a file"), QuestionFormat)


def run(args: Namespace) -> None:
    settings = StarterSettings(
        **given_flags(args, StarterSettings), file_format=from_flags(args, QuestionFormat)
    )
    starter, (gpus, memory) = write_starter(settings), settings.hardware()
    purpose = f"{gpus} GPU(s)" if gpus else "a short trial on a CPU. For a real run, give --gpus"
    lines = [f"Wrote {', '.join(starter.files)}, for {purpose}."]
    if starter.fits is not None:
        lines.append(f"The model {'fits' if starter.fits else 'does not fit'} on GPUs of {memory:g} GiB.")
    if starter.extras:
        lines.append(f"The run needs these extras: {', '.join(starter.extras)}.")
    if not args.questions:
        lines.append("Its questions are generated examples: name yours in run.yaml.")
    lines.append("Read run.yaml, and then:")
    if gpus:
        lines.append(f"  martingale plan run.yaml --gpu_memory {memory:g}")
    lines.append("  martingale run run.yaml --dry_run")
    lines.append("  sbatch job.slurm" if "job.slurm" in starter.files else "  martingale run run.yaml")
    show(args, "\n".join(lines), asdict(starter))
