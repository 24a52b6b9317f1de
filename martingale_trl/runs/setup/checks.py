"""The checks that need torch, a tokenizer or a server. They load no weights, and share one child process."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from martingale_trl.backends.adapters import refuse_embedding_lora
from martingale_trl.backends.backend import REASONING_TOKENS, THINKING_TOKENS, check_backend
from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.data.config_file import build_config
from martingale_trl.data.records import Record
from martingale_trl.data.thinking import KNOWN_MARKS
from martingale_trl.errors import MartingaleError, naming
from martingale_trl.hardware import count_gpus
from martingale_trl.objectives.rewards import RewardSettings, missing_input
from martingale_trl.runs.jobs.children import call_once
from martingale_trl.runs.jobs.launch import Launch
from martingale_trl.runs.publishing.hub import check_hub
from martingale_trl.runs.questions.split import draw_questions
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.setup.preflight import Prepared

logger = logging.getLogger(__name__)

_MEASURED_PROMPTS = 200


@dataclass(frozen=True)
class Checked:
    """What the checks learnt of a run."""

    reward: RewardSettings
    prompt_tokens: float = 0
    """On average."""
    token_limit: int = 0
    """Of a trace."""
    sampled_turns: int = 1
    """For each sample of a question in the online trainer."""
    trained_turns: int = 1


def check_all(runs: Sequence[Prepared], *, is_dry_run: bool = False) -> list[Checked]:
    """For each run. The seeds of a sweep's arm are checked as one."""
    arms = {run.arm_label: run for run in runs}
    for run in arms.values():
        if run.config.hub:
            check_hub(run.config.hub)
    small = [replace(run, stored_rollouts=None, held_out_texts=[]) for run in arms.values()]
    results = call_once("checking", f"{__name__}:check_in_child", small, is_dry_run) if runs else []
    checked = {}
    for (label, run), result in zip(arms.items(), results, strict=True):
        checked[label] = build_config(Checked, result, "the checks' result")
        with naming(label):
            _check_reward_inputs(run, checked[label].reward)
    return [checked[run.arm_label] for run in runs]


def _check_reward_inputs(run: Prepared, reward: RewardSettings) -> None:
    rows = [
        Record(q.id, q.id, beliefs=[0.5, 0.5], outcome=q.outcome, stated_probability=0.5)
        for q in run.questions("train")
    ]
    stored = [record for record in run.stored_rollouts or () if record.drop_cause is None]
    for source, records in (("training question", rows), ("stored rollout", stored)):
        if records and all(missing_input(record, reward) for record in records):
            raise MartingaleError(
                f"every {source} has {missing_input(records[0], reward)}, which reward_mode "
                f"{reward.reward_mode!r} needs. Add it, or choose another training.reward_mode."
            )


def check_in_child(runs: list[Prepared], is_dry_run: bool) -> list[dict[str, Any]]:
    results = []
    for run in runs:
        with naming(run.arm_label):
            results.append(asdict(_check(run, is_dry_run)))
    return results


def _check(run: Prepared, is_dry_run: bool) -> Checked:
    from martingale_trl.runs.jobs.training_job import check_recipe  # It imports torch.

    config = run.config
    checked = check_recipe(run)
    if config.accelerate_config is not None:
        _check_launch(Launch.read(config.accelerate_config), is_dry_run)
    if config.capabilities and config.capabilities.tasks:
        from martingale_trl.evals.lm_eval_tasks import check_tasks

        check_tasks(config.capabilities.tasks)
    if not config.samples_anything:
        return checked
    check_backends(config, run.model, run.adapter)
    return _with_prompts(checked, run)


def _check_launch(launch: Launch, is_dry_run: bool) -> None:
    """Or too few machines or GPUs would show only after the first hours of sampling."""
    launch.check()
    if not is_dry_run:
        launch.nodes()
    if (found := count_gpus()) < launch.gpus_per_machine:
        shortage = f"{launch.path} asks for {launch.gpus_per_machine} GPU(s), and this machine shows {found}."
        # A dry run may be on a login node, and DeepSpeed can run its ranks on CPUs.
        if found and not is_dry_run:
            raise MartingaleError(f"{shortage} Lower its num_processes, or check CUDA_VISIBLE_DEVICES.")
        logger.warning(shortage)


def check_backends(config: RunConfig, model: str, adapter: str | None) -> None:
    served = check_backend(config.serving(model, adapter).build())
    if served and not served.is_self_hosted and config.samples_trained_weights:
        raise MartingaleError(
            f"{config.policy.base_url} is no vLLM or SGLang server, so it cannot load each round's adapter. "
            "Serve the model with one of those, or drop policy.base_url."
        )
    if config.policy.backend == "vllm" or (served and served.engine == "vllm"):
        refuse_embedding_lora(config.training.get("lora_target_modules"), "training.lora_target_modules")
    if config.judge:
        check_backend(config.judge.build())


def _with_prompts(checked: Checked, run: Prepared) -> Checked:
    config = run.config
    prompts = [run.template.messages(q) for q in draw_questions(run.questions("train"), _MEASURED_PROMPTS, 0)]
    trust = bool(config.training.get("trust_remote_code"))
    chat = ChatTokenizer(run.model, config.chat_template_kwargs, trust_remote_code=trust)
    template, opening = str(chat.tokenizer.chat_template), chat.turn_opening(prompts[0]).rstrip()
    has_marks = any(marks.open in template or marks.open in opening for marks in KNOWN_MARKS)
    thinks = has_marks and not opening.endswith(tuple(marks.close for marks in KNOWN_MARKS))
    if thinks and config.readout == "self_report":
        logger.warning(
            f"{config.model} has a thinking mode, in which a model seldom states its prior first, so "
            "self_report may read few traces. Leave `readout` out, or turn thinking off."
        )
    limit = config.sampling.max_new_tokens or (THINKING_TOKENS if thinks else REASONING_TOKENS)
    _warn_of_lengths(config, limit)
    return replace(
        checked, prompt_tokens=fmean(len(chat.encode(each)) for each in prompts), token_limit=limit
    )


def _warn_of_lengths(config: RunConfig, token_limit: int) -> None:
    """Long traces are not a random part of all, so losing them biases what is left."""
    engine = config.policy.backend_options.get("engine_args")
    limits = {
        "training.max_length": (config.max_length, "not be trained on"),
        "max_model_len": (isinstance(engine, dict) and engine.get("max_model_len"), "be cut off early"),
    }
    for name, (limit, fate) in limits.items():
        if type(limit) is int and 0 < limit <= token_limit:
            logger.warning(
                f"sampling.max_new_tokens is {token_limit} and {name} is {limit}: long traces will {fate}."
            )
