import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.tensor_memory import TensorMemory
from martingale_trl.cli.main import main
from martingale_trl.training.memory import ModelShape, Setup, memory_by_part
from martingale_trl.training.plan import plan_memory
from tests.tiny import save_tiny_model
from tests.training.guided_model import online_trainer, save_chatty_model, watch_sampling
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


@pytest.mark.parametrize("objective", ["consistency", "clean_teacher"])
def test_the_online_formula_is_within_a_fifth_of_real_tensors(tmp_path, monkeypatch, objective):
    save_chatty_model(tmp_path / "m", {"<|end|>": -50}, **SMALL, initializer_range=0.03)
    recipe = {
        "model_name_or_path": str(tmp_path / "m"),
        "use_peft": True,
        "lora_target_modules": "all-linear",
    }
    recipe |= {"lora_r": 4, "lora_dropout": 0.0}
    settings = {"objectives": {objective: 1}, "max_completion_length": 200, "per_device_train_batch_size": 1}
    settings |= {"bf16": False, "activation_checkpointing": False, "optim": "sgd", "vocab_chunk_size": 100}
    passages = {"evidence_for": "Wet.", "evidence_against": "Dry.", "evidence_irrelevant": "Tea."}
    trainer = online_trainer(
        tmp_path / "out",
        [{"question": "Rain?"} | passages],
        str(tmp_path / "m"),
        teacher_min_auc=0,
        **settings,
    )
    passes, step = watch_sampling(trainer), trainer.compute_loss
    memory = TensorMemory(ignoring=trainer.model.parameters())
    with ExitStack() as measuring:  # From the end of sampling, which is slow to follow and takes less.
        trainer.compute_loss = lambda *args, **how: measuring.enter_context(memory) and step(*args, **how)
        trainer.train()
    turns = [record.training.spliced or record for record in passes[0]]
    longest = max(len(turn.prompt_ids + turn.completion_ids) for turn in turns)
    monkeypatch.setattr("martingale_trl.training.online_config.PROMPT_TOKENS", longest - 200)
    parts = plan_memory(recipe | settings, "recipe", 1, 80, None, online=True).parts_gib
    ratio = (sum(parts.values()) - parts["weights"]) * 2**30 / memory.peak
    print(f"formula / measured: {ratio:.3f}")
    assert ratio == pytest.approx(1, abs=0.2)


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

    def run(*flags, recipe=RECIPE, **changes):
        (tmp_path / "recipe.yaml").write_text(json.dumps(yaml.safe_load(recipe.read_text()) | changes))
        main(["plan", str(tmp_path / "recipe.yaml"), "--set", f"model_name_or_path={tmp_path}/model", *flags])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def test_qwen3_32b_fits_on_eight_80_gib_gpus(plan):
    found = plan("--gpus", "8", "--gpu_memory", "80", "--json")
    lora_weights = 64 * 32 * (2 * (5120 + 8192) + 2 * (5120 + 1024) + 3 * (5120 + 25600))
    assert found["trained_parameters"] == lora_weights
    assert found["parameters"] - lora_weights == pytest.approx(32.8e9, rel=0.002)
    assert found["parts_gib"]["weights"] == pytest.approx(2 * found["parameters"] / 8 / 2**30)
    assert (found["fits"], found["changes"]) == (True, [])


def test_a_colocated_vllm_is_planned_with_its_weights_and_its_sleep(plan):
    def colocated(**changes):
        online = RECIPE.with_name("online.yaml")
        return plan("--gpus=8", "--gpu_memory=80", "--json", recipe=online, vllm_mode="colocate", **changes)

    sharded, alone = colocated(), colocated(vllm_tensor_parallel_size=1)
    assert (sharded["fits"], sharded["sampler"]["gpus"]) == (True, 8)
    assert sharded["sampler"]["weights_gib"] == pytest.approx(2 * sharded["parameters"] / 8 / 2**30)
    assert (alone["fits"], alone["sampler"]["sequences"]) == (False, 0)
    assert sharded["parts_gib"]["sampler"] == 0
    assert colocated(vllm_enable_sleep_mode=False)["parts_gib"]["sampler"] == pytest.approx(0.3 * 80)


def plan_of_run(folder, capsys, *flags, launch=None, **settings):
    Qwen3Config(**SMALL, head_dim=8, num_key_value_heads=8).save_pretrained(folder / "model")
    run = {"model": str(folder / "model"), "output_dir": "out", "questions": {"file": "none.jsonl"}}
    run["accelerate_config"] = launch and str(RECIPE.parents[2] / f"accelerate_configs/{launch}.yaml")
    (folder / "run.yaml").write_text(json.dumps(run | settings))
    main(["plan", str(folder / "run.yaml"), "--gpu_memory", "80", "--json", *flags])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("launch", "gpus", "strategy"),
    [
        (None, 1, "ddp"),
        ("multi_gpu", 8, "ddp"),
        ("zero2", 8, "zero2"),
        ("zero3", 8, "zero3"),
        ("fsdp2", 8, "fsdp2"),
        ("zero3_offload", 8, "zero3_offload"),
    ],
)
def test_a_runs_file_is_planned_as_the_recipe_that_it_launches(
    plan, tmp_path, capsys, launch, gpus, strategy
):
    recipe = yaml.safe_load(RECIPE.read_text())
    sizing = ("use_peft", "lora_", "bf16", "max_length", "per_device_train", "activation_")
    training = {key: value for key, value in recipe.items() if key.startswith(sizing)}
    found = plan_of_run(tmp_path, capsys, launch=launch, training=training)
    sampler = {"sampler": found["sampler"]}
    assert (
        found == plan("--gpus", str(gpus), "--gpu_memory", "80", "--strategy", strategy, "--json") | sampler
    )


def test_a_runs_plan_follows_its_adapter_its_later_rounds_and_the_flags(tmp_path, capsys, caplog):
    def has_reference(**settings):
        return "reference" in plan_of_run(tmp_path, capsys, **settings)["parts_gib"]

    assert has_reference(rounds=2, training={"reward_mode": "martingale"})
    assert not has_reference(rounds=1, training={"reward_mode": "martingale"})
    assert not has_reference(rounds=2)  # The critic's reference is the round's start.
    assert not has_reference(rounds=2, training={"reward_mode": "projection"})
    adapter = LoraConfig(r=2, target_modules=["q_proj"], base_model_name_or_path=str(tmp_path / "model"))
    adapter.save_pretrained(tmp_path / "adapter")
    found = plan_of_run(tmp_path, capsys, "--gpus", "4", launch="zero2", adapter=str(tmp_path / "adapter"))
    assert (found["trained_parameters"], found["gpus"]) == (4 * 2 * (64 + 64), 4)
    assert "trains on 8 GPU(s)" in caplog.text
    with pytest.raises(SystemExit, match="1"):
        plan_of_run(tmp_path, capsys, "--set", "model=lab/other", adapter=str(tmp_path / "adapter"))
    assert "not on lab/other" in capsys.readouterr().err


def test_the_samplers_plan_has_a_real_models_weights_and_cache(tmp_path, capsys):
    engine = {"backend_options": {"engine_args": {"max_model_len": 50, "tensor_parallel_size": 2}}}
    found = plan_of_run(tmp_path, capsys, policy=engine)["sampler"]
    model = AutoModelForCausalLM.from_config(
        Qwen3Config.from_pretrained(tmp_path / "model"), dtype="bfloat16"
    )
    cache = model(torch.zeros(1, 50, dtype=torch.long), use_cache=True).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert found["cache_gib_per_sequence"] * 2**30 == held / 2
    assert found["weights_gib"] * 2**30 == sum(weight.nbytes for weight in model.parameters()) / 2
    engine["backend_options"]["engine_args"]["gpu_memory_utilization"] = 1e-9
    assert not plan_of_run(tmp_path, capsys, policy=engine)["fits"]


def test_what_a_file_leaves_open_is_asked_for(plan, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        plan("--gpu_memory", "80")
    assert "Add --gpus" in capsys.readouterr().err
    own = {"distributed_type": "DEEPSPEED", "num_processes": 2, "deepspeed_config": {"zero_stage": 1}}
    (tmp_path / "own.yaml").write_text(json.dumps(own))
    with pytest.raises(SystemExit, match="1"):
        plan_of_run(tmp_path, capsys, accelerate_config=str(tmp_path / "own.yaml"))
    assert "with --strategy" in capsys.readouterr().err


def test_sampling_in_place_needs_the_whole_model_on_each_gpu(tmp_path, capsys):
    def planned(*changes):
        Qwen3Config(**SMALL, head_dim=8, num_key_value_heads=8, vocab_size=10**8).save_pretrained(tmp_path)
        flags = [f"--set={change}" for change in (f"model_name_or_path={tmp_path}", *changes)]
        main(["plan", str(RECIPE.with_name("online.yaml")), "--gpus=8", "--gpu_memory=24", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    served, in_place = planned(), planned("use_vllm=false", "vllm_mode=colocate")
    assert "sampler" not in served["parts_gib"]
    assert in_place["total_gib"] > 2 * in_place["parameters"] / 2**30 > served["total_gib"]
    assert in_place["changes"][0]["change"] == "sample on a vLLM server"
    assert planned("num_generations=3")["tokens_per_pass"] == 3 * served["tokens_per_pass"]


def test_the_advised_changes_do_fit(plan):
    flags = "--gpus", "1", "--gpu_memory", "48"
    assert "It does not fit." in plan(*flags)
    *_, last = plan(*flags, "--json")["changes"]
    assert last["fits"]
    assert "load_in_4bit" in last["change"]
    followed = plan(*flags, "--json", per_device_train_batch_size=1, load_in_4bit=True)
    assert (followed["fits"], followed["total_gib"]) == (True, last["total_gib"])
    assert "larger GPUs" in plan("--gpus", "1", "--gpu_memory", "4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_alfa": 8}, "`lora_alfa` is not a setting. Did you mean `lora_alpha`?"),
        ({"load_in_4bit": True}, "ddp or zero2"),
        ({"lora_target_modules": ["q_prog"]}, "q_prog"),
        ({"max_length": "long"}, "max_length"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size"),
    ],
)
def test_a_bad_recipe_gets_one_message(plan, capsys, changes, message):
    with pytest.raises(SystemExit, match="1"):
        plan("--gpus", "8", "--gpu_memory", "80", "--strategy", "zero3", **changes)
    assert message in capsys.readouterr().err


def test_a_plan_needs_none_of_the_extras_that_it_plans_for(plan, monkeypatch):
    for package in ("bitsandbytes", "deepspeed"):
        monkeypatch.setitem(sys.modules, package, None)
    assert "It fits." in plan("--gpus", "8", "--gpu_memory", "80", "--strategy", "zero2", load_in_4bit=True)


def test_a_target_that_matches_no_module_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        plan_of_run(tmp_path, capsys, training={"use_peft": True, "lora_target_modules": ["q_proj", "v_prj"]})
    assert "'v_prj' matches no module" in capsys.readouterr().err
