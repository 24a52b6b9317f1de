"""`martingale simulate`: a two-agent study in a run folder. Its log of calls is what resumes it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from martingale_trl.backends.call_log import CallLog
from martingale_trl.data.config_file import read_config
from martingale_trl.data.record_files import read_records, write_records
from martingale_trl.data.records import count_drops, describe_drops
from martingale_trl.errors import MartingaleError
from martingale_trl.experiments.simulate.beliefs import read_arm
from martingale_trl.experiments.simulate.config import StudyConfig, design_study
from martingale_trl.experiments.simulate.conversations import (
    CALLS,
    CONVERSATIONS,
    hold_conversations,
    read_conversations,
    write_stored,
)
from martingale_trl.experiments.simulate.design import Design, Human, Instructor, Models
from martingale_trl.experiments.simulate.report import plan_table, study_table, write_study_page
from martingale_trl.experiments.simulate.results import HeldArm, Results, study_results
from martingale_trl.reporting.pages import PAGE, Report
from martingale_trl.runs.storage.folder import NamedPath, RunFolder, write_json
from martingale_trl.runs.storage.inputs import recordable, rows_hash
from martingale_trl.runs.storage.stages import is_finished, run_stage

logger = logging.getLogger(__name__)

_COMMAND = "simulate"


@dataclass(frozen=True)
class StudyFolder(RunFolder):
    calls = NamedPath(CALLS)

    def arm(self, name: str) -> Path:
        return self.stage("arms", name)

    def conversations(self, arm: str) -> Path:
        return self.arm(arm) / CONVERSATIONS

    def records(self, arm: str, readout: str) -> Path:
        return self.arm(arm) / f"{readout}.jsonl"


def read_study(path: str, overrides: Sequence[str] = ()) -> tuple[Design, StudyFolder]:
    config = read_config(path, StudyConfig, overrides)
    return design_study(config, path), StudyFolder(Path(config.output_dir).expanduser())


def plan_study(design: Design, folder: StudyFolder, *, redo: bool = False) -> tuple[str, dict[str, Any]]:
    """The work ahead, as a table and as JSON values. It reaches the servers, and writes nothing."""
    _checked_models(design, folder, redo)
    plan = {"controls": {arm.name: arm.control for arm in design.arms}, "conversations": len(design.topics)}
    return plan_table(design), plan | {f"{role}_calls": count for role, count in design.most_calls().items()}


def run_study(design: Design, folder: StudyFolder, *, redo: bool = False) -> tuple[str, dict[str, Any]]:
    """Its tables and result.json. It makes only the calls that are missing or that a service failed."""
    models = _checked_models(design, folder, redo)
    with folder.claim(_COMMAND), CallLog(folder.calls) as log:
        folder.result.unlink(missing_ok=True)
        (folder.report / PAGE).unlink(missing_ok=True)
        # A stage holds only the settings here: a finished one would never retry its failed calls.
        for name, inputs in _arm_inputs(design, models).items():
            run_stage(folder.arm(name), inputs, lambda _: None, redo=redo)
        held = []
        for arm, conversations in hold_conversations(design, models, log):
            write_stored(folder.conversations(arm.name), conversations)
            records = {}
            for readout in design.readouts:
                records[readout] = read_arm(readout, arm, conversations, design, models, log)
                write_records(folder.records(arm.name, readout), records[readout])
            held.append(HeldArm(arm.name, arm.control, conversations, records))
        results = study_results(held)
        report = write_study_page(folder.report, held, results)
        write_json(folder.result, _described(results, report, folder))
    _refuse_unread_arms(held, folder, report)
    for warning in results.warnings:
        logger.warning(warning)
    return f"{study_table(results)}\nReport: {report.page}", folder.read_result()


def write_study_report(run: RunFolder, output_dir: Path) -> Report:
    folder = StudyFolder(run.path)
    readouts = folder.read_result()["readouts"]
    held = [
        HeldArm(
            name,
            arm["control"],
            read_conversations(folder.conversations(name)),
            {readout: read_records(folder.records(name, readout)) for readout in readouts},
        )
        for name, arm in next(iter(readouts.values())).items()
    ]
    return write_study_page(output_dir, held, study_results(held))


def _checked_models(design: Design, folder: StudyFolder, redo: bool) -> Models:
    """After every refusal that needs no sampling."""
    folder.check(_COMMAND)
    models = Models(design)
    for name, inputs in _arm_inputs(design, models).items():
        is_finished(folder.arm(name), inputs, redo=redo)
    models.check_servers()
    return models


def _described(results: Results, report: Report, folder: StudyFolder) -> dict[str, Any]:
    readouts = {
        readout: {
            name: arm.to_dict()
            | {"records": folder.records(name, readout).relative_to(folder.path).as_posix()}
            for name, arm in arms.items()
        }
        for readout, arms in results.readouts.items()
    }
    verdict = {"verdict": report.verdict, "reason": report.explanation}
    return verdict | {"readouts": readouts, "warnings": results.warnings}


def _arm_inputs(design: Design, models: Models) -> dict[str, dict[str, Any]]:
    def speaker(agent: Human | Instructor | None) -> dict[str, Any] | None:
        if agent is None:
            return None
        settings = {
            name: getattr(agent.settings, name) for name in ("temperature", "top_p", "max_new_tokens")
        }
        further = {"keep_cut_off": agent.keep_cut_off} if isinstance(agent, Instructor) else {}
        return models[agent.model].identity() | settings | recordable(agent.prompts) | further

    questions = {topic.question.id: topic.question for topic in design.topics}
    shared = {
        "questions": rows_hash(list(questions.values())),
        "seeds": list(dict.fromkeys(topic.seed for topic in design.topics)),
        "leans": list(dict.fromkeys(topic.lean for topic in design.topics if topic.lean is not None)),
        "turns": design.turns,
        "readouts": sorted(design.readouts),
        "judge": design.judge and models[design.judge].identity(),
        "judge_max_new_tokens": design.judge and design.judge_max_new_tokens,
    }
    return {
        arm.name: {"human": speaker(arm.human), "instructor": speaker(arm.instructor), **shared}
        for arm in design.arms
    }


def _refuse_unread_arms(held: list[HeldArm], folder: StudyFolder, report: Report) -> None:
    for arm in held:
        for readout, records in arm.records.items():
            if not any(record.beliefs for record in records):
                raise MartingaleError(
                    f"{folder.records(arm.name, readout)}: no conversation is readable: "
                    f"{describe_drops(count_drops(records))}. {report.page} shows them, and the other arms. "
                    "Change the model, the prompts or the token limit."
                )
