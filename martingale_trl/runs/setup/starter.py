"""`martingale init`: a run's YAML, an accelerate config and a Slurm script to begin with."""

import logging
import math
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from martingale_trl.backends.vllm_backend import attention_heads, largest_split
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.questions import write_questions
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.data.text_files import write_lines
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import Strategy, count_gpus, gpu_gib
from martingale_trl.runs.questions.split import QuestionSettings, split_questions

logger = logging.getLogger(__name__)

CPU_MODEL, GPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B"
_EXAMPLE_QUESTIONS = "example_questions.jsonl"
_USUAL_HEAD_GROUP = 8  # Most models have a multiple of it.
_USUAL_NODE_GPUS = 8
_USUAL_GPU_GIB = 80
_LORA_R = 32


@dataclass(frozen=True)
class StarterSettings:
    model: str | None = field(
        default=None, metadata={"help": f"the model (default: {GPU_MODEL}, or on a CPU {CPU_MODEL})"}
    )
    questions: str | None = field(
        default=None, metadata={"help": "a file of your questions (default: write generated examples)"}
    )
    online: bool = field(
        default=False, metadata={"help": "train with the online trainer, as is the default with GPUs"}
    )
    offline: bool = field(
        default=False, metadata={"help": "train on stored rollouts, as is the default in a trial on a CPU"}
    )
    thinking: bool = field(default=False, metadata={"help": "let the model think"})
    gpus: int | None = field(
        default=None, metadata={"help": "the GPUs of all nodes together (default: this machine's)"}
    )
    gpu_memory: float | None = field(
        default=None, metadata={"help": "the GiB of each GPU (default: this machine's, or else 80)"}
    )
    nodes: int | None = field(
        default=None,
        metadata={"help": "the nodes; of several, the last serves vLLM (default: one for 8 GPUs)"},
    )
    slurm: bool = field(default=False, metadata={"help": "write job.slurm for one node too"})
    strategy: Strategy | None = field(
        default=None, metadata={"help": "how training is sharded (default: zero3 for several GPUs)"}
    )
    file_format: QuestionFormat = QuestionFormat()

    def __post_init__(self) -> None:
        if self.online and self.offline:
            raise MartingaleError("give --online or --offline, and not both.")

    def hardware(self) -> tuple[int, float]:
        """The number of GPUs and the GiB of each: as given, or else this machine's."""
        gpus = count_gpus() if self.gpus is None else self.gpus
        if self.gpu_memory is not None:
            return gpus, self.gpu_memory
        found = gpu_gib() if gpus else None
        return gpus, found or _USUAL_GPU_GIB


@dataclass(frozen=True)
class Starter:
    files: list[str]
    extras: list[str]
    """Those that the run needs."""
    fits: bool | None
    """None on a CPU, and if the model's config could not be read."""


def write_starter(settings: StarterSettings) -> Starter:
    """Into the working directory, which is where a run's paths start. It replaces no file."""
    (gpus, memory), questions = settings.hardware(), settings.questions
    nodes = max(math.ceil(gpus / _USUAL_NODE_GPUS), 1) if settings.nodes is None else settings.nodes
    if gpus < 0:
        raise MartingaleError(f"--gpus is {gpus}. Give their number, or 0 for a CPU.")
    if not 0 < memory < math.inf:
        raise MartingaleError(f"--gpu_memory is {memory}. Give the GiB of one GPU.")
    if not 0 < nodes <= max(gpus, 1) or gpus % nodes:
        raise MartingaleError(
            f"{gpus} GPUs do not spread evenly over {nodes} nodes. Give --nodes, and as --gpus their total."
        )
    training_gpus = gpus // nodes * (nodes - 1 or 1)
    strategy = settings.strategy or ("zero3" if training_gpus > 1 else "ddp")
    if not gpus and strategy != "ddp":
        raise MartingaleError(f"--strategy {strategy} needs GPUs. Add --gpus.")
    configs = ["run.yaml", "accelerate.yaml"]
    if settings.slurm or nodes > 1:
        configs.append("job.slurm")
    files = configs if questions else [*configs, _EXAMPLE_QUESTIONS]
    if taken := [name for name in files if Path(name).exists() or Path(name).is_symlink()]:
        raise MartingaleError(f"this folder already has {' and '.join(taken)}. Move them, or use another.")

    model = settings.model or (GPU_MODEL if gpus else CPU_MODEL)
    if questions:
        _warn_of_unusable(questions, settings.file_format)
    heads = _attention_heads(model) if gpus else None
    templates = Environment(
        loader=PackageLoader(__package__, "starters"), undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"quoted": _quoted, "shell": shlex.quote}
    values = asdict(settings) | {
        "model": model,
        "gpus": gpus,
        # A model that suits a trial on a CPU knows too little to be the online trainer's teacher.
        "online": settings.online or (gpus > 0 and not settings.offline),
        "questions": questions or _EXAMPLE_QUESTIONS,
        "strategy": strategy,
        "nodes": nodes,
        "training_gpus": training_gpus,
        "tensor_parallel_size": largest_split(heads or _USUAL_HEAD_GROUP, gpus // nodes),
        "max_length": 4096 if settings.thinking else 2048,
        "lora_r": _LORA_R,
    }
    for name in configs:
        write_lines(name, [templates.get_template(f"{name}.jinja").render(values)])
    if not questions:
        write_questions(_EXAMPLE_QUESTIONS, synthetic_questions(200, seed=0, signs=2))
    extras = ["vllm"] if gpus else []
    if strategy.startswith("zero"):
        extras.append("deepspeed")
    return Starter(files, extras, _fits(memory) if heads else None)


def _fits(memory: float) -> bool | None:
    from martingale_trl.reporting.tables import plan_table
    from martingale_trl.runs.setup.memory_plan import plan_file

    try:
        plan = plan_file("run.yaml", None, memory, None)
    except MartingaleError as error:
        logger.warning(f"Whether the model fits is not known: {error}")
        return None
    if not plan.fits:
        logger.warning(plan_table(plan))
    return plan.fits


def _warn_of_unusable(questions: str, file_format: QuestionFormat) -> None:
    """No error, since the file may be on the machine that will run it."""
    try:
        split_questions(QuestionSettings(questions, **asdict(file_format)))
    except MartingaleError as error:
        logger.warning(f"The run cannot start yet: {error}")


def _attention_heads(model: str) -> int | None:
    try:
        return attention_heads(model)
    except MartingaleError as error:
        logger.warning(f"{error} Until then, tensor_parallel_size is a guess, and the model may not fit.")
        return None


def _quoted(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).strip()
