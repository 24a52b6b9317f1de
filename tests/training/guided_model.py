"""A tiny model that fills belief slots, and the online trainer around it."""

import torch

from martingale_trl import OnlineMartingaleConfig, OnlineMartingaleTrainer
from tests.chatty import chatty_model, chatty_tokenizer
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.helpers import lora

QUESTIONS = [
    {"id": f"q{n}", "question": f"Day {n}{'?' * (1 + n % 3)}", "outcome": (0, 1, 1, None)[n % 4]}
    | {"evidence": "Wet." if n % 3 == 0 else None}
    for n in range(11)
]
PROMPT = {"template": "{question} {asked_option}"}


def numerate_model(**settings):
    """Random, but for a direction in every hidden state that favours digits."""
    model, digits = tiny_model(**settings), tiny_tokenizer().encode("0123456789")
    model.get_input_embeddings().weight.data[:, 0] = 3.0
    model.get_output_embeddings().weight.data[digits, 0] += 0.6
    model.get_output_embeddings().weight.data[tiny_tokenizer().eos_token_id, 0] += 0.6
    return model


def save_numerate_model(folder, **settings):
    numerate_model(**settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_chatty_model(folder, favoured=None, **settings):
    favoured = dict.fromkeys("0123456789", 4.7) | (favoured or {})  # So that wider models can be read too.
    chatty_model(tokenizer := chatty_tokenizer(), favoured, **settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def online_trainer(folder, questions=QUESTIONS, model=None, **settings):
    """Plain SGD, since Adam would hide a gradient of the wrong size."""
    named = ("peft_config", "eval_dataset", "callbacks", "processing_class")
    given = {"peft_config": lora()} | {name: settings.pop(name) for name in named if name in settings}
    defaults = {
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
        "max_completion_length": 4,
        "prompt_settings": PROMPT,
        "objectives": {"consistency": 1.0, "brier_loss": 10.0},
        "vocab_chunk_size": 100,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    given["readout"] = settings.pop("reader", None)
    if not isinstance(model, str):
        given.setdefault("processing_class", tiny_tokenizer())
    args = OnlineMartingaleConfig(str(folder), **defaults | settings)
    model = numerate_model() if model is None else model
    torch.manual_seed(0)
    return OnlineMartingaleTrainer(model, args, train_dataset=questions, **given)


def watch_sampling(trainer):
    """A list that fills with each generation batch's records."""
    passes, run = [], trainer._rollout.run
    trainer._rollout.run = lambda *args, **how: passes.append(run(*args, **how)) or passes[-1]
    return passes
