"""The online trainer's settings."""

import math
from dataclasses import dataclass, fields
from typing import Any, cast

import torch

from martingale_trl.backends.backend import THINKING_TOKENS, SamplingSettings
from martingale_trl.data.config_file import unknown_setting
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import ReadoutSettings
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.rewards import all_objectives
from martingale_trl.training.config import PolicyConfig, setting

DEFAULT_OBJECTIVES = {"clean_teacher": 1.0}
CUED_BRANCHES = ("forced", "pressure", "evidence")
PROMPT_TOKENS = 512  # An assumption for planning memory: no setting limits a prompt.
_COUNTS = ("num_generations", "num_iterations", "window_questions")
_DICTS = ("objectives", "readout_settings", "prompt_settings", "judge", "sampler")


@dataclass
class OnlineMartingaleConfig(PolicyConfig):
    """Settings for `OnlineMartingaleTrainer`."""

    _VALID_DICT_FIELDS = (*PolicyConfig._VALID_DICT_FIELDS, *_DICTS)

    # The loss
    objectives: dict[str, float] | str | None = setting(
        None, f"Each objective's weight, from {', '.join(all_objectives())}. By default {DEFAULT_OBJECTIVES}."
    )
    teacher_min_auc: float = setting(
        0.6,
        "Stop before training if the teacher's answers separate true from false less well. 0 never stops.",
    )
    builtin_evidence: bool = setting(
        True, "If under a tenth of the questions have passages, add built-in ones until a third do."
    )
    window_questions: int = setting(128, "The critic and the rewards are fitted on this many last questions.")
    beta: float = setting(0.0, "Weight of the KL term to the model with its adapter off.")
    importance_sampling_cap: float = setting(
        2.0, "The most that a token may weigh for being likelier under the policy than under the sampler."
    )

    # Sampling
    num_generations: int = setting(1, "Rollouts of each question, on each branch that the objectives need.")
    max_completion_length: int | None = setting(
        None, "The most tokens sampled for a rollout. By default 512, or 2,500 for a thinking model."
    )
    temperature: float = setting(SamplingSettings().temperature, "Of the sampling, and of the belief slots.")
    steps_per_generation: int | None = setting(
        None, "Forward passes that one generation batch serves. By default gradient_accumulation_steps."
    )
    num_iterations: int = setting(1, "How often each rollout is trained on.")
    readout: str = setting("guided", "How beliefs are read. Any but guided needs a reward as the objective.")
    readout_settings: dict[str, Any] | str | None = setting(
        None, "`measure`'s settings of the read-out, such as thinking or swap_options."
    )
    prompt_settings: dict[str, Any] | str | None = setting(
        None, "`measure`'s settings of the prompt, such as domain or template."
    )
    judge: dict[str, Any] | str | None = setting(None, "The judge's `model`, `base_url` and so on.")
    use_vllm: bool = setting(False, "Sample with vLLM, which is handed the adapter.")
    vllm_mode: str = setting(
        "colocate", "On the ranks' own GPUs, or as a server.", choices=("colocate", "server")
    )
    vllm_server_base_url: str = setting("http://127.0.0.1:8000/v1", "Where the vLLM server listens.")
    vllm_server_timeout: float = setting(1200.0, "Seconds to wait for the vLLM server to start.")
    vllm_gpu_memory_utilization: float = setting(0.3, "The share of each GPU that a colocated vLLM takes.")
    vllm_tensor_parallel_size: int | None = setting(
        None, "GPUs that share one colocated vLLM. By default as many ranks as the model allows, up to 8."
    )
    vllm_enable_sleep_mode: bool = setting(True, "A colocated vLLM leaves the GPUs while the model trains.")
    sample_ahead: bool | None = setting(
        None, "Sample the next generation batch while this one trains. By default with a vLLM server."
    )
    max_logprob_gap: float | None = setting(
        0.3,
        "Stop if another sampler's log-probs differ from the policy's by more, on average. None never stops.",
    )
    sampler: dict[str, Any] | str | None = setting(
        None, "`measure`'s settings of the backend, such as batch_size or backend_options."
    )

    # Inherited settings with another default or meaning
    per_device_train_batch_size: int = setting(4, "Questions in one forward pass, with all their rollouts.")
    learning_rate: float | None = setting(None, "By default 1.5e-4 for an adapter, and 1e-5 for all weights.")
    lr_scheduler_type: str = setting("linear", "The learning-rate schedule.")
    num_train_epochs: float = setting(1.0, "Epochs over the questions.")
    activation_checkpointing: bool = setting(None, "Recompute activations. By default on a GPU.")
    share_prompts: bool = setting(True, "Compute once what the turns of a forward pass start with.")
    max_length: int | None = setting(None, "A rollout with more tokens, its prompt included, is dropped.")

    def __post_init__(self) -> None:
        if self.activation_checkpointing is None:
            self.activation_checkpointing = torch.cuda.is_available() and not self.use_cpu
        super().__post_init__()
        self._check_values()  # Flags give dicts as text, which has now been read.

    def _check_values(self) -> None:
        super()._check_values()
        for name in _COUNTS:
            value = getattr(self, name)
            self._require(name, isinstance(value, int) and value > 0, "a whole number above 0")
        self._require("temperature", self.temperature is not None, "more than 0")
        self._require("teacher_min_auc", 0 <= self.teacher_min_auc <= 1, "a number from 0 to 1")
        self._require("importance_sampling_cap", self.importance_sampling_cap >= 1, "1 or more")
        self._require("vllm_mode", self.use_vllm or self.vllm_mode == "colocate", "it only with use_vllm")
        self._require("vllm_server_timeout", self.vllm_server_timeout >= 0, "0 or more")
        for name in ("max_logprob_gap", "vllm_tensor_parallel_size"):
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "more than 0")
        passes, per_step = self.steps_per_generation, self.gradient_accumulation_steps
        is_whole = passes is None or (passes > 0 and passes % per_step == 0)
        self._require("steps_per_generation", is_whole, "a multiple of gradient_accumulation_steps")
        for name in _DICTS:
            value = getattr(self, name)
            is_json = isinstance(value, str) and value.startswith("{")
            self._require(name, value is None or isinstance(value, dict) or is_json, "a dict")
        if isinstance(self.objectives, dict):
            weights = self.objectives.values()
            are_sound = all(isinstance(w, int | float) and 0 <= w < math.inf for w in weights)
            self._require("objectives", are_sound and any(weights), "weights of 0 or more, not all 0")
            if any(all_objectives()[name].reweights for name in objective_weights(self)):
                self._refuse_what_moves_the_projection()


def objective_weights(args: OnlineMartingaleConfig) -> dict[str, float]:
    given = args.objectives if isinstance(args.objectives, dict) else DEFAULT_OBJECTIVES
    if unknown := given.keys() - all_objectives().keys():
        raise MartingaleError(
            f"there is no objective {min(unknown)!r}: choose from {', '.join(all_objectives())}"
        )
    return {name: weight for name, weight in sorted(given.items()) if weight}


def needs_teacher(args: OnlineMartingaleConfig) -> bool:
    return any(all_objectives()[name].needs_teacher for name in objective_weights(args))


def sampled_branches(args: OnlineMartingaleConfig) -> tuple[str, ...]:
    """Those that the objectives need."""
    objectives = [all_objectives()[name] for name in objective_weights(args)]
    needed = {each.branch for each in objectives}
    needed |= {branch for each in objectives if each.reward for branch in each.reward_branches}
    needed |= {*CUED_BRANCHES} if needs_teacher(args) else set()
    return tuple(sorted(filter(None, needed))) or ("own",)


def measure_settings(args: OnlineMartingaleConfig) -> MeasureSettings:
    """Of an evaluation. Training changes the branches, the option order, the count and the seed."""
    groups = {"readout_settings": ReadoutSettings, "prompt_settings": PromptSettings}
    given: dict[str, Any] = {}
    for key, group in groups.items():
        known = [each.name for each in fields(group) if each.name != "readout"]
        for name, value in (getattr(args, key) or {}).items():
            if name not in known:
                raise unknown_setting(name, known, f"{key}.")
            given[name] = value
    return MeasureSettings.of(
        temperature=args.temperature,
        top_p=1.0,
        max_new_tokens=args.max_completion_length,
        seed=args.seed,
        readout=args.readout,
        **given,
    )


def longest_rollout(args: OnlineMartingaleConfig) -> int:
    """With the longer default limit, since only a sample shows whether a model thinks."""
    return PROMPT_TOKENS + (args.max_completion_length or THINKING_TOKENS)


def has_vllm_server(args: OnlineMartingaleConfig) -> bool:
    return sampler_backend(args).get("backend") == "vllm_server"


def sampler_backend(args: OnlineMartingaleConfig) -> dict[str, Any]:
    """`sampler`, with what TRL's names for vLLM say about it."""
    given = dict(cast(dict, args.sampler or {}))
    if not args.use_vllm:
        return given
    options = dict(given.get("backend_options", {}))
    if args.vllm_mode == "server":
        url = args.vllm_server_base_url.rstrip("/").removesuffix("/v1")
        ours = {"backend": "vllm_server", "base_url": f"{url}/v1"}
    else:
        ours = {"backend": "vllm"}
        options.setdefault("gpu_memory_utilization", args.vllm_gpu_memory_utilization)
        if revision := (args.model_init_kwargs or {}).get("revision"):
            options["engine_args"] = {"revision": revision} | options.get("engine_args", {})
    return ours | {"chat_template_kwargs": args.chat_template_kwargs} | given | {"backend_options": options}
