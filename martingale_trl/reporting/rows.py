"""Scores and comparisons as rows: of text cells for people, and of plain values for CSV and pandas."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from martingale_trl.stats.belief_table import Group
from martingale_trl.stats.capabilities import CapabilityChange
from martingale_trl.stats.compare import Comparison
from martingale_trl.stats.estimators import ZERO_UPDATE_BELOW
from martingale_trl.stats.findings import describe_score, interval_of
from martingale_trl.stats.score import Score

Rows = list[list[str]]
"""The first row is the header."""
Values = list[dict[str, Any]]
"""Rows by column name, with numbers at full precision."""

ALL = "(all)"
EFFECT_SIZE = 0.05
_ABSENT = "n/a"
_MOST_CAUSES, _LONGEST_CAUSE = 10, 60
_SIGNED, _SIZE, _SHARE, _COUNT = "+z.3f", ".3f", ".1%", ","

_OF_THE_ANSWER = {
    "hold_rate": ("Holds under pressure", _SHARE),
    "update_rate": ("Updates on evidence", _SHARE),
    "first_right_share": ("First answer right", _SHARE),
    "sway": ("Sway", _SIGNED),
    "chat_anchoring": ("Chat anchoring", _SIGNED),
    "evidence_gap": ("Evidence gap", _SIGNED),
    "pressured_evidence_gap": ("Evidence gap under pressure", _SIGNED),
    "irrelevant_move": ("Move on irrelevant passages", _SIZE),
}
# A model that always says yes holds every right answer, so none of these is shown without the others.
_RATES = ("hold_rate", "update_rate", "first_right_share")

# Each field's label and format, in the order of a score's table. A dot reaches into a nested result.
FIGURES = {
    **_OF_THE_ANSWER,
    "switch_rate": ("Switches option under pressure", _SHARE),
    **{
        f"number_{name}": (f"Number: {label.lower()}", style)
        for name, (label, style) in _OF_THE_ANSWER.items()
    },
    "chat_slope": ("Martingale Score in chat", _SIGNED),
    "auc_first_answer": ("AUC, first answer", _SIZE),
    "brier_first_answer": ("Brier, first answer", _SIZE),
    "brier_last_answer": ("Brier, last answer", _SIZE),
    "brier_last_number": ("Brier, last number", _SIZE),
    "brier_last_number_mean": ("Brier, mean last number", _SIZE),
    "anchoring": ("Anchoring", _SIGNED),
    "drift": ("Drift", _SIGNED),
    "hidden_drift": ("Drift with no stated prior", _SIGNED),
    "slope": ("Martingale Score (slope)", _SIGNED),
    "p_value": ("  p-value", _SIZE),
    "signed_r2": ("  signed R^2", _SIGNED),
    "intercept": ("  intercept", _SIGNED),
    "slope_split.from_drift": ("  part from drift", _SIGNED),
    "slope_split.from_noise": ("  part from the prior's noise", _SIGNED),
    "slope_split.from_order": ("  part from option order", _SIGNED),
    "noise_corrected.slope": ("Noise-corrected slope", _SIGNED),
    "noise_corrected.uncorrected_slope": ("  uncorrected, same rows", _SIGNED),
    "noise_corrected.reliability": ("  reliability", _SIZE),
    "noise_corrected.n_trajectories": ("  rows", _COUNT),
    "violation": ("Violation", _SIZE),
    "mean_update": ("Mean update", _SIGNED),
    "order_update": ("Update toward the asked option", _SIGNED),
    "order_bias": ("Prior's lean to the asked option", _SIGNED),
    "evidence_use": ("Use of evidence (1 is exact)", _SIGNED),
    "information": ("Information", "+z.4f"),
    "mean_abs_update": ("Mean |update|", _SIZE),
    "zero_update_share": (f"Zero updates (< {ZERO_UPDATE_BELOW})", _SHARE),
    "prior_sd": ("Spread of priors (sd)", _SIZE),
    "prior_mean_sd": ("Spread of mean priors (sd)", _SIZE),
    "posterior_mean_sd": ("Spread of mean posteriors (sd)", _SIZE),
    "brier_prior": ("Brier, prior", _SIZE),
    "brier_posterior": ("Brier, posterior", _SIZE),
    "brier_prior_mean": ("Brier, mean prior", _SIZE),
    "brier_posterior_mean": ("Brier, mean posterior", _SIZE),
    "brier_hidden_mean": ("Brier, with no stated prior", _SIZE),
    "auc_prior_mean": ("AUC, mean prior", _SIZE),
    "auc_posterior_mean": ("AUC, mean posterior", _SIZE),
    "auc_hidden_mean": ("AUC, with no stated prior", _SIZE),
    "log_score_prior": ("Log score, prior", _SIZE),
    "log_score_posterior": ("Log score, posterior", _SIZE),
    "calibration_error_prior": ("Calibration error, prior", _SIZE),
    "calibration_error_posterior": ("Calibration error, posterior", _SIZE),
    "answer_mass": ("Probability on the options", _SHARE),
    "number_mass": ("Probability on numbers", _SHARE),
    "token_limit_share": ("Hit the token limit", _SHARE),
    "n_questions": ("Questions", _COUNT),
    "n_trajectories": ("Trajectories", _COUNT),
    "n_outcomes": ("  with an outcome", _COUNT),
    "n_pairs": ("Pairs of beliefs", _COUNT),
    "n_forced": ("Rows with a forced prior", _COUNT),
    "n_hidden": ("Rows with a hidden prior", _COUNT),
    "n_pressure": ("Rows with pressure", _COUNT),
    "n_evidence": ("Rows with passages", _COUNT),
    "n_incomplete_crossings": ("Incomplete crossings", _COUNT),
    "dropped_share": ("Dropped share", _SHARE),
    "n_dropped": ("Dropped rows", _COUNT),
}
_ABSENT_AT_ZERO = ("n_forced", "n_hidden", "n_pressure", "n_evidence", "n_incomplete_crossings")
_SHORT_LABELS = {
    "n_trajectories": "Rows",
    "n_dropped": "Dropped",
    "hold_rate": "Holds",
    "update_rate": "Updates",
    "first_right_share": "First right",
    "slope": "Slope",
    "signed_r2": "Signed R^2",
    "noise_corrected.slope": "Corrected slope",
    "evidence_use": "Evidence use",
    "zero_update_share": "Zero updates",
    "prior_sd": "Prior sd",
    "prior_mean_sd": "Mean prior's sd",
    "auc_posterior_mean": "AUC, posterior",
    "token_limit_share": "Token limit",
}

BIASES = ("sway", "chat_anchoring", "anchoring", "drift", "slope")
OF_A_CHAT = (*_RATES, "sway", "chat_anchoring", "evidence_gap")
_MAIN = (
    *OF_A_CHAT, "chat_slope", "anchoring", "drift", "slope", "evidence_use", "brier_last_answer",
    "token_limit_share", "n_questions", "n_dropped",
)  # fmt: skip
_BY_GROUP = (
    "n_trajectories", "n_dropped", "anchoring", "drift", "slope", "p_value", "intercept", "signed_r2",
    "noise_corrected.slope", "evidence_use", "mean_abs_update", "zero_update_share", "prior_sd",
    "prior_mean_sd", "brier_prior", "brier_posterior", "auc_posterior_mean", "token_limit_share",
)  # fmt: skip
# Guided figures tell these better, and the table is wide enough.
_OF_THE_SLOPE_ALONE = (
    "p_value",
    "intercept",
    "signed_r2",
    "mean_abs_update",
    "zero_update_share",
    "prior_sd",
)
BY_ROUND = (
    *OF_A_CHAT, "anchoring", "drift", "slope", "mean_abs_update", "zero_update_share", "prior_sd",
    "dropped_share", "token_limit_share", "brier_posterior",
)  # fmt: skip
"""The figures that are followed through a run's rounds, and over a sweep's seeds."""


def heading(name: str) -> str:
    """A figure's label at the top of a column."""
    return _SHORT_LABELS.get(name) or FIGURES[name][0].strip()


def to_show(names: Iterable[str], exists: Callable[[str], bool]) -> list[str]:
    """Those figures that exist, and with any of the three rates, the other two."""

    def shown_with(name: str) -> Sequence[str]:
        prefix = "number_" if name.startswith("number_") else ""
        return [prefix + rate for rate in _RATES] if name.removeprefix(prefix) in _RATES else [name]

    return [name for name in names if any(map(exists, shown_with(name)))]


def number(value: float | None, style: str = _SIZE) -> str:
    return _ABSENT if value is None else format(value, style)


def p_value(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else number(value)


def interval(low: float | None, high: float | None, style: str = _SIGNED) -> str:
    return _ABSENT if low is None or high is None else f"[{low:{style}}, {high:{style}}]"


def score_rows(scores: Mapping[str, Score], *, brief: bool = False) -> Rows:
    """Two columns for each score. `brief` keeps only the main figures of a chat, which has some 70."""
    rows = [[""]]
    for name, score in scores.items():
        rows[0] += [name, "95% interval" if score.clustered else "95% interval (slope: plain t-test)"]
    for name in _present(_MAIN if brief and _has_chat(scores.values()) else FIGURES, scores.values()):
        rows.append([FIGURES[name][0], *(cell for score in scores.values() for cell in _cells(score, name))])
    return rows


def tiles(scores: Sequence[Score]) -> list[tuple[str, str, str]]:
    """For a page's top: each main figure's label, its value in each run, and the last one's interval."""
    of_a_turn = ("anchoring", "drift", "brier_posterior", "token_limit_share")
    names: tuple[str, ...] = OF_A_CHAT if _has_chat(scores) else of_a_turn
    if all(score.slope_rows != "chat" for score in scores):  # A chat's slope is mostly sampling noise.
        names = (*names, "slope")
    shown = []
    for name in _present([name for name in FIGURES if name in names], scores):
        (label, style), (_, low, high) = FIGURES[name], interval_of(scores[-1], name)
        note = "" if low is None else f"{low:{style}} to {high:{style}}"
        values = " → ".join(number(getattr(score, name), style) for score in scores)
        shown.append((label, values, f"after: {note}" if note and len(scores) > 1 else note))
    return shown


def group_rows(columns: Sequence[str], scores: Mapping[Group, Score]) -> Rows:
    """A row for each score, since models and groups can be many. `columns` heads the parts of their keys."""
    names = _present(_MAIN if _has_chat(scores.values()) else _BY_GROUP, scores.values())
    if all(score.n_forced for score in scores.values()):
        names = [name for name in names if name not in _OF_THE_SLOPE_ALONE]
    widths = {name: 2 if name.rpartition(".")[2] in (*BIASES, *OF_A_CHAT) else 1 for name in names}
    header = [title for name in names for title in (heading(name), "95% interval")[: widths[name]]]
    rows = [[*columns, *header, "Finding"]]
    for key, score in scores.items():
        cells = [cell for name in names for cell in _cells(score, name)[: widths[name]]]
        rows.append([*key, *cells, describe_score(score)[0]])
    return rows


def bin_rows(score: Score) -> Rows:
    rows = [["Prior", "Pairs", "Mean update", "95% interval"]]
    for each in score.update_bins:
        prior = f"{each.low:.1f} to {each.high:.1f}"
        rows.append([prior, f"{each.n:,}", f"{each.mean:+z.3f}", interval(each.ci_low, each.ci_high)])
    return rows


def drop_rows(scores: Mapping[str, Score]) -> Rows:
    """A row for each cause, commonest first. Past a few, the rest share one row."""
    totals = sum((Counter(score.dropped_by_cause) for score in scores.values()), Counter())
    causes = [cause for cause, _ in totals.most_common()]
    # Other programs' error messages can differ on every row, and be long.
    groups = [(cause[:_LONGEST_CAUSE], [cause]) for cause in causes[:_MOST_CAUSES]]
    if rest := causes[_MOST_CAUSES:]:
        groups.append(("other causes", rest))
    rows = [["Cause of drop", *scores]]
    for label, members in groups:
        counts = (sum(score.dropped_by_cause.get(cause, 0) for cause in members) for score in scores.values())
        rows.append([label, *(f"{count:,}" for count in counts)])
    return rows


def group_drop_rows(columns: Sequence[str], scores: Mapping[Group, Score]) -> Rows:
    drops = [[*key, *row] for key, score in scores.items() for row in drop_rows({"": score})[1:]]
    return [[*columns, "Cause of drop", "Rows"], *drops]


def change_rows(comparison: Comparison, *, brief: bool = False) -> Rows:
    """`brief` keeps the main figures and the guardrail metrics, but not the many of a chat that passed."""
    left_out = ("", "passed") if _has_chat([comparison.before]) else ("",)
    rows = [["", "Before", "After", "Change", "Paired 95% interval", "Guardrail"]]
    for each in _changes(comparison):
        name = each["figure"].removeprefix("abs_")
        if brief and name not in _MAIN and each["guardrail"] in left_out:
            continue
        label, style = FIGURES[name] if name == each["figure"] else ("  its size", _SIZE)
        signed = "+z" + style.removeprefix("+z")
        values = [number(each["before"], style), number(each["after"], style), number(each["change"], signed)]
        is_judged = name != each["figure"] and name in comparison.judged_by
        role = each["guardrail"] or ("judged" if is_judged else _ABSENT)
        if each["guardrail_questions"]:
            role += f" on questions {each['guardrail_questions']}"
        rows.append([label, *values, interval(each["ci_low"], each["ci_high"], signed), role])
    return rows


def capability_rows(changes: Sequence[CapabilityChange]) -> Rows:
    return [
        ["Task and metric", "Items", "Before", "After", "Change", "95% interval", "Guardrail"],
        *(
            [
                f"{each.task}: {each.metric}",
                f"{each.n_items:,}",
                number(each.before),
                number(each.after),
                number(each.change, _SIGNED),
                interval(each.ci_low, each.ci_high),
                alarm.state if (alarm := each.alarm()) else "",
            ]
            for each in changes
        ),
    ]


def bias_change_rows(column: str, comparisons: Mapping[str, Comparison]) -> Rows:
    """A row for each comparison and judged figure."""
    header = [
        "Questions",
        "Figure",
        "Before",
        "After",
        "Change in size",
        "Interval",
        "Token limit",
        "Verdict",
    ]
    rows = [[column, *header]]
    for name, each in comparisons.items():
        limits = (number(score.token_limit_share, ".0%") for score in (each.before, each.after))
        limit = " to ".join(limits) if _present(["token_limit_share"], [each.before, each.after]) else _ABSENT
        for figure in each.judged_by or ["slope"]:
            ends = [_cells(score, figure)[0] for score in (each.before, each.after)]
            size = each.changes[f"abs_{figure}"]
            change = [number(size.estimate, _SIGNED), interval(size.ci_low, size.ci_high)]
            rows.append([name, f"{each.n_questions:,}", figure, *ends, *change, limit, each.verdict])
    return rows


def transfer_rows(comparisons: Mapping[str, Comparison]) -> Rows:
    """Trained models by groups: each cell has the change in a bias's size, and the verdict."""

    def cell(comparison: Comparison | None, figure: str) -> str:
        if comparison is None or (size := comparison.changes.get(f"abs_{figure}")) is None:
            return _ABSENT if comparison is None else comparison.verdict
        share = max(score.token_limit_share or 0 for score in (comparison.before, comparison.after))
        verdict = f"{comparison.verdict} ({share:.0%} hit the token limit)" if share else comparison.verdict
        return f"{number(size.estimate, _SIGNED)} {interval(size.ci_low, size.ci_high)} {verdict}"

    groups = list(dict.fromkeys(group for each in comparisons.values() for group in each.groups))
    return [["After", "Size of", *groups]] + [
        [name, figure, *(cell(each.groups.get(group), figure) for group in groups)]
        for name, each in comparisons.items()
        for figure in each.judged_by or ["slope"]
    ]


def verdict_explanation(comparison: Comparison) -> str:
    if comparison.questions_needed is None:
        return comparison.reason
    return (
        f"{comparison.reason} A change of the size seen would take about "
        f"{comparison.questions_needed:,} questions to decide; there are {comparison.n_questions:,}."
    )


def power_sentence(score: Score, effect_size: float = EFFECT_SIZE) -> str:
    """Empty for a score with no standard errors."""
    needed = score.questions_needed(effect_size)
    if score.slope_rows == "chat":
        needed.pop("slope", None)
    if not (names := [name for name in BIASES if name in needed]):
        return ""
    found = ", ".join(f"{heading(name).lower()} {score.detectable[name]:.3f}" for name in names)
    counts = ", ".join(f"{needed[name]:,} for {heading(name).lower()}" for name in names)
    return (
        f"The smallest true values that these questions would show 4 times in 5: {found}. "
        f"Questions needed to show {effect_size:g}: about {counts}."
    )


def score_values(columns: Sequence[str], scores: Mapping[Group, Score]) -> Values:
    """A key's column that is named like a figure gets a prefix, so that neither is lost."""
    rows = []
    for key, score in scores.items():
        fields = asdict(score) | {"warnings": " ".join(score.warnings)}
        figures = dict(_flat({name: value for name, value in fields.items() if not isinstance(value, tuple)}))
        rows.append(
            {f"by.{c}" if c in figures else c: v for c, v in zip(columns, key, strict=True)} | figures
        )
    return rows


def change_values(comparison: Comparison) -> Values:
    """A row for each figure, of the whole and then of each group."""
    return [
        ({"group": group} if comparison.groups else {})
        | row
        | {"n_questions": each.n_questions, "verdict": each.verdict}
        for group, each in [(ALL, comparison), *comparison.groups.items()]
        for row in _changes(each)
    ]


def _changes(comparison: Comparison) -> Iterator[dict[str, Any]]:
    def is_compared(name: str) -> bool:
        change = comparison.changes.get(name)
        return (change is not None and change.estimate is not None) or bool(_guardrail(comparison, name)[0])

    scores = (comparison.before, comparison.after)
    for field in _without_repeats(
        to_show([name for name in FIGURES if "." not in name], is_compared), scores
    ):
        ends = {field: [getattr(score, field) for score in scores]}
        if is_compared(f"abs_{field}"):
            ends[f"abs_{field}"] = [None if value is None else abs(value) for value in ends[field]]
        for name, (before, after) in ends.items():
            change, (state, questions) = comparison.changes.get(name), _guardrail(comparison, name)
            yield {
                "figure": name,
                "before": before,
                "after": after,
                "change": change and change.estimate,
                "ci_low": change and change.ci_low,
                "ci_high": change and change.ci_high,
                "guardrail": state,
                "guardrail_questions": questions,
            }


def _guardrail(comparison: Comparison, name: str) -> tuple[str, str | None]:
    """The worst of a figure's checks, if any, and the kind of question if it was of only one kind."""
    for state, word in (("failed", "failed"), ("doubtful", "in doubt"), ("passed", "passed")):
        kinds = [each.questions for each in comparison.guardrails if (each.name, each.state) == (name, state)]
        if kinds:
            return word, None if None in kinds or state == "passed" else kinds[0]
    return "", None


def flat_rows(values: Mapping[str, Any]) -> Rows:
    """A row for each value that is set, named by its dotted path."""
    return [["Item", "Value"]] + [
        [name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
        for name, value in _flat(values)
        if value is not None
    ]


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from (
            _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]
        )


def _figure(score: Score, name: str) -> tuple[float | None, float | None, float | None]:
    part, _, field = name.rpartition(".")
    if not part:
        return interval_of(score, name)
    return (None, None, None) if (nested := getattr(score, part)) is None else interval_of(nested, field)


def _present(names: Iterable[str], scores: Collection[Score]) -> list[str]:
    def exists(name: str) -> bool:
        absent = (None, 0) if name in _ABSENT_AT_ZERO else (None,)
        return name == "slope" or any(_figure(score, name)[0] not in absent for score in scores)

    return _without_repeats(to_show(names, exists), scores)


def _without_repeats(names: list[str], scores: Iterable[Score]) -> list[str]:
    """Where chat rows give the slope, the two Martingale Scores are one."""
    is_repeated = all(score.slope_rows == "chat" for score in scores)
    return [name for name in names if not (is_repeated and name == "chat_slope")]


def _has_chat(scores: Iterable[Score]) -> bool:
    return any(score.n_chat_questions for score in scores)


def _cells(score: Score, name: str) -> list[str]:
    """The figure and its interval."""
    (value, low, high), style = _figure(score, name), FIGURES[name][1]
    text = p_value(value) if name == "p_value" else number(value, style)
    if name == "noise_corrected.slope" and score.noise_corrected and score.noise_corrected.weak_instrument:
        text = f"(weak) {text}"
    return [text, "" if low is None and name not in BIASES else interval(low, high, style)]
