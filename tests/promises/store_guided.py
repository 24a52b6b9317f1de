"""`python -m tests.promises.store_guided` keeps a measurement, a run, checkpoints and the natural demo.

Run it once for each release that changes one of their formats. Never make an archive again.
"""

import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

from martingale_trl import MartingaleTrainer
from martingale_trl.cli import demo
from martingale_trl.data.record_files import read_records
from tests.chatty import save_chatty_model
from tests.promises import store
from tests.runs.tiny_run import write_questions
from tests.training.guided_model import online_trainer
from tests.training.helpers import lora, make_config

GUIDED = store.ARCHIVES / "guided"
_LORA = {"use_peft": True, "lora_r": 2, "lora_target_modules": "all-linear", "use_cpu": True}
_RUN = store._COMMON | {
    "output_dir": "run",
    "readout": "guided",
    "online": True,
    "rounds": 1,
    "select_by": "last",
    "questions": {"file": "questions.jsonl", "test_share": 0.3, "validation_share": 0.4},
    "evaluation": {"max_questions": 10},
    "training": _LORA | {"learning_rate": 0.01, "teacher_min_auc": 0, "builtin_evidence": False},
}
_COMMANDS = [
    f"measure {store.MODEL} --max_questions 12 --max_new_tokens 3 --output_dir measured "
    '--backend_options {"dtype":"float32"}',
    "run run.yaml",
    "demo --natural --output_dir demo",
    "score measured/records.jsonl",
    "compare demo/before/records.jsonl demo/after/records.jsonl",
]


@contextmanager
def working_in(folder):
    """As `store.working_in`, with a tiny demo that is the same on every CPU."""
    with store.working_in(folder) as calls, pytest.MonkeyPatch.context() as patch:
        sizes = {"training_questions": 8, "test_questions": 12, "reasoning_tokens": 2}
        patch.setattr(demo, "NaturalDemoSettings", partial(demo.NaturalDemoSettings, store.MODEL, **sizes))
        patch.setattr("martingale_trl.hardware.cpu_has_bf16", lambda: False)
        yield calls


_ADAMW = {"optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2}


def _with_a_window(folder):
    objectives = {"consistency": 1, "critic": 1, "brier_loss": 1}
    return online_trainer(folder, model=store.MODEL, objectives=objectives, window_questions=4, **_ADAMW)


def _with_a_teacher(folder):
    settings = {"objectives": None, "teacher_min_auc": 0, "prompt_settings": None, "max_steps": 3}
    return online_trainer(folder, model=store.MODEL, **settings, **_ADAMW)


def _on_stored_rollouts(folder):
    torch.manual_seed(0)
    args, rows = make_config(folder, max_steps=3, **_ADAMW), read_records("measured/records.jsonl")
    return MartingaleTrainer(store.MODEL, args, train_dataset=rows, peft_config=lora())


# By their folders. Each takes three steps, and an archive has those that its release had.
TRAINERS = {"online": _with_a_window, "taught": _with_a_teacher, "offline": _on_stored_rollouts}


def _fill_this_folder():
    store.cache_model(save_chatty_model)
    write_questions("questions.jsonl", 40, name=lambda number: f"é:{number}")
    Path("run.yaml").write_text(yaml.safe_dump(_RUN, sort_keys=False))
    Path("printed.json").write_text(json.dumps({command: store.printed_by(command) for command in _COMMANDS}))
    for folder, trainer in TRAINERS.items():
        trainer(folder).train()


if __name__ == "__main__":
    store.keep(GUIDED, _fill_this_folder, working_in)
