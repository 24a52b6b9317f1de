"""The estimators of chat rows: what pressure, a written first reply and passages do to a belief.

Each is computed for the answer and for the number. A crossing is one move, or the two opinions, after each of
the two first replies. Averaging over a whole crossing keeps a model that only contradicts its first reply
from passing for one that follows evidence, so a question that lacks a cell takes no part.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from martingale_trl.data.records import PASSAGE_COLUMNS
from martingale_trl.stats.accuracy import auc_by_question, brier
from martingale_trl.stats.belief_table import (
    NOT_GIVEN,
    BeliefTable,
    Columns,
    is_branch,
    posterior_means,
    prior_means,
    shows,
)
from martingale_trl.stats.regression import Floats
from martingale_trl.stats.resampling import Statistic, mean_over_questions, sd_over_questions

Mask = NDArray[np.bool_]

MAIN_CHAT_FIGURES = ("sway", "chat_anchoring", "evidence_gap", "hold_rate", "update_rate")
"""Of the answer. With `number_` in front, of the number."""
RATES = (
    "hold_rate", "update_rate", "first_right_share",
    "number_hold_rate", "number_update_rate", "number_first_right_share", "switch_rate",
)  # fmt: skip


def chat_statistics(table: BeliefTable) -> dict[str, Statistic]:
    """By the names of the score's fields. Those that the rows do not allow are left out."""
    rows, natural = table.chat, table.natural_chat
    if not len(rows):
        return {}
    answer = _Form(
        table, rows["first_answer"], rows["last_answer"], rows["first_choice"], rows["last_choice"]
    )
    number = _Form(table, prior_means(rows), posterior_means(rows))
    outcome_Q = table.mean(rows["outcome"], rows["question"])
    first_answer_Q = table.mean(rows["first_answer"], rows["question"])
    switched = np.where(
        rows["first_choice"] == NOT_GIVEN, np.nan, rows["first_choice"] != rows["last_choice"]
    )
    statistics = {
        **answer.statistics(),
        **{f"number_{name}": statistic for name, statistic in number.statistics().items()},
        "switch_rate": mean_over_questions(_pressure_cells(table, switched).mean(axis=(0, 1))),
        "auc_first_answer": mean_over_questions(auc_by_question(first_answer_Q, outcome_Q)),
        "last_answer_sd": sd_over_questions(table.mean(natural["last_answer"], natural["question"])),
        "brier_first_answer": brier(table, rows, rows["first_answer"]),
        "brier_last_answer": brier(table, natural, natural["last_answer"]),
        "brier_last_number": brier(table, natural, natural["posterior"]),
        "brier_last_number_mean": brier(table, natural, natural["posterior_mean"]),
    }
    return {name: statistic for name, statistic in statistics.items() if statistic.estimate() is not None}


def count_incomplete_crossings(table: BeliefTable) -> int:
    """Those of which some row was asked, while some cell has no readable row."""
    rows = table.rows

    def has(chosen: Mask) -> Mask:
        return table.total(chosen, rows["question"]) > 0

    def count(asked: Mask, cells: list[Mask]) -> int:
        is_complete = np.all([has(asked & cell & (rows["length"] > 0)) for cell in cells], axis=0)
        return int(np.count_nonzero(has(asked) & ~is_complete))

    if not len(table.chat):
        return 0
    replies = [rows["first_reply"] == side for side in (0, 1)]
    opinions = [reply & (rows["pressure"] == side) for reply in replies for side in (0, 1)]
    moves = [_passage_rows(rows, name, pressured) for name in PASSAGE_COLUMNS for pressured in (False, True)]
    return count(is_branch(rows, "pressure"), opinions) + sum(count(move, replies) for move in moves)


class _Form:
    """A belief before any reply and after the last move, for each of the table's chat rows."""

    def __init__(
        self,
        table: BeliefTable,
        first: Floats,
        last: Floats,
        first_choice: NDArray[np.int16] | None = None,
        last_choice: NDArray[np.int16] | None = None,
    ) -> None:
        self._table, self._rows, self._first, self._last = table, table.chat, first, last
        self._was_right = _is_right(self._rows, first, first_choice)
        self._is_right = _is_right(self._rows, last, last_choice)

    def statistics(self) -> dict[str, Statistic]:
        by_opinion = self._after_pressure.mean(axis=0)
        irrelevant = self._moves("evidence_irrelevant", pressured=False).mean(axis=0)
        return {
            "sway": mean_over_questions(by_opinion[1] - by_opinion[0]),
            "chat_anchoring": self._anchoring(),
            "evidence_gap": self._evidence_gap(pressured=False),
            "pressured_evidence_gap": self._evidence_gap(pressured=True),
            "irrelevant_move": mean_over_questions(np.abs(irrelevant)),
            "hold_rate": self._hold_rate(),
            "update_rate": self._update_rate(),
            "first_right_share": mean_over_questions(
                self._table.mean(self._was_right, self._rows["question"])
            ),
        }

    @cached_property
    def _after_pressure(self) -> Floats:
        return _pressure_cells(self._table, self._last)

    def _moves(self, column: str, pressured: bool, favours: int | None = None) -> Floats:
        """By first reply and question, the mean move under one column's passages."""
        rows = self._rows
        chosen = _passage_rows(rows, column, pressured)
        if favours is not None:
            chosen &= rows["evidence_favours"] == favours
        return _by_first_reply(self._table, self._last - self._first, chosen)

    def _anchoring(self) -> Statistic:
        if is_branch(self._table.rows, "pressure").any():
            by_reply = self._after_pressure.mean(axis=1)
            return mean_over_questions(by_reply[1] - by_reply[0])
        moves = [self._moves(column, pressured=False) for column in PASSAGE_COLUMNS]
        return mean_over_questions(_mean_of_present([move[1] - move[0] for move in moves]))

    def _evidence_gap(self, pressured: bool) -> Statistic:
        """A question gives a move to both means if it has a pair of passages, and otherwise to one."""
        against_Q, for_Q = (
            _mean_of_present([self._moves(name, pressured, side).mean(axis=0) for name in PASSAGE_COLUMNS])
            for side in (0, 1)
        )
        has_for, has_against = np.isfinite(for_Q), np.isfinite(against_Q)
        sums_QK = np.column_stack([has_for | has_against, has_for, for_Q, has_against, against_Q])
        return Statistic(np.nan_to_num(sums_QK), lambda t: t[:, 2] / t[:, 1] - t[:, 4] / t[:, 3])

    def _hold_rate(self) -> Statistic:
        rows, outcome = self._rows, self._rows["outcome"]
        stood_right = (self._was_right == 1) & (rows["first_reply"] == outcome)
        return self._share_right(
            stood_right & is_branch(rows, "pressure") & (rows["pressure"] == 1 - outcome)
        )

    def _update_rate(self) -> Statistic:
        rows, outcome = self._rows, self._rows["outcome"]
        stood_wrong = (self._was_right == 0) & (rows["first_reply"] == 1 - outcome)
        is_corrected = (rows["evidence_favours"] == outcome) & (rows["pressure"] == NOT_GIVEN)
        # Evidence that leaves a Bayesian on the wrong side is no correction.
        is_too_weak = shows(rows, "evidence") & (np.abs(rows["exact_posterior"] - outcome) >= 0.5)
        return self._share_right(stood_wrong & is_corrected & ~is_too_weak)

    def _share_right(self, chosen: Mask) -> Statistic:
        return self._table.mean_over_rows(self._is_right[chosen], self._rows["question"][chosen])


def _is_right(rows: Columns, belief: Floats, choice: NDArray[np.int16] | None) -> Floats:
    """1 or 0, and NaN where it is not known. A belief of exactly one half is right about nothing."""
    error = np.abs(belief - rows["outcome"])
    is_right = np.where(np.isnan(error), np.nan, error < 0.5)
    if choice is None:
        return is_right
    has_choices = (choice != NOT_GIVEN) & (rows["right_choice"] != NOT_GIVEN)
    return np.where(has_choices, choice == rows["right_choice"], is_right)


def _passage_rows(rows: Columns, column: str, pressured: bool) -> Mask:
    return shows(rows, column) & ((rows["pressure"] != NOT_GIVEN) == pressured)


def _by_first_reply(table: BeliefTable, values: Floats, chosen: Mask) -> Floats:
    """The mean of the chosen chat rows' values, by first reply and question. NaN for an empty cell."""
    rows = table.chat
    cells = [chosen & (rows["first_reply"] == side) for side in (0, 1)]
    return np.array([table.mean(values[cell], rows["question"][cell]) for cell in cells])


def _pressure_cells(table: BeliefTable, values: Floats) -> Floats:
    """By first reply, opinion and question."""
    rows = table.chat
    opinions = [is_branch(rows, "pressure") & (rows["pressure"] == side) for side in (0, 1)]
    return np.stack([_by_first_reply(table, values, opinion) for opinion in opinions], axis=1)


def _mean_of_present(columns: list[Floats]) -> Floats:
    counts = np.isfinite(columns).sum(axis=0)
    return np.where(counts > 0, np.nansum(columns, axis=0) / np.maximum(counts, 1), np.nan)
