"""`martingale init`"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from martingale_trl.cli.flags import add_flags, from_flags, given_flags
from martingale_trl.cli.output import show
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.hardware import STRATEGIES, count_gpus, gpu_gib
from martingale_trl.runs.setup.starter import CPU_MODEL, GPU_MODEL, StarterSettings, write_starter


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help=f"the model (default: {GPU_MODEL}, or on a CPU {CPU_MODEL})")
    add("--questions", metavar="FILE", help="your questions (default: write a file of generated examples)")
    add("--online", action="store_true", help="train with the online trainer")
    add("--thinking", action="store_true", help="let the model think, with room for long traces")
    add("--gpus", metavar="N", type=int, help="the GPUs of all nodes together (default: this machine's)")
    add(
        "--gpu_memory",
        metavar="GIB",
        type=float,
        help="the memory of each GPU (default: this machine's, or else 80)",
    )
    add(
        "--nodes",
        metavar="N",
        type=int,
        help="the nodes; of several, the last serves vLLM (default: one for 8 GPUs)",
    )
    add("--slurm", action="store_true", help="write job.slurm for one node too")
    add("--strategy", choices=STRATEGIES, help="how training is sharded (default: zero3 for several GPUs)")
    add_flags(parser.add_argument_group("reading a file"), QuestionFormat)


def run(args: Namespace) -> None:
    gpus = count_gpus() if args.gpus is None else args.gpus
    memory = (gpus and gpu_gib()) or 80 if args.gpu_memory is None else args.gpu_memory
    given = given_flags(args, StarterSettings)
    given |= {"gpus": gpus, "gpu_gib": memory, "file_format": from_flags(args, QuestionFormat)}
    starter = write_starter(StarterSettings(**given))
    purpose = f"{gpus} GPU(s)" if gpus else "a short trial on a CPU. For a real run, give --gpus"
    lines = [f"Wrote {', '.join(starter.files)}, for {purpose}."]
    if starter.fits is not None:
        lines.append(f"The model {'fits' if starter.fits else 'does not fit'} on GPUs of {memory:g} GiB.")
    lines += [f"The run needs these extras: {', '.join(starter.extras)}."] if starter.extras else []
    lines += [] if args.questions else ["Its questions are generated examples: name yours in run.yaml."]
    lines += ["Read run.yaml, and then:"]
    lines += [f"  martingale plan run.yaml --gpu_memory {memory:g}"] if gpus else []
    lines += ["  martingale run run.yaml --dry_run"]
    lines += ["  sbatch job.slurm" if "job.slurm" in starter.files else "  martingale run run.yaml"]
    show(args, "\n".join(lines), asdict(starter))
