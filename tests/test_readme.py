"""The README's snippets run as written, on a tiny model in place of the one that they name."""

import re
import shlex
from pathlib import Path

from safetensors.torch import load_file

from martingale_trl.cli.main import main
from martingale_trl.runs.storage.folder import read_json
from tests.runs.tiny_run import without_children
from tests.training.guided_model import save_numerate_model

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
(_, SETUP), *SNIPPETS = re.findall(r"```(bash|python)\n(.*?)```", README, re.DOTALL)
SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def test_the_test_command_is_the_one_that_ci_runs():
    first, tests = commands(SETUP)
    assert first[-3:] == [".venv/bin/martingale", "demo", "--natural"]
    assert f"\n{' '.join(tests)} " in (ROOT / ".ci/run").read_text()


def test_the_snippets_measure_train_and_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("questions.csv").write_text("question,outcome\n" + "".join(f"Q{n}?,{n % 2}\n" for n in range(70)))
    without_children(monkeypatch)
    monkeypatch.setattr("martingale_trl.measuring.DEFAULT_QUESTIONS", 12)
    monkeypatch.setattr("martingale_trl.elicitation.readouts.guided.BRIEF_TOKENS", 2)
    numerate = save_numerate_model(tmp_path / "numerate")
    for language, block in SNIPPETS:
        block = block.replace("Qwen/Qwen2.5-7B-Instruct", numerate).replace(SMALL, numerate)
        if language == "python":
            exec(block, {})
        else:
            for program, *words in commands(block):
                assert program == "martingale"
                main(words)
    assert "Anchoring" in capsys.readouterr().out
    assert all(
        weight.abs().max() > 0 for weight in load_file("out/checkpoint-64/adapter_model.safetensors").values()
    )
    assert read_json(Path("outputs/run/result.json"))["rounds"][1]["training"]["steps"] > 0
