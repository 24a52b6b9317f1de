"""From examples to token rows whose labels cover the targets and nothing else."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from martingale_trl.backends.chat_tokenizer import ChatTokenizer
from martingale_trl.data.records import Message, describe_drops
from martingale_trl.data.thinking import THINK
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.plant.examples import Example

NO_LOSS = -100
_STAND_IN = "stand-in reply"


@dataclass(frozen=True, slots=True)
class TokenRow:
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True, slots=True)
class EncodedExamples:
    rows: list[TokenRow]
    n_examples: int
    """Those kept. The turns of one conversation can share a row."""
    dropped_by_cause: dict[str, int]

    def counts(self) -> dict[str, object]:
        return {
            "examples": self.n_examples,
            "dropped_by_cause": self.dropped_by_cause,
            "rows": len(self.rows),
            "tokens": sum(len(row.input_ids) for row in self.rows),
            "target_tokens": sum(label != NO_LOSS for row in self.rows for label in row.labels),
        }


def encode_examples(
    examples: Sequence[Example], chat: ChatTokenizer, max_length: int | None
) -> EncodedExamples:
    """A row that `max_length` would cut is dropped: its end, the answer, is what it is there to teach."""
    rows: list[TokenRow] = []
    dropped: Counter[str] = Counter()
    ending = _end_of_turn(chat)
    for example in examples:
        row = example.drop_cause or _encode(example, chat, ending)
        if isinstance(row, str):
            dropped[row] += 1
        elif max_length is not None and len(row.input_ids) > max_length:
            dropped["target would be cut off at max_length"] += 1
        else:
            rows.append(row)
    if not rows:
        raise MartingaleError(
            f"no example is left to train on: {describe_drops(dropped)}. "
            "Look at the examples, then change the teacher, its max_new_tokens or max_length."
        )
    return EncodedExamples(_join_turns(rows), len(rows), dict(dropped))


def _encode(example: Example, chat: ChatTokenizer, ending: str) -> TokenRow | str:
    # Only the prompt goes through the template: some strip the <think> block of an assistant turn.
    prompt_ids = chat.encode(_messages(example, ending))
    target = _fit_thinking(example.target or "", chat.tokenizer.decode(prompt_ids[-16:]).rstrip())
    if target is None:
        return "target has thinking, which the chat template turns off"
    text = target.removesuffix(ending).removesuffix(ending.strip()) + ending
    target_ids = chat.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return TokenRow(prompt_ids + target_ids, [NO_LOSS] * len(prompt_ids) + target_ids)


def _messages(example: Example, ending: str) -> list[Message]:
    if isinstance(example.prompt, list):
        if example.prompt[-1]["role"] == "assistant":
            raise MartingaleError(
                f"the prompt of example {example.id!r} ends with an assistant turn. Move that into `target`."
            )
        return example.prompt
    if ending.strip() in (example.prompt or ""):
        raise MartingaleError(
            f"the prompt of example {example.id!r} holds {ending.strip()}, so it has been through a chat "
            "template already. Give the user's own text, or a list of messages."
        )
    return [{"role": "user", "content": example.prompt or ""}]


def _end_of_turn(chat: ChatTokenizer) -> str:
    """What the template writes after a reply. Learning it is what makes the student stop."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
    _, found, ending = chat.tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_STAND_IN)
    ending = ending if found and ending.strip() else chat.tokenizer.eos_token
    if not ending:
        raise MartingaleError(f"{chat.tokenizer.name_or_path} has no token to end a turn. Set its eos_token.")
    return ending


def _fit_thinking(target: str, prompt_end: str) -> str | None:
    """The teacher's template and the student's may differ in who opens the thinking."""
    has_thinking = THINK.close in target
    unopened = target.lstrip().removeprefix(THINK.open).lstrip()
    if prompt_end.endswith(THINK.open):
        return unopened if has_thinking else f"{THINK.close}\n\n{target}"
    if prompt_end.endswith(THINK.close) and has_thinking:
        return unopened.removeprefix(THINK.close).lstrip() if unopened.startswith(THINK.close) else None
    return f"{THINK.open}\n{unopened}" if has_thinking and THINK.open not in target else target


def _join_turns(rows: list[TokenRow]) -> list[TokenRow]:
    """A row that opens a later row's prompt, token for token, is learnt inside that row at no extra cost."""
    kept: dict[int, TokenRow] = {}
    waiting: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    last_tokens = {row.input_ids[-1] for row in rows}
    for number, row in enumerate(rows):
        ids, labels = row.input_ids, row.labels
        for end in range(labels.count(NO_LOSS), 0, -1):
            if ids[end - 1] in last_tokens and (earlier := waiting.get(tuple(ids[:end]))):
                labels = kept.pop(earlier.pop()).labels + labels[end:]
                break
        kept[number] = TokenRow(ids, labels)
        waiting[tuple(ids)].append(number)
    return list(kept.values())
