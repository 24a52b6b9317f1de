"""From one generation batch's records to the rows of the online trainer's forward passes."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from martingale_trl.data.records import EXACT_COLUMNS, Point, Record, describe_drops
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.clean_teacher import Targets
from martingale_trl.objectives.critic import has_mean_priors, saw_evidence
from martingale_trl.objectives.rewards import all_objectives, compute_advantages, missing_input
from martingale_trl.training.batches import split_step
from martingale_trl.training.config import reward_settings
from martingale_trl.training.online_config import CUED_BRANCHES, OnlineMartingaleConfig, objective_weights
from martingale_trl.training.tokenization import RecordTokenizer, TokenizedRecord

logger = logging.getLogger(__name__)

# All that a fit reads. A checkpoint holds these, and so no prompt and no trace.
_FITTED_ON = (
    "id", "question_id", "beliefs", "outcome", "stated_probability", "prior_mean", "posterior_mean", "branch",
    "swapped", "pressure", "first_reply", "passages",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class RolloutRows:
    row: TokenizedRecord
    spliced: TokenizedRecord | None
    advantages: dict[str, float]
    """For each reward that this rollout has the input of."""
    points: Sequence[tuple[Point, list[TokenizedRecord]]] = ()
    """With a row for each option of an answer, or one for a number. Packing computes their start once."""

    @property
    def turns(self) -> list[TokenizedRecord]:
        return [self.row] if self.spliced is None else [self.row, self.spliced]

    @property
    def rows(self) -> list[TokenizedRecord]:
        return [*self.turns, *(row for _, rows in self.points for row in rows)]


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

    @property
    def rollouts(self) -> list[RolloutRows]:
        return [rollout for question in self.rows for rollout in question.rollouts]


class RolloutBuffer:
    """The current generation batch, and the window of earlier rollouts that objectives are fitted on."""

    def __init__(self, args: OnlineMartingaleConfig, tokenizer: RecordTokenizer) -> None:
        self._args, self._tokenizer = args, tokenizer
        self._objectives = {name: all_objectives()[name] for name in objective_weights(args)}
        self.needing_slots = [name for name, each in self._objectives.items() if each.loss]
        self._window: list[list[Record]] = []
        self._questions: list[QuestionRows] = []
        self._fits: dict[str, Any] = {}
        self.targets: Targets = {}
        """The teacher's beliefs, once it has been asked."""

    def fill(self, records: Sequence[Record], seed: int) -> Counter[str]:
        """Take a new generation batch. Returns the causes for which rollouts were dropped."""
        if self._args.shuffle_rewards:
            records = _with_shuffled_outcomes(records, seed)
        found = [record.drop_cause or self._tokenized(record) for record in records]
        drops = Counter(each for each in found if isinstance(each, str))
        usable = [each for each in found if not isinstance(each, str)]
        if not usable:
            raise MartingaleError(
                f"no rollout of a generation batch can be trained on: {describe_drops(drops)}."
            )
        self._questions = [
            QuestionRows(list(group)) for _, group in groupby(usable, lambda r: r.row.record.question_id)
        ]
        size = self._args.window_questions
        is_full = len(self._window) >= size
        earlier = [record for record in chain(*self._window) if is_full and record.branch == "own"]
        self._fits = {
            name: self.targets if objective.needs_teacher else objective.fit(earlier)
            for name, objective in self._objectives.items()
        }
        branches = {branch for each in self._objectives.values() for branch in each.reward_branches}
        rewarded = [rollout for rollout in usable if rollout.row.record.branch in branches]
        # A question may come again within a window, and is then another group of rollouts.
        kept = [_numbers_of(rollout.row.record, f"@{seed}") for rollout in rewarded]
        groups = [list(group) for _, group in groupby(kept, lambda record: record.question_id)]
        self._window = [*self._window, *groups][-max(size, len(groups)) :]
        for name in (name for name, each in self._objectives.items() if each.reward):
            advantages = self._advantages(name, seed)
            for rollout, record in zip(rewarded, kept, strict=True):
                if record.id in advantages:
                    rollout.advantages[name] = advantages[record.id]
        return drops

    def batches(self, step: int, steps: int, questions_per_pass: int) -> list[QuestionBatch]:
        """This rank's forward passes in one of the `steps` steps that share the generation batch."""
        passes = self._args.gradient_accumulation_steps
        if not (groups := [[question] for question in self._questions[step::steps]]):  # All were dropped.
            return [QuestionBatch([min(self._questions, key=len)], 0.0, self._fits)] * passes
        shares = split_step(groups, len, passes, questions_per_pass, self._args)
        return [QuestionBatch(questions, weight, self._fits) for questions, weight in shares]

    def window(self) -> list[list[dict[str, Any]]]:
        return [[_fitted_on(record) for record in group] for group in self._window]

    def restore(self, window: list[list[dict[str, Any]]]) -> None:
        self._window = [[Record(**numbers) for numbers in group] for group in window]

    def _advantages(self, name: str, seed: int) -> dict[str, float]:
        settings = replace(reward_settings(self._args), reward_mode=name, seed=seed)
        window = list(chain(*self._window))
        branches = self._objectives[name].reward_branches if has_mean_priors(window) else ("own",)
        rows = [each for each in window if each.branch in branches and not missing_input(each, settings)]
        try:
            values = (
                compute_advantages(rows, settings).values.tolist() if len(rows) > 1 else [0.0] * len(rows)
            )
        except MartingaleError as error:  # Such as priors with no spread, which a fuller window may have.
            if self._args.should_log:
                logger.warning(f"{name} gives this generation batch no advantages: {error}")
            return {}
        return {record.id: value for record, value in zip(rows, values, strict=True)}

    def _tokenized(self, record: Record) -> RolloutRows | str:
        row = self._tokenizer.tokenize(record)
        if isinstance(row, str):
            return row
        if not self.needing_slots:
            return RolloutRows(row, None, {})
        if record.training is None:
            raise MartingaleError(
                f"{min(self.needing_slots)} needs the belief slots of a guided turn, and this sampler "
                "cannot continue a turn. Sample with the model itself or with vLLM."
            )
        if record.branch in CUED_BRANCHES:
            points = [(point, self._tokenizer.point_rows(point, row)) for point in record.training.points]
            return RolloutRows(_with_slots(row), None, {}, points)
        if record.training.spliced is None:
            return RolloutRows(_with_slots(row), None, {})
        spliced = self._tokenizer.tokenize(record.training.spliced)
        if isinstance(spliced, str):
            return spliced
        return RolloutRows(_with_slots(row), _with_slots(spliced), {})


def _with_slots(row: TokenizedRecord) -> TokenizedRecord:
    assert row.record.training is not None
    return replace(row, slots=tuple(row.record.training.slot_positions))


def reasoning_mask(row: TokenizedRecord) -> Tensor:
    """Over a guided row's scored tokens: False on its numbers, which run from a slot to written text."""
    is_reasoning = row.scored.copy()
    for position in row.slots:
        while position < len(row.scored) and row.scored[position]:
            is_reasoning[position] = False
            position += 1
    return torch.tensor(is_reasoning[row.scored])


def _fitted_on(record: Record) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _FITTED_ON}


def _numbers_of(record: Record, mark: str) -> Record:
    numbers = Record(**_fitted_on(record))
    numbers.passages = "evidence" if saw_evidence(record) else None  # Its text is not kept.
    return replace(numbers, id=record.id + mark, question_id=record.question_id + mark)


def _with_shuffled_outcomes(records: Sequence[Record], seed: int) -> list[Record]:
    """Each question gets another's outcome and exact beliefs."""
    of_question = {record.question_id: record for record in records}
    others = np.random.default_rng(seed).permutation(list(of_question))
    other_of = {name: of_question[other] for name, other in zip(of_question, others, strict=True)}

    def with_others_outcome(record: Record) -> Record:
        other = other_of[record.question_id]
        exact = {name: other.metadata.get(name) for name in EXACT_COLUMNS}
        return replace(record, outcome=other.outcome, metadata=record.metadata | exact)

    return list(map(with_others_outcome, records))
