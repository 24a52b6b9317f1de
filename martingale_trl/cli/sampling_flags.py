"""What `measure`, `rollout` and `reread` share."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from martingale_trl.backends.backend import SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.cli.flags import add_file_group, add_flags, from_flags, given_flags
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
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.tables import score_table
from martingale_trl.stats.score import score_quietly

logger = logging.getLogger(__name__)


_MEASURING = (
    MeasureSettings,
    SamplingSettings,
    PromptSettings,
    ReadoutSettings,
    QuestionFormat,
    BackendConfig,
)
_COMMON = ("max_new_tokens", "branches", "pressure", "backend", "base_url", "batch_size")


def add_measuring_flags(parser: ArgumentParser, with_model: bool = True) -> None:
    """Those that most users need come first."""
    if with_model:
        add_flags(parser, BackendConfig, only=["model"])
    parser.add_argument("--max_questions", type=int, metavar="N", help="ask only the first N questions")
    for schema in (SamplingSettings, ReadoutSettings, BackendConfig):
        add_flags(parser, schema, only=_COMMON)
    add_flags(parser.add_argument_group("read-out"), ReadoutSettings, without=_COMMON)
    group = parser.add_argument_group("sampling")
    add_flags(group, MeasureSettings)
    add_flags(group, SamplingSettings, without=_COMMON)
    add_flags(parser.add_argument_group("policy"), BackendConfig, without=("model", *_COMMON))
    add_flags(parser.add_argument_group("prompt"), PromptSettings)
    group = add_file_group(parser)
    group.add_argument(
        "--resolutions", metavar="FILE", help="the resolution set of a ForecastBench question set"
    )
    add_flags(group, QuestionFormat)
    _add_judge_flags(parser)


def measuring_flags(args: Namespace) -> dict[str, Any]:
    """As keyword arguments of `measure`."""
    given = {name: value for schema in _MEASURING for name, value in given_flags(args, schema).items()}
    named = {name: getattr(args, name) for name in ("max_questions", "split", "resolutions")}
    return given | named | {"judge": _judge_flags(args)}


def add_reader_flags(parser: ArgumentParser, default: str) -> None:
    """For a command that reads stored traces, and so has no use for the guided read-out."""
    names = [name for name in readout_names() if name != "guided"]
    parser.add_argument(
        "--readout", choices=names, default=default, help="how beliefs are read (default: %(default)s)"
    )
    _add_judge_flags(parser)
    add_flags(parser.add_argument_group("read-out"), ReadoutSettings, without=("readout", *GUIDED_SETTINGS))


def _add_judge_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("judge", "The model that a judge or probe asks.")
    add_flags(group, BackendConfig, "judge_")


def add_output_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output", required=True, metavar="FILE", help="the records (.jsonl); run again to resume"
    )


def _judge_flags(args: Namespace) -> dict[str, Any] | None:
    given = given_flags(args, BackendConfig, prefix="judge_")
    if given and "model" not in given:
        raise MartingaleError(f"--judge_{next(iter(given))} needs --judge_model: name the judge")
    return given or None


def build_reader(args: Namespace) -> Readout:
    judge = _judge_flags(args)
    return build_readout(from_flags(args, ReadoutSettings), BackendConfig(**judge).build() if judge else None)


def print_score(records: list[Record], args: Namespace) -> None:
    # Not strict: a trial on two questions has no slope, and has not failed.
    score = score_quietly(records)
    for warning in score.decisive_warnings:
        logger.warning(warning)
    show(args, score_table({Path(args.output).name: score}, brief=True), score.to_dict())
