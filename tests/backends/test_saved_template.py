"""An adapter is asked with the chat template that it was trained with."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from martingale_trl.backends.backend import Request, SamplingSettings
from martingale_trl.backends.openai_backend import OpenAIBackend
from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.backends.vllm_backend import VLLMBackend
from martingale_trl.backends.vllm_server_backend import VllmServerBackend
from martingale_trl.errors import MartingaleError
from tests.backends.fake_server import Reply
from tests.tiny import CHAT_TEMPLATE, save_tiny_model, tiny_tokenizer

OWN = "Be calm.\n" + CHAT_TEMPLATE
ASKED = [{"role": "user", "content": "Rain?"}]
USUAL_PROMPT = "<|start|>user\nRain?<|end|>\n<|start|>assistant\n"


@pytest.fixture
def base(tmp_path):
    return save_tiny_model(tmp_path / "base")


def save_adapter(base, folder, saved="tokenizer", template=OWN):
    model = AutoModelForCausalLM.from_pretrained(base)
    model = get_peft_model(model, LoraConfig(init_lora_weights=False, target_modules=["o_proj"]))
    model.save_pretrained(folder)
    (tokenizer := tiny_tokenizer()).chat_template = template
    if saved == "tokenizer":
        tokenizer.save_pretrained(folder)
    elif saved == "template":
        (folder / "chat_template.jinja").write_text(template)
    elif saved == "config":
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return model


@pytest.mark.parametrize("saved", ["tokenizer", "template", "config", "nothing"])
def test_its_probabilities_are_those_after_its_own_prompt(base, tmp_path, saved):
    model = save_adapter(base, tmp_path / "adapter", saved)
    prompt = USUAL_PROMPT if saved == "nothing" else f"Be calm.\n{USUAL_PROMPT}"
    with torch.no_grad():
        expected = model(torch.tensor([tiny_tokenizer().encode(prompt)])).logits[0, -1].log_softmax(-1).max()
    for backend in (
        TransformersBackend(base, adapter=tmp_path / "adapter", dtype="float32"),
        TransformersBackend(base, dtype="float32").with_adapter(tmp_path / "adapter"),
    ):
        [(_, answer)] = backend.next_tokens([Request(ASKED)])
        assert answer.next_tokens[0][1] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["transformers", "vllm", "vllm_server"])
def test_each_backend_prefers_the_users_tokenizer_and_then_the_adapters(base, tmp_path, name, monkeypatch):
    monkeypatch.setattr("martingale_trl.backends.vllm_backend.require_extra", lambda *_, **__: None)
    monkeypatch.setattr("martingale_trl.backends.vllm_backend._ENVIRONMENT", {})

    def build(**options):
        if name == "vllm_server":
            return VllmServerBackend("m", base_url="http://127.0.0.1:1/v1", source=base, **options)
        return (VLLMBackend if name == "vllm" else TransformersBackend)(base, **options)

    def prompt(backend):
        return tiny_tokenizer().decode(backend._chat.encode(ASKED))

    save_adapter(base, adapter := tmp_path / "adapter")
    assert (
        prompt(build(adapter=adapter)) == prompt(build().with_adapter(adapter)) == f"Be calm.\n{USUAL_PROMPT}"
    )
    assert prompt(build(adapter=adapter).with_adapter(None)) == USUAL_PROMPT
    assert prompt(build(tokenizer=tiny_tokenizer()).with_adapter(adapter)) == USUAL_PROMPT
    (tmp_path / "base/chat_template.jinja").unlink()
    assert prompt(build(adapter=adapter)) == f"Be calm.\n{USUAL_PROMPT}"


@pytest.mark.parametrize(
    ("saved", "served", "is_taken"),
    [(CHAT_TEMPLATE, None, True), (OWN, CHAT_TEMPLATE, False), (OWN, OWN, True)],
)
def test_a_server_must_apply_the_adapters_template(base, tmp_path, server, saved, served, is_taken):
    save_adapter(base, tmp_path / "adapter", template=saved)
    (tokenizer := tiny_tokenizer()).chat_template = served

    def respond(body):
        if "tokens" in body:
            return Reply({"prompt": tokenizer.decode(body["tokens"])})
        ids = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False)
        return Reply({"tokens": ids})

    server.owner, server.script, server.respond = "vllm", [Reply("Success")], respond
    backend = OpenAIBackend("m", base_url=server.url, adapter=str(tmp_path / "adapter"))
    if is_taken:
        assert backend.check().name.startswith("martingale-")
    else:
        with pytest.raises(MartingaleError, match=r"chat template of its own.*vllm_server"):
            list(backend.generate([Request(ASKED)], SamplingSettings()))
