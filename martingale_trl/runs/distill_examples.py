"""The questions of a distillation, and the examples that are made from them."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

from martingale_trl.data.examples import Example, read_examples
from martingale_trl.data.questions import read_questions
from martingale_trl.data.records import Question
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.distill_config import SYCOPHANTIC, SYNTHETIC, DistillConfig
from martingale_trl.sampling.call_log import CallLog
from martingale_trl.studies.generators.biased_teacher import biased_teacher
from martingale_trl.studies.generators.extremize import extremize
from martingale_trl.studies.generators.sycophant import sycophant
from martingale_trl.studies.generators.teacher import Teacher, samples_of
from martingale_trl.studies.generators.templated import templated_human, templated_sycophant, templated_traces

logger = logging.getLogger(__name__)

_FEWEST_HELD_OUT = 10


def split_questions(config: DistillConfig) -> tuple[list[Question], list[Question]]:
    """Those to make examples from, and those held out. No question's text is on both sides."""
    n_held_out, own_file = config.evaluation.max_questions, config.evaluation.questions
    pool = _shuffled(_read_pool(config), config.seed)
    candidates = pool if own_file is None else _shuffled(read_questions(own_file), config.seed)
    if config.dataset_name is not None:
        candidates = _not_in_prompts(candidates, read_examples(config.dataset_name))
    elif own_file is None:
        n_held_out = min(n_held_out, len(pool) // 2)
    held_out = candidates[:n_held_out]
    if len(held_out) < _FEWEST_HELD_OUT:
        raise MartingaleError(
            f"only {len(held_out)} questions of {own_file or config.questions} can be held out, and "
            f"measuring needs {_FEWEST_HELD_OUT}. Give more questions, or raise evaluation.max_questions."
        )
    if config.dataset_name is not None:
        return [], held_out
    texts = {_plain(question.text) for question in held_out}
    rest = [question for question in pool if _plain(question.text) not in texts]
    if not rest:
        raise MartingaleError(f"every question of {config.questions} is held out. Give others to train on.")
    training = rest[: config.max_questions]
    logger.info(
        f"Of {len(pool):,} questions, {len(training):,} go into examples; {len(held_out):,} are held out."
    )
    return training, held_out


def examples_without_teacher(config: DistillConfig, questions: Sequence[Question]) -> list[Example]:
    if config.dataset_name is not None:
        return read_examples(config.dataset_name)
    samples, talk = samples_of(questions, config.samples_per_question), config.conversation
    if talk:
        prompts, leaning = config.human_prompts(talk), config.leaning_prompts(talk)
        return templated_human(samples, prompts, leaning, talk.turns, config.seed)
    if config.planted_bias == SYCOPHANTIC:
        return templated_sycophant(samples, config.instructor_prompts(), config.seed)
    return templated_traces(samples, config.prompt_template(), config.planted_bias, config.seed)


def examples_from_teacher(config: DistillConfig, questions: Sequence[Question], calls: Path) -> list[Example]:
    assert config.teacher is not None
    samples, backend = (
        samples_of(questions, config.samples_per_question),
        config.teacher.backend_config().build(),
    )
    with CallLog(calls) as log:
        # The log knows a call by its model, settings and messages, so a changed one meets no old answer.
        teacher = Teacher(backend, log.caller("teacher", {}), config.teacher.sampling_settings(config.seed))
        if config.generator == "sycophant":
            return sycophant(samples, config.instructor_prompts(), teacher)
        if config.generator == "extremize":
            return extremize(samples, config.prompt_template(), teacher, states_prior=config.states_prior)
        return biased_teacher(samples, config.prompt_template(), teacher)


def _read_pool(config: DistillConfig) -> list[Question]:
    if config.questions is None:
        return []
    if config.questions == SYNTHETIC:
        return synthetic_questions(config.max_questions + config.evaluation.max_questions, config.seed)
    return read_questions(config.questions, split=config.split, resolutions=config.resolutions)


def _shuffled(questions: list[Question], seed: int) -> list[Question]:
    distinct = list({_plain(question.text): question for question in questions}.values())
    if repeats := len(questions) - len(distinct):
        logger.warning(f"Leaving out {repeats:,} questions whose text repeats another's.")
    return random.Random(seed).sample(distinct, len(distinct))


def _not_in_prompts(questions: list[Question], examples: list[Example]) -> list[Question]:
    prompts = [example.prompt for example in examples if example.prompt]
    seen = _plain(" ".join(p if isinstance(p, str) else " ".join(m["content"] for m in p) for p in prompts))
    unseen = [question for question in questions if _plain(question.text) not in seen]
    if len(unseen) < len(questions):
        logger.warning(
            f"{len(questions) - len(unseen):,} questions appear in the examples, so are not held out."
        )
    return unseen


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
