"""vLLM's routes on a tiny model, for faults and orders of events. `pytest -m vllm` uses a real server."""

import threading
from copy import deepcopy

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from martingale_trl.backends.adapters import read_adapter_config
from tests.backends.fake_server import Reply


def serve_as_vllm(server, folder, is_processed=True):
    """Gives the online trainer's settings for it. Its models, by name, are in `server.models`."""
    models, lock = {"m": AutoModelForCausalLM.from_pretrained(folder)}, threading.Lock()

    def respond(body):
        with lock, torch.no_grad():
            if "lora_path" in body:
                if "check" not in body["lora_name"]:
                    models[body["lora_name"]] = with_adapter(deepcopy(models["m"]), body["lora_path"])
                return Reply("Success")
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            return Reply({"choices": [choice(body, each) | {"index": n} for n, each in enumerate(prompts)]})

    def choice(body, prompt):
        ids, logprobs, draws, end = [], [], torch.Generator().manual_seed(body.get("seed", 0)), "length"
        while len(ids) < body["max_tokens"] and end == "length":
            logits = models[body["model"]](torch.tensor([prompt + ids])).logits[0, -1]
            tempered = (logits / (body["temperature"] or 1e-4)).log_softmax(-1)
            shown = tempered if is_processed else logits.log_softmax(-1)
            ids.append(torch.multinomial(tempered.exp(), 1, generator=draws).item())
            logprobs.append(shown[ids[-1]].item())
            end = "stop" if ids[-1] in body.get("stop_token_ids", ()) else "length"
        wanted = body.get("logprob_token_ids") or shown.topk(body["logprobs"]).indices.tolist()
        assert body.get("return_tokens_as_token_ids") or len(wanted) < 2
        top = {f"token_id:{token}": shown[token].item() for token in wanted}
        listed = {"token_logprobs": logprobs, "top_logprobs": [top]}
        return {"text": "", "finish_reason": end, "token_ids": ids, "logprobs": listed}

    server.owner, server.respond, server.models = "vllm", respond, models
    return {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": server.url,
        "sampler": {"model": "m"},
    }


def with_adapter(model, folder):
    """By hand: PEFT's loader would draw from the random state that this process shares with a trainer."""
    config = read_adapter_config(folder)
    weights = load_file(f"{folder}/adapter_model.safetensors")
    for name in (name for name in weights if "lora_A" in name):
        layer = model.get_submodule(name.removeprefix("base_model.model.").partition(".lora_A")[0])
        layer.weight += (
            config["lora_alpha"] / config["r"] * weights[name.replace("lora_A", "lora_B")] @ weights[name]
        )
    return model
