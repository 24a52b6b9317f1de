import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from datasets import Dataset, DatasetDict
from peft import PeftModel

from martingale_trl import MartingaleError
from martingale_trl.training.recipe import build_trainer, parse_recipe, recipe_from
from tests.tiny import save_tiny_model, tiny_model
from tests.training.helpers import largest_gap, make_rows, trained_weights

ROOT = Path(__file__).parents[2]
SMALL_RECIPE = ROOT / "recipes" / "smollm2-135m" / "lora.yaml"
RECIPES = sorted([*ROOT.glob("recipes/*/lora.yaml"), *ROOT.glob("recipes/*/online.yaml")])


@pytest.fixture
def flags(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    return [
        "--config",
        str(SMALL_RECIPE),
        "--model_name_or_path",
        model,
        "--output_dir",
        str(tmp_path / "out"),
    ]


def launch(*flags):
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        "accelerate_configs/cpu.yaml",
    ]
    return subprocess.run(
        [*command, "--module", "martingale_trl.train", *flags], cwd=ROOT, capture_output=True, text=True
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_the_scripts_layout_trains_the_same_adapter_as_ours(tmp_path, flags):
    rows = make_rows()
    theirs = [
        {"question+context": r["prompt"], "answer": r["completion"], "prior": r["prior"], "y": r["outcome"]}
        | {"actual_delta": r["posterior"] - r["prior"]}
        for r in rows
    ]
    (tmp_path / "theirs.json").write_text(json.dumps(theirs))
    done = launch(*flags, "--dataset_name", str(tmp_path / "theirs.json"), "--reward_mode", "combined")
    assert done.returncode == 0, done.stderr
    loaded = trained_weights(PeftModel.from_pretrained(tiny_model(), tmp_path / "out", is_trainable=True))
    card = (tmp_path / "out" / "README.md").read_text()
    assert all(part in card for part in ("- martingale", "Model Card for out", "the local model model"))
    assert "None" not in card
    assert str(tmp_path) not in card

    ours = write_rows(tmp_path / "ours.jsonl", rows)
    flags += ["--output_dir", str(tmp_path / "ours")]
    trainer = build_trainer(
        parse_recipe([*flags, "--dataset_name", ours, "--reward_mode=combined", "--use_cpu"])
    )
    start = trained_weights(trainer.model)
    trainer.train()
    assert largest_gap(loaded, trained_weights(trainer.model)) < 1e-6 < largest_gap(loaded, start)


def test_a_bad_row_ends_the_script_with_one_message(tmp_path, flags):
    rows = write_rows(tmp_path / "rows.jsonl", [*make_rows(2), make_rows()[0] | {"posterior": 1.2}])
    command = [sys.executable, "recipes/martingale.py", *flags, "--dataset_name", rows]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert all(part in done.stderr for part in ("rows.jsonl", "3", "1.2"))


def test_a_later_round_takes_the_adapter_and_splits_with_the_same_yaml(tmp_path, flags):
    splits = {"train": make_rows(8), "test": make_rows(5, seed=1)}
    DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path / "data"
    )
    flags += ["--dataset_name", str(tmp_path / "data"), "--use_cpu"]
    first = build_trainer(parse_recipe(flags))
    first.train()
    first.save_model()
    later = ["--model_name_or_path", str(tmp_path / "out"), "--eval_strategy", "epoch"]
    with pytest.raises(MartingaleError, match="overwrite the starting model"):
        build_trainer(parse_recipe([*flags, *later]))
    later += ["--output_dir", str(tmp_path / "round-2")]
    second = build_trainer(parse_recipe([*flags, *later]))
    assert largest_gap(trained_weights(first.model), trained_weights(second.model)) == 0
    metrics = second.evaluate()
    assert metrics["eval_rows"] == 5
    per_step = metrics["eval_samples_per_second"] / metrics["eval_steps_per_second"]
    assert per_step == pytest.approx(5, rel=0.05)  # One batch of all five rows


def test_four_bit_through_the_usual_flag(tmp_path, flags):
    pytest.importorskip("bitsandbytes")
    rows = write_rows(tmp_path / "rows.jsonl", make_rows())
    trainer = build_trainer(parse_recipe([*flags, "--dataset_name", rows, "--load_in_4bit", "--use_cpu"]))
    start = trained_weights(trainer.model)
    trainer.train()
    assert trainer.model.is_loaded_in_4bit
    assert largest_gap(start, trained_weights(trainer.model)) > 1e-5


@pytest.mark.parametrize(
    ("line", "extra", "message"),
    [
        ("betta: 1", [], "bad.yaml.*`betta` is not a setting. Did you mean `beta`"),
        ("", ["--learning_rat=1"], "Did you mean `learning_rate`"),
        ("learning_rate: fast", [], "learning_rate.*fast"),
        ("reward_mode: briar", [], "briar"),
        ("beta: [", [], "bad.yaml"),
        ("beta: 1\nbeta: 2", [], "given twice"),
        ("", ["--config"], "--config"),
    ],
)
def test_a_bad_config_is_named(tmp_path, line, extra, message):
    (tmp_path / "bad.yaml").write_text(f"model_name_or_path: x\n{line}\n")
    with pytest.raises(MartingaleError, match=message):
        parse_recipe([f"--config={tmp_path / 'bad.yaml'}", *extra])


def test_a_recipe_is_read_as_a_runs_file_is_and_keeps_trls_env_section(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPE_NOTE", "")
    text = "model_name_or_path: x\nsave_strategy: no\nuse_peft: yes\nbeta: 1e-2\nenv: {RECIPE_NOTE: 7}\n"
    (tmp_path / "recipe.yaml").write_text(text)
    recipe = parse_recipe(["--config", str(tmp_path / "recipe.yaml"), "--use_cpu", "--disable_dropout"])
    args = recipe.training
    assert (args.save_strategy, args.beta, args.disable_dropout) == ("no", 0.01, True)
    assert (recipe.model.use_peft, os.environ["RECIPE_NOTE"]) == (True, "7")


@pytest.mark.parametrize(
    ("package", "extra", "setting", "value"),
    [
        ("bitsandbytes", "quantization", "load_in_4bit", True),
        ("bitsandbytes", "quantization", "optim", "paged_adamw_8bit"),
        ("deepspeed", "deepspeed", "deepspeed", "zero.json"),
    ],
)
def test_a_missing_extra_is_named_by_the_recipe(tmp_path, flags, monkeypatch, package, extra, setting, value):
    monkeypatch.setitem(sys.modules, package, None)
    flags += ["--dataset_name", write_rows(tmp_path / "rows.jsonl", make_rows()), "--use_cpu"]
    with pytest.raises(MartingaleError, match=f"`{extra}` extra"):
        build_trainer(parse_recipe([*flags, f"--{setting}", str(value)]))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--lora_target_modules", "q_prog"], "q_prog"),
        (["--attn_implementation", "fast"], "fast"),
        (["--model_name_or_path", "./no/such/model"], "no folder ./no/such/model"),
        (["--eval_dataset_name", "other.jsonl"], "eval_strategy"),
        (["--report_to", "wnadb"], "wnadb"),
    ],
)
def test_a_mistaken_flag_is_named(tmp_path, flags, extra, message):
    rows = write_rows(tmp_path / "rows.jsonl", make_rows())
    with pytest.raises(MartingaleError, match=message):
        build_trainer(parse_recipe([*flags, "--dataset_name", rows, "--use_cpu", *extra]))


def test_a_model_that_cannot_be_fetched_is_named(tmp_path, flags, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    flags += ["--dataset_name", write_rows(tmp_path / "rows.jsonl", make_rows()), "--use_cpu"]
    with pytest.raises(MartingaleError, match=r"^cannot load the model 'no/such'.*HF_HUB_OFFLINE"):
        build_trainer(parse_recipe([*flags, "--model_name_or_path", "no/such"]))


@pytest.mark.parametrize("precision", ["bf16", "no"])
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_shipped_recipe_agrees_with_any_launchers_precision(path, precision, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    recipe = parse_recipe(["--config", str(path), "--use_cpu"], online=path.stem == "online")
    assert recipe.training.learning_rate == yaml.safe_load(path.read_text()).get("learning_rate")
    assert (recipe.model.use_peft, recipe.training.bf16, recipe.training.mixed_precision) == (
        True,
        False,
        "no",
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("accelerate_configs/*.yaml")), ids=lambda path: path.stem)
def test_every_accelerate_config_loads_with_the_stage_in_its_name(path):
    deepspeed = load_config_from_file(str(path)).deepspeed_config
    stage = deepspeed.get("zero_stage")
    if file := deepspeed.get("deepspeed_config_file"):
        stage = json.loads((ROOT / file).read_text())["zero_optimization"]["stage"]
    assert stage == (int(path.stem[4]) if path.stem.startswith("zero") else None)


def test_the_slurm_script_gives_each_node_its_rank_and_keeps_flags_whole(tmp_path):
    stand_ins = {
        "scontrol": "echo node-a; echo node-b",
        "srun": 'shift; for node in 0 1; do SLURM_NODEID=$node "$@"; done',
        "accelerate": "printf '%s|' \"$@\"; echo",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_NODELIST": "node-[a-b]"}
    env |= {"SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "8"}
    command = ["bash", "recipes/qwen3-32b/train.slurm", "--dataset_name", "my $rows.jsonl"]
    lines = subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    assert [line.split("|")[2] for line in lines] == ["0", "1"]
    for part in ("--num_processes|16|", "--main_process_ip|node-a|", "--dataset_name|my $rows.jsonl|"):
        assert all(part in line for line in lines)


def test_plain_values_give_the_recipe_of_a_file_and_must_have_the_right_types():
    values = yaml.safe_load(SMALL_RECIPE.read_text()) | {"use_cpu": True}
    from_file = parse_recipe(["--config", str(SMALL_RECIPE), "--use_cpu"])
    recipe = recipe_from(values, "here")
    assert (recipe.model, recipe.training.to_dict()) == (from_file.model, from_file.training.to_dict())
    with pytest.raises(MartingaleError, match=r"here.*lora_r"):
        recipe_from(values | {"lora_r": 1.5}, "here")
