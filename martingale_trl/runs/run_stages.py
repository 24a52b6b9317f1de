"""The stages of a run: what each depends on, and the child process that makes it."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.questions import write_questions
from martingale_trl.data.record_files import read_records, write_records
from martingale_trl.data.records import Question
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.objectives.projection import PROJECTION
from martingale_trl.objectives.rewards import RewardSettings, missing_input
from martingale_trl.runs.jobs.capability_job import CapabilitySettings, read_task_scores
from martingale_trl.runs.jobs.children import call_once
from martingale_trl.runs.jobs.sampling_job import count_calls
from martingale_trl.runs.questions.curriculum import CurriculumRound
from martingale_trl.runs.run_config import SamplerCheck, TrainingJob, deciding_settings
from martingale_trl.runs.setup.checks import check_all
from martingale_trl.runs.setup.preflight import Prepared
from martingale_trl.runs.storage.folder import (
    RECORDS,
    SERVED_LOGPROBS,
    RunFolder,
    TrainingFolder,
    question_file,
)
from martingale_trl.runs.storage.inputs import (
    file_hash,
    model_inputs,
    policy_inputs,
    readout_inputs,
    recordable,
    rows_hash,
    weight_hashes,
)
from martingale_trl.runs.storage.stages import STAGE_FILE, Stages, Work, find_stage, run_stage, stage_facts
from martingale_trl.stats.capabilities import TaskScore
from martingale_trl.stats.score import score_records

_JOBS = "martingale_trl.runs.jobs"


@dataclass(frozen=True)
class SharedStart:
    """The sweep that keeps the starting policy's rollouts and readings, and the seed that draws them."""

    sweep: RunFolder
    seed: int


def stopped_by_kl(training: Path) -> bool:
    """Whether the trainer ended that stage's round early."""
    history = json.loads(TrainingFolder(training).trainer_state.read_bytes())["log_history"]
    return any("stopped_by_kl" in entry for entry in history)


class RunStages:
    """Round 0 is the start. Each method returns a finished stage, and makes it first if it must."""

    def __init__(
        self,
        prepared: Prepared,
        *,
        redo: bool = False,
        shared: SharedStart | None = None,
        reward: RewardSettings | None = None,
    ) -> None:
        self._reward = reward
        self._prepared, self._config, self._folder = prepared, prepared.config, prepared.config.folder
        self._shared = shared
        folders = [self._folder, shared.sweep] if shared else [self._folder]
        self._stages = Stages(*folders, redo=redo, check=lambda _: self._checked_reward())

    @property
    def used(self) -> list[Path]:
        return self._stages.used

    def questions(self) -> None:
        split, settings = self._prepared.split, self._config.questions
        if split is None or settings is None:
            return

        def write(draft: Path) -> dict[str, Any]:
            for name, part in split.parts.items():
                write_questions(question_file(draft, name), part)
            return split.to_dict() | {"sha256": {n: file_hash(question_file(draft, n)) for n in split.parts}}

        contents = {f"{name} questions": rows_hash(part) for name, part in split.parts.items()}
        rule = {name: value for name, value in asdict(settings).items() if name.endswith(("_share", "_from"))}
        self._stages.make(self._folder.questions, {"questions": rule, **contents}, write)

    def evaluation(self, round_number: int, part: str) -> Path:
        """Of the policy after that round, on the `validation` or `test` questions."""
        config, path = self._config, self._folder.of_round(round_number, part)
        questions, named = self._prepared.questions(part), {"evaluation": config.evaluation}
        return self._sample(path, round_number, questions, config.evaluation_settings(), named)

    def capabilities(self, round_number: int, settings: CapabilitySettings) -> list[TaskScore]:
        texts, serving = self._prepared.held_out_texts, self._config.policy
        is_transformers = serving.backend in (None, "transformers") and not serving.base_url
        dtype = serving.backend_options.get("dtype") if is_transformers else None
        loading = {"dtype": dtype, "load_in_4bit": bool(serving.load_in_4bit)}

        def score(draft: Path) -> dict[str, Any]:
            arguments = *self.weights(round_number), loading, settings, texts, draft
            return call_once(
                "scoring", f"{_JOBS}.capability_job:score_capabilities", *arguments, folder=draft
            )

        tasks = [file_hash(Path(task)) if Path(task).is_file() else task for task in settings.tasks]
        inputs = {
            "capabilities": {"texts": fingerprint(texts), "tasks": tasks, "max_items": settings.max_items},
            "policy": loading,
            **self._weight_hashes(round_number),
        }
        return read_task_scores(
            self._stages.make(self._folder.of_round(round_number, "capabilities"), inputs, score)
        )

    def difficulty(self) -> Path:
        """The start on every training question. No round trains on these rows: they chose its questions."""
        path, questions = self._folder.of_round(0, "difficulty"), self._prepared.questions("train")
        return self._sample(path, 0, questions, self.rollout_settings(0), {"seed": self._config.seed})

    def rollouts(self, round_number: int, questions: list[Question], samples: int) -> Path:
        path, config = self._folder.of_round(round_number, "rollouts"), self._config
        if round_number == 1 and (stored := self._prepared.stored_rollouts) is not None:

            def keep(draft: Path) -> dict[str, Any]:
                write_records(draft / RECORDS, stored)
                return {"rows": len(stored)}

            return self._stages.make(path, {"rollouts": {"file": rows_hash(stored)}}, keep)
        settings = self.rollout_settings(round_number).changed(samples_per_question=samples)
        named = {
            "seed": config.seed,
            "rollouts": {
                "max_questions": config.rollouts.counts(round_number)[0],
                "samples_per_question": samples,
                "temperature": config.rollouts.temperature,
            },
            "curriculum": config.curriculum,
        }
        return self._sample(path, round_number - 1, questions, settings, named, is_for_training=True)

    def rollout_settings(self, round_number: int) -> MeasureSettings:
        seed = self._shared.seed if self._shared and round_number <= 1 else None
        return self._config.rollout_settings(round_number, seed)

    def training(self, round_number: int, rollouts: Path, plan: CurriculumRound | None) -> Path:
        config, prepared = self._config, self._prepared

        def train(draft: Path) -> dict[str, Any]:
            reward, rows, arranged = self._checked_reward(), rollouts / RECORDS, {}
            if plan is not None:
                ordered = plan.arrange(read_records(rows), lambda record: missing_input(record, reward))
                write_records(rows := draft / RECORDS, ordered.records)
                arranged = {
                    "repeated_rows": ordered.repeated,
                    "unused_rows": ordered.unused,
                    "dropped_by_cause": dict(ordered.drops),
                }
            check = SamplerCheck(
                served if (served := rollouts / SERVED_LOGPROBS).exists() else rollouts / RECORDS,
                round_number > 1 or prepared.stored_rollouts is None,
                self._earlier_adapters(round_number - 1) if self.weights(round_number - 1)[1] else None,
                config.max_logprob_gap,
            )
            facts = self._train_in_child(round_number, rows, self._kept_figures(round_number), check, draft)
            if plan is not None and not stopped_by_kl(draft):
                plan.check_trained(rows=facts["rows"], steps=facts["steps"], held_rows=facts["held_rows"])
            return facts | arranged

        inputs: dict[str, Any] = {"curriculum": config.curriculum, "rollouts": file_hash(rollouts / RECORDS)}
        inputs["max_length"] = config.max_length  # Among the trainer's settings, null would pass for unset.
        if plan is not None and round_number == 1 and prepared.stored_rollouts is not None:
            # Sampled rollouts change with the buckets. Stored ones do not.
            inputs["buckets"] = {name: rows_hash(list(pool)) for name, pool in plan.pools.items()}
        return self._training_stage(round_number, inputs, train)

    def online_training(self, round_number: int, questions: list[Question]) -> Path:
        config = self._config

        def train(draft: Path) -> dict[str, Any]:
            write_questions(rows := question_file(draft, "train"), questions)
            return self._train_in_child(round_number, rows, {}, None, draft)

        inputs = config.online_keys(round_number) | {
            "online": True,
            "questions": rows_hash(questions),
            "vllm_mode": config.vllm_mode,
            "policy": policy_inputs(config.policy),
            "judge": config.judge and model_inputs(config.judge),
        }
        return self._training_stage(round_number, inputs, train)

    def _training_stage(self, round_number: int, inputs: Mapping[str, Any], work: Work) -> Path:
        common = {
            "training": deciding_settings(self._config.trainer_settings),
            "rows per step": self._prepared.rows_per_step,
            "seed": self._config.seed,
            **self._weight_hashes(round_number - 1),
        }
        path = self._stages.make(self._folder.of_round(round_number, "training"), {**common, **inputs}, work)
        shutil.rmtree(TrainingFolder(path).checkpoints, ignore_errors=True)
        return path

    def _train_in_child(
        self, round_number: int, rows: Path, defaults: dict[str, Any], check: SamplerCheck | None, draft: Path
    ) -> dict[str, Any]:
        prepared, launch = self._prepared, self._config.accelerate_config
        recipe = defaults | self._config.recipe(round_number) | {"dataset_name": str(rows)}
        model, adapter = self.weights(round_number - 1)
        job = TrainingJob(recipe, model, adapter, prepared.model, prepared.rows_per_step, bool(launch), check)
        function = f"{_JOBS}.training_job:train"
        facts = call_once("training", function, job, draft, folder=draft, accelerate_config=launch)
        return facts | {"seed": recipe["seed"]}

    def _kept_figures(self, round_number: int) -> dict[str, Any]:
        """The projection holds the first round's guard figures, so that small misses do not add up.

        A curriculum's rounds ask other kinds of question, whose figures would differ anyway.
        """
        training = self._config.training
        projects = training.get("reward_mode") == PROJECTION and training.get("projection_guards", True)
        if round_number == 1 or not projects or self._config.curriculum:
            return {}
        first = score_records(read_records(self._folder.of_round(1, "rollouts") / RECORDS))
        return {
            "projection_mean_abs_update": first.mean_abs_update,
            "projection_zero_update_share": first.zero_update_share,
        }

    def weights(self, round_number: int) -> tuple[str, str | None]:
        """The model and the adapter after that round."""
        if round_number == 0:
            return self._prepared.model, self._prepared.adapter
        trained = str(TrainingFolder(self._folder.of_round(round_number, "training")).model.resolve())
        return (self._prepared.model, trained) if self._config.trains_adapter else (trained, None)

    def _checked_reward(self) -> RewardSettings:
        self._reward = self._reward or check_all([self._prepared])[0].reward
        return self._reward

    def _sample(
        self,
        path: Path,
        round_number: int,
        questions: list[Question],
        settings: MeasureSettings,
        named: Mapping[str, Any],
        *,
        is_for_training: bool = False,
    ) -> Path:
        """`named` are the YAML's keys behind `settings`, so that a refusal can name them."""
        config, template = self._config, self._prepared.template
        deciding = {
            **self._weight_hashes(round_number),
            "policy": policy_inputs(config.policy),
            "prompt": {"template": template.user, "system": template.system},
            "chat_template_kwargs": config.chat_template_kwargs,
            "sampling": settings.sampling,
            **readout_inputs(settings.reading, config.judge),
        }
        asked = {"questions": rows_hash(questions), "samples_per_question": settings.samples_per_question}

        def sample(draft: Path, calls: Path) -> dict[str, Any]:
            policy = config.serving(*self.weights(round_number))
            arguments = questions, policy, settings, config.judge, draft, calls, is_for_training
            facts = call_once("sampling", f"{_JOBS}.sampling_job:sample", *arguments, folder=draft)
            return facts | {"seed": settings.sampling.seed}

        def work(draft: Path) -> dict[str, Any]:
            if self._shared is None or round_number > 0:
                return sample(draft, draft) | count_calls(draft)
            # One log serves every run whose start draws alike, whichever questions each asks.
            start = self._shared.sweep.shared_start
            alike = find_stage(start, deciding)
            calls = alike.parent if alike else start / fingerprint(recordable(deciding))[:12]
            shared = run_stage(
                calls / fingerprint(asked)[:12], deciding | asked, lambda to: sample(to, calls)
            )
            shutil.copytree(shared, draft, ignore=shutil.ignore_patterns(STAGE_FILE), dirs_exist_ok=True)
            return stage_facts(shared) | {"shared": True}

        return self._stages.make(path, {**named, **deciding, **asked}, work)

    def _weight_hashes(self, round_number: int) -> dict[str, str | None]:
        return weight_hashes(*self.weights(round_number))

    def _earlier_adapters(self, round_number: int) -> dict[str, str]:
        """Those that a cache would most likely still hold: the first, and the one before that round's."""
        first = 0 if self._prepared.adapter else 1
        return {
            f"round {number}'s adapter" if number else "the starting adapter": str(self.weights(number)[1])
            for number in sorted({first, round_number - 1})
            if first <= number < round_number
        }
