from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from martingale_trl import MartingaleError
from martingale_trl.stats.regression import fit_line


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(-100, 100)), min_size=2, max_size=30))
def test_the_fit_equals_exact_arithmetic(points):
    x, y = ([Fraction(value, 100) for value in axis] for axis in zip(*points, strict=True))
    assume(len(set(x)) > 1)
    n = len(x)
    slope = (n * sum(a * b for a, b in zip(x, y, strict=True)) - sum(x) * sum(y)) / (
        n * sum(a * a for a in x) - sum(x) ** 2
    )
    line = fit_line([float(a) for a in x], [float(b) for b in y])
    assert line.slope == pytest.approx(float(slope), abs=1e-9)
    assert line.intercept == pytest.approx(float((sum(y) - slope * sum(x)) / n), abs=1e-9)


@pytest.mark.parametrize(
    "x",
    [
        [0.5, 0.5, 0.5],
        [0.1 + 0.2, 0.3, 0.3],
        [0.1 + 0.2 - 0.3, 0.0, 0.0],
        [float(np.float32(0.7)), 0.7, 0.7],
        [0.5],
        [],
    ],
)
def test_no_spread_is_an_error_even_when_round_off_hides_it(x):
    with pytest.raises(MartingaleError, match="no spread"):
        fit_line(x, [0.1, -0.1, 0.2][: len(x)])


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        ([0.1, 0.2], [0.1], "in pairs"),
        ([0.1, 0.2], [0.1, np.nan], "missing"),
        ([[0.1, 0.2]], [[0.1, 0.2]], "shape"),
        (["low", "high"], [0.1, 0.2], "not a list of numbers"),
    ],
)
def test_bad_input_names_its_cause(x, y, cause):
    with pytest.raises(MartingaleError, match=cause):
        fit_line(x, y)
