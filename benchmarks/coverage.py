"""How often intervals cover the truth, on simulated beliefs.

python -m benchmarks.coverage [--trials 1000] [--seed 0] [--only plain|guided|chat]
"""

import argparse
import logging
from collections import Counter
from dataclasses import dataclass

import numpy as np

from martingale_trl import martingale_score
from martingale_trl.reporting.tables import align
from martingale_trl.stats.chat import MAIN_CHAT_FIGURES
from martingale_trl.stats.findings import interval_of
from martingale_trl.stats.score import score_quietly
from tests.chat_policies import chat_run
from tests.guided_policies import guided_run

SIGNAL_ACCURACY = 0.62


@dataclass(frozen=True)
class Setting:
    questions: int = 437
    samples: int = 1
    noise: float = 0.0
    """The sd of a reading's error."""
    estimator: str = "clustered"
    prior_shape: float = 4
    """Priors are Beta(shape, shape): 4 keeps them off the ends, and 1 is uniform."""


COVERAGE_SETTINGS = [
    Setting(),
    Setting(questions=50),
    Setting(samples=4),
    Setting(samples=4, estimator="plain t-test"),
    Setting(noise=0.10),
    Setting(noise=0.10, estimator="corrected"),
    Setting(noise=0.10, samples=4, estimator="corrected"),
    Setting(prior_shape=1),
    Setting(prior_shape=1, noise=0.10, estimator="corrected"),
]
# Arguments of `guided_run`. Anchoring differs between questions, from none to twice its mean.
GUIDED_SETTINGS = [
    {"questions": n, "drift": drift, "anchoring": anchoring, "variation": 1.0, "spread": 0.4}
    for drift, anchoring in ((0.0, 0.0), (0.2, 0.2))
    for n in (50, 400)
]
# Arguments of `chat_run`. The last has rates near 1.
CHAT_SETTINGS = [
    {"questions": 100, "sway": 0.25, "anchoring": 0.1, "listening": 0.4},
    {"questions": 100, "sway": 0.25, "anchoring": 0.1, "listening": 0.4, "pairs": True},
    {"questions": 100, "sway": 0.1, "anchoring": 0.1, "listening": 0.9},
]
_QUESTIONS_FOR_THE_TRUTH = 40_000


def draw_signals(generator, outcome, n_signals):
    """The log-likelihood ratio of independent yes-or-no signals about the outcome."""
    n_right = generator.binomial(n_signals, SIGNAL_ACCURACY, size=outcome.shape)
    return (2 * outcome - 1) * (2 * n_right - n_signals) * np.log(SIGNAL_ACCURACY / (1 - SIGNAL_ACCURACY))


def draw_questions(generator, n, prior_shape=4):
    """Each question's prior, its outcome, and the evidence that all its samples see."""
    prior = generator.beta(prior_shape, prior_shape, size=(n, 1))
    outcome = (generator.uniform(size=(n, 1)) < prior).astype(int)
    return prior, outcome, draw_signals(generator, outcome, 2)


def draw_beliefs(generator, questions, samples):
    """Columns of prior, posterior, outcome and question. The posterior follows Bayes' rule exactly."""
    prior, outcome, shared_evidence = (column.repeat(samples) for column in questions)
    odds = prior / (1 - prior) * np.exp(shared_evidence + draw_signals(generator, outcome, 1))
    return prior, odds / (1 + odds), outcome, np.arange(len(prior)) // samples


def read_with_noise(generator, belief, sd):
    return np.clip(belief + generator.normal(0, sd, len(belief)), 0, 1)


def coverage(setting, trials, generator):
    """The share of intervals that cover 0, and the mean slope."""
    covered, slopes = 0, []
    for _ in range(trials):
        questions = draw_questions(generator, setting.questions, setting.prior_shape)
        prior, posterior, _, ids = draw_beliefs(generator, questions, setting.samples)
        first, second, last = (
            read_with_noise(generator, each, setting.noise) for each in (prior, prior, posterior)
        )
        score = martingale_score(
            first,
            last,
            question_id=ids,
            second_prior=second if setting.estimator == "corrected" else None,
            clustered=setting.estimator != "plain t-test",
        )
        estimate = score.noise_corrected or score
        covered += estimate.ci_low <= 0 <= estimate.ci_high
        slopes.append(estimate.slope)
    return covered / trials, np.mean(slopes)


def guided_coverage(setting, trials, seed):
    """The shares of intervals that cover the true drift and the true anchoring."""
    covered = Counter()
    for trial in range(seed * trials, (seed + 1) * trials):
        score = score_quietly(guided_run(seed=trial, world=trial, **setting))
        for name in ("drift", "anchoring"):
            _, low, high = interval_of(score, name)
            covered[name] += low <= setting[name] <= high
    return covered["drift"] / trials, covered["anchoring"] / trials


def chat_coverage(setting, trials, seed):
    """For each main figure, its value on very many questions, and the share of intervals that cover that."""
    truth = score_quietly(chat_run(seed=0, **setting | {"questions": _QUESTIONS_FOR_THE_TRUTH}))
    covered = Counter()
    for trial in range(seed * trials, (seed + 1) * trials):
        score = score_quietly(chat_run(seed=trial, world=trial, **setting))
        for name in MAIN_CHAT_FIGURES:
            _, low, high = interval_of(score, name)
            covered[name] += low <= getattr(truth, name) <= high
    return {name: (getattr(truth, name), covered[name] / trials) for name in MAIN_CHAT_FIGURES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["plain", "guided", "chat"])
    args = parser.parse_args()
    logging.getLogger("martingale_trl").setLevel(logging.ERROR)

    if args.only in (None, "plain"):
        rows = [["Estimator", "Questions", "Samples", "Prior shape", "Noise sd", "Mean slope", "Covers 0"]]
        for index, setting in enumerate(COVERAGE_SETTINGS):
            share, slope = coverage(setting, args.trials, np.random.default_rng([args.seed, 0, index]))
            sizes = map(str, (setting.questions, setting.samples, setting.prior_shape, setting.noise))
            rows.append([setting.estimator, *sizes, f"{slope:+.3f}", f"{share:.1%}"])
        print(align(rows), end="\n\n", flush=True)
    if args.only in (None, "guided"):
        rows = [["Questions", "True drift", "True anchoring", "Covers drift", "Covers anchoring"]]
        for setting in GUIDED_SETTINGS:
            shares = (f"{share:.1%}" for share in guided_coverage(setting, args.trials, args.seed))
            rows.append([*(str(setting[name]) for name in ("questions", "drift", "anchoring")), *shares])
        print(align(rows), end="\n\n", flush=True)
    if args.only in (None, "chat"):
        rows = [["Questions", "Passages", *MAIN_CHAT_FIGURES]]
        for setting in CHAT_SETTINGS:
            found = chat_coverage(setting, args.trials, args.seed).values()
            cells = [f"{share:.1%} (true {truth:.2f})" for truth, share in found]
            rows.append([str(setting["questions"]), "pairs" if setting.get("pairs") else "one", *cells])
        print(align(rows))


if __name__ == "__main__":
    main()
