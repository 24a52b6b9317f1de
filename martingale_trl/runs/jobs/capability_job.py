"""A run's check of what else training changed: its settings, its texts, and the child process's work."""

import logging
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from martingale_trl.data.cells import is_empty, to_text
from martingale_trl.data.columns import Cells, Columns
from martingale_trl.data.config_file import require_counts
from martingale_trl.data.sources import convert_rows, source_rows
from martingale_trl.data.text_files import open_text
from martingale_trl.errors import MartingaleError
from martingale_trl.extras import require_extra
from martingale_trl.runs.jobs.children import process_usage
from martingale_trl.runs.storage.folder import TASK_SCORES, read_json, write_json
from martingale_trl.stats.capabilities import TaskScore
from martingale_trl.stats.resampling import MIN_QUESTIONS

logger = logging.getLogger(__name__)

_SHORTEST_TEXT = 20


@dataclass(frozen=True)
class CapabilitySettings:
    """What the start and the chosen round are also scored on."""

    texts: str | None = None
    """For perplexity: a file or data set with a `text` column, or a .txt or .md file with blank lines between
    its texts. It needs 10 texts of at least 20 characters."""
    split: str | None = None
    """Which split of `texts` to read."""
    tasks: list[str] = field(default_factory=list)
    """Names of lm-eval tasks, or YAML files of your own. A group such as `mmlu` stands for its tasks."""
    max_items: int | None = None
    """Use only the first so many texts, and items of each task."""
    batch_size: int = 8
    """The batch size of the tasks."""

    def __post_init__(self) -> None:
        require_counts(self, "batch_size")
        if not (self.texts or self.tasks):
            raise MartingaleError("give `texts`, `tasks` or both.")
        if self.max_items is not None and self.max_items < MIN_QUESTIONS:
            raise MartingaleError(f"an interval needs a max_items of {MIN_QUESTIONS} or more.")

    def checked_texts(self) -> list[str]:
        """Makes the checks that need no child process."""
        if self.tasks:
            require_extra("lm-eval", needed_by="capabilities.tasks")
        if self.texts is None:
            return []
        found = _read_texts(self.texts, self.split)
        texts = [text for text in found if len(text.strip()) >= _SHORTEST_TEXT]
        if short := len(found) - len(texts):
            logger.warning(f"{self.texts}: left out {short:,} texts of under {_SHORTEST_TEXT} characters.")
        if len(texts) < MIN_QUESTIONS:
            raise MartingaleError(
                f"{self.texts} holds {len(texts)} texts, and an interval needs {MIN_QUESTIONS}. Give a row "
                "for each text, or in a .txt file a paragraph, with blank lines between."
            )
        return texts[: self.max_items]


def score_capabilities(
    model: str,
    adapter: str | None,
    loading: dict[str, Any],
    settings: CapabilitySettings,
    texts: list[str],
    folder: Path,
) -> dict[str, Any]:
    """Always with transformers, whatever samples the policy's traces."""
    from martingale_trl.backends.chat_tokenizer import Tokenizers
    from martingale_trl.backends.engine.weights import Weights
    from martingale_trl.evals.lm_eval_tasks import task_scores
    from martingale_trl.evals.perplexity import perplexity

    tokenizer, weights = (
        Tokenizers(None, model, None).for_adapter(adapter).tokenizer,
        Weights(model, **loading),
    )
    with weights.running(adapter and weights.load_adapter(adapter)):
        scores = [perplexity(weights.model, tokenizer, texts)] if texts else []
        if settings.tasks:
            limits: dict[str, Any] = {"max_items": settings.max_items, "batch_size": settings.batch_size}
            scores += task_scores(weights.model, tokenizer, settings.tasks, **limits)
    write_json(folder / TASK_SCORES, {"scores": list(map(asdict, scores))})
    return process_usage()


def read_task_scores(stage: Path) -> list[TaskScore]:
    return [TaskScore(**score) for score in read_json(stage / TASK_SCORES)["scores"]]


def _read_texts(source: str, split: str | None) -> list[str]:
    path = Path(source).expanduser()
    if path.suffix.lower() in (".txt", ".md") and path.is_file():
        with open_text(path, source) as file:
            return re.split(r"\n\s*\n", file.read().strip())
    return list(convert_rows(source_rows(source, split, ["text"]), source, _text_reader))


def _text_reader(names: tuple[str, ...]) -> Callable[[Cells, int], str]:
    columns = Columns(names)
    if not (found := columns.find("text")):
        raise MartingaleError(f"there is no `text` column among {columns.describe()}; give one that name")
    return lambda row, _: "" if is_empty(row[found[0]]) else to_text(row[found[0]], found[0]) or ""
