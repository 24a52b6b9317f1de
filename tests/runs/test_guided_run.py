"""`readout: guided` in `martingale run`, with either trainer."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoTokenizer

from martingale_trl import OnlineMartingaleConfig, OnlineMartingaleTrainer
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.config_file import read_config
from martingale_trl.data.record_files import read_records
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.storage.folder import read_json
from martingale_trl.training.online_config import sampler_backend
from tests.runs.tiny_run import adapter_gap, refusal, run, stages_made, write_config, write_questions
from tests.training.guided_model import save_chatty_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def guided(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guided")
    save_chatty_model(folder / "model", {"<|end|>": 5.5})  # Its replies are short.
    of_self_report = ("answer_credit_tokens", "scale_rewards")
    training = {name: value for name, value in settings["training"].items() if name not in of_self_report}
    settings = {name: value for name, value in settings.items() if name != "readout"}
    return settings | {
        "model": str(folder / "model"),
        "questions": {"file": write_questions(folder / "questions.jsonl"), "validation_share": 0.3},
        "rounds": 1,
        "select_by": "last",
        "rollouts": {"samples_per_question": 1, "max_questions": 8},
        "evaluation": {"max_questions": 10},
        "training": training | {"per_device_train_batch_size": 32},
    }


def test_a_round_trains_the_critic_on_its_branches_and_is_judged_on_all(guided, tmp_path, calls, capsys):
    result = run(tmp_path / "run", guided)
    rollouts, tested = (
        read_records(tmp_path / f"run/round-1/{s}/records.jsonl") for s in ("rollouts", "test")
    )
    assert Counter(record.branch for record in rollouts) == {"own": 16, "forced": 32, "pressure": 32}
    assert result["rounds"][1]["training"]["rows"] == 80
    trained_on, judged_by = ({r.measurement.get("wordings") for r in each} for each in (rollouts, tested))
    assert trained_on & judged_by == {None}
    assert {record.branch for record in tested} == {"own", "forced", "hidden", "pressure"}
    assert result["rounds"][1]["training"]["logprob_gap"]["gap"] < 1e-5
    assert result["test"]["after"]["anchoring"] != result["test"]["before"]["anchoring"]
    assert "`swap_options` was True" in refusal(capsys, tmp_path / "run", guided, swap_options=False)

    run(tmp_path / "run", guided, "--dry-run", "--json")
    planned, stages = json.loads(capsys.readouterr().out), read_json(tmp_path / "run/receipt.json")["stages"]
    assert planned["policy_calls"] == sum(facts["rows"] for facts in stages.values() if "sha256" in facts)


def test_a_curriculum_holds_with_the_critics_held_rows_on_top(guided, tmp_path, calls):
    training = guided["training"] | {"per_device_train_batch_size": 16, "share_prompts": False}
    settings = guided | {"rollouts": {}, "training": training, "curriculum": {"steps_per_round": 3}}
    trained = run(tmp_path / "run", settings)["rounds"][1]["training"]
    assert (trained["rows"], trained["steps"]) == (48, 4)


@pytest.fixture
def online(guided):
    training = {"use_peft": True, "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0}
    training |= {"lora_target_modules": "all-linear", "use_cpu": True, "disable_tqdm": True}
    training |= {"learning_rate": 0.01, "per_device_train_batch_size": 4, "save_steps": 1}
    training["objectives"] = {"consistency": 1, "brier_loss": 10}  # A random model is no teacher.
    small = {"rollouts": {"max_questions": 8, "samples_per_question": 2}, "sampling": {"max_new_tokens": 3}}
    return guided | small | {"online": True, "swap_options": False, "seed": 5, "training": training}


def test_an_online_round_is_the_trainer_on_the_runs_settings(online, tmp_path, calls, capsys):
    result = run(tmp_path / "run", online)
    assert stages_made(calls)[:3] == ["round-0/validation", "round-1/training", "round-1/validation"]
    stage = tmp_path / "run/round-1/training"
    args = OnlineMartingaleConfig(
        str(tmp_path / "direct"),
        **{
            name: value
            for name, value in online["training"].items()
            if "lora" not in name and "peft" not in name
        },
        seed=5,
        num_generations=2,
        max_completion_length=3,
        readout_settings={"swap_options": False},
        prompt_settings=online["prompt"],
    )
    lora = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = OnlineMartingaleTrainer(
        online["model"], args, train_dataset=stage / "train.jsonl", peft_config=lora
    )
    trainer.train()
    saved = load_file(stage / "model/adapter_model.safetensors")
    assert max(weight.abs().max() for name, weight in saved.items() if "lora_B" in name) > 1e-3
    assert all(
        saved[name].allclose(w, atol=1e-6) for name, w in get_peft_model_state_dict(trainer.model).items()
    )

    training = result["rounds"][1]["training"]
    assert (training["steps"], result["test"]["after"]["anchoring"] is not None) == (2, True)
    capsys.readouterr()
    run(tmp_path / "run", online, "--dry-run", "--json")
    planned, stages = json.loads(capsys.readouterr().out), read_json(tmp_path / "run/receipt.json")["stages"]
    evaluated = sum(facts["rows"] for facts in stages.values() if "sha256" in facts)
    assert planned["policy_calls"] == evaluated + training["rows"] + sum(
        training["dropped_by_cause"].values()
    )
    changed = refusal(capsys, tmp_path / "run", online, rollouts={"samples_per_question": 3})
    assert "`num_generations` was 2" in changed


def test_a_second_online_round_resumes_to_the_unbroken_ones_weights(online, tmp_path, calls, monkeypatch):
    quick = online | {"rounds": 2, "branches": ["own"]}
    expected = run(tmp_path / "unbroken", quick)
    log = OnlineMartingaleTrainer.log

    def stop_in_round_two(trainer, *args):
        if "round-2" in trainer.args.output_dir and trainer.state.global_step == 2:
            raise KeyboardInterrupt
        log(trainer, *args)

    with monkeypatch.context() as patch:
        patch.setattr(OnlineMartingaleTrainer, "log", stop_in_round_two)
        with pytest.raises(SystemExit, match="130"):
            run(tmp_path / "run", quick)
    assert (tmp_path / "run/round-2/training.partial/checkpoints/checkpoint-1").is_dir()
    assert run(tmp_path / "run", quick)["rounds"][2]["training"] == expected["rounds"][2]["training"]
    assert adapter_gap(tmp_path / "run", tmp_path / "unbroken", 2) < 1e-6


def test_the_default_objectives_need_the_guided_readout(guided, tmp_path, calls, capsys):
    assert "need `readout: guided`" in refusal(capsys, tmp_path / "run", guided, online=True, readout="probe")


def test_a_round_whose_kl_runs_away_is_stopped_and_the_result_says_so(guided, tmp_path, calls):
    fast = {"learning_rate": 1.0, "per_device_train_batch_size": 8}
    result = run(tmp_path / "run", guided, training=fast, train_only=True)
    assert result["rounds"][0]["training"]["steps"] < 10
    assert "its KL ran far past" in result["warnings"][0]


def trainers_sampler(online, tmp_path, policy):
    file = write_config(tmp_path / "run.yaml", online | {"policy": policy}, chat_template_kwargs={"a": 1})
    recipe = read_config(file, RunConfig).recipe(1)
    args = OnlineMartingaleConfig(**{k: v for k, v in recipe.items() if "lora" not in k and "peft" not in k})
    return BackendConfig(**{"model": online["model"]} | sampler_backend(args))


def test_online_a_server_samples_for_the_trainer_too(online, tmp_path):
    policy = {"base_url": "http://127.0.0.1:1/v1", "served_model_name": "m"}
    sampler = trainers_sampler(online, tmp_path, policy)
    assert (sampler.model, sampler.base_url) == ("m", policy["base_url"])
    # The trainer hands over its own tokenizer, since the served name leads to none.
    options = sampler.backend_options | {"tokenizer": AutoTokenizer.from_pretrained(online["model"])}
    identity = replace(sampler, backend_options=options).build().identity()
    assert (identity["backend"], identity["chat_template_kwargs"]) == ("vllm_server", {"a": 1})


def test_online_the_policys_vllm_samples_for_the_trainer_too(online, tmp_path):
    engine = {"max_model_len": 512, "gpu_memory_utilization": 0.9, "tensor_parallel_size": 2}
    sampler = trainers_sampler(
        online, tmp_path, {"backend": "vllm", "backend_options": {"engine_args": engine}}
    )
    assert (sampler.backend, sampler.chat_template_kwargs) == ("vllm", {"a": 1})
    assert sampler.backend_options == {"engine_args": {"max_model_len": 512}, "gpu_memory_utilization": 0.3}


def test_the_vllm_server_backend_gets_the_chat_template_settings_and_the_tokenizer(guided, tmp_path):
    policy = {"backend": "vllm_server", "base_url": "http://127.0.0.1:1/v1", "served_model_name": "m"}
    kwargs = {"enable_thinking": False}
    file = write_config(tmp_path / "run.yaml", guided | {"policy": policy}, chat_template_kwargs=kwargs)
    backend = read_config(file, RunConfig).serving(guided["model"], None).build()
    assert backend.identity()["chat_template_kwargs"] == kwargs


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train_only=true", "takes no curriculum"),
        ("training.num_generations=2", "set `rollouts.samples_per_question`"),
        ("training.objectives={critik: 1}", "no objective 'critik'"),
        ("training.reward_mode=brier", "`reward_mode` is not a setting"),
    ],
)
def test_a_dry_run_refuses_what_an_online_round_cannot_do(online, tmp_path, calls, capsys, override, message):
    assert message in refusal(capsys, tmp_path / "run", online, "--dry-run", "--set", override)
