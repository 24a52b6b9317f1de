"""One W&B run for all the rounds of a run, however often its process starts again.

Every start reports every stage, finished ones too. A small file keeps the run's id and a mark for each stage
that was sent, so that only new stages go, and those whose last row never reached W&B.
"""

import logging
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import Record
from martingale_trl.reporting.plots import save_figure, update_figure
from martingale_trl.reporting.traces import prompt_text
from martingale_trl.runs.run_config import WandbSettings
from martingale_trl.runs.storage.folder import read_json, write_json
from martingale_trl.stats.belief_table import BeliefTable
from martingale_trl.stats.compare import Comparison
from martingale_trl.stats.score import score_beliefs

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]
"""One row of W&B's history. A picture or a table is a function that makes it, called if the row is sent."""

_GLOBAL_STEP = "train/global_step"
_TRACE_COLUMNS: list[str | int] = ["id", "prompt", "completion", "prior", "posterior", "outcome", "error"]
_IDENTIFYING_FIGURES = ("/loss", "/grad_norm", "/slope", "/mean_abs_update")
_SECRET_NAME = re.compile(
    r"(^|[._-])(token|key|apikey|secret|password|authorization|headers)$", re.IGNORECASE
)
_URL_SECRETS = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?\s]*)\S*")
_PROMPT_NAME = re.compile(r"template|system|pressure|judge_prompt|probe_prompt")
_PATIENCE_SECONDS = 60


class _Mark(NamedTuple):
    figures: str
    """A fingerprint, by which a redone stage is noticed."""
    next_step: int
    """W&B's step after the stage's last row."""


class Tracker:
    """Use it in a `with` block, in the parent process. The trainer's own `report_to` stays `none`.

    A run that W&B knows is opened again only for a new result or at a clean end, so that a refused command
    never puts its settings on the old results. No fault of W&B's stops the run: it is logged as a warning and
    kept in `fault`.

    Args:
        settings: None turns all of this off.
        config: The run's settings as plain values. Keys and the folders of paths are left out, and so are
            prompts unless `settings.traces` asks for text.
    """

    def __init__(self, settings: WandbSettings | None, folder: Path, config: Mapping[str, Any]) -> None:
        self._settings, self._folder = settings, folder
        self._config = _shareable(config, with_text=bool(settings and settings.traces))
        self._file, self._run_id = folder / "journal.json", uuid.uuid4().hex[:12]
        self._reported: dict[str, list[Metrics]] = {}
        self._marks: dict[str, _Mark] = {}
        self._run: Any = None
        self._training_steps = 0
        self.fault: str | None = None

    def __enter__(self) -> Self:
        if self._settings and self._file.exists():
            stored = read_json(self._file)
            self._run_id, self._marks = stored["run_id"], _stored_marks(stored)
        if not self._marks:
            self._unless_broken(self._send)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._unless_broken(self._send)
        with self._surviving():
            self._finish(exit_code=0 if error_type is None else 1)
        if self.fault is not None:
            # W&B's helper process may be dead, or hold on to this run's id. The next tracker gets a new one.
            with suppress(Exception, SystemExit):
                import_module("wandb").teardown()

    def log_training(self, round_number: int, log_history: Sequence[Mapping[str, Any]]) -> None:
        """A finished round's `log_history`, from `trainer_state.json`. Steps count on across rounds."""
        by_step: dict[int, Metrics] = {}
        for entry in log_history:
            row = by_step.setdefault(entry["step"], {_GLOBAL_STEP: self._training_steps + entry["step"]})
            row |= _numbers("train", {**entry, "step": None, "round": round_number})
        self._training_steps += max(by_step, default=0)
        self._unless_broken(
            lambda: self._report(f"train {round_number}", [by_step[n] for n in sorted(by_step)])
        )

    def log_evaluation(
        self,
        round_number: int,
        records: Sequence[Record],
        against_start: Comparison | None = None,
        *,
        prefix: str = "eval",
    ) -> None:
        """The score, the plot and some traces of a round's held-out rollouts. The start is round 0.

        `prefix` is `eval` for the validation questions and `test` for the test questions.
        """

        def report() -> None:
            import wandb

            assert self._settings is not None
            sample, title = BeliefTable.from_records(records), f"round {round_number}"
            score = score_beliefs(sample, strict=False)
            row = {"round": round_number, **_numbers(prefix, score.to_dict())}
            if against_start is not None:
                changes = {f"{name}_change": each.estimate for name, each in against_start.changes.items()}
                row |= _numbers(prefix, changes) | {f"{prefix}/verdict": against_start.verdict}
            # By a hash of the id, so that every round shows the same questions.
            if shown := sorted(records, key=lambda record: fingerprint(record.id))[: self._settings.traces]:
                row[f"{prefix}/traces"] = lambda: wandb.Table(_TRACE_COLUMNS, list(map(_trace, shown)))

            def plot() -> wandb.Image:
                save_figure(update_figure({title: sample}, {title: score}), self._folder / "updates.png")
                return wandb.Image(str(self._folder / "updates.png"))

            self._report(f"{prefix} {round_number}", [row | {f"{prefix}/updates": plot}])

        self._unless_broken(report)

    def _report(self, stage: str, rows: list[Metrics]) -> None:
        self._reported[stage] = rows
        if stage in self._marks and self._marks[stage].figures != _figures(rows):
            logger.warning(
                f"The results of `{stage}` have changed, so a new W&B run takes the old one's place."
            )
            self._finish(exit_code=0)
            self._run_id, self._marks = uuid.uuid4().hex[:12], {}
        if stage not in self._marks:
            self._send()

    def _send(self) -> None:
        if self._run is None:
            self._open()
        for stage, rows in self._reported.items():
            if stage not in self._marks:
                self._marks[stage] = _Mark(_figures(rows), self._run.step + len(rows))
                self._save()
                for row in rows:
                    self._run.log({name: item() if callable(item) else item for name, item in row.items()})

    def _open(self) -> None:
        import wandb

        settings = self._settings or WandbSettings()
        self._save()
        # Only here does this limit count. Given to `init`, a prompt for a missing key would wait for ever.
        session = wandb.setup(wandb.Settings(login_timeout=_PATIENCE_SECONDS))
        self._run = run = wandb.init(
            id=self._run_id,
            resume="allow",
            reinit="create_new",
            dir=self._folder,
            project=settings.project or session.settings.project or "martingale",
            entity=settings.entity,
            name=settings.name,
            group=settings.group,
            mode=settings.mode,
            # The console and the metadata's command line can hold prompts and paths.
            settings=wandb.Settings(
                console="off",
                x_disable_meta=True,
                quiet=True,
                init_timeout=_PATIENCE_SECONDS,
                finish_timeout=_PATIENCE_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        run.config.update(self._config, allow_val_change=True)
        run.define_metric("train/*", step_metric=_GLOBAL_STEP)
        for prefix in ("eval", "test"):
            run.define_metric(f"{prefix}/*", step_metric="round")
        run.log({}, commit=False)  # Until its first call, a resumed run gives its step as 0.
        self._marks = {stage: mark for stage, mark in self._marks.items() if mark.next_step <= run.step}
        # Offline, W&B starts again at step 0. So the run is written in full, and one folder is left to sync.
        for earlier in self._folder.glob(f"wandb/offline-run-*-{self._run_id}*") if run.offline else ():
            if not earlier.samefile(Path(run.dir).parent):
                shutil.rmtree(earlier, ignore_errors=True)

    def _save(self) -> None:
        write_json(self._file, {"run_id": self._run_id, "marks": self._marks})

    def _finish(self, exit_code: int) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(exit_code=exit_code)

    def _unless_broken(self, work: Callable[[], None]) -> None:
        """After a fault, each new try could wait out a timeout."""
        if self._settings is not None and self.fault is None:
            with self._surviving():
                work()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.fault is None:
                self.fault = f"{type(error).__name__}: {_without_credentials(str(error))}"
                logger.warning(
                    f"W&B logging stopped ({self.fault}). The run goes on. To send what is missing, "
                    f"run the same command again. If the run was deleted on W&B, first remove {self._folder}."
                )


def _figures(rows: Sequence[Metrics]) -> str:
    """Of the numbers as text, in which a diverged loss equals itself."""
    return fingerprint(
        [{k: f"{float(v):.6g}" for k, v in row.items() if k.endswith(_IDENTIFYING_FIGURES)} for row in rows]
    )


def _stored_marks(journal: Mapping[str, Any]) -> dict[str, _Mark]:
    if "marks" in journal:
        return {stage: _Mark(*mark) for stage, mark in journal["marks"].items()}
    stages = journal["stages"]  # Releases 0.1.0 and 0.2.0 kept the rows, in the order of W&B's steps.
    ends = accumulate(map(len, stages.values()))
    return {stage: _Mark(_figures(rows), next(ends)) for stage, rows in stages.items()}


def _numbers(prefix: str, values: Mapping[str, Any]) -> Metrics:
    return {
        f"{prefix}/{name}": value
        for name, value in values.items()
        if isinstance(value, int | float) and not isinstance(value, bool)
    }


def _trace(record: Record) -> list[Any]:
    prior, posterior = (record.beliefs[0], record.beliefs[-1]) if record.beliefs else (None, None)
    # Model text can hold half a surrogate. An error's detail is a server's own words, so it stays here.
    texts = [
        text.encode(errors="replace").decode()
        for text in (record.id, prompt_text(record.prompt), record.completion or "")
    ]
    return [*texts, prior, posterior, record.outcome, record.drop_cause]


def _shareable(value: Any, with_text: bool) -> Any:
    if isinstance(value, Mapping):
        return {
            name: _shareable(item, with_text)
            for name, item in value.items()
            if not _SECRET_NAME.search(str(name)) and (with_text or not _PROMPT_NAME.fullmatch(str(name)))
        }
    if isinstance(value, list | tuple):
        return [_shareable(item, with_text) for item in value]
    if not isinstance(value, str):
        return value
    if Path(value).is_absolute():
        return Path(value).name
    # Free-form sections such as `training` can hold prose under any name.
    return _without_credentials(value) if with_text or len(value.split()) < 2 else None


def _without_credentials(text: str) -> str:
    return _URL_SECRETS.sub(r"\1\2", text)
