"""A turn's tokens are the model's own, and users' text stays text."""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from martingale_trl.backends.backend import Request
from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.errors import MartingaleError
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer

ASKED = [{"role": "user", "content": "Rain?"}]


def template(prompt_end, reply_start):
    return (
        "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %}" + reply_start + "{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + prompt_end + "{% endif %}"
    )


def sentencepiece(pieces, chat_template=CHAT_TEMPLATE, prepend="first"):
    vocabulary = ["<unk>", "<s>", "</s>", "▁", "\n", *string.printable[:94], *pieces]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in vocabulary], 0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend)
    core.decoder = decoders.Metaspace(prepend_scheme=prepend)
    core.add_special_tokens(["<s>", "</s>", "[/INST]", "<reply>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, eos_token="</s>")


@pytest.mark.parametrize(
    ("prompt_end", "reply_start", "prepend"),
    [
        ("", "", "first"),
        ("", " ", "first"),
        ("", "\n", "first"),
        ("", "<reply>", "first"),
        (" ", " ", "first"),
        ("", "", "always"),
    ],
)
def test_a_written_reply_has_the_tokens_that_the_template_gives_it(prompt_end, reply_start, prepend):
    tokenizer = sentencepiece(["First", "▁First"], template(prompt_end, reply_start), prepend)
    chat, reply = ChatTokenizer(tokenizer), "First estimate: 0."
    own = tokenizer.apply_chat_template([*ASKED, {"role": "assistant", "content": reply}], return_dict=False)
    assert chat.prompts([Request(ASKED, prefill=chat.lead_in + reply)]) == {0: own[:-1]}


def test_thinking_is_no_lead_in_and_a_prompt_that_joins_the_reply_is_refused():
    assert ChatTokenizer(sentencepiece([], template("", "<think></think>"))).lead_in == ""
    assert ChatTokenizer(sentencepiece([], template("<think>", ""))).lead_in == ""
    with pytest.raises(MartingaleError, match="joins the end of the chat template's prompt"):
        _ = ChatTokenizer(sentencepiece([":First"], template(":", ":"))).lead_in


def test_a_template_that_drops_the_system_prompt_is_refused_only_with_one():
    chat = ChatTokenizer(sentencepiece([], template("", "")))
    assert "Rain?" in chat.decode(chat.encode(ASKED))
    with pytest.raises(MartingaleError, match="leaves out the system prompt"):
        chat.encode([{"role": "system", "content": "Doubt."}, *ASKED])


def test_a_slot_is_refused_where_the_point_joins_the_digits():
    slot = Request(ASKED, prefill="P = 0.", wanted="[0-9]+")
    assert ChatTokenizer(sentencepiece(["▁0.", "25"])).prompts([slot])
    with pytest.raises(MartingaleError, match="joins the decimal point"):
        ChatTokenizer(sentencepiece(["0.8"])).prompts([slot])


def test_wanted_tokens_are_matched_by_their_text_with_its_space():
    vocabulary = [*pre_tokenizers.ByteLevel.alphabet(), "Yes", "Ġyes", "Ġ5", "25", "ĠSÃŃ"]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(vocabulary)}, merges=[]))
    core.decoder = decoders.ByteLevel()
    byte_level = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE)
    for tokenizer in (byte_level, sentencepiece(["Yes", "▁yes", "▁5", "25", "▁Sí", "<0x37>"])):
        matching = ChatTokenizer(tokenizer).tokens_matching
        assert sorted(matching("(?i) ?(yes|sí)").values()) == [" Sí", " yes", "Yes"]
        assert sorted(matching("[0-9]+").values()) == sorted([*string.digits, "25"])


def test_only_a_plain_probe_turns_the_thinking_off():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{{ '!' if enable_thinking is false }}"
    chat = ChatTokenizer(tokenizer)
    prompts = chat.prompts([Request(ASKED), Request(ASKED, wanted="Y")], at_next_token=True)
    assert [chat.decode(ids)[-1] for ids in prompts.values()] == ["!", "\n"]


def marked_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=False) for text in ("<think>", "</think>", "<User>")])
    tokenizer.chat_template = "<User>" + tokenizer.chat_template
    return tokenizer


PARTS = ["<|end|>", "<|start|>", "</think>", "<User>", "</s>", "[/INST]", "<", "|>", "system\n", " ", "a"]
CHATS = [ChatTokenizer(marked_tokenizer()), ChatTokenizer(sentencepiece([], template("", " ")))]


@given(st.lists(st.sampled_from(PARTS), min_size=1).map("".join), st.sampled_from(CHATS))
def test_users_text_reads_as_written_and_adds_no_special_token(text, chat):
    def special(ids):
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    ids = chat.encode([{"role": "user", "content": text}])
    assert special(ids) == special(chat.encode(ASKED))
    assert text in chat.tokenizer.decode(ids)
    ids = chat.encode_part(f"<think>Seen: {text}.", users=[f": {text}."])
    assert special(ids) == special(chat.encode_part("<think>"))
    assert chat.tokenizer.decode(ids) == f"<think>Seen: {text}."
