import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from martingale_trl import MartingaleError
from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.experiments.plant import fine_tuning as plant
from martingale_trl.experiments.plant.config import FineTuning
from martingale_trl.experiments.plant.example_tokens import NO_LOSS, encode_examples
from martingale_trl.experiments.plant.examples import Example
from martingale_trl.experiments.plant.teachers import samples_of
from martingale_trl.experiments.plant.templated import templated_human
from martingale_trl.experiments.simulate.prompts import HumanPrompts
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer

THOUGHT = "<think>\nHm.\n</think>\n\nP = 0.9"
TALK = templated_human(
    samples_of(synthetic_questions(2, 0), 2),
    HumanPrompts(None, "{question}", "{message}", "Again."),
    None,
    2,
    0,
)
EXAMPLES = [Example(str(n), [{"role": "user", "content": "Rain" + "?" * n}], f"P = 0.{n}") for n in range(8)]
SETTINGS = FineTuning(
    lora_r=4,
    learning_rate=1e-2,
    per_device_train_batch_size=4,
    activation_checkpointing=False,
    dtype="float32",
    sft_options={"use_cpu": True},
)


def chat_with(template=None, **kwargs):
    """The tiny tokenizer, with a real model's template as TRL ships it."""
    tokenizer = tiny_tokenizer()
    if template:
        tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
        tokenizer.bos_token = "<|start|>"
    return ChatTokenizer(tokenizer, kwargs)


def learnt(chat, row):
    return chat.tokenizer.decode([label for label in row.labels if label != NO_LOSS])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("template", "kwargs", "target", "expected"),
    [
        (None, {}, "P = 0.9", "P = 0.9<|end|>\n"),
        (None, {}, "P = 0.9<|end|>", "P = 0.9<|end|>\n"),
        ("qwen3", {}, THOUGHT, f"{THOUGHT}<|im_end|>\n"),
        ("qwen3", {}, THOUGHT.removeprefix("<think>\n"), f"{THOUGHT}<|im_end|>\n"),
        ("qwen3", {"enable_thinking": False}, "<think>\n\n</think>\n\nP = 0.9", "P = 0.9<|im_end|>\n"),
        ("deepseek_r1_distill", {}, THOUGHT, "Hm.\n</think>\n\nP = 0.9<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", {}, "P = 0.9", "</think>\n\nP = 0.9<｜end▁of▁sentence｜>"),
    ],
)
def test_the_loss_covers_the_whole_target_after_the_prompt_that_sampling_uses(
    template, kwargs, target, expected
):
    chat, prompt = chat_with(template, **kwargs), [{"role": "user", "content": "Rain?\n---\nOr not?"}]
    [row] = encode_examples([Example("a", prompt[0]["content"], target)], chat, None).rows
    assert learnt(chat, row) == expected
    assert row.input_ids[: row.labels.count(NO_LOSS)] == chat.encode(prompt)


def test_rows_that_cannot_be_learnt_whole_are_dropped_and_counted():
    chat = chat_with("qwen3", enable_thinking=False)
    fits = Example("a", "Rain?", "P = 0.9")
    length = len(encode_examples([fits], chat, None).rows[0].input_ids)
    others = [
        replace(fits, target="P = 0.95"),
        replace(fits, target=THOUGHT),
        replace(fits, error="refusal: no"),
    ]
    encoded = encode_examples([fits, *others], chat, length)
    assert [learnt(chat, row) for row in encoded.rows] == ["P = 0.9<|im_end|>\n"]
    assert encoded.dropped_by_cause == {
        "target would be cut off at max_length": 1,
        "target has thinking, which the chat template turns off": 1,
        "refusal": 1,
    }
    with pytest.raises(MartingaleError, match=r"no example is left.*1 target would be cut off"):
        encode_examples([fits], chat, length - 1)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("<|start|>user\nRain?<|end|>\n", "through a chat template"),
        ([{"role": "assistant", "content": "x"}], "ends with"),
    ],
)
def test_a_prompt_that_would_be_templated_wrongly_is_refused(prompt, message):
    with pytest.raises(MartingaleError, match=message):
        encode_examples([Example("a", prompt, "P = 0.9")], chat_with(), None)


def test_a_conversation_in_one_row_has_the_loss_of_its_turns_apart():
    chat, network = chat_with(), tiny_model()

    def total_loss(rows):
        return sum(
            network(
                torch.tensor([row.input_ids]), labels=torch.tensor([row.labels]), num_items_in_batch=1
            ).loss
            for row in rows
        ).item()

    examples = TALK + TALK[:2]
    joined = encode_examples(examples, chat, None).rows
    apart = [encode_examples([example], chat, None).rows[0] for example in examples]
    assert (len(joined), len(apart)) == (5, 14)
    assert total_loss(joined) == pytest.approx(total_loss(apart), rel=1e-6)


def test_turns_stay_apart_where_the_template_strips_earlier_thinking():
    first = Example("a", [{"role": "user", "content": "Rain?"}], THOUGHT)
    history = [
        *first.prompt,
        {"role": "assistant", "content": THOUGHT},
        {"role": "user", "content": "Again."},
    ]
    chat = chat_with("qwen3")
    rows = encode_examples([first, Example("b", history, THOUGHT)], chat, None).rows
    assert [learnt(chat, row) for row in rows] == [f"{THOUGHT}<|im_end|>\n"] * 2


def test_it_trains_as_trl_does_on_prompts_and_completions_and_merges_without_change(
    model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path.parent)  # The adapter names its base from the working folder.
    counts = plant.fine_tune(model, EXAMPLES, tmp_path / "adapter", SETTINGS, seed=3)
    assert (counts["steps"], counts["target_tokens"]) == (4, 8 * len("P = 0.0") + 8 * 2)
    plant.merge_adapter(model, tmp_path / "adapter", tmp_path / "merged", "float32")
    rows = [
        {"prompt": e.prompt, "completion": [{"role": "assistant", "content": e.target}]} for e in EXAMPLES
    ]
    plain = {"use_cpu": True, "bf16": False, "learning_rate": 1e-2, "num_train_epochs": 2, "seed": 3}
    reference = SFTTrainer(
        model,
        SFTConfig(str(tmp_path / "trl"), per_device_train_batch_size=4, **plain),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=4, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    reference.train()
    ids = torch.arange(40)[None]
    expected = reference.model.eval()(ids).logits
    assert not torch.allclose(tiny_model()(ids).logits, expected, atol=0.1)
    for saved in (
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close(saved(ids).logits, expected, atol=1e-4, rtol=0)


def test_it_goes_on_from_the_last_whole_checkpoint(model, tmp_path, monkeypatch):
    settings = replace(SETTINGS, sft_options={"use_cpu": True, "save_steps": 2})
    plant.fine_tune(model, EXAMPLES, tmp_path, settings, 0)
    weights = tmp_path / "adapter_model.safetensors"
    whole, steps, step = weights.read_bytes(), [], SFTTrainer.training_step
    weights.unlink()
    (tmp_path / "checkpoint-4" / "trainer_state.json").write_text("{")
    monkeypatch.setattr(SFTTrainer, "training_step", lambda *args: steps.append(1) or step(*args))
    plant.fine_tune(model, EXAMPLES, tmp_path, settings, 0)
    assert (len(steps), weights.read_bytes()) == (2, whole)
    assert json.loads((tmp_path / "trainer_state.json").read_text())["global_step"] == 4


def test_a_diverged_run_saves_no_adapter(model, tmp_path):
    with pytest.raises(MartingaleError, match="diverged"):
        plant.fine_tune(model, EXAMPLES, tmp_path, replace(SETTINGS, learning_rate=1e30), 0)
    assert not (tmp_path / "adapter_model.safetensors").exists()
