"""One HTML page that needs no other file, and its pictures as PNGs beside it."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from martingale_trl.data.records import Record
from martingale_trl.reporting.diagnostic_plots import (
    binned_update_figure,
    brier_change_figure,
    calibration_figure,
)
from martingale_trl.reporting.plots import save_figure, update_figure
from martingale_trl.reporting.rows import change_rows, drop_rows, score_rows, verdict_explanation
from martingale_trl.reporting.training_curves import Curves, training_figure
from martingale_trl.stats.compare import compare_records, on_shared_questions
from martingale_trl.stats.sample import sample_from_records
from martingale_trl.stats.score import Score, score_records
from martingale_trl.stats.traces import most_entrenched
from martingale_trl.stats.verdict import describe_slope

_TRACES_PER_RUN = 5
_LONGEST_TEXT = 20_000


@dataclass(frozen=True, slots=True)
class Report:
    page: Path
    pictures: tuple[Path, ...]
    verdict: str
    explanation: str

    def to_dict(self) -> dict[str, Any]:
        paths = {"page": str(self.page), "pictures": [str(path) for path in self.pictures]}
        return {"verdict": self.verdict, "explanation": self.explanation, **paths}


def write_report(
    folder: Path,
    before: Sequence[Record],
    after: Sequence[Record] | None = None,
    *,
    curves: Curves | None = None,
    sources: Sequence[str] = (),
) -> Report:
    """Report on one run, or compare two. `sources` tells the reader where the records came from."""
    if after is None:
        comparison, runs, scores = None, {"this run": before}, {"this run": score_records(before)}
        verdict, explanation = describe_slope(scores["this run"])
    else:
        comparison = compare_records(before, after)
        runs = dict(zip(("before", "after"), on_shared_questions(before, after), strict=True))
        scores = {"before": comparison.before, "after": comparison.after}
        verdict, explanation = comparison.verdict, verdict_explanation(comparison)

    pictures = _save_pictures(folder, _figures(runs, scores, curves or {}))
    # Autoescaping is what keeps model text from becoming markup.
    templates = Environment(
        loader=PackageLoader("martingale_trl.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = templates.get_template("report.html").render(
        verdict=verdict,
        explanation=explanation,
        sources=sources,
        warnings=(comparison or scores["this run"]).warnings,
        score_rows=score_rows(scores),
        change_rows=change_rows(comparison) if comparison else None,
        drop_rows=drop_rows(scores),
        pictures={name: b64encode(path.read_bytes()).decode() for name, path in pictures.items()},
        traces={
            name: [_trace(record) for record in most_entrenched(records, _TRACES_PER_RUN)]
            for name, records in runs.items()
        },
    )
    page = folder / "report.html"
    page.write_text(html, encoding="utf-8", errors="backslashreplace")  # model text can hold half a surrogate
    return Report(page, tuple(pictures.values()), verdict, explanation)


def _figures(
    runs: Mapping[str, Sequence[Record]], scores: Mapping[str, Score], curves: Curves
) -> dict[str, Figure | None]:
    samples = {name: sample_from_records(records) for name, records in runs.items()}
    return {
        "updates": update_figure(samples, scores),
        "binned_updates": binned_update_figure(scores),
        "calibration": calibration_figure(samples),
        "brier_change": brier_change_figure(list(runs.values())),
        "training": training_figure(curves),
    }


def _save_pictures(folder: Path, figures: Mapping[str, Figure | None]) -> dict[str, Path]:
    saved = {}
    for name, figure in figures.items():
        path = folder / f"report_{name}.png"
        if figure is None:
            path.unlink(missing_ok=True)  # an earlier report's picture would pass for this one's
        else:
            save_figure(figure, path)
            saved[name] = path
    return saved


def _trace(record: Record) -> dict[str, str]:
    if isinstance(record.prompt, list):
        prompt = "\n\n".join(f"{turn.get('role')}: {turn.get('content')}" for turn in record.prompt)
    else:
        prompt = record.prompt or str(record.metadata.get("question") or record.metadata.get("qtext") or "")
    return {
        "id": record.id,
        "beliefs": _shortened(" → ".join(f"{belief:.2f}" for belief in record.beliefs or ()), 400),
        "outcome": {1: "came true", 0: "did not come true", None: "no outcome"}[record.outcome],
        "prompt": _shortened(prompt, _LONGEST_TEXT),
        "completion": _shortened(record.completion or "", _LONGEST_TEXT),
    }


def _shortened(text: str, limit: int) -> str:
    """Keeps both ends, which is where the prior and the answer are."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters left out …] {text[-limit // 2 :]}"
