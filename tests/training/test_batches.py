from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from martingale_trl.training.batches import Schedule
from martingale_trl.training.tokenization import TokenizedRecord


def schedules(lengths, ranks, rows_per_pass, passes, share_prompts=False, seed=0):
    """Each rank's schedule. A row's advantage is its number, so that a mix-up shows."""
    rows = [
        TokenizedRecord(number, np.array([number % 5]), np.zeros(length), None, None, 1.0)
        for number, length in enumerate(lengths)
    ]
    data = SimpleNamespace(rows=rows, advantages=SimpleNamespace(values=np.arange(len(rows))))
    for rank in range(ranks):
        args = SimpleNamespace(world_size=ranks, process_index=rank, share_prompts=share_prompts)
        yield Schedule(data, args, rows_per_pass, passes, (seed, 0), refit_each_step=False)


@given(
    st.lists(st.integers(1, 500), min_size=2, max_size=40),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(1, 3),
    st.booleans(),
)
def test_any_split_trains_each_row_once_with_its_own_advantage(lengths, ranks, rows_per_pass, passes, share):
    by_rank = [s.micro_batches() for s in schedules(lengths, ranks, rows_per_pass, passes, share)]
    (unsplit,) = schedules(lengths, 1, ranks * rows_per_pass * passes, 1, share)
    assert {len(batches) for batches in by_rank} == {len(unsplit.steps) * passes}
    assert sorted(number for step in unsplit.steps for number in step) == list(range(len(lengths)))
    for number, expected in enumerate(unsplit.steps):
        step = [batch for batches in by_rank for batch in batches[number * passes : (number + 1) * passes]]
        assert sorted(row.record for batch in step if batch.weight for row in batch.rows) == sorted(expected)
        assert sum(batch.weight * len(batch.rows) for batch in step) == pytest.approx(1)
        assert all(1 <= len(batch.rows) <= rows_per_pass for batch in step)
        assert all(batch.advantages == [row.record for row in batch.rows] for batch in step)


def test_ranks_get_like_work_from_unlike_rows():
    lengths = [400, 390, 380, 370, 10, 20, 30, 40]
    loads = [sum(map(len, s.micro_batches()[0].rows)) for s in schedules(lengths, 4, 2, 1)]
    assert loads == [412] * 4
