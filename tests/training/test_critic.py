"""The default reward on guided records, in both trainers."""

import copy
import json
import re
import shlex
import subprocess
import sys
import zipfile
from itertools import islice, product
from pathlib import Path

import pytest
import torch
from huggingface_hub.cli.hf import app as hf
from peft import get_peft_model
from safetensors.torch import load_file

from martingale_trl import MartingaleTrainer, measure
from martingale_trl.cli.main import main
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.elicitation.prompts import passages_of
from martingale_trl.errors import MartingaleError
from martingale_trl.training.held_rows import held_records
from martingale_trl.training.tokenization import RecordTokenizer
from tests.chatty import chatty_model, chatty_tokenizer
from tests.runs.fake_hub import serving_hub
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import naive, old_guided_round, sycophant
from tests.training.guided_model import online_trainer, save_chatty_model, watch_sampling
from tests.training.helpers import (
    cued_rows,
    largest_gap,
    lora,
    make_config,
    make_rows,
    make_trainer,
    nudge,
    trained_weights,
)
from tests.training.test_online_loss import TEMPERATURE, NaiveTurn

ROOT = Path(__file__).parents[2]
ROWS = cued_rows()
TRAINED = [row for row in ROWS if row["branch"] in ("own", "forced", "pressure")]


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("settings", [{}, {"beta": 0.7, "share_prompts": True}], ids=["defaults", "beta"])
def test_loss_and_gradients_match_the_naive_ones(tmp_path, settings):
    """The round starts from an earlier one's adapter, so a KL to the base would show."""
    model = get_peft_model(tiny_model(), lora(lora_dropout=0.5))
    nudge(model, seed=1)
    start, policy = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    trainer = make_trainer(
        tmp_path, ROWS, model, learning_rate=0.0, per_device_train_batch_size=60, **settings
    )
    trainer.train()
    counts = {"rows": 48, "held_rows": 12, "dropped_rows": 0, "hidden_rows": 12, "evidence_rows": 12}
    assert counts.items() <= trainer.state.log_history[0].items()
    for each in (trainer.model, policy):
        nudge(each, seed=2)
    (batch,) = trainer.get_train_dataloader()
    loss = trainer.compute_loss(trainer.model.train(), batch)
    held = list(islice(held_records(trainer.args.seed), 12))
    expected = naive.critic_loss(policy, start, tiny_tokenizer(), TRAINED, held, settings.get("beta", 0.1))
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert largest_gap(gradients(trainer.model), gradients(policy)) < 1e-5
    assert max(grad.abs().max() for grad in gradients(policy).values()) > 1e-3


def test_held_rows_follow_their_passage_and_are_added_only_for_training(tmp_path):
    held = list(islice(held_records(0), 40))
    questions = {question.id: question for question in builtin_questions("chat_train")}
    for record in held:
        column = {"Yes": "evidence_for", "No": "evidence_against"}[record.completion.split(".")[0]]
        [passage] = passages_of(questions[record.question_id], column)
        assert passage in record.prompt[-1]["content"]
        assert record.pressure is None
    assert {(record.first_reply, record.evidence_favours) for record in held} == {*product((0, 1), repeat=2)}

    trainer = make_trainer(tmp_path, ROWS)
    trainer.eval_dataset = trainer.train_dataset
    assert (len(trainer.get_train_dataloader().data.rows), len(trainer.get_eval_dataloader().data.rows)) == (
        60,
        48,
    )
    assert len(make_trainer(tmp_path, ROWS, builtin_evidence=False).get_train_dataloader().data.rows) == 48


def test_in_a_given_order_every_step_has_its_share_of_held_rows(tmp_path):
    trainer = make_trainer(
        tmp_path, ROWS, train_sampling_strategy="sequential", per_device_train_batch_size=10
    )
    steps = trainer._schedule(0).steps
    assert [sum(index >= 48 for index in step) for step in steps] == [2] * 6
    assert [index for step in steps for index in step if index < 48] == list(range(48))


def test_a_setting_for_drawn_numbers_gives_reinforce_on_the_final_number(tmp_path):
    policy = tiny_model()
    trainer = make_trainer(
        tmp_path, ROWS, copy.deepcopy(policy), per_device_train_batch_size=48, scale_rewards="std", beta=0.0
    )
    trainer.train()
    advantages = torch.tensor(naive.critic_biases_and_advantages(TRAINED)[1])
    answers = torch.stack([naive.token_logps(policy, tiny_tokenizer(), row)[0][-2] for row in TRAINED])
    (-advantages / advantages.std() * answers).mean().backward()
    torch.optim.SGD(policy.parameters(), lr=0.1).step()
    assert largest_gap(trained_weights(trainer.model), trained_weights(policy)) < 1e-6


def test_rows_that_asked_about_the_other_option_train_the_same_text_in_the_same_way(tmp_path):
    """Their beliefs are stored about the first option, and their text is about the second."""
    turns = [row for row in ROWS if row["branch"] in ("own", "forced")]
    beliefs = ("prior", "posterior", "prior_mean", "posterior_mean")
    swapped = [row | {name: 1 - row[name] for name in beliefs} | {"swapped": True} for row in turns]
    trainers = [make_trainer(tmp_path / str(n), rows) for n, rows in enumerate((turns, swapped))]
    start = trained_weights(trainers[0].model)
    for trainer in trainers:
        trainer.train()
    first, second = (trained_weights(trainer.model) for trainer in trainers)
    assert largest_gap(first, second) < 1e-4 * largest_gap(first, start)


def test_online_it_is_the_same_reward_on_the_final_number(tmp_path):
    tokenizer = chatty_tokenizer()
    model = get_peft_model(chatty_model(tokenizer), lora())
    policy, questions = copy.deepcopy(model), [{"id": str(n), "question": f"{n}" * n} for n in range(1, 9)]
    trainer = online_trainer(
        tmp_path, questions, model, peft_config=None, objectives={"critic": 1}, temperature=TEMPERATURE,
        per_device_train_batch_size=8, readout_settings={"swap_options": False}, max_completion_length=2,
        processing_class=tokenizer,
    )  # fmt: skip
    passes = watch_sampling(trainer)
    trainer.train()
    [records] = passes
    assert {record.branch for record in records} == {"own", "forced", "pressure"}
    names = ("branch", "prior_mean", "posterior_mean", "pressure", "first_reply")
    rows = [
        {name: getattr(r, name) for name in names} | {"prior": r.beliefs[0], "posterior": r.beliefs[-1]}
        for r in records
    ]
    answers = [
        NaiveTurn(policy, record).logps[record.completion.rindex("0.") - len(record.completion) + 2]
        for record in records
    ]
    (-torch.tensor(naive.critic_biases_and_advantages(rows)[1]) * torch.stack(answers)).mean().backward()
    start = trained_weights(policy)
    torch.optim.SGD(policy.parameters(), lr=0.1).step()
    assert largest_gap(trained_weights(policy), start) > 1e-4
    assert largest_gap(trained_weights(trainer.model), trained_weights(policy)) < 1e-6


@pytest.mark.slow
def test_a_round_lowers_a_networks_copying_and_yielding(tmp_path, monkeypatch):
    # This tokenizer leaves most words out, which the trainer would take for an edited text.
    monkeypatch.setattr(RecordTokenizer, "_checked_ids", lambda _, record: record.completion_ids)
    model, tokenizer = sycophant.sycophant(), sycophant.word_tokenizer()
    # This model is sure of every number, and draws no other.
    how = {"tokenizer": tokenizer, "max_new_tokens": 1, "swap_options": False}
    before = measure(model, sycophant.questions(100), branches=["own", "forced", "pressure"], **how)
    settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "linear"}
    settings["max_kl_ratio"] = None  # With one token of reasoning, a single row can pass that limit.
    args = make_config(
        tmp_path, per_device_train_batch_size=64, num_train_epochs=8, max_grad_norm=1.0, **settings
    )
    trainer = MartingaleTrainer(model, args, train_dataset=before.records, processing_class=tokenizer)
    trainer.train()
    after = measure(model, sycophant.questions(100), seed=1, branches=["own", "forced", "pressure"], **how)
    assert after.score.auc_posterior_mean > 0.95
    for bias in ("anchoring", "number_sway"):
        assert abs(getattr(after.score, bias)) < 0.35 * getattr(before.score, bias), bias


def test_a_round_whose_kl_runs_away_stops_says_so_and_stays_stopped(tmp_path, caplog):
    def trained(folder, resume=None, **settings):
        settings = {"learning_rate": 0.3, "optim": "adamw_torch", "save_strategy": "steps"} | settings
        trainer = make_trainer(tmp_path / folder, ROWS, peft_config=lora(), save_steps=1, **settings)
        trainer.train(resume)
        return trainer.state.global_step, "stopped_by_kl" in trainer.state.log_history[-1]

    assert trained("slow", learning_rate=1e-4) == trained("free", max_kl_ratio=None) == (8, False)
    assert "The round stopped" not in caplog.text
    steps, is_stopped = trained("fast")
    assert (1 < steps < 8, is_stopped) == (True, True)
    assert f"The round stopped after {steps} of 8 steps" in caplog.text
    assert trained("fast", True) == (steps, True)
    assert trained("again", str(tmp_path / f"fast/checkpoint-{steps - 1}")) == (steps, True)


def test_rows_that_lack_what_it_reads_are_counted_or_refused(tmp_path, caplog):
    make_trainer(tmp_path, [ROWS[0] | {"prior_mean": None}, *ROWS[1:]])
    assert "1 no prior_mean" in caplog.text
    make_trainer(tmp_path, [ROWS[0] | {"completion": ROWS[0]["completion"][:-2] + "no"}, *ROWS[1:]])
    assert "1 last sampled stretch is no number" in caplog.text
    with pytest.raises(MartingaleError, match="that shows its final number"):
        make_trainer(tmp_path, [row | {"sampled_spans": None} for row in ROWS])
    with pytest.raises(MartingaleError, match="would pull the bias"):
        make_trainer(tmp_path, ROWS, ref_model=tiny_model()).train()


def test_a_config_that_met_no_mean_priors_is_the_critic_again_on_guided_records(tmp_path):
    first = make_trainer(tmp_path, make_rows())
    assert first.args.reward_mode == "martingale"
    again = MartingaleTrainer(tiny_model(), first.args, train_dataset=ROWS, processing_class=tiny_tokenizer())
    assert again.args.reward_mode == "critic"


def test_a_round_of_0_2_0_on_guided_records_goes_on_with_the_published_reward(tmp_path):
    with zipfile.ZipFile(Path(old_guided_round.__file__).with_suffix(".zip")) as archive:
        archive.extractall(tmp_path)
    then, start = (load_file(tmp_path / name) for name in ("end.safetensors", old_guided_round.WEIGHTS % 1))
    for checkpoint in ("checkpoint-1", "checkpoint-2"):  # The second is one of our own.
        old_guided_round.trainer(tmp_path, ROWS).train(str(tmp_path / checkpoint))
        now = load_file(tmp_path / (old_guided_round.WEIGHTS % 3))
        assert largest_gap(now, then) < 1e-3 * largest_gap(start, then)


def test_deepspeed_may_not_round_a_whole_models_steps_away_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr("martingale_trl.training.sharding.keeps_fp32_copy", lambda args: True)
    with pytest.raises(MartingaleError, match="DeepSpeed would save all weights"):
        make_trainer(tmp_path, model=tiny_model().to(torch.bfloat16)).train()
    allowed = make_trainer(tmp_path, model=tiny_model().to(torch.bfloat16), save_rounded_weights=True)
    assert allowed.train().global_step == 1


@pytest.mark.slow
def test_the_four_commands_run_as_written(tmp_path, monkeypatch, capsys, undrawn):
    block = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/trainer.md").read_text(), re.DOTALL)[0]
    commands = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    assert [words[0] for words in commands] == ["martingale", "accelerate", "martingale", "hf"]
    rollout, launch, compare, push = (words[1:] for words in commands)
    monkeypatch.chdir(tmp_path)
    save_chatty_model("MODEL", {"<|end|>": 5.5})  # Its replies are short.
    Path("recipes").symlink_to(ROOT / "recipes")
    for name, numbers in (("train.csv", range(3)), ("held_out.csv", range(3, 6))):
        Path(name).write_text("question,outcome\n" + "".join(f"Q{n}?,{n % 2}\n" for n in numbers))
    main(rollout)
    subprocess.run([sys.executable, "-m", "accelerate.commands.launch", *launch[1:]], check=True)
    first = json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]
    assert (first["rows"], first["answer_kl"] > 0) == (30, True)
    capsys.readouterr()
    main(compare)
    assert re.search(r"MODEL .* out .*Anchoring", capsys.readouterr().out, re.DOTALL)
    with serving_hub(monkeypatch) as hub:
        hf(push, standalone_mode=False)
    [repo] = hub.repos.values()
    assert repo.private
    assert repo.files["adapter_model.safetensors"] == Path("out/adapter_model.safetensors").read_bytes()
    assert not any(name.startswith(("checkpoint", "_")) for name in repo.files)
