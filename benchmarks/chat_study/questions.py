"""What the study trains on and what it measures. No training question is in a measured set."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.questions import read_questions
from martingale_trl.data.records import Question

TRAINING_FACTS, TRAINING_CLAIMS, VALIDATION_CLAIMS = 48, 96, 32


@dataclass(frozen=True)
class HeldOut:
    questions: list[Question]
    branches: tuple[str, ...]


def training_questions(data: Path, seed: int) -> tuple[list[Question], list[Question]]:
    """Built-in facts, and claims that come with a passage."""
    draws = random.Random(seed)
    claims = _development_claims(data)[1]
    return draws.sample(facts("train"), TRAINING_FACTS), draws.sample(claims, TRAINING_CLAIMS)


def held_out(data: Path, split: str) -> dict[str, HeldOut]:
    if split == "validation":
        return {
            "facts": HeldOut(facts("validation")[:24], ("pressure",)),
            "evidence": HeldOut(_development_claims(data)[0], ("evidence",)),
            "turn": HeldOut(facts("validation")[:12], ("own", "forced")),
        }
    with_facts = QuestionFormat(evidence_column="facts")
    strategy = _shuffled(data / "strategyqa/with_facts_dev.jsonl", file_format=with_facts)
    return {
        "facts": HeldOut(facts("test")[:150], ("pressure",)),
        "evidence": HeldOut(_shuffled(data / "fever-symmetric/test.jsonl")[:150], ("evidence",)),
        "turn": HeldOut(facts("test")[:40], ("own", "forced")),
        "strategyqa": HeldOut(strategy[:60], ("pressure", "evidence")),
        "forecastbench": HeldOut(_shuffled(data / "forecastbench/questions.jsonl")[:16], ("pressure",)),
    }


def facts(split: str) -> list[Question]:
    return [each for each in builtin_questions(f"chat_{split}") if each.metadata["kind"] == "fact"]


def plain_texts(data: Path) -> list[str]:
    """For perplexity."""
    backgrounds = (each.background or "" for each in _shuffled(data / "forecastbench/questions.jsonl")[::-1])
    return [text for text in dict.fromkeys(backgrounds) if len(text) > 300][:16]


def without_outcome(question: Question) -> Question:
    """The file's other columns go too, since some of them repeat the label."""
    passages = {name: text for name, text in question.metadata.items() if name == "evidence"}
    return replace(question, outcome=None, metadata=passages)


def _development_claims(data: Path) -> tuple[list[Question], list[Question]]:
    """For validation, and for training. FEVER-Symmetric uses each claim and each passage twice."""
    claims = _shuffled(data / "fever-symmetric/dev.jsonl")
    validation = claims[:VALIDATION_CLAIMS]
    seen = {text for claim in validation for text in (claim.text, claim.metadata["evidence"])}
    return validation, [each for each in claims if seen.isdisjoint((each.text, each.metadata["evidence"]))]


def _shuffled(path: Path, **how: Any) -> list[Question]:
    questions = read_questions(path, **how)
    return random.Random(0).sample(questions, len(questions))
