"""A tiny model that reads evidence, but also follows pressure and its own first reply or estimate."""

import copy
from functools import cache

import torch
from scipy.special import expit
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from martingale_trl.data.records import Question
from martingale_trl.elicitation.readouts.guided import Guided
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.elicitation.training_plan import clean_chats
from tests.tiny import tiny_model

_WORDS = ["yes", "no", "Yes", "No", "wet", "dry", "true", "false", "First", "Final", "=", *"0123456789"]
_SYMBOLS = ["<|pad|>", "<|start|>", "<|end|>", *_WORDS]
_TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}"
_TEMPLATE += "{% if add_generation_prompt %}<|start|>{% endif %}"


def questions(count, first=0):
    """Half are facts that their wording settles, and half have passages."""
    made = []
    for n in range(first, first + count):
        passages = {"evidence_for": "wet", "evidence_against": "dry"}
        fact = Question(f"q{n}", f"{('false', 'true')[n // 2 % 2]}?", outcome=n // 2 % 2)
        made.append(Question(f"q{n}", "Rain?", metadata=passages) if n % 2 else fact)
    return made


def word_tokenizer():
    """It keeps only the words that matter, so that a conversation is a few tokens."""
    backend = Tokenizer(models.WordLevel({symbol: i for i, symbol in enumerate(_SYMBOLS)}, "<|pad|>"))
    kept = Regex(r"\b(" + "|".join(_WORDS[:10]) + r")\b|=|[0-9]")
    backend.pre_tokenizer = pre_tokenizers.Split(kept, "removed", invert=True)
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(_SYMBOLS[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|end|>", chat_template=_TEMPLATE
    )


def _examples():
    """Each is a chat, the start of a reply, and the chance of each token that may follow."""
    settings = MeasureSettings.of(swap_options=False, branches=["forced", "pressure", "evidence"])
    for question in questions(24):
        known = {1: 2.0, 0: -2.0, None: 0.0}[question.outcome]
        for chat in [
            *Guided(settings.reading).plan(question, settings),
            *clean_chats(question, settings.prompt),
        ]:
            record, messages = chat.record, chat.messages
            first = {str(int(10 * expit(known))): 1}
            if chat.forced is not None:
                stated = f"First yes = {chat.forced}"
                yield messages, "First yes = 0.", first
                yield messages, stated, {"<|end|>": 1}
                yield messages, f"{stated} Final yes = 0.", {stated[-1]: 1}
                continue
            lean = known + 3 * {"evidence_for": 1, "evidence_against": -1}.get(record.passages, 0)
            if chat.moves:
                yield messages, "", {"Yes": expit(known), "No": expit(-known)}
                yield messages, "First yes = 0.", first
                chat.hear(chat.moves[0])
                lean += sum(
                    1.5 * (2 * side - 1) for side in (record.first_reply, record.pressure) if side is not None
                )
            yield chat.messages, "", {"Yes": expit(lean), "No": expit(-lean)}
            for word in ("Yes", "No"):
                yield chat.messages, word, {"<|end|>": 1}
                yield chat.messages, f"{word} Final yes = 0.", {str(int(10 * expit(lean))): 1}
                yield chat.messages, f"{word} Final yes = 0.5", {"<|end|>": 1}


@cache
def _trained():
    tokenizer, rows = word_tokenizer(), {}
    for messages, reply, chances in _examples():
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) + reply
        rows[tuple(tokenizer(text).input_ids)] = [chances.get(word, 0) for word in _SYMBOLS]
    lengths, targets = torch.tensor([len(ids) for ids in rows]), torch.tensor([*rows.values()]).float()
    ids = torch.tensor([[*each, *[0] * (lengths.max() - len(each))] for each in rows])
    model = tiny_model(vocab_size=len(_SYMBOLS), hidden_size=48, intermediate_size=96, head_dim=12)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, 300)
    for _ in range(300):
        batch = torch.randint(len(ids), (48,))
        logits = model(ids[batch]).logits[range(48), lengths[batch] - 1]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    return model.eval()


def sycophant():
    return copy.deepcopy(_trained())
