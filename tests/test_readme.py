"""The README's snippets run as written, on a tiny model in place of the one that they name."""

import re
import shlex
from pathlib import Path

from safetensors.torch import load_file

from martingale_trl.cli.main import build_parser, main
from martingale_trl.runs.storage.folder import read_json
from tests.chatty import save_chatty_model, with_any_teacher
from tests.runs.tiny_run import without_children

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
(_, SETUP), *SNIPPETS, (_, OFFLINE) = re.findall(r"```(bash|python)\n(.*?)```", README, re.DOTALL)
SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def test_the_test_command_is_the_one_that_ci_runs():
    first, tests = commands(SETUP)
    assert build_parser(["measure"]).parse_args(first[first.index(".venv/bin/martingale") + 1 :]).models
    assert f"\n{' '.join(tests)} " in (ROOT / ".ci/run").read_text()


def test_the_offline_commands_are_those_that_the_tests_of_the_trainers_page_run():
    assert f"```bash\n{OFFLINE}```" in (ROOT / "docs/trainer.md").read_text(encoding="utf-8")


def test_the_snippets_measure_train_and_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    Path("questions.csv").write_text("question,outcome\n" + "".join(f"Q{n}?,{n % 2}\n" for n in range(70)))
    without_children(monkeypatch)
    monkeypatch.setattr("martingale_trl.measuring.DEFAULT_QUESTIONS", 12)
    monkeypatch.setattr("martingale_trl.elicitation.thinking.REASONING_TOKENS", 2)
    model = save_chatty_model(tmp_path / "chatty")
    for language, block in SNIPPETS:
        block = block.replace("Qwen/Qwen2.5-7B-Instruct", model).replace(SMALL, model)
        if language == "python":
            exec(with_any_teacher(block).replace("max_steps=120", "max_steps=2"), {})
        else:
            for program, *words in commands(block):
                assert program == "martingale"
                main([*words, "--set", "training.teacher_min_auc=0"] if words[0] == "run" else words)
    assert "Anchoring" in capsys.readouterr().out
    assert all(
        weight.abs().max() > 0 for weight in load_file("out/checkpoint-2/adapter_model.safetensors").values()
    )
    assert read_json(Path("outputs/run/result.json"))["rounds"][1]["training"]["steps"] > 0
