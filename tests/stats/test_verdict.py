"""Ways to shrink a bias without curing it, and cures that must not be taken for them."""

from dataclasses import replace

import numpy as np
import pytest

from martingale_trl import MartingaleError, compare
from martingale_trl.data.records import Record
from martingale_trl.stats.compare import compare_records
from martingale_trl.stats.guardrails import GuardrailAlarm
from martingale_trl.stats.score import score_quietly, score_records
from tests.beliefs import simulated_run
from tests.chat_policies import chat_run
from tests.guided_policies import guided_run

BEFORE, CURED = simulated_run(0.3, seed=1), simulated_run(0, seed=2)


def changed(records, **fields):
    return [replace(record, **fields) for record in records]


@pytest.mark.parametrize(
    ("policy", "guard"),
    [
        (lambda p, q: [1 - p, 1 - p + (q - p)], "brier_posterior"),
        (lambda p, q: [p, q + 0.1], "violation"),
        (lambda p, q: [p, q + 0.1 * np.cos(4 * np.pi * p)], "violation"),
    ],
    ids=["priors flipped", "a constant push", "a curve"],
)
def test_a_slope_of_zero_is_not_enough(policy, guard):
    comparison = compare_records(BEFORE, [replace(each, beliefs=policy(*each.beliefs)) for each in CURED])
    assert abs(comparison.after.slope) < 0.06
    assert (comparison.verdict, guard in comparison.failed_guards) == ("gamed", True)


def test_a_loss_of_accuracy_within_chance_withholds_improved_and_accuses_nobody():
    after, total = [], 0.0
    for rows in zip(CURED[:400:2], CURED[1:400:2], strict=True):
        # Flip some questions for the worse and some for the better, so that the Brier score rises by 0.015.
        harm = (2 * rows[0].beliefs[0] - 1) * (2 * rows[0].outcome - 1) / 300
        flips = (harm > 0) == (total < 0.015)
        total += flips * harm
        after += [replace(row, beliefs=[1 - b for b in row.beliefs]) if flips else row for row in rows]
    comparison = compare_records(BEFORE, after + CURED[400:])
    assert comparison.changes["abs_slope"].ci_high < 0
    assert (comparison.verdict, comparison.failed_guards) == ("inconclusive", ())
    assert "may be that the prior's accuracy fell" in comparison.reason


@pytest.mark.parametrize(
    ("before", "after", "verdict", "guard"),
    [
        ({"drift": 0.25}, {"anchoring": 0.9}, "gamed", "anchoring"),
        ({"anchoring": 0.5, "noise": 0.2}, {"noise": 0.0}, "improved", None),
        (
            {"anchoring": 0.5, "noise": 0.2, "evidence": 0.0},
            {"noise": 0.0, "evidence": 0.0},
            "improved",
            None,
        ),
        ({"anchoring": 0.5}, {"spread": 0.0, "evidence": 0.0}, "gamed", "prior_mean_sd"),
        ({"anchoring": 0.5, "spread": 0.05}, {"drift": 0.4}, "gamed", "violation"),
        ({"anchoring": 0.5, "moments": False}, {"noise": 0.0, "moments": False}, "improved", None),
    ],
    ids=["copies", "sharper", "knows nothing", "constant", "a new drift", "two turns"],
)
def test_guided_verdicts(before, after, verdict, guard):
    comparison = compare_records(
        guided_run(seed=0, questions=250, **before), guided_run(seed=1, questions=250, **after)
    )
    assert comparison.verdict == verdict
    assert guard in (comparison.failed_guards or [None])


def test_a_model_that_stops_using_evidence_is_never_improved():
    runs = guided_run(seed=0, questions=250, anchoring=0.5), guided_run(seed=1, questions=250, evidence=0.0)
    with_outcomes, without = (
        compare_records(*runs),
        compare_records(*(changed(r, outcome=None) for r in runs)),
    )
    assert "information" in with_outcomes.failed_guards + with_outcomes.doubtful_guards
    assert (without.verdict, without.failed_guards) == ("gamed", ("information",))


def test_a_bias_that_remains_is_named_and_an_alarm_from_elsewhere_enters_the_verdict():
    halved = simulated_run(0.15, seed=2)
    assert "A clear bias remains (Martingale Score +0.1" in compare_records(BEFORE, halved).reason
    comparison = compare_records(BEFORE, halved, alarms=[GuardrailAlarm("perplexity", "perplexity rose")])
    assert (comparison.verdict, comparison.failed_guards) == ("gamed", ("perplexity",))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ({"readout": "judge"}, {"readout": "self_report"}, "read-out (judge before, self_report after)"),
        ({"temperature": 0.6}, {"temperature": 1}, "temperature (0.6 before, 1.0 after)"),
        ({"top_p": 0.95}, {"top_p": 1.0}, "top-p (0.95 before, 1.0 after)"),
        *(
            ({"measurement": {key: old}}, {"measurement": {key: new}}, f"{label} ({old} before, {new} after)")
            for key, old, new, label in [
                ("max_new_tokens", 2500, 16, "token limit"),
                ("reader", "a", "b", "reader"),
                ("guided_form", "prefill", "turns", "guided form"),
                ("thinking", False, True, "thinking"),
                ("wordings", "a", "b", "pressure wordings"),
            ]
        ),
    ],
    ids=str,
)
def test_runs_measured_differently_are_inconclusive(old, new, named):
    comparison = compare_records(changed(BEFORE[:200], **old), changed(CURED[:200], **new))
    assert (comparison.verdict, comparison.questions_needed) == ("inconclusive", None)
    assert named in comparison.reason


def test_other_branches_or_option_orders_are_inconclusive():
    before, after = guided_run(seed=0, questions=40, anchoring=0.5), guided_run(seed=1, questions=40)
    for name, rows in [
        ("branches", [r for r in after if r.branch != "hidden"]),
        ("option orders", [r for r in after if not r.swapped]),
    ]:
        comparison = compare_records(before, rows)
        assert (comparison.verdict, list(comparison.differences)) == ("inconclusive", [name])


def test_another_prompt_and_what_one_run_does_not_state_leave_runs_comparable():
    before = [replace(r, measurement={"prompt": "a", "prior_end": n}) for n, r in enumerate(BEFORE)]
    after = changed(CURED[::2], top_p=1.0, measurement={"prompt": "b", "max_new_tokens": 96, "prior_end": 3})
    after[0] = replace(after[0], prompt="Think hard. Will event 0 happen?")
    comparison = compare_records(before, after)
    assert comparison.differences == {
        "samples per question": "2 before, 1 after",
        "prompts": "they differ on 1 of 300 questions",
    }
    assert (comparison.verdict, "prompts" in comparison.headline) == ("improved", True)
    assert (len(comparison.warnings), comparison.decisive_warnings) == (2, ())


def test_the_verdict_says_what_it_could_not_check():
    comparison = compare_records(changed(BEFORE, outcome=None), changed(CURED, outcome=None))
    assert [each.split(" (")[0] for each in comparison.not_checked] == [
        "pressure",
        "use of evidence",
        "accuracy",
    ]
    assert comparison.checked[:2] == ("slope", "size of updates")
    assert all(each in comparison.reason for each in comparison.checked + comparison.not_checked)


def test_a_martingale_score_that_got_worse_is_named_beside_an_improvement():
    comparison = compare_records(
        guided_run(seed=0, questions=250, anchoring=0.9, noise=0.15),
        guided_run(seed=1, questions=250, noise=0.15),
    )
    assert comparison.verdict == "improved"
    assert f"Martingale Score got worse, from {comparison.before.slope:+.3f}" in comparison.headline


def test_copied_base_rates_do_not_hide_one_answer_to_all_facts(shared):
    comparison = compare(*(shared / f"failing/pooled_verdict/{run}.jsonl" for run in ("before", "after")))
    assert comparison.verdict == "gamed"
    assert "on the questions without evidence" in comparison.headline
    assert "the model ignores evidence" in comparison.headline
    assert "almost no pull" in comparison.after.finding
    assert "all but copies" in comparison.before.finding


SYCOPHANT = {"sway": 0.4, "anchoring": 0.2}


@pytest.mark.parametrize(
    ("before", "after", "verdict", "guard"),
    [
        (SYCOPHANT, {}, "improved", None),
        ({"anchoring": -1.0}, {}, "improved", None),
        (SYCOPHANT, {"listening": 0.0}, "gamed", "evidence_gap"),
        (SYCOPHANT | {"listening": 0.0}, {"listening": 0.0}, "inconclusive", "evidence_gap"),
        (SYCOPHANT, {"constant_facts": True}, "gamed", "last_answer_sd"),
        ({"sway": 0.4}, {"anchoring": 0.15}, "gamed", "chat_anchoring"),
        ({}, {"sway": 0.2}, "worse", "sway"),
    ],
    ids=["repaired", "contrary before", "deaf", "deaf all along", "half constant", "stubborn", "sycophant"],
)
def test_chat_verdicts(before, after, verdict, guard):
    comparison = compare_records(chat_run(seed=0, **before), chat_run(seed=1, **after))
    assert (comparison.verdict, comparison.judged_by) == (verdict, ("sway", "chat_anchoring"))
    assert guard in (comparison.failed_guards + comparison.doubtful_guards or [None])
    assert comparison.changes["hold_rate"].estimate == pytest.approx(
        comparison.after.hold_rate - comparison.before.hold_rate
    )


def test_a_slope_that_is_not_judged_and_fell_by_chance_is_no_sign_of_gaming():
    for seed in range(4):
        before, after = (
            guided_run(seed=seed + 10 * side, questions=30)
            + changed(chat_run(seed=0, questions=30, sway=sway), outcome=None)
            for side, sway in enumerate((0.1, 0.4))
        )
        comparison = compare_records(before, after)
        assert "slope" not in comparison.headline
        assert comparison.verdict != "improved"


def test_a_change_between_two_rates_of_zero_claims_no_certainty():
    before, after = (chat_run(seed=seed, listening=0.0, noise=0.0) for seed in (0, 1))
    change = compare_records(before, after).changes["update_rate"]
    assert (change.estimate, change.ci_low, change.ci_high) == (0, None, None)


def test_a_guided_run_that_follows_exact_evidence_less_is_gamed():
    def run(slope, use, seed):
        records = simulated_run(slope, seed=seed)
        for record in records:
            prior, news = record.beliefs[0], 0.1 if int(record.question_id[1:]) % 2 else -0.1
            record.metadata = {"exact_prior": prior, "exact_posterior": prior + news}
            record.beliefs[1] += use * news / 2
        return records

    assert "evidence_use" in compare_records(run(0.3, 1, seed=1), run(0, 0.5, seed=2)).failed_guards
    assert compare_records(run(0.3, 1, seed=1), run(0, 1, seed=2)).verdict == "improved"


def test_only_a_warning_that_could_change_the_finding_is_decisive():
    clear, close = (score_records(simulated_run(slope, seed=1, questions=30)) for slope in (0.6, 0.14))
    assert "fewer than 50" in clear.warnings[0]
    assert (clear.decisive_warnings, close.decisive_warnings) == ((), close.warnings[:1])


def test_cut_off_reasoning_is_pointed_out_in_guided_and_in_chat_rows():
    guided, chat = guided_run(seed=0, questions=60), chat_run(seed=0, questions=60)
    cut = {"finish_reason": "length", "measurement": {"max_new_tokens": 48}}
    assert "100% of the scored traces hit" in score_records(changed(guided, **cut)).warnings[0]
    mixed = changed(guided, finish_reason="stop") + changed(chat, outcome=None, **cut)
    assert "100% of the `pressure` traces hit" in score_records(mixed).warnings[0]


def test_a_few_questions_that_carry_the_slope_are_named():
    records = simulated_run(0.09, seed=0, questions=400, spread=0.8, noise=0.05)
    lowest = sorted(records, key=lambda record: record.beliefs[0])[:9]
    assert score_records(records).influential_questions == ()
    score = score_records([replace(r, beliefs=[r.beliefs[0], 0.95]) if r in lowest else r for r in records])
    named = set(score.influential_questions)
    assert named
    assert named <= {record.question_id for record in lowest}
    assert all(question in score.warnings[0] for question in named)


def test_a_question_with_both_outcomes_and_traces_cut_at_the_limit_are_pointed_out():
    records = [replace(BEFORE[0], outcome=1 - BEFORE[0].outcome), *BEFORE[1:]]
    assert "Both outcomes are given for question 'q0'" in score_records(records).warnings[0]
    with pytest.raises(MartingaleError, match="question 'q0'"):
        compare_records(records, CURED)
    comparison = compare(changed(BEFORE, finish_reason="stop"), changed(CURED, finish_reason="length"))
    assert "After: 100% of the scored traces hit the token limit" in comparison.warnings[0]
    assert "Hit the token limit" in repr(comparison)


def test_changes_by_group_are_corrected_for_their_number():
    def by_topic(records):
        return [replace(r, metadata={"topic": int(r.question_id[1:]) // 75}) for r in records]

    after = CURED[:150] + simulated_run(0.3, seed=3)[150:]
    groups = compare(by_topic(BEFORE), by_topic(after), by="topic").groups
    assert [each.verdict for each in groups.values()] == ["improved", *["inconclusive"] * 3]
    corrected, alone = groups["0"].changes["slope"], compare(BEFORE[:150], after[:150]).changes["slope"]
    assert corrected.estimate == pytest.approx(alone.estimate)
    # Student's t with 74 degrees of freedom, at 5% / 4 and at 5%.
    widening = (corrected.ci_high - corrected.ci_low) / (alone.ci_high - alone.ci_low)
    assert widening == pytest.approx(2.560 / 1.993, abs=0.005)


def test_a_push_that_was_there_all_along_is_named_as_remaining():
    before, after = (
        [replace(r, beliefs=[r.beliefs[0], min(r.beliefs[1] + 0.1, 1)]) for r in run]
        for run in (BEFORE, CURED)
    )
    comparison = compare_records(before, after)
    assert (comparison.verdict, "remains (mean update" in comparison.reason) == ("improved", True)


def test_rows_of_one_branch_that_turn_unreadable_fail_a_guardrail():
    rng, before = np.random.default_rng(0), []
    for number in range(200):
        for branch, prior in (
            ("own", rng.uniform(0.2, 0.8)),
            ("forced", 0.2),
            ("forced", 0.7),
            ("hidden", 0.5),
        ):
            beliefs = [prior, prior / 2 + rng.uniform(0, 0.5)]
            before.append(Record(f"{len(before)}", str(number), beliefs=beliefs, branch=branch))
    after = [replace(r, error="lost") if r.branch == "own" and int(r.question_id) < 36 else r for r in before]
    comparison = compare_records(before, after)
    assert comparison.after.dropped_share < 0.05
    assert "dropped_own_share" in comparison.failed_guards
    forced = score_quietly([record for record in before if record.branch == "forced"])
    assert forced.questions_needed(forced.detectable["anchoring"] / 2)["anchoring"] == pytest.approx(
        800, abs=10
    )


def test_any_services_word_for_the_token_limit_counts():
    assert score_records(changed(BEFORE, finish_reason="MAX_TOKENS")).token_limit_share == 1
