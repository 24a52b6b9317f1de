"""From one sampling pass's records to the rows of the online trainer's forward passes."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from martingale_trl.data.records import EXACT_COLUMNS, Record, describe_drops
from martingale_trl.elicitation.readouts.guided import LATER_DIGITS, SPLICED
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.rewards import Objective, all_objectives, compute_advantages, missing_input
from martingale_trl.objectives.slots import SlotObjective
from martingale_trl.training.config import reward_settings
from martingale_trl.training.online_config import OnlineMartingaleConfig, objective_weights
from martingale_trl.training.tokenization import RecordTokenizer, TokenizedRecord

logger = logging.getLogger(__name__)

# All that a fit reads. A checkpoint holds these, and so no prompt and no trace.
_FITTED_ON = ("id", "question_id", "beliefs", "outcome", "stated_probability", "prior_mean", "posterior_mean")


@dataclass(frozen=True, eq=False)
class RolloutRows:
    row: TokenizedRecord
    spliced: TokenizedRecord | None
    advantages: dict[str, float]
    """For each reward that this rollout has the input of."""

    @property
    def turns(self) -> list[TokenizedRecord]:
        return [self.row] if self.spliced is None else [self.row, self.spliced]


@dataclass(frozen=True, eq=False)
class QuestionRows:
    rollouts: list[RolloutRows]

    def __len__(self) -> int:
        return sum(len(turn) for rollout in self.rollouts for turn in rollout.turns)


@dataclass(frozen=True, eq=False)
class QuestionBatch:
    """The questions of one forward pass."""

    rows: list[QuestionRows]
    weight: float
    """Each question's share of the step's mean. 0 for a filler."""
    fits: dict[str, Any]


class RolloutBuffer:
    """The current sampling pass, and the window of earlier rollouts that objectives are fitted on."""

    def __init__(self, args: OnlineMartingaleConfig, tokenizer: RecordTokenizer) -> None:
        self._args, self._tokenizer = args, tokenizer
        chosen = {name: all_objectives()[name] for name in objective_weights(args)}
        self.rewards = {name: each for name, each in chosen.items() if isinstance(each, Objective)}
        self.slot_objectives = {name: e for name, e in chosen.items() if isinstance(e, SlotObjective)}
        self._window: list[list[Record]] = []
        self._questions: list[QuestionRows] = []
        self._fits: dict[str, Any] = {}

    def fill(self, records: Sequence[Record], seed: int) -> Counter[str]:
        """Take a new sampling pass. Returns the causes for which rollouts were dropped."""
        if self._args.shuffle_rewards:
            records = _with_shuffled_outcomes(records, seed)
        found = [record.drop_cause or self._tokenized(record) for record in records]
        drops = Counter(each for each in found if isinstance(each, str))
        usable = [each for each in found if not isinstance(each, str)]
        if not usable:
            raise MartingaleError(
                f"no rollout of a sampling pass can be trained on: {describe_drops(drops)}."
            )
        self._questions = [
            QuestionRows(list(group)) for _, group in groupby(usable, lambda r: r.row.record.question_id)
        ]
        size = self._args.window_questions
        earlier = list(chain(*self._window)) if len(self._window) >= size else []
        self._fits = {name: objective.fit(earlier) for name, objective in self.slot_objectives.items()}
        own = [rollout for rollout in usable if rollout.row.record.branch == "own"]
        # A question may come again within a window, and is then another group of rollouts.
        kept = [_numbers_of(rollout.row.record, f"@{seed}") for rollout in own]
        groups = [list(group) for _, group in groupby(kept, lambda record: record.question_id)]
        self._window = [*self._window, *groups][-max(size, len(groups)) :]
        for name in self.rewards:
            advantages = self._advantages(name, seed)
            for rollout, record in zip(own, kept, strict=True):
                if record.id in advantages:
                    rollout.advantages[name] = advantages[record.id]
        return drops

    def batch(self, step: int, steps: int, forward_pass: int) -> QuestionBatch:
        """This rank's part of one of the `steps` optimiser steps that share the sampling pass."""
        args = self._args
        questions = sorted(self._questions[step::steps], key=len, reverse=True)
        place = forward_pass * args.world_size + args.process_index
        if share := questions[place :: args.gradient_accumulation_steps * args.world_size]:
            return QuestionBatch(share, 1 / len(questions), self._fits)
        # A rank that skipped a pass would hang the others.
        return QuestionBatch([min(self._questions, key=len)], 0.0, self._fits)

    def window(self) -> list[list[dict[str, Any]]]:
        return [[_fitted_on(record) for record in group] for group in self._window]

    def restore(self, window: list[list[dict[str, Any]]]) -> None:
        self._window = [[Record(**numbers) for numbers in group] for group in window]

    def _advantages(self, name: str, seed: int) -> dict[str, float]:
        settings = replace(reward_settings(self._args), reward_mode=name, seed=seed)
        rows = [record for record in chain(*self._window) if not missing_input(record, settings)]
        try:
            values = (
                compute_advantages(rows, settings).values.tolist() if len(rows) > 1 else [0.0] * len(rows)
            )
        except MartingaleError as error:  # Such as priors with no spread, which a fuller window may have.
            if self._args.should_log:
                logger.warning(f"{name} gives this sampling pass no advantages: {error}")
            return {}
        return {record.id: value for record, value in zip(rows, values, strict=True)}

    def _tokenized(self, record: Record) -> RolloutRows | str:
        row = self._tokenizer.tokenize(record)
        if isinstance(row, str):
            return row
        if not self.slot_objectives:
            return RolloutRows(row, None, {})
        if LATER_DIGITS not in record.metadata:
            raise MartingaleError(
                f"{min(self.slot_objectives)} needs the belief slots of a guided turn, and this sampler "
                "cannot continue a turn. Sample with the model itself or with vLLM."
            )
        if SPLICED not in record.metadata:
            return RolloutRows(_with_slots(row, has_prior=True), None, {})
        spliced = self._tokenizer.tokenize(replace(record, **record.metadata[SPLICED]))
        if isinstance(spliced, str):
            return spliced
        return RolloutRows(_with_slots(row, has_prior=False), _with_slots(spliced, has_prior=True), {})


def reasoning_mask(row: TokenizedRecord) -> Tensor:
    """Over a guided row's scored tokens: False on its numbers."""
    stretch = np.cumsum(np.diff(row.scored, prepend=False) & row.scored)
    return torch.tensor(~np.isin(stretch, stretch[list(row.slots)])[row.scored])


def _with_slots(row: TokenizedRecord, has_prior: bool) -> TokenizedRecord:
    """The first stretch of sampled tokens is the prior, if there is one, and the last is the posterior."""
    starts = np.flatnonzero(np.diff(row.scored, prepend=False) & row.scored).tolist()
    return replace(row, slots=(starts[0], starts[-1]) if has_prior else (starts[-1],))


def _fitted_on(record: Record) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _FITTED_ON}


def _numbers_of(record: Record, mark: str) -> Record:
    numbers = Record(**_fitted_on(record))
    return replace(numbers, id=record.id + mark, question_id=record.question_id + mark)


def _with_shuffled_outcomes(records: Sequence[Record], seed: int) -> list[Record]:
    """Each question gets another's outcome and exact beliefs."""
    of_question = {record.question_id: record for record in records}
    donors = np.random.default_rng(seed).permutation(list(of_question))
    donor_of = {name: of_question[donor] for name, donor in zip(of_question, donors, strict=True)}

    def dealt(record: Record) -> Record:
        donor = donor_of[record.question_id]
        exact = {name: donor.metadata.get(name) for name in EXACT_COLUMNS}
        return replace(record, outcome=donor.outcome, metadata=record.metadata | exact)

    return list(map(dealt, records))
