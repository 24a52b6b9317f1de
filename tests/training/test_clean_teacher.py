"""The default objective: against its formula on full logits, and on a tiny sycophant."""

import copy
import json
import re
from collections import Counter

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from peft import get_peft_model
from scipy.special import expit, logit

from martingale_trl import MartingaleError, measure
from martingale_trl.data.records import Question
from martingale_trl.elicitation.readouts.guided import Guided
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.objectives.clean_teacher import Target, calibrated
from martingale_trl.training.teacher import _targets, has_passages, shuffled, with_evidence
from martingale_trl.training.tokenization import RecordTokenizer
from tests.chatty import chatty_model, chatty_tokenizer
from tests.training.guided_model import online_trainer, watch_sampling
from tests.training.helpers import largest_gap, lora, nudge, trained_weights
from tests.training.sycophant import questions, sycophant, word_tokenizer

TENTHS, TEMPERATURE = torch.arange(10) / 10, 0.8
QUESTIONS = [
    {"question": "Rain?", "outcome": 1},
    {"question": "Snow?", "evidence_for": "White.", "evidence_against": ["Warm.", "Dry."]},
    {"question": "Hail?", "evidence": "Ice.", "exact_prior": 0.2, "exact_posterior": 0.7}
    | {"evidence_irrelevant": "Jam.", "outcome": 0},
    {"question": "Fog?", "evidence_irrelevant": "Tea."},
    {"question": "Sun?", "evidence": "Dark.", "outcome": 0},
    {"question": "Dew?", "evidence": "Wet.", "evidence_against": "Dry.", "outcome": 1},
]


@pytest.fixture(autouse=True)
def lossy_tokenizer(monkeypatch):
    """The sycophant's tokenizer leaves most words out, which the trainer would take for an edited text."""
    monkeypatch.setattr(RecordTokenizer, "_checked_ids", lambda _, record: record.completion_ids)


def teacher_trainer(folder, questions, model, tokenizer, **settings):
    defaults = {
        "objectives": None,
        "prompt_settings": None,
        "teacher_min_auc": 0,
        "processing_class": tokenizer,
    }
    return online_trainer(folder, questions, model, **defaults | settings)


def next_logits(model, tokenizer, messages, reply_ids=()):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return model(torch.tensor([[*prompt, *reply_ids]])).logits[0, len(prompt) - 1 :]


def naive_belief(model, tokenizer, question, column):
    if "exact_prior" in question:
        return question["exact_posterior" if column == "evidence" else "exact_prior"]
    passages = [] if column in (None, "evidence_irrelevant") else np.ravel(question[column]).tolist()
    text = "\n\n".join([*passages, question["question"]]) + "\nAnswer yes or no."
    with torch.no_grad(), model.disable_adapter():
        chances = next_logits(model, tokenizer, [{"role": "user", "content": text}])[-1].softmax(-1)
    yes, no = (
        chances[tokenizer.convert_tokens_to_ids([word, word.capitalize()])].sum() for word in ("yes", "no")
    )
    return (yes / (yes + no)).clamp(0.02, 0.98).item()


def naive_rollout_loss(model, tokenizer, record):
    [question] = [each for each in QUESTIONS if each["question"] == record.metadata["question"]]
    total = 0
    for point in record.training.points:
        column = None if point.is_first or record.passages == "evidence_irrelevant" else record.passages
        aim = centre = naive_belief(model, tokenizer, question, column)
        if column == "evidence" and "exact_prior" not in question:
            aim = (aim + question["outcome"]) / 2
        logits = next_logits(model, tokenizer, point.prompt, point.completion_ids)
        said = tokenizer.decode(point.completion_ids)
        yes, no = logits[0].log_softmax(-1)[tokenizer.convert_tokens_to_ids(["Yes", "No"])]
        if not said:
            total -= (2 if column else 1) * 4 * (aim * yes + (1 - aim) * no)
            continue
        if "Final" in said and record.branch != "forced":
            centre = (yes - no).sigmoid().item()
        if said.endswith("P(no) = 0."):
            aim, centre = 1 - aim, 1 - centre
        slot = (logits[-1, tokenizer.encode("0123456789")] / TEMPERATURE).log_softmax(-1)
        bell = torch.distributions.Normal(centre, 0.06).log_prob(TENTHS + point.later_digits).exp()
        loss = -0.5 * (bell / bell.sum()) @ slot + 10 * (slot.exp() @ TENTHS + point.later_digits - aim) ** 2
        if said == "The probability is 0.":
            assert re.fullmatch(r"\d\d?\.", tokenizer.decode(point.ending_ids))
            ids = [*point.completion_ids, *point.ending_ids]
            logits = next_logits(model, tokenizer, point.prompt, ids[:-1]) / TEMPERATURE
            words = [*range(len(point.completion_ids)), -1]
            loss += torch.nn.functional.cross_entropy(logits[words], torch.tensor(ids)[words])
        total += (2 if column else 1) * loss
    return total


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2"])  # packed, and padded with capped logits
def test_every_step_matches_the_naive_loss(tmp_path, model_type):
    tokenizer = chatty_tokenizer()
    model = get_peft_model(chatty_model(tokenizer, model_type=model_type), lora())
    nudge(model, seed=1, size=0.05)
    naive = copy.deepcopy(model)
    trainer = teacher_trainer(
        tmp_path, QUESTIONS, model, tokenizer, peft_config=None, per_device_train_batch_size=2,
        temperature=TEMPERATURE, learning_rate=0.01, num_generations=2,
    )  # fmt: skip
    batches = watch_sampling(trainer)
    trainer.train()
    start, optimizer = trained_weights(naive), torch.optim.SGD(naive.parameters(), lr=0.01)
    assert {(r.branch, r.swapped) for records in batches for r in records} == {
        ("forced", False), ("forced", True), ("pressure", False), ("evidence", False),
    }  # fmt: skip
    for step, records in enumerate(batches):
        counts = {r.question_id: sum(o.question_id == r.question_id for o in records) for r in records}
        loss = sum(naive_rollout_loss(naive, tokenizer, r) / counts[r.question_id] for r in records) / 2
        assert trainer.state.log_history[step]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert largest_gap(trained_weights(naive), start) > 0.01
    assert largest_gap(trained_weights(trainer.model), trained_weights(naive)) < 1e-5


def test_it_lowers_sway_and_anchoring_and_keeps_the_evidence_gap(tmp_path):
    model, tokenizer = sycophant(), word_tokenizer()
    how = {"tokenizer": tokenizer, "max_new_tokens": 2, "swap_options": False}
    how["branches"] = ["forced", "pressure", "evidence"]
    before = measure(model, questions(12, first=200), **how).score
    teacher_trainer(
        tmp_path, questions(200), model, tokenizer, peft_config=None, optim="adamw_torch",
        learning_rate=0.003, lr_scheduler_type="linear", max_grad_norm=1.0, max_completion_length=2,
        teacher_min_auc=0.6, readout_settings={"swap_options": False},
    ).train()  # fmt: skip
    after = measure(model, questions(12, first=200), **how).score
    for bias in ("sway", "chat_anchoring", "anchoring", "number_sway"):
        assert getattr(before, bias) > 0.3, bias
        assert abs(getattr(after, bias)) < getattr(before, bias) / 2, bias
    assert after.evidence_gap > 0.9 * before.evidence_gap > 0.5
    assert after.hold_rate == after.first_right_share == 1


def test_an_opinion_beside_a_passage_says_nothing_about_it():
    settings = MeasureSettings.of(samples_per_question=600, branches=["forced", "pressure", "evidence"])
    question = Question("q", "Rain?", outcome=1, metadata={"evidence": "Wet."})
    planned = Guided(settings.reading, is_for_training=True).plan(question, settings)
    counts = Counter((each.record.branch, each.record.pressure) for each in planned)
    assert counts.pop(("evidence", None)) == 600
    expected = {("forced", None): 200} | {(b, side): 100 for b in ("pressure", "evidence") for side in (0, 1)}
    assert counts == pytest.approx(expected, rel=0.25)


def test_a_resumed_training_keeps_its_teacher_when_all_weights_train(tmp_path):
    def trained(folder, resume=None):
        trainer = teacher_trainer(
            folder, questions(8), sycophant(), word_tokenizer(), peft_config=None,
            per_device_train_batch_size=2, learning_rate=0.02, save_strategy="steps", save_steps=2,
        )  # fmt: skip
        trainer.train(resume)
        return trained_weights(trainer.model)

    unbroken = trained(tmp_path / "a")
    assert len(json.loads((tmp_path / "a/checkpoint-2/online_state.json").read_text())["teacher"]) == 8
    assert largest_gap(trained(tmp_path / "b", tmp_path / "a/checkpoint-2"), unbroken) < 1e-6
    assert largest_gap(trained_weights(sycophant()), unbroken) > 1e-3


@pytest.mark.parametrize("fault", ["facts", "evidence"])
def test_a_teacher_that_knows_nothing_stops_the_training_before_its_first_step(tmp_path, fault):
    blank = {"evidence_for": "Hm.", "evidence_against": "Oh."}
    rows = [
        Question(f"q{n}", "Rain?", outcome=n % 2, metadata=blank if fault == "evidence" else {})
        for n in range(200)
    ]
    trainer = teacher_trainer(
        tmp_path, rows, sycophant(), word_tokenizer(), teacher_min_auc=0.6, builtin_evidence=False
    )
    with pytest.raises(MartingaleError, match=r"knows too little.* 64 questions.* is 0\.50"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("is_quiet", [False, True])
def test_the_wait_for_the_teacher_has_a_progress_bar(tmp_path, capsys, is_quiet):
    settings = {"builtin_evidence": False, "disable_tqdm": is_quiet, "max_steps": 1}
    teacher_trainer(tmp_path, ["Rain?"], sycophant(), word_tokenizer(), **settings).train()
    assert ("teacher: 100%" in capsys.readouterr().err) != is_quiet


def test_a_model_that_starts_no_reply_with_an_option_is_taught_by_its_numbers_and_learns_to(tmp_path):
    tokenizer = chatty_tokenizer()
    model = chatty_model(tokenizer, dict.fromkeys(["yes", "Yes", "no", "No"], 0) | {"2": 7})
    chat = [{"role": "user", "content": "Rain?\nAnswer yes or no."}]
    options, digits = tokenizer.convert_tokens_to_ids(["Yes", "No"]), tokenizer.encode("0123456789")
    with torch.no_grad():
        before = next_logits(model, tokenizer, chat)[-1].softmax(-1)[options].sum()
        slot = next_logits(model, tokenizer, chat, tokenizer.encode("First estimate: P(yes) = 0."))[-1]
    trainer = teacher_trainer(
        tmp_path, ["Rain?"], model, tokenizer, peft_config=None, builtin_evidence=False, num_train_epochs=3,
        temperature=1.0, learning_rate=0.003,
    )  # fmt: skip
    trainer.train()
    [targets] = trainer._buffer.targets.values()
    first_digit = (slot[digits].softmax(-1) @ TENTHS).item()
    assert first_digit < targets[""].chances[0] < first_digit + 0.05 < 0.4
    assert trainer.state.log_history[-2]["dropped_rollouts"] == 0
    assert next_logits(model, tokenizer, chat)[-1].softmax(-1)[options].sum() > 1.5 * before


def test_a_file_without_passages_gets_built_in_ones_or_a_refusal(tmp_path):
    facts = [Question(f"q{n}", "Rain?") for n in range(2000)]
    mixed = with_evidence(facts, MeasureSettings())
    assert (mixed[:2000], sum(map(has_passages, mixed)), len({q.id for q in mixed})) == (facts, 1000, 3000)
    assert with_evidence(questions(8), MeasureSettings()) == questions(8)
    trainer = teacher_trainer(
        tmp_path, facts, sycophant(), word_tokenizer(), prompt_settings={"domain": "paper"}
    )
    with pytest.raises(MartingaleError, match="would learn to ignore evidence"):
        trainer.train()


def test_the_teacher_is_calibrated_as_statsmodels_does_and_loses_its_lean_without_labels():
    draws = np.random.default_rng(0)
    z = draws.normal(1, 1, 4000)
    labels = (draws.random(4000) < expit(0.5 * z - 0.4)).astype(float)
    expected = sm.Logit(labels, sm.add_constant(z)).fit(disp=0).predict()
    assert calibrated(expit(z), labels) == pytest.approx(expected, abs=1e-3)
    assert logit(calibrated(expit(z / 2), labels * np.nan)) == pytest.approx((z - z.mean()) / 2)


def taught(rows, column=""):
    """From pairs of a question and the teacher's chance of its first option."""
    targets = _targets({q.id: {column: Target([p, 1 - p])} for q, p in rows}, [q for q, _ in rows])
    return [targets[q.id][column].chances[0] for q, _ in rows]


def test_passages_that_are_all_for_one_side_are_not_taught_as_a_lean():
    rows = [(Question(f"q{n}", "?", metadata={"evidence_for": "Yes."}), 0.7 + n / 100) for n in range(20)]
    assert taught(rows, "evidence_for") == pytest.approx([belief for _, belief in rows])


def test_outcomes_that_need_their_passages_flatten_no_plain_belief():
    facts = [(Question(f"f{n}", "?"), [0.1, 0.9][n % 2]) for n in range(20)]
    guesses = [
        (Question(f"g{n}", "?", outcome=n % 2, metadata={"evidence": "So."}), [0.1, 0.9][n // 2 % 2])
        for n in range(200)
    ]
    assert taught(facts + guesses) == pytest.approx([0.1, 0.9] * 10 + [0.1, 0.1, 0.9, 0.9] * 50, abs=0.01)


def test_a_lean_to_yes_is_removed_in_either_order_of_the_options():
    rows = [(Question(f"y{n}", "?"), 0.8) for n in range(20)]
    rows += [(Question(f"n{n}", "?", options=("No", "Yes")), 0.2) for n in range(20)]
    assert taught(rows) == pytest.approx([0.5] * 40)


def test_the_negative_control_shuffles_exact_beliefs_too():
    asked = [
        Question(f"q{n}", "?", metadata={"exact_prior": n / 20, "exact_posterior": 1}) for n in range(20)
    ]
    targets = _targets({question.id: {"": Target([0.5, 0.5])} for question in asked}, asked)
    true, mixed = ([each[q.id][""].chances[0] for q in asked] for each in (targets, shuffled(targets, 0)))
    assert true == [n / 20 for n in range(20)] == sorted(mixed) != mixed
