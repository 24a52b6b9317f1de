"""Seeded questions whose true probabilities are known."""

import itertools
import random

from martingale_trl.data.records import Question
from martingale_trl.errors import MartingaleError

_NAMES = (
    "Ada", "Ben", "Cora", "Dan", "Eva", "Finn", "Gus", "Hana", "Ian", "Jo", "Kim", "Leo",
    "Mia", "Ned", "Olga", "Pat", "Raj", "Sam", "Tom", "Uma", "Vic", "Will", "Yan", "Zoe",
)  # fmt: skip
_EVENTS = (
    "{name} wins {percent}% of games. Next one too?",
    "{name} is late on {percent}% of days. Today too?",
    "{name} makes {percent}% of shots. This one too?",
    "{name} passes {percent}% of tests. This one too?",
    "{name} walks on {percent}% of days. Today too?",
    "{name} solves {percent}% of puzzles. This one too?",
)
_PERCENTS = range(20, 81, 5)


def synthetic_questions(count: int, seed: int) -> list[Question]:
    """Distinct questions, each with an outcome drawn at its `metadata["true_probability"]`."""
    variants = list(itertools.product(_EVENTS, _NAMES, _PERCENTS))
    if count > len(variants):
        raise MartingaleError(f"the generator has {len(variants)} distinct questions; ask for no more.")
    rng = random.Random(seed)
    return [
        Question(
            id=f"synthetic-{seed}-{number}",
            text=event.format(name=name, percent=percent),
            outcome=int(rng.random() < percent / 100),
            metadata={"true_probability": percent / 100},
        )
        for number, (event, name, percent) in enumerate(rng.sample(variants, count))
    ]
