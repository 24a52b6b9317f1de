"""What a reward function knows of `GRPOTrainer` or `RLOOTrainer`: one call's rows, and the latest beliefs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from martingale_trl.data.cells import to_completion, to_list
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.outcomes import to_outcome
from martingale_trl.data.records import Record
from martingale_trl.elicitation.elicit import read_beliefs
from martingale_trl.elicitation.readouts.self_report import SelfReport
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.score import Score, score_quietly

_FORMAT_VERSION = 1
_COLUMNS = ("question_id", "beliefs", "outcome")
_ARGUMENTS = ("prompts", "completions", "completion_ids", "log_metric", "log_extra")


class RewardCall:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        # No argument says whether the batch is for evaluation, or how rewards will be scaled.
        # `log_metric` is a method of the trainer, which does.
        trainer = getattr(arguments.get("log_metric"), "__self__", None)
        if not (hasattr(trainer, "reward_funcs") and all(name in arguments for name in _ARGUMENTS)):
            raise MartingaleError(
                "this reward must be called by GRPOTrainer or RLOOTrainer. Put it in reward_funcs, or have "
                f"your wrapper pass on every keyword argument, with {', '.join(_ARGUMENTS)}."
            )
        self.trainer: Any = trainer
        self.arguments = arguments

    @property
    def is_training(self) -> bool:
        return self.trainer.model.training

    @property
    def is_in_last_step(self) -> bool:
        """Whether training ends with the optimiser step, or the steps, that this batch feeds."""
        args, state = self.trainer.args, self.trainer.state
        steps = args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps
        return state.global_step + math.ceil(steps) >= state.max_steps

    def records(self) -> list[Record]:
        """This rank's completions, with their self-reported beliefs. Equal prompts are one question."""
        tokenizer = getattr(self.trainer.processing_class, "tokenizer", self.trainer.processing_class)
        end_ids = {*self.trainer.eos_token_ids, tokenizer.pad_token_id}
        rows = zip(*(self.arguments[name] for name in _ARGUMENTS[:3]), strict=True)
        traces = [
            Record(
                id=str(row),
                question_id=fingerprint(repr(prompt))[:12],
                completion=_text(completion),
                outcome=self._outcome(row, prompt),
                finish_reason="stop" if ids and ids[-1] in end_ids else "length",
            )
            for row, (prompt, completion, ids) in enumerate(rows)
        ]
        return read_beliefs(traces, SelfReport())

    def distortions(self) -> list[str]:
        """The trainer's settings that work against these rewards. GRPO's default scaling is refused."""
        args, found = self.trainer.args, []
        by_group = (
            "divides by each group's standard deviation, so a slight bias or error counts as much as a gross "
            "one, and the best answer is no longer the calibrated one."
        )
        if getattr(args, "multi_objective_aggregation", None) == "normalize_then_sum":
            found.append(f"normalize_then_sum {by_group} Use sum_then_normalize.")
        elif getattr(args, "scale_rewards", None) == "group":
            raise MartingaleError(f'scale_rewards="group" {by_group} Set it to "batch" or "none".')
        if args.mask_truncated_completions:
            found.append("mask_truncated_completions=True hides the penalty on completions that are cut off.")
        return found

    def _outcome(self, row: int, prompt: Any) -> int | None:
        if "outcome" not in self.arguments:
            return None
        try:
            options = (
                to_list(self.arguments["options"][row], "options") if "options" in self.arguments else None
            )
            return to_outcome(self.arguments["outcome"][row], "outcome", [str(o) for o in options or ()])
        except MartingaleError as error:
            raise MartingaleError(f"the row with the prompt ...{repr(prompt)[-120:]}: {error}") from None


def _text(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """All that the model wrote. A tool's result is not its belief."""
    if isinstance(completion, str):
        return completion
    turns = [
        {**message, "content": message.get("content"), "tool_calls": None}
        for message in completion
        if message.get("role") == "assistant"
    ]
    return "\n".join(to_completion(turn, "completion") or "" for turn in turns)


@dataclass
class Window:
    """The latest training completions. They live in the trainer's state, and so in its checkpoints."""

    records: list[Record] = field(default_factory=list)
    """Unreadable ones too, so that old beliefs age out even when no new ones come."""
    n_seen: int = 0
    n_readable: int = 0
    n_rewarded: int = 0
    """These three count the whole run."""

    @classmethod
    def load(cls, state: Any, key: str) -> Self | None:
        stored = state.stateful_callbacks.get(key)
        if stored is None:
            return None
        try:
            if stored["format_version"] != _FORMAT_VERSION:
                raise ValueError(f"format_version is {stored['format_version']}")
            rows = zip(*(stored[name] for name in _COLUMNS), strict=True)
            records = [Record(id="", **dict(zip(_COLUMNS, row, strict=True))) for row in rows]
            return cls(records, stored["n_seen"], stored["n_readable"], stored["n_rewarded"])
        except (KeyError, TypeError, ValueError) as error:
            raise MartingaleError(
                f"the checkpoint's trainer_state.json has a {key!r} that cannot be read ({error!r}). "
                "Resume with the version that wrote it, or delete that entry to start with an empty window."
            ) from None

    def save(self, state: Any, key: str) -> None:
        state.stateful_callbacks[key] = {
            "format_version": _FORMAT_VERSION,
            "n_seen": self.n_seen,
            "n_readable": self.n_readable,
            "n_rewarded": self.n_rewarded,
            **{name: [getattr(record, name) for record in self.records] for name in _COLUMNS},
        }

    def add(self, batch: Sequence[Record], size: int) -> None:
        """A batch larger than the window is kept whole: its end would be only the last ranks' prompts."""
        self.records = [*self.records, *batch][-max(size, len(batch)) :]
        self.n_seen += len(batch)

    def score(self) -> Score | None:
        return score_quietly(self.records) if self.records else None
