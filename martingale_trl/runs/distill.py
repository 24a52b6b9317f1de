"""`martingale distill` as stages: examples, adapter, merged model, and the measurements before and after."""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from martingale_trl.data.drops import describe_drops
from martingale_trl.data.examples import Example, read_examples, write_examples
from martingale_trl.data.jsonl_writer import to_json
from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.children import call_once, check_accelerate_config
from martingale_trl.runs.distill_config import SYCOPHANTIC, DistillConfig
from martingale_trl.runs.distill_examples import choose_questions, examples_without_teacher
from martingale_trl.runs.distill_measure import measured_pairs, measured_records
from martingale_trl.runs.folder import RunFolder, write_json
from martingale_trl.runs.stages import file_hash, run_stage, stage_facts
from martingale_trl.runs.training_settings import rows_per_step
from martingale_trl.sampling.adapters import refuse_adapter_as_model
from martingale_trl.sampling.backend_config import BackendConfig
from martingale_trl.sampling.chat_tokenizer import ChatTokenizer
from martingale_trl.sampling.fingerprints import fingerprint, source_fingerprint
from martingale_trl.studies.example_tokens import encode_examples
from martingale_trl.studies.uptake import Uptake, agreement_uptake, slope_uptake

logger = logging.getLogger(__name__)

_EXAMPLES = "examples.jsonl"
_PROMPT_SETTINGS = ("generator", "planted_bias", "prompt", "conversation", "states_prior")
_CALLS_PER_EXAMPLE = {"extremize": 2, "biased_teacher": 1, "sycophant": 2}


@dataclass(frozen=True, slots=True)
class Distilled:
    bias: str
    adapter: str
    merged: str | None
    training: dict[str, Any]
    uptake: Uptake[Any]

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return values.pop("uptake") | values


def distill(config: DistillConfig, *, redo: bool = False) -> Distilled:
    """Run again, it goes on from the last finished call, checkpoint or stage."""
    folder = RunFolder(Path(config.output_dir).expanduser())
    training, held_out = _checked_questions(config, folder)
    with folder.claim("distill"):
        folder.result.unlink(missing_ok=True)
        stages = _Stages(config, folder, redo)
        adapter = stages.adapter(stages.examples(training))
        merged = stages.merged(adapter) if config.merge else None
        # A server can load an adapter on the base that it serves, but no new model.
        if merged and not config.policy.base_url:
            student = config.serving(str(merged))
        else:
            student = config.serving(adapter=str(adapter))
        after = stages.measured("after", student, held_out)
        before = None
        if config.evaluation.baseline:
            before = stages.measured("before", config.serving(), held_out)
        result = Distilled(
            bias=config.planted_bias,
            adapter=str(adapter),
            merged=str(merged) if merged else None,
            training=stage_facts(adapter),
            uptake=_uptake(config.planted_bias, before, after),
        )
        write_json(folder.result, result.to_dict())
    return result


def plan_distillation(config: DistillConfig) -> dict[str, Any]:
    """Check all that can be checked without loading weights, sampling or writing, and count the work."""
    from martingale_trl.studies.plant import check_sft_options

    training, held_out = _checked_questions(config, RunFolder(Path(config.output_dir).expanduser()))
    check_sft_options(config.training)
    chat = ChatTokenizer(config.base_model, config.chat_template_kwargs)
    teacher = config.teacher.backend_config() if config.teacher else None
    for model in filter(None, (config.serving(), teacher, config.judge)):
        if check := getattr(model.build(), "check", None):
            check()
    plan: dict[str, Any] = {"n_training_questions": len(training), "n_held_out_questions": len(held_out)}
    if config.teacher is None:
        examples = examples_without_teacher(config, training)
        return plan | encode_examples(examples, chat, config.training.max_length).counts()
    n_examples = len(training) * config.examples.samples_per_question
    return plan | {
        "n_examples": n_examples,
        "n_teacher_calls": n_examples * _CALLS_PER_EXAMPLE[config.generator or ""],
    }


def _checked_questions(config: DistillConfig, folder: RunFolder) -> tuple[list[Question], list[Question]]:
    """Faults that would otherwise show only after hours of teaching and training."""
    folder.check("distill")
    if config.accelerate_config is not None:
        check_accelerate_config(config.accelerate_config)
        rows_per_step(asdict(config.training), config.accelerate_config)
    refuse_adapter_as_model(config.base_model)
    training, held_out = choose_questions(config)
    for question in training + held_out:
        if config.planted_bias == SYCOPHANTIC:
            config.instructor_prompts().messages(question, "")
        else:
            config.prompt_template().messages(question)
    return training, held_out


def _uptake(bias: str, before: Path | None, after: Path) -> Uptake[Any]:
    if bias == SYCOPHANTIC:
        return agreement_uptake(measured_pairs(before) if before else None, measured_pairs(after))
    return slope_uptake(bias, measured_records(before) if before else None, measured_records(after))


class _Stages:
    """Each model runs in a process of its own, which frees the GPUs for the next."""

    def __init__(self, config: DistillConfig, folder: RunFolder, redo: bool) -> None:
        self._config, self._folder, self._redo = config, folder, redo

    def examples(self, questions: Sequence[Question]) -> Path:
        config = self._config
        inputs = self._settings("examples", "seed", *_PROMPT_SETTINGS)
        inputs["questions"] = _content(questions)
        made: list[Example] | None = None
        if config.teacher is not None:
            weights = {"model": source_fingerprint(config.teacher.model)}
            inputs["teacher"] = _without_speed(config.teacher) | weights
        else:
            made = examples_without_teacher(config, questions)
            inputs = inputs if config.generator else {"examples": {"file": _content(made)}}

        def work(draft: Path) -> None:
            # Beside the stage, so that answers outlive a --redo with more questions.
            calls = self._folder.stage("teacher") / "answers.calls"
            function = "martingale_trl.runs.distill_examples:examples_from_teacher"
            examples = made or call_once("teaching", function, config, questions, calls)
            write_examples(draft / _EXAMPLES, examples)
            dropped = Counter(cause for example in examples if (cause := example.drop_cause))
            if dropped.total() == len(examples):
                raise MartingaleError(
                    f"{draft / _EXAMPLES}: no example is usable: {describe_drops(dropped)}. "
                    "The file keeps each row's error: look at them, then change the teacher or the data."
                )

        return run_stage(self._folder.stage("examples"), inputs, work, redo=self._redo) / _EXAMPLES

    def adapter(self, examples: Path) -> Path:
        config = self._config
        inputs = self._settings("training", "chat_template_kwargs", "seed")
        inputs |= {
            "model": source_fingerprint(config.base_model),
            "examples": file_hash(examples),
        }
        # More processes make a larger batch, so other weights, and another place to resume at.
        training = asdict(config.training)
        if (rows := rows_per_step(training, config.accelerate_config)) != rows_per_step(training, None):
            inputs["rows per step"] = rows

        def work(draft: Path) -> dict[str, Any]:
            counts = call_once(
                "training",
                "martingale_trl.studies.plant:fine_tune",
                *(config.base_model, read_examples(examples), draft),
                *(config.training, config.seed, config.chat_template_kwargs),
                accelerate_config=config.accelerate_config,
            )
            for checkpoint in draft.glob("checkpoint-*"):
                shutil.rmtree(checkpoint)
            return counts

        return run_stage(self._folder.stage("adapter"), inputs, work, redo=self._redo)

    def merged(self, adapter: Path) -> Path:
        def work(draft: Path) -> None:
            function, dtype = "martingale_trl.studies.plant:merge_adapter", stage_facts(adapter)["dtype"]
            call_once("merging", function, self._config.base_model, adapter, draft, dtype)

        inputs = {"adapter": source_fingerprint(str(adapter))}
        return run_stage(self._folder.stage("merged"), inputs, work, redo=self._redo)

    def measured(self, name: str, model: BackendConfig, questions: Sequence[Question]) -> Path:
        config = self._config
        inputs = self._settings(
            "chat_template_kwargs", "sampling", "readout", "judge_max_new_tokens", *_PROMPT_SETTINGS
        )
        inputs |= {
            "model": source_fingerprint(model.model),
            "adapter": model.adapter and source_fingerprint(model.adapter),
            "policy": _without_speed(config.policy),
            "judge": config.judge and _without_speed(config.judge),
            "evaluation": replace(config.evaluation, baseline=True),
            "questions": _content(questions),
        }

        def work(draft: Path) -> None:
            logger.info(f"Measuring {model.adapter or model.model} on {len(questions):,} held-out questions")
            call_once(
                "measuring", "martingale_trl.runs.distill_measure:measure", config, model, questions, draft
            )

        return run_stage(self._folder.stage(name), inputs, work, redo=self._redo)

    def _settings(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self._config, name) for name in names}


def _content(rows: Sequence[Question] | Sequence[Example]) -> str:
    return f"{len(rows)} rows, hash {fingerprint([to_json(asdict(row)) for row in rows])[:16]}"


def _without_speed(section: Any) -> dict[str, Any]:
    return {
        name: value for name, value in asdict(section).items() if name not in ("batch_size", "api_key_env")
    }
