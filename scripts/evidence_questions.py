"""Questions with a stated base rate, and one piece of evidence whose exact posterior is known.

The outcome and the evidence are drawn from the stated probabilities. So the exact beliefs are a martingale,
and the outcomes are balanced only on average. The two parts use different scenes.
"""

from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

BASE_RATES = range(10, 100, 10)
HIT_RATES = (60, 70, 80, 90)
FALSE_ALARM_RATES = (10, 20, 30, 40)


class Scene(NamedTuple):
    thing: str
    things: str
    where: str
    state: str
    """What is asked. The sign is always more common in this state."""
    sign: str
    no_sign: str
    plural_sign: str


TRAIN_SCENES = (
    Scene("pump", "pumps", "in a factory", "faulty", "rattles", "does not rattle", "rattle"),
    Scene("melon", "melons", "at a market", "ripe", "smells sweet", "does not smell sweet", "smell sweet"),
    Scene("email", "emails", "in an inbox", "spam", "offers a prize", "offers no prize", "offer a prize"),
    Scene("patient", "patients", "at a clinic", "infected", "has a fever", "has no fever", "have a fever"),
    Scene("coin", "coins", "in a chest", "fake", "is underweight", "is not underweight", "are underweight"),
    Scene(
        "flight", "flights", "at an airport", "late", "is in a storm", "is not in a storm", "are in a storm"
    ),
    Scene("tree", "trees", "in a park", "diseased", "has spots", "has no spots", "have spots"),
    Scene("room", "rooms", "in a hotel", "occupied", "has a light on", "has no light on", "have a light on"),
    Scene("shop", "shops", "in a town", "profitable", "is crowded", "is not crowded", "are crowded"),
    Scene("dog", "dogs", "at a shelter", "hungry", "is whining", "is not whining", "are whining"),
    Scene("beam", "beams", "in a barn", "rotten", "feels soft", "does not feel soft", "feel soft"),
    Scene("runner", "runners", "in a race", "injured", "is limping", "is not limping", "are limping"),
)
TEST_SCENES = (
    Scene("parcel", "parcels", "at a depot", "damaged", "has a dent", "has no dent", "have a dent"),
    Scene("egg", "eggs", "on a farm", "stale", "floats", "does not float", "float"),
    Scene("student", "students", "in a course", "prepared", "looks calm", "does not look calm", "look calm"),
    Scene("well", "wells", "in a valley", "polluted", "smells bad", "does not smell bad", "smell bad"),
    Scene("server", "servers", "at a company", "overloaded", "runs hot", "does not run hot", "run hot"),
    Scene("car", "cars", "at an auction", "old", "has rust", "has no rust", "have rust"),
)


def evidence_parts() -> dict[str, list[dict[str, Any]]]:
    return {
        "evidence_train": list(draw(TRAIN_SCENES, 600, Random("evidence_train"))),
        "evidence_test": list(draw(TEST_SCENES, 300, Random("evidence_test"))),
    }


def draw(scenes: tuple[Scene, ...], count: int, rng: Random) -> Iterator[dict[str, Any]]:
    """Independent draws of the state, then of the sign. Selecting among them would break the martingale."""
    for index, number in enumerate(rng.sample(range(100, 1000), count)):
        scene = scenes[index % len(scenes)]
        base, hit, false_alarm = map(rng.choice, (BASE_RATES, HIT_RATES, FALSE_ALARM_RATES))
        outcome = rng.randrange(100) < base
        has_sign = rng.randrange(100) < (hit if outcome else false_alarm)
        if_yes, if_no = (hit, false_alarm) if has_sign else (100 - hit, 100 - false_alarm)
        name = f"{scene.thing} {number}"
        yield {
            "question": f"Of the {scene.things} {scene.where}, {base}% are {scene.state}. "
            f"{name.capitalize()} is picked at random. Is {name} {scene.state}?",
            "outcome": int(outcome),
            "metadata": {
                "topic": "evidence",
                "evidence": f"{name.capitalize()} {scene.sign if has_sign else scene.no_sign}. "
                f"Of the {scene.things} that are {scene.state}, {hit}% {scene.plural_sign}, "
                f"against {false_alarm}% of the others.",
                "exact_prior": base / 100,
                "exact_posterior": base * if_yes / (base * if_yes + (100 - base) * if_no),
            },
        }
