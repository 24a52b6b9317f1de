"""Read stated probabilities from a model's text.

Every repeat in the patterns below is bounded, so the time taken is linear in the length of the text.
"""

import re
from dataclasses import dataclass
from fractions import Fraction

_MARKUP = r"""(?:[ \t\u00a0\u202f*_`$"'}]|\\[,;! ]){0,16}"""
_STAGE = r"(?:final|updated|revised|initial|prior|posterior)"
_LABEL = re.compile(
    rf"""
    (?<![a-z0-9&/])(?<![a-z0-9][-_.'’])  # not the tail of GDP, S&P or top_p
    (?: (?P<symbol>p)(?:_\{{?(?:{_STAGE}|yes)|_?\{{?\d)?
      | (?P<stage>{_STAGE}[ _])?probability(?:\ estimate|\ of\ (?P<side>yes|no))?
      | (?P<answer>final\ (?:answer|estimate)) )
    {_MARKUP} (?:\((?P<event>[^()\n]{{1,120}})\){_MARKUP})?
    (?: (?P<bound>[<>]=?(?=\ ?[\d.])|[≤≥]|\\[lg]eq?\b)
      | (?P<equals>[=≈≃~＝]|\\approx) | [:：] | (?P<verb>(?<=\ )is\b) )
    """,
    re.IGNORECASE | re.VERBOSE,
)

_OPENING = (
    r"""(?:[\s*_`$"'{\[(~≈=:]|\\(?:boxed|text|textbf|mathbf|approx|[,;! (\[])"""
    r"|about|around|roughly|approximately){0,24}"
)
_NUMBER = r"(?:[0-9]{1,20}(?:(?:[.,]|\{,\})[0-9]{1,40})?|\.[0-9]{1,40})(?:e[-+]?[0-9]{1,3})?"
_VALUE = re.compile(
    rf"""
    (?P<opening>{_OPENING})
    (?:[-+*/×·()0-9.%\ ]{{1,60}}[=≈]{_OPENING}){{0,4}}  # working, as in P = 1 - 0.3 = 0.7
    (?: \\[dt]?frac\{{(?P<top>{_NUMBER})\}}\{{(?P<bottom>{_NUMBER})\}}
      | (?P<number>{_NUMBER})(?:(?:\ ?/\ ?|\ in\ |\ out\ of\ )(?P<divisor>{_NUMBER}))? )
    (?P<percent>{_MARKUP}(?:\\text\{{\ ?)?(?:\\?[%％]|per\ ?cent\b|pct\b))?
    """,
    re.IGNORECASE | re.VERBOSE,
)
# What follows shows that the number was only a part: of a word, a range, a sum or a larger quantity.
_UNFINISHED = re.compile(
    rf"""
    [^\W_] | [.:][0-9] | ,\ ?[0-9]{{0,3}}\.[0-9] | ,[0-9] | \ ?[\^‰] | [-–/](?:\s{{0,8}}\Z)
    | \ {{0,4}}\*\ {{0,4}}\(?\.?[0-9]
    | {_MARKUP} (?:[-–—−~+/×x·=→]|->|=>|\.\.\.?|\\(?:times|cdot|to)|to|or|and)\ {{0,4}}[($]?\.?[0-9]
    | \ (?:thousand|million|billion|trillion)\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LINE_END = re.compile(r"""[ \t*_`$"'}\])\\.]{0,24}(?:[\r\n]|\Z)""")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")

_THE_QUESTION = re.compile(
    rf"(?:resolves )?(?:yes|true)|y|h|hypothesis|event|outcome|claim|accept(?:ed|ance)?|{_STAGE}"
)
_ITS_OPPOSITE = re.compile(r"(?:resolves )?(?:no|false)")


@dataclass(frozen=True, slots=True)
class Statement:
    """One `P = X` at `text[start:end]`. `value` is None where X is not a single probability."""

    value: float | None
    start: int
    end: int


def parse_probability(text: str) -> float | None:
    """The last probability that `text` states outside its thinking, or None where no belief can be read.

    An unreadable last statement gives None: an earlier one is a belief that the writer has left behind.
    """
    answer = text.rpartition("</think>")[2]
    if "<think>" in answer:
        return None
    if statements := probability_statements(answer):
        return statements[-1].value
    answer = answer.strip()
    bare = _VALUE.match(answer)
    if bare and not answer[bare.end() :].strip(" \n*_`$\"'}])\\."):
        return _probability(bare)
    return None


def probability_statements(text: str) -> list[Statement]:
    """Every statement of the form `P = X`, in order, those inside thinking included."""
    statements = []
    for label in _LABEL.finditer(text):
        if value := _VALUE.match(text, label.end()):
            statements.append(Statement(_belief(label, value), label.start(), value.end()))
        elif _announces_belief(label):
            statements.append(Statement(None, label.start(), label.end()))
    return statements


def _announces_belief(label: re.Match[str]) -> bool:
    """Whether a label with no number is a failed statement, not prose like "the probability is low"."""
    if _LABEL.search(label.string, label.end(), label.end() + 24) and not label["symbol"]:
        return False  # a heading, as in "Final probability: P = 0.4"
    if label["verb"] or label["answer"]:
        return False
    before = label.string[max(0, label.start() - 8) : label.start()].rstrip(" *_#")
    return bool(label["symbol"] or label["stage"] or label["equals"]) or before[-1:] in ("", "\n")


def _belief(label: re.Match[str], value: re.Match[str]) -> float | None:
    text = label.string
    if label["bound"] or _UNFINISHED.match(text, value.end()):
        return None
    # A number on a later line may only open a list, and "Final answer: 1" may name an option.
    if "\n" in value["opening"] and not _LINE_END.match(text, value.end()):
        return None
    if label["answer"] and value["number"] in ("0", "1") and not (value["percent"] or value["divisor"]):
        return None
    event = (label["event"] or label["side"] or "yes").partition("|")[0].lower().removeprefix("\\text")
    event = event.strip(" {}*\"'")
    if _THE_QUESTION.fullmatch(event):
        return _probability(value)
    if _ITS_OPPOSITE.fullmatch(event):
        return _probability(value, complement=True)
    return None  # P(recession) may or may not be the belief that was asked for


def _probability(value: re.Match[str], *, complement: bool = False) -> float | None:
    # Exact arithmetic, so that 7% is the same float as 0.07.
    number, divisor = value["number"] or value["top"], value["divisor"] or value["bottom"] or "1"
    if _THOUSANDS.fullmatch(number):
        return None
    denominator = _fraction(divisor.replace(",", "") if _THOUSANDS.fullmatch(divisor) else divisor)
    if denominator == 0:
        return None
    probability = _fraction(number) / denominator / (100 if value["percent"] else 1)
    if probability > 1:
        return None
    return float(1 - probability if complement else probability)


def _fraction(number: str) -> Fraction:
    return Fraction(number.replace("{,}", ".").replace(",", "."))
