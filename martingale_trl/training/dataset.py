"""A data set made ready to train on: its usable rows, their advantages, and a count of the rest."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from datasets import IterableDataset

from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.record_files import records_from_rows
from martingale_trl.data.records import Record, describe_drops
from martingale_trl.errors import MartingaleError, naming
from martingale_trl.objectives.critic import missing_mean
from martingale_trl.objectives.rewards import Advantages, compute_advantages, missing_input, objectives
from martingale_trl.training.config import MartingaleConfig, loss_settings, reward_settings
from martingale_trl.training.held_rows import held_records
from martingale_trl.training.tokenization import (
    NO_NUMBER,
    TOO_LONG,
    UNLIKE_TEMPLATE,
    RecordTokenizer,
    TokenizedRecord,
)

logger = logging.getLogger(__name__)

Rollouts = Iterable[Mapping[str, Any]] | Sequence[Record]

_ROWS_PER_HELD_ROW = 4
_FIXES = {
    "no outcome": "Add an outcome column, or use reward_mode='martingale'.",
    "no stated_probability": "Add a stated_probability column, or use brier_source='posterior'.",
    "no prior_mean": "The critic needs guided rollouts with log-probs. Else use reward_mode='martingale'.",
    "no posterior_mean": "Keep that column of the guided rollouts, or use reward_mode='martingale'.",
    "empty prompt": "Each row needs a prompt column.",
    "no credited token": "Each row needs a completion column with sampled text that the loss mask keeps.",
    NO_NUMBER: "The critic needs the digits after '0.' there. Else use reward_mode='martingale'.",
    TOO_LONG: "Raise max_length.",
    UNLIKE_TEMPLATE: "Give the sampler's chat_template_kwargs, and completions with the model's own marks.",
}


@dataclass(frozen=True, eq=False)
class PreparedDataset:
    name: str
    rows: list[TokenizedRecord]
    advantages: Advantages
    drops: Counter[str]
    other_branches: Counter[str]
    """Rows of the branches that the reward has no use for. They are no failures."""

    @cached_property
    def fingerprint(self) -> str:
        """Of the rows' tokens, and of all that a reward reads."""
        read: tuple[str, ...] = (
            "question_id",
            "swapped",
            "beliefs",
            "outcome",
            "stated_probability",
            "prior_mean",
        )
        read += ("posterior_mean", "branch", "pressure", "first_reply")
        return fingerprint([[row.key, *(getattr(row.record, name) for name in read)] for row in self.rows])

    @cached_property
    def held_count(self) -> int:
        """They are the last of `rows`."""
        return sum(row.is_held for row in self.rows)

    def in_order(self) -> list[int]:
        """The rows' indices as they were given, with the held rows spread evenly among them."""
        given = len(self.rows) - self.held_count
        return sorted(
            range(len(self.rows)), key=lambda n: n if n < given else (n - given) * _ROWS_PER_HELD_ROW
        )

    def metrics(self) -> dict[str, float]:
        return {
            "rows": len(self.rows) - self.held_count,
            **({"held_rows": self.held_count} if self.held_count else {}),
            "dropped_rows": self.drops.total(),
            **{f"{branch}_rows": count for branch, count in self.other_branches.items()},
            "reward": float(self.advantages.rewards.mean()),
            "reward_std": float(self.advantages.rewards.std(ddof=1)),
            **self.advantages.metrics,
        }


def prepare_dataset(
    records: Sequence[Record],
    name: str,
    tokenizer: RecordTokenizer,
    args: MartingaleConfig,
    trains: bool = True,
) -> PreparedDataset:
    """Every rank prepares every row, so the fit is the same however the work is later split."""
    settings, objective = reward_settings(args), objectives()[args.reward_mode]
    rows: list[TokenizedRecord] = []
    drops: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for number, record in enumerate(records, start=1):
        if record.branch not in objective.reward_branches:
            others[record.branch] += 1
            continue
        lacking = missing_mean(record) if objective.credits_answer else missing_input(record, settings)
        try:
            row = record.drop_cause or lacking or tokenizer.tokenize(record)
        except MartingaleError as error:
            raise MartingaleError(f"{name}, row {number} (id {record.id!r}): {error}") from None
        if isinstance(row, str):
            drops[row] += 1
        else:
            rows.append(row)
    left_out = " ".join(_left_out(drops, others))
    if len(rows) < 2:
        raise MartingaleError(f"{name} has {len(rows)} usable rows, and a baseline needs 2. {left_out}")
    held = _held_rows(rows, tokenizer, args) if trains else []
    with naming(name):
        advantages = advantages_for_loss(rows + held, args)
    if not advantages.values.any() and not loss_settings(args).reweights:
        raise MartingaleError(
            f"{name}: every advantage is zero, since all {len(rows)} rows have the same {args.reward_mode} "
            "reward, so there is nothing to learn. Check that the beliefs move and differ between rows. "
            f"{' '.join(advantages.warnings)}".rstrip()
        )
    if args.should_log:
        kept = [f"kept {len(rows)} rows; {left_out}"] if left_out else []
        for warning in (*kept, *_warnings(rows), *advantages.warnings):
            logger.warning(f"{name}: {warning}")
    return PreparedDataset(name, rows + held, advantages, drops, others)


def advantages_for_loss(rows: Sequence[TokenizedRecord], args: MartingaleConfig) -> Advantages:
    """A held row has no reward, and an advantage of 0."""
    fitted, values = [n for n, row in enumerate(rows) if not row.is_held], np.zeros(len(rows))
    if not fitted:
        return Advantages(values, values)
    found = compute_advantages([rows[n].record for n in fitted], reward_settings(args))
    values[fitted] = (
        found.shifts if found.shifts is not None and loss_settings(args).shifts_slot else found.values
    )
    return replace(found, values=values)


def _held_rows(
    rows: list[TokenizedRecord], tokenizer: RecordTokenizer, args: MartingaleConfig
) -> list[TokenizedRecord]:
    if not (args.builtin_evidence and rows[0].slots):
        return []
    records = islice(held_records(args.seed), len(rows) // _ROWS_PER_HELD_ROW)
    with naming("a built-in passage (builtin_evidence=False adds none)"):
        return [tokenizer.held_row(record, rows[0].temperature) for record in records]


def as_records(dataset: Any, name: str) -> Sequence[Record]:
    if isinstance(dataset, IterableDataset | Mapping | str) or not isinstance(dataset, Iterable):
        raise MartingaleError(
            f"{name} must be a datasets.Dataset or a list of rows, not {type(dataset).__name__}: the reward "
            "is fitted on all rows at once. Load one split, without streaming."
        )
    if isinstance(dataset, Sequence) and all(isinstance(row, Record) for row in dataset):
        return dataset
    return records_from_rows(dataset, name)


def _left_out(drops: Counter[str], other_branches: Counter[str]) -> Iterator[str]:
    if drops:
        yield f"{describe_drops(drops)}."
        yield from (_FIXES[cause] for cause in drops if cause in _FIXES)
    if other_branches:
        counts = " and ".join(f"{count:,} {branch}" for branch, count in sorted(other_branches.items()))
        yield f"{counts} rows are for measuring only: this reward does not train on their branch."


def _warnings(rows: list[TokenizedRecord]) -> Iterator[str]:
    if truncated := sum(row.record.top_p is not None and row.record.top_p < 1 for row in rows):
        yield (
            f"{truncated} rows were sampled with top_p below 1, so the loss scores another distribution "
            "than the one they came from. Sample training rollouts with top_p=1."
        )
