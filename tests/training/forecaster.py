"""A tiny, entrenched forecaster that needs no training, and TRL's trainers around it.

A whole statement is one token, and the head holds a table of which follows which. So a trace is three
tokens, and the layers between, which start near zero, can learn to change the table.
"""

import math
import re

import numpy as np
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer, SFTConfig, SFTTrainer

from martingale_trl.backends.transformers_backend import TransformersBackend
from martingale_trl.data.records import Question
from martingale_trl.elicitation.rollout import rollout
from martingale_trl.elicitation.settings import MeasureSettings
from tests.tiny import tiny_model, tiny_tokenizer

PRIORS = (0.2, 0.4, 0.6, 0.8)
SLOPE = 0.25
QUESTIONS = [Question(id=f"q/{n}", text=f"Rain on day {n}{'?' * (n % 3)}", outcome=n % 2) for n in range(9)]
SAMPLING = {
    "readout": "self_report",
    "template": "{question}",
    "temperature": 1,
    "top_p": 1,
    "max_new_tokens": 4,
}
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
    "max_steps": 4,
}


def forecaster(shrugs=0.1, **overrides):
    """A model and its tokenizer. `shrugs` is the share of traces that end with no second probability."""
    tokenizer = tiny_tokenizer()
    firsts = {p: f"P = {p}\n" for p in PRIORS}
    lasts = {q: f"Final answer: P = {q / 10}" for q in (1, 3, 5, 7, 9)}
    tokenizer.add_tokens([*firsts.values(), *lasts.values(), "Who knows."])
    model = tiny_model(vocab_size=len(tokenizer), initializer_range=0.02, **overrides)
    width, id_of = model.config.hidden_size, tokenizer.convert_tokens_to_ids

    follows = [dict.fromkeys(firsts.values(), 1 / len(PRIORS)), {"<|end|>": 1}]
    state = torch.zeros(len(tokenizer), dtype=torch.long)
    state[id_of([*lasts.values(), "Who knows."])] = 1
    for prior, token in firsts.items():
        up, tenths = 0.5 + SLOPE * (prior - 0.5) / 0.2, round(prior * 10)
        state[id_of(token)] = len(follows)
        moves = {lasts[tenths + 1]: up * (1 - shrugs), lasts[tenths - 1]: (1 - up) * (1 - shrugs)}
        follows.append(moves | {"Who knows.": shrugs})
    head = torch.zeros(len(tokenizer), width)
    head[:, : len(follows)] = -20
    for column, chances in enumerate(follows):
        for token, chance in chances.items():
            head[id_of(token), column] = math.log(max(chance, 1e-9))
    # The other columns give the layers a say.
    head[:, len(follows) :] = torch.randn(len(tokenizer), width - len(follows))
    model.get_input_embeddings().weight.data = torch.eye(width)[state]
    model.get_output_embeddings().weight.data = head / math.sqrt(width)
    return model, tokenizer


def save_forecaster(folder, **settings):
    for part in forecaster(**settings):
        part.save_pretrained(folder)
    return str(folder)


def stated(completion):
    """The numbers in a completion, read with no help from the package."""
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return [float(number) for number in re.findall(r"P = (0\.\d)", text)]


def prompts(count=32, chat=True):
    texts = [f"Q{number}?" for number in range(count)]
    return Dataset.from_dict(
        {
            "prompt": [[{"role": "user", "content": text}] if chat else text for text in texts],
            "outcome": [(1, 0, 1, None)[number % 4] for number in range(count)],
        }
    )


def rl_trainer(kind, folder, rewards, *, model=None, rows=None, eval_rows=None, peft_config=None, **settings):
    config, trainer = {"grpo": (GRPOConfig, GRPOTrainer), "rloo": (RLOOConfig, RLOOTrainer)}[kind]
    defaults = COMMON | {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 4}
    defaults |= {"beta": 0.0} | ({"scale_rewards": "batch"} if kind == "grpo" else {})
    args = config(str(folder), **defaults | settings)
    model, tokenizer = (model, None) if isinstance(model, str) else model or forecaster()
    return trainer(
        model=model,
        args=args,
        reward_funcs=rewards,
        train_dataset=prompts() if rows is None else rows,
        eval_dataset=eval_rows,
        processing_class=tokenizer,
        peft_config=peft_config,
    )


def sft_trainer(folder, *, model=None, reply="P = 0.8\nFinal answer: P = 0.7", peft_config=None, **settings):
    args = SFTConfig(str(folder), **COMMON | {"per_device_train_batch_size": 2} | settings)
    model, tokenizer = (model, None) if isinstance(model, str) else model or forecaster()
    rows = (
        prompts(8)
        .remove_columns("outcome")
        .add_column("completion", [[{"role": "assistant", "content": reply}]] * 8)
    )
    return SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, peft_config=peft_config)


def watch_rewards(trainer):
    """A list that fills with what TRL itself gathered: each batch's mode, completions and rewards."""
    batches, calculate = [], trainer._calculate_rewards

    def watched(inputs, prompts, completions, completion_ids):
        rewards = calculate(inputs, prompts, completions, completion_ids)
        batches.append(
            {
                "training": trainer.model.training,
                "stated": [stated(completion) for completion in completions],
                "outcome": [row.get("outcome") for row in inputs],
                "rewards": rewards.tolist(),
            }
        )
        return rewards

    trainer._calculate_rewards = watched
    return batches


class Listener(TrainerCallback):
    """Hears what `report_to`'s integrations hear."""

    def __init__(self):
        self.heard = []

    def on_log(self, args, state, control, logs, **_):
        self.heard.append({**logs, "step": state.global_step})


def logged(log, name):
    return {entry["step"]: entry[name] for entry in log if name in entry}


def sampled_afresh(model, path, adapter=None):
    settings = MeasureSettings.of(**SAMPLING, samples_per_question=4)
    return rollout(QUESTIONS, TransformersBackend(model, adapter=adapter, dtype="float32"), settings, path)


def logprobs(records):
    return np.concatenate([record.logprobs for record in records])
