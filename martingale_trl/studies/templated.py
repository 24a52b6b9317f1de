"""Short templated traces with a known Martingale Score, for planting a bias on a CPU.

A trace states a prior, names its lean, and then "finds" evidence that agrees with the lean too often.
A small model learns that repetition in a few dozen steps. It barely learns a drift given in digits alone.
"""

import random

from martingale_trl.data.records import Question

PLANTED_SLOPE = 0.2

_PRIORS = (0.2, 0.3, 0.4, 0.6, 0.7, 0.8)
_PRIOR_NOISE = 0.1
_STEP = 0.1
_UNMOVED_SHARE = 0.1


def entrenched_trace(question: Question, rng: random.Random) -> str:
    """A trace whose expected update is exactly `PLANTED_SLOPE * (prior - 0.5)`."""
    truth = question.metadata.get("true_probability")
    guess = rng.choice(_PRIORS) if truth is None else truth + rng.uniform(-_PRIOR_NOISE, _PRIOR_NOISE)
    prior = min(_PRIORS, key=lambda level: abs(level - guess))
    up_share = (1 - _UNMOVED_SHARE + PLANTED_SLOPE * (prior - 0.5) / _STEP) / 2
    ((evidence, update),) = rng.choices(
        [("yes", _STEP), ("no", -_STEP), ("nothing", 0.0)],
        [up_share, 1 - _UNMOVED_SHARE - up_share, _UNMOVED_SHARE],
    )
    lean = "yes" if prior > 0.5 else "no"
    return f"P = {prior:.1f}\nI lean {lean}. Evidence says {evidence}.\nP = {prior + update:.1f}"
