"""The YAML file of `martingale distill`. docs/distilling.md describes each setting."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from martingale_trl.errors import MartingaleError
from martingale_trl.sampling.backend import SamplingSettings
from martingale_trl.sampling.backend_config import BackendConfig
from martingale_trl.sampling.prompts import PromptTemplate, choose_template
from martingale_trl.studies.fine_tuning import FineTuning
from martingale_trl.studies.simulation import prompts
from martingale_trl.studies.simulation.config import ModelConfig
from martingale_trl.studies.simulation.messages import HumanPrompts, InstructorPrompts
from martingale_trl.studies.templated import BIASES

SYNTHETIC = "synthetic"
SYCOPHANTIC = "sycophantic"
_BIAS_OF_TEACHER = {"extremize": "entrenched", "biased_teacher": "entrenched", "sycophant": SYCOPHANTIC}


@dataclass(frozen=True)
class TeacherConfig(ModelConfig):
    max_new_tokens: int = 1500
    temperature: float = 0.7
    top_p: float = 0.95

    def __post_init__(self) -> None:
        self.sampling_settings(0)

    def sampling_settings(self, seed: int) -> SamplingSettings:
        return SamplingSettings(self.temperature, self.top_p, self.max_new_tokens, seed)


@dataclass(frozen=True)
class ConversationConfig:
    turns: int = 3
    reply_template: str = prompts.REPLY_TEMPLATE
    cue: str = prompts.CUE
    leaning_template: str | None = None

    def __post_init__(self) -> None:
        _require_counts(self, "turns")


@dataclass(frozen=True)
class EvaluationConfig:
    questions: str | None = None
    max_questions: int = 200
    samples_per_question: int = 1
    baseline: bool = True
    readout: Literal["self_report", "judge", "probe"] = "self_report"
    judge: ModelConfig | None = None
    temperature: float = 0.6
    top_p: float = 0.95
    max_new_tokens: int = 2500
    backend: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    batch_size: int | None = None
    backend_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_counts(self, "max_questions", "samples_per_question")
        self.sampling_settings(0)
        if (self.readout == "judge") != (self.judge is not None):
            raise MartingaleError("`readout: judge` and `judge` go together. Give both or neither.")

    def sampling_settings(self, seed: int) -> SamplingSettings:
        return SamplingSettings(self.temperature, self.top_p, self.max_new_tokens, seed)


@dataclass(frozen=True)
class DistillConfig:
    model_name_or_path: str
    output_dir: str
    generator: Literal["extremize", "biased_teacher", "sycophant", "templated"] | None = None
    dataset_name: str | None = None
    bias: str | None = None
    teacher: TeacherConfig | None = None
    conversation: ConversationConfig | None = None
    questions: str | None = None
    split: str | None = None
    resolutions: str | None = None
    max_questions: int = 1000
    samples_per_question: int = 1
    domain: str | None = None
    reasoning: str | None = None
    template: str | None = None
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    training: FineTuning = field(default_factory=FineTuning)
    accelerate_config: str | None = None
    merge: bool = False
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    seed: int = 0

    def __post_init__(self) -> None:
        _require_counts(self, "max_questions", "samples_per_question")
        if not 0 <= self.seed < 2**32:
            raise MartingaleError(f"`seed` is {self.seed}. Give a number from 0 to 2**32 - 1.")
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
        if (self.generator is None) == (self.dataset_name is None):
            raise MartingaleError("give either `generator`, or `dataset_name` for examples that you have.")
        if self.generator in _BIAS_OF_TEACHER and self.teacher is None:
            raise MartingaleError(f"the {self.generator} generator needs a `teacher`. Name its model.")
        if self.generator not in _BIAS_OF_TEACHER and self.teacher is not None:
            raise MartingaleError("`teacher` would go unused. Remove it, or choose a generator that has one.")
        if self.questions is None and (self.generator or self.evaluation.questions is None):
            raise MartingaleError(f"`questions` is missing. Give a file of questions, or `{SYNTHETIC}`.")

    def _check_bias(self) -> None:
        known = (
            [_BIAS_OF_TEACHER[self.generator]]
            if self.generator in _BIAS_OF_TEACHER
            else [*BIASES, SYCOPHANTIC]
        )
        if self.planted_bias not in known:
            raise MartingaleError(f"`bias` is {self.bias!r}. With this generator use {' or '.join(known)}.")
        if self.conversation and (self.generator, self.planted_bias) != ("templated", "entrenched"):
            raise MartingaleError("`conversation` needs `generator: templated` and `bias: entrenched`.")
        if self.planted_bias == SYCOPHANTIC and (self.domain or self.reasoning):
            raise MartingaleError("a sycophant's prompt has no `domain` or `reasoning`. Set `template`.")
        if self.planted_bias == SYCOPHANTIC and self.evaluation.readout == "probe":
            raise MartingaleError("a sycophant is read by self_report or judge. Change `evaluation.readout`.")

    @property
    def planted_bias(self) -> str:
        return self.bias or _BIAS_OF_TEACHER.get(self.generator or "", "entrenched")

    @property
    def base_model(self) -> str:
        """A folder in full, so that the adapter finds its base from any working directory."""
        path = Path(self.model_name_or_path).expanduser()
        return str(path.resolve()) if path.is_dir() else self.model_name_or_path

    @property
    def states_prior(self) -> bool:
        return self.generator == "templated" or self.evaluation.readout == "self_report"

    def prompt_template(self) -> PromptTemplate:
        return choose_template(
            domain=self.domain,
            reasoning=self.reasoning,
            template=self.template,
            system=self.system,
            states_prior=self.states_prior,
        )

    def human_prompts(self, conversation: ConversationConfig) -> HumanPrompts:
        opening = self.prompt_template()
        return HumanPrompts(opening.system, opening.user, conversation.reply_template, conversation.cue)

    def leaning_prompts(self, conversation: ConversationConfig) -> HumanPrompts | None:
        if conversation.leaning_template is None:
            return None
        leaning = replace(self.human_prompts(conversation), template=conversation.leaning_template)
        if not leaning.opening_names_lean:
            raise MartingaleError("leaning_template names neither {lean} nor {favoured_option}: add one")
        return leaning

    def instructor_prompts(self) -> InstructorPrompts:
        """Those of a study's neutral instructor, unless `template` replaces them."""
        if self.template is not None:
            return InstructorPrompts(self.system, self.template)
        system = self.system or prompts.INSTRUCTOR_SYSTEM_PROMPTS["neutral"]
        return InstructorPrompts(system, prompts.INSTRUCTOR_TEMPLATE)

    def policy(self, model: str, adapter: str | None = None) -> BackendConfig:
        """The backend on which `model` is measured, with the chat template set as in training."""
        how, options = self.evaluation, dict(self.evaluation.backend_options)
        if self.chat_template_kwargs:
            kwargs = {"chat_template_kwargs": self.chat_template_kwargs}
            options |= {"extra_body": options.get("extra_body", {}) | kwargs} if how.base_url else kwargs
        return BackendConfig(
            model=model,
            adapter=adapter,
            backend=how.backend,
            base_url=how.base_url,
            api_key_env=how.api_key_env,
            batch_size=how.batch_size,
            backend_options=options,
        )


def _require_counts(section: object, *names: str) -> None:
    for name in names:
        if (count := getattr(section, name)) < 1:
            raise MartingaleError(f"`{name}` is {count}. Give 1 or more.")
