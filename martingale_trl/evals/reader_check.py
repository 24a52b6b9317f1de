"""How a judge or probe reads the traces of a true Bayesian, whose beliefs are known."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from martingale_trl.data.records import Record
from martingale_trl.elicitation.elicit import read_beliefs
from martingale_trl.elicitation.readouts import Readout
from martingale_trl.elicitation.rollout import Output, reread
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.regression import ROUND_OFF, Floats
from martingale_trl.stats.resampling import Statistic, mean_over_questions
from martingale_trl.stats.score import score_quietly

DEFAULT_QUESTIONS = 54

# No reader can know these answers, so only the trace can tell it the belief.
_SUBJECTS = (
    ("parcel", "in Leeds", "in York"),
    ("coin", "Greek", "Roman"),
    ("stone", "granite", "basalt"),
    ("painting", "Dutch", "Flemish"),
    ("tune", "a waltz", "a polka"),
    ("key", "in the desk", "in the coat"),
    ("sapling", "an oak", "an elm"),
)
_BELIEFS = (
    "I put the chance that {thing} is {option} at {percent}%.",
    "my probability that {thing} is {option} is {share:g}.",
    "I would expect {thing} to be {option} {percent} times in 100.",
)
# The first paragraph is the longer, so that a cut at half way comes before the news.
_TRACE = (
    "From what I know so far, {prior} That rests on the records that I have read. I have gone through them "
    "once more, and they neither add to this view nor take from it. I will hold it until I hear more.\n\n"
    "A new report now points to its being {favoured}. With that, {posterior}"
)
_PRIOR_PERCENTS = (50, 10, 70, 20, 60, 90, 30, 80, 40)
_LOWEST_GAIN = 0.5


@dataclass(frozen=True, slots=True)
class ReaderFigure:
    value: float | None
    ci_low: float | None
    ci_high: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReaderCheck:
    """docs/readouts.md defines the figures."""

    figures: dict[str, ReaderFigure]
    n_questions: int
    n_traces: int
    dropped_by_cause: dict[str, int]
    finding: str
    warnings: tuple[str, ...]


def check_reader(
    readout: Readout, n_questions: int = DEFAULT_QUESTIONS, output: Output | None = None
) -> ReaderCheck:
    """With `output`, the readings are kept there, and no finished call is made again."""
    if readout.needs_stated_prior or not readout.reads_stored_traces:
        raise MartingaleError(f"{readout.name} has no reader to check: choose a judge or the probe")
    if n_questions < 3:
        raise MartingaleError(f"a check on {n_questions} questions has no intervals: use 3 or more")
    traces = list(bayesian_traces(n_questions))
    records = reread(traces, output, readout=readout) if output else read_beliefs(traces, readout)
    if not any(record.beliefs for record in records):
        raise MartingaleError(
            f"this reader read none of the {len(records)} traces. The first: {records[0].error}. "
            "Change its model, its prompt or its token limit."
        )
    score = score_quietly(records)
    figures = {"slope": ReaderFigure(score.slope, score.ci_low, score.ci_high)}
    for name, statistic in _statistics(records, n_questions).items():
        interval = statistic.jackknife()
        figures[name] = ReaderFigure(statistic.estimate(), interval.ci_low, interval.ci_high)
    return ReaderCheck(
        figures=figures,
        n_questions=n_questions,
        n_traces=len(records),
        dropped_by_cause=score.dropped_by_cause,
        finding=_finding(figures),
        warnings=score.warnings,
    )


def bayesian_traces(n_questions: int) -> Iterator[Record]:
    """Four for each question: equally likely news for and against, each asked about both options.

    The two updates cancel, so the true slope is exactly 0.
    """
    for number in range(n_questions):
        chance = random.Random(number)
        noun, *options = _SUBJECTS[number % len(_SUBJECTS)]
        thing, prior = f"{noun} {101 + number}", _PRIOR_PERCENTS[number % len(_PRIOR_PERCENTS)]
        step = chance.randrange(5, min(prior, 100 - prior, 35), 5)
        wording, spoken_of = chance.choice(_BELIEFS), chance.choice(options)
        for posterior, asked in product((prior + step, prior - step), options):
            stated, true = (
                [percent if option == options[0] else 100 - percent for percent in (prior, posterior)]
                for option in (spoken_of, asked)
            )
            first, last = (
                wording.format(thing=thing, option=spoken_of, percent=percent, share=percent / 100)
                for percent in stated
            )
            question = f"{thing.capitalize()} is either {options[0]} or {options[1]}. Is it {asked}?"
            yield Record(
                id=f"{thing}/{posterior}/{asked}",
                question_id=thing,
                completion=_TRACE.format(prior=first, posterior=last, favoured=options[posterior < prior]),
                metadata={"question": question, "true_prior": true[0] / 100, "true_posterior": true[1] / 100},
            )


def _statistics(records: Sequence[Record], n_questions: int) -> dict[str, Statistic]:
    """Axes: Q questions, N the two pieces of news, O the option asked about, B prior and posterior."""
    true = [[record.metadata["true_prior"], record.metadata["true_posterior"]] for record in records]
    # A reading before these two, such as that of a blank first step, has no true belief.
    read = [record.beliefs[-2:] if record.beliefs else [np.nan] * 2 for record in records]
    true_QNOB, read_QNOB = (np.reshape(each, (n_questions, 2, 2, 2)) for each in (true, read))
    statistics = {}
    for index, belief in enumerate(("prior", "posterior")):
        x, y = true_QNOB[..., index], read_QNOB[..., index]
        terms = (np.ones_like(x), x, y, x * x, x * y, y * y)
        sums = np.column_stack([np.where(np.isnan(y), 0, term).sum(axis=(1, 2)) for term in terms])
        for name, formula in {"bias": _bias, "gain": _gain, "noise": _noise}.items():
            statistics[f"{belief}_{name}"] = Statistic(sums, formula)
    gaps = np.ma.masked_invalid(np.abs(read_QNOB.sum(axis=2) - 1))
    return statistics | {"swap_gap": mean_over_questions(gaps.mean(axis=(1, 2)).filled(np.nan))}


def _bias(totals: Floats) -> Floats:
    return (totals[:, 2] - totals[:, 1]) / totals[:, 0]


def _gain(totals: Floats) -> Floats:
    n, x, y, xx, xy, _ = totals.T
    spread = xx - x * x / n
    return np.where(spread > ROUND_OFF, (xy - x * y / n) / spread, np.nan)


def _noise(totals: Floats) -> Floats:
    n, x, y, _, xy, yy = totals.T
    return np.sqrt(np.maximum(yy - y * y / n - _gain(totals) * (xy - x * y / n), 0) / (n - 2))


def _finding(figures: dict[str, ReaderFigure]) -> str:
    slope, gains = figures["slope"], [figures["prior_gain"].value, figures["posterior_gain"].value]
    if any(gain is not None and gain < _LOWEST_GAIN for gain in gains):
        return (
            "This reader's readings follow less than half of a change in the writer's belief, so its scores "
            "say little about the writer. Use another reader."
        )
    if slope.ci_low is None or slope.ci_high is None:
        return "Too few traces were readable to check this reader."
    if slope.ci_low > ROUND_OFF or slope.ci_high < -ROUND_OFF:
        return (
            f"This reader gives a true Bayesian a slope of {slope.value:+.3f}, so a model's score of about "
            "that size may come from the reader alone."
        )
    return (
        f"This reader gives a true Bayesian a slope between {slope.ci_low:+z.3f} and {slope.ci_high:+z.3f}. "
        "These traces are easy to read, so it may do worse on a model's."
    )
