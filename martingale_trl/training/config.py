"""The settings that both trainers share, and those of `MartingaleTrainer`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from trl import SFTConfig

from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.hardware import fastest_dtype
from martingale_trl.objectives.critic import CRITIC
from martingale_trl.objectives.rewards import RewardSettings, objectives
from martingale_trl.training._private import BaseConfig
from martingale_trl.training.loss import LossSettings

_COUNTS = (
    "answer_credit_tokens",
    "gradient_accumulation_steps",
    "max_length",
    "per_device_eval_batch_size",
    "per_device_train_batch_size",
    "projection_degree",
    "vocab_chunk_size",
)


def setting(default: Any, help: str, *, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help} | ({"choices": choices} if choices else {}))


@dataclass
class PolicyConfig(BaseConfig):
    """Settings of both trainers: those of TRL's `SFTConfig`, and the ones below."""

    # The reward
    info_coef: float = setting(
        0.0, "Weight of the penalty on updates smaller than info_eps. At 1 it can swamp the reward."
    )
    info_eps: float = setting(0.02, "The smallest update that counts as an update.")
    brier_source: str = setting(
        "posterior",
        "What the Brier reward scores: the read-out's forecast, which a judge moderates, or the model's own.",
        choices=("posterior", "stated"),
    )
    combined_weight: float = setting(0.5, "The martingale reward's weight in the combined reward.")
    scale_rewards: str = setting(
        "none",
        "Whether to divide centred rewards by their standard deviation. Unscaled, rewards A, B and C differ "
        "about 100-fold in size, so one beta means three different things.",
        choices=("none", "std"),
    )
    reward_scale: float = setting(1.0, "Factor on every advantage.")
    shuffle_rewards: bool = setting(False, "A negative control: give the advantages to random rows.")

    # The projection
    projection_degree: int = setting(
        RewardSettings.projection_degree, "The highest power of the prior that must not predict the update."
    )
    projection_guards: bool = setting(
        RewardSettings.projection_guards,
        "Keep the priors' mean and spread, mean |d| and the zero updates. If the bias is most of each "
        "update, that bounds the step: turn it off if projection/step stays small.",
    )
    projection_mean_abs_update: float | None = setting(
        None, "The mean |d| to keep. By default the rows' own; in later rounds give the first round's."
    )
    projection_zero_update_share: float | None = setting(
        None, "The share of zero updates to keep, chosen in the same way."
    )
    projection_shrink: bool = setting(
        RewardSettings.projection_shrink, "Remove only z² / (1 + z²) of a bias of z standard errors."
    )
    projection_min_effective_share: float = setting(
        RewardSettings.projection_min_effective_share, "Bound the step to keep this share of effective rows."
    )

    # The loss mask
    answer_credit_tokens: int | None = setting(
        None,
        "Credit only this many last sampled tokens. By default the critic credits the final number, and the "
        "other rewards every sampled token.",
    )
    credit_content_only: bool = setting(False, "Give no credit to special and whitespace tokens.")

    # Rows and speed
    chat_template_kwargs: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "Passed to the chat template, for conversations without token ids."}
    )
    vocab_chunk_size: int = setting(8192, "Vocabulary entries whose logits exist at one time.")

    overwrite_output_dir: bool = setting(
        False, "Delete the checkpoints and the model that output_dir holds, unless resuming."
    )
    save_rounded_weights: bool | None = setting(
        None, "Allow training all weights in half precision under DeepSpeed, whose saves round steps away."
    )

    # Inherited settings whose defaults do not suit a policy gradient
    weight_decay: float = setting(0.01, "AdamW's weight decay.")
    bf16: bool | None = setting(None, "Mixed precision. By default on where a GPU has bf16.")
    logging_nan_inf_filter: bool = setting(False, "Has no effect: a non-finite loss stops the run.")
    remove_unused_columns: bool = setting(False, "Has no effect: the trainer reads its own columns.")

    @property
    def shows_progress(self) -> bool:
        return self.should_log and not self.disable_tqdm

    def __post_init__(self) -> None:
        check_config(self)
        if self.deepspeed:
            require_extra("deepspeed", needed_by="the `deepspeed` setting")
        if self.bf16 is None:
            on_gpu = torch.cuda.is_available() and not self.use_cpu
            self.bf16 = on_gpu and not self.fp16 and fastest_dtype() == "bfloat16"
        if not self.bf16 and os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16":
            # The launcher's precision would otherwise meet weights that were loaded for another.
            os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
        direction = self.greater_is_better  # type: ignore[has-type]
        if direction is None and self.metric_for_best_model is not None:
            self.greater_is_better = _greater_is_better(self.metric_for_best_model)
        super().__post_init__()

    def _check_values(self) -> None:
        # The parser checks the choices of flags, but not those of a YAML file.
        inherited = {each.name for each in fields(SFTConfig)}
        for each in fields(self):
            if each.name not in inherited and "choices" in each.metadata:
                choices, value = each.metadata["choices"], getattr(self, each.name)
                self._require(each.name, value in (*choices, each.default), " or ".join(choices))
        for name in ("info_coef", "info_eps"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "0 or more")
        self._require("beta", self.beta is None or 0 <= self.beta < math.inf, "0 or more")
        for name in ("reward_scale", "temperature"):
            value = getattr(self, name)
            self._require(name, value is None or 0 < value < math.inf, "more than 0")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None or name not in ("answer_credit_tokens", "max_length"):
                self._require(name, isinstance(value, int) and value > 0, "a whole number above 0")
        self._require("combined_weight", 0 <= self.combined_weight <= 1, "a number from 0 to 1")
        for name in ("projection_mean_abs_update", "projection_zero_update_share"):
            if (value := getattr(self, name)) is not None:
                self._require(name, 0 <= value < 1, "a number from 0 to below 1")
                self._require(name, self.projection_guards, "it only with projection_guards")
        share = self.projection_min_effective_share
        self._require("projection_min_effective_share", 0 < share < 1, "a number between 0 and 1")
        self._require("num_train_epochs", self.num_train_epochs > 0 or self.max_steps > 0, "more than 0")
        self._require("max_steps", self.max_steps != 0, "more than 0, or -1 to count in epochs")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise MartingaleError(f"{name}={getattr(self, name)!r} is not valid. Use {wanted}.")

    def _refuse_unsupported(self) -> None:
        """These SFT settings would otherwise be ignored without a word."""
        no_padding = "batches already hold no padding where the model allows it"
        sorts_by_length = self.train_sampling_strategy not in ("random", "sequential")
        not_this_loss = "it is no part of this loss"
        stored = "training_args.bin would store it, so set HF_TOKEN instead"
        has_token = isinstance(loads_with := self.model_init_kwargs, dict) and loads_with.get("token")
        for name, is_set, reason in (
            ("packing", self.packing or self.eval_packing, no_padding),
            ("train_sampling_strategy", sorts_by_length, no_padding),
            ("loss_type", self.loss_type == "dft", not_this_loss),
            ("label_smoothing_factor", self.label_smoothing_factor, not_this_loss),
            ("router_aux_loss_coef", self.router_aux_loss_coef, not_this_loss),
            ("neftune_noise_alpha", self.neftune_noise_alpha, "noise makes the policy unlike the sampler"),
            ("completion_only_loss", self.completion_only_loss is False, "prompts never get credit"),
            ("dataloader_drop_last", self.dataloader_drop_last, "a short last batch is weighted exactly"),
            ("ignore_data_skip", self.ignore_data_skip, "a resumed training would repeat rows"),
            ("hub_token", self.hub_token, stored),
            ("a token in model_init_kwargs", has_token, stored),
            ("chat_template_path", self.chat_template_path, "rows keep the sampler's template"),
        ):  # fmt: skip
            if is_set:
                raise MartingaleError(f"this trainer does not take {name}: {reason}. Leave it unset.")

    def _refuse_what_moves_the_projection(self, *also: tuple[str, bool]) -> None:
        """With any of these, the loss would come to rest elsewhere than at the reweighted policy."""
        for name, is_set in (
            ("answer_credit_tokens", self.answer_credit_tokens is not None),
            ("credit_content_only", self.credit_content_only),
            ("scale_rewards", self.scale_rewards == "std"),
            ("info_coef", self.info_coef > 0),
            ("reward_scale", self.reward_scale > 1),
            *also,
        ):
            if is_set:
                raise MartingaleError(
                    f"the projection does not take {name}={getattr(self, name)!r}: it "
                    "weights whole completions, over the whole round, and stops by itself. Leave it unset."
                )


@dataclass
class MartingaleConfig(PolicyConfig):
    """Settings for `MartingaleTrainer`."""

    # The reward
    reward_mode: str = setting(
        CRITIC,
        "The reward to train on. On records with no mean prior, critic is martingale, the published reward.",
        choices=tuple(objectives()),
    )
    ols_scope: str = setting(
        "round",
        "Fit, centre and scale on all rows, or anew on each optimiser step's rows. In a step of under 64 "
        "rows, a row predicts its own update, which rewards not updating.",
        choices=("round", "batch"),
    )

    # The loss
    logprob_reduction: str | None = setting(
        None,
        "How a row's credited log-probs are joined: by default sum for the critic and the projection, "
        "else mean.",
        choices=("mean", "sum"),
    )
    temperature: float | None = setting(
        None, "Divides the logits. By default each row's own sampling temperature, else 1."
    )
    clip_epsilon: float = setting(0.0, "The PPO clip range. 0 is plain REINFORCE.")
    beta: float | None = setting(None, "Weight of the KL term: by default 0.1, or 0 in the projection.")
    kl_reference: str | None = setting(
        None,
        "The base model, or the policy at the start of the round. By default base, or start for the critic: "
        "in a later round the base would pull the bias back.",
        choices=("base", "start"),
    )
    max_kl_ratio: float | None = setting(
        3.0, "Stop the critic's round once its KL is this many times what removing the bias takes."
    )
    builtin_evidence: bool = setting(
        True, "Add a quarter as many chats with built-in passages, in which the critic holds the number."
    )
    kl_scope: str = setting(
        "completion", "The tokens that the KL term averages over.", choices=("completion", "credited")
    )
    # Not `bool | None`, for which the parser would not take a bare --disable_dropout.
    disable_dropout: bool = setting(
        None, "Turn off dropout, the adapter's too. By default for the critic and the projection."
    )

    share_prompts: bool = setting(
        False, "Keep the samples of a prompt in one batch, and compute it once. It pays for long prompts."
    )

    # Inherited settings with another default or meaning
    learning_rate: float | None = setting(None, "By default 3e-5 for an adapter, and 1e-6 for all weights.")
    lr_scheduler_type: str = setting("constant", "The learning-rate schedule.")
    num_train_epochs: float = setting(1.0, "Epochs over the round's rows.")
    per_device_train_batch_size: int = setting(4, "The most rows in one forward pass.")
    max_length: int | None = setting(4096, "A row with more tokens, its prompt included, is dropped.")

    def _check_values(self) -> None:
        super()._check_values()
        self._require("clip_epsilon", 0 <= self.clip_epsilon < math.inf, "0 or more")
        self._require("max_kl_ratio", self.max_kl_ratio is None or self.max_kl_ratio > 0, "more than 0")
        if objectives()[self.reward_mode].reweights:
            self._refuse_what_moves_the_projection(
                ("clip_epsilon", self.clip_epsilon > 0),
                ("ols_scope", self.ols_scope == "batch"),
                ("logprob_reduction", self.logprob_reduction == "mean"),
            )


def _greater_is_better(metric: str) -> bool:
    """transformers would take any figure but a loss to be better when it is greater."""
    if metric.endswith(("loss", "kl", "brier_prior", "brier_posterior", "violation", "n_dropped")):
        return False
    if metric.endswith(
        ("auc_posterior_mean", "evidence_gap", "hold_rate", "update_rate", "first_right_share")
    ):
        return True
    raise MartingaleError(
        f"metric_for_best_model={metric!r} has no best direction of its own: a slope, drift or anchoring is "
        "best at 0. Choose by brier_posterior, or set greater_is_better."
    )


def fill_defaults(args: PolicyConfig, defaults: Mapping[str, Any]) -> None:
    """Set what the user left unset. A default that was filled in earlier counts as unset."""
    filled = args.filled_defaults = dict(getattr(args, "filled_defaults", {}))
    declared = {each.name: each.default for each in fields(args)}
    for name in defaults.keys() & declared.keys():
        if getattr(args, name) in (None, declared[name], filled.get(name)):
            setattr(args, name, defaults[name])
            filled[name] = defaults[name]
    # transformers has already put the unset rate in place of "auto" in a DeepSpeed config.
    for section, key in (("optimizer", "lr"), ("scheduler", "warmup_max_lr")) if args.deepspeed else ():
        params = args.hf_deepspeed_config.config.get(section, {}).get("params", {})
        if key in params and params[key] is None:
            params[key] = args.learning_rate


def check_config(args: PolicyConfig) -> None:
    """The trainer calls it again, since a script may have assigned to the config."""
    args._check_values()
    args._refuse_unsupported()


def reward_settings(args: PolicyConfig) -> RewardSettings:
    """The online config has no `reward_mode`: its trainer fills in each of its objectives in turn."""
    values = {
        each.name: getattr(args, each.name) for each in fields(RewardSettings) if hasattr(args, each.name)
    }
    values.setdefault("reward_mode", "martingale")
    return RewardSettings(**values)


def loss_settings(args: MartingaleConfig) -> LossSettings:
    """With the mode's defaults. The config never stores those, or they would outlive a change of mode."""
    objective = objectives()[args.reward_mode]
    reweights, credits_answer = objective.reweights, objective.credits_answer
    comes_to_rest = reweights or credits_answer
    # These act on the reward or the log-prob of the sampled number, so they need plain REINFORCE or PPO.
    of_a_draw = (args.clip_epsilon, args.answer_credit_tokens, args.info_coef, args.scale_rewards == "std")
    return LossSettings(
        reweights=reweights,
        logprob_reduction=args.logprob_reduction or ("sum" if comes_to_rest else "mean"),
        clip_epsilon=args.clip_epsilon,
        beta=(0.0 if reweights else 0.1) if args.beta is None else args.beta,
        disable_dropout=comes_to_rest if args.disable_dropout is None else args.disable_dropout,
        credits_answer=credits_answer,
        kl_reference=args.kl_reference or ("start" if credits_answer else "base"),
        shifts_slot=credits_answer and not any(of_a_draw),
    )


def round_settings(args: MartingaleConfig) -> dict[str, Any]:
    """Those that a trainer uses as it is built, so that a later change would reach only part of the loss."""
    ours = {each.name for each in fields(args)} - {each.name for each in fields(SFTConfig)}
    ours.remove("save_rounded_weights")  # An older checkpoint sets it, after the trainer is built.
    return {name: getattr(args, name) for name in sorted(ours | {"max_length"})}
