"""Messages to token ids and back, the same way for every local backend."""

import re
import threading
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from jinja2 import TemplateError

from martingale_trl.backends.adapters import has_tokenizer, saved_template
from martingale_trl.backends.backend import SLOT_DIGITS, Answer, Request, SamplingSettings
from martingale_trl.backends.chat_template import (
    ASKED,
    REPLY,
    THINKING_MARKS,
    TemplateFacts,
    token_text,
)
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import Message
from martingale_trl.data.thinking import KNOWN_MARKS
from martingale_trl.data.trace_text import answer_end, open_thinking
from martingale_trl.errors import MartingaleError
from martingale_trl.hub_errors import loading

_TAIL_TOKENS = 16
# Put inside a special token's spelling in users' text. The two sides are then tokenised apart, as plain text.
_CUT = "\ufdd0\ufdd1"


def load_tokenizer(source: str, **options: Any) -> Any:
    from transformers import AutoTokenizer

    with loading("the tokenizer", source):
        return AutoTokenizer.from_pretrained(source, **options)


class ChatTokenizer:
    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any] | None = None, **load_options: Any
    ) -> None:
        """`tokenizer` is a name, a folder or a tokenizer object."""
        if isinstance(tokenizer, str):
            tokenizer = load_tokenizer(tokenizer, **load_options)
        if not tokenizer.chat_template:
            raise MartingaleError(
                f"{tokenizer.name_or_path}: the tokenizer has no chat template. "
                "Use an instruction-tuned model, or save a chat_template.jinja in the model's folder."
            )
        self.tokenizer = tokenizer
        self._template_kwargs = template_kwargs or {}
        _refuse_misspelt(self._template_kwargs, tokenizer.chat_template)
        self._breaks_line: dict[int, bool] = {}
        # Some models' thinking marks are special tokens, and a trace must show them.
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        marks = ["".join(m) for m in KNOWN_MARKS if m.open.startswith(tuple(special.values()))]
        self._unspoken = {i for i, text in special.items() if not any(text in each for each in marks)}
        self._lock = threading.Lock()  # A tokenizer encodes for one thread at a time.
        self._encode_cut = lru_cache(maxsize=4096)(self._encode_pieces)
        self.tokens_matching = cache(self._tokens_matching)

    def identity(self) -> dict[str, Any]:
        template = fingerprint(self.tokenizer.chat_template)
        return {"chat_template": template, "chat_template_kwargs": self._template_kwargs or None}

    def encode(self, messages: list[Message], **template_options: Any) -> list[int]:
        """The prompt's tokens. Only the template writes special tokens: the messages stay text."""
        self.template.require_system_is_shown(messages, self.tokenizer.name_or_path)
        try:
            prompt = self._render([self._with_cuts(message) for message in messages], **template_options)
        except TemplateError as error:
            raise MartingaleError(
                f"{self.tokenizer.name_or_path}: the chat template refused the prompt ({error}). "
                "If it takes no system prompt, move that text into the user template."
            ) from error
        # The model has seen a last space only as part of the reply's first token, so that is the lead-in.
        start, _, rest = prompt.removesuffix(" ").partition(_CUT)
        return self._ids(start) + self._encode_pieces(rest)

    def encode_part(self, text: str, users: Sequence[str] = ()) -> list[int]:
        """Text in the middle of a turn. The parts of it that are listed in `users` stay text."""
        for part in sorted(users, key=len, reverse=True):
            text = text.replace(part, self._cut(part))
        return self._encode_cut(text)

    def prompts(self, requests: Sequence[Request], at_next_token: bool = False) -> dict[int, list[int]]:
        """Each request's tokens, prefill included. That is appended, since templates rewrite thinking."""
        prompts = {}
        messages, ids = None, []
        for index, request in enumerate(requests):
            if request.wanted and request.prefill.endswith("0."):
                self._require_digits_apart()
            options = {"enable_thinking": False} if at_next_token and request.is_plain else {}
            if (request.messages, options) != messages:
                messages, ids = (request.messages, options), self.encode(request.messages, **options)
            prompts[index] = ids + (request.prefill_ids or self.encode_part(request.prefill))
        return prompts

    def reply_limit(self, request: Request, prompt_ids: list[int], context: float) -> float:
        """The most tokens that fit between the prompt and what will be written after the reply."""
        closing = len(self.encode_part(request.closing)) + SLOT_DIGITS if request.closing else 0
        return context - len(prompt_ids) - closing

    @property
    def end_ids(self) -> list[int]:
        """An adapter's tokenizer may end a turn with another token than its model's config does."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def turn_opening(self, messages: list[Message]) -> str:
        return self.tokenizer.decode(self.encode(messages)[-_TAIL_TOKENS:])

    @cached_property
    def template(self) -> TemplateFacts:
        return TemplateFacts.of(self._render_if_taken)

    @cached_property
    def lead_in(self) -> str:
        """With it in front, a written reply gets the tokens that the template gives that reply."""
        if not (prompt := self._render_if_taken([ASKED])):
            return ""
        between = " " if prompt.endswith(" ") else ""
        between += self.template.lead_in
        own = self._ids(prompt + self.template.lead_in + REPLY["content"])
        # Some tokenizers put a space before the first word after a special token.
        for lead_in in (between, f" {between}"):
            if own == self.encode([ASKED]) + self.encode_part(lead_in + REPLY["content"]):
                return lead_in
        raise MartingaleError(
            f"{self.tokenizer.name_or_path}: the tokenizer joins the end of the chat template's prompt to "
            "the reply, so a written reply would not have the model's own tokens. Set two_turn."
        )

    def _render(self, messages: list[Message], **template_options: Any) -> str:
        options = self._template_kwargs | template_options
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **options
        )

    def _render_if_taken(self, messages: list[Message]) -> str:
        try:
            return self._render(messages)
        except TemplateError:
            return ""

    def _ids(self, text: str) -> list[int]:
        with self._lock:
            return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _encode_pieces(self, text: str) -> list[int]:
        return [token for piece in text.split(_CUT) if piece for token in self._encode_piece(piece)]

    def _encode_piece(self, text: str) -> list[int]:
        """By itself, text may get a space in front, as though it opened a document."""
        for lead in ("\n", "a", "0", ")", ""):
            alone, whole = self._ids(lead), self._ids(lead + text)
            if whole[: len(alone)] == alone:
                break
        return whole[len(alone) :]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        """Some tokenizers do not flag their role and thinking marks, and some add plain words as tokens."""
        template = str(self.tokenizer.chat_template)
        spellings = [
            token.content
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.special
            or token.content in THINKING_MARKS
            or (token.content in template and not token.content.isalnum())
        ]
        longest_first = sorted((text for text in spellings if len(text.strip()) > 1), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _cut(self, text: str, keeping: Collection[str] = ()) -> str:
        def cut(found: re.Match[str]) -> str:
            spelling = found[0]
            return spelling if spelling in keeping else spelling[0] + _CUT + self._cut(spelling[1:])

        return self._special.sub(cut, text)

    def _with_cuts(self, message: Message) -> Message:
        if not isinstance(content := message.get("content"), str):
            return message
        # An earlier reply's thinking is the template's to keep or to drop.
        keeping = THINKING_MARKS if message["role"] == "assistant" else ()
        return message | {"content": self._cut(content, keeping)}

    @cached_property
    def _token_texts(self) -> dict[int, str]:
        """Each token as it reads in the middle of a text. Alone, " 5" may decode as "5"."""
        texts = {i: token_text(spelling) for spelling, i in sorted(self.tokenizer.get_vocab().items())}
        anchor = self.encode_part("a")
        return {i: text if text.isascii() else self.decode([i], after=anchor) for i, text in texts.items()}

    def _tokens_matching(self, pattern: str) -> dict[int, str]:
        matches = re.compile(pattern).fullmatch
        return {i: text for i, text in self._token_texts.items() if matches(text)}

    def _require_digits_apart(self) -> None:
        if joined := self.tokens_matching(r" ?0?\.[0-9]+"):
            raise MartingaleError(
                f"{self.tokenizer.name_or_path}: the tokenizer joins the decimal point to digits, as in "
                f'{min(joined.values())!r}, so a belief cannot be read after a written "0.". Set two_turn.'
            )

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """`after` is what came before in the same turn: a leading space may depend on it."""
        if after:
            lead, whole = self.decode(after[-4:]), self.decode([*after[-4:], *ids])
            if whole.startswith(lead):
                return whole[len(lead) :]
        spoken = [token for token in ids if token not in self._unspoken]
        return self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)

    def early_end(
        self,
        request: Request,
        settings: SamplingSettings,
        prompt_ids: list[int],
        ids: list[int],
        checked: int = 0,
    ) -> int | None:
        """How many tokens to keep, if one past the `checked` completes a stop string or the final answer."""
        for length in range(checked + 1, len(ids) + 1):
            if (kept := self._before_stop(request, ids[:length])) is not None:
                return kept
            if settings.stop_at_answer and self._ends_at_answer(prompt_ids, ids[:length]):
                return length
        return None

    def _before_stop(self, request: Request, ids: list[int]) -> int | None:
        for stop in request.stop:
            start = max(len(ids) - len(stop) - 1, 0)
            spelt = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)  # special tokens too
            if stop in (tail := spelt(ids[start:])):
                ends = range(len(ids), start - 1, -1)
                return next(end for end in ends if len(spelt(ids[start:end])) <= tail.index(stop))
        return None

    def answer(
        self,
        request: Request,
        prompt_ids: list[int],
        ids: list[int],
        logprobs: list[float] | None,
        end: str | None,
    ) -> Answer:
        prefill = len(request.prefill_ids or self.encode_part(request.prefill))
        return Answer(
            text=self.decode(ids, after=prompt_ids if prefill else ()),
            finish_reason=end,
            prompt_ids=prompt_ids[: len(prompt_ids) - prefill],
            completion_ids=ids,
            logprobs=None if logprobs is None else logprobs[: len(ids)],
            prompt_tokens=len(prompt_ids),
            completion_tokens=len(ids),
        )

    def next_tokens_answer(
        self, request: Request, prompt_ids: list[int], logprobs: dict[int, float]
    ) -> Answer:
        """`logprobs` are by token: those of the wanted tokens and perhaps others, or of the likeliest."""
        if request.wanted:
            texts = self.tokens_matching(request.wanted)
        else:
            texts = {token: self.decode([token]) for token in logprobs}
        return Answer(
            next_tokens=[(text, logprobs[token]) for token, text in texts.items()],
            next_token_ids=list(texts) if request.wanted else None,
            prompt_tokens=len(prompt_ids),
            completion_tokens=1,
        )

    def _ends_at_answer(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> bool:
        """Whether the last token completes the final answer's line. Cheap enough to ask after every token."""
        last = completion_ids[-1]
        if last not in self._breaks_line:
            self._breaks_line[last] = "\n" in self.decode([last])
        if not self._breaks_line[last]:
            return False
        # Some chat templates open the thinking themselves.
        starts_in_thinking = open_thinking(self.decode(prompt_ids[-_TAIL_TOKENS:])) is not None
        return answer_end(self.decode(completion_ids), starts_in_thinking) is not None


class Tokenizers:
    """The user's if one is `given`. Otherwise what was saved with an adapter comes before the model's own."""

    def __init__(
        self, given: Any, model: str, template_kwargs: dict[str, Any] | None, **load_options: Any
    ) -> None:
        self._given, self._model = given, model
        self._template_kwargs, self._load_options = template_kwargs, load_options

    def for_adapter(self, adapter: str | None) -> ChatTokenizer:
        if self._given is not None or adapter is None:
            return self._usual
        template = saved_template(adapter)
        if has_tokenizer(adapter):
            tokenizer = load_tokenizer(adapter, **self._load_options)
        elif template:
            tokenizer = load_tokenizer(self._model, **self._load_options)
        else:
            return self._usual
        tokenizer.chat_template = template or self._usual.tokenizer.chat_template
        return ChatTokenizer(tokenizer, self._template_kwargs)

    @cached_property
    def _usual(self) -> ChatTokenizer:
        """Loaded only if needed: an adapter's base may have no chat template."""
        source = self._model if self._given is None else self._given
        return ChatTokenizer(source, self._template_kwargs, **self._load_options)


class TokenizingBackend:
    """One that applies the chat template itself, and so can continue any turn."""

    _chat: ChatTokenizer
    parallel_calls = 1

    def can_prefill(self) -> bool:
        return True

    def turn_opening(self, messages: list[Message]) -> str:
        return self._chat.turn_opening(messages)

    def turn_lead_in(self) -> str:
        return self._chat.lead_in

    def encode(self, text: str, users: Sequence[str] = ()) -> list[int]:
        return self._chat.encode_part(text, users)

    def _remove_too_long(
        self, requests: Sequence[Request], prompts: dict[int, list[int]], context: float
    ) -> Iterator[tuple[int, Answer]]:
        """Take out the prompts that leave no room for a reply, and yield a failed answer for each."""
        for index, ids in list(prompts.items()):
            if self._chat.reply_limit(requests[index], ids, context) < 1:
                del prompts[index]
                error = f"context too long: {len(ids)} prompt tokens, and the model takes {context}"
                yield index, Answer(error=error)


def _refuse_misspelt(template_kwargs: dict[str, Any], chat_template: object) -> None:
    """A template ignores a name that it does not use, which suits another model's but not a typo."""
    words = set(re.findall(r"\w+", str(chat_template)))
    for name in template_kwargs.keys() - words:
        if close := get_close_matches(name, words, n=1, cutoff=0.9):
            raise MartingaleError(f"the chat template has no `{name}`. Did you mean `{close[0]}`?")
