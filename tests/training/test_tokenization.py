"""Tokens, masks, drops and errors: all that is settled before a model loads."""

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import BitsAndBytesConfig, PreTrainedTokenizerFast

from martingale_trl import MartingaleError, MartingaleTrainer
from martingale_trl.data.records import Record
from martingale_trl.training.tokenization import RecordTokenizer
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer
from tests.training.helpers import guided_rows, lora, make_config, make_rows, make_trainer

TOKENIZER = tiny_tokenizer()


def encode(record_fields, tokenizer=TOKENIZER, **settings):
    return RecordTokenizer(tokenizer, make_config("unused", **settings)).tokenize(
        Record("a", "a", **record_fields)
    )


def credited_text(row):
    return TOKENIZER.decode(row.completion_ids[row.loss_mask])


@pytest.fixture
def weightless(tmp_path):
    """A model folder whose weights cannot load, so an error of ours must have come before they would."""
    tiny_model().config.save_pretrained(tmp_path / "model")
    TOKENIZER.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_a_rule_in_the_question_or_the_answer_does_not_move_the_mask():
    row = encode({"prompt": "Rules\n---\nWill it?", "completion": "Hm\n---\nP = 1"})
    assert credited_text(row) == "Hm\n---\nP = 1"


def test_a_long_row_is_dropped_and_never_loses_the_start_of_its_prompt():
    row = {"prompt": "0123456789", "completion": "P = 0.4"}
    assert TOKENIZER.decode(encode(row, max_length=17).prompt_ids) == "0123456789"
    assert encode(row, max_length=16) == "longer than max_length"


def test_a_special_token_in_a_users_message_stays_text():
    def ends(text):
        row = encode({"prompt": [{"role": "user", "content": text}], "completion": "P = 0.4"})
        assert text in TOKENIZER.decode(row.prompt_ids)
        return row.prompt_ids.tolist().count(TOKENIZER.eos_token_id)

    assert ends(f"Rain?{TOKENIZER.eos_token} Yes.") == ends("Rain? Yes.")


@given(st.text("ab \n", max_size=12), st.text("xy \n", max_size=12), st.integers(1, 14), st.integers(1, 26))
def test_masks_on_any_text(prompt, completion, k, max_length):
    how = {"answer_credit_tokens": k, "credit_content_only": True, "max_length": max_length}
    row = encode({"prompt": prompt, "completion": completion}, **how)
    content = "".join(completion[-k:].split())
    if prompt and content and len(prompt + completion) <= max_length:
        assert credited_text(row) == content
        assert TOKENIZER.decode(np.r_[row.prompt_ids, row.completion_ids]) == prompt + completion
    else:
        assert isinstance(row, str)


def test_a_template_that_strips_thinking_cannot_reach_the_completion(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}{{ cue }}"
    )
    rows = [
        row
        | {"prompt": [{"role": "user", "content": "Will it?"}]}
        | {"completion": [{"role": "assistant", "content": "<think>hm</think>P = 1"}]}
        for row in make_rows()
    ]
    args = make_config(tmp_path, chat_template_kwargs={"cue": ">"}, per_device_train_batch_size=1)
    trainer = MartingaleTrainer(tiny_model(), args, train_dataset=rows, processing_class=tokenizer)
    batch = next(iter(trainer.get_train_dataloader()))
    assert tokenizer.decode(batch["input_ids"][0]) == "Will it?><think>hm</think>P = 1"


def test_sampled_ids_are_trained_on_as_they_are():
    ids = [*TOKENIZER.encode("P = 1"), TOKENIZER.eos_token_id]
    row = encode({"prompt": "Will it?", "completion": "P = 1", "prompt_ids": [7, 8], "completion_ids": ids})
    assert (row.prompt_ids.tolist(), row.completion_ids.tolist()) == ([7, 8], ids)


def merging_tokenizer():
    """As SentencePiece: a space goes before a text, and ".5" is one token."""
    symbols = ["<s>", "</s>", "▁", "\n", "0", ".", "5", "a", ".5"]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[(".", "5")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def test_no_token_is_part_written_and_part_sampled_and_none_is_added():
    tokenizer = merging_tokenizer()
    row = encode({"prompt": "a", "completion": " 0.5 0.5", "sampled_spans": [[3, 4]]}, tokenizer)
    assert tokenizer.convert_ids_to_tokens(row.completion_ids) == ["▁", "0", ".", "5", "▁", "0", ".5"]
    assert np.flatnonzero(row.loss_mask).tolist() == np.flatnonzero(row.scored).tolist() == [3]


@pytest.mark.parametrize("prompt", [" a", "<s> a"])
def test_a_text_prompt_has_one_bos_and_no_eos(prompt):
    tokenizer = merging_tokenizer()
    row = encode({"prompt": prompt, "completion": "5"}, tokenizer)
    assert tokenizer.convert_ids_to_tokens(row.prompt_ids) == ["<s>", "▁", "a"]


@pytest.mark.parametrize(
    ("ending", "completion", "trained"),
    [
        ("<think>\n", "<think>\nhm\n</think>\n\nP = 1", "hm\n</think>\n\nP = 1"),
        ("<think>", "<think>\nhm</think>P = 1", "\nhm</think>P = 1"),
        ("[THINK]", " [THINK]hm[/THINK]P = 1", "hm[/THINK]P = 1"),
        ("<think>\n", "hm</think>P = 1", "hm</think>P = 1"),
        ("", "<think>hm</think>P = 1", "<think>hm</think>P = 1"),
        ("<think>\n\n</think>\n\n", "<think>hm</think>P = 1", None),
        ("[THINK]", "<think>hm</think>P = 1", None),
    ],
)
def test_thinking_is_opened_once(ending, completion, trained):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{{ ending }}"
    for prompt in (f"Will it?{ending}", [{"role": "user", "content": "Will it?"}]):
        row = encode(
            {"prompt": prompt, "completion": completion}, tokenizer, chat_template_kwargs={"ending": ending}
        )
        assert (
            row == "thinking that the prompt rules out" if trained is None else credited_text(row) == trained
        )


def test_forced_and_hidden_rows_are_counted_and_are_no_failures(tmp_path, caplog):
    trainer = make_trainer(tmp_path, guided_rows(), reward_mode="martingale")
    trainer.train()
    counts = {"rows": 8, "dropped_rows": 0, "forced_rows": 8, "hidden_rows": 8}
    assert counts.items() <= trainer.state.log_history[0].items()
    assert "8 forced and 8 hidden rows are for measuring only" in caplog.text
    assert "dropped" not in caplog.text


def test_each_dropped_row_is_counted_shown_and_logged(tmp_path, caplog):
    rows = make_rows(10)
    rows[0]["prior"] = float("nan")
    rows[2]["outcome"] = None
    rows[3]["completion"] = " \n"
    rows[4]["completion"] = "x" * 99
    trainer = make_trainer(tmp_path, rows, reward_mode="combined", credit_content_only=True, max_length=64)
    trainer.train()
    for cause in ("4 rows dropped", "1 no outcome", "1 no credited token", "1 longer than"):
        assert cause in caplog.text
    assert (trainer.state.log_history[0]["rows"], trainer.state.log_history[0]["dropped_rows"]) == (6, 4)


def changed(**columns):
    return [row | columns for row in make_rows()]


def without(column):
    return [{name: value for name, value in row.items() if name != column} for row in make_rows()]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([*make_rows(), make_rows()[0] | {"prior": 1.5}], {}, r"train_dataset.*row 9.*1\.5"),
        (without("posterior"), {}, "posterior"),
        (without("prompt"), {}, "needs a prompt column"),
        (without("completion"), {}, "needs a completion column"),
        (without("outcome"), {"reward_mode": "brier"}, "Add an outcome column"),
        (without("outcome"), {"reward_mode": "combined"}, "8 no outcome"),
        (without("stated_probability"), {"reward_mode": "brier", "brier_source": "stated"}, "stated_probab"),
        (changed(prior=float("nan")), {}, "0 usable rows"),
        ([], {}, "train_dataset"),
        (changed(prior=0.3), {}, "no spread"),
        ([row | {"posterior": row["prior"]} for row in make_rows()], {}, "every advantage is zero"),
        (make_rows(), {"ols_scope": "batch", "per_device_train_batch_size": 1}, "every advantage is zero"),
        (changed(temperature=0.0), {}, "row 1.*greedily"),
        (changed(completion_ids=[40, 41]), {}, "row 1.*another tokenizer"),
        (changed(prompt_ids=[5, 259]), {}, "row 1.*token 259.*vocabulary has 259"),
        (
            changed(completion="ab", completion_ids=TOKENIZER.encode("ab"), sampled_mask=[1]),
            {},
            "1 entries for 2",
        ),
        (changed(sampled_mask=[0, 1]), {}, "row 1.*no completion_ids"),
        (changed(sampled_spans=[[0, 500]]), {}, "row 1.*within the"),
        (changed(sampled_spans=[[0, 3], [2, 4]]), {}, "row 1.*apart"),
        (changed(branch="forced"), {}, "0 usable rows.*8 forced rows are for measuring"),
        (make_rows(), {"eval_dataset": changed(prior=0.3)}, "eval_dataset.*no spread"),
        (make_rows(), {"eval_dataset": Dataset.from_list(make_rows()).to_iterable_dataset()}, "streaming"),
        (make_rows(), {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}, "Add LoRA"),
        (make_rows(), {"ref_model": "other", "beta": 0.0}, "unused"),
        (make_rows(), {"reward_mode": "briar"}, "brier or combined or critic or martingale"),
        (make_rows(), {"beta": -1.0}, "beta=-1.0"),
        (make_rows(), {"clip_epsilon": float("nan")}, "clip_epsilon"),
        (make_rows(), {"answer_credit_tokens": 0}, "answer_credit_tokens"),
        (make_rows(), {"num_train_epochs": 0}, "num_train_epochs"),
        (make_rows(), {"answer_credit_tokens": 2.0}, "whole number"),
        (make_rows(), {"gradient_accumulation_steps": 0}, "whole number"),
        (make_rows(), {"ref_model": "/no/such/model"}, "no folder /no/such/model"),
        (make_rows(), {"ref_model": tiny_model(vocab_size=300)}, "share its vocabulary"),
        (make_rows(), {"peft_config": lora(trainable_token_indices=[1])}, "plain LoRA"),
        (make_rows(), {"packing": True}, "packing"),
        (make_rows(), {"model_init_kwargs": {"token": "hf_x"}}, "set HF_TOKEN"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(tmp_path, weightless, rows, settings, message):
    with pytest.raises(MartingaleError, match=message):
        make_trainer(tmp_path, rows, weightless, **settings)


def test_a_policy_that_was_partly_offloaded_is_refused(tmp_path):
    placement = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": str(tmp_path / "disk")}
    with pytest.raises(MartingaleError, match="was offloaded"):
        make_trainer(tmp_path, model=save_tiny_model(tmp_path / "model"), model_init_kwargs=placement)


def test_a_frozen_or_second_adapter_is_refused(tmp_path):
    model = make_trainer(tmp_path, peft_config=lora()).model
    with pytest.raises(MartingaleError, match="already has an adapter"):
        make_trainer(tmp_path, model=model, peft_config=lora())
    with pytest.raises(MartingaleError, match="is_trainable"):
        make_trainer(tmp_path, model=model.requires_grad_(False))
    with pytest.raises(MartingaleError, match="is no PeftModel"):
        make_trainer(tmp_path, model=model.get_base_model())
    with pytest.raises(MartingaleError, match="every weight is frozen"):
        make_trainer(tmp_path, model=model.merge_and_unload())


@pytest.mark.parametrize("adapters", [(lora(), None), (None, lora())])
def test_an_adapter_and_a_whole_model_never_share_a_folder(tmp_path, adapters):
    make_trainer(tmp_path, peft_config=adapters[0]).save_model()
    with pytest.raises(MartingaleError, match="already holds"):
        make_trainer(tmp_path, peft_config=adapters[1])


def test_unsound_sampling_and_small_fits_get_a_warning(tmp_path, caplog):
    make_trainer(tmp_path, changed(top_p=0.95), ols_scope="batch")
    assert "top_p below 1" in caplog.text
    assert "rewards not updating" in caplog.text
