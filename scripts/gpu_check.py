"""The head, the loss, packed attention and guided decoding in bf16, on random weights at Qwen3-32B's widths.

It needs only torch and transformers, no network, and by estimate 40 GiB of one GPU. Each part is done in our
way and in the plain way, and both are compared with the plain way in fp32. Ours fails if it is more than
three times as far off. Where TRL is installed it also times online steps, and where vLLM is, with that too.
"""

import argparse
import copy
import gc
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.records import Question
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.hardware import use_one_gpu
from martingale_trl.training import head, loss, packing
from tests.tiny import tiny_tokenizer

QWEN3_32B = {"vocab_size": 151_936, "hidden_size": 5120, "intermediate_size": 25_600, "head_dim": 128}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 4}
TINY = {"vocab_size": 600, "hidden_size": 32, "intermediate_size": 64, "head_dim": 64}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.1}
TEMPERATURE = 0.8


@dataclass(frozen=True)
class Setup:
    model: Any
    exact: Any
    """The same weights in fp32."""
    tokens: int
    questions: int


def timed(name: str, work: Callable[[], Any]) -> Any:
    work()  # Kernels compile, and the allocator grows.
    if has_gpu := torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated(), time.perf_counter()
    result = work()
    if has_gpu:
        torch.cuda.synchronize()
    memory = f"{(torch.cuda.max_memory_allocated() - held) / 2**20:9,.0f} MiB" if has_gpu else ""
    print(f"  {name:24}{time.perf_counter() - start:8.3f} s{memory}")
    return result


def agree(name: str, ours: Tensor, plain: Tensor, exact: Tensor) -> bool:
    """The errors are relative to the spread of the exact values."""
    ours_off, plain_off = (
        ((x.to(exact) - exact).square().mean().sqrt() / exact.std()).item() for x in (ours, plain)
    )
    is_close = ours_off <= 3 * plain_off + 1e-5
    print(f"  {name:24}error {ours_off:.1e}, plain {plain_off:.1e}: {'passed' if is_close else 'FAILED'}")
    return is_close


def with_gradient(values: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    weights = torch.linspace(-1, 2, values.numel(), device=values.device).view_as(values)
    return values.detach(), torch.autograd.grad((values * weights).sum(), source)[0]


def all_agree(ours: Any, plain: Any, exact: Any) -> bool:
    return sum(map(agree, ("values", "gradient"), ours, plain, exact)) == 2


def check_head(setup: Setup) -> bool:
    layer = setup.model.lm_head
    hidden = torch.randn(setup.tokens, layer.in_features).to(layer.weight).requires_grad_()
    targets = torch.randint(layer.out_features, (setup.tokens,), device=hidden.device)

    def ours() -> Any:
        temperatures = np.full(setup.tokens, TEMPERATURE)
        logps = head.head_logps(hidden, layer, targets, temperatures, head.LogitTransform(), 8192)
        return with_gradient(logps, hidden)

    def plain(layer: Any = layer) -> Any:
        logits = layer(hidden.to(layer.weight)).float() / TEMPERATURE
        return with_gradient(-torch.nn.functional.cross_entropy(logits, targets, reduction="none"), hidden)

    with ExitStack() as stack:
        if not find_spec("trl"):
            print(
                "  skipped: TRL's kernel, which is the head on a GPU, since TRL is not installed. Ours runs."
            )
            stack.enter_context(patch.object(head, "_ONE_PASS_DEVICES", (hidden.device.type,)))
            stack.enter_context(hidden.device)
        found = timed("ours", ours)
    return all_agree(found, timed("full logits", plain), plain(setup.exact.lm_head))


def check_loss(setup: Setup) -> bool:
    """PPO with a KL term. The head hands it fp32, so here the exact values are in fp64."""
    old, ref, new = -3 + torch.randn(3, 16, setup.tokens, device=setup.model.device) * 0.3
    new = (new + torch.linspace(-0.5, 0.5, 16).to(new)[:, None]).requires_grad_()  # Some rows are clipped.
    advantages, mask = torch.randn(16).to(new), torch.rand_like(old) < 0.7
    inputs = loss.LossInputs(new, old, ref, torch.ones_like(mask), mask, advantages)
    settings = loss.LossSettings(False, "mean", 0.2, 0.1, True)

    def plain(dtype: torch.dtype = torch.float32) -> Any:
        ratio = torch.stack(
            [(n.to(dtype) - o)[m].mean() for n, o, m in zip(new, old, mask, strict=True)]
        ).exp()
        x = ref - new.to(dtype)
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return with_gradient(0.1 * (x.exp() - 1 - x).mean(1) - gain, new)

    ours = timed("ours", lambda: with_gradient(loss.row_losses(inputs, settings)[0], new))
    return all_agree(ours, timed("row by row", plain), plain(torch.float64))


def check_packed_attention(setup: Setup) -> bool:
    """Two samples of each of four prompts, of unequal lengths."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(4):
        prompt = rng.integers(259, size=setup.tokens // 16)
        for length in rng.integers(2, setup.tokens // 8, 2):
            ids, scored = rng.integers(259, size=length), np.ones(length, dtype=bool)
            rows.append(SimpleNamespace(prompt_ids=prompt, completion_ids=ids, scored=scored, slots=()))
    assert packing.enable_packing(setup.model)
    for model in (setup.model, setup.exact):
        trained(model).requires_grad_()

    def ours() -> Any:
        layout = packing.packed_layout(rows, True, setup.model.device)
        hidden = setup.model.model(**layout.model_inputs, use_cache=False).last_hidden_state
        return with_gradient(hidden[0, layout.positions], trained(setup.model))

    def plain(model: Any = setup.model) -> Any:
        ids = [torch.tensor([*row.prompt_ids, *row.completion_ids[:-1]], device=model.device) for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        hidden = model.model(padded, use_cache=False).last_hidden_state
        parts = [h[len(row.prompt_ids) - 1 : len(own)] for h, row, own in zip(hidden, rows, ids, strict=True)]
        return with_gradient(torch.cat(parts), trained(model))

    return all_agree(timed("ours", ours), timed("padded", plain), plain(setup.exact))


def trained(model: Any) -> Tensor:
    return model.model.layers[0].self_attn.k_proj.weight


@torch.no_grad()
def check_guided_decoding(setup: Setup) -> bool:
    """The log-probs of all sampled tokens, the beliefs' digits among them."""
    tokenizer, device, length = tiny_tokenizer(), setup.model.device, setup.tokens // 64 + 4
    # A random model is made to keep to the tokenizer's few tokens, and to lean to digits.
    bonus = torch.full((setup.model.config.vocab_size,), -30.0, device=device)
    bonus[3 : len(tokenizer)], bonus[tokenizer.encode("0123456789")] = 0, 4
    for model in (setup.model, setup.exact):
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + bonus)
    questions = [Question(str(n), f"Is {7**n} a prime number?") for n in range(setup.questions)]
    backend, turns = TransformersBackend(setup.model, tokenizer=tokenizer), ("own", "forced", "hidden")
    settings = MeasureSettings.of(temperature=TEMPERATURE, max_new_tokens=length, branches=turns)
    records = timed("ours, with the slots", lambda: elicit(questions, backend, settings))
    if errors := [record.error for record in records if record.error]:
        raise RuntimeError(errors[0])
    prompts = tokenizer.pad(
        {"input_ids": [r.prompt_ids for r in records]}, padding_side="left", return_tensors="pt"
    )
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": length, **prompts.to(device)}
    timed("generate, with no slots", lambda: setup.model.generate(**options))

    def fresh(model: Any) -> Tensor:
        found = []
        for record in records:
            ids = torch.tensor(record.prompt_ids + record.completion_ids, device=device)
            logits = model(ids[None, :-1], use_cache=False).logits[0, len(record.prompt_ids) - 1 :]
            logps = (logits.float() / TEMPERATURE).log_softmax(-1).gather(1, ids[-len(logits) :, None])[:, 0]
            found.append(logps[ids.new_tensor(record.sampled_mask).bool()])
        return torch.cat(found)

    ours = [
        x for r in records for x, is_sampled in zip(r.logprobs, r.sampled_mask, strict=True) if is_sampled
    ]
    return agree("log-probs", torch.tensor(ours), fresh(setup.model), fresh(setup.exact))


def check_online_steps(setup: Setup, use_vllm: bool = False) -> bool:
    """With LoRA, on a model of the same widths that is saved for vLLM's sake. The first step warms up."""
    if lacking := [name for name in ("trl", "peft", *(["vllm"] if use_vllm else [])) if not find_spec(name)]:
        print(f"  skipped: {lacking[0]} is not installed")
        return True
    from peft import LoraConfig

    from martingale_trl import OnlineMartingaleConfig, OnlineMartingaleTrainer

    ends: list[float] = []
    timer = transformers.TrainerCallback()
    timer.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    questions = [
        Question(str(n), f"Is {7**n} a prime number?", outcome=n % 2) for n in range(setup.questions)
    ]
    with TemporaryDirectory() as folder:
        args = OnlineMartingaleConfig(
            f"{folder}/out",
            objectives={"consistency": 1.0, "brier_loss": 10.0},  # A random model can be no teacher.
            max_completion_length=setup.tokens // 64 + 4,
            per_device_train_batch_size=setup.questions,
            max_steps=3,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_vllm=use_vllm,
        )
        model, lora = save_numerate_model(setup, folder), LoraConfig(r=32, target_modules="all-linear")
        trainer = OnlineMartingaleTrainer(
            model, args, train_dataset=questions, peft_config=lora, callbacks=[timer]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()  # It stops if vLLM's log-probs are not those of the adapter that it was handed.
    log = trainer.state.log_history[-2]
    print(f"  {'one step':24}{(ends[-1] - ends[0]) / 2:8.3f} s for {log['rollouts'] // 3} rollouts")
    if use_vllm:
        print(f"  {'log-prob gap':24}{log['logprob_gap']:.1e} a token")
    return True


def check_online_steps_with_vllm(setup: Setup) -> bool:
    """It shares the GPU, and sleeps while the model trains."""
    return check_online_steps(setup, use_vllm=True)


@torch.no_grad()
def save_numerate_model(setup: Setup, folder: str) -> str:
    """One direction of each hidden state is large, and favours the tokenizer's tokens, digits most."""
    with setup.model.device:
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(setup.model.config), dtype=torch.bfloat16
        )
    tokenizer, root = tiny_tokenizer(), model.config.hidden_size**0.5
    bonus = torch.full((model.config.vocab_size,), -30.0)
    bonus[3 : len(tokenizer)], bonus[tokenizer.encode("0123456789")] = 0, 4
    model.model.embed_tokens.weight[:, 0], model.lm_head.weight[:, 0] = 10 * root, bonus / root
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, which a CPU can run")
    use_one_gpu()
    is_tiny, has_gpu = parser.parse_args().tiny, torch.cuda.is_available()
    if not (has_gpu or is_tiny):
        sys.exit(f"error: torch {torch.__version__} finds no GPU. To try this check on a CPU, add --tiny.")
    where = torch.cuda.get_device_name() if has_gpu else "a CPU"
    print(f"torch {torch.__version__} and transformers {transformers.__version__} on {where}")
    if is_tiny:
        print("skipped: Qwen3's real widths" + ", and memory, which needs a GPU" * (not has_gpu))
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**TINY if is_tiny else QWEN3_32B, pad_token_id=0)
    with torch.device("cuda" if has_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    setup = Setup(model, copy.deepcopy(model).float(), *((128, 1) if is_tiny else (4096, 8)))
    failed = []
    parts = (check_head, check_loss, check_packed_attention, check_guided_decoding)
    for check in (*parts, check_online_steps, check_online_steps_with_vllm):
        gc.collect()
        print(name := check.__name__.removeprefix("check_").replace("_", " "), flush=True)
        try:
            has_passed = check(setup)
        except Exception:  # The machine is rented, so the other parts still run.
            sys.excepthook(*sys.exc_info())
            has_passed = False
        failed += [] if has_passed else [name]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
