"""What a chat template does with a conversation, found by rendering a short one here or on a server."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from martingale_trl.data.records import Message
from martingale_trl.data.thinking import KNOWN_MARKS
from martingale_trl.errors import MartingaleError

SYSTEM: Message = {"role": "system", "content": "Be brief"}
ASKED: Message = {"role": "user", "content": "Rain or shine"}
REPLY: Message = {"role": "assistant", "content": "First rain"}
# Templates add empty thinking to the last reply, and servers continue it, so the reply is not left last.
CONVERSATION = [ASKED, REPLY, {"role": "user", "content": "And then"}]

THINKING_MARKS = {text for marks in KNOWN_MARKS for text in (marks.open, marks.close)}
BRACKETED = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,60}\]")
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")


@dataclass(frozen=True, slots=True)
class TemplateFacts:
    lead_in: str = ""
    """What a reply starts with before its own text, such as the space after `[/INST]`."""
    marks: frozenset[str] = frozenset()
    """The bracketed words that it writes between turns."""
    drops_system: bool = False

    @classmethod
    def of(cls, render: Callable[[list[Message]], str]) -> "TemplateFacts":
        """`render` gives the prompt for some messages, or nothing if the template refuses them."""
        prompt, whole, with_system = render([ASKED]), render(CONVERSATION), render([SYSTEM, ASKED])
        before_reply, found, _ = whole.partition(REPLY["content"])
        # What comes before the question may differ: some templates move a system text to the last turn.
        prompt_end, reply_start = (text.partition(ASKED["content"])[2] for text in (prompt, before_reply))
        lead_in = reply_start[len(prompt_end) :] if found and reply_start.startswith(prompt_end) else ""
        for mark in THINKING_MARKS:  # The read-out writes those itself.
            lead_in = lead_in.partition(mark)[0]
        return cls(
            lead_in=lead_in,
            marks=frozenset(BRACKETED.findall(whole + with_system)),
            drops_system=ASKED["content"] in with_system and SYSTEM["content"] not in with_system,
        )

    def require_system_is_shown(self, messages: Sequence[Message], model: str) -> None:
        if self.drops_system and any(each["role"] == "system" and each["content"] for each in messages):
            raise MartingaleError(
                f"{model}: the chat template leaves out the system prompt, so the model would never see "
                "it. Move that text into the user template."
            )

    def marks_in(self, text: str) -> list[str]:
        """The words of this text that a server may read as special tokens."""
        return [
            word
            for word in BRACKETED.findall(text)
            if word in self.marks or word in THINKING_MARKS or _BARRED.fullmatch(word)
        ]


def token_text(spelling: str) -> str:
    """Vocabularies spell a space or a line break with a mark, and some servers pass that on."""
    return spelling.replace("Ġ", " ").replace("▁", " ").replace("Ċ", "\n")
