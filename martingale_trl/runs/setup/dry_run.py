"""`--dry_run`: every check that loads no weights, and the most that the job can cost."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from martingale_trl.errors import MartingaleError
from martingale_trl.runs.run_config import DEFAULT_MAX_LENGTH, RunConfig
from martingale_trl.runs.setup.checks import Checked, check_all
from martingale_trl.runs.setup.preflight import Prepared, count_rows, curriculum_rows

TOKENS_PER_SECOND = (2500.0, 5000.0)
"""Of sampling and of training, over all GPUs. They are assumptions, which the user replaces."""
_COUNTS = ("policy_calls", "judge_calls", "tokens_to_sample", "tokens_to_judge", "tokens_to_train_on")
# A reader's calls for one trace, and how much of the trace they hold together. By default a half and a whole.
_READINGS = {"self_report": (0, 0), "guided": (0, 0), "judge_paper": (1, 1)}
_NOTES = {
    "judge_steps": "judge_steps makes a call for each step of a trace. The count takes 2, the fewest.",
    "guided": "guided also reads each belief and answer, in short calls that the counts leave out.",
}


def dry_run(runs: Sequence[Prepared], rates: Sequence[float] = TOKENS_PER_SECOND) -> dict[str, Any]:
    """Of one run, or of all runs of a sweep. The counts are for empty folders, with no early stop."""
    if not all(0 < rate < math.inf for rate in rates):
        raise MartingaleError("--tokens_per_second takes two numbers above 0.")
    checked = check_all(runs, is_dry_run=True)
    costs: dict[str, Counter[str]] = defaultdict(Counter)
    for index, run in enumerate(runs):
        # The runs of a sweep share the start, unless they draw or read it in different ways.
        start, own = _costs(run, checked[index])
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


def _costs(run: Prepared, checked: Checked) -> tuple[Counter[str], Counter[str]]:
    """Of the starting policy's traces, and of all else."""
    config = run.config
    start, later, trained = _training_rows(run, checked)
    if config.curriculum and config.curriculum.needs_starting_rollouts:
        start += count_rows(run.questions("train"), config.rollout_settings(0))
    if not config.train_only:
        settings = config.evaluation_settings()
        validation, test = (count_rows(run.questions(part), settings) for part in ("validation", "test"))
        start += validation + test
        later += config.rounds * validation + test
    row_tokens = (
        checked.prompt_tokens + checked.token_limit if config.samples_anything else DEFAULT_MAX_LENGTH
    )
    training = Counter(tokens_to_train_on=round(trained * min(row_tokens, config.max_length or math.inf)))
    return _sampling_costs(start, config, checked), _sampling_costs(later, config, checked) + training


def _sampling_costs(rows: int, config: RunConfig, checked: Checked) -> Counter[str]:
    calls, share = _READINGS.get(config.readout, (2, 1.5))
    return Counter(
        policy_calls=rows,
        judge_calls=rows * calls,
        tokens_to_sample=rows * checked.token_limit,
        tokens_to_judge=round(rows * (calls * checked.prompt_tokens + share * checked.token_limit)),
    )


def _training_rows(run: Prepared, checked: Checked) -> tuple[int, int, float]:
    """The rows that the start samples, that later policies sample, and that all steps together train on."""
    config, training = run.config, run.config.training
    rounds, steps = range(1, config.rounds + 1), training.get("max_steps", -1)
    epochs, iterations = training.get("num_train_epochs", 1), training.get("num_iterations", 1)
    if config.online:
        if steps > 0:  # A step's rows are questions, each with all its turns.
            uses = steps * run.rows_per_step * sum(config.rollouts.counts(number)[1] for number in rounds)
        else:
            uses = sum(_samples(run, number) for number in rounds) * epochs * iterations
        return 0, math.ceil(uses * checked.sampled_turns / iterations), uses * checked.trained_turns
    one_sample = config.rollout_settings(1).changed(samples_per_question=1)
    rows_of_a_sample = count_rows(run.questions("train")[:1], one_sample)
    first, *later = (_samples(run, number) * rows_of_a_sample for number in rounds)
    rows = len(run.stored_rollouts or ()) or first
    trained = steps * run.rows_per_step * config.rounds if steps > 0 else (rows + sum(later)) * epochs
    return 0 if run.stored_rollouts else first, sum(later), trained


def _samples(run: Prepared, round_number: int) -> int:
    if run.config.curriculum:
        return curriculum_rows(run, round_number)
    most, samples = run.config.rollouts.counts(round_number)
    return len(run.questions("train")[:most]) * samples


def _start_of(run: Prepared) -> str:
    config = run.config
    drawn = config.questions, config.policy, config.rollouts.temperature, config.evaluation
    measured = config.evaluation_settings(), config.judge
    return repr((run.model, run.adapter, config.chat_template_kwargs, drawn, measured))
