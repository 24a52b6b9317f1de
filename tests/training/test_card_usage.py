"""The example on a model card runs as written, and asks the trained model."""

import re
from pathlib import Path

import pytest

from martingale_trl import OnlineMartingaleConfig, OnlineMartingaleTrainer, beliefs
from martingale_trl.reporting.model_card import model_card
from tests.chatty import save_chatty_model
from tests.training.helpers import lora, nudge


@pytest.mark.parametrize("writer", ["trainer", "run"])
def test_the_example_asks_the_adapter(tmp_path, monkeypatch, writer):
    monkeypatch.chdir(tmp_path)
    base, args = save_chatty_model(tmp_path / "base"), OnlineMartingaleConfig("out", use_cpu=True, bf16=False)
    trainer = OnlineMartingaleTrainer(base, args, train_dataset=["Rain?"], peft_config=lora())
    nudge(trainer.model, seed=0, size=0.03)
    trainer.create_model_card()
    trainer.save_model()
    card = Path("out/README.md").read_text(encoding="utf-8")
    if writer == "run":
        card = model_card("out", base_model=None, is_adapter=True, comparison=None, settings={})
    names = {}
    for block in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(block.replace("FOLDER_OF_THE_BASE_MODEL", base), names)
    [trained], [untrained] = (beliefs(model, [names["chat"]]) for model in ("out", base))
    assert names["belief"].probability == pytest.approx(trained.probability, abs=1e-3)
    assert names["belief"].probability != pytest.approx(untrained.probability, abs=1e-3)
