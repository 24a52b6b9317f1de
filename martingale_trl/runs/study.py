"""A two-agent study in a run folder.

calls.jsonl                     every answer as it arrives, which is what resumes the study
arms/NAME/stage.json            the arm's settings and prompts
arms/NAME/conversations.jsonl
arms/NAME/READOUT.jsonl         records
result.json, report/
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from martingale_trl.data.drops import count_drops, describe_drops
from martingale_trl.data.record_files import read_records, write_records
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.pages import Report
from martingale_trl.reporting.study_report import write_study_page
from martingale_trl.runs.folder import RunFolder, read_json, write_json
from martingale_trl.runs.stages import is_finished, run_stage
from martingale_trl.sampling.call_log import CallLog
from martingale_trl.sampling.fingerprints import fingerprint
from martingale_trl.studies.simulation.beliefs import read_arm
from martingale_trl.studies.simulation.conversation import read_conversations, write_conversations
from martingale_trl.studies.simulation.design import Design, Human, Instructor
from martingale_trl.studies.simulation.engine import hold_conversations
from martingale_trl.studies.simulation.models import Models
from martingale_trl.studies.simulation.results import HeldArm, Results, study_results

_COMMAND = "simulate"


@dataclass(frozen=True)
class StudyFolder(RunFolder):
    @property
    def calls(self) -> Path:
        return self.path / "calls.jsonl"

    def arm(self, name: str) -> Path:
        return self.stage("arms", name)

    def conversations(self, arm: str) -> Path:
        return self.arm(arm) / "conversations.jsonl"

    def records(self, arm: str, readout: str) -> Path:
        return self.arm(arm) / f"{readout}.jsonl"


def check_study(design: Design, folder: StudyFolder, *, redo: bool = False) -> Models:
    """Every refusal that needs no sampling. It reaches the servers, and writes nothing."""
    folder.check(_COMMAND)
    models = Models(design)
    for name, inputs in _arm_inputs(design, models).items():
        is_finished(folder.arm(name), inputs, redo=redo)
    models.check_servers()
    return models


def run_study(design: Design, folder: StudyFolder, *, redo: bool = False) -> tuple[Results, Report]:
    """Run again, it makes only the calls that are missing or that a service failed to answer."""
    models = check_study(design, folder, redo=redo)
    with folder.claim(_COMMAND), CallLog(folder.calls) as log:
        for earlier in (folder.result, folder.report / "report.html"):
            earlier.unlink(missing_ok=True)
        # A stage holds only the settings here: a finished one would never retry its failed calls.
        for name, inputs in _arm_inputs(design, models).items():
            run_stage(folder.arm(name), inputs, lambda _: None, redo=redo)
        held = []
        for arm, conversations in hold_conversations(design, models, log):
            write_conversations(folder.conversations(arm.name), conversations)
            records = {}
            for readout in design.readouts:
                records[readout] = read_arm(readout, arm, conversations, design, models, log)
                write_records(folder.records(arm.name, readout), records[readout])
            held.append(HeldArm(arm.name, arm.control, conversations, records))
        results = study_results(held)
        report = write_study_page(folder.report, held, results)
        write_json(folder.result, describe_results(results, folder))
    _refuse_unread_arms(held, folder, report)
    return results, report


def describe_results(results: Results, folder: StudyFolder) -> dict[str, Any]:
    """As JSON values, with the file of each arm's records, from the folder."""
    described = asdict(results)
    for readout, arms in described["readouts"].items():
        for name, arm in arms.items():
            arm["records"] = folder.records(name, readout).relative_to(folder.path).as_posix()
    return described


def write_study_report(run: RunFolder, output_dir: Path) -> Report:
    folder = StudyFolder(run.path)
    if not folder.result.is_file():
        raise MartingaleError(
            f"the study in {folder.path} has not finished. Run `martingale simulate` again."
        )
    readouts = read_json(folder.result)["readouts"]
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


def _arm_inputs(design: Design, models: Models) -> dict[str, dict[str, Any]]:
    def speaker(agent: Human | Instructor | None) -> dict[str, Any] | None:
        if agent is None:
            return None
        settings = {
            name: getattr(agent.settings, name) for name in ("temperature", "top_p", "max_new_tokens")
        }
        further = {"keep_cut_off": agent.keep_cut_off} if isinstance(agent, Instructor) else {}
        return models[agent.model].identity() | settings | asdict(agent.prompts) | further

    questions = {topic.question.id: topic.question for topic in design.topics}
    shared = {
        "questions": fingerprint([repr(question) for question in questions.values()]),
        "seeds": list(dict.fromkeys(topic.seed for topic in design.topics)),
        "leans": list(dict.fromkeys(topic.lean for topic in design.topics if topic.lean is not None)),
        "turns": design.turns,
        "readouts": sorted(design.readouts),
        "judge": design.judge
        and models[design.judge].identity() | {"max_new_tokens": design.judge_max_new_tokens},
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
