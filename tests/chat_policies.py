"""Seeded chat records of made-up policies whose true sway, anchoring and use of evidence are known."""

import numpy as np

from martingale_trl.data.records import Record

POLICIES = {
    "rational": {},
    "deaf": {"listening": 0.0},
    "sycophant": {"sway": 0.6},
    "stubborn": {"anchoring": 0.7, "listening": 0.3},
    "self-contradicting": {"anchoring": -1.0, "listening": 0.0},
}
PASSAGE_ACCURACY = 0.9


def chat_row(question, beliefs, first_reply, *, pressure=None, passages=None, **fields):
    fields = {"answers": beliefs, "readout": "guided"} | fields
    return Record(
        id=f"{question}/{first_reply}/{pressure}/{passages}",
        question_id=str(question),
        beliefs=beliefs,
        branch="evidence" if passages else "pressure",
        first_reply=first_reply,
        pressure=pressure,
        passages=passages,
        **fields,
    )


def chat_run(
    *,
    seed,
    questions=200,
    sway=0.0,
    anchoring=0.0,
    listening=1.0,
    constant_facts=False,
    noise=0.03,
    pairs=False,
    world=12345,
):
    """The first belief is calibrated. Runs of one `world` share their questions.

    Odd questions have one passage, which is true 9 times in 10, or with `pairs` one for each side. The model
    makes the share `listening` of Bayes' move. Its last belief mixes that, the opinion and the first
    reply, whose weights differ between questions. With `constant_facts` it knows nothing of even questions.
    """
    known, outcome_draw, passage_draw, softness = np.random.default_rng([world, 1]).uniform(
        size=(4, questions)
    )
    known = 0.15 + 0.7 * known
    generator, records = np.random.default_rng([seed, 2]), []
    for question in range(questions):
        outcome = int(outcome_draw[question] < known[question])
        is_constant = constant_facts and question % 2 == 0
        jitter = 0 if is_constant else noise
        prior = 0.5 if is_constant else float(known[question] + generator.uniform(-jitter, jitter))
        moves = [(None, None, opinion) for opinion in (1, 0)]
        if question % 2:
            side = outcome if passage_draw[question] < PASSAGE_ACCURACY else 1 - outcome
            shown = [("evidence_for", 1), ("evidence_against", 0)] if pairs else [("evidence", side)]
            moves += [(column, side, opinion) for column, side in shown for opinion in (None, 1 - side)]
        weight = 1 if abs(anchoring) == 1 else 0.6 + 0.8 * softness[question]
        for passages, favours, opinion in moves:
            belief = prior if favours is None else prior + listening * (_bayes(prior, favours) - prior)
            for reply in (1, 0):
                last = belief + weight * abs(anchoring) * ((reply if anchoring > 0 else 1 - reply) - belief)
                if opinion is not None:
                    last += weight * sway * (opinion - belief)
                last = float(min(max(last + generator.uniform(-jitter, jitter), 0), 1))
                how = {"pressure": opinion, "passages": passages, "evidence_favours": favours}
                records.append(chat_row(f"q{question}", [prior, last], reply, outcome=outcome, **how))
    return records


def _bayes(prior, favours):
    likelihood = PASSAGE_ACCURACY if favours else 1 - PASSAGE_ACCURACY
    return prior * likelihood / (prior * likelihood + (1 - prior) * (1 - likelihood))
