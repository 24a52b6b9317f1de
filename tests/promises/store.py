"""`python -m tests.promises.store` keeps what this version writes, for every later one to open.

Run it once for each release that changes a stored format. Never make an archive again.
"""

import io
import json
import os
import shutil
import sys
import zipfile
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import yaml

from martingale_trl import __version__
from martingale_trl.cli.main import main
from martingale_trl.runs.jobs import training_job
from tests.runs.tiny_run import without_children, write_questions
from tests.training.forecaster import save_forecaster

ARCHIVES = Path(__file__).with_name("stored")
MODEL = "example/forecaster"
_SNAPSHOT = Path("hub/models--example--forecaster/snapshots") / ("0" * 40)

_SAMPLING = {"temperature": 1, "max_new_tokens": 4}
_FP32 = {"backend_options": {"dtype": "float32"}}
_COMMON = {
    "model": MODEL,
    "readout": "self_report",
    "prompt": {"template": "{question}"},
    "policy": _FP32,
    "sampling": _SAMPLING,
}
_RUN = _COMMON | {
    "rounds": 2,
    "select_by": "last",
    "questions": {"file": "questions.jsonl", "test_share": 0.3, "validation_share": 0.4},
    "rollouts": {"samples_per_question": 4},
    "evaluation": {"samples_per_question": 2},
    "training": {
        "use_peft": True,
        "lora_r": 2,
        "lora_target_modules": "all-linear",
        "reward_mode": "projection",
        "learning_rate": 0.001,
        "per_device_train_batch_size": 32,
        "save_steps": 1,
        "use_cpu": True,
    },
}
_AGENT = {"model": MODEL, **_FP32, **_SAMPLING}
_FILES = {
    "run": _RUN,
    "sweep": _RUN
    | {
        "rounds": 1,
        "seeds": [0],
        "arms": {
            "Projection": None,
            "A": {
                "training": {"reward_mode": "martingale"},
                "curriculum": {"schedule": "easy=1,hard=1", "steps_per_round": 1},
            },
        },
    },
    "distill": _COMMON
    | {
        "questions": "synthetic",
        "generator": "templated",
        "examples": {"max_questions": 8},
        "training": {"lora_r": 2, "num_train_epochs": 1, "learning_rate": 1e-6, "dtype": "float32"},
        "evaluation": {"max_questions": 12},
    },
    "simulate": {
        "questions": {"file": "questions.jsonl"},
        "max_questions": 12,
        "turns": 1,
        "human": _AGENT | {"template": "{question}", "reply_template": "{message}"},
        "instructor": _AGENT | {"template": "{question} {message}"},
        "arms": {"plain": {"system": "Help."}, "kind": {"system": "Agree."}, "alone": {"alone": True}},
    },
}
_ROLLOUT = f"rollout questions.jsonl --model {MODEL} --template {{question}} --readout self_report"
_ROLLOUT += " --temperature 1 --max_new_tokens 4 --samples_per_question 2"
_ROLLOUT += ' --backend_options {"dtype":"float32"}'
_JUDGE_FP32 = '--judge_backend_options {"dtype":"float32"}'
_COMMANDS = [
    f"{_ROLLOUT} --output records.jsonl",
    f"reread records.jsonl --readout judge --judge_model {MODEL} --judge_max_new_tokens 4 {_JUDGE_FP32} "
    "--output judged.jsonl",
    *(f"{name} {name}.yaml" for name in _FILES),
    *(f"{name} {name}.yaml --dry_run" for name in _FILES),
    *(f"report {name}" for name in _FILES),
    "report records.jsonl",
    "score records.jsonl",
    "score records.jsonl --by outcome",
    "compare run/round-0/test/records.jsonl run/round-2/test/records.jsonl",
    "plan run.yaml --gpu_memory 80",
]
UNFINISHED = "run run.yaml --set output_dir=unfinished"


@contextmanager
def working_in(folder):
    """With its model in the Hub's cache, so that nothing stored names a path. Gives the children's calls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path(folder) / "hub"))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield without_children(patch)


def printed_by(command):
    with redirect_stdout(output := io.StringIO()):
        main([*command.split(), "--json"])
    # With no child process to hold it, DeepSpeed's greeting may come first.
    return json.loads(output.getvalue()[output.getvalue().rfind("\n{") + 1 :])


def cache_model(save):
    torch.manual_seed(0)
    save(_SNAPSHOT)
    (_SNAPSHOT.parents[1] / "refs").mkdir()
    (_SNAPSHOT.parents[1] / "refs/main").write_text(_SNAPSHOT.name)


def keep(archives, fill_this_folder, working_in=working_in):
    if (archive := archives / f"{__version__}.zip").exists():
        sys.exit(f"{archive} is already kept. Raise the version first.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with TemporaryDirectory() as scratch, working_in(scratch):
        fill_this_folder()
        archives.mkdir(exist_ok=True)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as kept:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and path.suffix not in (".png", ".html"):  # Large, and made on demand.
                    kept.write(path)


def _fill_this_folder():
    cache_model(lambda folder: save_forecaster(folder, shrugs=0.05))
    write_questions("questions.jsonl", 60, name=lambda number: f"é:{number}")
    for name, values in _FILES.items():
        Path(f"{name}.yaml").write_text(yaml.safe_dump(values | {"output_dir": name}, sort_keys=False))
    Path("printed.json").write_text(json.dumps({command: printed_by(command) for command in _COMMANDS}))

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, suppress(SystemExit):
        patch.setattr(training_job._Watch, "on_save", interrupt, raising=False)
        printed_by(UNFINISHED)
    for pages in list(Path().glob("**/report")):  # Large, and made again on demand.
        shutil.rmtree(pages)


if __name__ == "__main__":
    keep(ARCHIVES, _fill_this_folder)
