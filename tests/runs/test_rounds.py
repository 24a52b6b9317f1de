"""`martingale run` on the tiny forecaster, with real sampling and training."""

import hashlib
import json
import resource
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from martingale_trl.backends.backend import Request
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.cli.main import main
from martingale_trl.data.config_file import read_config
from martingale_trl.data.record_files import read_records
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.jobs import training_job
from martingale_trl.runs.publishing.hub import push_run
from martingale_trl.runs.run_config import HubSettings, RunConfig
from martingale_trl.runs.storage.folder import read_json, write_json
from martingale_trl.training.checkpoints import stored_settings
from martingale_trl.training.config import MartingaleConfig
from tests.runs.fake_hub import serving_hub
from tests.runs.offline_wandb import history, offline_wandb
from tests.runs.tiny_run import (
    ROOT,
    adapter_gap,
    copy_of,
    copy_of_start,
    findings,
    refusal,
    run,
    stages_made,
    without_children,
    write_config,
    write_questions,
)
from tests.training.forecaster import save_forecaster

LOGGED = ("eval/slope", "test/slope", "train/global_step", "train/logprob_gap")
QUICK = {"rounds": 1, "rollouts": {"samples_per_question": 2}, "evaluation": {"samples_per_question": 2}}


def records(folder, stage):
    return read_records(folder / stage / "records.jsonl")


def test_rounds_remove_the_bias_on_questions_that_nothing_else_saw(finished):
    result = read_json(finished / "result.json")
    slopes = [entry["validation"]["slope"] for entry in result["rounds"]]
    assert slopes == sorted(slopes, reverse=True)
    assert (result["chosen_round"], result["test"]["verdict"]) == (2, "improved")
    assert (finished / result["weights"] / "adapter_config.json").exists()
    assert {path.parent.name for path in finished.glob("*/test")} == {"round-0", "round-2"}
    asked = [
        {r.question_id for r in records(finished, f"round-2/{s}")} for s in ("rollouts", "validation", "test")
    ]
    assert sum(map(len, asked)) == len(set().union(*asked)) == 90


def test_each_round_samples_its_own_policy_afresh_and_untruncated(finished):
    first, second = (records(finished, f"round-{number}/rollouts") for number in (1, 2))
    assert {record.top_p for record in first + second} == {1}
    assert sum(a.completion == b.completion for a, b in zip(first, second, strict=True)) < len(first) / 3
    gap = read_json(finished / "round-2/training/logprob_gap.json")
    assert gap["gap"] < 1e-5 < 1e-2 < gap["rival_gaps"]["the base model"]


def test_the_receipt_agrees_with_the_files(finished):
    receipt = read_json(finished / "receipt.json")
    sampled = [record for path in finished.glob("*/*/records.jsonl") for record in read_records(path)]
    trained = [r for n in (1, 2) for r in records(finished, f"round-{n}/rollouts") if r.beliefs]
    states = [json.loads(path.read_text()) for path in finished.glob("*/training/trainer_state.json")]
    totals = receipt["totals"]
    assert totals["policy_completion_tokens"] == sum(len(record.completion_ids) for record in sampled)
    assert totals["training_tokens"] == sum(len(r.prompt_ids) + len(r.completion_ids) for r in trained)
    assert totals["updates"] == sum(state["global_step"] for state in states) > 0
    test_file = (finished / "questions/test.jsonl").read_bytes()
    assert receipt["questions"]["sha256"]["test"] == hashlib.sha256(test_file).hexdigest()
    assert receipt["peak_memory_bytes"] > 10**8
    assert {"torch", "trl"} <= receipt["versions"].keys()
    page = (finished / "report/report.html").read_text()
    assert all(text in page for text in ("Verdict: improved", "2 (chosen)", receipt["model_revision"]))


def test_a_training_stage_keeps_the_settings_that_the_file_left_to_the_trainer(finished):
    stored = stored_settings(finished / "round-1/training")["settings"]
    assert (stored["reward_mode"], stored["max_length"]) == ("martingale", 4096)


def test_a_hub_models_revision_is_the_commit_that_main_pointed_to(tmp_path, monkeypatch):
    repository = tmp_path / "models--org--model"
    for commit in ("a" * 40, "b" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert training_job.cached_revision("org/model") == "b" * 40


def test_a_finished_run_does_nothing_even_if_moved_or_tuned_for_speed(finished, settings, tmp_path, calls):
    speed = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 2, "save_steps": 9}
    result = run(copy_of(finished, tmp_path), settings, training=speed, policy={"batch_size": 3})
    assert (calls, result) == ([], read_json(finished / "result.json"))


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("training.beta=0.5", "`training.beta` was None and is now 0.5"),
        ("training.gradient_accumulation_steps=2", "`rows per step` was 64"),
        ("sampling.temperature=0.7", "`sampling.temperature` was 1"),
        ("seed=1", "`seed` was 0"),
        ("questions.validation_share=0.35", "`questions.validation_share` was 0.3"),
        ("prompt.system=Hi", "`prompt.system` was None"),
        (
            "rollouts.samples_per_question=[6, 7]",
            "round-2/rollouts was made with other settings: `rollouts.samp",
        ),
    ],
)
def test_a_changed_setting_is_refused_by_name(finished, settings, tmp_path, calls, capsys, override, named):
    folder = copy_of(finished, tmp_path)
    assert named in refusal(capsys, folder, settings, "--set", override)
    assert (calls, read_json(folder / "result.json")) == ([], read_json(finished / "result.json"))


def test_redo_makes_only_what_depends_on_the_change(finished, settings, tmp_path, calls):
    folder = copy_of(finished, tmp_path)
    result = run(folder, settings, "--redo", rollouts={"samples_per_question": [6, 5]})
    assert stages_made(calls) == [
        f"round-2/{stage}" for stage in ("rollouts", "training", "validation", "test")
    ]
    assert "have all seen the test questions" in result["warnings"][0]
    calls.clear()
    assert run(folder, settings, "--redo")["test"] == read_json(finished / "result.json")["test"]
    assert stages_made(calls) == []


def test_more_rounds_extend_a_run_and_odd_ids_change_nothing(
    finished, settings, tmp_path, calls, monkeypatch
):
    odd = write_questions(tmp_path / "odd.jsonl", name=lambda number: f"../é:日/{number:03}")
    # An id seeds its samples. With the same draws, all else must be the same.
    seed = Request.seed

    def same_draws(request, how):
        return seed(replace(request, key=request.key.replace("../é:日/", "q")), how)

    monkeypatch.setattr(Request, "seed", same_draws)
    run(tmp_path / "run", settings, rounds=1, questions={"file": odd})
    calls.clear()
    result = run(tmp_path / "run", settings, questions={"file": odd})
    assert {stage.partition("/")[0] for stage in stages_made(calls)} == {"round-2"}
    assert findings(result) | {"warnings": []} == findings(read_json(finished / "result.json"))
    assert adapter_gap(tmp_path / "run", finished, 2) < 1e-6
    assert {path.name for path in tmp_path.iterdir()} == {"odd.jsonl", "run", "run.yaml"}


@pytest.mark.parametrize(("served", "named"), [(None, "the base model"), (1, "round 1's adapter")])
def test_rollouts_of_the_wrong_adapter_are_not_trained_on(
    finished, settings, tmp_path, calls, capsys, monkeypatch, served, named
):
    folder, load = copy_of(finished, tmp_path), BackendConfig.build
    adapter = served and str(folder / f"round-{served}/training/model")
    monkeypatch.setattr(BackendConfig, "build", lambda config: load(replace(config, adapter=adapter)))
    assert f"The rollouts came from {named}," in refusal(capsys, folder, settings, rounds=3)
    assert not (folder / "round-3/training").exists()
    assert not (folder / "result.json").exists()


def test_full_fine_tuning_keeps_the_first_model_as_its_reference(settings, tmp_path, calls):
    full = {
        key: value for key, value in settings["training"].items() if "lora" not in key and key != "use_peft"
    }
    run(tmp_path / "run", settings | {"training": full}, **QUICK | {"rounds": 2}, train_only=True)
    first, second = (
        json.loads((tmp_path / f"run/round-{number}/training/trainer_state.json").read_text())["log_history"][
            0
        ]
        for number in (1, 2)
    )
    assert first["kl"] < 1e-9 < 1e-6 < second["kl"]
    assert read_json(tmp_path / "run/round-2/training/logprob_gap.json")["gap"] < 1e-5


def test_the_projection_runs_with_its_own_defaults(finished, settings, tmp_path, calls):
    reward = {"reward_mode": "projection", "scale_rewards": "none", "answer_credit_tokens": None}
    result = run(copy_of_start(finished, tmp_path / "run"), settings, rounds=1, training=reward)
    assert result["test"]["changes"]["slope"]["estimate"] < 0


@pytest.mark.parametrize(
    ("own", "rounds"),
    [({}, 3), ({"projection_mean_abs_update": 0.2}, 2), ({"projection_guards": False}, 2)],
    ids=["kept", "the user's wins", "no guards"],
)
def test_later_projection_rounds_hold_the_first_rounds_guard_figures(settings, tmp_path, calls, own, rounds):
    reward = {"reward_mode": "projection", "scale_rewards": "none", "answer_credit_tokens": None}
    run(tmp_path / "run", settings, **QUICK | {"rounds": rounds}, train_only=True, training=reward | own)
    sizes = [
        abs(r.beliefs[1] - r.beliefs[0]) for r in records(tmp_path / "run", "round-1/rollouts") if r.beliefs
    ]
    kept = {
        "projection_mean_abs_update": sum(sizes) / len(sizes),
        "projection_zero_update_share": sum(size < 0.02 for size in sizes) / len(sizes),
    }
    first, *later = (
        {key: value for key, value in call[1].recipe.items() if key.startswith("projection_")}
        for call in calls
        if call[0] == "train"
    )
    assert first == own
    assert later == [pytest.approx(own if "projection_guards" in own else kept | own)] * (rounds - 1)


def test_a_new_hub_token_redoes_nothing(finished, settings, tmp_path, calls):
    token = {"backend_options": {"engine_args": {"hf_token": "hf_new"}}}
    result = run(copy_of(finished, tmp_path), settings, policy=token)
    assert (calls, result) == ([], read_json(finished / "result.json"))


def test_stored_rollouts_are_trained_on_again_when_the_buckets_change(finished, settings, tmp_path, calls):
    stored = {
        "rounds": 1,
        "train_only": True,
        "rollouts": {"file": str(finished / "round-1/rollouts/records.jsonl"), "samples_per_question": 1},
        "curriculum": {"schedule": "easy", "steps_per_round": 1},
        "training": {"share_prompts": False},
    }
    run(tmp_path / "run", settings, **stored)
    calls.clear()
    run(tmp_path / "run", settings, "--redo", **stored, sampling={"temperature": 0.5})
    assert stages_made(calls) == ["round-0/difficulty", "round-1/training"]


@pytest.mark.parametrize("part", ["validation", "test"])
def test_a_gamed_round_is_not_pushed(finished, settings, tmp_path, monkeypatch, part):
    folder, result = copy_of(finished, tmp_path), read_json(finished / "result.json")
    (result["test"] if part == "test" else result["rounds"][2]["against_start"])["verdict"] = "gamed"
    write_json(folder / "result.json", result)
    config = read_config(write_config(tmp_path / "run.yaml", settings), RunConfig)
    with serving_hub(monkeypatch) as hub, pytest.raises(MartingaleError, match=f"gamed on the {part}"):
        push_run(config, HubSettings("me/x"))
    assert hub.repos == {}


@pytest.mark.parametrize(("readout", "reward"), [("guided", "critic"), ("self_report", "martingale")])
def test_the_card_names_the_default_reward(finished, settings, tmp_path, monkeypatch, readout, reward):
    config = read_config(write_config(tmp_path / "run.yaml", settings), RunConfig)
    training = {key: value for key, value in config.training.items() if key != "reward_mode"}
    config = replace(config, output_dir=str(finished), readout=readout, training=training)
    with serving_hub(monkeypatch) as hub:
        push_run(config, HubSettings("me/x"))
    assert f"mode | {reward} |" in hub.repos["me/x"].files["README.md"].decode()


def test_a_closed_output_does_not_cancel_the_push(finished, settings, tmp_path, calls, monkeypatch):
    def broken(*_):
        raise BrokenPipeError

    monkeypatch.setattr("martingale_trl.cli.run.show", broken)
    with serving_hub(monkeypatch) as hub:
        run(copy_of(finished, tmp_path), settings, hub={"hub_model_id": "me/x"})
    assert "adapter_model.safetensors" in hub.repos["me/x"].files


def test_train_only_from_stored_rollouts_and_an_adapter(finished, settings, tmp_path, calls, capsys):
    stored = {"file": str(finished / "round-1/rollouts/records.jsonl")}
    start = {"adapter": str(finished / "round-1/training/model"), "rollouts": stored, "rounds": 1}
    result = run(tmp_path / "run", settings, **start, train_only=True, questions=None)
    assert (stages_made(calls), result["chosen_round"], result["test"]) == (["round-1/training"], 1, None)
    assert "came from the base model" in result["warnings"][0]
    main(["report", str(tmp_path / "run"), "--output_dir", str(tmp_path / "page")])
    assert "Verdict: not evaluated" in capsys.readouterr().out


def test_an_unbiased_start_that_training_harms_is_kept(settings, tmp_path, calls, capsys, monkeypatch):
    monkeypatch.setattr("tests.training.forecaster.SLOPE", 0)
    harm = {
        "model": save_forecaster(tmp_path / "fair"),
        "training": {"learning_rate": 0.05},
        "stop": {"patience": 1},
    }
    with serving_hub(monkeypatch) as hub:
        line = refusal(
            capsys, tmp_path / "run", settings, **QUICK | {"rounds": 3}, **harm, hub={"hub_model_id": "me/x"}
        )
    assert "nothing was pushed" in line
    result = read_json(tmp_path / "run/result.json")
    assert (result["chosen_round"], result["weights"], len(result["rounds"]), hub.repos) == (
        None,
        None,
        2,
        {},
    )
    assert "no clear slope" in result["warnings"][0]
    assert [path.parent.name for path in (tmp_path / "run").glob("*/test")] == ["round-0"]
    main(["report", str(tmp_path / "run"), "--output_dir", str(tmp_path / "page")])
    assert "Verdict: no round chosen" in capsys.readouterr().out


def test_an_unreadable_start_stops_before_any_training(settings, tmp_path, calls, capsys):
    assert "cut off" in refusal(capsys, tmp_path / "run", settings, **QUICK, sampling={"max_new_tokens": 1})
    assert stages_made(calls) == ["round-0/validation"]


@contextmanager
def files_limited_to(size):
    """The system itself then refuses longer files, partway through a write."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_in_sampling_and_in_training_loses_nothing(finished, settings, tmp_path, calls, capsys):
    folder, short = tmp_path / "run", settings | {"rounds": 1, "train_only": True}
    with files_limited_to(50_000):
        assert "Make room, then run again" in refusal(capsys, folder, short)
    assert (folder / "round-1/rollouts.partial/records.jsonl.calls").stat().st_size == 50_000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training_job, "train", files_limited_to(15_000)(training_job.train))
        assert "the disk is full" in refusal(capsys, folder, short)
    assert list((folder / "round-1/training.partial/checkpoints").iterdir())
    [entry] = findings(run(folder, short))["rounds"]
    assert entry.items() <= findings(read_json(finished / "result.json"))["rounds"][1].items()
    assert adapter_gap(folder, finished, 1) < 1e-6


def test_one_wandb_run_spans_the_rounds_and_a_failed_push_is_repeated(
    finished, settings, tmp_path, capsys, monkeypatch
):
    pytest.importorskip("wandb")
    without_children(monkeypatch)
    folder, hub_settings = copy_of(finished, tmp_path), {"hub_model_id": "me/calm"}
    with serving_hub(monkeypatch) as hub:
        hub.faults["commit"] = 403
        with offline_wandb(monkeypatch, tmp_path):
            line = refusal(capsys, folder, settings, wandb={"mode": "offline"}, hub=hub_settings)
        assert "Could not push" in line
        hub.faults.clear()
        result = run(folder, settings, hub=hub_settings)
    files = hub.repos["me/calm"].files
    assert (
        files["adapter_model.safetensors"]
        == (folder / result["weights"] / "adapter_model.safetensors").read_bytes()
    )
    assert f"{result['test']['after']['slope']:+.3f}" in files["README.md"].decode()
    card = files["README.md"].decode().replace("\\", "")
    assert ("| chosen_round | 2 |" in card, "| reward_mode | martingale |" in card) == (True, True)
    assert not any("rollouts" in name for name in files)
    [offline] = folder.glob("tracking/wandb/offline-run-*")
    logged = {name: [row[name] for row in history(offline) if name in row] for name in LOGGED}
    assert logged["eval/slope"] == [entry["validation"]["slope"] for entry in result["rounds"]]
    assert logged["test/slope"] == [result["test"][side]["slope"] for side in ("before", "after")]
    assert logged["train/global_step"] == list(range(1, 11))
    assert len(logged["train/logprob_gap"]) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.lerning_rate=1", "Did you mean `learning_rate`?"),
        ("training.share_prompts=no", "should be true or false"),
        ("training.reward_mode=kind", "reward_mode='kind' is not valid"),
        ("training.lr_scheduler_type=steep", "steep"),
        ("training.learning_rate=0", "above 0"),
        ("training.seed=3", "set `seed`"),
        ("temperature=1", "Did you mean `sampling.temperature` or `rollouts.temperature`?"),
        ("sampling.temperature=0", "no policy gradient"),
        ("training.lora_target_modules=[q_proj, v_prj]", "'v_prj' matches no module"),
        ("training.lora_target_modules=[v_prj]", "v_prj"),
        ("sampling.top_p=0.9", "set `evaluation.top_p`"),
        ("policy.model=other", "set it at the top level"),
        ("rounds=0", "Give 1 or more"),
        ("readout=judge", "needs a judge"),
        ("prompt.template='{question} {mood}'", "no value for the template's {mood}"),
        ("model=./gone", "no model folder"),
        ("accelerate_config=gone.yaml", "no file gone.yaml"),
        ("evaluation.max_questions=3", "10 or more"),
        ("curriculum.schedule=easy", "a curriculum sets the order"),
    ],
)
def test_a_dry_run_finds_the_fault_and_writes_nothing(settings, tmp_path, calls, capsys, override, message):
    assert message in refusal(capsys, tmp_path / "run", settings, "--dry-run", "--set", override)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({}, True),
        ({"readout": "guided"}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_a_dry_run_warns_of_self_report_with_a_thinking_model(
    settings, tmp_path, calls, caplog, changes, warns
):
    template = Path(save_forecaster(tmp_path / "model"), "chat_template.jinja")
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    template.write_text(template.read_text() + switch)
    run(tmp_path / "run", settings, "--dry-run", model=str(template.parent), **changes)
    assert ("has a thinking mode" in caplog.text) == warns


def test_a_dry_runs_tokens_are_the_finished_runs_with_every_trace_at_its_limit(
    finished, settings, tmp_path, calls, capsys
):
    run(tmp_path / "run", settings, "--dry-run", "--json", "--tokens_per_second", "1", "2")
    planned = json.loads(capsys.readouterr().out)
    sampled = [record for path in finished.glob("*/*/records.jsonl") for record in read_records(path)]
    trained = sum(len(r.prompt_ids) + 4 for n in (1, 2) for r in records(finished, f"round-{n}/rollouts"))
    assert (planned["tokens_to_sample"], planned["tokens_to_train_on"]) == (4 * len(sampled), trained)
    hours = {"sampling": 4 * len(sampled) / 3600, "training": trained / 7200}
    assert (planned["hours"], planned["tokens_to_judge"]) == (pytest.approx(hours, abs=0.005), 0)


def test_a_reward_that_needs_outcomes_is_refused_before_sampling(settings, tmp_path, calls, capsys):
    questions = {"file": write_questions(tmp_path / "open.jsonl", outcome=None)}
    line = refusal(capsys, tmp_path / "run", settings, questions=questions, training={"reward_mode": "brier"})
    assert ("no outcome" in line, stages_made(calls)) == (True, [])


def test_too_few_gpus_stop_a_run_before_it_samples_but_not_a_dry_run(
    settings, tmp_path, calls, capsys, caplog, monkeypatch
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    eight = {"accelerate_config": str(ROOT / "accelerate_configs/multi_gpu.yaml")}
    run(tmp_path / "run", settings, "--dry-run", **eight)
    shortage = "asks for 8 GPU(s), and this machine shows 2"
    assert shortage in caplog.text
    assert (shortage in refusal(capsys, tmp_path / "run", settings, **eight), stages_made(calls)) == (
        True,
        [],
    )


@pytest.mark.parametrize(
    ("old", "new"), [("zero_stage", "deepspeed_config.zero_stage"), ("mixed_precision", "mixed_precision")]
)
def test_a_typo_in_the_accelerate_config_is_found_before_sampling(
    settings, tmp_path, calls, capsys, old, new
):
    (tmp_path / "a.yaml").write_text(
        (ROOT / "accelerate_configs/zero3.yaml").read_text().replace(old, old[:-1])
    )
    line = refusal(capsys, tmp_path / "run", settings, accelerate_config=str(tmp_path / "a.yaml"))
    assert (f"Did you mean `{new}`?" in line, stages_made(calls)) == (True, [])


def test_a_limit_that_would_lose_long_traces_gets_a_warning(settings, tmp_path, calls, caplog):
    run(tmp_path / "run", settings, "--dry-run")
    assert "long traces" not in caplog.text
    longest = MartingaleConfig.max_length
    run(tmp_path / "run", settings, "--dry-run", sampling={"max_new_tokens": longest})
    assert f"training.max_length is {longest}: long traces will not be trained on" in caplog.text
