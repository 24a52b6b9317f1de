"""Every YAML block of the pages on runs passes a dry run, on top of the first, and with a tiny model."""

import re
from pathlib import Path

import pytest
import yaml

from martingale_trl.cli.main import main
from martingale_trl.data.config_file import merged, read_config
from martingale_trl.runs.run_config import RunConfig
from tests.runs.tiny_run import ROOT, write_questions

PAGES = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("runs", "scale"))
BLOCKS = re.findall(r"```yaml\n(.*?)```", PAGES, re.DOTALL)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.partition(":")[0])
def test_a_block_is_accepted(block, settings, tmp_path, monkeypatch, calls, capsys):
    monkeypatch.chdir(tmp_path)
    values, is_sweep = yaml.safe_load(block), "arms:" in block
    Path("run.yaml").write_text(BLOCKS[0])
    Path("x.yaml").write_text(
        yaml.safe_dump(values if is_sweep else merged(yaml.safe_load(BLOCKS[0]), values))
    )
    if not is_sweep:
        read_config("x.yaml", RunConfig)
    # The sections that need a service or more files have been read above.
    changes = [f"model={settings['model']}", f"questions.file={write_questions('q.jsonl')}"]
    changes += ["hub=null", "wandb=null", "capabilities=null"]
    main(["sweep" if is_sweep else "run", "x.yaml", "--dry_run", *(f"--set={each}" for each in changes)])
    assert "All checks passed" in capsys.readouterr().out


def test_every_documented_server_listens_on_loopback():
    commands = re.findall(r"vllm serve.*", PAGES.replace("\\\n", " "))
    assert commands
    assert all("--host 127.0.0.1" in command for command in commands)
