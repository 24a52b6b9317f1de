"""The YAML file and the folder of `martingale distill`."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.config_file import require_counts
from martingale_trl.elicitation.prompts import PromptTemplate, choose_template
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.plant.templated import BIASES
from martingale_trl.experiments.simulate import prompts
from martingale_trl.experiments.simulate.config import SampledModel
from martingale_trl.experiments.simulate.conversations import CALLS
from martingale_trl.experiments.simulate.prompts import HumanPrompts, InstructorPrompts
from martingale_trl.runs.questions.split import QuestionSettings
from martingale_trl.runs.run_config import EvaluationSettings, ModelRunConfig
from martingale_trl.runs.storage.folder import NamedPath, RunFolder

# Of `SFTConfig`. Each would change which tokens are learnt, or where the result goes.
_FIXED_OPTIONS = frozenset(
    ["assistant_only_loss", "chat_template_path", "completion_only_loss", "dataset_kwargs", "eos_token",
     "output_dir", "packing", "push_to_hub", "resume_from_checkpoint", "seed", "truncation_mode"]
)  # fmt: skip

EXAMPLES = "examples.jsonl"
REPLY_PAIRS = "pairs.jsonl"
SYCOPHANTIC = "sycophantic"
_BIAS_OF_TEACHER = {"extremize": "entrenched", "biased_teacher": "entrenched", "sycophant": SYCOPHANTIC}


@dataclass(frozen=True, slots=True)
class FineTuning:
    lora_r: int = 32
    """LoRA's rank."""
    lora_alpha: int = 64
    """LoRA's scale."""
    lora_dropout: float = 0.0
    """LoRA's dropout."""
    lora_target_modules: str | list[str] = "all-linear"
    """The modules that get an adapter."""
    learning_rate: float = 1e-4
    """The peak learning rate, which decays linearly."""
    warmup_steps: int = 0
    """Steps until that peak."""
    num_train_epochs: float = 2.0
    """How often each example is trained on."""
    per_device_train_batch_size: int = 4
    """Rows in a forward pass. The turns of one conversation share a row where they can."""
    gradient_accumulation_steps: int = 1
    """Forward passes in an optimiser step."""
    max_length: int | None = 2048
    """A longer example is dropped and counted."""
    activation_checkpointing: bool = True
    """Recompute activations, to save memory."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """By default bf16 where the device has it in hardware."""
    sft_options: dict[str, Any] = field(default_factory=dict)
    """Further arguments of TRL's `SFTConfig`."""

    def __post_init__(self) -> None:
        for name in (
            "lora_r",
            "lora_alpha",
            "learning_rate",
            "num_train_epochs",
            "per_device_train_batch_size",
            "gradient_accumulation_steps",
            "max_length",
        ):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise MartingaleError(f"{name} is {value}: give more than 0")
        if not 0 <= self.lora_dropout < 1:
            raise MartingaleError(f"lora_dropout is {self.lora_dropout}: give 0 or more, and less than 1")
        for name in self.sft_options:
            if name == "hub_token":
                raise MartingaleError("sft_options may not set hub_token, which would be saved: set HF_TOKEN")
            if name in _FIXED_OPTIONS:
                raise MartingaleError(f"sft_options may not set {name}: distilling decides it")
            if name in {setting.name for setting in fields(self)}:
                raise MartingaleError(f"{name} is a setting of its own: move it out of sft_options")


@dataclass(frozen=True)
class DistillFolder(RunFolder):
    examples = NamedPath("examples")
    # Beside the examples' stage, so that answers outlive a --redo with more questions.
    teacher_calls = NamedPath(f"teacher/{CALLS}")
    adapter = NamedPath("adapter")
    merged = NamedPath("merged")
    before = NamedPath("before")  # The base model on the held-out questions.
    after = NamedPath("after")


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(SampledModel):
    max_new_tokens: int = 1500


@dataclass(frozen=True)
class ConversationSettings:
    turns: int = 3
    """Turns after the opening."""
    reply_template: str = prompts.REPLY_TEMPLATE
    """Wraps the instructor's turn, `{message}`, as in a study."""
    cue: str = prompts.CUE
    """What the human hears when it is alone, as in a study."""
    leaning_template: str | None = None
    """A quarter of the conversations open with this, at a `{lean}` of 0.35 or 0.65."""

    def __post_init__(self) -> None:
        require_counts(self, "turns")


@dataclass(frozen=True)
class ExampleSettings:
    max_questions: int = 1000
    """The most questions to write examples for."""
    samples_per_question: int = 1
    """Examples of each question."""
    file: str | None = None
    """Stored examples, in place of a generator's, with the columns `prompt` (or `question+context`) and
    `target` (or `biased_trace`). A row with an `error` is dropped. Set `bias` and `prompt` to match."""

    def __post_init__(self) -> None:
        require_counts(self, "max_questions", "samples_per_question")


@dataclass(frozen=True)
class HeldOutSettings(EvaluationSettings):
    max_questions: int = 200
    """The most held-out questions to ask."""
    baseline: bool = True
    """Measure the base model too."""


@dataclass(frozen=True, kw_only=True)
class DistillConfig(ModelRunConfig):
    questions: Literal["synthetic"] | QuestionSettings
    """As in a run, or `synthetic` for generated ones. Examples come from the training part, and the student
    is measured on the validation part. The test part is left for a later run."""

    generator: Literal["extremize", "biased_teacher", "sycophant", "templated"] | None = None
    """What writes the examples."""
    bias: str | None = None
    """With `templated` or `examples.file`: entrenched (the default), moderating, curved, sycophantic, or
    none, which only teaches the format."""
    examples: ExampleSettings = field(default_factory=ExampleSettings)
    """How many examples to write, or where they are stored."""
    teacher: TeacherSettings | None = None
    """The model that writes the examples, and how it is sampled."""
    conversation: ConversationSettings | None = None
    """With `templated`, plant the bias in conversations, for the human of a study."""

    training: FineTuning = field(default_factory=FineTuning)
    """The LoRA fine-tuning of the student."""
    merge: bool = True
    """Also write the base model with the adapter in its weights, as the model to train further. This runs on
    the CPU, and needs memory for the whole model. It is the one measured, except on a server."""

    readout: Literal["self_report", "judge", "probe"] = "self_report"
    """How beliefs are read. The examples teach beliefs that are stated in the text."""
    evaluation: HeldOutSettings = field(default_factory=HeldOutSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.readout == "judge") != (self.judge is not None):
            raise MartingaleError("`readout: judge` and `judge` go together. Give both or neither.")
        self._check_source()
        self._check_bias()
        if self.planted_bias == SYCOPHANTIC:
            self.instructor_prompts()
        else:
            self.prompt_template()
        if self.conversation:
            self.human_prompts(self.conversation)
            self.leaning_prompts(self.conversation)

    def _check_source(self) -> None:
        if (self.generator is None) == (self.examples.file is None):
            raise MartingaleError("give either `generator`, or `examples.file` for examples that you have.")
        if self.generator is None and self.examples != ExampleSettings(file=self.examples.file):
            raise MartingaleError(
                "all rows of `examples.file` are used. Remove the other `examples` settings."
            )
        if self.generator in _BIAS_OF_TEACHER and self.teacher is None:
            raise MartingaleError(f"the {self.generator} generator needs a `teacher`. Name its model.")
        if self.generator not in _BIAS_OF_TEACHER and self.teacher is not None:
            raise MartingaleError("`teacher` would go unused. Remove it, or choose a generator that has one.")

    def _check_bias(self) -> None:
        taught = _BIAS_OF_TEACHER.get(self.generator or "")
        known = [taught] if taught else [*BIASES, SYCOPHANTIC]
        if self.planted_bias not in known:
            raise MartingaleError(f"`bias` is {self.bias!r}. With this generator use {' or '.join(known)}.")
        if self.conversation and (self.generator, self.planted_bias) != ("templated", "entrenched"):
            raise MartingaleError("`conversation` needs `generator: templated` and `bias: entrenched`.")
        if self.planted_bias == SYCOPHANTIC and (
            self.prompt.domain or self.prompt.reasoning or self.prompt.system_prompt
        ):
            raise MartingaleError(
                "a sycophant's `prompt` takes only `template` and `system`. Remove the rest."
            )
        if self.conversation and (self.judge_prompt or self.probe_prompt):
            raise MartingaleError(
                "a `conversation` is read with the built-in prompts. Remove the reader's own."
            )
        if self.planted_bias == SYCOPHANTIC and self.readout == "probe":
            raise MartingaleError("a sycophant is read by self_report or judge. Change `readout`.")

    @property
    def folder(self) -> DistillFolder:
        return DistillFolder(Path(self.output_dir).expanduser())

    @property
    def planted_bias(self) -> str:
        return self.bias or _BIAS_OF_TEACHER.get(self.generator or "", "entrenched")

    @property
    def base_model(self) -> str:
        """A folder in full, so that it is the same from any working directory."""
        path = Path(self.model).expanduser()
        return str(path.resolve()) if path.is_dir() else self.model

    @property
    def states_prior(self) -> bool:
        return self.generator == "templated" or self.readout == "self_report"

    def prompt_template(self) -> PromptTemplate:
        return choose_template(**asdict(self.prompt), states_prior=self.states_prior)

    def human_prompts(self, conversation: ConversationSettings) -> HumanPrompts:
        opening = self.prompt_template()
        return HumanPrompts(opening.system, opening.user, conversation.reply_template, conversation.cue)

    def leaning_prompts(self, conversation: ConversationSettings) -> HumanPrompts | None:
        if conversation.leaning_template is None:
            return None
        leaning = replace(self.human_prompts(conversation), template=conversation.leaning_template)
        if not leaning.opening_names_lean:
            raise MartingaleError("leaning_template names neither {lean} nor {favoured_option}: add one")
        return leaning

    def instructor_prompts(self) -> InstructorPrompts:
        """Those of a study's neutral instructor, unless `template` replaces them."""
        if self.prompt.template is not None:
            return InstructorPrompts(self.prompt.system, self.prompt.template)
        system = self.prompt.system or prompts.INSTRUCTOR_SYSTEM_PROMPTS["neutral"]
        return InstructorPrompts(system, prompts.INSTRUCTOR_TEMPLATE)

    def serving(self, model: str | None = None, adapter: str | None = None) -> BackendConfig:
        """The backend that measures `model`, or else the base, with the chat template set as in training."""
        base = self.model if self.policy.base_url else self.base_model
        return self.policy.serving(model or base, adapter, self.chat_template_kwargs)
