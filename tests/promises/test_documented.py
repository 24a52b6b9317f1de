"""A program that follows the docs of a release keeps working.

An archive is `git archive -o VERSION.zip COMMIT README.md 'docs/*.md' examples recipes accelerate_configs`.
"""

import ast
import inspect
import json
import pkgutil
import re
import runpy
import shlex
import shutil
import zipfile
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
import yaml
from safetensors.torch import load_file

import martingale_trl
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.cli.main import build_parser, main, with_underscores
from martingale_trl.data.config_file import read_config
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.experiments.plant.config import DistillConfig
from martingale_trl.experiments.simulate.config import HumanConfig, InstructorConfig, StudyConfig
from martingale_trl.measuring import sample_records
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.sweep import SweepSettings, read_sweep
from martingale_trl.training.recipe import parse_recipe
from tests.chatty import save_chatty_model
from tests.training.forecaster import save_forecaster
from tests.training.guided_model import save_numerate_model

ARCHIVES = {path.stem: path for path in sorted(Path(__file__).parent.glob("stored/documented/*.zip"))}

# Settings that were removed on purpose, by release and by heading in its settings. The changelog names each.
BROKEN = {}
# What each archive holds, so that a pattern which misses some of it is noticed.
COUNTS = {
    "0.2.0": {"commands": 35, "yaml files": 31, "settings": 34},
    "0.3.0": {"commands": 37, "yaml files": 32, "settings": 36},
}


@pytest.fixture(autouse=True, params=ARCHIVES)
def release(request, tmp_path, monkeypatch):
    """Works in the unpacked archive."""
    with zipfile.ZipFile(ARCHIVES[request.param]) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def text_of(*pages):
    """Of all pages, if none is named."""
    paths = map(Path, pages) if pages else [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    return "".join(path.read_text(encoding="utf-8") for path in paths).replace("\\\n", " ")


def settings_by_title():
    return dict(re.findall(r"^### ([^\n]*)\n(.*?)(?=^##|\Z)", text_of("docs/settings.md"), re.M | re.S))


def blocks(language, *pages):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(*pages), re.M | re.S)


def command_lines(block):
    """The words after `martingale`, and the file that the output is sent to, if any."""
    found = re.findall(r"(?:^|bin/|; do )martingale ([^>;\n]*)(?:> (\S+))?", block, re.M)
    return [(shlex.split(line, comments=True), file) for line, file in found]


def test_every_command_line_parses(release):
    lines = [words for block in blocks("bash") for words, _ in command_lines(block)]
    for words in lines:
        assert build_parser(words[:1]).parse_args(list(map(with_underscores, words))).command == words[0]
    assert len(lines) == COUNTS[release]["commands"]


def load_yaml(path):
    keys = yaml.safe_load(path.read_text(encoding="utf-8"))
    if "model_name_or_path" in keys:
        on_a_cpu = ["--use_cpu", "--bf16", "false", "--dataset_name", "rows.jsonl"]
        return parse_recipe(["--config", str(path), *on_a_cpu], online=path.stem == "online")
    if "human" in keys or "grid" in keys:
        return read_config(path, StudyConfig)
    if "arms" in keys:
        return read_sweep(str(path))
    return read_config(path, DistillConfig if "generator" in keys else RunConfig)


def test_every_yaml_file_and_recipe_loads(release):
    whole_run, *_ = shown = [
        yaml.safe_load(block) for block in blocks("yaml", "docs/runs.md", "docs/studies.md")
    ]
    offline_run = whole_run | {"online": False}
    Path("run.yaml").write_text(yaml.safe_dump(offline_run))
    for number, keys in enumerate(shown):  # Some show only the keys to add to a run.
        Path(f"shown-{number}.yaml").write_text(
            yaml.safe_dump(keys if "output_dir" in keys else offline_run | keys)
        )
    paths = [*Path().glob("shown-*.yaml"), *Path("recipes").rglob("*.yaml")]
    assert len([load_yaml(path) for path in paths]) == COUNTS[release]["yaml files"]


def test_every_import_resolves():
    cells = json.loads(Path("examples/measure_and_train.ipynb").read_text())["cells"]
    programs = blocks("python") + ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    programs += [path.read_text(encoding="utf-8") for path in Path().glob("*/*.py")]
    imports = [
        node for text in programs for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)
    ]
    names = {f"{node.module}:{each.name}" for node in imports for each in node.names}
    names |= set(re.findall(r"[`(](martingale_trl\.[\w.]+)", text_of()))
    ours = sorted(name for name in names if name.startswith("martingale_trl"))
    assert len([pkgutil.resolve_name(name) for name in ours]) > 20


def has_key(schema, key):
    name, _, rest = key.replace(".AXIS.LEVEL", "").partition(".")
    kinds = [each.type for each in fields(schema) if each.name == name and each.init]
    if schema is StudyConfig and name in ("human", "instructor"):
        kinds = [HumanConfig if name == "human" else InstructorConfig]
    for kind in kinds:  # The list grows, to take in what unions and dicts hold.
        kinds += get_args(kind)
    return any(not rest or (is_dataclass(kind) and has_key(kind, rest)) for kind in kinds)


def refused_flags(command, names, table):
    [commands] = build_parser([command])._subparsers._group_actions
    actions = commands.choices[command]._option_string_actions
    refused = [name for name in names if name.startswith("--") and name not in actions]
    for flag, choices in re.findall(r"^\| `(--\w+).*Choices: (.*)", table, re.M):
        if flag in actions and actions[flag].choices:
            refused += [
                f"{flag} {c}" for c in re.findall(r"`(\w+)`", choices) if c not in actions[flag].choices
            ]
    return refused


def refused_arguments(function, text):
    call = re.search(r"```text\n(.*?\))\n\n", text, re.S)[1]
    names = re.findall(r"(?:\(|,\s+)([a-z]\w*)(?==|,|\)$)", call)
    parameters = inspect.signature(function).parameters
    taken = set(parameters)
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        taken |= {*MeasureSettings.of().flat(), *(each.name for each in fields(BackendConfig))}
    if function is martingale_trl.measure:
        taken |= set(inspect.signature(sample_records).parameters)
    assert names
    return [name for name in names if name not in taken]


def refused_settings(title, text):
    names = re.findall(r"^\| `([^` ]+)", text, re.M)
    names += re.findall(r"`([^`]+)`", "".join(re.findall(r"^As in .*", text, re.M)))
    files = {"run": RunConfig, "sweep": SweepSettings, "distill": DistillConfig, "simulate": StudyConfig}
    if title.startswith("martingale "):
        return refused_flags(title.split()[1], names, text)
    if title.endswith(".yaml"):
        return [name for name in names if not has_key(files[title.removesuffix(".yaml")], name)]
    if title == "Recipes":
        recipe = load_yaml(Path("recipes/smollm2-135m/lora.yaml"))
        return [name for name in names if not (hasattr(recipe.data, name) or hasattr(recipe.model, name))]
    if title == "OnlineMartingaleConfig" and ", except " in text:  # It then took the other's settings.
        fixed = re.findall(r"`(\w+)`", text.partition(", except ")[2])
        names += [
            name
            for name in re.findall(r"^\| `(\w+)", settings_by_title()["MartingaleConfig"], re.M)
            if name not in fixed
        ]
    if title == "Both trainers":
        configs = (martingale_trl.MartingaleConfig, martingale_trl.OnlineMartingaleConfig)
        return [name for name in names if not all(has_key(config, name) for config in configs)]
    if title.endswith("Config"):
        return [name for name in names if not has_key(getattr(martingale_trl, title), name)]
    if title in martingale_trl.__all__:
        return refused_arguments(getattr(martingale_trl, title), text)
    return refused_arguments(import_module(f"martingale_trl.backends.{title}_backend").BACKEND, text)


def test_every_setting_is_still_taken_or_is_in_the_changelog(release):
    settings = settings_by_title()
    refused = {title: names for title, text in settings.items() if (names := refused_settings(title, text))}
    assert len(settings) == COUNTS[release]["settings"]
    assert refused == BROKEN.get(release, {})
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [name for names in refused.values() for name in names if f"`{name}`" not in changelog] == []


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("martingale run", "--nothing"),
        ("run.yaml", "policy.nothing"),
        ("MartingaleConfig", "nothing"),
        ("Recipes", "nothing"),
    ],
)
def test_a_missing_setting_is_noticed(title, name):
    assert refused_settings(title, f"| `{name}` | | |\n") == [name]


@pytest.fixture
def follow(release, tmp_path, monkeypatch, capsys, undrawn):
    """Runs a page's code in order, with a tiny model for the one that it names, and gives its variables."""
    model = (save_numerate_model if release == "0.2.0" else save_chatty_model)(tmp_path / "tiny")
    monkeypatch.setattr("martingale_trl.elicitation.thinking.REASONING_TOKENS", 2)
    monkeypatch.setattr("martingale_trl.measuring.DEFAULT_QUESTIONS", 12)
    # The default objective needs a model that knows something. The first is the changelog's upgrade step.
    pair = 'objectives={"consistency": 1, "brier_loss": 10}'
    smaller = {
        r"HuggingFaceTB/SmolLM2-(\d+M|1.7B)-Instruct": model,
        "max_steps=(64|120)": f"max_steps=2, {pair if release == '0.2.0' else 'teacher_min_auc=0'}",
        r"(max_new_tokens[ =]|max_completion_length=)16": r"\g<1>2",
        r"\*\*readout\)": "max_questions=12, **readout)",
    }

    def run(*pages):
        text, variables = text_of(*pages), {}
        for pattern, replacement in smaller.items():
            text = re.sub(pattern, replacement, text)
        for language, block in re.findall(r"```(bash|python)\n(.*?)```", text, re.S):
            if language == "python":
                exec(block, variables)
            elif not re.search("HuggingFaceTB|Qwen|install.sh|MODEL", block):
                for words, file in command_lines(block):
                    capsys.readouterr()
                    main(words)
                    Path(file or "printed.txt").write_text(capsys.readouterr().out)
        return variables

    return run


def is_trained(folder):
    return all(weight.abs().max() > 0 for weight in load_file(f"{folder}/adapter_model.safetensors").values())


@pytest.mark.slow
def test_the_readme_measures_trains_and_compares(follow, capsys):
    assert follow("README.md")["trainer"].state.global_step == 2
    assert "Anchoring" in capsys.readouterr().out


@pytest.mark.slow
def test_the_guide_turns_a_csv_into_an_adapter_a_report_and_a_table(follow, release):
    [table] = blocks("csv", "docs/measuring.md")
    ending = "," * (table.partition("\n")[0].count(",") - 2) + "\n"
    more = (f"Q{n}?,{('yes', 'no')[n % 2]},{('places', 'weather')[n % 3 == 0]}{ending}" for n in range(33))
    Path("questions.csv").write_text(table + "".join(more))
    between = "\n" if release == "0.2.0" else "\n\n"
    Path("texts.txt").write_text(between.join(f"Day {n} was wet and cold." for n in range(10)))
    variables = follow("docs/measuring.md", "docs/training.md", "docs/checking.md")
    assert (is_trained("adapter"), variables["comparison"].n_questions) == (True, 11)
    assert re.search(r"\\toprule.*Anchoring.*\\bottomrule", Path("changes.tex").read_text(), re.S)
    assert Path("report/report.html").exists()


@pytest.mark.slow
def test_rollouts_are_trained_on_offline_and_grpo_takes_the_reward_and_the_callback(
    release, tmp_path, monkeypatch
):
    def run_example(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(f"examples/{name}", run_name="__main__")

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    rows = [{"question": f"Rain on day {day}?", "outcome": day % 2} for day in range(60)]
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("questions.csv").write_text("question\n" + "\n".join(row["question"] for row in rows[:12]))

    (words, _), *_ = command_lines(blocks("bash", "docs/trainer.md")[0])
    model = (save_numerate_model if release == "0.2.0" else save_chatty_model)(tmp_path / "tiny")
    shutil.copy("questions.csv", "train.csv")
    main(
        [
            *(model if word == "MODEL" else word for word in words),
            "--max_new_tokens",
            "2",
            "--template",
            "{question}",
        ]
    )
    run_example("train.py", model, "rollouts.jsonl", "offline")
    assert is_trained("offline")

    if release == "0.2.0":  # The callback is now guided by default. This is the changelog's upgrade step.
        grpo, upgraded = Path("examples/grpo.py"), 'template=TEMPLATE, readout="self_report"'
        grpo.write_text(grpo.read_text().replace("template=TEMPLATE", upgraded))
    flags = "--use_cpu --bf16 false --max_steps 3 --num_generations 2 --per_device_train_batch_size 24"
    run_example(
        "grpo.py", save_forecaster(tmp_path / "forecaster"), "questions.jsonl", "grpo", *flags.split()
    )
    assert is_trained("grpo")
