"""Short templated traces with a known bias, for planting one on a CPU.

A trace states a prior, updates on the question's signs as a Bayesian would, and adds a gut feeling that
moves it one step up or down. The bias is in the odds of that feeling. A small model learns such a word in a
few dozen steps, while it barely learns a drift given in digits alone.
"""

import math
import random
from collections.abc import Callable

from martingale_trl.data.records import Question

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
