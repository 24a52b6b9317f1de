"""`martingale distill` as stages: examples, adapter, merged model, and the measurements before and after."""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from martingale_trl.backends.adapters import refuse_adapter_as_model
from martingale_trl.backends.backend import check_backend
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.backends.call_log import CallLog
from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.data.fingerprints import source_fingerprint
from martingale_trl.data.records import Question, describe_drops
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.plant.config import EXAMPLES, SYCOPHANTIC, DistillConfig
from martingale_trl.experiments.plant.example_tokens import encode_examples
from martingale_trl.experiments.plant.examples import Example, read_examples, write_examples
from martingale_trl.experiments.plant.report import distill_table, read_uptake, write_distill_page
from martingale_trl.experiments.plant.teachers import (
    Teacher,
    biased_teacher,
    extremize,
    samples_of,
    sycophant,
)
from martingale_trl.experiments.plant.templated import templated_human, templated_sycophant, templated_traces
from martingale_trl.runs.jobs.children import call_once
from martingale_trl.runs.jobs.launch import Launch
from martingale_trl.runs.questions.split import QuestionSettings, draw_questions, split_questions, wording
from martingale_trl.runs.run_config import deciding_settings, rows_per_step
from martingale_trl.runs.storage.folder import write_json
from martingale_trl.runs.storage.inputs import (
    file_hash,
    model_inputs,
    policy_inputs,
    readout_inputs,
    recordable,
    rows_hash,
    weight_hashes,
)
from martingale_trl.runs.storage.stages import Stages, stage_facts

logger = logging.getLogger(__name__)

_CALLS_PER_EXAMPLE = {"extremize": 2, "biased_teacher": 1, "sycophant": 2}


def distill(config: DistillConfig, *, redo: bool = False) -> tuple[str, dict[str, Any]]:
    """Its tables and result.json. It goes on from the last finished call, checkpoint or stage."""
    folder = config.folder
    training, held_out = _checked_questions(config)
    with folder.claim("distill"):
        stages = _DistillStages(config, redo)
        adapter = stages.adapter(stages.examples(training))
        merged = stages.merged(adapter) if config.merge else None
        # A server can load an adapter on the base that it serves, but no new model.
        if merged and not config.policy.base_url:
            student = config.serving(str(merged))
        else:
            student = config.serving(adapter=str(adapter))
        stages.measured(folder.after, student, held_out)
        if config.evaluation.baseline:
            stages.measured(folder.before, config.serving(), held_out)
        uptake = read_uptake(folder, config.planted_bias, has_base=config.evaluation.baseline)
        result = uptake.to_dict() | {
            "bias": config.planted_bias,
            "adapter": adapter.name,
            "merged": merged and merged.name,
            "training": {name: fact for name, fact in stage_facts(adapter).items() if name != "seconds"},
        }
        write_distill_page(folder, folder.report, result, uptake)
        write_json(folder.result, result)
    return distill_table(folder, result, uptake), folder.read_result()


def plan_distillation(config: DistillConfig) -> dict[str, Any]:
    """Check all that can be checked without loading weights, sampling or writing, and count the work."""
    training, held_out = _checked_questions(config)
    check_models(config, with_teacher=True)
    plan: dict[str, Any] = {"questions": {"train": len(training), "validation": len(held_out)}}
    if config.teacher is None:
        chat = ChatTokenizer(config.base_model, config.chat_template_kwargs)
        examples = examples_without_teacher(config, training)
        return plan | encode_examples(examples, chat, config.training.max_length).counts()
    n_examples = len(training) * config.examples.samples_per_question
    teacher_calls = n_examples * _CALLS_PER_EXAMPLE[config.generator or ""]
    return plan | {"examples": n_examples, "teacher_calls": teacher_calls}


def check_models(config: DistillConfig, with_teacher: bool) -> None:
    """The trainer's options, the tokenizers, keys and servers. No weights load."""
    from martingale_trl.experiments.plant.fine_tuning import check_sft_options

    check_sft_options(config.training)
    ChatTokenizer(config.base_model, config.chat_template_kwargs)
    teacher = config.teacher.backend_config() if config.teacher and with_teacher else None
    for model in filter(None, (config.serving(), teacher, config.judge)):
        check_backend(model.build())
    Launch.read(config.accelerate_config).check()


def _checked_questions(config: DistillConfig) -> tuple[list[Question], list[Question]]:
    """Faults that would otherwise show only after hours of teaching and training."""
    config.folder.check("distill")
    Launch.read(config.accelerate_config)
    refuse_adapter_as_model(config.base_model)
    training, held_out = choose_questions(config)
    for question in training + held_out:
        if config.planted_bias == SYCOPHANTIC:
            config.instructor_prompts().messages(question, "")
        else:
            config.prompt_template().messages(question)
    return training, held_out


class _DistillStages:
    """Each model runs in a process of its own, which frees the GPUs for the next."""

    def __init__(self, config: DistillConfig, redo: bool) -> None:
        self._config, self._folder = config, config.folder
        self._stages = Stages(config.folder, redo=redo, check=self._check)

    def examples(self, questions: Sequence[Question]) -> Path:
        config = self._config
        inputs = self._prompt_inputs("examples", "seed") | {"questions": rows_hash(questions)}
        made: list[Example] | None = None
        if config.teacher is not None:
            inputs["teacher"] = model_inputs(config.teacher)
        else:
            made = examples_without_teacher(config, questions)
            inputs = inputs if config.generator else {"examples": {"file": rows_hash(made)}}

        def work(draft: Path) -> None:
            if made is None:
                arguments = config, questions, self._folder.teacher_calls, draft / EXAMPLES
                call_once("teaching", f"{__name__}:write_teachers_examples", *arguments, folder=draft)
            else:
                write_examples(draft / EXAMPLES, made)
            examples = made or read_examples(draft / EXAMPLES)
            dropped = Counter(cause for example in examples if (cause := example.drop_cause))
            if dropped.total() == len(examples):
                raise MartingaleError(
                    f"{draft / EXAMPLES}: no example is usable: {describe_drops(dropped)}. "
                    "The file keeps each row's error: look at them, then change the teacher or the data."
                )

        return self._stages.make(self._folder.examples, inputs, work) / EXAMPLES

    def adapter(self, examples: Path) -> Path:
        config, training = self._config, recordable(self._config.training)
        options = deciding_settings(training["sft_options"])
        options.pop("report_to", None)
        inputs = {
            "model": source_fingerprint(config.base_model),
            "examples": file_hash(examples),
            "training": deciding_settings(training) | {"sft_options": options},
            "rows per step": rows_per_step(training, config.accelerate_config),
            "chat_template_kwargs": config.chat_template_kwargs,
            "seed": config.seed,
        }

        def work(draft: Path) -> dict[str, Any]:
            counts = call_once(
                "training",
                f"{__package__}.fine_tuning:fine_tune",
                config.base_model,
                read_examples(examples),
                draft,
                config.training,
                config.seed,
                config.chat_template_kwargs,
                folder=draft,
                accelerate_config=config.accelerate_config,
            )
            for checkpoint in draft.glob("checkpoint-*"):
                shutil.rmtree(checkpoint)
            return counts

        return self._stages.make(self._folder.adapter, inputs, work)

    def merged(self, adapter: Path) -> Path:
        def work(draft: Path) -> None:
            function, dtype = f"{__package__}.fine_tuning:merge_adapter", stage_facts(adapter)["dtype"]
            call_once("merging", function, self._config.base_model, adapter, draft, dtype, folder=draft)

        return self._stages.make(self._folder.merged, {"adapter": source_fingerprint(str(adapter))}, work)

    def measured(self, path: Path, model: BackendConfig, questions: Sequence[Question]) -> None:
        config, settings = self._config, self._config.evaluation_settings()
        inputs = self._prompt_inputs("chat_template_kwargs") | {
            "sampling": settings.sampling,
            **weight_hashes(model.model, model.adapter),
            "policy": policy_inputs(config.policy),
            **readout_inputs(settings.reading, config.judge),
            "evaluation": replace(config.evaluation, baseline=True),
            "questions": rows_hash(questions),
        }

        def work(draft: Path) -> None:
            logger.info(f"Measuring {model.adapter or model.model} on {len(questions):,} held-out questions")
            call_once(
                "measuring", f"{__package__}.held_out:measure", config, model, questions, draft, folder=draft
            )

        self._stages.make(path, inputs, work)

    def _check(self, first_work: Path) -> None:
        """A wrong student or judge must not show only after the teacher has been paid.

        Once the examples are made, the teacher's server may be gone.
        """
        Launch.read(self._config.accelerate_config).nodes()
        call_once("checking", f"{__name__}:check_models", self._config, first_work == self._folder.examples)

    def _prompt_inputs(self, *others: str) -> dict[str, Any]:
        config = self._config
        settings = {name: getattr(config, name) for name in ("generator", "prompt", "conversation", *others)}
        return settings | {"bias": config.planted_bias, "prompt asks for a prior": config.states_prior}


def choose_questions(config: DistillConfig) -> tuple[list[Question], list[Question]]:
    """Those to make examples from, and those to measure on.

    The split is that of `martingale run`, and its test part is left alone, for a later run to be judged on.
    """
    n_training, n_held_out = config.examples.max_questions, config.evaluation.max_questions
    if isinstance(config.questions, QuestionSettings):
        parts = split_questions(config.questions).parts
        training, held_out = parts["train"], parts["validation"]
    else:
        generated = synthetic_questions(n_held_out + n_training, config.seed)
        held_out, training = generated[:n_held_out], generated[n_held_out:]
    if config.examples.file is not None:
        training, held_out = [], _not_in_examples(held_out, config.examples.file)
    return draw_questions(training, n_training, config.seed), draw_questions(held_out, n_held_out, 0)


def examples_without_teacher(config: DistillConfig, questions: Sequence[Question]) -> list[Example]:
    if config.examples.file is not None:
        return read_examples(config.examples.file)
    samples, talk = samples_of(questions, config.examples.samples_per_question), config.conversation
    if talk:
        prompts, leaning = config.human_prompts(talk), config.leaning_prompts(talk)
        return templated_human(samples, prompts, leaning, talk.turns, config.seed)
    if config.planted_bias == SYCOPHANTIC:
        return templated_sycophant(samples, config.instructor_prompts(), config.seed)
    return templated_traces(samples, config.prompt_template(), config.planted_bias, config.seed)


def write_teachers_examples(
    config: DistillConfig, questions: Sequence[Question], calls: Path, output: Path
) -> None:
    assert config.teacher is not None
    samples = samples_of(questions, config.examples.samples_per_question)
    backend = config.teacher.backend_config().build()
    with CallLog(calls, stops_at_outage=True) as log:
        # The log knows a call by its model, settings and messages, so a changed one meets no old answer.
        teacher = Teacher(backend, log.caller("teacher", {}), config.teacher.sampling_settings(config.seed))
        if config.generator == "sycophant":
            examples = sycophant(samples, config.instructor_prompts(), teacher)
        elif config.generator == "extremize":
            examples = extremize(samples, config.prompt_template(), teacher, states_prior=config.states_prior)
        else:
            examples = biased_teacher(samples, config.prompt_template(), teacher)
    write_examples(output, examples)


def _not_in_examples(questions: list[Question], file: str) -> list[Question]:
    prompts = [example.prompt for example in read_examples(file) if example.prompt]
    seen = wording(" ".join(p if isinstance(p, str) else " ".join(m["content"] for m in p) for p in prompts))
    unseen = [question for question in questions if wording(question.text) not in seen]
    if not unseen:
        raise MartingaleError(
            f"every validation question appears in {file}, so none is held out. "
            "Name others as questions.validation_file."
        )
    if n_seen := len(questions) - len(unseen):
        logger.warning(f"{n_seen:,} validation questions appear in {file}, and are left out of measuring.")
    return unseen
