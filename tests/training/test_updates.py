"""What a whole run does to the weights."""

import copy
import json
import weakref

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from transformers import TrainerCallback

from martingale_trl import MartingaleError
from martingale_trl.training import reference as reference_module
from martingale_trl.training.models import base_of
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer
from tests.training import naive
from tests.training.helpers import (
    largest_gap,
    lora,
    make_rows,
    make_trainer,
    nudge,
    trained_weights,
    weights_after,
)

EVERYTHING_ON = {"reward_mode": "combined", "clip_epsilon": 0.05, "beta": 1.0}
both_ways = pytest.mark.parametrize("use_lora", [True, False], ids=["lora", "full"])


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@both_ways
@pytest.mark.parametrize("ols_scope", ["round", "batch"])
def test_accumulation_gives_the_large_batchs_update(tmp_path, use_lora, ols_scope):
    def run(batch, accumulation, **changes):
        return weights_after(
            tmp_path,
            make_rows(19),
            peft_config=lora() if use_lora else None,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=accumulation,
            **EVERYTHING_ON | {"ols_scope": ols_scope, "num_train_epochs": 2} | changes,
        )

    whole = run(8, 1)
    assert largest_gap(whole, run(2, 4)) < 1e-6
    assert largest_gap(whole, run(2, 1)) > 1e-3


@pytest.mark.parametrize("ols_scope", ["round", "batch"])
def test_three_steps_match_a_naive_loop(tmp_path, ols_scope):
    rows, settings = make_rows(11), EVERYTHING_ON | {"scale_rewards": "std"}
    found = weights_after(
        tmp_path,
        rows,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        ols_scope=ols_scope,
        **settings,
    )
    policy, start = tiny_model(), tiny_model()
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    for step in (slice(0, 4), slice(4, 8), slice(8, 11)):
        whole_round = naive.advantages(rows, **settings)[step]
        advantages = naive.advantages(rows[step], **settings) if ols_scope == "batch" else whole_round
        naive.loss(policy, start, start, tiny_tokenizer(), rows[step], advantages, **settings).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert largest_gap(found, trained_weights(policy)) < 1e-5


@pytest.mark.parametrize("step", [2, 3, 4], ids=["first-epoch", "between-epochs", "second-epoch"])
@pytest.mark.parametrize("kind", ["new-adapter", "old-adapter", "full"])
def test_a_resumed_run_ends_with_the_unbroken_runs_weights(tmp_path, kind, step):
    def trainer(folder):
        model = tiny_model()
        if kind == "old-adapter":
            model = get_peft_model(model, lora(lora_dropout=0.1))
            nudge(model, seed=1)
        return make_trainer(
            tmp_path / folder,
            make_rows(11),
            model,
            peft_config=lora(lora_dropout=0.1) if kind == "new-adapter" else None,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            optim="adamw_torch",
            learning_rate=1e-2,
            lr_scheduler_type="linear",
            save_strategy="steps",
            save_steps=1,
            **EVERYTHING_ON,
        )

    unbroken = trainer("unbroken")
    unbroken.train()
    resumed = trainer("resumed")
    resumed.train(resume_from_checkpoint=tmp_path / "unbroken" / f"checkpoint-{step}")
    assert largest_gap(trained_weights(unbroken.model), trained_weights(resumed.model)) < 1e-6
    assert logged(resumed, "kl") == pytest.approx(logged(unbroken, "kl"), abs=1e-6)
    assert logged(resumed, "num_tokens") == logged(unbroken, "num_tokens")


@both_ways
def test_resuming_passes_over_a_half_saved_checkpoint_and_may_add_steps(tmp_path, use_lora):
    def trainer(folder, steps):
        how = {
            "per_device_train_batch_size": 2,
            "save_strategy": "steps",
            "save_steps": 1,
            "max_steps": steps,
        }
        return make_trainer(folder, peft_config=lora() if use_lora else None, **how, **EVERYTHING_ON)

    trainer(tmp_path, 2).train()
    (tmp_path / "checkpoint-2" / "trainer_state.json").write_text('{"global_st')
    with pytest.raises(MartingaleError, match="partly saved"):
        trainer(tmp_path, 4).train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    resumed = trainer(tmp_path, 4)
    resumed.train(resume_from_checkpoint="true")
    unbroken = trainer(tmp_path / "unbroken", 4)
    unbroken.train()
    assert largest_gap(trained_weights(unbroken.model), trained_weights(resumed.model)) < 1e-6


@pytest.mark.parametrize("init", [True, "pissa"])
def test_a_fresh_adapter_starts_at_kl_0_and_ratio_1_under_shuffling(tmp_path, init):
    trainer = make_trainer(
        tmp_path,
        make_rows(24),
        peft_config=lora(lora_dropout=0.3, init_lora_weights=init),
        disable_dropout=True,
        per_device_train_batch_size=4,
        **EVERYTHING_ON,
    )
    trainer.train()
    assert logged(trainer, "kl")[0] == 0
    assert logged(trainer, "ratio")[0] == 1
    assert logged(trainer, "kl")[-1] > 1e-6


def test_every_row_meets_its_own_reference_in_every_reshuffled_epoch(tmp_path):
    how = {"learning_rate": 0.0, "num_train_epochs": 3, "per_device_train_batch_size": 3}
    trainer = make_trainer(tmp_path, make_rows(12), **how, **EVERYTHING_ON)
    trainer.train()
    assert logged(trainer, "kl") == pytest.approx([0] * 12, abs=1e-9)
    assert logged(trainer, "ratio") == pytest.approx([1] * 12, abs=1e-5)
    assert logged(trainer, "logps")[:4] != pytest.approx(logged(trainer, "logps")[4:8])


def test_kl_to_base_counts_earlier_rounds_and_kl_to_start_does_not(tmp_path):
    model = get_peft_model(tiny_model(), lora())
    nudge(model, seed=1, size=0.1)
    found = {}
    for reference in ("base", "start"):
        trainer = make_trainer(tmp_path, model=copy.deepcopy(model), kl_reference=reference)
        trainer.train()
        (found[reference],) = logged(trainer, "kl")
    per_token = naive.loss(model, model, tiny_model(), tiny_tokenizer(), make_rows(), [0] * 8, beta=1)
    assert found == pytest.approx({"base": per_token.item(), "start": 0}, abs=1e-6)
    assert found["base"] > 0.01


def test_training_raises_the_log_probs_of_rows_that_go_against_the_bias(tmp_path):
    rows = make_rows(16)
    trainer = make_trainer(tmp_path, rows, scale_rewards="std", num_train_epochs=3)

    def logps():
        return [naive.token_logps(trainer.model, tiny_tokenizer(), row)[0].mean().item() for row in rows]

    before = logps()
    trainer.train()
    gains = torch.tensor(logps()) - torch.tensor(before)
    assert torch.corrcoef(torch.stack([gains, torch.tensor(naive.advantages(rows))]))[0, 1] > 0.5


def test_a_saved_adapter_loads_plainly_and_trains_on_by_its_folder(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    first = make_trainer(tmp_path / "one", model=base, peft_config=lora(), reward_mode="brier")
    first.train()
    first.save_model()
    loaded = PeftModel.from_pretrained(tiny_model(), tmp_path / "one", is_trainable=True)
    assert largest_gap(trained_weights(loaded), trained_weights(first.model)) == 0

    by_folder = weights_after(tmp_path, model=str(tmp_path / "one"), reward_mode="brier")
    assert largest_gap(by_folder, weights_after(tmp_path, model=loaded, reward_mode="brier")) < 1e-7
    assert largest_gap(by_folder, trained_weights(first.model)) > 1e-4
    assert not [path for path in (tmp_path / "one").iterdir() if b"why why" in path.read_bytes()]


@both_ways
def test_evaluation_is_the_mean_over_rows_against_the_starting_policy(tmp_path, use_lora):
    rows = make_rows(7, seed=5)
    trainer = make_trainer(
        tmp_path,
        peft_config=lora() if use_lora else None,
        eval_dataset={"held": Dataset.from_list(rows)},
        eval_strategy="epoch",
        per_device_eval_batch_size=3,
        **EVERYTHING_ON,
    )
    trainer.train()
    advantages, start = naive.advantages(rows, **EVERYTHING_ON), tiny_model()
    expected = naive.loss(trainer.model, start, start, tiny_tokenizer(), rows, advantages, **EVERYTHING_ON)
    assert logged(trainer, "eval_held_loss") == pytest.approx([expected.item()], abs=1e-5)
    assert logged(trainer, "eval_held_rows") == [7]

    late = trainer.evaluate(make_rows(5, seed=9))
    assert "eval_logps" in late
    assert ("eval_loss" in late) == use_lora, "without an adapter, the starting policy is gone by now"


@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, broken):
    class Sabotage(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 2 and broken == "loss":
                model.lm_head.weight.data[5] = torch.inf

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.lm_head.weight.grad[5] = torch.nan

    how = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    with pytest.raises(MartingaleError, match=r"not finite.*checkpoint-2"):
        make_trainer(tmp_path, callbacks=[Sabotage()], **how).train()
    (kept,) = tmp_path.glob("checkpoint-*")
    assert json.loads((kept / "trainer_state.json").read_text())["global_step"] == 2
    assert all(weight.isfinite().all() for weight in tiny_model().from_pretrained(kept).parameters())


@pytest.mark.parametrize("use_cpu", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_bf16_keeps_trained_weights_in_fp32_and_stays_near_the_fp32_update(tmp_path, use_cpu):
    base, how = save_tiny_model(tmp_path / "base"), {"reward_mode": "combined", "use_cpu": use_cpu}
    updates = []
    for bf16 in (False, True):
        trainer = make_trainer(tmp_path, model=base, peft_config=lora(), bf16=bf16, **how)
        start = trained_weights(trainer.model)
        trainer.train()
        updates.append(
            torch.cat([(w - start[n]).flatten() for n, w in trained_weights(trainer.model).items()])
        )
    assert {(w.requires_grad, w.dtype) for w in trainer.model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert (updates[1] - updates[0]).norm() < 0.05 * updates[0].norm()
    assert make_trainer(tmp_path, model=base, bf16=True).model.dtype == torch.float32


@pytest.fixture
def repacking_cpu(monkeypatch):
    """On any CPU, bitsandbytes repacks 4-bit layers in eval mode as it does on one with bf16."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)


def test_a_four_bit_model_that_was_repacked_for_inference_is_refused(tmp_path, repacking_cpu):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    base = save_tiny_model(tmp_path / "base", hidden_size=64, head_dim=16, intermediate_size=128)
    quantization = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization, device_map="cpu")
    model.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(MartingaleError, match="Load it again"):
        make_trainer(tmp_path, model=model, peft_config=lora())


def test_qlora_matches_the_naive_loss_on_the_same_quantized_weights(tmp_path, repacking_cpu):
    from transformers import BitsAndBytesConfig

    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = save_tiny_model(tmp_path / "base", hidden_size=64, head_dim=16, intermediate_size=128)
    how = {"model": base, "quantization_config": quantization, "reward_mode": "combined"}
    trainer = make_trainer(tmp_path, peft_config=lora(), **how)
    policy, reference = (make_trainer(tmp_path, peft_config=lora(), **how).model.train() for _ in range(2))
    assert any(type(weight).__name__ == "Params4bit" for weight in trainer.model.parameters())
    for model in (trainer.model, policy):
        nudge(model, seed=1, size=0.1)
    trainer.train()
    rows = make_rows()
    advantages = naive.advantages(rows, reward_mode="combined")
    naive.loss(policy, policy, reference, tiny_tokenizer(), rows, advantages).backward()
    torch.optim.SGD([w for w in policy.parameters() if w.requires_grad], lr=0.1).step()
    assert logged(trainer, "kl")[0] > 0.01
    assert largest_gap(trained_weights(trainer.model), trained_weights(policy)) < 1e-5


def test_a_later_round_of_qlora_starts_from_the_exact_adapter(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    how = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "bf16": True}
    first = make_trainer(
        tmp_path / "one", model=save_tiny_model(tmp_path / "base"), peft_config=lora(), **how
    )
    nudge(first.model, seed=1)
    first.save_model()
    second = make_trainer(tmp_path / "two", model=str(tmp_path / "one"), **how)
    assert largest_gap(trained_weights(first.model), trained_weights(second.model)) == 0


def test_adapter_weights_that_the_user_froze_stay_frozen(tmp_path):
    model = get_peft_model(tiny_model(), lora())
    for name, weight in model.named_parameters():
        weight.requires_grad = "lora_B" in name
    before = trained_weights(model)
    assert weights_after(tmp_path, model=model).keys() == before.keys()


def test_a_copy_of_the_trainers_model_keeps_its_own_weights(tmp_path):
    trainer, ids = make_trainer(tmp_path, reward_mode="combined"), torch.tensor([[5, 6, 7]])
    before = copy.deepcopy(trainer.model)
    trainer.train()
    assert torch.equal(before(ids).logits, tiny_model()(ids).logits)
    assert not torch.equal(before(ids).logits, trainer.model(ids).logits)


def test_a_named_reference_is_gone_before_the_first_update(tmp_path, monkeypatch):
    loaded, alive, load = [], [], reference_module.load_model

    def watched_load(*args, **kwargs):
        loaded.append(weakref.ref(model := load(*args, **kwargs)))
        return model

    class Look(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            alive.extend(model() is not None for model in loaded)

    monkeypatch.setattr(reference_module, "load_model", watched_load)
    make_trainer(tmp_path, ref_model=save_tiny_model(tmp_path / "ref", seed=1), callbacks=[Look()]).train()
    assert alive == [False]


def test_a_reference_with_an_offloaded_head_gives_the_same_update(tmp_path):
    folder = save_tiny_model(tmp_path / "ref", seed=1)
    placement = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path / "disk"}
    offloaded = weights_after(tmp_path, ref_model=tiny_model().from_pretrained(folder, **placement))
    assert largest_gap(offloaded, weights_after(tmp_path, ref_model=folder)) < 1e-7


def test_an_adapter_remembers_the_pinned_revision_of_its_base(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    make_trainer(
        tmp_path / "out", model=base, peft_config=lora(), model_init_kwargs={"revision": "v7"}
    ).save_model()
    assert base_of(str(tmp_path / "out")) == (base, {"revision": "v7"})
