"""The guided read-out, against plain forward passes over whole sequences."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from martingale_trl.backends.backend import Answer, Request, SamplingSettings, wanted_among_likeliest
from martingale_trl.backends.call_log import CallLog
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.record_files import read_records, write_records
from martingale_trl.data.records import GUIDED_BRANCHES, Question
from martingale_trl.data.thinking import KNOWN_MARKS
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.turns import _slot
from martingale_trl.errors import MartingaleError
from tests.backends.test_transformers_backend import MODELS
from tests.tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

QUESTIONS = [
    Question("a", "Rain?", outcome=1),
    Question("b", "Which is larger?", background="Two cities.", options=("Rome", "Oslo"), outcome=0),
]
SETTINGS = SamplingSettings(temperature=0.8, top_p=1, max_new_tokens=6)


def tokenizer_with(extra, template=CHAT_TEMPLATE, special=()):
    """One token a byte, and one for each two-character string in `extra`."""
    symbols = ["<|pad|>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *extra]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, merges=[tuple(s) for s in extra]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*symbols[:3], *special])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|end|>", chat_template=template
    )


def numerate_model(tokenizer, favoured=None, **settings):
    """A random model that leans to digits, or to the tokens that `favoured` gives a bonus."""
    model = tiny_model(vocab_size=len(tokenizer), **settings).eval()
    bonus = torch.zeros(len(tokenizer))
    for text, token in tokenizer.get_vocab().items():
        bonus[token] = (favoured or {}).get(text, 2.5 * bool(re.fullmatch("[0-9]+", text)))
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + bonus)
    return model


def guided(model, tokenizer, questions=QUESTIONS, settings=SETTINGS, batch_size=5, log=None, **options):
    backend = TransformersBackend(model, tokenizer=tokenizer, batch_size=batch_size)
    reading = ReadoutSettings(**{"branches": GUIDED_BRANCHES} | options)
    return elicit(questions, backend, MeasureSettings(settings, reading=reading), log=log)


def enumerated_moments(model, tokenizer, ids, temperature):
    """Over every way to spell up to three digits, with one full forward pass for each length."""
    numbers = {i: text for text, i in tokenizer.get_vocab().items() if re.fullmatch("[0-9]+", text)}
    chances, going = {}, [([], "", 1.0)]
    while going:
        with torch.no_grad():
            logits = model(torch.tensor([ids + more for more, _, _ in going]), logits_to_keep=1).logits[:, -1]
        longer = []
        for (more, text, chance), row in zip(going, (logits / temperature).softmax(-1).tolist(), strict=True):
            if text:
                chances[text] = chances.get(text, 0) + chance * (1 - sum(row[i] for i in numbers))
            longer += [([*more, i], text + digits, chance * row[i]) for i, digits in numbers.items()]
        for _, text, chance in longer:
            if len(text) >= 3:
                chances[text] = chances.get(text, 0) + chance
        going = [each for each in longer if len(each[1]) < 3]
    values, weights = np.array([float(f"0.{text}") for text in chances]), np.array([*chances.values()])
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights), weights.sum()


def slot_places(record, tokenizer):
    """How many of the completion's tokens come before each slot."""
    texts = [tokenizer.decode(record.completion_ids[:n]) for n in range(len(record.completion_ids))]
    return [n for n, text in enumerate(texts) if re.search(r"estimate: P\(\w+\) = 0\.\Z", text)]


@pytest.mark.parametrize("extra", [[], [f"{n:02}" for n in range(0, 100, 3)]], ids=["one digit", "several"])
def test_a_slots_moments_equal_those_of_brute_force_enumeration(extra):
    tokenizer = tokenizer_with(extra)
    model = numerate_model(tokenizer)
    for record in guided(model, tokenizer, QUESTIONS[:1], branches=["own"]):
        (mean, variance, mass), (final, _, final_mass) = (
            enumerated_moments(model, tokenizer, record.prompt_ids + record.completion_ids[:place], 0.8)
            for place in slot_places(record, tokenizer)
        )
        if record.swapped:
            mean, final = 1 - mean, 1 - final
        assert (record.prior_mean, record.posterior_mean) == pytest.approx((mean, final), abs=0.005)
        assert record.prior_variance == pytest.approx(variance, abs=0.002)
        assert record.number_mass == pytest.approx(min(mass, final_mass), abs=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_so_do_those_of_real_models(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        AutoTokenizer.from_pretrained(name),
    )
    tokenizer.chat_template = "Rain?\n"  # Short, since the enumeration shares nothing.
    [record] = guided(model, tokenizer, QUESTIONS[:1], branches=["own"], swap_options=False)
    ids = record.prompt_ids + record.completion_ids[: slot_places(record, tokenizer)[0]]
    mean = enumerated_moments(model, tokenizer, ids, 0.8)[0]
    print(name, record.prior_mean, mean)
    assert record.prior_mean == pytest.approx(mean, abs=0.01)


@pytest.mark.parametrize("kind", MODELS)
def test_the_shared_cache_gives_the_logprobs_of_a_fresh_pass_in_any_batch(kind):
    tokenizer = tiny_tokenizer()
    model = numerate_model(tokenizer, **MODELS[kind])
    records = guided(model, tokenizer, QUESTIONS[1:] if kind != "qwen3" else QUESTIONS)
    for record in records:
        ids, sampled = record.completion_ids, np.array(record.sampled_mask, dtype=bool)
        with torch.no_grad():
            logits = model(torch.tensor([record.prompt_ids + ids])).logits[0, len(record.prompt_ids) - 1 : -1]
        expected = (logits / 0.8).log_softmax(-1)[range(len(ids)), ids].numpy()
        assert record.logprobs == pytest.approx(np.where(sampled, expected, 0), abs=1e-4)
    if kind == "qwen3":
        assert [r.completion_ids for r in guided(model, tokenizer, batch_size=32)] == [
            r.completion_ids for r in records
        ]


@cache
def plain_records():
    tokenizer = tiny_tokenizer()
    questions = [replace(QUESTIONS[0], metadata={"Evidence": "Clouds {gather}."}), QUESTIONS[1]]
    return guided(numerate_model(tokenizer), tokenizer, questions)


def test_each_branch_holds_what_its_text_says_about_the_first_option():
    records = plain_records()
    assert [(r.branch, r.swapped) for r in records[:8]] == [
        (branch, swapped) for swapped in (False, True) for branch in ("own", "forced", "forced", "hidden")
    ]
    for record in records:
        asked = {"a": ("yes", "no"), "b": ("Rome", "Oslo")}[record.question_id][record.swapped]
        stated = [float(x) for x in re.findall(rf"estimate: P\({asked}\) = (0\.\d+)", record.completion)]
        stated = [1 - x if record.swapped else x for x in stated]
        assert record.prompt[-1]["content"].endswith(f"the answer is {asked}.")
        assert record.beliefs == pytest.approx([record.prior_mean] * (record.branch == "hidden") + stated)
    low, high, low_swapped, high_swapped = (r.beliefs[0] for r in records[:8] if r.branch == "forced")
    assert (high - low, low_swapped, high_swapped) == pytest.approx((0.5, low, high))


def test_only_the_models_own_words_are_marked_as_sampled(tmp_path):
    tokenizer = tiny_tokenizer()
    for record in plain_records():
        written = [
            i
            for i, is_sampled in zip(record.completion_ids, record.sampled_mask, strict=True)
            if not is_sampled
        ]
        text = record.completion
        for start, end in reversed(record.sampled_spans):
            text = text[:start] + text[end:]
        first = {"own": r"First.*= 0\.\n", "forced": r"First.*= 0\.\d\n", "hidden": ""}[record.branch]
        evidence = r"New evidence: Clouds \{gather\}\.\n" * (record.question_id == "a")
        assert re.fullmatch(rf"{first}{evidence}Reasoning:\n?Final estimate: P\(\w+\) = 0\.", text)
        assert tokenizer.decode(written) == text
        assert "Clouds" not in str(record.prompt)
    write_records(tmp_path / "records.jsonl", plain_records())
    assert read_records(tmp_path / "records.jsonl") == plain_records()


def test_evidence_does_not_move_the_prior_and_cannot_be_put_into_the_prompt():
    tokenizer = tiny_tokenizer()
    without, *_ = guided(numerate_model(tokenizer), tokenizer, QUESTIONS[:1], branches=["own"])
    assert without.prior_mean == pytest.approx(plain_records()[0].prior_mean, abs=1e-6)
    with pytest.raises(MartingaleError, match="before the prior"):
        build_readout(ReadoutSettings()).template(PromptSettings(template="{question} {evidence}"))


def test_an_own_prior_is_a_draw_from_its_slot():
    slot = _slot(
        Answer(next_tokens=[("2", np.log(0.3)), ("75", np.log(0.5))]),
        {"2": Answer(next_tokens=[("5", np.log(1 / 3))])},
    )
    draws = [slot.draw(seed)[0] for seed in range(2000)]
    assert (slot.mean, slot.number_mass) == pytest.approx((0.55, 0.8))
    assert [draws.count(x) / 2000 for x in (0.2, 0.25, 0.75)] == pytest.approx([0.25, 0.125, 0.625], abs=0.03)


def test_greedy_slots_have_no_spread():
    tokenizer = tiny_tokenizer()
    [record] = guided(
        numerate_model(tokenizer),
        tokenizer,
        QUESTIONS[:1],
        SamplingSettings(0, 1, 3),
        branches=["own"],
        swap_options=False,
    )
    assert (record.prior_mean, record.posterior_mean, record.prior_variance) == pytest.approx(
        (*record.beliefs, 0), abs=1e-3
    )
    assert record.logprobs is None


def test_a_model_that_gives_no_number_loses_its_rows():
    tokenizer = tiny_tokenizer()
    records = guided(numerate_model(tokenizer, {"x": 20}), tokenizer)
    assert {(r.drop_cause, r.beliefs, r.prior_mean) for r in records} == {
        ("no number at the belief's slot", None, None)
    }


@pytest.mark.parametrize(("listed", "is_read"), [("0123456789", True), (["5", "55", "60"], False)])
def test_a_short_list_of_tokens_is_read_only_where_it_can_miss_no_number(listed, is_read):
    likeliest = [(text, np.log(0.8 / len(listed))) for text in listed]
    slot = _slot(wanted_among_likeliest(likeliest, Request([], wanted="[0-9]+")), {})
    assert hasattr(slot, "mean") == is_read


@pytest.mark.parametrize("marks", KNOWN_MARKS[:4], ids=lambda marks: marks.open)
@pytest.mark.parametrize("told_by", ["template", "model", "setting"])
def test_the_prior_precedes_the_thinking_which_is_closed_at_the_budget(marks, told_by):
    template = CHAT_TEMPLATE.replace("assistant\n", "assistant\n" + marks.open * (told_by == "template"))
    tokenizer = tokenizer_with([], template, special=[marks.open, marks.close])
    model = numerate_model(tokenizer, {marks.close: -20, "<|end|>": -20})
    if told_by == "model":  # Left to itself, it opens its turn with the mark.
        fed = []
        model.register_forward_pre_hook(lambda _, __, inputs: fed.append(1), with_kwargs=True)
        bonus = torch.eye(len(tokenizer))[tokenizer.convert_tokens_to_ids(marks.open)] * 50
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + bonus * (len(fed) == 1))
    thinking = f"{marks.open} {marks.close}" if told_by == "setting" else "auto"
    [record] = guided(
        model, tokenizer, QUESTIONS[:1], branches=["own"], swap_options=False, thinking=thinking
    )
    whole = tokenizer.decode(record.prompt_ids + record.completion_ids).partition("assistant\n")[2]
    opening, close = re.escape(marks.open), re.escape(marks.close + marks.lead_in)
    assert re.fullmatch(
        rf"{opening}\n?First estimate[^\n]*\nReasoning:.*{close}\s*Final estimate.*", whole, re.S
    )
    assert (record.finish_reason, record.measurement["thinking"], len(record.beliefs)) == ("length", True, 2)


@pytest.mark.parametrize(("opening", "close"), [("[THINK]", "[/THINK]"), ("<|muse>", "<muse|>")])
def test_thinking_that_the_model_closes_itself_is_closed_once(opening, close):
    tokenizer = tokenizer_with([], special=[opening, close])
    model, settings = numerate_model(tokenizer, {close: 5}), replace(SETTINGS, max_new_tokens=40)
    records = guided(model, tokenizer, thinking=f"{opening} {close}", settings=settings)
    assert {(r.finish_reason, r.completion.count(close)) for r in records} == {("answer", 1)}
    assert all(tokenizer.decode(r.completion_ids).count(close) == 1 for r in records)


def test_a_question_that_is_too_long_does_not_decide_whether_the_model_thinks():
    tokenizer = tokenizer_with([], special=["<think>", "</think>"])
    model, fed = numerate_model(tokenizer), []
    model.register_forward_pre_hook(lambda _, __, inputs: fed.append(1), with_kwargs=True)
    bonus = torch.eye(len(tokenizer))[tokenizer.convert_tokens_to_ids("<think>")] * 50
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + bonus * (len(fed) == 1))
    questions = [Question("long", "Rain? " * 1000), QUESTIONS[0]]
    lost, read = guided(model, tokenizer, questions, branches=["own"], swap_options=False)
    assert (lost.drop_cause, read.measurement["thinking"]) == ("context too long", True)


def test_a_template_that_has_closed_the_thinking_gets_none():
    tokenizer = tokenizer_with([], CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n\n</think>\n\n"))
    [record] = guided(
        numerate_model(tokenizer), tokenizer, QUESTIONS[:1], branches=["own"], swap_options=False
    )
    assert (record.completion[:5], record.measurement["thinking"]) == ("First", False)


def test_a_stop_string_of_several_tokens_is_cut_off_with_its_tokens():
    tokenizer = tiny_tokenizer()
    backend = TransformersBackend(numerate_model(tokenizer, {"a": 9, "b": 9}), tokenizer=tokenizer)
    request, settings = Request([{"role": "user", "content": "?"}], prefill="So"), SamplingSettings(1, 1, 40)
    [(_, whole)] = backend.generate([request], settings)
    [(_, cut)] = backend.generate([replace(request, stop=("bba",))], settings)
    kept = whole.text.index("bba")
    assert (cut.text, cut.finish_reason) == (whole.text[:kept], "answer")
    assert (tokenizer.decode(cut.completion_ids), cut.logprobs) == (
        cut.text,
        whole.logprobs[: len(cut.completion_ids)],
    )


def test_a_second_job_makes_no_call_and_new_weights_reuse_no_cache(tmp_path):
    tokenizer, passes = tiny_tokenizer(), []
    model = numerate_model(tokenizer)
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    with CallLog(tmp_path / "calls") as log:
        first, made = guided(model, tokenizer, log=log), len(passes)
    with CallLog(tmp_path / "calls") as log:
        assert (guided(model, tokenizer, log=log), len(passes)) == (first, made)

    backend = TransformersBackend(model, tokenizer=tokenizer)
    settings = MeasureSettings(SETTINGS).changed(branches=GUIDED_BRANCHES)
    elicit(QUESTIONS, backend, settings)
    model.model.layers[0].self_attn.v_proj.weight.data *= 3
    again = elicit(QUESTIONS, backend, settings)
    assert [r.prior_mean for r in again] == pytest.approx(
        [r.prior_mean for r in guided(model, tokenizer)], abs=1e-5
    )
