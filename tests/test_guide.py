"""The guide's first three pages run as written and in order, on a tiny model in place of theirs."""

import re
import shlex
from pathlib import Path

from safetensors.torch import load_file

from martingale_trl.cli.main import main
from tests.chatty import save_chatty_model, with_any_teacher

DOCS = Path(__file__).parents[1] / "docs"
SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def test_a_csv_becomes_an_adapter_a_report_and_a_latex_table(tmp_path, monkeypatch, capsys):
    guide = "".join(
        (DOCS / f"{page}.md").read_text("utf-8") for page in ("measuring", "training", "checking")
    )
    guide = guide.replace(SMALL, save_chatty_model(tmp_path / "model")).replace(
        "max_steps=120", "max_steps=2"
    )
    guide = re.sub(r"(max_new_tokens[ =]|max_completion_length=)16", r"\g<1>2", with_any_teacher(guide))
    (_, table), *snippets = re.findall(r"```(csv|bash|python)\n(.*?)```", guide, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    more = (f"Q{n}?,{('yes', 'no')[n % 2]},{('places', 'weather')[n % 3 == 0]},,\n" for n in range(33))
    Path("questions.csv").write_text(table + "".join(more))
    Path("texts.txt").write_text("\n\n".join(f"Day {n} was wet and cold." for n in range(10)))
    variables = {}
    for language, block in snippets:
        if language == "python":
            exec(block, variables)
        elif block.startswith("martingale") and "vllm" not in block:
            for line in block.replace("\\\n", " ").splitlines():
                command, _, file = line.partition(" > ")
                capsys.readouterr()
                main(shlex.split(command)[1:])
                if file:
                    Path(file).write_text(capsys.readouterr().out)
    assert all(weight.abs().max() > 0 for weight in load_file("adapter/adapter_model.safetensors").values())
    assert (variables["comparison"].n_questions, variables["comparison"].differences) == (11, {})
    assert re.search(r"\\toprule.*Anchoring.*\\bottomrule", Path("changes.tex").read_text(), re.DOTALL)
    assert Path("report/report.html").exists()
    assert {"report/*.pdf", "page/*.svg"} == {
        f"{f.parent}/*{f.suffix}" for f in Path().glob("*/*.[ps][dv][fg]")
    }
