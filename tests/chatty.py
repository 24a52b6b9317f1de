"""A tiny random model that can be read in a chat, since it leans to digits and to tokens for yes and no."""

import torch
from tokenizers import AddedToken

from tests.tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

WORDS = ("yes", "Yes", "no", "No")


def chatty_tokenizer(more=(), template=CHAT_TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in (*WORDS, *more)])
    tokenizer.chat_template = template
    return tokenizer


def chatty_model(tokenizer, favoured=None, **settings):
    model = tiny_model(vocab_size=len(tokenizer), **settings).eval()
    bonus = torch.zeros(len(tokenizer))
    for text, value in (
        dict.fromkeys("0123456789", 4) | dict.fromkeys([*WORDS, *"ABC"], 5) | (favoured or {})
    ).items():
        bonus[tokenizer.convert_tokens_to_ids(text)] = value
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + bonus)
    return model
