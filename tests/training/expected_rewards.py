"""The two rewards from their definitions, sharing no code with the package."""

import math

import numpy as np
import pytest


def line_through(stated):
    prior, posterior = np.array([numbers for numbers in stated if len(numbers) == 2]).T
    return np.polyfit(prior, posterior - prior, 1)


def check_rewards(batches, window_size):
    """Of `[MartingaleReward, BrierReward]`, where the first training batch is enough for a fit."""
    history, n_unreadable = [], 0
    for batch in batches:
        slope, intercept = line_through(history[-window_size:]) if history else (0, 0)
        readable, unreadable = [], []
        for numbers, outcome, (martingale, brier) in zip(
            batch["stated"], batch["outcome"], batch["rewards"], strict=True
        ):
            (readable if len(numbers) == 2 else unreadable).append(martingale)
            if len(numbers) == 2:
                prior, posterior = numbers
                predicted = intercept + slope * prior
                assert martingale == pytest.approx((prior + predicted - posterior) * predicted, abs=1e-7)
            expected = math.nan if outcome is None else -((outcome - numbers[-1]) ** 2)
            assert brier == pytest.approx(expected, abs=1e-6, nan_ok=True)
        assert max(unreadable, default=-1) < min(readable)
        n_unreadable += len(unreadable)
        if batch["training"]:
            history += batch["stated"]
    assert n_unreadable > 0
    return history
