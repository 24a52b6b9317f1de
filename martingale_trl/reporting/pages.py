"""Write one HTML page that needs no other file, and its pictures as PNGs beside it."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.plots import DPI, save_figure
from martingale_trl.reporting.rows import Values
from martingale_trl.reporting.tables import data_frame

if TYPE_CHECKING:
    import pandas

PAGE = "report.html"
FIGURE_FORMATS = ("pdf", "svg", "png")


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    """A page that has been written."""

    page: Path
    pictures: tuple[Path, ...]
    verdict: str
    explanation: str
    figures: Mapping[str, Figure]
    table: str = ""
    values: Values = field(default_factory=list)

    def save_figures(self, file_format: str = "pdf") -> list[Path]:
        """Write each figure beside the page, as `pdf`, `svg` or `png`."""
        if file_format not in FIGURE_FORMATS:
            raise MartingaleError(f"{file_format!r} is no figure format. Use {', '.join(FIGURE_FORMATS)}.")
        paths = [_picture_path(self.page, name, file_format) for name in self.figures]
        for figure, path in zip(self.figures.values(), paths, strict=True):
            save_figure(figure, path)
        return paths

    def to_pandas(self) -> "pandas.DataFrame":
        """The page's main table, at full precision."""
        return data_frame(self.values)

    def to_dict(self) -> dict[str, Any]:
        paths = {"page": str(self.page), "pictures": [str(path) for path in self.pictures]}
        return {"verdict": self.verdict, "reason": self.explanation, **paths}

    def __repr__(self) -> str:
        return f"{self.table}\n\nReport: {self.page}".lstrip("\n")


def write_page(
    folder: Path,
    template: str | Path,
    figures: Mapping[str, Figure | None],
    *,
    verdict: str,
    explanation: str,
    page_name: str | None = None,
    **values: Any,
) -> Report:
    """Fill `template`, which extends `base.html`, into `folder/report.html`. `values` may hold `warnings`.

    With a `page_name`, that file is written instead, and no pictures beside it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    drawn = {name: figure for name, figure in figures.items() if figure is not None}
    pictures = {name: _png(figure) for name, figure in drawn.items()}
    # Autoescaping is what keeps model text from becoming markup.
    templates = Environment(
        loader=PackageLoader("martingale_trl.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    if isinstance(template, Path):  # An experiment's, which lies beside its code.
        layout = templates.from_string(template.read_text(encoding="utf-8"))
    else:
        layout = templates.get_template(template)
    html = layout.render(
        {"warnings": ()} | values,
        verdict=verdict,
        explanation=explanation,
        wide={name for name, figure in drawn.items() if len(figure.axes) > 1},
        pictures={name: b64encode(png).decode() for name, png in pictures.items()},
    )
    page = folder / (page_name or PAGE)
    page.write_text(html, encoding="utf-8", errors="backslashreplace")  # model text can hold half a surrogate
    paths = {} if page_name else {name: _picture_path(page, name, "png") for name in figures}
    for name, path in paths.items():
        if name in pictures:
            path.write_bytes(pictures[name])
        else:  # An earlier report's picture would pass for this one's.
            path.unlink(missing_ok=True)
    saved = tuple(path for name, path in paths.items() if name in pictures)
    return Report(page, saved, verdict, explanation, drawn)


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := BytesIO(), format="png", dpi=DPI)
    return buffer.getvalue()


def _picture_path(page: Path, name: str, file_format: str) -> Path:
    return page.with_name(f"{page.stem}_{name}.{file_format}")
