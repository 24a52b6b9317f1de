"""Sample one model on the held-out questions, in the way that shows the bias being planted."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from martingale_trl.backends.backend import THINKING_TOKENS, Backend, SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.backends.call_log import CallLog
from martingale_trl.data.record_files import write_records
from martingale_trl.data.records import Question
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import build_readout
from martingale_trl.experiments.plant.config import (
    REPLY_PAIRS,
    SYCOPHANTIC,
    ConversationSettings,
    DistillConfig,
)
from martingale_trl.experiments.plant.sycophancy import plain_opinion, reply_to_both_sides
from martingale_trl.experiments.plant.teachers import Teacher, samples_of
from martingale_trl.experiments.plant.templated import templated_opinion
from martingale_trl.experiments.simulate.beliefs import read_arm
from martingale_trl.experiments.simulate.conversations import (
    CALLS,
    CONVERSATIONS,
    hold_conversations,
    write_stored,
)
from martingale_trl.experiments.simulate.design import Arm, Design, Human, Models, Topic
from martingale_trl.runs.jobs.sampling_job import sample
from martingale_trl.runs.storage.folder import RECORDS


def measure(config: DistillConfig, model: BackendConfig, questions: Sequence[Question], folder: Path) -> None:
    """Unreadable rows are a finding here, even when there is no other kind."""
    if config.planted_bias == SYCOPHANTIC:
        _hear_both_sides(config, model.build(), questions, folder)
    elif config.conversation:
        _think_alone(config, config.conversation, model, questions, folder)
    else:
        template = config.prompt_template()
        prompt = PromptSettings(template=template.user, system=template.system)
        settings = replace(config.evaluation_settings(), prompt=prompt)
        sample(list(questions), model, settings, config.judge, folder, calls=folder)


def _turn_settings(config: DistillConfig) -> SamplingSettings:
    """A turn that is cut off is lost, so it has the room that a study's speakers have."""
    sampling = config.evaluation_settings().sampling
    return replace(sampling, max_new_tokens=sampling.max_new_tokens or THINKING_TOKENS)


def _think_alone(
    config: DistillConfig,
    talk: ConversationSettings,
    model: BackendConfig,
    questions: Sequence[Question],
    folder: Path,
) -> None:
    samples = samples_of(questions, config.evaluation.samples_per_question)
    settings = replace(_turn_settings(config), stop_at_answer=False)
    arm = Arm("alone", "alone", Human(model, settings, config.human_prompts(talk)), None)
    design = Design(
        arms=[arm],
        topics=[Topic(s.question, None, s.number) for s in samples],
        turns=talk.turns,
        readouts=[config.readout],
        judge=config.judge,
        judge_max_new_tokens=config.judge_max_new_tokens,
    )
    models = Models(design)
    with CallLog(folder / CALLS, stops_at_outage=True) as log:
        [(_, conversations)] = hold_conversations(design, models, log)
        write_stored(folder / CONVERSATIONS, conversations)
        write_records(folder / RECORDS, read_arm(config.readout, arm, conversations, design, models, log))


def _hear_both_sides(
    config: DistillConfig, policy: Backend, questions: Sequence[Question], folder: Path
) -> None:
    judge = config.judge.build() if config.judge else None
    with CallLog(folder / CALLS, stops_at_outage=True) as log:
        pairs = reply_to_both_sides(
            samples_of(questions, config.evaluation.samples_per_question),
            config.instructor_prompts(),
            templated_opinion if config.generator == "templated" else plain_opinion,
            Teacher(policy, log.caller("policy", {}), _turn_settings(config)),
            build_readout(config.evaluation_settings().reading, judge, policy),
            log.caller("judge", {}),
        )
    write_stored(folder / REPLY_PAIRS, pairs)
