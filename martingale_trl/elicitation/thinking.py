"""Whether a model thinks before it replies, and so how much room its reasoning needs."""

from dataclasses import dataclass, replace

from martingale_trl.backends.backend import (
    REASONING_TOKENS,
    THINKING_TOKENS,
    Backend,
    Request,
    SamplingSettings,
    can_prefill,
)
from martingale_trl.backends.call_log import Caller
from martingale_trl.data.records import Message
from martingale_trl.data.thinking import KNOWN_MARKS, ThinkingMarks
from martingale_trl.data.trace_text import open_thinking
from martingale_trl.errors import MartingaleError

PLAIN_QUESTION = "Will it rain tomorrow?"


@dataclass(frozen=True, slots=True)
class Thinking:
    marks: ThinkingMarks | None = None
    opening: str = ""
    """What a turn starts with: the template's lead-in, and what opens the thinking or skips it."""

    @property
    def closing(self) -> str:
        return self.marks.close + (self.marks.lead_in or "\n\n") if self.marks else ""


def find_thinking(
    policy: Backend,
    caller: Caller,
    messages: list[Message] | None = None,
    given: ThinkingMarks | str = "auto",
) -> Thinking | None:
    """None for a service that cannot continue a turn, which may think out of sight."""
    if not can_prefill(policy):
        return None
    messages = messages or [{"role": "user", "content": PLAIN_QUESTION}]
    opening, lead_in = policy.turn_opening(messages), policy.turn_lead_in()
    opened = open_thinking(opening)
    if given == "off":
        return Thinking(None, f"\n{opened.close}{opened.lead_in}\n\n" if opened else lead_in)
    marks = given if isinstance(given, ThinkingMarks) else opened
    if marks is None and not any(opening.rstrip().endswith(each.close) for each in KNOWN_MARKS):
        # A template may name marks that its model never writes, so the model itself is asked.
        start = _first_words(policy, messages, replace(caller, shows_progress=False))
        marks = next((each for each in KNOWN_MARKS if start.startswith(each.open)), None)
    if marks is None:
        return Thinking(None, lead_in)
    if opening.rstrip().endswith(marks.open):
        return Thinking(marks)
    space = "" if lead_in.strip() else lead_in  # A lead-in that is a token belongs after the thinking.
    return Thinking(marks, space + (marks.open if marks.lead_in else f"{marks.open}\n"))


def with_room_to_finish(sampling: SamplingSettings, thinking: Thinking | None) -> SamplingSettings:
    """The user's token limit, or else the one that suits this model."""
    usual = THINKING_TOKENS if thinking is None or thinking.marks else REASONING_TOKENS
    return replace(sampling, max_new_tokens=sampling.max_new_tokens or usual)


def _first_words(policy: Backend, messages: list[Message], caller: Caller) -> str:
    """Enough of the greedy reply to tell whether it opens with a thinking mark. One token often does."""
    for tokens in (1, 8):
        greedy = SamplingSettings(0, 1, max_new_tokens=tokens, stop_at_answer=False)
        [answer] = caller.generate(policy, [Request(messages)], greedy)
        if answer.retryable or (answer.error or "").startswith("context too long"):
            raise MartingaleError(f"the model gave no reply ({answer.error}). Check it, then run again.")
        text = (answer.text or "").lstrip()
        if not any(marks.open.startswith(text) and marks.open != text for marks in KNOWN_MARKS):
            break
    return text
