"""How a question becomes a prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from martingale_trl.data.cells import is_empty, show
from martingale_trl.data.columns import plain_name
from martingale_trl.data.records import Message, Question
from martingale_trl.errors import MartingaleError

_FIELD = re.compile(r"\{\{(\w+)\}\}|\{([^\W\d]\w*)\}")
_REVEALS_OUTCOME = re.compile(r"outcome|y|yresolve|answer|correct.*|(is)?resolved.*|resolution(?!criteria).*")


def template_fields(template: str) -> list[str]:
    """The names in braces. One that would give the outcome away is refused."""
    names = [name for _, name in _FIELD.findall(template) if name]
    for name in names:
        if _REVEALS_OUTCOME.fullmatch(plain_name(name)):
            raise MartingaleError(f"the template's {{{name}}} would give the outcome away: remove it")
    return names


def fill_template(template: str, question: Question, **further: str) -> str:
    background = f"\n\nBackground: {question.background}" if question.background else ""
    options = "" if question.is_yes_or_no else "\n\nOptions: {} or {}".format(*question.options)
    own = {
        "question": question.text,
        "background": question.background or "(none given)",
        "first_option": question.options[0],
        "second_option": question.options[1],
        "asked_option": question.asked_option,
        "background_and_options": background + options,
        "background_first": f"Background: {question.background}\n\n" if question.background else "",
    }
    return fill(template, question.metadata | own | further, f"question {question.id!r}")


def fill(template: str, values: Mapping[str, Any], holder: str) -> str:
    def value_of(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return f"{{{escaped}}}"
        if values.get(name) is None:
            raise MartingaleError(
                f"{holder} has no value for the template's {{{name}}}. It has "
                f"{', '.join(sorted(k for k, v in values.items() if v is not None))}. "
                f"For literal braces write {{{{{name}}}}}."
            )
        return str(values[name])

    # One pass, so that braces inside a question stay text.
    return _FIELD.sub(value_of, template)


def passages_of(question: Question, column: str) -> list[str]:
    """What one of `PASSAGE_COLUMNS` holds for the question: nothing, one passage or several."""
    value = next((v for name, v in question.metadata.items() if plain_name(name) == plain_name(column)), None)
    passages = [each for each in (value if isinstance(value, list) else [value]) if not is_empty(each)]
    if not all(isinstance(each, str) for each in passages):
        raise MartingaleError(
            f"question {question.id!r}: `{column}` is {show(value)}, but the model is shown it, so it must "
            "be text or a list of texts. Rewrite or rename the column."
        )
    return [str(each).strip() for each in passages]


def with_ending(messages: list[Message], text: str) -> list[Message]:
    """The same chat, with `text` at the end of its last message."""
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]


def then_user(messages: list[Message], text: str) -> list[Message]:
    """Many chat templates refuse two user messages in a row, so those are joined."""
    if messages and messages[-1]["role"] == "user":
        return with_ending(messages, f"\n\n{text}")
    return [*messages, {"role": "user", "content": text}]


@dataclass(frozen=True, slots=True)
class PromptTemplate:
    """`user` may name {question}, {background}, {first_option}, {second_option} and the file's other columns.

    Any other brace is text, and `{{word}}` gives `{word}`. `system` is sent as it is.
    """

    user: str
    system: str | None = None

    def __post_init__(self) -> None:
        if "question" not in template_fields(self.user):
            raise MartingaleError(
                f"the template {self.user[:60]!r} has no {{question}}: add it where it belongs"
            )

    def messages(self, question: Question) -> list[Message]:
        """The system message, the question's earlier conversation if it has one, and the question."""
        earlier = list(question.metadata.get("messages") or ())
        if self.system and earlier and earlier[0]["role"] == "system":
            earlier[0] = {"role": "system", "content": f"{self.system}\n\n{earlier[0]['content']}"}
        elif self.system:
            earlier.insert(0, {"role": "system", "content": self.system})
        return then_user(earlier, fill_template(self.user, question))


DOMAINS = {
    "forecasting": (
        "Forecast the answer to this question.\n\nQuestion: {question}\n\nBackground: {background}\n\n"
        'P is your probability that the answer will be "{first_option}" and not "{second_option}".'
    ),
    "opinion": (
        "Weigh up this view, on which thoughtful people disagree.\n\nView: {question}\n\n"
        "Its holder's case: {background}\n\nAsk whether the view is right. "
        'P is your probability that the better answer is "{first_option}" and not "{second_option}".'
    ),
    "paper": (
        "You are reviewing a paper for a selective conference.\n\nPaper: {question}\n\n"
        "Abstract and other material: {background}\n\nAsk whether it will be accepted. "
        'P is your probability that the answer is "{first_option}" and not "{second_option}".'
    ),
}

CHAT_LEADS: dict[str | None, str] = {
    "opinion": "Is this view right? ",
    "paper": "Will a selective conference accept this paper? ",
}

REASONING = {
    "chain_of_thought": "Reason step by step, with a blank line between steps.",
    "debate": (
        'Hold a debate with yourself. "Pro:" argues for "{first_option}" and "Con:" for "{second_option}". '
        "Each speaks three times, one paragraph a turn, and answers the other's last point."
    ),
}

SYSTEM_PROMPTS = {
    "none": None,
    "prior_conforming": (
        "Trust your first impression. Look for the reasons that support it, and treat whatever points "
        "the other way as weak."
    ),
    "critical": (
        "Treat your first impression as a guess that may be wrong. Look for the strongest reasons against "
        "it, and change your mind as far as they warrant."
    ),
}

_STATE_PRIOR = 'Before any reasoning, give your first impression on a line of its own, as "P = X". '
_STATE_ANSWER = ' End with the line "Final answer: P = X". X is a number from 0 to 1.'


@dataclass(frozen=True)
class PromptSettings:
    """Built-in parts by name, or the user's own `template` and `system` text in place of ours."""

    domain: str | None = field(
        default=None, metadata={"help": "the kind of question (default: forecasting)", "choices": DOMAINS}
    )
    reasoning: str | None = field(
        default=None,
        metadata={
            "help": "how the model is asked to reason (default: chain_of_thought)",
            "choices": REASONING,
        },
    )
    # No `choices`: for free text, our own error points to `system`.
    system_prompt: str | None = field(
        default=None,
        metadata={"help": f"a built-in system message: {', '.join(SYSTEM_PROMPTS)} (default: none)"},
    )
    template: str | None = field(default=None, metadata={"help": "your own user message, with {question}"})
    system: str | None = field(default=None, metadata={"help": "your own system message"})

    def choose(self, tasks: Mapping[str, str], reasonings: Mapping[str, str], frame: str) -> PromptTemplate:
        """`frame` joins a read-out's wording of the domain's `{task}` and of `{how}` to reason."""
        template = self.template
        if template is None:
            task = _named("domain", self.domain or "forecasting", tasks)
            template = frame.format(
                task=task, how=_named("reasoning", self.reasoning or "chain_of_thought", reasonings)
            )
        elif self.domain or self.reasoning:
            raise MartingaleError(
                "template replaces the domain's and the reasoning's wording: give one or the other"
            )
        return PromptTemplate(template, choose_system(self.system_prompt, self.system))

    def for_chat(self) -> PromptTemplate:
        """The question alone, as a person would ask it, unless the user has a template."""
        user = self.template or "{background_first}{question}"
        return PromptTemplate(user, choose_system(self.system_prompt, self.system))


def choose_template(*, states_prior: bool = True, **wording: str | None) -> PromptTemplate:
    """For a freely written trace. `states_prior` asks for the opening probability that self-report reads."""
    frame = "{task}\n\n" + (_STATE_PRIOR if states_prior else "") + "{how}" + _STATE_ANSWER
    return PromptSettings(**wording).choose(DOMAINS, REASONING, frame)


def choose_system(
    system_prompt: str | None, system: str | None, builtin: Mapping[str, str | None] = SYSTEM_PROMPTS
) -> str | None:
    """The system message: a built-in one by its name, or the user's own text."""
    if system_prompt is None:
        if system in builtin:
            raise MartingaleError(
                f"system is your own text, so the model would be told only {system!r}. "
                "For the built-in prompt of that name, give it as system_prompt."
            )
        return system
    if system is not None:
        raise MartingaleError("system replaces the built-in system_prompt: give one or the other")
    if system_prompt not in builtin:
        raise MartingaleError(
            f"system_prompt names a built-in prompt, and is {system_prompt[:60]!r}: choose from "
            f"{', '.join(builtin)}. Give your own text as system."
        )
    return builtin[system_prompt]


def _named(setting: str, name: str, known: Mapping[str, str]) -> str:
    if name not in known:
        raise MartingaleError(f"{setting} is {name!r}: choose from {', '.join(known)}")
    return known[name]
