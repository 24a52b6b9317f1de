import ast
import json
import runpy
from pathlib import Path

import pytest
from safetensors.torch import load_file

from martingale_trl.data.record_files import records_from_rows, write_records
from tests.chatty import save_chatty_model, with_any_teacher
from tests.tiny import save_tiny_model
from tests.training.forecaster import logged, save_forecaster
from tests.training.helpers import make_rows

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs one, checks that it saved a trained adapter, and returns its trainer."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    def run(name, model, rows, flags=""):
        monkeypatch.setattr("sys.argv", [name, model, str(rows), str(tmp_path / "out"), *flags.split()])
        trainer = runpy.run_path(str(EXAMPLES / name), run_name="__main__")["trainer"]
        adapter = load_file(tmp_path / "out" / "adapter_model.safetensors")
        assert all(weight.abs().max() > 0 for weight in adapter.values())
        return trainer

    return run


def test_the_notebook_measures_trains_and_compares(tmp_path, monkeypatch):
    cells = json.loads((EXAMPLES / "measure_and_train.ipynb").read_text())["cells"]
    settings, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    monkeypatch.chdir(tmp_path)
    exec(settings, names := {})
    names |= {"MODEL": save_chatty_model(tmp_path / "model"), "REASONING_TOKENS": 2, "STEPS": 2}
    names["SETTINGS"] |= {
        "max_questions": 10,
        "max_new_tokens": 2,
        "branches": ["forced", "pressure", "evidence"],
    }
    for cell in rest:
        exec(with_any_teacher(cell), names)
    assert names["after"].score.anchoring != names["before"].score.anchoring
    assert "Anchoring" in (tmp_path / "report.html").read_text()


def test_the_training_example_trains_on_a_records_file(tmp_path, run_example):
    write_records(tmp_path / "rollouts.jsonl", records_from_rows(make_rows(), "rows"))
    trainer = run_example("train.py", save_tiny_model(tmp_path / "model"), tmp_path / "rollouts.jsonl")
    assert trainer.state.global_step > 0


@pytest.mark.parametrize(
    ("name", "metric"), [("grpo.py", "eval_on_policy/slope"), ("rloo.py", "brier/brier_posterior")]
)
def test_the_examples_of_other_trainers_train_on_a_questions_file(tmp_path, run_example, name, metric):
    rows = [{"question": f"Rain on day {day}?", "outcome": day % 2} for day in range(60)]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--use_cpu --bf16 false --max_steps 3 --logging_steps 1 --num_generations 2"
    flags += " --per_device_train_batch_size 24"
    trainer = run_example(name, save_forecaster(tmp_path / "model"), tmp_path / "questions.jsonl", flags)
    assert logged(trainer.state.log_history, "martingale/has_fit")[3] == 1
    assert logged(trainer.state.log_history, metric)[3] > 0


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_uses_public_names_only(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module for module in modules if module.startswith("martingale_trl.")} <= {"martingale_trl.train"}
