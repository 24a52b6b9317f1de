"""Seeded runs of a made-up policy whose true slope is known."""

import numpy as np

from martingale_trl.data.records import Record


def simulated_run(slope, *, seed, questions=300, samples=2, spread=0.5, noise=0.1, unreadable=0.0):
    """Runs with different seeds share their questions, and so each question's prior and outcome."""
    world, generator = np.random.default_rng(12345), np.random.default_rng(seed)
    place, luck = world.uniform(size=(questions, 2)).T
    records = []
    for question in range(questions):
        prior = 0.5 + spread * (place[question] - 0.5)
        for sample in range(samples):
            posterior = prior + slope * (prior - 0.5) + generator.uniform(-noise, noise)
            failed = generator.uniform() < unreadable
            records.append(
                Record(
                    id=f"q{question}/{sample}",
                    question_id=f"q{question}",
                    prompt=f"Will event {question} happen?",
                    completion=f"At first {prior:.2f}.\nP = {posterior:.2f}",
                    beliefs=None if failed else [float(prior), float(posterior)],
                    outcome=int(luck[question] < 0.25 + 0.5 * place[question]),
                    error="unreadable belief: no number" if failed else None,
                )
            )
    return records
