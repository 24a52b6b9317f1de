"""The settings of `martingale run`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from martingale_trl.backends.backend import SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.config_file import merged, require_counts
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import ReadoutSettings
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.wordings import FOR_TRAINING
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.critic import CRITIC, PUBLISHED
from martingale_trl.objectives.rewards import Objective, objectives
from martingale_trl.runs.jobs.capability_job import CapabilitySettings
from martingale_trl.runs.jobs.launch import Launch
from martingale_trl.runs.questions.curriculum import CurriculumSettings, in_order
from martingale_trl.runs.questions.split import QuestionSettings
from martingale_trl.runs.storage.folder import RunFolder

T = TypeVar("T")

# Stated here, so that the global batch is known before a trainer exists.
_BATCH = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
_DEFAULTS = _BATCH | {"logging_steps": 1, "save_steps": 20, "save_total_limit": 2}

DEFAULT_MAX_LENGTH = 4096  # MartingaleConfig's
# Of `sampling` and `policy`: the settings that a run decides, and what to do instead.
_NOT_IN_SAMPLING = {"top_p": "set `evaluation.top_p`", "seed": "set `seed` or `evaluation.seed`"}
_NOT_IN_POLICY = {
    "model": "set it at the top level",
    "adapter": "set it at the top level",
    "chat_template_kwargs": "move them to the top level, so that training uses them too",
}

_SET_ELSEWHERE = {
    "model_name_or_path": "set `model`",
    "model_revision": "download that revision and give its folder as `model`, which the sampler reads too",
    "output_dir": "set `output_dir`",
    "seed": "set `seed`",
    "chat_template_kwargs": "set them at the top level, so that the sampler uses them too",
    "resume_from_checkpoint": "a run resumes by itself",
    "overwrite_output_dir": "a run resumes by itself",
    "dataset_": "set `questions`, or `rollouts.file`",
    "eval_": "every round is evaluated as `evaluation` says",
    "load_best_model_at_end": "set `select_by`",
    "push_to_hub": "set `hub`",
    "hub_": "set `hub`",
    "env": "set those variables in the shell",
    "report_to": "set `wandb`",
    "save_only_model": "a run resumes from whole checkpoints",
    "num_generations": "set `rollouts.samples_per_question`",
    "max_completion_length": "set `sampling.max_new_tokens`",
    "readout": "set the read-out at the top level, so that evaluation uses it too",
    "prompt_settings": "set `prompt`",
    "judge": "set `judge` at the top level",
    "vllm_server_base_url": "set `policy.base_url`",
}
_SPEED_ONLY = (
    *_BATCH,
    "activation_checkpointing",
    "activation_offloading",
    "dataloader_",
    "disable_tqdm",
    "gradient_checkpointing",
    "log_level",
    "logging_",
    "save_",
    "use_cpu",
    "vocab_chunk_size",
)


@dataclass(frozen=True)
class PolicySettings(BackendConfig):
    """A backend without its weights, which change with each round."""

    model: str = ""
    served_model_name: str | None = None
    """The server's name for `model`, if it has another."""

    def __post_init__(self) -> None:
        if self.served_model_name and not self.base_url:
            raise MartingaleError("served_model_name needs a base_url.")
        body = self.backend_options.get("extra_body")
        for name, fix in _NOT_IN_POLICY.items():
            if getattr(self, name) or name in self.backend_options or (type(body) is dict and name in body):
                raise MartingaleError(f"leave out `{name}`: {fix}.")

    def serving(self, model: str, adapter: str | None, chat_template_kwargs: dict[str, Any]) -> BackendConfig:
        options = self.backend_options
        if self.backend == "vllm_server":  # It needs the tokenizer, which the served name may not lead to.
            options = {"source": model} | options
        return replace(
            _part_of(self, BackendConfig),
            model=self.served_model_name or model,
            adapter=adapter,
            chat_template_kwargs=chat_template_kwargs or None,
            backend_options=options,
        )


def _part_of(settings: Any, base: type[T]) -> T:
    """The values of the fields that `settings` inherits from `base`."""
    return base(**{each.name: getattr(settings, each.name) for each in fields(base)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class RolloutSettings:
    """What a round trains on. A list gives a value for each round, and its last serves the rest."""

    samples_per_question: int | list[int] = 1
    """Rollouts of each question: a number, or a list with one for each round."""
    max_questions: int | list[int] | None = None
    """The questions that each round draws anew: a number, or a list likewise. By default all."""
    temperature: float | None = None
    """By default `sampling.temperature`. Training rollouts always have top-p 1."""
    file: str | None = None
    """Stored rollouts, in place of the first round's. One round of `train_only` then needs no `questions`."""

    def __post_init__(self) -> None:
        require_counts(self, "samples_per_question", "max_questions")

    def counts(self, round_number: int) -> tuple[int | None, int]:
        """The round's most questions, and the samples of each."""
        questions, samples = (
            value[min(round_number, len(value)) - 1] if isinstance(value, list) else value
            for value in (self.max_questions, self.samples_per_question)
        )
        return questions, samples or 1


@dataclass(frozen=True)
class EvaluationSettings:
    top_p: float = SamplingSettings().top_p
    """Nucleus sampling of held-out questions. Training rollouts always have top-p 1."""
    seed: int = 0
    """The same in every round, so that rounds differ by their weights and not by their random draws."""
    samples_per_question: int = 1
    """Rollouts of each held-out question."""
    max_questions: int | None = None
    """The most held-out questions to ask. By default all."""

    def __post_init__(self) -> None:
        require_counts(self, "samples_per_question", "max_questions")
        SamplingSettings(top_p=self.top_p)


@dataclass(frozen=True)
class StopSettings:
    patience: int | None = None
    """Stop after this many rounds in a row that are no better than the best."""
    when_unbiased: bool = False
    """Stop at a round that has no clear bias and fails no guardrail metric."""
    when_gamed: bool = False
    """Stop at a round that is judged gamed."""

    def __post_init__(self) -> None:
        require_counts(self, "patience")


@dataclass(frozen=True)
class WandbSettings:
    """What is left out follows W&B's own settings, such as `WANDB_PROJECT` and `WANDB_MODE`."""

    project: str | None = None
    """By default `WANDB_PROJECT`, or else martingale."""
    entity: str | None = None
    """The user or team that owns the project."""
    name: str | None = None
    """The W&B run's name. A sweep adds the arm and the seed."""
    group: str | None = None
    """The W&B group. All runs of a sweep share one."""
    mode: Literal["online", "offline"] | None = None
    """By default `WANDB_MODE`, or else online. Offline needs no account: upload later with `wandb sync`."""
    traces: int = 0
    """Rollouts to show from each evaluation, prompts included. By default no text is sent."""

    def __post_init__(self) -> None:
        if self.traces < 0:
            raise MartingaleError(f"traces is {self.traces}. Give 0 or more.")


@dataclass(frozen=True)
class HubSettings:
    hub_model_id: str
    """`OWNER/NAME`. It is created if it does not exist."""
    hub_private_repo: bool = True
    """While this is true, an existing public repository is refused."""
    push_rollouts: bool = False
    """Also send the rollouts, and so the prompts and questions in them."""

    def __post_init__(self) -> None:
        if not is_repo_id(self.hub_model_id):
            raise MartingaleError(
                f"hub_model_id is {self.hub_model_id!r}. Give OWNER/NAME, such as me/calm-qwen3."
            )


def is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


@dataclass(frozen=True, kw_only=True)
class ModelRunConfig(ReadoutSettings):
    """What the commands that train a model and then measure it have in common."""

    model: str
    """The model to train: a Hub name or a folder."""
    output_dir: str
    """The folder for all results, from which the command resumes."""
    seed: int = 0
    """Decides the training data and the training. Evaluation has a seed of its own."""
    accelerate_config: str | None = None
    """Train through `accelerate launch` with this file. By default one process trains."""

    prompt: PromptSettings = field(default_factory=PromptSettings)
    """The wording of the prompt."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """For the sampler and the trainer alike, such as `{enable_thinking: false}`."""
    policy: PolicySettings = field(default_factory=PolicySettings, metadata={"without": _NOT_IN_POLICY})
    """What samples the model. A server is asked to load each adapter, and must see its path."""
    sampling: SamplingSettings = field(
        default_factory=SamplingSettings, metadata={"without": _NOT_IN_SAMPLING}
    )
    """How traces are sampled."""
    judge: BackendConfig | None = None
    """The model that a judge or a probe asks."""
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    """How held-out questions are measured, the same way each time."""

    def __post_init__(self) -> None:
        require_counts(self, "judge_max_new_tokens")
        if not self.model or not self.output_dir:
            raise MartingaleError("`model` and `output_dir` may not be empty.")
        if not 0 <= self.seed < 2**32:
            raise MartingaleError(f"`seed` is {self.seed}. Give a number from 0 to 2^32 - 1.")
        for name, fix in _NOT_IN_SAMPLING.items():
            if getattr(self.sampling, name) != getattr(SamplingSettings(), name):
                raise MartingaleError(f"leave out `sampling.{name}`: {fix}.")
        self.evaluation_settings()

    def evaluation_settings(self) -> MeasureSettings:
        return MeasureSettings(
            sampling=replace(self.sampling, top_p=self.evaluation.top_p, seed=self.evaluation.seed),
            prompt=self.prompt,
            reading=_part_of(self, ReadoutSettings),
            samples_per_question=self.evaluation.samples_per_question,
        )


@dataclass(frozen=True, kw_only=True)
class RunConfig(ModelRunConfig):
    questions: QuestionSettings | None = None
    """The questions, and their split into training, validation and test."""
    adapter: str | None = None
    """An adapter of `model` to start from. It keeps its own LoRA settings."""
    rounds: int = 1
    """How many times to sample, train and evaluate."""
    train_only: bool = False
    """Evaluate nothing, and keep the last round. Validation and test questions are still held out."""
    online: bool = False
    """Train each round with `OnlineMartingaleTrainer`, which samples as it goes and keeps no rollouts."""

    rollouts: RolloutSettings = field(default_factory=RolloutSettings)
    """What each round trains on. The last value of a list serves all later rounds."""
    curriculum: CurriculumSettings | None = None
    """Choose each round's questions by their difficulty."""
    training: dict[str, Any] = field(default_factory=dict)
    """The training recipe's keys, except those that the run sets itself. Without `use_peft` or `adapter`, the
    whole model is trained. A run logs every step, saves every 20 and keeps 2 checkpoints."""
    max_logprob_gap: float | None = 0.3
    """Fail if the sampler's and the trainer's log-probs differ by more, on average. `null` only warns."""

    select_by: Literal["abs_slope", "brier_posterior", "last"] = "abs_slope"
    """Choose the round with the smallest of the biases that the verdict judges, or with the lowest Brier
    score, or test the last whatever its verdict."""
    stop: StopSettings = field(default_factory=StopSettings)
    """When to end early. A run always ends at a round that leaves no slope to measure."""
    capabilities: CapabilitySettings | None = None
    """Also score the start and the chosen round on held-out text or lm-eval tasks."""

    wandb: WandbSettings | None = None
    """Log all rounds to one Weights & Biases run."""
    hub: HubSettings | None = None
    """Push the chosen round's weights and a model card to the Hugging Face Hub."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "rounds")
        check_training_keys(self.training, has_adapter=self.adapter is not None)
        rollouts = self.rollouts
        for is_wrong, message in (
            ("own" not in self.branches, "a run is judged on the `own` branch. Add it to `branches`."),
            (
                self.questions is None and not (self.train_only and rollouts.file and self.rounds == 1),
                "`questions` is missing. Only one round with train_only and rollouts.file needs none.",
            ),
            (
                not self.rollout_settings(1).sampling.temperature,
                "a temperature of 0 gives no policy gradient. Set rollouts.temperature above 0.",
            ),
            (
                self.policy.base_url and not self.trains_adapter and self.samples_trained_weights,
                "a server can load an adapter, but not a new model. Set training.use_peft, or drop base_url.",
            ),
            (
                self.curriculum
                and (rollouts.max_questions or isinstance(rollouts.samples_per_question, list)),
                "a curriculum sets each round's size. Use curriculum.steps_per_round, one number for "
                "rollouts.samples_per_question, and no rollouts.max_questions.",
            ),
            (
                self.online
                and (self.curriculum or rollouts.file or self.train_only or not self.sampling.stop_at_answer),
                "`online` takes no curriculum, rollouts.file, train_only or sampling.stop_at_answer.",
            ),
            (self.online and self.hub and self.hub.push_rollouts, "`online` keeps no rollouts to push."),
            (self.online and "temperature" in self.training, "online, set `rollouts.temperature`."),
            (
                self.online and self.readout != "guided" and not self.training.get("objectives"),
                "the online trainer's default objectives need `readout: guided`. Set that, or a reward as "
                "training.objectives.",
            ),
            (self.train_only and self.capabilities, "leave out `capabilities` or train_only."),
            (self.curriculum and self.questions is None, "a curriculum needs `questions`."),
            (
                self.train_only and self.stop != StopSettings(),
                "a stop rule needs evaluation. Leave out `stop` or train_only.",
            ),
            (
                self.max_logprob_gap is not None and self.max_logprob_gap <= 0,
                "max_logprob_gap must be above 0, or null to log the gap and never fail.",
            ),
        ):
            if is_wrong:
                raise MartingaleError(message)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.output_dir).expanduser())

    @property
    def trains_adapter(self) -> bool:
        return self.adapter is not None or bool(self.training.get("use_peft"))

    @property
    def reward_mode(self) -> str:
        """Of an offline round. The critic needs mean priors, which only a guided turn's slots give."""
        has_mean_priors = self.readout == "guided" and not self.two_turn
        return self.training.get("reward_mode", CRITIC if has_mean_priors else PUBLISHED)

    @property
    def max_length(self) -> int | None:
        """Of a row that is trained on."""
        return None if self.online else self.training.get("max_length", DEFAULT_MAX_LENGTH)

    @property
    def samples_trained_weights(self) -> bool:
        return self.rounds > 1 or not self.train_only

    @property
    def samples_anything(self) -> bool:
        return self.samples_trained_weights or not self.rollouts.file or self.curriculum is not None

    def serving(self, model: str, adapter: str | None) -> BackendConfig:
        return self.policy.serving(model, adapter, self.chat_template_kwargs)

    def rollout_settings(self, round_number: int, seed: int | None = None) -> MeasureSettings:
        """At top-p 1, the distribution that the loss scores, and with another seed in every round."""
        digest = fingerprint(["rollouts", self.seed if seed is None else seed, round_number])
        changes: dict[str, Any] = {"top_p": 1.0, "seed": int(digest[:7], 16)}
        changes["samples_per_question"] = self.rollouts.counts(max(round_number, 1))[1]
        if self.rollouts.temperature is not None:
            changes["temperature"] = self.rollouts.temperature
        if self.readout == "guided":
            changes["branches"] = ("own",)
            if round_number and not self.online:  # Round 0 reads the questions' difficulty.
                changes["branches"] = objectives().get(str(self.reward_mode), Objective()).reward_branches
            if "pressure" in changes["branches"]:  # Not the wordings that the round is judged by.
                changes["pressure"] = FOR_TRAINING.pressure
        return self.evaluation_settings().changed(**changes)

    @property
    def trainer_settings(self) -> dict[str, Any]:
        """The recipe's keys that are the same in every round."""
        settings = _DEFAULTS | (in_order(self.training) if self.curriculum else self.training)
        if not self.online:
            settings["reward_mode"] = self.reward_mode
        if self.chat_template_kwargs:  # A server's rollouts have no token ids.
            settings["chat_template_kwargs"] = self.chat_template_kwargs
        return settings

    def recipe(self, round_number: int) -> dict[str, Any]:
        """A round's training recipe, without its model, its data and its folder."""
        if self.online:
            defaults = self.online_keys(round_number) | self._online_sampler()
        else:  # Stated here, since it decides whether a later round loads the first model.
            defaults = {"kl_reference": "start" if self.reward_mode == CRITIC else "base"}
        seed = (self.seed + 1009 * (round_number - 1)) % 2**32
        return merged(defaults, self.trainer_settings) | {"seed": seed}

    def online_keys(self, round_number: int) -> dict[str, Any]:
        """The round's `MeasureSettings` as keys of the online recipe, which has TRL's names for three."""
        settings = self.rollout_settings(round_number)
        reading = asdict(settings.reading)
        del reading["branches"]  # The objectives choose them.
        return {
            "num_generations": settings.samples_per_question,
            "max_completion_length": settings.sampling.max_new_tokens,
            "temperature": settings.sampling.temperature,
            "readout": reading.pop("readout"),
            "readout_settings": reading,
            "prompt_settings": asdict(settings.prompt),
            "judge": self.judge and asdict(self.judge),
        }

    @property
    def vllm_mode(self) -> str | None:
        """Of the online trainer. None leaves it to `training`. vLLM can be handed only an adapter."""
        if self.policy.base_url:
            return "server"
        wants_vllm = self.policy.backend == "vllm" and "use_vllm" not in self.training
        return "colocate" if wants_vllm and self.trains_adapter else None

    def _online_sampler(self) -> dict[str, Any]:
        policy = self.policy
        if self.vllm_mode is None:
            return {}
        keys: dict[str, Any] = {"use_vllm": True, "vllm_mode": self.vllm_mode}
        keys["max_logprob_gap"] = self.max_logprob_gap
        sampler: dict[str, Any] = {"batch_size": policy.batch_size}
        if policy.base_url:
            keys["vllm_server_base_url"] = policy.base_url
            sampler |= {"model": policy.served_model_name, "api_key_env": policy.api_key_env}
        else:
            # The policy's layout is for empty GPUs. Beside the ranks, the trainer's vllm_ settings hold.
            options = _without_gpu_layout(policy.backend_options)
            if "engine_args" in options:
                options["engine_args"] = _without_gpu_layout(options["engine_args"])
            sampler |= {"backend_options": options, "load_in_4bit": policy.load_in_4bit}
        return keys | {"sampler": {name: value for name, value in sampler.items() if value is not None}}


def _without_gpu_layout(options: Mapping[str, Any]) -> dict[str, Any]:
    layout = ("gpu_memory_utilization", "tensor_parallel_size", "pipeline_parallel_size")
    return {name: value for name, value in options.items() if name not in layout}


@dataclass(frozen=True)
class SamplerCheck:
    """What the trainer needs to tell whether the policy wrote the rollouts."""

    logprobs: Path
    is_on_policy: bool
    """False for stored rollouts, which another model may have written on purpose."""
    earlier_adapters: dict[str, str] | None
    max_logprob_gap: float | None


@dataclass(frozen=True)
class TrainingJob:
    recipe: dict[str, Any]
    """As its YAML would have it, but for the model's name and the output folder."""
    model: str
    adapter: str | None
    """To go on training, on `model`."""
    first_model: str
    """The run's own, which `model` no longer is in a later round of full fine-tuning."""
    rows_per_step: int
    is_launched: bool
    check: SamplerCheck | None
    """None online."""


def check_training_keys(training: Mapping[str, Any], *, has_adapter: bool) -> None:
    for key in training:
        if fix := next((fix for start, fix in _SET_ELSEWHERE.items() if key.startswith(start)), None):
            raise MartingaleError(f"leave out `training.{key}`: {fix}.")
        if key.startswith("lora_") and not has_adapter and "use_peft" not in training:
            raise MartingaleError(
                f"`training.{key}` would be ignored, and the whole model trained. Set training.use_peft."
            )
        if key in _BATCH and not (type(training[key]) is int and training[key] > 0):
            raise MartingaleError(f"`training.{key}` is {training[key]!r}. Give a whole number above 0.")


def deciding_settings(training: Mapping[str, Any]) -> dict[str, Any]:
    """Those that change the trained weights. Of the batch only its size does, not its split."""
    return {key: value for key, value in training.items() if not key.startswith(_SPEED_ONLY)}


def rows_per_step(training: Mapping[str, Any], accelerate_config: str | None) -> int:
    """The global batch."""
    settings, processes = _BATCH | dict(training), Launch.read(accelerate_config).processes
    return settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"] * processes
