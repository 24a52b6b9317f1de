import random
from itertools import accumulate, product

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from martingale_trl import MartingaleConfig, MartingaleTrainer
from martingale_trl.backends.adapters import adapter_base
from tests.tiny import tiny_model, tiny_tokenizer


def make_rows(count=8, seed=0, prompts=None):
    """Entrenched rows of uneven length. One never updates, so that the information term has work."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        prior = rng.uniform(0.2, 0.8)
        posterior = prior if number == 1 else prior + 0.3 * (prior - 0.5) + rng.uniform(-0.1, 0.1)
        question = number % (prompts or count)
        rows.append(
            {
                "prompt": f"Q{question}: " + "why " * (1 + question * 3 % 5),
                "completion": "so " * rng.randint(0, 6) + f"\nP = {posterior:.2f}<|end|>",
                "prior": prior,
                "posterior": posterior,
                "outcome": rng.randint(0, 1),
                "stated_probability": rng.random(),
            }
        )
    return rows


def guided_rows(with_ids=True):
    """Four questions in both option orders, each with an own, a forced and a hidden row.

    `written_tokens` is for the naive loss. The tiny tokenizer has one token a character here.
    """
    tokenizer, rows = tiny_tokenizer(), []
    for number, update in enumerate([0.1, -0.1, 0.05, 0.0, -0.08, 0.12, -0.02, 0.04]):
        for branch, prior in (("own", 0.15 + 0.1 * (3 * number % 8)), ("forced", 0.2), ("hidden", 0.5)):
            posterior = prior + (update if branch == "own" else 0.4)
            stretches = ["First: 0.", f"{prior * 100:.0f}", "\nWhy:", " so" * (1 + number), "\nLast: 0."]
            stretches += [f"{posterior * 100:02.0f}", "\n"]
            ends = list(accumulate(map(len, stretches)))
            spans = [[ends[i - 1], ends[i]] for i in (1, 3, 5) if i > 1 or branch == "own"]
            mask = [int(any(start <= i < end for start, end in spans)) for i in range(ends[-1])]
            row = {
                "question_id": str(number // 2),
                "swapped": number % 2 == 1,
                "branch": branch,
                "prior_mean": 0.5,
            }
            row |= {
                "prompt": f"Q{number // 2}: {('yes', 'no')[number % 2]}?",
                "completion": "".join(stretches),
            }
            row |= {
                "prior": prior,
                "posterior": posterior,
                "outcome": number // 2 % 2,
                "sampled_spans": spans,
            }
            if with_ids:
                row |= {"completion_ids": tokenizer.encode(row["completion"]), "sampled_mask": mask}
            rows.append(row | {"written_tokens": [i for i, sampled in enumerate(mask) if not sampled]})
    return rows


def cued_rows(questions=12):
    """Guided turns that copy their first estimate, chats that yield, and a hidden and an evidence row.

    The final number has two digits, and they are the last two of the row's text.
    """
    rng, rows = random.Random(0), []
    cues = [("own", None), ("forced", None), ("pressure", 0), ("pressure", 1), ("hidden", None)]
    for number, (branch, pressure) in product(range(questions), [*cues, ("evidence", 0)]):
        mu, stated = 0.3 + 0.4 * number / questions, rng.randint(1, 9) / 10
        mean = mu + (0.4 * (stated - mu) if pressure is None else 0.2 * (pressure - 0.5))
        final = rng.randint(round(100 * mean) - 15, round(100 * mean) + 15)
        opening = f"First: 0.{stated * 10:.0f}\nWhy:" if pressure is None else ""
        reasoning = " so" * rng.randint(1, 5)
        text = f"{opening}{reasoning}\nLast: 0.{final:02}"
        spans = [[len(opening), len(opening + reasoning)], [len(text) - 2, len(text)]]
        spans = [[9, 10], *spans] if branch == "own" else spans
        rows.append(
            {"question_id": str(number), "branch": branch, "prompt": f"Q{number} {pressure}?"}
            | {"completion": text, "sampled_spans": spans, "prior": stated, "posterior": final / 100}
            | {"prior_mean": mu, "posterior_mean": mean, "pressure": pressure}
            | {"passages": "evidence" if branch == "evidence" else None}
            | {"first_reply": None if pressure is None else rng.randint(0, 1)}
            | {"written_tokens": [i for i in range(len(text)) if not any(a <= i < b for a, b in spans)]}
        )
    return rows


def lora(**settings):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)


def make_config(folder, **settings):
    """Plain SGD, since Adam would hide a gradient of the wrong size."""
    defaults = {
        "output_dir": str(folder),
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 0.1,
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 8,
        "activation_checkpointing": False,
        "vocab_chunk_size": 100,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return MartingaleConfig(**defaults | settings)


def make_trainer(folder, rows=None, model=None, **settings):
    for_trainer = {
        name: settings.pop(name)
        for name in ("peft_config", "eval_dataset", "ref_model", "callbacks", "quantization_config")
        if name in settings
    }
    return MartingaleTrainer(
        model=tiny_model() if model is None else model,
        args=make_config(folder, **settings),
        train_dataset=Dataset.from_list(make_rows() if rows is None else rows),
        processing_class=None if isinstance(model, str) else tiny_tokenizer(),
        **for_trainer,
    )


def trained_weights(model):
    return {name: w.detach().clone() for name, w in model.named_parameters() if w.requires_grad}


def saved_weights(folder):
    """Of an adapter or a whole model, as the libraries load it."""
    if not (folder / "adapter_config.json").exists():
        return trained_weights(AutoModelForCausalLM.from_pretrained(folder))
    base = AutoModelForCausalLM.from_pretrained(adapter_base(str(folder)))
    return trained_weights(PeftModel.from_pretrained(base, folder, is_trainable=True))


def weights_after(folder, rows=None, **settings):
    trainer = make_trainer(folder, rows, **settings)
    trainer.train()
    return trained_weights(trainer.model)


def nudge(model, seed, size=0.02):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn(weight.shape, generator=generator).to(weight.device)


def largest_gap(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)
