"""Messages to token ids and back, the same way for every local backend."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

from jinja2 import TemplateError

from martingale_trl.backends.backend import Answer, Request, SamplingSettings
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import Message
from martingale_trl.data.thinking import KNOWN_MARKS
from martingale_trl.data.trace_text import answer_end, open_thinking
from martingale_trl.errors import MartingaleError
from martingale_trl.hub_errors import loading

_TAIL_TOKENS = 16


class ChatTokenizer:
    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any] | None = None, **load_options: Any
    ) -> None:
        """`tokenizer` is a name, a folder or a tokenizer object."""
        if isinstance(tokenizer, str):
            from transformers import AutoTokenizer

            with loading("the tokenizer", tokenizer):
                tokenizer = AutoTokenizer.from_pretrained(tokenizer, **load_options)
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
        self.encode_part = cache(self._encode_part)
        self.tokens_matching = cache(self._tokens_matching)

    def identity(self) -> dict[str, Any]:
        template = fingerprint(self.tokenizer.chat_template)
        return {"chat_template": template, "chat_template_kwargs": self._template_kwargs or None}

    def encode(self, messages: list[Message], **template_options: Any) -> list[int]:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=True,
                return_dict=False,
                **self._template_kwargs | template_options,
            )
        except TemplateError as error:
            raise MartingaleError(
                f"{self.tokenizer.name_or_path}: the chat template refused the prompt ({error}). "
                "If it takes no system prompt, move that text into the user template."
            ) from error

    def prompts(self, requests: Sequence[Request], **template_options: Any) -> dict[int, list[int]]:
        """Each request's tokens, prefill included. That is appended, since templates rewrite thinking."""
        prompts = {}
        messages, ids = None, []
        for index, request in enumerate(requests):
            options = {} if request.prefill else template_options
            if (request.messages, options) != messages:
                messages, ids = (request.messages, options), self.encode(request.messages, **options)
            prompts[index] = ids + (request.prefill_ids or self.encode_part(request.prefill))
        return prompts

    def turn_opening(self, messages: list[Message]) -> str:
        return self.tokenizer.decode(self.encode(messages)[-_TAIL_TOKENS:])

    def _encode_part(self, text: str) -> list[int]:
        """By itself, text may get a space in front, as though it opened a document."""
        for lead in ("\n", "a", "0", ")", ""):
            alone, whole = self.tokenizer([lead, lead + text], add_special_tokens=False).input_ids
            if whole[: len(alone)] == alone:
                break
        return whole[len(alone) :]

    def _tokens_matching(self, pattern: str) -> dict[int, str]:
        """By their spelling in the vocabulary, which tells "5" from " 5" where decoding one token may not."""
        return {
            i: text for text, i in sorted(self.tokenizer.get_vocab().items()) if re.fullmatch(pattern, text)
        }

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


class TokenizingBackend:
    """One that applies the chat template itself, and so can continue any turn."""

    _chat: ChatTokenizer

    def can_prefill(self) -> bool:
        return True

    def turn_opening(self, messages: list[Message]) -> str:
        return self._chat.turn_opening(messages)

    def encode(self, text: str) -> list[int]:
        return self._chat.encode_part(text)


def _refuse_misspelt(template_kwargs: dict[str, Any], chat_template: object) -> None:
    """A template ignores a name that it does not use, which suits another model's but not a typo."""
    words = set(re.findall(r"\w+", str(chat_template)))
    for name in template_kwargs.keys() - words:
        if close := get_close_matches(name, words, n=1, cutoff=0.9):
            raise MartingaleError(f"the chat template has no `{name}`. Did you mean `{close[0]}`?")


def remove_too_long(prompts: dict[int, list[int]], context: float) -> Iterator[tuple[int, Answer]]:
    """Take out the prompts that leave no room for a reply, and yield a failed answer for each."""
    for index in [index for index, ids in prompts.items() if len(ids) >= context]:
        length = len(prompts.pop(index))
        yield index, Answer(error=f"context too long: {length} prompt tokens, and the model takes {context}")
