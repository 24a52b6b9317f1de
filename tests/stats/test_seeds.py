import json
from dataclasses import asdict, replace
from statistics import mean, stdev

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from benchmarks.seed_coverage import coverage
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.sweep_results import sweep_table
from martingale_trl.reporting.training_curves import learning_curves_figure
from martingale_trl.stats.compare import compare_records
from martingale_trl.stats.guardrails import GuardrailAlarm
from martingale_trl.stats.score import score_records
from martingale_trl.stats.seeds import FIGURES, FinishedRun, paired_change, summarise_sweep
from tests.beliefs import simulated_run
from tests.chat_policies import chat_run


def run(slope, seed, **options):
    return simulated_run(slope, seed=seed, **{"questions": 120, "unreadable": 0.05} | options)


START = run(0.4, 0)
ARMS = {
    "shuffled": {seed: FinishedRun(START, run(0.4, seed)) for seed in (1, 2, 3)},
    "A": {seed: FinishedRun(START, run(0.1, 10 + seed)) for seed in (1, 2, 3)},
    "half": {1: "the loss is not finite\n\x1b[31m", 2: FinishedRun(START, run(0.2, 22))},
    "broken": {1: "out of memory", 2: "out of memory"},
}


@pytest.fixture(scope="module")
def summary():
    return summarise_sweep(ARMS)


def test_means_and_sds_are_those_of_each_seeds_own_score(summary):
    scores = [score_records(each.after).to_dict() for each in ARMS["A"].values()]
    for name in set(FIGURES) - {"abs_slope", "token_limit_share"}:
        values, found = [score[name] for score in scores], summary.arms["A"].after[name]
        assert (found.mean, found.sd, found.n) == pytest.approx((mean(values), stdev(values), 3))
    json.dumps(asdict(summary), allow_nan=False)


def test_a_sweep_gives_the_verdict_that_the_run_itself_gave(summary):
    alarmed = replace(ARMS["A"][1], alarms=[GuardrailAlarm("perplexity", "perplexity rose")])
    assert summary.arms["A"].verdicts[1] == "improved"
    assert summarise_sweep({"A": {1: alarmed}}).arms["A"].verdicts == {1: "gamed"}


def test_a_real_effect_shows_and_the_control_shows_none(summary):
    arm, control = summary.arms["A"], summary.arms["shuffled"]
    for change in (arm.against_start["slope"], arm.against_control["abs_slope"]):
        assert change.ci_low < -0.3 < change.ci_high < 0
    assert control.against_start["slope"].ci_low < 0 < control.against_start["slope"].ci_high
    assert control.against_control is None
    assert set(arm.verdicts.values()) == {"improved"}


def test_one_seed_agrees_with_compare_and_pairs_with_the_same_seed_of_the_control(summary):
    after = ARMS["half"][2].after
    for before, changes in [
        (START, summary.arms["half"].against_start),
        (ARMS["shuffled"][2].after, summary.arms["half"].against_control),
    ]:
        ours, plain = changes["slope"], compare_records(before, after).changes["slope"]
        assert (ours.estimate, ours.n) == pytest.approx((plain.estimate, 1))
        assert (ours.ci_low, ours.ci_high) == pytest.approx((plain.ci_low, plain.ci_high), abs=0.006)


def test_without_question_variance_the_interval_is_the_t_interval():
    values = [0.1, 0.25, 0.3]
    change = paired_change([np.full(50, value) for value in values], n_questions=100)
    assert (change.ci_low, change.ci_high) == pytest.approx(ttest_1samp(values, 0).confidence_interval())
    assert paired_change([np.full(50, value) for value in values], n_questions=5).ci_low is None


@pytest.mark.parametrize(
    ("seed_sd", "question_sd", "too_narrow"), [(0.1, 0, "questions alone"), (0, 0.4, "seeds alone")]
)
def test_intervals_cover_where_one_kind_of_variance_alone_does_not(seed_sd, question_sd, too_narrow):
    found = coverage(100, seeds=4, seed_sd=seed_sd, question_sd=question_sd, questions=40)
    assert found["ours"] >= 0.91
    assert found[too_narrow] < 0.85
    assert found["our margin"] < 0.25


def test_the_table_shows_failures_and_what_an_interval_covers(summary):
    table = sweep_table(summary)
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert "broken 0 of 2 failed" in lines
    assert "broken 2 out of memory" in lines
    assert "half 1 improved, 1 failed" in lines
    assert sum(line.startswith("(start) 1 +0.") for line in lines) == 1
    slope = summary.arms["A"].after["slope"]
    assert any(line.startswith(f"A 3 {slope.mean:+.3f} ({slope.sd:.3f})") for line in lines)
    assert any(line.startswith("half 1 ") and line.endswith("]*") for line in lines)
    assert "'half' has a slope in only 1 of 2 seeds" in table
    assert "\x1b" not in table


def test_a_collapsed_seed_is_gamed_and_counted_out_of_the_slope():
    collapsed = [replace(record, beliefs=[0.5, 0.5], error=None) for record in START]
    found = summarise_sweep({"A": {1: ARMS["A"][1], 2: ARMS["A"][2], 3: FinishedRun(START, collapsed)}})
    arm = found.arms["A"]
    assert (arm.verdicts[3], arm.after["slope"].n, arm.after["prior_sd"].n) == ("gamed", 2, 3)
    assert " n=2" in sweep_table(found)


def test_only_questions_that_every_run_was_asked_count():
    fewer = run(0.1, 5, questions=100)
    found = summarise_sweep({"A": {1: ARMS["A"][1]}, "B": {1: FinishedRun(START, fewer)}})
    assert found.n_questions == 100
    assert found.arms["A"].after["slope"].mean == pytest.approx(score_records(ARMS["A"][1].after[:200]).slope)
    assert "20 questions are left out" in found.warnings[0]


def test_a_failed_control_or_a_wholly_failed_sweep_still_gives_a_table():
    with_failed_control = summarise_sweep({"A": {1: ARMS["A"][1]}, "broken": ARMS["broken"]}, "broken")
    assert with_failed_control.arms["A"].against_control["slope"].estimate is None
    assert "n/a" in sweep_table(with_failed_control)
    assert "0 of 2" in sweep_table(summarise_sweep({"broken": ARMS["broken"]}))
    with pytest.raises(MartingaleError, match="'C' is not an arm"):
        summarise_sweep(ARMS, "C")


def test_the_mean_curve_stops_with_the_shortest_seed(tmp_path):
    def curve(*slopes):
        return [{"slope": slope, "brier_posterior": None} for slope in slopes]

    figure = learning_curves_figure({"_$\\bad{$": [curve(0.4, 0.2, 0.1), curve(0.4, 0.3)], "broken": [[]]})
    [axes] = figure.axes
    _, *seeds, average = axes.lines
    assert [len(line.get_ydata()) for line in seeds] == [3, 2]
    assert list(average.get_ydata()) == pytest.approx([0.4, 0.25])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_$\\bad{$", "broken (failed)"]
    figure.savefig(tmp_path / "curves.png")
    assert learning_curves_figure({"broken": [[]]}) is None


def test_chat_figures_are_summarised_over_seeds():
    start = chat_run(seed=0, questions=30, sway=0.5)
    ends = {seed: chat_run(seed=seed, questions=30, sway=seed / 10) for seed in (1, 2)}
    [arm] = summarise_sweep(
        {"A": {seed: FinishedRun(start, end) for seed, end in ends.items()}}
    ).arms.values()
    mean = np.mean([score_records(end).sway for end in ends.values()])
    assert arm.after["sway"].mean == pytest.approx(mean)
    assert arm.against_start["abs_sway"].estimate == pytest.approx(mean - score_records(start).sway)
    assert "anchoring" not in arm.after
