"""A page is a header and a list of sections. It is one HTML file that needs no other."""

import glob
import uuid
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.plots import figure_bytes
from martingale_trl.reporting.rows import Rows, Values
from martingale_trl.reporting.tables import data_frame

if TYPE_CHECKING:
    import pandas

PAGE = "report.html"
FIGURE_FORMATS = ("pdf", "svg", "png")
# The head of every release's page has both.
_MARKS_OF_OUR_PAGES = (
    b"default-src 'none'; img-src data:; style-src 'unsafe-inline'",
    b"header.improved { border-color: #009e73;",
)


@dataclass(frozen=True, slots=True)
class Header:
    subject: str
    verdict: str
    explanation: str
    warnings: Sequence[str] = ()
    headline: str = ""
    """By default, "Verdict: " and the verdict."""
    tone: str = ""
    """A comparison's verdict, or `partial`. It sets the colour."""
    tiles: Sequence[tuple[str, str, str]] = ()
    """Each main figure's label, value and note."""
    small_print: str = ""
    """The part of the explanation that is shown last, and smaller."""


@dataclass(frozen=True, slots=True)
class Table:
    rows: Rows
    is_prose: bool = False


@dataclass(frozen=True, slots=True)
class Picture:
    name: str
    figure: Figure | None


@dataclass(frozen=True, slots=True)
class Turn:
    speaker: str
    pieces: Sequence[tuple[str, bool]]
    """Each stretch of the text, with whether it is shaded."""
    is_cut_off: bool = False


@dataclass(frozen=True, slots=True)
class Transcript:
    title: str
    notes: Sequence[str]
    turns: Sequence[Turn]


@dataclass(frozen=True, slots=True)
class Transcripts:
    each: Sequence[Transcript]
    """Side by side."""


@dataclass(frozen=True, slots=True)
class Section:
    """Empty blocks are left out, and so is a section that has no others."""

    title: str
    blocks: Sequence["Block"]
    note: str = ""
    fold: Literal["open", "closed"] | None = None


Block = str | Table | Picture | Transcripts | Section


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
        files = {
            _picture_path(self.page, name, file_format): figure_bytes(figure, file_format)
            for name, figure in self.figures.items()
        }
        _write_files(files)
        return list(files)

    def to_pandas(self) -> "pandas.DataFrame":
        """The page's main table, at full precision."""
        return data_frame(self.values)

    def to_dict(self) -> dict[str, Any]:
        paths = {"page": str(self.page), "pictures": [str(path) for path in self.pictures]}
        return {"verdict": self.verdict, "reason": self.explanation, **paths}

    def __repr__(self) -> str:
        return f"{self.table}\n\nReport: {self.page}".lstrip("\n")


def check_replaceable(page: Path) -> None:
    """Refuse a file that is not a page of ours. Call it before any long work that ends in this page."""
    if not page.exists():
        return
    if page.is_file():
        with page.open("rb") as file:
            head = file.read(65_536)
        if not head or all(mark in head for mark in _MARKS_OF_OUR_PAGES):
            return
    raise MartingaleError(
        f"{page} was not written by martingale-trl, and a report would replace it. "
        "Move it, or choose another place for the output."
    )


def write_page(page: Path, header: Header, sections: Sequence[Block], *, with_pngs: bool = True) -> Report:
    """`with_pngs` also writes each picture beside the page."""
    check_replaceable(page)
    figures = dict(_figures(sections))
    pngs = {name: figure_bytes(figure, "png") for name, figure in figures.items()}
    # Autoescaping is what keeps model text from becoming markup.
    templates = Environment(
        loader=PackageLoader("martingale_trl.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = templates.get_template("page.html").render(
        header=header,
        sections=sections,
        pictures={name: b64encode(png).decode() for name, png in pngs.items()},
        has_content=_has_content,
        kind=lambda block: type(block).__name__,
    )
    beside = {_picture_path(page, name, "png"): png for name, png in pngs.items() if with_pngs}
    outdated = _pictures_of(page) - beside.keys()  # They would pass for this report's.
    _write_files(beside | {page: html.encode(errors="backslashreplace")})  # Text can hold half a surrogate.
    for path in outdated:
        path.unlink()
    return Report(page, tuple(beside), header.verdict, header.explanation, figures)


def _has_content(block: Block) -> bool:
    match block:
        case Section():
            return any(map(_has_content, block.blocks))
        case Table():
            return len(block.rows) > 1
        case Picture():
            return block.figure is not None
        case Transcripts():
            return bool(block.each)
    return bool(block)


def _figures(blocks: Sequence[Block]) -> Iterator[tuple[str, Figure]]:
    for block in blocks:
        if isinstance(block, Section):
            yield from _figures(block.blocks)
        elif isinstance(block, Picture) and block.figure is not None:
            yield block.name, block.figure


def _picture_path(page: Path, name: str, file_format: str) -> Path:
    return page.with_name(f"{page.stem}_{name}.{file_format}")


def _pictures_of(page: Path) -> set[Path]:
    """The files beside a page that are copies of its own pictures."""
    if not page.is_file():
        return set()
    html, named_like_it = page.read_bytes(), page.parent.glob(f"{glob.escape(page.stem)}_*.png")
    return {
        path for path in named_like_it if path.is_file() and b',%s"' % b64encode(path.read_bytes()) in html
    }


def _write_files(files: Mapping[Path, bytes]) -> None:
    """None replaces an earlier file until all are written in full."""
    drafts = {path.resolve().with_name(f".{uuid.uuid4().hex}.tmp"): path for path in files}
    try:
        for draft, path in drafts.items():
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(files[path])
        for draft, path in drafts.items():
            draft.replace(path.resolve())
    except OSError as error:
        raise MartingaleError(
            f"{path} could not be written: {error.strerror}. Make room or choose another place."
        ) from None
    finally:
        for draft in filter(Path.exists, drafts):
            draft.unlink()
