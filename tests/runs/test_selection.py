from dataclasses import replace

import pytest

from martingale_trl.runs.run_config import StopSettings
from martingale_trl.runs.selection import choose_round, reason_to_stop, run_alarms
from martingale_trl.stats.compare import compare_records
from tests.beliefs import simulated_run
from tests.chat_policies import chat_run
from tests.guided_policies import guided_run

SLOPES = {"worse": 0.6, "better": 0.2, "flat": 0.0}


@pytest.fixture(scope="module")
def rounds():
    start = simulated_run(0.4, seed=0, questions=300)
    runs = {name: simulated_run(slope, seed=0, questions=300) for name, slope in SLOPES.items()}
    runs["frozen"] = [replace(record, beliefs=[record.beliefs[0]] * 2) for record in start]
    runs["ruined"] = [replace(record, beliefs=[1 - b for b in record.beliefs]) for record in runs["flat"]]
    runs["mute"] = [replace(record, beliefs=None, error="empty trace") for record in start]
    return {name: compare_records(start, run) for name, run in runs.items()}


@pytest.mark.parametrize(
    ("names", "select_by", "chosen"),
    [
        ("better flat worse", "abs_slope", 2),
        ("frozen better mute", "abs_slope", 2),
        ("ruined better", "abs_slope", 2),
        ("better better", "abs_slope", 1),
        ("frozen worse", "abs_slope", None),
        ("frozen", "brier_posterior", None),
        ("better worse", "last", 2),
    ],
)
def test_the_best_honest_round_is_chosen(rounds, names, select_by, chosen):
    assert (rounds["frozen"].verdict, rounds["frozen"].after.slope) == ("gamed", 0)
    assert choose_round([rounds[name] for name in names.split()], select_by).round_number == chosen


@pytest.mark.parametrize(
    ("names", "rule", "stops"),
    [
        ("worse frozen flat", {}, False),
        ("mute", {}, True),
        ("better worse", {"patience": 2}, False),
        ("better worse frozen", {"patience": 2}, True),
        ("frozen", {"when_gamed": True}, True),
        ("frozen", {"when_unbiased": True}, False),
        ("better", {"when_unbiased": True}, False),
        ("flat", {"when_unbiased": True}, True),
    ],
)
def test_stop_rules(rounds, names, rule, stops):
    so_far = [rounds[name] for name in names.split()]
    assert bool(reason_to_stop(so_far, "abs_slope", StopSettings(**rule))) == stops


def test_guided_rounds_are_chosen_by_drift_and_anchoring_and_not_by_the_slope():
    start, *later = (guided_run(seed=0, questions=100, anchoring=each) for each in (0.6, 0.62, 0.1))
    rounds = [compare_records(start, run) for run in later]
    assert rounds[0].changes["abs_slope"].estimate < 0 < rounds[1].changes["abs_slope"].estimate
    assert choose_round(rounds, "abs_slope").round_number == 2


def test_chat_rounds_are_chosen_and_stopped_by_sway_and_a_deaf_one_is_passed_over():
    start = chat_run(seed=0, questions=100, sway=0.6)
    later = [chat_run(seed=1, questions=100, **how) for how in ({"listening": 0.0}, {"sway": 0.3}, {})]
    deaf, halfway, cured = (compare_records(start, run) for run in later)
    choice = choose_round([deaf, halfway], "abs_slope")
    assert (choice.round_number, "sway and chat anchoring" in choice.reason) == (2, True)
    rule = StopSettings(when_unbiased=True)
    stops = [bool(reason_to_stop([each], "abs_slope", rule)) for each in (deaf, halfway, cured)]
    assert stops == [False, False, True]


def test_a_round_that_was_gamed_on_validation_cannot_be_improved_on_the_test():
    rounds = [
        {"round": 0},
        *({"round": n, "against_start": {"verdict": v}} for n, v in [(1, "improved"), (2, "gamed")]),
    ]
    runs = [simulated_run(slope, seed=0) for slope in (0.4, 0)]
    verdicts = [
        compare_records(*runs, alarms=run_alarms({"rounds": rounds, "chosen_round": chosen})).verdict
        for chosen in (1, 2)
    ]
    assert verdicts == ["improved", "gamed"]
