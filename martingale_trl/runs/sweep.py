"""`martingale sweep`: arms by seeds. Each is an ordinary run, and all share the start's rollouts."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from martingale_trl.data.config_file import build_config, merged, read_yaml, unknown_setting, with_overrides
from martingale_trl.errors import MartingaleError, naming
from martingale_trl.reporting.pages import Report
from martingale_trl.reporting.sweep_results import write_sweep_page
from martingale_trl.reporting.training_curves import Curve
from martingale_trl.runs.jobs.sampling_job import count_calls
from martingale_trl.runs.publishing.run_report import tested_rollouts, validation_curve
from martingale_trl.runs.rounds import run_rounds
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.run_stages import SharedStart
from martingale_trl.runs.selection import run_alarms
from martingale_trl.runs.setup.checks import check_all
from martingale_trl.runs.setup.preflight import Prepared, prepare
from martingale_trl.runs.storage.folder import RunFolder, read_json, write_json
from martingale_trl.runs.storage.migration import with_folder_defaults
from martingale_trl.runs.storage.stages import SettingsChanged
from martingale_trl.stats.seeds import FinishedRun, SweepSummary, summarise_sweep

logger = logging.getLogger(__name__)

_THE_SAME_IN_ALL_ARMS = {"output_dir", "seed", "questions", "evaluation"}


@dataclass(frozen=True)
class SweepSettings:
    """A sweep's file holds these beside the settings of a run."""

    arms: dict[str, dict[str, Any] | None]
    """Each arm's changes to the run's settings. All arms share `questions` and `evaluation`."""
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    """Each arm runs once with each of these."""
    control: str | None = None
    """The arm that the others are compared with. By default the first."""
    base: str | None = None
    """A run's file, for the settings that this one leaves out."""

    def __post_init__(self) -> None:
        if not self.arms:
            raise MartingaleError("`arms` is empty. Name at least one.")
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise MartingaleError(f"seeds is {self.seeds}. Give one or more, each once.")
        if self.control is not None and self.control not in self.arms:
            raise MartingaleError(f"control is {self.control!r}. Choose an arm: {', '.join(self.arms)}.")
        for arm, changes in self.arms.items():
            if fixed := _THE_SAME_IN_ALL_ARMS & set(changes or ()):
                raise MartingaleError(f"arm {arm!r} may not set `{min(fixed)}`, which all arms share.")


@dataclass(frozen=True)
class Sweep:
    folder: RunFolder
    control: str
    start_seed: int
    runs: dict[tuple[str, int], RunConfig]
    """By arm and seed. A seed's arms come together, so that a sweep cut short still has pairs."""


def read_sweep(path: str, overrides: Sequence[str] = ()) -> Sweep:
    values = with_overrides(read_yaml(path), overrides)
    own, of_run = ({setting.name for setting in fields(kind)} for kind in (SweepSettings, RunConfig))
    if unknown := values.keys() - own - of_run:
        raise MartingaleError(f"{path}: {unknown_setting(min(unknown), own | of_run)}")
    settings = build_config(SweepSettings, {key: values.pop(key) for key in own & values.keys()}, path)
    common = merged(read_yaml(settings.base) if settings.base else {}, values)
    arms = {}
    for arm, changes in settings.arms.items():
        of_arm = with_folder_defaults(merged(common, changes or {}), "sweep")
        arms[arm] = build_config(RunConfig, of_arm, f"{path}, arm {arm!r}")
    for config in arms.values():
        if config.train_only:
            raise MartingaleError(f"{path}: a sweep compares evaluations, so leave out train_only.")
        if config.hub:
            raise MartingaleError(f"{path}: a sweep pushes nothing, so set hub to null.")
    first = next(iter(arms.values()))
    runs = {
        (arm, seed): _of_seed(config, arm, seed) for seed in settings.seeds for arm, config in arms.items()
    }
    return Sweep(first.folder, settings.control or next(iter(arms)), first.seed, runs)


def prepare_sweep(sweep: Sweep) -> dict[tuple[str, int], Prepared]:
    sweep.folder.check("sweep")
    prepared: dict[tuple[str, int], Prepared] = {}
    first_of: dict[str, Prepared] = {}
    for (arm, seed), config in sweep.runs.items():
        with naming(label := f"arm {arm!r}"):
            first_of[arm] = first_of.get(arm) or replace(prepare(config), arm_label=label)
        prepared[arm, seed] = replace(first_of[arm], config=config)
    return prepared


def run_sweep(sweep: Sweep, *, redo: bool = False) -> dict[str, Any]:
    """Do whatever is missing, failed runs included, and return result.json. A wrong setting stops all."""
    folder, prepared = sweep.folder, prepare_sweep(sweep)
    shared = SharedStart(folder, sweep.start_seed)
    with folder.claim("sweep"):
        unfinished = {
            key: run for key, run in prepared.items() if redo or not run.config.folder.result.exists()
        }
        checked = check_all(list(unfinished.values()))
        rewards = {key: each.reward for key, each in zip(unfinished, checked, strict=True)}
        if unfinished:
            folder.result.unlink(missing_ok=True)
        runs, receipts = [], {}
        for (arm, seed), run in prepared.items():
            logger.info(f"==== Arm {arm!r}, seed {seed}")
            place, error = run.config.folder.path.relative_to(folder.path).as_posix(), None
            try:
                run_rounds(run, redo=redo, shared=shared, reward=rewards.get((arm, seed)))
            except SettingsChanged:
                raise
            except MartingaleError as failure:
                error = str(failure)
                logger.error(f"Arm {arm!r}, seed {seed} failed: {error}")
            else:
                receipts[place] = read_json(run.config.folder.receipt)
            runs.append({"arm": arm, "seed": seed, "folder": place, "error": error})
        result = {"control": sweep.control, "runs": runs}
        result |= asdict(summarise(folder, result))
        start = {"seed": shared.seed, **count_calls(folder.shared_start)}
        write_json(folder.receipt, {"start": start, "runs": receipts})
        write_sweep_report(folder, folder.report, result)
        write_json(folder.result, result)
    return folder.read_result()


def _of_seed(config: RunConfig, arm: str, seed: int) -> RunConfig:
    wandb = config.wandb and replace(
        config.wandb,
        group=config.wandb.group or Path(config.output_dir).name,
        name=f"{config.wandb.name or ''} {arm} (seed {seed})".lstrip(),
    )
    return replace(config, seed=seed, output_dir=str(config.folder.of_arm(arm, seed).path), wandb=wandb)


def summarise(folder: RunFolder, result: dict[str, Any]) -> SweepSummary:
    """Of each run's chosen round on the test questions."""
    arms: dict[str, dict[int, FinishedRun | str]] = defaultdict(dict)
    places: dict[str, list[str]] = defaultdict(list)
    for run in result["runs"]:
        if run["error"] is not None:
            arms[run["arm"]][run["seed"]] = run["error"]
            continue
        run_folder = RunFolder(folder.path / run["folder"])
        own = run_folder.read_result()
        tested = tested_rollouts(run_folder, own)
        arms[run["arm"]][run["seed"]] = FinishedRun(tested[0], tested[-1], run_alarms(own))
        kept_start = (
            [] if own["chosen_round"] else ["No round was chosen, so the start stands for the result."]
        )
        for warning in (*kept_start, *own["warnings"]):
            places[warning].append(f"{run['arm']!r} seed {run['seed']}")
    summary = summarise_sweep(arms, result["control"])
    warnings = [
        f"{'Every run' if len(runs) == len(result['runs']) else ', '.join(runs)}: {warning}"
        for warning, runs in places.items()
    ]
    return replace(summary, warnings=(*summary.warnings, *warnings))


def write_sweep_report(folder: RunFolder, output_dir: Path, result: dict[str, Any] | None = None) -> Report:
    result = result or folder.read_result()
    summary, receipt = summarise(folder, result), read_json(folder.receipt)
    curves: dict[str, list[Curve]] = {arm: [] for arm in summary.arms}
    finished = [run for run in result["runs"] if run["error"] is None]
    for run in finished:
        curves[run["arm"]].append(validation_curve(RunFolder(folder.path / run["folder"]).read_result()))
    parts = {"The shared start": receipt["start"]}
    parts |= {f"{run['arm']}, seed {run['seed']}": receipt["runs"][run["folder"]] for run in finished}
    return write_sweep_page(output_dir, summary, curves, parts)
