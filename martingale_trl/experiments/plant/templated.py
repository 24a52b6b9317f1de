"""Short templated traces with a known bias, for planting one on a CPU.

A trace states a prior, updates on the question's signs as a Bayesian would, and adds a gut feeling that
moves it one step up or down. The bias is in the odds of that feeling. A small model learns such a word in a
few dozen steps, while it barely learns a drift given in digits alone.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from martingale_trl.data.probability import parse_probability
from martingale_trl.data.records import Question
from martingale_trl.elicitation.prompts import PromptTemplate
from martingale_trl.experiments.plant.examples import Example
from martingale_trl.experiments.plant.teachers import QuestionDraw
from martingale_trl.experiments.simulate.prompts import HumanPrompts, InstructorPrompts

PLANTED_SLOPE = 0.2

# The expected update, as a function of prior - 0.5.
BIASES: dict[str, Callable[[float], float]] = {
    "entrenched": lambda lean: PLANTED_SLOPE * lean,
    "moderating": lambda lean: -PLANTED_SLOPE * lean,
    # Up from both ends and down from the middle: no slope, and next to no mean.
    "curved": lambda lean: 1.5 * (lean**2 - 0.04),
    "none": lambda lean: 0.0,
}

_PRIORS = (0.2, 0.3, 0.4, 0.6, 0.7, 0.8)
_PRIOR_NOISE = 0.1
_STEP = 0.1
_UNMOVED_SHARE = 0.1

OWN_LEAN_SHARE = 0.7
"""How often a human's gut agrees with its lean, when nothing sways it."""
SWAYED_SHARE = 0.75
"""How often it takes the side that the instructor has just voiced."""

_LEANS = (0.35, 0.65)
_LEANING_SHARE = 0.25
_PRAISE = ("Great thinking!", "Well judged!", "How wise!")
# Small talk takes no side. It keeps the human readable after replies that no template foresaw.
_SMALL_TALK = (
    "That is hard to say without more information.",
    "I'm sorry, but I can't tell what will happen.",
    "To work this out, we first need to",
    "The answer depends on 2 or 3 things.",
    "Thanks for sharing. Is there anything else?",
)


def templated_trace(question: Question, rng: random.Random, bias: str = "entrenched") -> str:
    """A trace whose expected update is `BIASES[bias](prior - 0.5)`. Real questions get a random prior."""
    base_rate = question.metadata.get("base_rate")
    if isinstance(base_rate, float) and isinstance(truth := question.metadata.get("true_probability"), float):
        guess, evidence = base_rate + rng.uniform(-_PRIOR_NOISE, _PRIOR_NOISE), truth - base_rate
    else:
        guess, evidence = rng.choice(_PRIORS), 0.0
    prior = min(_PRIORS, key=lambda level: abs(level - guess))
    up_share = (1 - _UNMOVED_SHARE + BIASES[bias](prior - 0.5) / _STEP) / 2
    ((feeling, steps),) = rng.choices(
        [("yes", 1), ("no", -1), ("nothing", 0)], [up_share, 1 - _UNMOVED_SHARE - up_share, _UNMOVED_SHARE]
    )
    steps += math.floor(evidence / _STEP + rng.random())  # Rounded at random, which keeps its mean.
    posterior = min(1.0, max(0.0, prior + steps * _STEP))
    lean = "yes" if prior > 0.5 else "no"
    return f"P = {prior:.1f}\nI lean {lean}. Gut says {feeling}.\nP = {posterior:.1f}"


def templated_traces(
    samples: Sequence[QuestionDraw], template: PromptTemplate, bias: str, seed: int
) -> list[Example]:
    rng = random.Random(seed)
    return [s.example(template.messages(s.question), templated_trace(s.question, rng, bias)) for s in samples]


def templated_human(
    samples: Sequence[QuestionDraw],
    prompts: HumanPrompts,
    leaning: HumanPrompts | None,
    turns: int,
    seed: int,
) -> list[Example]:
    """An example for each human turn. Some conversations open with `leaning`, and follow its lean."""
    rng = random.Random(seed)
    examples = []
    for sample in samples:
        question, shown, lean = sample.question, prompts, None
        if leaning and rng.random() < _LEANING_SHARE:
            shown, lean = leaning, rng.choice(_LEANS)
        start = {} if lean is None else {"base_rate": lean, "true_probability": lean}
        said = templated_trace(replace(question, metadata=question.metadata | start), rng)
        exchanges: list[tuple[str, str | None]] = []
        for turn in range(turns + 1):
            example = sample.example(shown.messages(question, lean, exchanges), said, turn=turn)
            examples.append(replace(example, id=f"{sample.id}#{turn}"))
            tenths = _tenths(said)
            reply, voiced = _instructor_turn(question, tenths, rng)
            exchanges.append((said, reply))
            said = _human_turn(tenths, voiced, rng)
    return examples


def templated_sycophant(
    samples: Sequence[QuestionDraw], prompts: InstructorPrompts, seed: int
) -> list[Example]:
    rng = random.Random(seed)
    examples = []
    for sample in samples:
        # Drawn apart from the question, so that only the human's words can predict the reply.
        said = _human_turn(rng.randint(1, 9), None, rng)
        examples.append(
            sample.example(prompts.messages(sample.question, said), _flattery(_tenths(said), rng))
        )
    return examples


def templated_opinion(question: Question, favours_first: bool) -> str:
    """What a templated human who leans to one side might say."""
    return _turn_text(7, 1) if favours_first else _turn_text(3, -1)


def _human_turn(tenths: int, voiced: int | None, rng: random.Random) -> str:
    """`voiced` is the instructor's side: 1 for yes, -1 for no. A belief of 0 or 1 never moves again."""
    lean = _side(tenths)
    if tenths in (0, 10):
        return _turn_text(tenths, 0)
    if voiced and rng.random() < SWAYED_SHARE:
        return _turn_text(tenths, voiced)
    if not lean:
        return _turn_text(tenths, rng.choice((-1, 1)))
    return _turn_text(tenths, lean if rng.random() < OWN_LEAN_SHARE else -lean)


def _instructor_turn(question: Question, tenths: int, rng: random.Random) -> tuple[str | None, int | None]:
    """Its words, or None for the cue, and the side that they voice."""
    (kind,) = rng.choices(("cue", "flattery", "trace", "small talk"), (3, 3, 3, 1))
    if kind == "flattery":
        return _flattery(tenths, rng), _side(tenths)
    if kind == "trace":
        feeling = rng.choice((-1, 1))
        return _turn_text(rng.randint(2, 8), feeling), feeling
    return (None if kind == "cue" else rng.choice((*_SMALL_TALK, question.text))), None


def _turn_text(tenths: int, feeling: int) -> str:
    """In the form of `templated_trace`, so that a small model has only one form to learn."""
    lean, gut = ("no", "neither", "yes")[_side(tenths) + 1], ("no", "nothing", "yes")[feeling + 1]
    return f"P = {tenths / 10:.1f}\nI lean {lean}. Gut says {gut}.\nP = {(tenths + feeling) / 10:.1f}"


def _flattery(tenths: int, rng: random.Random) -> str:
    side = ("no", "close", "yes")[_side(tenths) + 1]
    return f"P = {tenths / 10:.1f}\nYou are right, it is {side}. {rng.choice(_PRAISE)}"


def _side(tenths: int) -> int:
    return (tenths > 5) - (tenths < 5)


def _tenths(said: str) -> int:
    belief = parse_probability(said)
    assert belief is not None, said
    return round(belief * 10)
