"""The decoding loop, against plain `generate` and a full forward pass."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TopPLogitsWarper

from martingale_trl.backends.backend import Request, SamplingSettings
from martingale_trl.backends.engine.cache import SHARING_MODEL_TYPES, SharingCache, new_cache
from martingale_trl.backends.engine.decode import draw_tokens
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.errors import MartingaleError
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer

MODELS = {
    "qwen3": {},
    "llama": {"model_type": "llama", "tied": True},
    "sliding window": {"model_type": "mistral", "sliding_window": 12},
    "learned positions": {"model_type": "gpt2"},
    "recurrent layers": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
# With these as end tokens, a random model's replies end at very different lengths.
END_IDS = list(range(2, 14))


def ending_model(**settings):
    model = tiny_model(**settings).eval()
    model.generation_config.eos_token_id = END_IDS
    return model


def requests(count=7, samples=2):
    system = {"role": "system", "content": "An opening that all prompts share."}
    return [
        Request([system, {"role": "user", "content": f"{i} é{'?' * (i * i % 11)}"}], key=str(sample))
        for i in range(count)
        for sample in range(samples)
    ]


def answers(backend, asked, **settings):
    arrived = list(backend.generate(asked, SamplingSettings(**{"max_new_tokens": 50} | settings)))
    assert sorted(index for index, _ in arrived) == list(range(len(asked)))
    return [answer for _, answer in sorted(arrived, key=lambda pair: pair[0])]


def full_logprobs(model, answer, temperature):
    with torch.no_grad():
        logits = model(torch.tensor([answer.prompt_ids + answer.completion_ids])).logits[0]
    logprobs = (logits[len(answer.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
    return logprobs.gather(1, torch.tensor(answer.completion_ids)[:, None]).flatten().tolist()


def save_adapter(folder, base, seed):
    torch.manual_seed(seed)
    config = LoraConfig(
        r=32, lora_alpha=32, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_greedy_replies_equal_plain_generate(settings):
    model, tokenizer, asked = ending_model(**settings), tiny_tokenizer(), requests(samples=1)
    backend = TransformersBackend(model, tokenizer=tokenizer, batch_size=4)
    for request, answer in zip(asked, answers(backend, asked, temperature=0, max_new_tokens=20), strict=True):
        inputs = tokenizer.apply_chat_template(
            request.messages, add_generation_prompt=True, return_tensors="pt"
        )
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=20)[0].tolist()
        assert answer.prompt_ids + answer.completion_ids == expected
        assert answer.logprobs is None


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_logprobs_equal_a_full_forward_pass_as_rows_leave_and_join(settings):
    model, tokenizer = ending_model(**settings), tiny_tokenizer()
    got = answers(TransformersBackend(model, tokenizer=tokenizer, batch_size=6), requests(), temperature=0.8)
    assert len({len(answer.completion_ids) for answer in got}) > 5
    for answer in got:
        assert answer.logprobs == pytest.approx(full_logprobs(model, answer, 0.8), abs=1e-4)
        assert answer.text == tokenizer.decode(answer.completion_ids, skip_special_tokens=True)
        assert answer.finish_reason == ("stop" if answer.completion_ids[-1] in END_IDS else "length")
        assert not set(answer.completion_ids[:-1]) & set(END_IDS)


def test_a_row_depends_on_its_seed_and_not_on_its_batch():
    model, asked = ending_model(), requests()

    def sampled(batch_size, some, **settings):
        backend = TransformersBackend(model, tokenizer=tiny_tokenizer(), batch_size=batch_size)
        return [tuple(answer.completion_ids) for answer in answers(backend, some, **settings)]

    whole = sampled(32, asked)
    assert sampled(1, asked) == whole
    assert sampled(3, asked[::-3]) == whole[::-3]
    assert len(set(whole)) == len(whole)
    assert not set(sampled(32, asked, seed=1)) & set(whole)


def test_the_models_own_top_k_and_penalty_are_ignored():
    model = ending_model()
    backend = TransformersBackend(model, tokenizer=tiny_tokenizer())
    plain = answers(backend, requests(2))
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1)
    assert answers(backend, requests(2)) == plain


@pytest.mark.parametrize("top_p", [1.0, 0.95, 0.4])
def test_draws_follow_the_distribution_that_transformers_samples(top_p):
    torch.manual_seed(0)
    logits, draws = torch.randn(1, 600) * 1.2, 12000
    streams = [np.random.default_rng(seed) for seed in range(draws)]
    tokens, _ = draw_tokens(logits.expand(draws, -1), streams, 0.7, top_p)
    expected = TopPLogitsWarper(top_p)(None, logits / 0.7).double().softmax(-1)[0].numpy() * draws
    counts = np.bincount(tokens, minlength=600)
    assert counts[expected == 0].sum() == 0
    common = expected >= 5
    pooled = [np.append(values[common], values[~common].sum()) for values in (counts, expected)]
    assert chisquare(*(values[pooled[1] > 0] for values in pooled)).pvalue > 0.001


def test_each_prompt_and_their_common_opening_are_fed_once_and_finished_rows_not_at_all():
    model, fed = ending_model(), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: fed.append(kwargs["input_ids"].shape), with_kwargs=True
    )
    got = answers(TransformersBackend(model, tokenizer=tiny_tokenizer()), requests(count=3, samples=4))
    sequences = [answer.prompt_ids + answer.completion_ids[:-1] for answer in got]
    distinct = {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
    # Samples that part after the same first token feed their second token again.
    assert 0 <= sum(rows * width for rows, width in fed) - len(distinct) < len(got)


SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARING = {name: {"model_type": name, "sliding_window": None} for name in SHARING_MODEL_TYPES}
SHARING["qwen2_moe"] |= SMALL_EXPERTS | {"shared_expert_intermediate_size": 16}
SHARING["qwen3_moe"] |= SMALL_EXPERTS
SHARING["smollm3"] |= {"no_rope_layer_interval": 2}


@pytest.mark.parametrize("name", SHARING | MODELS)
def test_any_series_of_prompts_gets_the_logits_of_fresh_passes(name):
    """Prompts extend, cut, repeat and fork those of earlier calls, so that rows are moved and overwritten."""
    model, rng, seen = tiny_model(**(MODELS | SHARING)[name]).eval(), np.random.default_rng(0), [(7,)]
    cache, attention = new_cache(model, rows=5), model.config._attn_implementation
    assert isinstance(cache, SharingCache) == (name in SHARING)
    for call in range(40 if name == "qwen3" else 6):
        prompts = []
        for _ in range(rng.integers(1, 6)):
            earlier = seen[-rng.integers(1, min(len(seen), 12) + 1)]
            more = 300 if call == 4 else rng.choice([0, 0, 1, 5, 40])
            stem = (*earlier[: rng.choice([2, 60, -1, None])], *rng.integers(3, 6, more).tolist()) or (7,)
            prompts += [(*stem, last) for last in rng.integers(3, 6, rng.integers(1, 4)).tolist()]
        seen += [prompt for prompt in prompts if len(prompt) < 100]
        with torch.no_grad():
            got = cache.logits(prompts)
            expected = [model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts]
        torch.testing.assert_close(got, torch.stack(expected), atol=1e-4, rtol=0)
    assert model.config._attn_implementation == attention


def scripted_model(reply):
    """A real model whose logits are replaced, so that it writes `reply` and then ends its turn."""
    model, tokenizer = tiny_model(), tiny_tokenizer()
    script = iter([*tokenizer.encode(reply), tokenizer.eos_token_id])

    def force(module, inputs, logits):
        return torch.full_like(logits, -1e4).index_fill(-1, torch.tensor(next(script, 0)), 0)

    model.lm_head.register_forward_hook(force)
    return TransformersBackend(model, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("kept", "cut"),
    [
        ("P = 0.6\nSo P = 0.65\nOr P = 0.7\n", ""),
        ("P = 0.6\nHm.\nFinal answer: P = 0.75\n", "Thanks for asking."),
        ("<think>\nFinal answer: P = 0.2\nNo.\n</think>\n**Final answer:** P = 0.9\n", "More."),
        ("Final answer: P = X is the format.\nP = 0.1\n", ""),
    ],
)
def test_only_a_final_answer_line_outside_the_thinking_ends_a_trace(kept, cut):
    [answer] = answers(scripted_model(kept + cut), requests(1, 1), max_new_tokens=200)
    assert (answer.text, answer.finish_reason) == (kept, "answer" if cut else "stop")
    [answer] = answers(scripted_model(kept + cut), requests(1, 1), max_new_tokens=200, stop_at_answer=False)
    assert (answer.text, answer.finish_reason) == (kept + cut, "stop")


def test_adapters_share_one_model_and_match_plain_peft(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    folders = [save_adapter(tmp_path / name, base, seed) for seed, name in enumerate("ab")]
    backend = TransformersBackend(base, dtype="float32")
    for folder in [*folders, None, folders[0]]:
        expected = AutoModelForCausalLM.from_pretrained(base)
        expected = PeftModel.from_pretrained(expected, folder) if folder else expected
        [answer] = answers(backend.with_adapter(folder), requests(1, 1), temperature=1, max_new_tokens=8)
        assert answer.logprobs == pytest.approx(full_logprobs(expected, answer, 1), abs=1e-4)
    assert len({str(backend.with_adapter(folder).identity()) for folder in [*folders, None]}) == 3


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}])
def test_an_adapter_of_another_model_is_refused_and_leaves_no_trace(tmp_path, other):
    adapter = save_adapter(tmp_path / "adapter", save_tiny_model(tmp_path / "other", **other), seed=0)
    backend = TransformersBackend(save_tiny_model(tmp_path / "base"))
    before = answers(backend, requests(1, 1), max_new_tokens=3)
    with pytest.raises(MartingaleError, match="does not load"):
        answers(backend.with_adapter(adapter), requests(1, 1))
    assert answers(backend, requests(1, 1), max_new_tokens=3) == before


def test_four_bit_matches_a_model_quantised_by_transformers(tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_tiny_model(tmp_path, hidden_size=64, head_dim=16)
    backend = TransformersBackend(base, dtype="float32", load_in_4bit=True)
    [answer] = answers(backend, requests(1, 1), temperature=1, max_new_tokens=8)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantised = AutoModelForCausalLM.from_pretrained(base, quantization_config=config)
    assert answer.logprobs == pytest.approx(full_logprobs(quantised, answer, 1), abs=2e-2)
    unquantised = full_logprobs(AutoModelForCausalLM.from_pretrained(base), answer, 1)
    assert answer.logprobs != pytest.approx(unquantised, abs=2e-2)


def test_a_model_in_training_samples_without_dropout_and_stays_in_training():
    model = tiny_model(attention_dropout=0.5).train()
    backend = TransformersBackend(model, tokenizer=tiny_tokenizer())
    identity = backend.identity()
    [answer] = answers(backend, requests(1, 1), temperature=1, max_new_tokens=8)
    assert all(module.training for module in model.modules())
    assert answer.logprobs == pytest.approx(full_logprobs(model.eval(), answer, 1), abs=1e-4)
    model.lm_head.weight.data += 1e-3
    assert backend.identity() != identity


def test_the_context_limit_fails_a_long_prompt_and_cuts_off_a_reply():
    backend = TransformersBackend(tiny_model(max_position_embeddings=40), tokenizer=tiny_tokenizer())
    short, long = answers(backend, [Request([{"role": "user", "content": "x" * n}]) for n in (10, 40)])
    assert (len(short.prompt_ids + short.completion_ids), short.finish_reason) == (40, "length")
    assert long.text is None
    assert long.error.startswith("context too long")


def test_nan_weights_stop_the_run():
    model = tiny_model()
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(MartingaleError, match="NaN"):
        answers(TransformersBackend(model, tokenizer=tiny_tokenizer()), requests(1))


def test_a_full_gpu_is_one_message():
    def fill(*_):
        raise torch.OutOfMemoryError

    (model := tiny_model()).lm_head.register_forward_hook(fill)
    with pytest.raises(MartingaleError, match="Lower batch_size"):
        answers(TransformersBackend(model, tokenizer=tiny_tokenizer()), requests(1))


def test_next_tokens_equal_a_forward_pass():
    model, tokenizer, asked = tiny_model().eval(), tiny_tokenizer(), requests(5, 1)
    got = dict(TransformersBackend(model, tokenizer=tokenizer, batch_size=3).next_tokens(asked))
    for index, request in enumerate(asked):
        inputs = tokenizer.apply_chat_template(
            request.messages, add_generation_prompt=True, return_tensors="pt"
        )
        top = model(**inputs).logits[0, -1].log_softmax(-1).topk(20)
        texts, logprobs = zip(*got[index].next_tokens, strict=True)
        assert list(logprobs) == pytest.approx(top.values.tolist(), abs=1e-4)
        assert texts[0] == tokenizer.decode(top.indices[:1], skip_special_tokens=True)


def test_a_reply_ends_early_enough_for_the_slot_after_its_closing_text():
    backend = TransformersBackend(tiny_model(max_position_embeddings=50), tokenizer=tiny_tokenizer())
    messages = [{"role": "user", "content": "x"}]
    [answer] = answers(backend, [Request(messages, prefill="So", closing="P = 0.")])
    ids = backend.encode("So") + answer.completion_ids + backend.encode("P = 0.55")
    [(_, slot)] = backend.next_tokens([Request(messages, prefill="…", prefill_ids=ids, wanted="[0-9]+")])
    assert (answer.finish_reason, slot.prompt_tokens, slot.error) == ("length", 49, None)


def test_a_bfloat16_models_likeliest_tokens_come_from_a_float32_head():
    model, tokenizer, [request] = tiny_model().bfloat16().eval(), tiny_tokenizer(), requests(1, 1)
    model.lm_head.weight.data *= 20
    seen = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    [(_, answer)] = TransformersBackend(model, tokenizer=tokenizer).next_tokens([request])
    exact = (seen[-1].double() @ model.lm_head.weight.double().T).flatten().log_softmax(-1).topk(20).values
    assert [logprob for _, logprob in answer.next_tokens] == pytest.approx(exact.tolist(), abs=1e-3)


def test_chat_template_kwargs_reach_the_prompt_and_the_jobs_identity():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}{{ '!' if enable_thinking is false }}"
    plain, told = (
        TransformersBackend(tiny_model(), tokenizer=tokenizer, chat_template_kwargs=kwargs)
        for kwargs in (None, {"enable_thinking": False})
    )
    request = Request([{"role": "user", "content": "q"}])
    [(_, answer)] = told.generate([request], SamplingSettings(max_new_tokens=1))
    assert tokenizer.decode(answer.prompt_ids) == "q!"
    assert plain.identity() != told.identity()
