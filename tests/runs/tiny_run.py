"""A whole run in a second: the tiny entrenched forecaster, some questions, and settings that move it."""

import json
import shutil
import sys
from datetime import date, timedelta
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from martingale_trl.cli.main import main
from martingale_trl.data.config_file import merged
from martingale_trl.runs.jobs import child_main, children
from martingale_trl.runs.storage.folder import explained, read_json
from tests.training.forecaster import save_forecaster

ROOT = Path(__file__).parents[2]
MARTINGALE = [sys.executable, "-m", "martingale_trl"]
_RUN_JOB = children.run_job


def write_questions(path, count=90, name=lambda number: f"q{number:03}", **columns):
    rows = [
        {
            "id": name(number),
            "question": f"Q{number}?",
            "outcome": number % 2,
            "forecast_date": str(date(2026, 1, 1) + timedelta(number)),
            "resolution_date": str(date(2026, 1, 6) + timedelta(number)),
            **columns,
        }
        for number in range(count)
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tiny_settings(folder):
    save_forecaster(folder / "model", shrugs=0.02)
    return {
        "model": str(folder / "model"),
        "rounds": 2,
        "questions": {"file": write_questions(folder / "questions.jsonl"), "validation_share": 0.3},
        "readout": "self_report",
        "prompt": {"template": "{question}"},
        "policy": {"batch_size": 512, "backend_options": {"dtype": "float32"}},
        "sampling": {"temperature": 1, "max_new_tokens": 4},
        "rollouts": {"samples_per_question": 6},
        "evaluation": {"samples_per_question": 16, "top_p": 1},
        "training": {
            "use_peft": True,
            "lora_r": 4,
            "lora_dropout": 0.1,
            "lora_target_modules": "all-linear",
            "scale_rewards": "std",
            "answer_credit_tokens": 2,
            "learning_rate": 0.00013,
            "per_device_train_batch_size": 64,
            "share_prompts": True,
            "activation_checkpointing": False,
            "save_steps": 2,
            "disable_tqdm": True,
            "use_cpu": True,
        },
    }


def write_config(path, settings, **changes):
    values = merged({"output_dir": str(path.with_suffix(""))} | settings, changes)
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return str(path)


def run(folder, settings, *flags, command="run", **changes):
    """In this process. Gives result.json."""
    main([command, write_config(folder.with_suffix(".yaml"), settings, **changes), *flags])
    return None if "--dry-run" in flags else read_json(folder / "result.json")


def refusal(capsys, *args, **changes):
    """The error that such a run ends with."""
    with pytest.raises(SystemExit, match="1"):
        run(*args, **changes)
    _, found, message = capsys.readouterr().err.partition("error: ")
    assert found
    return message


def copy_of(folder, parent):
    return Path(shutil.copytree(folder, parent / "run"))


def copy_of_start(finished, folder):
    """Only what the starting model sampled, for a run that differs from its first training on."""
    for stage in ("questions", "round-0", "round-1/rollouts"):
        shutil.copytree(finished / stage, folder / stage)
    shutil.copy(finished / "manifest.json", folder)
    return folder


def findings(result):
    """Without the log-prob gap, which is rounding and so depends on how rows fell into batches."""
    return json.loads(json.dumps(result), object_hook=lambda part: part | {"logprob_gap": None})


def adapter_gap(folder, other, round_number):
    file = f"round-{round_number}/training/model/adapter_model.safetensors"
    ours, theirs = load_file(folder / file), load_file(other / file)
    return max((ours[name] - theirs[name]).abs().max().item() for name in theirs)


def without_children(monkeypatch, pages=False):
    """Do plain children's job files in this process, to spare a start of torch for each.

    Gives the calls, as the function's name followed by its arguments.
    """
    calls = []

    def run_job(name, folder, secrets, launch):
        function, arguments = child_main.read_job(folder, secrets)
        calls.append((function.__name__, *arguments))
        if launch.path:
            return _RUN_JOB(name, folder, secrets, launch)
        try:
            return json.loads(json.dumps(function(*arguments)))
        except Exception as error:
            raise explained(error)  # noqa: B904

    monkeypatch.setattr(children, "run_job", run_job)
    if not pages:  # Drawing takes longer than a tiny run.
        monkeypatch.setattr("martingale_trl.runs.rounds.write_run_report", lambda *_: None)
    monkeypatch.setattr("martingale_trl.runs.jobs.training_job.use_one_gpu", lambda: None)
    return calls


def stages_made(calls):
    """The drafts that those calls worked in, as `round-1/rollouts`."""
    drafts = [call[5 if call[0] == "sample" else 2] for call in calls if call[0] in ("sample", "train")]
    return [f"{draft.parent.name}/{draft.stem}" for draft in drafts]
