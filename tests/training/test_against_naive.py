"""Loss and gradients against the full-logits version in naive.py."""

import copy

import pytest
import torch
from peft import get_peft_model
from transformers import LlamaForCausalLM

from martingale_trl.training.packing import PACKABLE_MODEL_TYPES
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training import naive
from tests.training.helpers import (
    guided_rows,
    largest_gap,
    lora,
    make_rows,
    make_trainer,
    nudge,
    trained_weights,
)

MODES = {
    "A": {"reward_scale": 50},
    "A-information": {"info_coef": 1.0, "scale_rewards": "std"},
    "B": {"reward_mode": "brier"},
    "B-stated": {"reward_mode": "brier", "brier_source": "stated"},
    "C": {"reward_mode": "combined", "combined_weight": 0.3},
}
MASKS = {
    "whole": {},
    "last-k": {"answer_credit_tokens": 6},
    "content": {"credit_content_only": True},
    "last-k-content": {"answer_credit_tokens": 6, "credit_content_only": True},
}
OPTIONS = {
    "ppo": {"clip_epsilon": 0.02},
    "ppo-sum": {"clip_epsilon": 0.2, "logprob_reduction": "sum", "answer_credit_tokens": 3},
    "sum": {"logprob_reduction": "sum", "reward_scale": 0.1},
    "no-kl": {"beta": 0.0, "answer_credit_tokens": 4},
    "kl-start": {"kl_reference": "start", "beta": 2.0, "clip_epsilon": 0.02},
    "kl-credited": {"kl_scope": "credited", "beta": 2.0, "answer_credit_tokens": 4},
    "temperature": {"temperature": 0.6},
    "checkpointing": {"activation_checkpointing": True},
    "shared-prompts": {"share_prompts": True, "activation_checkpointing": True},
    "chunk-of-one": {"vocab_chunk_size": 1},
}


def assert_matches_naive(folder, model, adapter, rows=None, **settings):
    """Base, start and policy all differ, so a term that used the wrong one would show."""
    rows = rows or make_rows(prompts=3)
    model = model.to("cpu" if settings.get("use_cpu", True) else "cuda")
    base = copy.deepcopy(model).eval()
    model = get_peft_model(model, adapter) if adapter else model
    nudge(model, seed=1)
    start, policy = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    from_start = settings.get("kl_reference") == "start" or settings.get("beta") == 0
    ref_model = None if adapter or from_start else copy.deepcopy(base)

    # A first step of size 0 lets the trainer meet the starting policy. Then both policies move alike.
    trainer = make_trainer(folder, rows, model, ref_model=ref_model, learning_rate=0.0, **settings)
    trainer.train()
    nudge(trainer.model, seed=2)
    nudge(policy, seed=2)
    assert largest_gap(trained_weights(trainer.model), trained_weights(policy)) == 0
    (batch,) = trainer.get_train_dataloader()
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()

    rows = [row for row in rows if row.get("branch", "own") == "own"]
    advantages = naive.advantages(rows, **settings)
    reference = start if from_start else base
    expected = naive.loss(policy, start, reference, tiny_tokenizer(), rows, advantages, **settings)
    expected.backward()

    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    ours, theirs = (
        {name: w.grad for name, w in m.named_parameters() if w.grad is not None}
        for m in (trainer.model, policy)
    )
    assert largest_gap(ours, theirs) < 1e-5
    assert max(grad.abs().max() for grad in theirs.values()) > 1e-3
    return trainer


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_every_mode_and_mask(tmp_path, model_type, tied, mode, mask):
    for adapter in (lora(), None):
        assert_matches_naive(tmp_path, tiny_model(model_type, tied), adapter, **MODES[mode], **MASKS[mask])


@pytest.mark.parametrize(
    "option",
    [{"beta": 0}, {"beta": 0.5, "temperature": 0.8}, {"beta": 0, "reward_scale": 0.5, "share_prompts": True}],
    ids=["plain", "kl", "damped"],
)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_the_projection(tmp_path, model_type, tied, option):
    updates = [0.1, -0.1, 0.05, 0.0, -0.08, 0.12, -0.02, 0.04]
    rows = [
        row | {"posterior": row["prior"] + update, "question_id": str(number)}
        for number, (row, update) in enumerate(zip(make_rows(prompts=3), updates, strict=True))
    ]
    plain = {"projection_degree": 1, "projection_guards": False, "projection_shrink": False}
    for adapter in (lora(), None):
        model = tiny_model(model_type, tied)
        assert_matches_naive(tmp_path, model, adapter, rows, reward_mode="projection", **plain, **option)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("use_lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(("model_type", "tied"), [("qwen3", False), ("llama", True)])
def test_every_loss_option(tmp_path, model_type, tied, use_lora, option):
    adapter = lora() if use_lora else None
    trainer = assert_matches_naive(
        tmp_path, tiny_model(model_type, tied), adapter, reward_mode="combined", **OPTIONS[option]
    )
    if option == "ppo":
        assert 0 < trainer.evaluate(trainer.train_dataset)["eval_clip_ratio"] < 1


@pytest.mark.parametrize("use_lora", [True, False], ids=["lora", "full"])
def test_each_row_uses_its_own_sampling_temperature(tmp_path, use_lora):
    rows = [row | {"temperature": 0.6 + 0.3 * (i % 3)} for i, row in enumerate(make_rows())]
    assert_matches_naive(tmp_path, tiny_model(), lora() if use_lora else None, rows, reward_mode="brier")


@pytest.mark.parametrize(
    "option",
    [
        {"reward_mode": "martingale", "reward_scale": 50, "beta": 2.0},
        {"reward_mode": "combined", "answer_credit_tokens": 3, "beta": 2.0},
        {"reward_mode": "brier", "answer_credit_tokens": 3, "kl_scope": "credited", "clip_epsilon": 0.02},
        {"reward_mode": "projection", "beta": 0.5}
        | {"projection_degree": 1, "projection_guards": False, "projection_shrink": False},
    ],
    ids=["kl", "last-k", "ppo", "projection"],
)
@pytest.mark.parametrize("with_ids", [True, False], ids=["ids", "text"])
def test_guided_records_train_on_the_sampled_tokens_of_own_rows(tmp_path, with_ids, option):
    assert_matches_naive(tmp_path, tiny_model(), lora(), guided_rows(with_ids), **option)


def test_conversational_prompts_get_the_chat_template(tmp_path):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in make_rows()]
    assert_matches_naive(tmp_path, tiny_model(), lora(), rows, reward_mode="brier")


def test_an_adapter_that_also_trains_the_head(tmp_path):
    assert_matches_naive(tmp_path, tiny_model(), lora(modules_to_save=["lm_head"]), reward_mode="brier")


@pytest.mark.parametrize("model_type", PACKABLE_MODEL_TYPES)
def test_every_packed_architecture(tmp_path, model_type):
    moe = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny_model(model_type, sliding_window=None, **(moe if "moe" in model_type else {}))
    adapter = lora(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    assert_matches_naive(tmp_path, model, adapter, reward_mode="brier", share_prompts=True)
    assert model.config._attn_implementation == "martingale_sdpa"


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, "sliding_window": 5}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.5}),
        ("phi", {}),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32, "logits_soft_cap": 2.0}),
    ],
)
def test_padded_architectures_and_their_logit_transforms(tmp_path, model_type, config):
    model, adapter = tiny_model(model_type, **config), lora(target_modules=["q_proj", "v_proj"])
    assert_matches_naive(tmp_path, model, adapter, reward_mode="combined", pad_to_multiple_of=16)
    assert model.config._attn_implementation != "martingale_sdpa"


def test_logits_that_no_scale_or_cap_describes_are_left_to_the_model(tmp_path, caplog):
    class Bent(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits + output.logits.sin()
            return output

    rows = [row | {"temperature": 0.6 + 0.3 * (i % 3)} for i, row in enumerate(make_rows())]
    assert_matches_naive(tmp_path, Bent(tiny_model("llama").config), None, rows, reward_mode="combined")
    assert "Bent makes its logits in a way of its own" in caplog.text


def test_the_model_generates_as_before_once_the_trainer_has_it(tmp_path):
    ids = torch.tensor([[0, 0, 9, 8, 7], [5, 6, 7, 8, 9]])
    how = {"attention_mask": ids > 0, "max_new_tokens": 8, "do_sample": False}
    assert torch.equal(make_trainer(tmp_path).model.generate(ids, **how), tiny_model().generate(ids, **how))


@pytest.mark.gpu
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("use_lora", [True, False], ids=["lora", "full"])
def test_every_loss_option_on_a_gpu(tmp_path, use_lora, option):
    settings = {"reward_mode": "combined", "use_cpu": False, "bf16": False, "tf32": False}
    assert_matches_naive(tmp_path, tiny_model(), lora() if use_lora else None, **settings, **OPTIONS[option])
