"""`martingale run`: evaluate the start, then sample, train and evaluate in rounds, then test the best."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from martingale_trl.backends.adapters import adapter_base
from martingale_trl.data.config_file import read_yaml
from martingale_trl.data.fingerprints import source_fingerprint
from martingale_trl.data.record_files import read_records
from martingale_trl.data.records import Record, count_drops, describe_drops
from martingale_trl.errors import MartingaleError
from martingale_trl.objectives.rewards import RewardSettings
from martingale_trl.runs.jobs.children import highest_peaks
from martingale_trl.runs.publishing.run_report import write_run_report
from martingale_trl.runs.publishing.tracking import Tracker
from martingale_trl.runs.questions.curriculum import Curriculum
from martingale_trl.runs.questions.split import draw_questions
from martingale_trl.runs.run_stages import RunStages, SharedStart, stopped_by_kl
from martingale_trl.runs.selection import (
    Choice,
    choose_round,
    has_no_clear_slope,
    reason_to_stop,
    run_alarms,
)
from martingale_trl.runs.setup.preflight import Prepared
from martingale_trl.runs.storage.folder import RECORDS, TrainingFolder, write_json
from martingale_trl.runs.storage.inputs import file_hash, recordable
from martingale_trl.runs.storage.stages import stage_facts
from martingale_trl.stats.capabilities import capability_changes
from martingale_trl.stats.compare import Comparison, compare_records
from martingale_trl.stats.findings import figure_label
from martingale_trl.stats.score import Score, score_quietly
from martingale_trl.stats.verdict import judged_biases

logger = logging.getLogger(__name__)

_OF_ADVANTAGES = ("updates", "zero_advantage_steps", "zero_advantage_rows")
_OF_TRAINING = ("steps", *_OF_ADVANTAGES)
_OF_SAMPLING = [
    f"{role}_{count}"
    for role in ("policy", "judge")
    for count in ("calls", "prompt_tokens", "completion_tokens")
]


def run_rounds(
    prepared: Prepared,
    *,
    redo: bool = False,
    shared: SharedStart | None = None,
    reward: RewardSettings | None = None,
) -> dict[str, Any]:
    """Do whatever the folder still lacks, and return its result.json. `reward` is from an earlier check."""
    config, folder = prepared.config, prepared.config.folder
    settings = recordable(config)
    with folder.claim("run"), Tracker(config.wandb, folder.tracking, settings) as tracker:
        stages = RunStages(prepared, redo=redo, shared=shared, reward=reward)
        run = _Run(prepared, stages, tracker)
        result = run.to_the_end()
        write_json(folder.receipt, _receipt(prepared, stages.used, run.curriculum))
        write_run_report(folder, folder.report, result)
        write_json(folder.result, result)
    return folder.read_result()


class _Run:
    def __init__(self, prepared: Prepared, stages: RunStages, tracker: Tracker) -> None:
        self._prepared, self._config, self._folder = prepared, prepared.config, prepared.config.folder
        self._stages, self._tracker = stages, tracker
        self._rounds: list[dict[str, Any]] = []
        self._against_start: list[Comparison] = []
        self._capabilities: list[dict[str, Any]] = []
        self._warnings: list[str] = []

    def to_the_end(self) -> dict[str, Any]:
        config, stopped = self._config, None
        self._stages.questions()
        if config.capabilities:  # First, so that a task that cannot run costs no training.
            self._stages.capabilities(0, config.capabilities)
        if not config.train_only:
            self._evaluate_start()
        needs_difficulty = config.curriculum and config.curriculum.needs_starting_rollouts
        self.curriculum = self._prepared.curriculum(
            _records(self._stages.difficulty()) if needs_difficulty else []
        )
        for number in range(1, config.rounds + 1):
            entry = self._train(number)
            self._rounds.append(entry if config.train_only else entry | self._evaluate(number))
            may_stop = not config.train_only and number < config.rounds
            if may_stop and (stopped := reason_to_stop(self._against_start, config.select_by, config.stop)):
                break
        if config.train_only:
            choice, test = Choice(config.rounds, "It is the last round. Nothing was evaluated."), None
        else:
            choice = choose_round(self._against_start, config.select_by)
            test = self._test(choice.round_number)
        chosen = choice.round_number
        weights = chosen and TrainingFolder(self._folder.of_round(chosen, "training")).model
        model, adapter = self._stages.weights(chosen or 0)
        if chosen and adapter and (base := adapter_base(adapter)) != model:
            self._warn(
                f"Round {chosen}'s adapter names {base} as its base, where the model lay in training. "
                f"Load it on {model} by name."
            )
        return {
            "chosen_round": chosen,
            "reason": choice.reason,
            "weights": weights and str(weights.relative_to(self._folder.path)),
            "stopped": stopped,
            "test": test,
            "capabilities": self._capabilities,
            "rounds": self._rounds,
            "warnings": self._warnings,
        }

    def _evaluate_start(self) -> None:
        stage = self._stages.evaluation(0, "validation")
        self._start = self._last = _records(stage)
        score = _start_score(self._start, stage)
        self._tracker.log_evaluation(0, self._start)
        self._rounds.append({"round": 0, "validation": score.to_dict()})
        logger.info(f"Start, on the validation questions: {_describe_biases(score)}")
        if judged_biases(score, score) == ("slope",) and has_no_clear_slope(score):
            self._warn(
                f"The start has no clear slope on the validation questions ({score.slope:+.3f}, from "
                f"{score.ci_low:+.3f} to {score.ci_high:+.3f}), so a smaller one may be chance."
            )

    def _train(self, number: int) -> dict[str, Any]:
        plan = self.curriculum.plan(number) if self.curriculum else None
        if plan is None:
            most, samples = self._config.rollouts.counts(number)
            seed = self._stages.rollout_settings(number).sampling.seed
            questions = draw_questions(self._prepared.questions("train"), most, seed)
        else:
            questions, samples = plan.questions, plan.samples_per_question
        rollouts = None if self._config.online else self._stages.rollouts(number, questions, samples)
        if rollouts:
            stage = self._stages.training(number, rollouts, plan)
        else:
            stage = self._stages.online_training(number, questions)
        facts, history = stage_facts(stage), json.loads(TrainingFolder(stage).trainer_state.read_bytes())
        gap = [{"step": 1, "logprob_gap": facts["logprob_gap"]["gap"]}] if facts["logprob_gap"] else []
        self._tracker.log_training(number, [*gap, *history["log_history"]])
        if stopped_by_kl(stage):
            self._warn(
                f"Round {number} stopped after {facts['steps']} steps, since its KL ran far past what "
                "removing the bias takes. Lower training.learning_rate."
            )
        if rollouts and facts["logprob_gap"] is None:
            self._warn(
                f"Round {number}'s rollouts have no log-probs, so nothing shows which weights wrote them."
            )
        elif rollouts and facts["logprob_gap"]["fault"]:
            self._warn(f"Round {number}: {facts['logprob_gap']['fault']}")
        return {
            "round": number,
            "rollouts": rollouts and score_quietly(_records(rollouts)).to_dict(),
            "training": {name: facts[name] for name in ("rows", "dropped_by_cause", "steps", "logprob_gap")},
        }

    def _evaluate(self, number: int) -> dict[str, Any]:
        records, last = _records(self._stages.evaluation(number, "validation")), self._last
        against_start = compare_records(self._start, records)
        against_last = against_start if number == 1 else compare_records(last, records)
        if [record.completion for record in records] == [record.completion for record in last]:
            self._warn(
                f"Round {number} changed no validation trace. Its steps were too small, or the sampler did "
                "not use its weights."
            )
        self._tracker.log_evaluation(number, records, against_start)
        self._last = records
        self._against_start.append(against_start)
        logger.info(f"Round {number}: {_describe_biases(against_start.after)}; {against_start.verdict}")
        return {
            "validation": against_start.after.to_dict(),
            "against_start": _brief(against_start),
            "against_last": _brief(against_last),
        }

    def _test(self, chosen: int | None) -> dict[str, Any]:
        # The adapter first: a sampler that can serve it can serve the base model too.
        after = _records(self._stages.evaluation(chosen, "test")) if chosen else None
        before = _records(stage := self._stages.evaluation(0, "test"))
        start = _start_score(before, stage)
        if len(tested := self._folder.tested_rounds()) > 1:
            self._warn(
                f"Rounds {' and '.join(tested)} have all seen the test questions. Settings that were changed "
                "for those results make this one too hopeful."
            )
        self._tracker.log_evaluation(0, before, prefix="test")
        if chosen is None or after is None:
            return {"before": start.to_dict()}
        if settings := self._config.capabilities:
            changes = capability_changes(*(self._stages.capabilities(n, settings) for n in (0, chosen)))
            self._capabilities = list(map(asdict, changes))
            for change in changes:
                if change.is_worse and (alarm := change.alarm()):
                    self._warn(f"In round {chosen}'s weights, {alarm.failure}.")
        so_far = {"rounds": self._rounds, "chosen_round": chosen, "capabilities": self._capabilities}
        comparison = compare_records(before, after, alarms=run_alarms(so_far))
        if comparison.verdict == "gamed":
            self._warn(f"Round {chosen} was judged gamed. Do not use its weights.")
        self._tracker.log_evaluation(chosen, after, comparison, prefix="test")
        return comparison.to_dict()

    def _warn(self, warning: str) -> None:
        logger.warning(warning)
        self._warnings.append(warning)


def _records(stage: Path) -> list[Record]:
    return read_records(stage / RECORDS)


def _describe_biases(score: Score) -> str:
    figures = (
        f"{figure_label(score, name)} {getattr(score, name):+.3f}" for name in judged_biases(score, score)
    )
    return ", ".join(figures) or "no bias can be measured"


def _start_score(records: list[Record], stage: Path) -> Score:
    if (score := score_quietly(records)).slope is None:
        raise MartingaleError(
            f"the starting model has no slope to improve on: {describe_drops(count_drops(records))}. "
            f"{score.warnings[-1]} Look at {stage / RECORDS}, change the model, prompt, "
            "sampling.max_new_tokens or readout, and add --redo."
        )
    return score


def _brief(comparison: Comparison) -> dict[str, Any]:
    whole = comparison.to_dict()
    return {name: whole[name] for name in ("verdict", "reason", "failed_guards", "changes")}


def _receipt(prepared: Prepared, paths: Sequence[Path], curriculum: Curriculum | None) -> dict[str, Any]:
    config, folder, stages = prepared.config, prepared.config.folder, {}
    versions: dict[str, set[str]] = defaultdict(set)
    totals = Counter(dict.fromkeys([*_OF_TRAINING, "training_tokens", *_OF_SAMPLING], 0))
    for path in paths:
        facts = stage_facts(path)
        for package, version in facts.pop("versions", {}).items():
            versions[package].add(version)
        if (path / RECORDS).exists():
            facts["sha256"] = file_hash(path / RECORDS)
        totals.update({name: facts.get(name, 0) for name in (*_OF_TRAINING, *_OF_SAMPLING)})
        totals["training_tokens"] += facts.get("tokens", 0)
        stages[path.relative_to(folder.path).as_posix()] = facts
    revisions = {facts["model_revision"] for facts in stages.values() if facts.get("model_revision")}
    revision = (
        source_fingerprint(prepared.model) if Path(prepared.model).is_dir() else " and ".join(revisions)
    )
    return {
        "config": recordable(config),
        "accelerate_config": config.accelerate_config and read_yaml(config.accelerate_config),
        "seeds": {name: facts["seed"] for name, facts in stages.items() if "seed" in facts},
        # Several, if the run went on after an upgrade.
        "versions": {package: " and ".join(sorted(seen)) for package, seen in sorted(versions.items())},
        "model_revision": revision or None,
        "questions": stages.pop(folder.questions.name, None),
        "curriculum": curriculum and curriculum.to_dict(),
        "totals": {**totals, **dict.fromkeys(_OF_ADVANTAGES if config.online else ())},
        **highest_peaks(stages.values()),
        "stages": stages,
    }
