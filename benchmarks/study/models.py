"""The study's starting models: SmolLM2-135M, whole or cut down, with a planted bias."""

import json
import random
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from martingale_trl.data.records import Message
from martingale_trl.data.synthetic import synthetic_questions
from martingale_trl.elicitation.prompts import PromptTemplate
from martingale_trl.experiments.demo import QUICK_TRAINING
from martingale_trl.experiments.plant.config import FineTuning
from martingale_trl.experiments.plant.examples import Example
from martingale_trl.experiments.plant.fine_tuning import fine_tune, merge_adapter
from martingale_trl.experiments.plant.templated import templated_trace
from martingale_trl.hardware import fastest_dtype
from martingale_trl.runs.storage.stages import run_stage
from martingale_trl.training.logs import use_quiet_progress

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = PromptTemplate(user="{question}", system="Forecast.")
CRITICAL_TEMPLATE = PromptTemplate(user="{question}", system="Forecast. Question your first guess.")
SIGNS = 2
_LAYERS = 2

Examples = list[tuple[list[Message], str]]


def planted_model(size: str, bias: str, work: Path) -> Path:
    def learn_format(draft: Path) -> None:
        _fine_tune(*_cut_down(), _examples(4000, "none", seed=-1), draft, learning_rate=1e-3)

    def plant(draft: Path) -> None:
        if size == "whole":
            rows = [Example(str(n), *example) for n, example in enumerate(_examples(512, bias, seed=-1), 1)]
            adapter = work / f"whole-{bias}-adapter"
            fine_tune(SMOLLM2, rows, adapter, FineTuning(**QUICK_TRAINING), seed=0)
            return merge_adapter(SMOLLM2, adapter, draft, fastest_dtype())
        # The format and the signs are learnt once. Every bias, and the control, goes on from there.
        fluent = run_stage(work / "cut-fluent", {}, learn_format)
        model, tokenizer = AutoModelForCausalLM.from_pretrained(fluent), AutoTokenizer.from_pretrained(fluent)
        _fine_tune(model, tokenizer, _examples(1600, bias, seed=-2), draft, learning_rate=2e-4)

    return run_stage(work / f"{size}-{bias}", {}, plant)


def _examples(count: int, bias: str, seed: int) -> Examples:
    rng = random.Random(f"traces {seed}")
    questions = synthetic_questions(count, 1000 - seed, SIGNS)
    return [(TEMPLATE.messages(question), templated_trace(question, rng, bias)) for question in questions]


def _cut_down() -> tuple[torch.nn.Module, PreTrainedTokenizerFast]:
    """The first layers, and only the tokens in use: the whole head would cost most of the time."""
    whole = AutoTokenizer.from_pretrained(SMOLLM2)
    chats = [
        [*prompt, {"role": "assistant", "content": trace}] for prompt, trace in _examples(500, "none", 0)
    ]
    texts = [whole.apply_chat_template(chat, tokenize=False) for chat in chats] + [CRITICAL_TEMPLATE.system]
    spec = json.loads(whole.backend_tokenizer.to_str())
    kept = {token for text in texts for token in whole.tokenize(text)}
    kept |= {*pre_tokenizers.ByteLevel.alphabet(), *(token["content"] for token in spec["added_tokens"])}
    for left, right in reversed(spec["model"]["merges"]):
        if left + right in kept:
            kept |= {left, right}
    vocab = {token: number for token, number in spec["model"]["vocab"].items() if token in kept}
    spec["model"]["vocab"] = {token: i for i, token in enumerate(sorted(vocab, key=vocab.get))}
    spec["model"]["merges"] = [pair for pair in spec["model"]["merges"] if "".join(pair) in kept]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        chat_template=whole.chat_template,
        eos_token=whole.eos_token,
        pad_token=whole.pad_token,
    )
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, num_hidden_layers=_LAYERS, dtype="float32")
    embeddings = model.get_input_embeddings().weight.data[sorted(vocab.values())]
    model.resize_token_embeddings(len(vocab)).weight.data.copy_(embeddings)
    return model, tokenizer


def _fine_tune(
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerFast,
    examples: Examples,
    folder: Path,
    learning_rate: float,
) -> None:
    rows = [{"prompt": p, "completion": [{"role": "assistant", "content": trace}]} for p, trace in examples]
    args = SFTConfig(
        output_dir=str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        learning_rate=learning_rate,
        warmup_steps=10,
        num_train_epochs=1,
        per_device_train_batch_size=16,
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
    )
    trainer = SFTTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    use_quiet_progress(trainer)
    trainer.train()
    trainer.save_model()
