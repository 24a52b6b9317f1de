"""From a record to its tokens and its loss mask."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise, takewhile
from typing import cast

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.data.records import Point, Record
from martingale_trl.data.thinking import KNOWN_MARKS
from martingale_trl.elicitation.turns import DIGITS
from martingale_trl.errors import MartingaleError
from martingale_trl.training.config import MartingaleConfig, PolicyConfig, loss_settings

UNLIKE_TEMPLATE = "thinking that the prompt rules out"
NO_NUMBER = "last sampled stretch is no number"
TOO_LONG = "longer than max_length"


@dataclass(frozen=True, eq=False)
class TokenizedRecord:
    """A record as the model sees it. Both masks run over the completion, and hold sampled tokens only."""

    record: Record
    prompt_ids: NDArray[np.int32]
    completion_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    """Tokens that get credit: the reward pushes on them."""
    scored: NDArray[np.bool_]
    """Tokens whose log-probs the loss needs: those that get credit, and those of the KL term."""
    temperature: float
    slots: tuple[int, ...] = ()
    """Places in the completion at which the loss needs the whole distribution over numbers."""
    is_held: bool = False
    """The trainer added it, to hold its number where the round's start had it. It has no reward."""

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.completion_ids)

    @cached_property
    def key(self) -> str:
        """Equal for rows whose log-probs are equal, whatever their place in a file or a batch."""
        parts = (self.prompt_ids, self.completion_ids, self.scored, np.float64(self.temperature))
        return hashlib.sha256(b"".join(hashlib.sha256(part.tobytes()).digest() for part in parts)).hexdigest()


def sampled_mask(record: Record) -> NDArray[np.bool_]:
    """For each of `completion_ids`, whether the model sampled it."""
    count = len(record.completion_ids or ())
    if record.sampled_mask and len(record.sampled_mask) != count:
        raise MartingaleError(
            f"its sampled_mask has {len(record.sampled_mask)} entries for {count} completion_ids. "
            "Give one for each token, or give sampled_spans and no ids."
        )
    return np.array(record.sampled_mask or [1] * count, dtype=bool)


def answer_mask(sampled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The first token of a guided row's final number, which is its last sampled stretch.

    It holds the tenths. Later digits get no credit, because no token stands for ending a number early.
    """
    starts = np.flatnonzero(sampled[1:] & ~sampled[:-1]) + 1
    if not len(starts):
        raise MartingaleError(
            "it has a prior_mean, but no sampled_mask or sampled_spans that shows its final number. Keep "
            "those columns, or use reward_mode='martingale'."
        )
    return np.arange(len(sampled)) == starts[-1]


class RecordTokenizer:
    """`vocab_size` is the model's, where it is known."""

    cuts_prompts = False
    """Only for a round that began under 0.2.0 or earlier, in which a long row lost its start."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        args: PolicyConfig,
        vocab_size: int | None = None,
    ) -> None:
        self._tokenizer, self._args, self._vocab_size = tokenizer, args, vocab_size
        self._scores_all = not isinstance(args, MartingaleConfig) or (
            loss_settings(args).beta > 0 and args.kl_scope == "completion"
        )
        self._credits_answer = isinstance(args, MartingaleConfig) and loss_settings(args).credits_answer
        self._shifts_slot = isinstance(args, MartingaleConfig) and loss_settings(args).shifts_slot
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._is_content = cache(lambda i: i not in special and bool(tokenizer.decode([i]).strip()))
        self._not_content = re.compile("|".join([*map(re.escape, special.values()), r"\s"]))
        # What the tokenizer puts before a text, such as BOS. What it puts after would end the prompt.
        word = self._ids("a")
        self._start_ids = list(takewhile(lambda i: i not in word, tokenizer("a").input_ids))

    def tokenize(self, record: Record) -> TokenizedRecord | str:
        """The record's tokens, or the cause for dropping it."""
        args = self._args
        if not (prompt_ids := self._prompt_ids(record)):
            return "empty prompt"
        if record.completion_ids and (record.sampled_mask or record.sampled_spans is None):
            completion_ids, sampled = self._checked_ids(record), sampled_mask(record)
        elif (repeated := self._repeated_opening(prompt_ids, record.completion or "")) is None:
            return UNLIKE_TEMPLATE
        else:
            completion_ids, sampled = self._ids_of_text(record, skip=repeated)
        self._require_in_vocabulary(max(prompt_ids + completion_ids))
        room = len(prompt_ids) if args.max_length is None else args.max_length - len(completion_ids)
        if room < (1 if self.cuts_prompts else len(prompt_ids)):
            return TOO_LONG
        loss_mask = self._loss_mask(record, completion_ids, sampled)
        if not loss_mask.any():
            return "no credited token"
        slots: tuple[int, ...] = ()
        if self._shifts_slot and record.prior_mean is not None:
            first, final = int(sampled.argmax()), int(loss_mask.argmax())
            if completion_ids[final] not in self.numbers:
                return NO_NUMBER
            draws_prior = record.branch == "own" and first < final and completion_ids[first] in self.numbers
            slots = (first, final) if draws_prior else (final,)
        return TokenizedRecord(
            record=record,
            prompt_ids=np.array(prompt_ids[-room:], dtype=np.int32),
            completion_ids=np.array(completion_ids, dtype=np.int32),
            loss_mask=loss_mask,
            scored=sampled if self._scores_all else loss_mask,
            temperature=self._temperature(record),
            slots=slots,
        )

    @cached_property
    def numbers(self) -> dict[int, float]:
        """The tokens that can follow "0.", and the belief that each gives."""
        return {token: float(f"0.{digits}") for token, digits in self._chat.tokens_matching(DIGITS).items()}

    def point_rows(self, point: Point, of: TokenizedRecord) -> list[TokenizedRecord]:
        """Rows that end at a point of the rollout `of`. An answer is read at temperature 1."""
        prompt_ids, place = (
            np.array(self._chat.encode(point.prompt), dtype=np.int32),
            len(point.completion_ids),
        )

        def row(ending: list[int], temperature: float, slots: tuple[int, ...]) -> TokenizedRecord:
            ids = np.array([*point.completion_ids, *ending], dtype=np.int32)
            scored = np.arange(len(ids)) == len(ids) - 1
            scored[:place] = point.ending_ids is not None
            return TokenizedRecord(of.record, prompt_ids, ids, scored, scored, temperature, slots)

        if point.option_ids is not None:
            return [row([token], 1.0, ()) for token in point.option_ids]
        # A slot needs the distribution at its place, whichever token stands there.
        return [row(point.ending_ids or [0], of.temperature, (place,))]

    def held_row(self, record: Record, temperature: float) -> TokenizedRecord:
        """For a record whose completion was written for the model, and ends at the number's slot."""
        ids = np.array([*self._ids(record.completion or ""), min(self.numbers)], dtype=np.int32)
        place, prompt_ids = len(ids) - 1, np.array(self._prompt_ids(record), dtype=np.int32)
        scored = np.arange(len(ids)) == place
        return TokenizedRecord(record, prompt_ids, ids, scored, scored, temperature, (place,), is_held=True)

    def _loss_mask(
        self, record: Record, completion_ids: list[int], sampled: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """The sampled tokens; of those the last k, or the answer; of those the ones with content."""
        mask = sampled.copy()
        if self._args.answer_credit_tokens is not None:
            mask[np.flatnonzero(sampled)[: -self._args.answer_credit_tokens]] = False
        elif self._credits_answer and record.prior_mean is not None and sampled.any():
            mask = answer_mask(sampled)
        if self._args.credit_content_only:
            mask &= np.array([self._is_content(token) for token in completion_ids], dtype=bool)
        return mask

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _prompt_ids(self, record: Record) -> list[int]:
        if record.prompt_ids or not record.prompt:
            return record.prompt_ids or []
        if isinstance(record.prompt, str):
            ids = self._ids(record.prompt)  # A text that a chat template rendered has its BOS already.
            return ids if ids[: len(self._start_ids)] == self._start_ids else self._start_ids + ids
        if self._tokenizer.chat_template is None:
            raise MartingaleError(
                "its prompt is a conversation, but the tokenizer has no chat template. "
                "Pass the sampler's tokenizer as processing_class, or give prompts as text."
            )
        # Only the prompt goes through the template: some rewrite the <think> block of an assistant turn.
        return self._chat.encode(record.prompt)

    @cached_property
    def _chat(self) -> ChatTokenizer:
        return ChatTokenizer(self._tokenizer, cast(dict | None, self._args.chat_template_kwargs))

    def _repeated_opening(self, prompt_ids: list[int], completion: str) -> int | None:
        """How many characters of the completion open thinking that the prompt has opened.

        A server strips the marks, and they are put back whether the model or its template wrote them.
        None where the completion opens thinking that cannot follow this prompt.
        """
        opened = next((marks for marks in KNOWN_MARKS if completion.lstrip().startswith(marks.open)), None)
        if opened is None:
            return 0
        ending = self._tokenizer.decode(prompt_ids[-64:])
        last = ending.rstrip()
        if last.endswith(opened.open):
            end = completion.index(opened.open) + len(opened.open)
            return len(completion) - len(completion[end:].removeprefix(ending[len(last) :]))
        return None if last.endswith((opened.close, *(marks.open for marks in KNOWN_MARKS))) else 0

    def _ids_of_text(self, record: Record, skip: int) -> tuple[list[int], NDArray[np.bool_]]:
        """Each stretch by itself, so that no token is part sampled and part written."""
        text, spans = record.completion or "", record.sampled_spans
        if spans is None and not all(record.sampled_mask or ()):
            raise MartingaleError("it has a sampled_mask but no completion_ids. Add those, or sampled_spans.")
        spans = [[0, len(text)]] if spans is None else spans
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        if edges != sorted(edges):
            raise MartingaleError(
                f"its sampled_spans {spans} must be in order, apart, and within the {len(text)} characters "
                "of its completion. If the text was edited, sample again."
            )
        ids: list[int] = []
        sampled: list[bool] = []
        for number, (start, end) in enumerate(pairwise(edges)):
            if stretch := text[max(start, skip) : end]:
                added = self._continuing_ids(stretch) if start or skip else self._ids(stretch)
                ids += added
                sampled += [number % 2 == 1] * len(added)
        return ids, np.array(sampled, dtype=bool)

    def _continuing_ids(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. After a line break, cut off again, it does not."""
        lead, ids = self._ids("\n"), self._ids(f"\n{text}")
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._ids(text)

    def _checked_ids(self, record: Record) -> list[int]:
        ids = record.completion_ids or []
        if record.completion is not None:
            decoded = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if self._not_content.sub("", decoded) != self._not_content.sub("", record.completion):
                raise MartingaleError(
                    "its completion_ids do not spell its completion, so another tokenizer made them or the "
                    "text was edited. Train the model that was sampled, or remove the prompt_ids and "
                    "completion_ids columns to train on the text."
                )
        return ids

    def _require_in_vocabulary(self, token: int) -> None:
        if self._vocab_size is not None and token >= self._vocab_size:
            raise MartingaleError(
                f"it holds token {token}, and the model's vocabulary has {self._vocab_size} entries. Use the "
                "model's own tokenizer. If tokens were added, pass a model whose embeddings are resized."
            )

    def _temperature(self, record: Record) -> float:
        if self._args.temperature is not None:
            return self._args.temperature
        if record.temperature == 0:
            raise MartingaleError(
                "it was decoded greedily (temperature 0), which gives no policy gradient. "
                "Sample at a temperature above 0, or set `temperature` to train on it anyway."
            )
        return 1.0 if record.temperature is None else record.temperature
