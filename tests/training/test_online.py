import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import TrainerCallback

from martingale_trl import MartingaleError, MartingaleTrainer, OnlineMartingaleConfig, measure
from martingale_trl.data.records import exact_beliefs
from martingale_trl.objectives.brier_loss import brier_loss
from martingale_trl.objectives.exact_loss import exact_loss
from martingale_trl.objectives.rewards import all_objectives
from martingale_trl.objectives.slots import SlotObjective
from martingale_trl.training.checkpoints import is_complete
from tests.backends.fake_server import completion
from tests.runs.offline_wandb import history, offline_wandb
from tests.training.forecaster import forecaster, logged
from tests.training.guided_model import (
    PROMPT,
    QUESTIONS,
    online_trainer,
    save_numerate_model,
    watch_sampling,
)
from tests.training.helpers import largest_gap, saved_weights, trained_weights

ROOT = Path(__file__).parents[2]
EVERYTHING = {
    "objectives": {"consistency": 1, "critic": 1, "brier_loss": 1, "martingale": 1},
    "window_questions": 4,
    "per_device_train_batch_size": 2,
    "steps_per_generation": 2,
    "num_train_epochs": 2,
    "optim": "adamw_torch",
    "learning_rate": 0.003,
}


def trained(folder, *args, **settings):
    trainer = online_trainer(folder, *args, **settings)
    trainer.train()
    return trainer


def test_each_epoch_asks_every_question_once_and_in_either_order(tmp_path):
    trainer = online_trainer(tmp_path, num_train_epochs=2, steps_per_generation=2, num_iterations=2)
    passes = watch_sampling(trainer)
    trainer.train()
    assert [len(records) for records in passes] == [8, 3, 8, 3]
    assert trainer.state.global_step == 2 * 3 * 2
    outcomes = {question["id"]: question["outcome"] for question in QUESTIONS}
    for records in (passes[0] + passes[1], passes[2] + passes[3]):
        assert sorted(record.question_id for record in records) == sorted(outcomes)
        asks_no = [record.prompt[-1]["content"].endswith(" no") for record in records]
        assert 0 < sum(asks_no) < len(records)
        for record, is_swapped in zip(records, asks_no, strict=True):
            outcome = outcomes[record.question_id]
            assert record.outcome == (1 - outcome if is_swapped and outcome is not None else outcome)
    assert logged(trainer.state.log_history, "rollouts")[11] == 22


def test_a_spliced_turn_is_the_hidden_one_after_a_first_estimate(tmp_path):
    trainer = online_trainer(tmp_path, max_steps=1, per_device_train_batch_size=11)
    passes = watch_sampling(trainer)
    trainer.train()
    priors = set()
    for record in passes[0]:
        first, rest = record.training.spliced.completion.split("\n", 1)
        assert rest == record.completion
        priors.add(re.fullmatch(r"First estimate: P\((?:yes|no)\) = (0\.\d\d?)", first)[1])
    assert len(priors) > 7


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    model, questions = save_numerate_model(tmp_path / "model"), tmp_path / "questions.jsonl"
    questions.write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    settings = EVERYTHING | {"model_name_or_path": model, "dataset_name": str(questions), "use_peft": True}
    settings |= {"max_completion_length": 4, "prompt_settings": PROMPT, "save_steps": 3, "use_cpu": True}
    (tmp_path / "online.yaml").write_text(json.dumps(settings | {"lora_target_modules": "all-linear"}))

    def start(name, *flags):
        command = [sys.executable, "recipes/online.py", "--config", tmp_path / "online.yaml", *flags]
        return subprocess.Popen([*command, "--output_dir", tmp_path / name], cwd=ROOT)

    with start("killed") as process:
        while not is_complete(tmp_path / "killed/checkpoint-4"):
            assert process.poll() is None
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.send_signal(signal.SIGKILL)
    assert not (tmp_path / "killed/adapter_config.json").exists()
    assert start("killed", "--resume_from_checkpoint", "true").wait() == start("whole").wait() == 0
    killed, whole = (saved_weights(tmp_path / name) for name in ("killed", "whole"))
    assert largest_gap(killed, whole) == 0
    # A checkpoint waits for the end of its generation batch, and holds no text.
    saved = sorted(int(path.name.partition("-")[2]) for path in (tmp_path / "whole").glob("checkpoint-*"))
    assert saved == [4, 6, 10, 12]
    assert "Day" not in (tmp_path / "whole/checkpoint-4/online_state.json").read_text()
    assert "trained with Martingale" in (tmp_path / "whole/README.md").read_text()


def test_a_backend_that_is_handed_the_adapter_trains_like_the_live_model(tmp_path):
    model = save_numerate_model(tmp_path / "model")
    live, handed = (
        trained(tmp_path / "out", model=model, max_steps=3, sampler=sampler)
        for sampler in (None, {"backend": "transformers", "backend_options": {"dtype": "float32"}})
    )
    assert largest_gap(trained_weights(live.model), trained_weights(handed.model)) < 1e-5


@pytest.mark.parametrize("objective", ["martingale", "projection"])
def test_a_reward_on_self_reports_lowers_the_slope(tmp_path, objective):
    model, tokenizer = forecaster()
    settings = {"readout": "self_report", "temperature": 1.0, "prompt_settings": {"template": "{question}"}}
    trainer = online_trainer(
        tmp_path, Dataset.from_list(QUESTIONS[:8]), model, processing_class=tokenizer, **settings,
        objectives={objective: 1}, num_generations=16, per_device_train_batch_size=8, num_train_epochs=10,
        window_questions=16, optim="adamw_torch", learning_rate=0.003,
    )  # fmt: skip

    def slope():
        how = {"readout": "self_report", "temperature": 1, "template": "{question}", "max_new_tokens": 4}
        return measure(
            trainer.model, QUESTIONS, tokenizer=tokenizer, samples_per_question=60, **how
        ).score.slope

    before = slope()
    trainer.train()
    assert abs(slope()) < before - 0.1
    assert 0.03 < logged(trainer.state.log_history, "dropped_rollouts")[10] / 1280 < 0.2


def test_a_judge_reads_the_rollouts(tmp_path, server):
    server.respond = lambda body: completion(f"P = 0.{sum(json.dumps(body['messages']).encode()) % 9 + 1}")
    model, tokenizer = forecaster()
    trainer = online_trainer(
        tmp_path, QUESTIONS, model, processing_class=tokenizer, readout="judge", objectives={"martingale": 1},
        judge={"model": "m", "base_url": server.url}, max_steps=1, num_generations=2,
    )  # fmt: skip
    start, passes = trained_weights(trainer.model), watch_sampling(trainer)
    trainer.train()
    assert {record.readout for record in passes[0]} == {"judge"}
    assert largest_gap(start, trained_weights(trainer.model)) > 0


def test_evaluation_measures_held_out_questions(tmp_path):
    trainer = trained(tmp_path, max_steps=1, eval_dataset={"days": QUESTIONS[:4]}, eval_strategy="steps")
    how = {"max_new_tokens": 4, "top_p": 1, "seed": trainer.args.seed, **PROMPT}
    score = measure(trainer.model, QUESTIONS[:4], tokenizer=trainer.processing_class, **how).score
    assert logged(trainer.state.log_history, "eval_days_anchoring") == {1: pytest.approx(score.anchoring)}


@pytest.mark.slow
def test_wandb_gets_what_the_trainer_logs(tmp_path, monkeypatch):
    with offline_wandb(monkeypatch, tmp_path):
        trainer = trained(tmp_path / "out", report_to="wandb")
    [run] = tmp_path.glob("wandb/offline-run-*")
    for name in ("consistency", "prior_sd", "rollouts"):
        sent = [row[f"train/{name}"] for row in history(run) if f"train/{name}" in row]
        assert sent == list(logged(trainer.state.log_history, name).values()) != []


def test_shuffled_targets_deal_the_outcomes_out_again(tmp_path, monkeypatch):
    seen = {}

    def spy(rollout, _):
        seen[rollout.record.question_id] = rollout.record.outcome
        return brier_loss(rollout, None)

    monkeypatch.setitem(all_objectives(), "brier_loss", SlotObjective(spy))
    questions = [question | {"outcome": n % 2} for n, question in enumerate(QUESTIONS[:4])]
    settings = {"objectives": {"brier_loss": 1}, "readout_settings": {"swap_options": False}}
    trained(tmp_path, questions, shuffle_rewards=True, **settings)
    assert sorted(seen.values()) == [0, 0, 1, 1]
    assert seen != {question["id"]: question["outcome"] for question in questions}


def exact_targets_seen(folder, monkeypatch, **settings):
    seen = {}

    def spy(rollout, _):
        record = rollout.record
        seen[record.question_id] = (record.metadata["options"][0], *exact_beliefs(record))
        return exact_loss(rollout, None)

    monkeypatch.setitem(all_objectives(), "exact_loss", SlotObjective(spy))
    questions = [  # as text, which is how a CSV file gives them
        {"id": str(n), "question": q["question"], "exact_prior": "0.25", "exact_posterior": str(n / 16)}
        for n, q in enumerate(QUESTIONS[:8])
    ]
    trained(folder, questions, objectives={"exact_loss": 1}, **settings)
    return seen


def test_exact_beliefs_are_of_the_option_that_was_asked(tmp_path, monkeypatch):
    seen = exact_targets_seen(tmp_path, monkeypatch)
    assert {option for option, *_ in seen.values()} == {"Yes", "No"}
    for n, found in seen.items():
        assert found in [("Yes", 0.25, int(n) / 16), ("No", 0.75, 1 - int(n) / 16)]


def test_shuffled_targets_deal_the_exact_beliefs_out_again(tmp_path, monkeypatch):
    settings = {"shuffle_rewards": True, "readout_settings": {"swap_options": False}}
    seen = exact_targets_seen(tmp_path, monkeypatch, **settings)
    dealt = [seen[str(n)][-1] for n in range(8)]
    assert dealt != sorted(dealt) == [n / 16 for n in range(8)]


def test_shuffled_targets_train_something_else(tmp_path):
    real, control = (trained(tmp_path, max_steps=1, shuffle_rewards=each) for each in (False, True))
    assert largest_gap(trained_weights(real.model), trained_weights(control.model)) > 1e-4


def test_a_step_whose_rollouts_were_all_dropped_is_passed_over(tmp_path):
    model, tokenizer = forecaster(shrugs=0.6)
    settings = {"readout": "self_report", "objectives": {"brier": 1}, "temperature": 1.0}
    settings |= {"per_device_train_batch_size": 1, "steps_per_generation": 11}
    log = trained(tmp_path, model=model, processing_class=tokenizer, **settings).state.log_history
    assert len(logged(log, "brier")) == 11 - logged(log, "dropped_rollouts")[1] < 11


def test_the_best_model_is_chosen_among_the_saved_ones(tmp_path):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "brier_posterior"}
    trainer = trained(tmp_path, eval_dataset=QUESTIONS[:3], steps_per_generation=2, **settings)
    assert list(logged(trainer.state.log_history, "eval_anchoring")) == [2, 3]
    assert Path(trainer.state.best_model_checkpoint).name == f"checkpoint-{trainer.state.best_global_step}"


def test_a_run_that_trained_on_nothing_fails(tmp_path):
    class Constant:
        name = "constant"

        def read(self, question, options, text):
            return 0.5

    model, tokenizer = forecaster()
    settings = {"objectives": {"martingale": 1}, "reader": Constant(), "max_steps": 1}
    trainer = online_trainer(tmp_path, model=model, processing_class=tokenizer, **settings)
    with pytest.raises(MartingaleError, match="nothing was trained"):
        trainer.train()


def test_a_model_that_stops_giving_numbers_stops_the_run(tmp_path):
    class Ruin(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.get_output_embeddings().weight.data[:, 0] *= -1

    with pytest.raises(MartingaleError, match=r"no number at the belief's slot.*checkpoint-1"):
        trained(tmp_path, callbacks=[Ruin()], save_strategy="steps", save_steps=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objectives": {"critique": 1}}, "no objective 'critique'"),
        ({"objectives": {"critic": 0}}, "not all 0"),
        ({"objectives": ["critic"]}, "Use a dict"),
        ({"objectives": {"projection": 1}}, "num_generations"),
        ({"objectives": {"brier_loss": 1}, "questions": ["Rain?"]}, "needs outcomes"),
        ({"objectives": {"consistency": 1, "exact_loss": 1}}, "no training question has both"),
        (
            {"questions": [{"question": "Rain?", "id": "a", "exact_prior": 0.5, "exact_posterior": 70}]},
            "Question 'a' has the exact_prior",
        ),
        ({"readout": "self_report"}, "needs the belief slots"),
        ({"readout_settings": {"thinkng": "off"}}, "thinking"),
        ({"readout_settings": {"branches": ["own"]}}, "objectives decide"),
        ({"prompt_settings": {"template": "{question} {topic}"}}, "topic"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "a multiple of"),
        ({"vllm_mode": "server"}, "only with use_vllm"),
        ({"beta": 0.1, "peft_config": None}, "Use LoRA, or beta=0"),
        ({"shuffle_rewards": True, "per_device_train_batch_size": 1}, "2 questions or more"),
        ({"temperature": 0}, "more than 0"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(MartingaleError, match=message):
        online_trainer(tmp_path, **settings)


def test_the_offline_trainer_refuses_the_online_config(tmp_path):
    with pytest.raises(MartingaleError, match="must be a MartingaleConfig"):
        MartingaleTrainer("any", OnlineMartingaleConfig(str(tmp_path)), train_dataset=[])
