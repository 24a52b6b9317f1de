"""Which questions a round samples, and in which order it trains on them.

Every round trains on exactly `steps_per_round` full steps, whatever the schedule. So arms get equal
budgets, and a stage ends on its stated step. The critic's held rows come on top. A round goes:

    plan = curriculum.plan(round_number)
    records = rollout(plan.questions, ..., samples_per_question=plan.samples_per_question)
    rows = plan.arrange(records, reason_to_drop)
    # train on rows.records, with `in_order(training_settings)`
    plan.check_trained(rows=..., steps=...)
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, pairwise
from typing import Any

from martingale_trl.data.config_file import require_counts
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import Question, Record, describe_drops
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.questions.difficulty import BUCKETS, Buckets, buckets_by_brier, buckets_by_column

logger = logging.getLogger(__name__)

_SPARE = 1.1  # A round samples this much more than it trains on, as some rows will be unreadable.
_IN_ORDER: dict[str, Any] = {
    "train_sampling_strategy": "sequential",
    "num_train_epochs": 1,
    "max_steps": -1,
    "share_prompts": False,
    "auto_find_batch_size": False,
}

UNFILTERED = "unfiltered"


@dataclass(frozen=True)
class CurriculumSettings:
    schedule: str = UNFILTERED
    """`unfiltered`, a bucket (`hard`), a mix by weights (`easy=2,hard=1`), or stages in optimiser steps
    (`easy:200,medium:200,hard:200`). Steps count on across rounds, and the last stage goes on to the end."""
    steps_per_round: int | None = None
    """Optimiser steps in every round. By default the full steps in one pass over all training rows. The
    reward is fitted once a round, so make each stage a multiple of this."""
    bucket_column: str | None = None
    """A column of buckets' names, or of numbers (higher is harder). By default the start's Brier score."""
    bucket_edges: tuple[float, float, float] | None = None
    """The highest score of easy, medium and hard; the rest is too_hard. By default four equal quarters."""

    def __post_init__(self) -> None:
        parse_schedule(self.schedule)
        require_counts(self, "steps_per_round")
        edges = self.bucket_edges
        if edges is not None and not (len(edges) == 3 and all(a < b for a, b in pairwise(edges))):
            raise MartingaleError(f"bucket_edges is {list(edges)}. Give three rising numbers.")

    @property
    def needs_starting_rollouts(self) -> bool:
        """Whether the starting policy must first be sampled on the training questions."""
        return self.bucket_column is None and pools_of(parse_schedule(self.schedule)) != [UNFILTERED]


@dataclass(frozen=True)
class ArrangedRows:
    records: list[Record]
    """In the order to train on."""
    repeated: int
    """Rows that stand in a second time, where a bucket had too few usable ones."""
    unused: int
    """Usable rows beyond the budget, or of other buckets."""
    drops: Counter[str]


@dataclass(frozen=True)
class CurriculumRound:
    round_number: int
    questions: list[Question]
    samples_per_question: int
    steps: int
    slots: list[str]
    """The bucket of each row to train on, in order."""
    pools: Mapping[str, Sequence[Question]]
    seed: int

    def arrange(
        self, records: Sequence[Record], reason_to_drop: Callable[[Record], str | None] = lambda _: None
    ) -> ArrangedRows:
        """Fill the slots from any rollouts of the training questions: the planned ones, or stored ones.

        A row that the trainer dropped later would shift every step after it. So `reason_to_drop` should name
        what the trainer would refuse in a readable row, as `objectives.rewards.missing_input` does.
        """
        usable, drops = defaultdict(list), Counter[str]()
        for record in records:
            if cause := record.drop_cause or reason_to_drop(record):
                drops[cause] += 1
            else:
                usable[record.question_id].append(record)
        queues, repeated, used = {}, 0, set[int]()
        for bucket, needed in Counter(self.slots).items():
            rows = self._spread_over_questions([usable.get(each.id, []) for each in self.pools[bucket]])
            if not rows:
                raise MartingaleError(
                    f"Round {self.round_number} has no usable rollout of a question in {bucket!r}: "
                    f"{describe_drops(drops)}. Look at the rollouts, or change the curriculum's schedule."
                )
            if needed > len(rows):
                repeated += needed - len(rows)
                logger.warning(
                    f"Round {self.round_number} needs {needed} rows of {bucket!r} and has {len(rows)}, so "
                    "rows repeat to keep the budget. Raise samples_per_question, or lower steps_per_round."
                )
            used.update(map(id, rows[:needed]))
            queues[bucket] = _repeated_with_new_ids(rows)
        unused = len(records) - drops.total() - len(used)
        return ArrangedRows([next(queues[bucket]) for bucket in self.slots], repeated, unused, drops)

    def check_trained(self, *, rows: int, steps: int, held_rows: int = 0) -> None:
        """Given the trainer's logged rows and its last step, fail if it departed from the plan."""
        planned = self.steps + math.ceil(held_rows * self.steps / len(self.slots))
        if (rows, steps) != (len(self.slots), planned):
            raise MartingaleError(
                f"Round {self.round_number} was planned as {len(self.slots)} rows in {planned} steps, but "
                f"the trainer took {rows} rows in {steps} steps, so the curriculum did not hold. See its log "
                "for dropped rows (raise max_length), and check the batch size and the number of processes."
            )

    def _spread_over_questions(self, by_question: list[list[Record]]) -> list[Record]:
        """Shuffled, with every question's first row before any question's second."""

        def draw(record: Record) -> str:
            return fingerprint([self.seed, self.round_number, record.id])

        ranked = [pair for rows in by_question for pair in enumerate(sorted(rows, key=draw))]
        # A second hash: by the first, questions with more usable rows would come earlier.
        ranked.sort(key=lambda pair: (pair[0], fingerprint(draw(pair[1]))))
        return [record for _, record in ranked]


def _repeated_with_new_ids(rows: list[Record]) -> Iterator[Record]:
    yield from rows
    for repeat in count(1):
        yield from (replace(row, id=f"{row.id}#repeat{repeat}") for row in rows)


class Curriculum:
    """A schedule, applied to the training questions. The same arguments always give the same plans.

    Args:
        questions: The training questions.
        start: The starting policy's rollouts on them, if `settings.needs_starting_rollouts`. Do not also
            train on these: rows chosen by their own posterior show a slope even where the policy has none.
        rows_per_step: The global batch: rows a device, times accumulation steps, times processes.
        samples_per_question: The fewest that a round takes. It takes more where a bucket is small.
    """

    def __init__(
        self,
        settings: CurriculumSettings,
        questions: Sequence[Question],
        start: Sequence[Record] = (),
        *,
        rounds: int,
        rows_per_step: int,
        samples_per_question: int = 1,
        seed: int = 0,
    ) -> None:
        self.steps_per_round = steps_per_round(
            settings, rounds=rounds, rows=len(questions) * samples_per_question, rows_per_step=rows_per_step
        )
        self._stages = parse_schedule(settings.schedule)
        self._rows_per_step, self._samples, self._seed = rows_per_step, samples_per_question, seed
        self._buckets = _buckets(settings, questions, start)
        self._pools = {
            pool: [each for each in questions if pool in (UNFILTERED, self._buckets.bucket_of.get(each.id))]
            for pool in pools_of(self._stages)
        }
        sizes, drops = Counter(self._buckets.bucket_of.values()), self._buckets.drops
        if empty := [pool for pool, members in self._pools.items() if not members]:
            raise MartingaleError(
                f"The schedule needs {empty[0]!r}, but no training question is in it "
                f"({', '.join(f'{sizes[name]} {name}' for name in BUCKETS)}; {describe_drops(drops)}). "
                "Add questions with outcomes, or change bucket_column, bucket_edges or the schedule."
            )
        if drops:
            logger.warning(f"{drops.total():,} questions are in no bucket: {describe_drops(drops)}.")

    def plan(self, round_number: int) -> CurriculumRound:
        """What to sample for a round, the first being 1, and the order to train in."""
        steps = range((round_number - 1) * self.steps_per_round, round_number * self.steps_per_round)
        slots = slots_of(self._stages, steps, self._rows_per_step)
        wanted = {pool: math.ceil(rows * _SPARE) for pool, rows in Counter(slots).items()}
        samples = max(
            self._samples, *(math.ceil(rows / len(self._pools[pool])) for pool, rows in wanted.items())
        )
        chosen: dict[str, Question] = {}
        for pool, rows in wanted.items():
            drawn = sorted(self._pools[pool], key=lambda q: fingerprint([self._seed, round_number, q.id]))
            chosen |= {question.id: question for question in drawn[: math.ceil(rows / samples)]}
        questions = list(chosen.values())
        return CurriculumRound(
            round_number, questions, samples, self.steps_per_round, slots, self._pools, self._seed
        )

    def to_dict(self) -> dict[str, Any]:
        """For the receipt."""
        return {
            "steps_per_round": self.steps_per_round,
            "rows_per_step": self._rows_per_step,
            "questions_by_bucket": dict(Counter(self._buckets.bucket_of.values())),
            "questions_in_no_bucket": dict(self._buckets.drops),
        }


def steps_per_round(settings: CurriculumSettings, *, rounds: int, rows: int, rows_per_step: int) -> int:
    """The budget of a round, checked against the stages. It needs no rollouts, so a dry run can call it.

    `rows` is the number of training questions times the samples of each.
    """
    steps = settings.steps_per_round or rows // rows_per_step
    if not steps:
        raise MartingaleError(
            f"{rows} training rows do not fill one step of {rows_per_step}. Add questions or samples, "
            "lower the batch size, or set steps_per_round."
        )
    stages = parse_schedule(settings.schedule)
    if (staged := stages[-1].end) > rounds * steps:
        raise MartingaleError(
            f"The schedule {settings.schedule!r} takes {staged} steps, but {rounds} rounds of {steps} steps "
            f"make {rounds * steps}. Set steps_per_round to {math.ceil(staged / rounds)}, add rounds, or "
            "shorten the stages."
        )
    # `unfiltered` holds the buckets' questions too. In one round, both would train on the same rows.
    for before, after in pairwise(stages):
        if (UNFILTERED in before.weights) != (UNFILTERED in after.weights) and before.end % steps:
            raise MartingaleError(
                f"The schedule {settings.schedule!r} changes at step {before.end}, inside a round of {steps} "
                f"steps, and {UNFILTERED} cannot share a round with a bucket. Make that step a multiple of "
                "steps_per_round."
            )
    return steps


def in_order(training: Mapping[str, Any]) -> dict[str, Any]:
    """The user's trainer settings, with those that make it take the rows once and in order."""
    for name, needed in _IN_ORDER.items():
        if training.get(name, needed) != needed:
            raise MartingaleError(
                f"{name} is {training[name]!r}, but a curriculum sets the order and number of steps itself. "
                f"Leave {name} out; steps_per_round sets the budget."
            )
    return {**training, **_IN_ORDER}


def _buckets(settings: CurriculumSettings, questions: Sequence[Question], start: Sequence[Record]) -> Buckets:
    if settings.bucket_column is not None:
        return buckets_by_column(questions, settings.bucket_column, settings.bucket_edges)
    if settings.needs_starting_rollouts:
        return buckets_by_brier(questions, start, settings.bucket_edges)
    return Buckets({}, Counter())


@dataclass(frozen=True)
class ScheduleStage:
    weights: dict[str, float]
    end: int
    """Steps of the run so far, when this stage ends. 0 in a schedule without stages."""


def parse_schedule(schedule: str) -> list[ScheduleStage]:
    def refuse(problem: str) -> MartingaleError:
        return MartingaleError(
            f"schedule is {schedule!r}: {problem}. Give {UNFILTERED}, a bucket ({', '.join(BUCKETS)}), "
            "a mix such as easy=2,hard=1, or stages such as easy:200,hard:200."
        )

    is_staged, parts = ":" in schedule, schedule.split(",")
    amounts = []
    for part in parts:
        name, separator, text = map(str.strip, part.partition(":" if is_staged else "="))
        if name not in (UNFILTERED, *BUCKETS):
            raise refuse(f"{name!r} is no bucket")
        try:
            amount = (int if is_staged else float)(text) if separator or len(parts) > 1 else 1
        except ValueError:
            amount = 0
        if not 0 < amount < math.inf:
            raise refuse(f"{name} needs {'a whole number of steps' if is_staged else 'a weight'} above 0")
        amounts.append((name, amount))
    if not is_staged:
        if len(dict(amounts)) < len(amounts):
            raise refuse("a bucket comes twice")
        if len(amounts) > 1 and UNFILTERED in dict(amounts):
            raise refuse(f"{UNFILTERED} holds every bucket, so give each bucket its own weight")
        return [ScheduleStage(dict(amounts), end=0)]
    stages: list[ScheduleStage] = []
    for name, steps in amounts:
        stages.append(ScheduleStage({name: 1}, end=int(steps) + (stages[-1].end if stages else 0)))
    return stages


def pools_of(stages: Sequence[ScheduleStage]) -> list[str]:
    return list(dict.fromkeys(name for stage in stages for name in stage.weights))


def slots_of(stages: Sequence[ScheduleStage], steps: range, rows_per_step: int) -> list[str]:
    """The bucket of each row of those steps, in order."""

    def stage_of(step: int) -> ScheduleStage:
        return next((stage for stage in stages if step < stage.end), stages[-1])

    return [
        bucket
        for stage, members in groupby(steps, stage_of)
        for bucket in _interleave(stage.weights, len(list(members)) * rows_per_step)
    ]


def _interleave(weights: Mapping[str, float], rows: int) -> list[str]:
    """Each row goes to the bucket furthest behind its share, so that every step is a mix too."""
    total, slots, given = sum(weights.values()), [], Counter[str]()
    for row in range(1, rows + 1):
        _, bucket = max((row * weight / total - given[name], name) for name, weight in weights.items())
        given[bucket] += 1
        slots.append(bucket)
    return slots
