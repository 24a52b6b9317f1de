"""The model card of a trained adapter or model."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from martingale_trl import __version__
from martingale_trl.reporting.rows import capability_rows, change_rows, score_rows, verdict_explanation
from martingale_trl.reporting.tables import markdown_table, markdown_text
from martingale_trl.stats.capabilities import CapabilityChange
from martingale_trl.stats.compare import Comparison
from martingale_trl.training.card_usage import usage

PLOT_NAME = "prior_against_update.png"

# Only these reach the card. Other settings can hold paths, prompts, addresses or keys.
_SHOWN_SETTINGS = (
    "rounds", "chosen_round", "readout", "samples_per_question", "schedule", "steps_per_round",
    "online", "objectives",
    "reward_mode", "shuffle_rewards", "info_coef", "combined_weight", "brier_source", "scale_rewards",
    "reward_scale", "answer_credit_tokens", "beta", "kl_reference", "clip_epsilon", "learning_rate",
    "projection_degree", "projection_guards", "projection_shrink", "lora_r", "lora_alpha", "seed",
)  # fmt: skip

_METHOD = """\
A rational reasoner is moved by evidence, and by nothing else. So its next update cannot be predicted from its
present belief: the Martingale Score ([arXiv 2512.02914](https://arxiv.org/abs/2512.02914)), the slope of the
update on the prior, is 0. Nor does a bare opinion sway it, or its own first reply anchor it. Training sampled
the model's replies, read beliefs from them, and took gradient steps with these settings."""

_LIMITS = """\
The figures hold for these questions and this read-out of beliefs, in one training run. Another read-out can
change the slope's sign. A model that never updates has no sway and a slope of 0, so read those with its use
of evidence and its Brier scores. Nothing but what these tables show was measured."""


def model_card(
    repo_id: str,
    *,
    base_model: str | None,
    is_adapter: bool,
    comparison: Comparison | None,
    settings: Mapping[str, Any],
    capabilities: Sequence[CapabilityChange] = (),
) -> str:
    """A README for the Hub. With a comparison, it shows the picture `PLOT_NAME` beside it.

    Args:
        base_model: Its name on the Hub, or None if it exists only locally.
        comparison: The start against this model, on held-out questions. None if it was not measured.
        settings: Flat, under the names of the YAML keys. Those outside a fixed list are ignored.
    """
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["trl", "martingale"],
    }
    base = "a local model that is not on the Hub"
    if base_model is not None:
        metadata |= {"base_model": base_model, "base_model_relation": "adapter" if is_adapter else "finetune"}
        base = f"[{markdown_text(base_model)}](https://huggingface.co/{base_model})"
    shown = [[name, str(settings[name])] for name in _SHOWN_SETTINGS if settings.get(name) is not None]
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {markdown_text(repo_id.rpartition('/')[2])}",
        f"{'An adapter for' if is_adapter else 'A fine-tuning of'} {base}, trained with martingale-trl "
        f"{__version__}.",
        "## Before and after",
        *_results(comparison, capabilities),
        "## Method",
        _METHOD,
        *([markdown_table([["Setting", "Value"], *shown])] if shown else []),
        usage(repo_id, is_adapter, has_local_base=base_model is None),
    ]
    return "\n\n".join(parts)


def _results(comparison: Comparison | None, capabilities: Sequence[CapabilityChange]) -> list[str]:
    if comparison is None:
        return ["This model was not evaluated, so nothing is known about what the training did."]
    return [
        f"**Verdict: {comparison.verdict}.** {markdown_text(verdict_explanation(comparison))}",
        f"![Prior against update, before and after training]({PLOT_NAME})",
        markdown_table(score_rows({"Before": comparison.before, "After": comparison.after}, brief=True)),
        markdown_table(change_rows(comparison)),
        *([markdown_table(capability_rows(capabilities))] if capabilities else []),
        *(f"Warning: {markdown_text(warning)}" for warning in comparison.decisive_warnings),
        _LIMITS,
    ]
