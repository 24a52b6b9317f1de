"""What the pages point to exists, and the generated page is up to date."""

import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from trl import SFTConfig

from martingale_trl import MartingaleConfig, OnlineMartingaleConfig
from martingale_trl.cli.main import build_parser, with_underscores
from martingale_trl.data.config_file import build_config
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.sweep import read_sweep
from scripts.build_settings import PAGE, settings_page

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_CODE = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)


def prose(page):
    return _CODE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for _, block in _CODE.findall(page.read_text(encoding="utf-8")):
        for line in re.findall(r"^martingale ([^>\n]*)", block.replace("\\\n", " "), re.MULTILINE):
            words = [with_underscores(word) for word in shlex.split(line, comments=True)]
            assert build_parser(words[:1]).parse_args(words).command == words[0]


def test_the_pages_that_source_files_name_exist():
    folders = ("martingale_trl", "recipes", "examples", "scripts", "benchmarks", "accelerate_configs")
    kinds = (".py", ".yaml", ".jinja", ".html", ".ipynb", ".slurm", ".sh")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in kinds]
    named = {name for file in files for name in re.findall(r"docs/\w+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert named <= {page.relative_to(ROOT).as_posix() for page in PAGES}


def test_the_settings_page_is_that_of_the_declarations():
    assert PAGE.read_text(encoding="utf-8") == settings_page(), "run `python -m scripts.build_settings`"


@pytest.mark.parametrize("config", [MartingaleConfig, OnlineMartingaleConfig])
def test_the_settings_page_has_every_setting_that_a_trainer_adds_to_trls(config):
    ours = {each.name for each in fields(config) if each.init} - {each.name for each in fields(SFTConfig)}
    trainers = settings_page().partition("\n## Trainers")[2]
    assert ours - set(re.findall(r"^\| `(\w+)`", trainers, re.MULTILINE)) == set()


def test_each_yaml_of_the_page_on_runs_is_accepted_beside_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = _CODE.findall((ROOT / "docs/runs.md").read_text(encoding="utf-8"))
    first, *others = (yaml.safe_load(block) for language, block in blocks if language == "yaml")
    [sweep] = [values for values in others if "arms" in values]
    for values in others:
        if values is not sweep:
            assert build_config(RunConfig, first | values, "run.yaml").model == first["model"]
    for name, values in {"run.yaml": first, "sweep.yaml": sweep}.items():
        Path(name).write_text(yaml.safe_dump(values))
    assert len(read_sweep("sweep.yaml").runs) == len(sweep["arms"]) * len(sweep["seeds"])


def test_help_opens_with_the_flags_that_most_users_need(capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser(["measure"]).parse_args(["measure", "--help"])
    first_screen = "\n".join(capsys.readouterr().out.splitlines()[:30])
    assert all(flag in first_screen for flag in ("--questions", "--max_new_tokens", "--branches"))
    assert "--judge" not in first_screen
