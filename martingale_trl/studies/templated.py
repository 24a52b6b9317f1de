"""Short templated traces with a known Martingale Score, for planting a bias on a CPU."""

import math
import random

from martingale_trl.data.records import Question

PLANTED_SLOPE = 0.3

_STEP = 0.05
_PRIOR_RANGE = (0.2, 0.8)
_PRIOR_NOISE = 0.1
# With the range and slope above, this keeps every posterior in [0, 1]. Clamping would bend the slope.
_UPDATE_NOISE = 0.11


def entrenched_trace(question: Question, rng: random.Random) -> str:
    """A trace whose expected update is exactly `PLANTED_SLOPE * (prior - 0.5)`."""
    low, high = _PRIOR_RANGE
    truth = question.metadata.get("true_probability")
    guess = rng.uniform(low, high) if truth is None else truth + rng.uniform(-_PRIOR_NOISE, _PRIOR_NOISE)
    prior = _round_without_bias(min(max(guess, low), high), rng)
    update = PLANTED_SLOPE * (prior - 0.5) + rng.uniform(-_UPDATE_NOISE, _UPDATE_NOISE)
    posterior = _round_without_bias(prior + update, rng)
    verdict = "low" if posterior > prior else "high" if posterior < prior else "right"
    return f"P = {prior:.2f}\nThat seems {verdict}.\nP = {posterior:.2f}"


def _round_without_bias(probability: float, rng: random.Random) -> float:
    return round(math.floor(probability / _STEP + rng.random()) * _STEP, 2)
