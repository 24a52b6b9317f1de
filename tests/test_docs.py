"""What the pages point to exists, and the generated page is up to date."""

import re
import shlex
from pathlib import Path

import pytest

from martingale_trl.cli.main import build_parser, with_underscores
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
