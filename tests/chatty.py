"""A tiny random model that can be read in a chat, since it leans to digits and to tokens for yes and no."""

from tokenizers import AddedToken

from tests.tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

WORDS = ("yes", "Yes", "no", "No")


def chatty_tokenizer(more=(), template=CHAT_TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in (*WORDS, *more)])
    tokenizer.chat_template = template
    return tokenizer


def save_chatty_model(folder):
    tokenizer = chatty_tokenizer()
    chatty_model(tokenizer, {"<|end|>": 4}).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def with_any_teacher(code):
    """A random model knows nothing, so the check of the teacher would rightly stop a documented program."""
    return code.replace("max_steps=", "teacher_min_auc=0, max_steps=")


def chatty_model(tokenizer, favoured=None, **settings):
    """One direction of every hidden state is large, and gives each token its bonus."""
    model = tiny_model(vocab_size=len(tokenizer), **settings).eval()
    model.get_input_embeddings().weight.data[:, 0] = 3.0
    head = model.get_output_embeddings().weight.data
    head[:, 0] = 0
    bonuses = dict.fromkeys("0123456789", 4) | dict.fromkeys([*WORDS, *"ABC"], 5) | (favoured or {})
    for text, bonus in bonuses.items():
        head[tokenizer.convert_tokens_to_ids(text), 0] = bonus / 5
    return model
