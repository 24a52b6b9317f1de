import json
from pathlib import Path

import pytest
import torch
from transformers import Qwen3Config

from benchmarks.tensor_memory import TensorMemory
from martingale_trl.cli.main import main
from martingale_trl.training.memory import ModelShape, Setup, memory_by_part
from tests.tiny import save_tiny_model
from tests.training.helpers import lora, make_rows, make_trainer

RECIPE = Path(__file__).parents[2] / "recipes" / "qwen3-32b" / "lora.yaml"
SMALL = {"hidden_size": 64, "intermediate_size": 320, "num_hidden_layers": 4, "num_attention_heads": 8}


@pytest.mark.parametrize("checkpointing", [True, False], ids=["checkpointing", "plain"])
@pytest.mark.parametrize("bf16", [True, False], ids=["bf16", "fp32"])
@pytest.mark.parametrize("use_lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_the_formulas_are_within_a_fifth_of_real_tensors(tmp_path, model_type, use_lora, bf16, checkpointing):
    adapter = lora(r=8) if use_lora else None
    trainer = make_trainer(
        tmp_path,
        [row | {"prompt": "pq", "completion": "x" * 126} for row in make_rows(8)],
        save_tiny_model(tmp_path / "model", model_type=model_type, vocab_size=600, **SMALL),
        peft_config=adapter,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="adamw_torch_fused",
        bf16=bf16,
        beta=0.0,
        activation_checkpointing=checkpointing,
    )
    weights = list(trainer.model.parameters())
    with TensorMemory(ignoring=weights) as memory:
        trainer.train()
    shape = ModelShape.of(trainer.model.config, adapter)
    parts = memory_by_part(
        Setup(shape, "ddp", 1, 2, 128, bf16, checkpointing=checkpointing, vocab_chunk_size=100)
    )
    states = [t for state in trainer.optimizer.state.values() for t in state.values() if torch.is_tensor(t)]
    assert parts["weights"] == sum(weight.nbytes for weight in weights)
    assert parts["optimizer"] == pytest.approx(sum(state.nbytes for state in states), rel=0.01)
    print(f"formula / measured: {(sum(parts.values()) - parts['weights']) / memory.peak:.3f}")
    assert sum(parts.values()) - parts["weights"] == pytest.approx(memory.peak, rel=0.2)


@pytest.fixture
def plan(tmp_path, capsys):
    Qwen3Config(
        num_hidden_layers=64,
        hidden_size=5120,
        intermediate_size=25600,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=False,
    ).save_pretrained(tmp_path / "model")

    def run(*flags, extra=""):
        (tmp_path / "recipe.yaml").write_text(RECIPE.read_text() + extra)
        main(["plan", str(tmp_path / "recipe.yaml"), "--model_name_or_path", str(tmp_path / "model"), *flags])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def test_qwen3_32b_fits_on_eight_80_gib_gpus(plan):
    found = plan("--gpus", "8", "--gpu-memory", "80", "--json")
    lora_weights = 64 * 32 * (2 * (5120 + 8192) + 2 * (5120 + 1024) + 3 * (5120 + 25600))
    assert found["trained_parameters"] == lora_weights
    assert found["parameters"] - lora_weights == pytest.approx(32.8e9, rel=0.002)
    assert found["parts_gib"]["weights"] == pytest.approx(2 * found["parameters"] / 8 / 2**30)
    assert (found["fits"], found["changes"]) == (True, [])


def test_the_advised_changes_do_fit(plan):
    flags = "--gpus", "1", "--gpu-memory", "48"
    assert "It does not fit." in plan(*flags)
    *_, last = plan(*flags, "--json")["changes"]
    assert last["fits"]
    assert "load_in_4bit" in last["change"]
    followed = plan(*flags, "--json", extra="per_device_train_batch_size: 1\nload_in_4bit: true\n")
    assert (followed["fits"], followed["total_gib"]) == (True, last["total_gib"])
    assert "larger GPUs" in plan("--gpus", "1", "--gpu-memory", "4")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("lora_rank: 8\n", "unknown settings lora_rank"),
        ("load_in_4bit: true\n", "ddp or zero2"),
        ("[", "recipe"),
    ],
)
def test_a_bad_recipe_gets_one_message(plan, capsys, extra, message):
    with pytest.raises(SystemExit, match="1"):
        plan("--gpus", "8", "--gpu-memory", "80", "--strategy", "zero3", extra=extra)
    assert message in capsys.readouterr().err
