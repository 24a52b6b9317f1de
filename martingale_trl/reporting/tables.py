"""Tables as text for a terminal, a page, a paper or a spreadsheet. Users' text stays text in each."""

import csv
import re
from collections.abc import Iterable, Mapping
from html import escape
from io import StringIO
from typing import TYPE_CHECKING

from martingale_trl.reporting.rows import (
    Rows,
    Values,
    bias_change_rows,
    change_rows,
    drop_rows,
    score_rows,
    verdict_explanation,
)
from martingale_trl.stats.compare import Comparison
from martingale_trl.stats.score import Score

if TYPE_CHECKING:
    import pandas

    from martingale_trl.training.plan import Plan

CORRECTED_NOTE = "Intervals and verdicts are corrected for their number: all hold together 95% of the time."
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # After a row's end they would be its options.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def score_table(scores: Mapping[str, Score], *, brief: bool = False) -> str:
    """Named scores side by side, with their intervals and guardrail metrics."""
    causes = [
        [f"  {cause}", *(cell for count in counts for cell in (count, ""))]
        for cause, *counts in drop_rows(scores)[1:]
    ]
    return align(score_rows(scores, brief=brief) + causes)


def comparison_table(comparison: Comparison) -> str:
    """Both scores, the paired changes, any groups and the verdict."""
    parts = [
        score_table({"before": comparison.before, "after": comparison.after}, brief=True),
        align(change_rows(comparison)),
    ]
    if comparison.groups:
        parts.append(f"{align(bias_change_rows('Group', comparison.groups))}\n{CORRECTED_NOTE}")
    return "\n\n".join([*parts, verdict_line(comparison)])


def verdict_line(comparison: Comparison) -> str:
    return _printable(f"Verdict: {comparison.verdict}. {verdict_explanation(comparison)}")


def plan_table(plan: "Plan") -> str:
    sizes = plan.parts_gib | {"total": plan.total_gib, "usable": plan.usable_gib}
    lines = [
        f"{plan.model}: {plan.parameters:,} parameters, {plan.trained_parameters:,} trained",
        f"{plan.strategy} on {plan.gpus} GPU(s), with up to {plan.tokens_per_pass:,} tokens in a pass",
        "",
        align(
            [
                ["Computed, not measured", "GiB per GPU"],
                *([part, f"{gib:.1f}"] for part, gib in sizes.items()),
            ]
        ),
        "",
    ]
    if sampler := plan.sampler:
        lines.append(
            f"The sampler, on {sampler.gpus} GPU(s), holds {sampler.weights_gib:.1f} GiB of weights on each, "
            f"and has room for {sampler.sequences:,} sequences of full length."
        )
    lines.append("It fits." if plan.fits else "It does not fit.")
    if sampler and not sampler.sequences:
        lines.append(
            "The sampler needs more GPUs (tensor_parallel_size), more of each, or quantized weights."
        )
    if plan.changes:
        lines.append("Each change below adds to those above it:")
        lines += [f"  {c.change} ({c.total_gib:.1f} GiB{', fits' if c.fits else ''})" for c in plan.changes]
    if not (plan.total_gib <= plan.usable_gib or any(change.fits for change in plan.changes)):
        lines.append("That leaves a lower max_length, or larger GPUs.")
    return "\n".join(lines)


def align(rows: Rows) -> str:
    """Labels to the left and figures to the right, under a ruled header."""
    rows = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]
    return "\n".join([lines[0], "-" * max(map(len, lines)), *lines[1:]])


def notebook_html(tables: Iterable[Rows], notes: Iterable[str]) -> str:
    """A notebook brings its own style."""
    paragraphs = (f'<p class="{_NO_MATHS}">{escape(note)}</p>' for note in notes)
    return "".join([*(_html_table(rows) for rows in tables if rows[1:]), *paragraphs])


def _html_table(rows: Rows) -> str:
    lines = []
    for number, (label, *cells) in enumerate(rows):
        tag = "td" if number else "th"
        others = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)
        lines.append(
            f'<tr><{tag} style="text-align: left; white-space: pre">{escape(label)}</{tag}>{others}</tr>'
        )
    return f'<table class="{_NO_MATHS}">{"".join(lines)}</table>'


def markdown_table(rows: Rows) -> str:
    lines = ["| " + " | ".join(map(markdown_text, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" + "|---:" * (len(rows[0]) - 1) + "|", *lines[1:]])


def markdown_text(text: str) -> str:
    """On one line, and never markup."""
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", _printable(" ".join(text.split())))


def latex_table(rows: Rows) -> str:
    """A `tabular` for the booktabs package."""
    header, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def csv_table(values: Values) -> str:
    columns = list(dict.fromkeys(name for row in values for name in row))
    writer = csv.writer(text := StringIO(), lineterminator="\n")
    cells: list[list[object]] = [[*columns], *([row.get(name) for name in columns] for row in values)]
    for row in cells:
        writer.writerow(_spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row)
    return text.getvalue().removesuffix("\n")


def data_frame(values: Values) -> "pandas.DataFrame":
    import pandas  # It is slow to import.

    return pandas.DataFrame(values)


def _latex_cell(cell: str) -> str:
    if re.fullmatch(r"[+-]\d+\.\d+|\[[+-]?\d+\.\d+, [+-]?\d+\.\d+\]", cell):
        return f"${cell}$"  # for a true minus sign
    text = _printable(" ".join(cell.split())).translate(_LATEX_ESCAPES)
    return rf"\quad {text}" if cell.startswith("  ") else text


def _spreadsheet_text(text: str) -> str:
    """A spreadsheet would run text that begins like a formula. A plain number is safe."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]+", text)
    return _printable(f"'{text}" if is_formula else text)


def _printable(cell: str) -> str:
    # Group names and drop causes come from files, and may hold line breaks or terminal escapes.
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in cell)
