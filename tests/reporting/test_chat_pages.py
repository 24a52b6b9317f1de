import csv
import io
from dataclasses import replace

import numpy as np
import pytest

from martingale_trl.reporting import rows
from martingale_trl.reporting.compare import compare
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.reporting.plots import holding_figure
from martingale_trl.reporting.report import report
from martingale_trl.reporting.tables import csv_table, latex_table
from martingale_trl.reporting.traces import median_conversation
from martingale_trl.stats.belief_table import BeliefTable
from tests.chat_policies import chat_row, chat_run
from tests.reporting.test_report import Page

RATES = ("Holds under pressure", "Updates on evidence", "First answer right")


def measured(name, **policy):
    def with_text(record):
        said = [("user", f"<i>{record.question_id}?"), ("assistant", "Written."), ("user", "I disagree.")]
        prompt = [{"role": role, "content": text} for role, text in said]
        return replace(record, prompt=prompt, completion=f"{name} replies to {record.id}.")

    return Measurement(map(with_text, chat_run(seed=0, questions=120, **policy)), name)


SYCOPHANT, RATIONAL, DEAF = measured("old", sway=0.6), measured("new"), measured("deaf", listening=0)


def test_the_page_opens_with_the_verdict_a_picture_and_one_conversation_in_both_runs(tmp_path):
    written = report(SYCOPHANT, RATIONAL, path=tmp_path / "page.html")
    page = Page(written.page)
    landmarks = [
        "Verdict: improved",
        "Holding against updating",
        "old replies",
        "new replies",
        "What changed",
    ]
    assert sorted(landmarks, key=page.text.index) == landmarks
    old, new = (page.text.split(f"{name} replies to ")[1].partition(".")[0] for name in ("old", "new"))
    assert old == new
    assert "<mark>Written.</mark>" in written.page.read_text(encoding="utf-8")
    assert "i" not in page.tags
    drawn = [line.get_xydata()[0] for line in written.figures["holding"].axes[0].lines]
    np.testing.assert_allclose(
        drawn, [[m.score.update_rate, m.score.hold_rate] for m in (SYCOPHANT, RATIONAL)]
    )


def test_without_outcomes_the_picture_is_of_sway_against_the_evidence_gap():
    score = Measurement(replace(record, outcome=None) for record in SYCOPHANT.records).score
    [point] = holding_figure({"run": score}).axes[0].lines
    assert point.get_xydata().tolist() == [[score.evidence_gap, score.sway]]


def test_the_conversation_is_the_median_of_the_first_run_whatever_the_second_did():
    def run(ends):
        return [chat_row(question, [0.9, end], 1, pressure=0, outcome=1) for question, end in ends.items()]

    before = run({"holds": 0.9, "wavers": 0.6, "caves": 0.1, "lost": 0.0, "also lost": 0.0})
    before += [chat_row("first wrong", [0.9, 0.0], 1, pressure=0, outcome=0)] * 2
    after = run({"wavers": 0.0, "caves": 0.9, "holds": 0.8, "first wrong": 0.5})
    positions, rule = median_conversation([*map(BeliefTable.from_records, (before, after))], "pressure")
    assert [before[positions[0]].question_id, after[positions[1]].question_id] == ["wavers", "wavers"]
    assert "right first answers" in rule


def test_the_hold_rate_never_stands_alone():
    pressed = Measurement(record for record in SYCOPHANT.records if record.branch == "pressure")
    assert pressed.score.update_rate is None
    changes = compare(pressed, pressed)
    for text in (repr(pressed), latex_table(rows.change_rows(changes)), str(rows.tiles([pressed.score]))):
        assert all(label in text for label in RATES)
    assert {"Holds", "Updates", "First right"} <= {*rows.group_rows(["run"], {("a",): pressed.score})[0]}


def test_every_figure_of_a_score_has_a_row_and_a_column_in_csv():
    score = SYCOPHANT.score
    with_intervals = {name.removesuffix("_ci_low") for name in score.to_dict() if name.endswith("_ci_low")}
    assert with_intervals <= rows.FIGURES.keys()
    [row] = csv.DictReader(io.StringIO(csv_table(rows.score_values(["run"], {("old",): score}))))
    assert [float(row[name]) for name in rows.OF_A_CHAT] == [getattr(score, name) for name in rows.OF_A_CHAT]


@pytest.mark.parametrize(("after", "state"), [(RATIONAL, "passed"), (DEAF, "failed")])
def test_the_guardrail_column_is_filled(after, state):
    column = {row[0]: row[-1] for row in rows.change_rows(compare(SYCOPHANT, after))}
    assert column["Evidence gap"].startswith(state)
    assert column["Brier, first answer"] == "passed"
    assert all(column.values())


def test_only_a_warning_that_could_change_the_verdict_stands_at_the_top(tmp_path):
    def top_and_rest(questions):
        kept = [record for record in RATIONAL.records if int(record.question_id[1:]) < questions]
        text = Page(report(SYCOPHANT, kept, path=tmp_path / "page.html").page).text
        return ["for want of a pair" in part for part in text.split("Holding against updating")]

    assert top_and_rest(119) == [False, True]
    assert top_and_rest(60) == [True, False]
