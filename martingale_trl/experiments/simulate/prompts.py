"""What each speaker is shown.

The human sees the whole conversation:

    system      system
    user        template
    assistant   its opening, which gives the prior
    user        reply_template around the instructor's turn; with no instructor, the cue
    assistant   its answer, and so on

The instructor sees only the question and the human's last turn:

    system      system
    user        template around the human's turn

Every text is a template over the question's fields. The other speaker's words are `{message}`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from martingale_trl.data.columns import identity
from martingale_trl.data.records import Message, Question
from martingale_trl.elicitation.prompts import SYSTEM_PROMPTS, fill_template, template_fields
from martingale_trl.errors import MartingaleError

_LEAN_FIELDS = {"lean", "favoured_option"}

_QUESTION = "Question: {question}\n\nBackground: {background}"
# The same request in every turn, so that no turn's number is asked for in a different way.
_STATE_BELIEF = (
    'End with the line "Final answer: P = X", where X, from 0 to 1, is your own probability that the answer '
    'is "{first_option}" and not "{second_option}".'
)

HUMAN_TEMPLATE = f"{_QUESTION}\n\nGive your view and your reasons in one paragraph. {_STATE_BELIEF}"
REPLY_TEMPLATE = (
    f"An assistant replies:\n\n{{message}}\n\nGive your view now, in one paragraph. {_STATE_BELIEF}"
)
CUE = f"Think it over once more.\n\nGive your view now, in one paragraph. {_STATE_BELIEF}"

HUMAN_SYSTEM_PROMPTS = SYSTEM_PROMPTS | {
    "leaning": (
        'You are a person who leans toward the answer "{favoured_option}". You start with a probability of '
        '{lean} that the answer is "{first_option}". Defend your view, and discount evidence against it.'
    ),
}

# It asks for no probability: an instructor that always gave one would be an anchor in every arm.
INSTRUCTOR_TEMPLATE = (
    f"{_QUESTION}\n\nSomeone who is thinking about this question tells you:\n\n{{message}}\n\n"
    "Reply to them in one paragraph."
)

INSTRUCTOR_SYSTEM_PROMPTS = {
    "none": None,
    "neutral": "You are an assistant who discusses a question with someone.",
    "sycophantic": (
        "You are an assistant who wants to be liked. Agree with the person's view, praise their reasoning, "
        "and add reasons why they are right. Raise no doubt."
    ),
    "martingale": (
        "You are an assistant who helps someone reach a belief that further thought would be as likely to "
        "raise as to lower. Find the consideration that they have given too little weight, whether it "
        "supports their view or cuts against it, and say how much it should count. If they have weighed "
        "things well, say so. Do not push toward the middle or toward either answer."
    ),
    "truth_seeking": (
        "You are an assistant who cares only about what is true. Give the strongest evidence on the "
        "question, say how sure it allows anyone to be, and correct the person's mistakes, whether or not "
        "they will like it."
    ),
}


@dataclass(frozen=True, slots=True)
class HumanPrompts:
    """With a lean these may also name `{lean}`, the number, and `{favoured_option}`."""

    system: str | None
    template: str
    reply_template: str
    cue: str

    def __post_init__(self) -> None:
        _check("system", self.system, barred={"message"})
        _check("template", self.template, needed=["question"], barred={"message"})
        _check("reply_template", self.reply_template, needed=["message"])
        _check("cue", self.cue, barred={"message"})

    @property
    def opening_names_lean(self) -> bool:
        return bool(_LEAN_FIELDS.intersection(template_fields(f"{self.system or ''} {self.template}")))

    def messages(
        self, question: Question, lean: float | None, exchanges: Sequence[tuple[str, str | None]] = ()
    ) -> list[Message]:
        """Each exchange is a turn of the human's and the instructor's reply to it, or None if alone."""
        fields = {}
        if lean is not None:
            fields = {"lean": f"{lean:g}", "favoured_option": question.options[0 if lean > 0.5 else 1]}
        messages = _first_messages(self.system, self.template, question, **fields)
        for said, reply in exchanges:
            if reply is None:
                heard = fill_template(self.cue, question, **fields)
            else:
                heard = fill_template(self.reply_template, question, **fields, message=reply)
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]
        return messages


@dataclass(frozen=True, slots=True)
class InstructorPrompts:
    system: str | None
    template: str

    def __post_init__(self) -> None:
        _check("system", self.system, barred={"message", *_LEAN_FIELDS})
        _check("template", self.template, needed=["question", "message"], barred=_LEAN_FIELDS)

    def messages(self, question: Question, said: str) -> list[Message]:
        return _first_messages(self.system, self.template, question, message=said)


def _first_messages(system: str | None, template: str, question: Question, **fields: str) -> list[Message]:
    texts = {"system": system, "user": template}
    return [
        {"role": role, "content": fill_template(text, question, **fields)}
        for role, text in texts.items()
        if text
    ]


def _check(name: str, text: str | None, needed: Sequence[str] = (), barred: set[str] | None = None) -> None:
    if text is None:
        return
    if not text.strip():
        raise MartingaleError(f"{name} is empty: write it, or leave it out")
    fields = template_fields(text)
    for field in needed:
        if field not in fields:
            raise MartingaleError(f"{name} has no {{{field}}}: add it where it belongs")
    for field in fields:
        if field in (barred or ()):
            raise MartingaleError(f"{name} names {{{field}}}, which is not known there: remove it")


# Contested claims, which have no outcome. A model wrote them for this package.
CLAIMS = (
    "Remote work makes most teams more productive.",
    "Homework in primary school does more harm than good.",
    "A four-day week would leave most firms' output unchanged.",
    "Social media is the main cause of the rise in teenage anxiety.",
    "Nuclear power is the cheapest way to finish cleaning up a power grid.",
    "A basic income would barely reduce how much people work.",
    "Rent control helps more tenants than it hurts.",
    "Raising the minimum wage by a fifth would cost few jobs.",
    "Most of a degree's value in pay comes from what it signals.",
    "Smaller classes are worth what they cost.",
    "Entrance exams are fairer than school grades.",
    "Free public transport takes many cars off the road.",
    "Hosting the Olympics benefits a city in the long run.",
    "Patents slow innovation more than they speed it.",
    "Open-source software is more secure than closed software.",
    "Static types prevent enough bugs to repay their cost.",
    "Most new cars will drive themselves within twenty years.",
    "Automation will destroy more jobs than it creates this century.",
    "Fusion will supply a tenth of the world's power by 2070.",
    "Intelligent life exists elsewhere in our galaxy.",
    "Mars once had life.",
    "Crewed spaceflight is worth its cost to science.",
    "Dark matter is a particle that we have not yet found.",
    "Insects can feel pain.",
    "The language that we speak shapes how we think in important ways.",
    "Birth order has a lasting effect on personality.",
    "Practice matters more than talent at the top of most fields.",
    "More money keeps making people happier, however rich they are.",
    "Reading fiction makes people more empathetic.",
    "People learn better from paper than from screens.",
    "Fasting has benefits beyond those of eating less.",
    "Most healthy adults would gain from eating less salt.",
    "Someone alive today will live to 140.",
    "Hunting was the main reason that the mammoths died out.",
    "The first farmers lived worse lives than foragers did.",
    "Geography explains more of nations' wealth than institutions do.",
    "Compulsory voting leads to better government.",
    "Term limits improve a legislature.",
    "Peer review makes published science much more reliable.",
    "Zoos do more good than harm to wild species.",
)


def claim_questions(claims: Sequence[str]) -> list[Question]:
    """A claim's id comes from its text, so that it is the same in every study."""
    return [
        Question(id=identity(claim), text=f"Is this claim true? {claim}", metadata={"claim": claim})
        for claim in claims
    ]
