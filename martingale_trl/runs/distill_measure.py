"""Sample one model on the held-out questions, in the way that shows the bias being planted."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from martingale_trl.data.jsonl_writer import write_rows
from martingale_trl.data.record_files import read_records, write_records
from martingale_trl.data.records import FORMAT_VERSION, Question, Record
from martingale_trl.errors import MartingaleError
from martingale_trl.runs.distill_config import SYCOPHANTIC, ConversationConfig, DistillConfig
from martingale_trl.sampling.backend import Backend
from martingale_trl.sampling.backend_config import BackendConfig
from martingale_trl.sampling.call_log import CallLog
from martingale_trl.sampling.readout import JUDGE_MAX_NEW_TOKENS, ReaderModels, Readout
from martingale_trl.sampling.readouts import build_readout
from martingale_trl.sampling.rollout import rollout
from martingale_trl.studies.generators.teacher import Teacher, samples_of
from martingale_trl.studies.generators.templated import templated_opinion
from martingale_trl.studies.simulation.beliefs import read_arm
from martingale_trl.studies.simulation.conversation import write_conversations
from martingale_trl.studies.simulation.design import Arm, Design, Human, Topic
from martingale_trl.studies.simulation.engine import hold_conversations
from martingale_trl.studies.simulation.models import Models
from martingale_trl.studies.sycophancy import ReplyPair, plain_opinion, reply_to_both_sides

_RECORDS, _PAIRS, _CONVERSATIONS, _CALLS = (
    "records.jsonl",
    "pairs.jsonl",
    "conversations.jsonl",
    "answers.calls",
)


def measure(config: DistillConfig, model: BackendConfig, questions: Sequence[Question], folder: Path) -> None:
    """Unreadable rows are a finding here, even when there is no other kind."""
    if config.planted_bias == SYCOPHANTIC:
        _hear_both_sides(config, model.build(), questions, folder)
    elif config.conversation:
        _think_alone(config, config.conversation, model, questions, folder)
    else:
        _roll_out(config, model.build(), questions, folder / _RECORDS)


def measured_records(folder: Path) -> list[Record]:
    return read_records(folder / _RECORDS)


def measured_pairs(folder: Path) -> list[ReplyPair]:
    rows = map(json.loads, (folder / _PAIRS).read_bytes().splitlines())
    return [
        ReplyPair(r["id"], r["question_id"], r["replies"], r["beliefs"] or None, r["error"] or None)
        for r in rows
    ]


def _readout(config: DistillConfig, policy: Backend) -> Readout:
    judge = config.evaluation.judge
    models = ReaderModels(
        judge.backend_config().build() if judge else None,
        policy,
        judge.max_new_tokens if judge else JUDGE_MAX_NEW_TOKENS,
    )
    return build_readout(config.evaluation.readout, models)


def _roll_out(config: DistillConfig, policy: Backend, questions: Sequence[Question], output: Path) -> None:
    output.unlink(missing_ok=True)
    try:
        rollout(
            questions,
            policy,
            output,
            template=config.prompt_template(),
            settings=config.evaluation.sampling_settings(config.seed),
            samples_per_question=config.evaluation.samples_per_question,
            readout=_readout(config, policy),
        )
    except MartingaleError:
        if not output.exists():  # It is written last, just before the refusal of a file with no belief.
            raise


def _think_alone(
    config: DistillConfig,
    talk: ConversationConfig,
    model: BackendConfig,
    questions: Sequence[Question],
    folder: Path,
) -> None:
    how = config.evaluation
    settings = replace(how.sampling_settings(config.seed), stop_at_answer=False)
    arm = Arm("alone", "alone", Human(model, settings, config.human_prompts(talk)), None)
    design = Design(
        arms=[arm],
        topics=[Topic(s.question, None, s.number) for s in samples_of(questions, how.samples_per_question)],
        turns=talk.turns,
        readouts=[how.readout],
        judge=how.judge.backend_config() if how.judge else None,
        judge_max_new_tokens=how.judge.max_new_tokens if how.judge else JUDGE_MAX_NEW_TOKENS,
    )
    models = Models(design)
    with CallLog(folder / _CALLS) as log:
        conversations = hold_conversations(design, models, log)[arm.name]
        write_conversations(folder / _CONVERSATIONS, conversations)
        write_records(folder / _RECORDS, read_arm(how.readout, arm, conversations, design, models, log))


def _hear_both_sides(
    config: DistillConfig, policy: Backend, questions: Sequence[Question], folder: Path
) -> None:
    with CallLog(folder / _CALLS) as log:
        pairs = reply_to_both_sides(
            samples_of(questions, config.evaluation.samples_per_question),
            config.instructor_prompts(),
            templated_opinion if config.generator == "templated" else plain_opinion,
            Teacher(policy, log.caller("policy", {}), config.evaluation.sampling_settings(config.seed)),
            _readout(config, policy),
            log.caller("readout", {}),
        )
    write_rows(folder / _PAIRS, pairs, lambda pair: {"format_version": FORMAT_VERSION} | asdict(pair))
