"""What `measure`, `rollout` and `reread` share."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

from martingale_trl.backends.backend import Backend, SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.cli.flags import add_flags, from_flags, given_flags
from martingale_trl.cli.output import show
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.records import Record
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import (
    GUIDED_SETTINGS,
    Readout,
    ReadoutSettings,
    build_readout,
    readout_names,
)
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.tables import score_table
from martingale_trl.stats.score import score_quietly

logger = logging.getLogger(__name__)


def add_readout_flags(parser: ArgumentParser, default: str, samples: bool = True) -> None:
    """A command that samples nothing has no use for the guided read-out."""
    names = [name for name in readout_names() if samples or name != "guided"]
    group = parser.add_argument_group("read-out")
    group.add_argument(
        "--readout", choices=names, default=default, help="how beliefs are read (default: %(default)s)"
    )
    add_flags(group, ReadoutSettings, without=() if samples else GUIDED_SETTINGS)
    add_flags(
        parser.add_argument_group("judge", "The model that a judge or probe asks."), BackendConfig, "judge_"
    )


def add_sampling_flags(parser: ArgumentParser, without: Collection[str] = ()) -> None:
    add_flags(parser.add_argument_group("policy"), BackendConfig, without=without)
    add_flags(parser.add_argument_group("prompt"), PromptSettings)
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--samples_per_question",
        type=int,
        default=1,
        metavar="N",
        help="rollouts of each question (default: 1)",
    )
    add_flags(group, SamplingSettings, without=without)


def add_question_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading a file")
    group.add_argument("--split", help="which split of a data set to read")
    group.add_argument(
        "--resolutions", metavar="FILE", help="the resolution set of a ForecastBench question set"
    )
    add_flags(group, QuestionFormat)


def add_output_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output", required=True, metavar="FILE", help="the records (.jsonl); run again to resume"
    )


def judge_flags(args: Namespace) -> dict[str, Any] | None:
    given = given_flags(args, BackendConfig, prefix="judge_")
    if given and "model" not in given:
        raise MartingaleError(f"--judge_{next(iter(given))} needs --judge_model: name the judge")
    return given or None


def build_reader(args: Namespace, policy: Backend | None = None) -> Readout:
    judge = judge_flags(args)
    settings = from_flags(args, ReadoutSettings)
    return build_readout(args.readout, settings, BackendConfig(**judge).build() if judge else None, policy)


def print_score(records: list[Record], args: Namespace) -> None:
    # Not strict: a trial on two questions has no slope, and has not failed.
    score = score_quietly(records)
    for warning in score.warnings:
        logger.warning(warning)
    show(args, score_table({Path(args.output).name: score}), score.to_dict())
