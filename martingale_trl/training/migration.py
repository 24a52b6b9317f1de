"""Checkpoints of 0.1.0 and 0.2.0, which stored hashes of some settings and left their defaults unsaid.

Every name and form here is as those releases had it, and must not follow later changes.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from safetensors import safe_open

from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError
from martingale_trl.training import checkpoints
from martingale_trl.training.batches import Schedule
from martingale_trl.training.config import PolicyConfig, loss_settings
from martingale_trl.training.online_config import OnlineMartingaleConfig, measure_settings, objective_weights

BRIEF = "brief"
"""A token limit: `BRIEF_TOKENS` for a guided turn of a model that does not think, else `FULL_TOKENS`."""
BRIEF_TOKENS, FULL_TOKENS = 48, 2500
OFFLINE_DEFAULTS = {
    "learning_rate": 1e-6,
    "cuts_prompts": True,
    "reward_mode": "martingale",
    "save_rounded_weights": True,
}
ONLINE_DEFAULTS = {
    "learning_rate": 1.5e-4,
    "objectives": {"consistency": 1.0, "brier_loss": 10.0},
    "max_completion_length": BRIEF,
    "save_rounded_weights": True,
    "renamed_objectives": {"critic": "critic_0_2"},
    "sample_ahead": False,
}
_REWARD_SETTINGS = (
    "reward_mode", "info_eps", "info_coef", "brier_source", "combined_weight", "scale_rewards",
    "reward_scale", "shuffle_rewards", "seed", "projection_degree", "projection_guards",
    "projection_mean_abs_update", "projection_zero_update_share", "projection_shrink",
    "projection_min_effective_share",
)  # fmt: skip


def rename_objectives(args: PolicyConfig, defaults: Mapping[str, Any]) -> None:
    """A name that has since been given to another objective keeps its meaning for an older checkpoint."""
    names = defaults.get("renamed_objectives")
    if names and isinstance(args, OnlineMartingaleConfig) and isinstance(args.objectives, dict):
        args.objectives = {names.get(name, name): weight for name, weight in args.objectives.items()}


def settings_left_in(checkpoint: Path) -> dict[str, Any]:
    """Those that the files of transformers and PEFT give away."""
    settings = {"total steps": checkpoints.state_of(checkpoint)["max_steps"]}
    if (checkpoint / "adapter_config.json").exists():
        adapter = PeftConfig.from_pretrained(str(checkpoint))
        settings |= checkpoints.adapter_settings(adapter)
        settings["model"] = Path(adapter.base_model_name_or_path or "").name
    if (checkpoint / "scheduler.pt").exists():
        rates = torch.load(checkpoint / "scheduler.pt", weights_only=True).get("base_lrs")
        settings |= {"learning_rate": rates[0]} if rates else {}
    return settings


def require_same_round(file: Path, first_epoch: Schedule, frozen_models: list[str]) -> None:
    """`frozen_models` names an adapter's base and the reference model, where there are such."""
    args, loss = first_epoch.args, loss_settings(first_epoch.args)
    values = [getattr(args, name) for name in _REWARD_SETTINGS]
    reward = [value if isinstance(value, str | None) else float(value) for value in values]
    digest = hashlib.sha256(json.dumps([reward, first_epoch.refit_each_step]).encode())
    for step in first_epoch.steps:
        rows = [first_epoch.data.rows[index] for index in step]
        read = [(r.key, r.record.beliefs, r.record.outcome, r.record.stated_probability) for r in rows]
        digest.update(json.dumps(read).encode())
        if loss.reweights:
            digest.update(json.dumps([row.record.question_id for row in rows]).encode())
    of_loss = [float(loss.beta), float(loss.clip_epsilon), loss.kl_reference, loss.logprob_reduction]
    of_loss += [args.answer_credit_tokens, args.credit_content_only, loss.disable_dropout]
    with safe_open(file, "numpy") as stored:
        if stored.metadata()["round"] != digest.hexdigest() + repr(frozen_models + of_loss):
            raise _changed(file.parent, "rows, seed, global batch, base model or loss settings")


def require_same_online_run(
    file: Path, args: OnlineMartingaleConfig, questions: Sequence[Question], readout: str, sizes: list[int]
) -> None:
    """`sizes` are the questions of a step, and the steps of a generation batch."""
    as_written = [
        f"Question(id={q.id!r}, text={q.text!r}, background={q.background!r}, options={q.options!r}, "
        f"outcome={q.outcome!r}, metadata={q.metadata!r})"
        for q in questions
    ]
    reading = measure_settings(args).reading
    weights = {name.removesuffix("_0_2"): float(weight) for name, weight in objective_weights(args).items()}
    parts = {
        "questions": f"[{', '.join(as_written)}]",
        "seeds": [args.seed, args.data_seed],
        "batch sizes": [*sizes, args.num_iterations, args.num_generations],
        "objectives": [weights, float(args.beta), args.shuffle_rewards],
        "sampling settings": [
            float(args.temperature),
            args.max_completion_length,
            args.prompt_settings,
            args.chat_template_kwargs,
        ],
        "read-out settings": [
            readout,
            f"ReadoutSettings(judge_max_new_tokens={reading.judge_max_new_tokens!r}, "
            f"judge_prompt={reading.judge_prompt!r}, probe_prompt={reading.probe_prompt!r}, "
            f"branches=('own', 'forced', 'hidden'), swap_options={reading.swap_options!r}, "
            f"two_turn={reading.two_turn!r}, thinking={reading.thinking!r})",
        ],
    }
    stored = json.loads(file.read_text(encoding="utf-8"))["course"]
    if changed := [name for name, part in parts.items() if stored[name] != fingerprint(part)]:
        raise _changed(file.parent, " and ".join(changed))


def _changed(checkpoint: Path, what: str) -> MartingaleError:
    return MartingaleError(
        f"{checkpoint} was trained with other {what}. Restore them, or begin a new training with its "
        "weights as the model."
    )
