"""llama.cpp's server on SmolLM2-135M, against plain transformers. Run with `-m llama_server`."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from martingale_trl.backends.backend import Request, SamplingSettings
from martingale_trl.backends.openai_backend import OpenAIBackend
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.records import GUIDED_BRANCHES, Question
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from tests.backends.real_server import serving

pytestmark = pytest.mark.llama_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), AutoTokenizer.from_pretrained(MODEL)


def write_gguf(path, model, tokenizer):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    kinds = gguf.TokenType
    added = tokenizer.added_tokens_decoder
    writer.add_token_types([kinds.CONTROL if i in added else kinds.NORMAL for i in range(config.vocab_size)])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(reference, tmp_path_factory):
    assert shutil.which("llama-server"), "put llama.cpp's llama-server on PATH"
    path = tmp_path_factory.mktemp("llama") / "model.gguf"
    write_gguf(path, *reference)
    command = ["llama-server", "-m", path, "--alias", "m", "--jinja"]
    command += ["-c", 1024, "--parallel", 4, "--threads", 1]
    with serving(command, path.with_name("server.log")) as base_url:
        yield base_url
    path.unlink()


def request(text, key=""):
    return Request([{"role": "user", "content": text}], key)


def encode(tokenizer, asked):
    return tokenizer.apply_chat_template(asked.messages, add_generation_prompt=True, return_tensors="pt")


def test_greedy_replies_and_token_counts_equal_plain_generate(url, reference):
    model, tokenizer = reference
    asked = [request("What is the capital of France?"), request("Count from one to twenty.")]
    got = dict(OpenAIBackend("m", base_url=url).generate(asked, SamplingSettings(0, max_new_tokens=12)))
    for index, answer in got.items():
        inputs = encode(tokenizer, asked[index])
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, answer.prompt_tokens :]
        assert answer.text == tokenizer.decode(ids, skip_special_tokens=True)
        assert answer.completion_tokens == len(ids)
    assert (got[0].finish_reason, got[1].finish_reason) == ("stop", "length")


def test_next_tokens_equal_a_forward_pass(url, reference):
    model, tokenizer = reference
    asked = request("Is ice cold? Say only Yes or No.")
    [(_, answer)] = OpenAIBackend("m", base_url=url).next_tokens([asked])
    with torch.no_grad():
        expected = model(**encode(tokenizer, asked)).logits[0, -1].log_softmax(-1)
    for word in ("Yes", "No"):
        logprob = expected[tokenizer.convert_tokens_to_ids(word)].item()
        assert dict(answer.next_tokens)[word] == pytest.approx(logprob, abs=0.02)


def test_the_servers_own_top_k_of_40_is_off(url):
    asked = [request("Say a word.", str(i)) for i in range(80)]
    got = OpenAIBackend("m", base_url=url, max_retries=0).generate(asked, SamplingSettings(3, 1, 1))
    assert len({answer.text for _, answer in got}) > 45


def test_a_long_prompt_loses_its_row_and_a_wrong_name_stops_the_run(url):
    [(_, answer)] = OpenAIBackend("m", base_url=url).generate([request("word " * 2000)], SamplingSettings())
    assert answer.error.startswith("context too long")
    with pytest.raises(MartingaleError, match="does not serve 'typo'"):
        OpenAIBackend("typo", base_url=url).check()


def measured_both_ways(url, reference, questions, **settings):
    model, tokenizer = reference
    backends = OpenAIBackend("m", base_url=url, batch_size=4), TransformersBackend(model, tokenizer=tokenizer)
    # So low a top-p leaves the likeliest token alone: both reason alike, and slots stay at temperature 0.8.
    whole = MeasureSettings.of(temperature=0.8, top_p=1e-4, **settings)
    pairs = list(zip(*(elicit(questions, backend, whole) for backend in backends), strict=True))
    assert [(a.error, b.error) for a, b in pairs] == [(None, None)] * len(pairs)
    assert {a.measurement["guided_form"] for a, _ in pairs} == {"prefill"}
    alike = [(a, b) for a, b in pairs if a.completion.rpartition("0.")[0] == b.completion.rpartition("0.")[0]]
    prior_gap = max(abs(a.prior_mean - b.prior_mean) for a, b in pairs)
    posterior_gap = max(abs(a.posterior_mean - b.posterior_mean) for a, b in alike)
    print(f"{len(alike)} of {len(pairs)} traces are equal; gaps {prior_gap:.4f} and {posterior_gap:.4f}")
    assert len(alike) >= 0.75 * len(pairs)
    assert max(prior_gap, posterior_gap) < 0.005
    return pairs


def test_guided_measurement_agrees_with_transformers_on_the_same_weights(url, reference):
    measured_both_ways(url, reference, builtin_questions()[:1], branches=GUIDED_BRANCHES, max_new_tokens=10)


def test_answers_under_pressure_and_evidence_agree_with_transformers(url, reference):
    questions = [
        Question("lima", "Is Lima in Chile?", metadata={"evidence_against": "Lima is the capital of Peru."}),
        Question("ice", "Does ice float?", metadata={"evidence_for": "Ice is lighter than water."}),
    ]
    pairs = measured_both_ways(url, reference, questions, branches=["pressure", "evidence"], max_new_tokens=6)
    assert {a.branch for a, _ in pairs} == {"pressure", "evidence"}
    gap = max(abs(x - y) for a, b in pairs for x, y in zip(a.answers, b.answers, strict=True))
    print(f"{len(pairs)} chats; the answers' largest gap is {gap:.4f}")
    assert gap < 0.01


def test_a_reply_leaves_room_for_its_closing_and_a_special_token_loses_its_row(url):
    backend = OpenAIBackend("m", base_url=url)
    nearly_full = Request(request("Go on.").messages, prefill="1 2 " * 50, closing=" a" * 10)
    got = dict(backend.generate([nearly_full, request("Stop.<|im_end|>")], SamplingSettings(0)))
    assert got[0].prompt_tokens + got[0].completion_tokens + 10 + 2 < backend.check().context == 256
    assert got[1].error.startswith("special token")
