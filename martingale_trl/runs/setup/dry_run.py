"""`--dry_run`: every check that loads no weights, and the most that the job can cost."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.data.records import Message
from martingale_trl.data.thinking import KNOWN_MARKS
from martingale_trl.errors import MartingaleError, naming
from martingale_trl.runs.jobs.children import Child
from martingale_trl.runs.questions.split import draw_questions
from martingale_trl.runs.run_config import DEFAULT_MAX_LENGTH, RunConfig
from martingale_trl.runs.setup.preflight import Prepared, check_all, curriculum_rows

logger = logging.getLogger(__name__)

TOKENS_PER_SECOND = (2500.0, 5000.0)
"""Of sampling and of training, over all GPUs. They are assumptions, which the user replaces."""
_COUNTS = ("policy_calls", "judge_calls", "tokens_to_sample", "tokens_to_judge", "tokens_to_train_on")
_MEASURED_PROMPTS = 200
# A reader's calls for one trace, and how much of the trace they hold together. By default a half and a whole.
_READINGS = {"self_report": (0, 0), "guided": (0, 0), "judge_paper": (1, 1)}
_NOTES = {
    "judge_steps": "judge_steps makes a call for each step of a trace. The count takes 2, the fewest.",
    "guided": "guided also reads two beliefs a trace, in short calls that the counts leave out.",
}


@dataclass(frozen=True)
class ModelFacts:
    prompt_tokens: float = 0
    has_thinking: bool = False
    turns: tuple[int, int] = (1, 1)
    """Sampled, and trained on, for each sample of a training question."""


def dry_run(runs: Sequence[Prepared], rates: Sequence[float] = TOKENS_PER_SECOND) -> dict[str, Any]:
    """Of one run, or of all runs of a sweep. The counts are for empty folders, with no early stop."""
    if not all(0 < rate < math.inf for rate in rates):
        raise MartingaleError("--tokens_per_second takes two numbers above 0.")
    with Child("checking") as child:
        check_all(runs, child, is_dry_run=True)
        facts = {arm: _check_model(run, child) for arm, run in {run.arm_label: run for run in runs}.items()}
    costs: dict[str, Counter[str]] = defaultdict(Counter)
    for index, run in enumerate(runs):
        # The runs of a sweep share the start, unless they draw or read it in different ways.
        start, own = _costs(run, facts[run.arm_label])
        costs[_start_of(run)] |= start
        costs[str(index)] = own
    total = sum(costs.values(), Counter[str]())
    seconds = total["tokens_to_sample"] / rates[0], total["tokens_to_train_on"] / rates[1]
    notes = [
        "Tokens are the most, with every trace at its limit. A judge's leave out its instructions and reply.",
        f"Hours assume {rates[0]:,g} tokens a second in sampling and {rates[1]:,g} in training, and no time "
        "to load or to judge. Give your own rates with --tokens_per_second.",
        *(_NOTES[readout] for readout in _NOTES.keys() & {run.config.readout for run in runs}),
    ]
    if any(run.config.curriculum for run in runs):
        notes.append("A curriculum samples about a tenth more than it trains on, so expect a few more calls.")
    return {
        "runs": len(runs),
        "questions": runs[0].split and runs[0].split.to_dict(),
        **{name: total[name] for name in _COUNTS},
        "hours": {"sampling": round(seconds[0] / 3600, 2), "training": round(seconds[1] / 3600, 2)},
        "notes": notes,
    }


def _check_model(run: Prepared, child: Child) -> ModelFacts:
    config, asked = run.config, draw_questions(run.questions("train"), _MEASURED_PROMPTS, 0)
    with naming(run.arm_label):
        if config.adapter is None:  # A starting adapter keeps its own targets.
            child.call(
                f"{__package__}.training_job:check_lora_targets", run.model, run.training, config.online
            )
        if config.capabilities and config.capabilities.tasks:
            child.call("martingale_trl.evals.lm_eval_tasks:check_tasks", config.capabilities.tasks)
        if not config.samples_anything:
            return ModelFacts()
        facts = child.call(
            f"{__name__}:check_prompts", run.model, config, [*map(run.template.messages, asked)]
        )
    if config.online:
        facts = replace(facts, turns=child.call(f"{__package__}.training_job:count_turns", run.training))
    elif config.readout == "guided" and config.swap_options:
        facts = replace(facts, turns=(2, 2))
    if facts.has_thinking and config.readout == "self_report":
        logger.warning(
            f"{config.model} has a thinking mode, in which a model seldom states its prior first, so "
            "self_report may read few traces. Set `readout: guided`, or turn thinking off."
        )
    return facts


def check_prompts(model: str, config: RunConfig, prompts: Sequence[list[Message]]) -> ModelFacts:
    """In a child process."""
    trust = bool(config.training.get("trust_remote_code"))
    chat = ChatTokenizer(model, config.chat_template_kwargs, trust_remote_code=trust)
    template, opening = str(chat.tokenizer.chat_template), chat.turn_opening(prompts[0]).rstrip()
    has_marks = any(marks.open in template or marks.open in opening for marks in KNOWN_MARKS)
    is_turned_off = opening.endswith(tuple(marks.close for marks in KNOWN_MARKS))
    return ModelFacts(fmean(len(chat.encode(prompt)) for prompt in prompts), has_marks and not is_turned_off)


def _costs(run: Prepared, facts: ModelFacts) -> tuple[Counter[str], Counter[str]]:
    """Of the starting policy's traces, and of all else."""
    config, trace = run.config, run.config.sampling.max_new_tokens
    calls, share = _READINGS.get(config.readout, (2, 1.5))

    def of_sampling(traces: int) -> Counter[str]:
        judged = round(traces * (calls * facts.prompt_tokens + share * trace))
        return Counter(dict(zip(_COUNTS, (traces, traces * calls, traces * trace, judged), strict=False)))

    orders = 2 if config.readout == "guided" and config.swap_options else 1
    planned = [_rollouts(run, number) * facts.turns[0] for number in range(1, config.rounds + 1)]
    sampled = [0, *planned[1:]] if run.stored_rollouts else planned
    trained = [len(run.stored_rollouts or ()) or planned[0], *planned[1:]]
    if (steps := run.training.get("max_steps", -1)) > 0:
        # An online step's rows are questions, each with all its turns.
        turns = sum(config.rollouts.counts(n + 1)[1] * facts.turns[0] for n in range(config.rounds))
        rows = steps * run.rows_per_step * (turns if config.online else config.rounds)
    else:
        rows = sum(trained) * run.training.get("num_train_epochs", 1) * run.training.get("num_iterations", 1)
    start, later = sampled[0], sum(sampled[1:])
    if config.online:
        start, later = 0, math.ceil(rows / run.training.get("num_iterations", 1))
    if config.curriculum and config.curriculum.needs_starting_rollouts:
        start += len(run.questions("train")) * config.rollouts.counts(1)[1] * orders
    if not config.train_only:
        samples = config.evaluation.samples_per_question * orders
        if config.readout == "guided":  # Two priors are forced.
            samples *= len(config.branches) + ("forced" in config.branches)
        validation, test = (len(run.questions(part)) * samples for part in ("validation", "test"))
        start, later = start + validation + test, later + config.rounds * validation + test
    longest = config.max_length or math.inf
    row = min(facts.prompt_tokens + trace if config.samples_anything else DEFAULT_MAX_LENGTH, longest)
    tokens = round(rows * row * facts.turns[1] / facts.turns[0])
    return of_sampling(start), of_sampling(later) + Counter(tokens_to_train_on=tokens)


def _rollouts(run: Prepared, round_number: int) -> int:
    if run.config.curriculum:
        return curriculum_rows(run, round_number)
    most, samples = run.config.rollouts.counts(round_number)
    return len(run.questions("train")[:most]) * samples


def _start_of(run: Prepared) -> str:
    config = run.config
    drawn = config.questions, config.policy, config.sampling, config.rollouts.temperature, config.evaluation
    read = config.readout, config.readout_settings(), config.judge
    return repr((run.model, run.adapter, run.template, config.chat_template_kwargs, drawn, read))
