"""Read stated probabilities from a model's text.

The answer is the last statement outside the thinking: `P = X`, a labelled line, a tag or a box. A sentence in
the first person may revise it. Any other later number that might be the answer makes the text unreadable.

Every repeat in the patterns below is bounded, so the time taken is linear in the length of the text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from martingale_trl.data.thinking import after_thinking, without_notes
from martingale_trl.errors import MartingaleError

_FLAGS = re.IGNORECASE | re.VERBOSE

_SPECIAL_TOKEN = re.compile(r"<\|\w{1,30}\|>|</s>")

_MARKUP = r"""(?>(?:[ \t\u00a0\u202f*_`$"'}]|\\[,;! ]){0,16})"""
_STAGE = r"(?:final|updated|revised|initial|prior|posterior)"
_LABEL = re.compile(
    rf"""
    (?<![a-z0-9&/<?])(?<![a-z0-9][-_'’])(?<!\.[a-z]\.)  # not the tail of GDP, S&P, top_p, G.D.P or a URL
    (?: (?P<symbol>p)(?:_\{{?(?:{_STAGE}|yes)|_?\{{?\d)?
      | (?P<stage>(?:{_STAGE}|my)[ _])?probability(?:\ estimate|\ of\ (?P<side>yes|no))?
      | (?P<answer>final\ (?:answer|estimate)) )
    {_MARKUP} (?:\((?P<event>[^()\n]{{1,120}})\){_MARKUP})?
    (?: (?P<bound>[<>]=?(?=\ ?[\d.])|[≤≥]|\\[lg]eq?\b)
      | (?P<equals>[=≈≃~＝]|\\approx) | [:：] | (?P<verb>(?<=\ )is\b) )
    """,
    _FLAGS,
)

_OPENING = (
    r"""(?>(?:[\s*_`$"'{\[(~≈=:]|\\(?:boxed|textbf|text|mathbf|approx|[,;! (\[])"""
    r"|about|around|roughly|approximately){0,32})"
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
    _FLAGS,
)
# What follows a number shows that it is only a part of something.
_UNFINISHED = re.compile(
    rf"""
      [^\W_] | [.:,][0-9] | \ ?‰ | \ (?:thousand|million|billion|trillion)\b   # a word or another quantity
    | ,\ [0-9]{{0,3}}\.[0-9] | [-–]\s{{0,8}}\Z                                 # a list, or a range cut off
    | {_MARKUP} (?:[-–—−~=→x]|->|=>|\.\.\.?|\\?to|or|and)\ {{0,4}}[($]?\.?[0-9]  # a range or a change
    | \ {{0,4}}(?:[/×·^]|\+(?!/?-)|\\times|\\cdot) | \ \*\ | \*[\w(]           # a formula
    | \ ?[-−]\ ?(?:\(|[b-hj-z]\b)
    """,
    _FLAGS,
)
_CLOSING = r"""(?>[ \t*_`$"'}\])\\]{0,24})"""
_LINE_END = re.compile(rf"{_CLOSING}\.?{_CLOSING}(?:[\r\n]|\Z)")
_SENTENCE_END = re.compile(rf"{_CLOSING}(?:[.!。\r\n]|\Z)")
_NEXT_LABEL = re.compile(rf"{_OPENING}(?:{_LABEL.pattern})", _FLAGS)
_NUMBER_IN_WORDS = re.compile(
    r"""[a-z\ *-]{1,60}?\b (?: (?:per\ ?cent|chance|odds|coin[ -](?:flip|toss)|toss-?up)\b
        | (?:half|thirds?|(?:twen|thir|for|fif|six|seven|eigh|nine)ty(?:-\w{3,5})?)[*.]{0,3}(?:\n|\Z) )""",
    _FLAGS,
)
_OF_THE_OPPOSITE = re.compile(
    rf"""{_MARKUP} (?:(?:chance|probability|likelihood|likely)\ )?
        (?: \((?:for\ |of\ )?no\) | (?:for|of)\ {_MARKUP}no\b | no\b(?![ -]\w) | against\b
          | (?:that|it|this)\b[^.,;\n]{{0,80}}(?:\bnot|n['’]t|\bis\ false)\b )""",
    _FLAGS,
)
_THE_EVIDENCE = re.compile(
    r"(?:\\text)?\{?(?:(?:the|all|new) )?(?:evidence|e|data|d|information|reasoning)\}?"
)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")

_THE_QUESTION = re.compile(
    rf"(?:resolves )?(?:yes|true)|y|h|hypothesis|event|outcome|claim|accept(?:ed|ance)?|{_STAGE}"
    r"|probability(?: of yes)?|0 ?(?:-|to) ?1"
)
_IN_PERCENT = re.compile(r"(?:in )?(?:%|percent(?:age)?)|0%? ?(?:[-–]|to) ?100%?")
_ITS_OPPOSITE = re.compile(r"(?:resolves )?(?:no|false)")

# Only these words may stand before the label: a "GDP forecast" or a "market estimate" is not the writer's.
_OWN = (
    rf"(?:{_STAGE}|my|our|the|so|thus|therefore|overall|best|current|first|new|adjusted|calibrated|estimated"
    r"|predicted|point|probability|probabilistic|(?:in|out)side[ _-]view)"
)
_LINE_LABEL = re.compile(
    rf"""
    (?<![^\W_]) (?P<own>(?:{_OWN}[ _]){{0,4}}) (?:(?P<lead>yes|no)[ _])?
    (?: forecast | prediction | estimate | likelihood | chances? | odds | credence | belief | assessment
      | guess | answer | prob(?:ability)? | pr | p(?=_no) | prior | posterior | final(?:\ (?:number|call))?
      | bottom\ line | conclusion | verdict )
    (?:[ _](?:of[ _]|for[ _])?(?:resolving[ _])?(?P<side>yes|no))?
    {_MARKUP} (?:\((?P<event>[^()\n]{{1,120}})\){_MARKUP})?
    (?: [:：=≈→] | -> | (?<=\ )[-–—|](?=\ ) | (?=\r?\n) | (?<=\ )(?P<verb>is(?:\ now)?)\b )
    """,
    _FLAGS,
)
_ENCLOSURE = re.compile(
    r"""\\(?:boxed|fbox)(?=\{) | [<\[] (?:final[ _]?)?
        (?:(?P<exact>prob(?:ability)?(?:_yes)?|p_yes)|forecast|prediction|estimate|likelihood|answer
           |result|solution|output)
        [>\]]""",
    _FLAGS,
)
_ENCLOSURE_END = re.compile(r"[\s*.$]{0,16}(?:\}|[<\[]/|\Z)")
_IN_THE_FIRST_PERSON = re.compile(
    r"""
    \bI (?:['’](?:d|ll)|\ would|\ will)? (?:\ (?:now|therefore|thus|still|finally))?
    (?: \ (?:put|place|estimate|assess|rate)
        \ (?:it|this|(?:the|my)\ (?:chances?|probability|likelihood|odds)(?:\ of\ yes)?)\ (?:at|as|is|to\ be)
      | \ (?:revise|update|raise|lower)(?:\ (?:it|this|my\ (?:forecast|prediction|estimate|probability)))?\ to
      | \ (?:estimate|assign)\ a\ probability\ of | \ go\ with | \ (?:land|settle)\ on
      | (?P<needs_noun>\ (?:estimate|predict|assign|see|give\ (?:it|this)|say
            |(?:think|estimate)\ there(?:\ is|['’]s))
            (?:\ (?:about|around|roughly))?\ an?)
      | \ say )\b
    """,
    _FLAGS,
)
# "A 30% chance of rain" may or may not be the belief that was asked for, so only these may follow.
_OF_THE_QUESTION = re.compile(
    rf"""
    {_MARKUP} (?P<noun>chance|probability|likelihood|likely)?
    (?: \ ?(?:that\ |of\ )?(?:this|it|th(?:e|is)\ (?:question|event|market))\ (?:will\ )?
          (?:happen(?:s|ing)?|occur(?:s|ring)?
            |resolv(?:es?|ing)\ (?:to\ |as\ )?{_MARKUP}(?P<side>yes|no))
      | \ ?(?:of\ |for\ )?(?:a\ )?yes(?:\ resolution)? )?
    {_CLOSING} (?: [.!](?!\d) | [\r\n|<] | \Z | because\b | given\b
                 | [,;(–—-](?!\W{{0,4}}(?:no|not|if|unless)\b(?!\W{{1,4}}\d)) )
    """,
    _FLAGS,
)
_NOT_NOW = re.compile(
    r"\b(?:if|unless|were|had|without|suppos\w*|assuming|initially|earlier|before|first|otherwise)\b", _FLAGS
)
_EARLY = re.compile(r"initial|prior|first|outside", _FLAGS)
_FINAL = re.compile(r"final|posterior", _FLAGS)

_VERDICT = re.compile(r"(?:answer|prediction|verdict|decision)\W{1,12}(yes|true|no|false)\b(?!\ \w)", _FLAGS)
# A Yes or No that is a whole reply or the whole value of any label.
_STANDING_VERDICT = re.compile(
    rf"""(?: (?:^|[:：=>→|(\[{{–—]|\ -|\b(?:is|be|say|guess|predict|choose|pick|resolves?(?:\ to|\ as)?))
               {_MARKUP} (?P<word>yes|no|true|false)
           | (?:answer|prediction|verdict|decision|guess|forecast|outcome|label|result|choice|conclusion)
               \W{{1,12}} (?P<named>yes|true|no|false) )
        \b (?: (?![ -]\w) | (?=\ (?:with|at|because|since)\b) )""",
    _FLAGS | re.MULTILINE,
)
_SIDE = re.compile(r"(?<![a-z])(?:yes|no|true|false)\b", _FLAGS)
_CONFIDENCE = re.compile(rf"(?<!/)\bconfidence(?:[ _](?:level|score))?(?:>|{_MARKUP}[:=])", _FLAGS)

_UNITS = r"(?:one|two|three|four|five|six|seven|eight|nine|ten)"
_COUNT = rf"(?:{_UNITS}|eleven|twelve|[a-z]{{3,5}}(?:teen|ty(?:-{_UNITS})?))"
_ANY_CHANCE = re.compile(
    rf"""
    (?<![a-z\d_.,$€£])
    (?: (?:\d{{1,3}}(?:[.,]\d{{1,9}})?\ ?|{_COUNT}[ -]|(?:few|several)\ (?!per\ ?cent\b))
        (?:\\?[%％]|per\ ?cent\b|pct\b|(?P<points>(?:percentage\ )?(?:points?|pts|pp)\b))
      | (?:(?:0[.,]|\.)\d{{1,40}}|1\.0{{1,4}})(?![a-z\d_]|\.\d)
      | (?P<weak>(?:\d{{1,3}}|{_UNITS})(?:/|[ -]in[ -]|\ out\ of\ )(?:\d{{1,4}}|{_UNITS})\b | fifty[- ]fifty
               | [1-9]\d(?={_CLOSING}(?:[.!](?!\d)|[\r\n<]|\Z)) ) )
    """,
    _FLAGS,
)
_BELIEF = r"(?:probab|chance|likel|odds|confiden|forecast|predict|estimate|answer|credence|belief|guess)"
_SPEAKS_OF_BELIEF = re.compile(
    rf"""\b(?: {_BELIEF} | final | revis | updat | adjust | closer\ to | mak(?:e|es|ing)\ (?:it|that)
             | (?:I|my|we|now|say|yes|no|overall|actually|instead|settle|go\ with|on\ balance|bet)\b )""",
    _FLAGS,
)
_LEADS_TO_BELIEF = re.compile(
    rf"(?:{_BELIEF}|\bsay|\bgo\ with)\w{{0,8}}\W{{1,4}}(?:\w{{1,8}}\ ){{0,3}}(?:final:\ )?\Z", _FLAGS
)
_LEADS_TO_OWN_BELIEF = re.compile(
    rf"""\b(?: (?:my|final)\ {_BELIEF}\w{{0,8}}\W{{1,4}}(?:(?!from)\w{{1,9}}\ ){{0,4}}
             | (?: (?:probability|chances?|likelihood|odds)\ (?:is|are|\w{{3,9}}\ to)
                 | (?:I|we)(?:['’](?:d|ll)|\ would|\ will|\ now)?\ (?:estimate|say|think|guess|predict)
                 | go(?:ing)?\ with | (?:revis|updat|adjust)\w{{1,3}}\ to )
               \ (?:(?:now|more|like|about|around|roughly|only|nearer|closer|to)\ ){{0,3}}
             | (?:rais|lower|mov|bring|chang|adjust|bump|nudg|shift|push|cut|put|mak|drop)\w{{0,3}}
               \ (?:it|that|this|me)\ (?:(?:up|down|back|to|by|at|about|around)\ ){{0,3}} )\Z""",
    _FLAGS,
)
_LEADS_TO_A_SHIFT = re.compile(
    r"\b(?:up|down(?:wards?)?|upwards?|by|off|add|subtract|shave|take)\ (?:(?:an?|another|about)\ )?\Z",
    _FLAGS,
)
_LEADS_TO_A_FACT = re.compile(
    r"""(?: ± | \+/?-
          | \b(?:from|(?<!less\ )(?<!more\ )than|versus|vs\.?|by|was|were|had|rose|fell|grew|ran
                |stood|reached|hit|initial|prior)
            (?:\ (?:at|to|of|my|the|an?|only|about|around|estimate|guess)){0,3}
          | \b(?:CI|interval|range|rate(?!\ it|\ this))\b[^.\n]{0,12}(?:[\d.]{1,8}%?\W{1,3}(?:to\ )?)?
        ) [\s*~(\[]{0,4}\Z""",
    _FLAGS,
)
# Any other word after a number makes it a measure of something else, as in "a 5% margin".
_MEASURES_SOMETHING = re.compile(
    rf"""\ (?!{_BELIEF}|sure|certain|seem|feel|sound|look|shot|bet\b|fits|makes|appears|might|may\b
            |(?:yes|no|now|is|would|as|at|in|on|to|for|with|that|and|or|but|so|if|given|because|since|after
               |here|instead|overall|then|rather|it|this|based|considering|following|today)\b)[a-z]""",
    _FLAGS,
)
_ROUNDING = 0.004  # "P = 1/3, or 33%"
_SENTENCE_BREAK = re.compile(r"[.!?]\s|\n")


@dataclass(frozen=True, slots=True)
class Statement:
    """A `P = X`, labelled line, tag or box, at `text[start:end]`. `value` is None unless X is one belief."""

    value: float | None
    start: int
    end: int


def parse_probability(text: str | None) -> float | None:
    """The last probability that `text` states outside its thinking, or None where no belief can be read.

    An unreadable last statement gives None: an earlier one is a belief that the writer has left behind.
    """
    if text is None:  # a reply with no content
        return None
    if not isinstance(text, str):
        raise MartingaleError(
            f"parse_probability takes one text, not a {type(text).__name__}. Pass a string."
        )
    if (reply := after_thinking(text)) is None:
        return None
    with_notes = _SPECIAL_TOKEN.sub("\n", reply)
    answer = without_notes(with_notes)  # Notes hold no answer, but a number in a later one casts doubt.
    bare = _VALUE.match(answer.strip())
    if bare and not bare.string[bare.end() :].strip(" \n*_`$\"'}])\\."):
        return _probability(bare)
    last = _beside_a_verdict(answer, _last_stated(answer))
    # Prose about "the probability" may revise the statement, or be about something else: the two must agree.
    readings = [*filter(None, [last]), *_prose_statements(answer, last.end if last else 0)]
    if len({reading.value for reading in readings}) != 1 or (belief := readings[0].value) is None:
        return None
    earlier = [each for each in probability_statements(answer) if each.end <= readings[0].start]
    if not _CONFIDENCE.match(answer, readings[0].start) and _may_be_of_no(answer, readings[0], earlier[-1:]):
        return None
    later = _ANY_CHANCE.finditer(with_notes, readings[0].end)
    return None if any(_may_replace(number, belief) for number in later) else belief


def probability_statements(text: str) -> list[Statement]:
    """Every statement, in order, those inside thinking included."""
    # One number can have two labels, as in `P = \boxed{0.3}`. The first of these readers knows most.
    by_end: dict[int, Statement] = {}
    for statement in (*_equations(text), *_labelled_lines(text), *_enclosed(text)):
        by_end.setdefault(statement.end, statement)
    statements: list[Statement] = []
    for statement in sorted(by_end.values(), key=lambda statement: statement.start):
        if not statements or _is_another(text, statements[-1], statement):
            statements.append(statement)
    return [
        replace(each, value=None) if _may_be_of_no(text, each, statements[max(at - 1, 0) : at]) else each
        for at, each in enumerate(statements)
    ]


def _may_be_of_no(text: str, statement: Statement, earlier: list[Statement]) -> bool:
    """Whether a No beside the statement may be what its number is the probability of.

    `earlier` holds the statement before it, if there is one.
    """
    if statement.value is None or _SIDE.search(text, statement.start, statement.end):
        return False
    start = earlier[0].end if earlier else 0
    if _last_verdict(text, start, statement) != "no":
        return False
    label = _LABEL.match(text, statement.start)
    is_our_symbol = label and label["symbol"] and not any(map(str.isdigit, label[0]))
    if statement.value > 0.5 and not is_our_symbol:  # Our prompts say what a plain P means.
        return True
    if not earlier or earlier[0].value is None or _FINAL.search(text, start, statement.end):
        return False
    # One line for each option.
    is_a_pair = statement.start - start < 48 or (
        not is_our_symbol and abs(earlier[0].value + statement.value - 1) < 0.02
    )
    return is_a_pair and "yes" in _verdicts(text, max(earlier[0].start - 80, 0), statement.start)


def _last_verdict(text: str, start: int, statement: Statement) -> str | None:
    """The one just after the statement, unless that opens the next statement; or else the last before it."""
    before = _verdicts(text, start, statement.start)
    after = _verdicts(text, statement.end, statement.end + 40)[:1]
    if _ANY_CHANCE.search(text, statement.end, statement.end + 80) and before:
        after = []
    return next(reversed(before + after), None)


def _verdicts(text: str, start: int, end: int) -> list[str]:
    words = (
        (each["word"] or each["named"]).lower()
        for each in _STANDING_VERDICT.finditer(text, start, end + 9)
        if each.end() <= end
    )
    return ["yes" if word in ("yes", "true") else "no" for word in words]


def _is_another(text: str, earlier: Statement, later: Statement) -> bool:
    """Not so for a box or tag that only repeats the line above it."""
    is_echo = later.value == earlier.value and text[later.start] in "\\<[" and later.start - earlier.end < 16
    return later.start >= earlier.end and (
        not is_echo or any(map(str.isalnum, text[earlier.end : later.start]))
    )


def _equations(text: str) -> Iterator[Statement]:
    for label in _LABEL.finditer(text):
        if _is_prose(label):
            continue
        if value := _VALUE.match(text, label.end()):
            yield Statement(_belief(label, value), label.start(), value.end())
        elif _promises_a_number(label):
            yield Statement(None, label.start(), label.end())


def _labelled_lines(text: str) -> Iterator[Statement]:
    for label in _LINE_LABEL.finditer(text):
        own = label["own"].lower().split()
        opens_clause = not _before(text, label.start(), 16).rstrip(" \t*_#\"'")[-1:].isalnum()
        if not ("my" in own or (opens_clause and (not label["verb"] or "final" in own))):
            continue
        value = _VALUE.match(text, label.end())
        # Below a heading, a number may only open a list or a sentence.
        if value and ("\n" not in value["opening"] or _LINE_END.match(text, value.end())):
            event = label["event"] or label["side"] or label["lead"]
            yield Statement(_plain_belief(value, event), label.start(), value.end())
        elif "final" in own and _NUMBER_IN_WORDS.match(text, label.end()):
            yield Statement(None, label.start(), label.end())


def _enclosed(text: str) -> Iterator[Statement]:
    for opening in _ENCLOSURE.finditer(text):
        if value := _VALUE.match(text, opening.end()):
            is_whole = _ENCLOSURE_END.match(text, value.end()) and (opening["exact"] or not _is_digit(value))
            yield Statement(_probability(value) if is_whole else None, opening.start(), value.end())


def _last_stated(text: str) -> Statement | None:
    statements = probability_statements(text)
    last = statements[-1] if statements else None
    labels = [_sentence_before(text, each.start) + text[each.start : each.end] for each in statements[-2:]]
    if last and len(labels) == 2 and _FINAL.search(labels[0]) and _EARLY.search(text, last.start, last.end):
        return Statement(statements[-2].value, statements[-2].start, last.end)  # "Final: 60% (prior: 40%)"
    if labels and _FINAL.search(labels[-1]):
        return last
    for words in _IN_THE_FIRST_PERSON.finditer(text, last.end if last else 0):
        value = _VALUE.match(text, words.end())
        if value and not _NOT_NOW.search(_sentence_before(text, words.start())):
            belief = _plain_belief(value, None, needs_noun=bool(words["needs_noun"]))
            last = last if belief is None else Statement(belief, words.start(), value.end())
    return last


def _beside_a_verdict(text: str, last: Statement | None) -> Statement | None:
    """A confidence is in the Yes or No beside it."""
    start = last.end if last else 0
    label = next(reversed([*_CONFIDENCE.finditer(text, start)]), None)
    value = label and _VALUE.match(text, label.end())
    if label and value:
        verdicts = [*_VERDICT.finditer(text, max(start, label.start() - 80), value.end() + 80)]
        is_next_to_last = (
            last and len(text[start : label.start()].split()) <= 3 and not _is_symbol(text, last)
        )
        if len(verdicts) == 1:
            belief = (
                None if is_next_to_last else _confidence(value, verdicts[0][1].lower() in ("yes", "true"))
            )
            return Statement(belief, label.start(), value.end())
        if last and not any(map(str.isalnum, text[start : label.start()])):  # It is sure of the estimate.
            last = Statement(last.value, last.start, value.end())
    return last


def _is_symbol(text: str, statement: Statement) -> bool:
    label = _LABEL.match(text, statement.start)
    return bool(label and label["symbol"])


def _confidence(value: re.Match[str], is_yes: bool) -> float | None:
    # A bare 63 is a percentage, but a bare 7 may be a mark out of 10.
    is_bare = bool(value["number"]) and not (value["percent"] or value["divisor"])
    in_percent = is_bare and _fraction(value["number"]) > 10
    if _is_digit(value) or _UNFINISHED.match(value.string, value.end()):
        return None
    belief = _probability(value, complement=not is_yes, in_percent=in_percent)
    # "No, with confidence 0.2" probably gives the probability of Yes.
    return belief if is_yes or (belief or 0) <= 0.5 else None


def _may_replace(number: re.Match[str], belief: float) -> bool:
    """Whether a number after the statement might be the writer's real answer."""
    text = number.string
    before, after = _sentence_before(text, number.start()), text[number.end() : number.end() + 60]
    lead = before[-48:]
    is_own = _LEADS_TO_OWN_BELIEF.search(lead)
    if number["points"]:
        # "I go up ten points" leaves the belief behind, but "I went up ten points from my prior" explains it.
        is_shift = _LEADS_TO_A_SHIFT.search(lead) and not after.startswith(" from")
        return bool(is_own or (is_shift and _SPEAKS_OF_BELIEF.search(before)))
    if not is_own and (_MEASURES_SOMETHING.match(after) or _LEADS_TO_A_FACT.search(lead)):
        return False
    rest = _SENTENCE_BREAK.split(after)[0]
    value = _VALUE.match(text, number.start())
    if value and (said := _probability(value)) is not None:
        is_negated = re.search(r"(?i)\bnot?\b|n['’]t", before + rest)
        if abs(said - belief) < _ROUNDING or (is_negated and abs(1 - said - belief) < _ROUNDING):
            return False
    if number["weak"]:
        return bool(is_own or _LEADS_TO_BELIEF.search(lead) or after.startswith((" chance", " odds")))
    stands_out = (
        _SENTENCE_END.match(after) or after.startswith(("<", "*")) or not any(map(str.isalpha, before))
    )
    return bool(is_own or stands_out or _SPEAKS_OF_BELIEF.search(before + rest))


def _before(text: str, place: int, chars: int) -> str:
    return text[max(0, place - chars) : place]


def _sentence_before(text: str, place: int) -> str:
    return _SENTENCE_BREAK.split(_before(text, place, 120))[-1]


def _promises_a_number(label: re.Match[str]) -> bool:
    """Not so for "My probability is low", "Final answer: yes" or a heading above `P = X`."""
    if label["answer"]:
        return bool(_NUMBER_IN_WORDS.match(label.string, label.end()))
    return not (label["verb"] or _NEXT_LABEL.match(label.string, label.end()))


def _is_prose(label: re.Match[str]) -> bool:
    """Whether this is the plain word inside a sentence, as in "the market's probability is 40%"."""
    if label["symbol"] or label["stage"] or label["answer"]:
        return False
    before = _before(label.string, label.start(), 16).rstrip(" \t*_#-\"'")
    return before[-1:] not in ("", "\n", ".", "{", ",", ">")


def _prose_statements(text: str, start: int) -> Iterator[Statement]:
    for label in _LABEL.finditer(text, start):
        value = _VALUE.match(text, label.end())
        if value and _SENTENCE_END.match(text, value.end()):
            yield Statement(_belief(label, value), label.start(), value.end())


def _belief(label: re.Match[str], value: re.Match[str]) -> float | None:
    text = label.string
    if label["bound"] or _UNFINISHED.match(text, value.end()) or _OF_THE_OPPOSITE.match(text, value.end()):
        return None
    # A number on a later line may only open a list.
    if "\n" in value["opening"] and not _LINE_END.match(text, value.end()):
        return None
    # A plain 0 or 1 may count something ("P: 1 source says") or name an option ("Final answer: 1").
    if _is_digit(value) and (label["answer"] or not (label["equals"] or _LINE_END.match(text, value.end()))):
        return None
    return _of_event(value, label["event"] or label["side"])


def _plain_belief(value: re.Match[str], event: str | None, needs_noun: bool = False) -> float | None:
    """After a word such as "forecast", which may as well lead to 4% growth."""
    rest = _OF_THE_QUESTION.match(value.string, value.end())
    if not rest or _is_digit(value) or _UNFINISHED.match(value.string, value.end()):
        return None
    return None if needs_noun and not rest["noun"] else _of_event(value, rest["side"] or event)


def _is_digit(value: re.Match[str]) -> bool:
    return value["number"] in ("0", "1") and not (value["percent"] or value["divisor"])


def _of_event(value: re.Match[str], named: str | None) -> float | None:
    event, _, given = (named or "yes").lower().partition("|")
    if given and not _THE_EVIDENCE.fullmatch(given.strip()):
        return None
    event = event.removeprefix("\\text").strip(" {}*\"'")
    if _THE_QUESTION.fullmatch(event):
        return _probability(value)
    if _IN_PERCENT.fullmatch(event):  # A model may still write 0.6 under that heading.
        is_clear = value["percent"] or (not value["divisor"] and _fraction(value["number"] or "0") > 1)
        return _probability(value, in_percent=True) if is_clear else None
    if _ITS_OPPOSITE.fullmatch(event):
        return _probability(value, complement=True)
    return None  # P(recession) may or may not be the belief that was asked for


def _probability(value: re.Match[str], *, complement: bool = False, in_percent: bool = False) -> float | None:
    # Exact arithmetic, so that 7% is the same float as 0.07.
    number, divisor = value["number"] or value["top"], value["divisor"] or value["bottom"] or "1"
    if _THOUSANDS.fullmatch(number):
        return None
    denominator = _fraction(divisor.replace(",", "") if _THOUSANDS.fullmatch(divisor) else divisor)
    # 50/50 and 30/70 are splits, not fractions.
    if denominator == 0 or (value["divisor"] and "/" in value[0] and _fraction(number) + denominator == 100):
        return None
    probability = _fraction(number) / denominator / (100 if value["percent"] or in_percent else 1)
    if probability > 1:
        return None
    return float(1 - probability if complement else probability)


def _fraction(number: str) -> Fraction:
    return Fraction(number.replace("{,}", ".").replace(",", "."))
