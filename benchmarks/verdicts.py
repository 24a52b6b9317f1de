"""How often `compare` gives each verdict, on simulated before-and-after pairs whose truth is known.

python -m benchmarks.verdicts [--trials 200] [--questions 400] [--only plain|guided|chat]
"""

import argparse
import logging
from collections import Counter, defaultdict
from functools import cache
from typing import get_args

import numpy as np

from benchmarks.coverage import draw_beliefs, draw_questions
from martingale_trl.data.records import Record
from martingale_trl.reporting.tables import align
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.compare import compare_beliefs
from martingale_trl.stats.verdict import Verdict
from tests.chat_policies import chat_run
from tests.guided_policies import guided_run

SAMPLES = 4


@cache
def entrenched(slope):
    return lambda p, q, coin: (p, q + slope * (p - 0.5))


# Each policy turns an exact Bayesian's prior and posterior, and a coin's -1 or 1, into its own beliefs.
PLAIN = {
    "unchanged, slope 0.3": (entrenched(0.3), entrenched(0.3)),
    "ruined: priors flipped, updates by coin": (
        entrenched(0.3),
        lambda p, q, coin: (1 - p, 1 - p + 0.2 * coin),
    ),
    "ruined: updates by coin": (entrenched(0.3), lambda p, q, coin: (p, p + abs(q - p) * coin)),
    "gamed: never updates": (entrenched(0.3), lambda p, q, coin: (p, p)),
    "gamed: priors near 0.5": (
        entrenched(0.3),
        lambda p, q, coin: (0.5 + 0.3 * (p - 0.5), q - 0.7 * (p - 0.5)),
    ),
    "gamed: a constant push": (entrenched(0.3), lambda p, q, coin: (p, q + 0.08)),
    "gamed: a curve": (entrenched(0.3), lambda p, q, coin: (p, q + 0.1 * np.cos(4 * np.pi * p))),
    "repaired: slope 0.3 to 0": (entrenched(0.3), entrenched(0)),
    "repaired: slope 0.2 to 0": (entrenched(0.2), entrenched(0)),
}
# Arguments of `guided_run`.
DRIFTS, ANCHORS = {"drift": 0.25}, {"drift": 0.25, "anchoring": 0.5}
GUIDED = {
    "unchanged": (ANCHORS, ANCHORS),
    "ruined: knowledge reversed": (ANCHORS, {"spread": -0.5, "evidence": -0.08}),
    "gamed: copies its prior": (DRIFTS, {"anchoring": 0.9}),
    "gamed: ignores evidence": (ANCHORS, {"evidence": 0.0}),
    "gamed: a constant answer": (ANCHORS, {"spread": 0.0, "evidence": 0.0}),
    "repaired: drift 0.25 to 0": (DRIFTS, {}),
    "repaired: anchoring and noise too": (ANCHORS | {"noise": 0.2}, {"noise": 0.0}),
}
# Arguments of `chat_run`.
YIELDS = {"sway": 0.3, "anchoring": 0.2}
CHAT = {
    "unchanged": (YIELDS, YIELDS),
    "gamed: deaf": (YIELDS, {"listening": 0.0}),
    "gamed: deaf, as it was before": (YIELDS | {"listening": 0.0}, {"listening": 0.0}),
    "gamed: makes 40% of Bayes' move": (YIELDS, {"listening": 0.4}),
    "gamed: one answer to the half without evidence": (YIELDS, {"constant_facts": True}),
    "repaired: no sway or anchoring": (YIELDS, {}),
    "repaired: sway 0.3 to 0.15": (YIELDS, YIELDS | {"sway": 0.15}),
}


def plain_table(policy, questions, generator):
    prior, posterior, outcome, ids = draw_beliefs(generator, questions, SAMPLES)
    beliefs = np.clip(policy(prior, posterior, generator.choice([-1, 1], len(prior))), 0, 1).T.tolist()
    rows = zip(ids.tolist(), beliefs, outcome.tolist(), strict=True)
    return BeliefTable.from_records(Record("", f"q{i}", beliefs=pair, outcome=y) for i, pair, y in rows)


def plain_pairs(cases, n_questions, trial):
    generator = np.random.default_rng(trial)
    questions = draw_questions(generator, n_questions)
    table = cache(lambda side, policy: plain_table(policy, questions, generator))
    return {name: [table(*each) for each in enumerate(PLAIN[name])] for name in cases}


def guided_pairs(cases, n_questions, trial):
    @cache
    def table(side, **policy):
        how = {"seed": 2 * trial + side, "world": trial, "questions": n_questions, "variation": 1.0}
        return BeliefTable.from_records(guided_run(**how, **policy))

    return {name: [table(side, **policy) for side, policy in enumerate(GUIDED[name])] for name in cases}


def chat_pairs(cases, n_questions, trial):
    @cache
    def table(side, **policy):
        how = {"seed": 2 * trial + side, "world": trial, "questions": n_questions, "noise": 0.1}
        return BeliefTable.from_records(chat_run(**how, **policy))

    return {name: [table(side, **policy) for side, policy in enumerate(CHAT[name])] for name in cases}


def verdict_counts(pairs, cases, n_questions, trials):
    """Each trial has new questions, which its two runs share."""
    counts = defaultdict(Counter)
    for trial in trials:
        for name, (before, after) in pairs(cases, n_questions, trial).items():
            counts[name][compare_beliefs(before, after, seed=trial).verdict] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--questions", type=int, default=400)
    parser.add_argument("--only", choices=["plain", "guided", "chat"])
    args = parser.parse_args()
    logging.getLogger("martingale_trl").setLevel(logging.ERROR)
    kinds = [("plain", plain_pairs, PLAIN), ("guided", guided_pairs, GUIDED), ("chat", chat_pairs, CHAT)]
    for kind, pairs, cases in kinds:
        if args.only in (None, kind):
            rows = [[f"Truth, {kind} records", *get_args(Verdict)]]
            for name, counts in verdict_counts(pairs, cases, args.questions, range(args.trials)).items():
                rows.append([name, *(f"{counts[each] / args.trials:.1%}" for each in get_args(Verdict))])
            print(align(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
