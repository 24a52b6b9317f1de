"""`martingale rollout`: questions to records."""

import argparse
import json
import logging
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from martingale_trl.cli.output import libraries_to_stderr, show
from martingale_trl.data.questions import read_questions
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.reporting.tables import score_table
from martingale_trl.sampling.backend import Backend, SamplingSettings
from martingale_trl.sampling.backend_config import BackendConfig, backend_names
from martingale_trl.sampling.prompts import DOMAINS, REASONING, SYSTEM_PROMPTS, choose_template
from martingale_trl.sampling.readout import JUDGE_MAX_NEW_TOKENS, ReaderModels, Readout
from martingale_trl.sampling.readouts import build_readout, readout_names
from martingale_trl.sampling.rollout import rollout
from martingale_trl.stats.sample import sample_from_records
from martingale_trl.stats.score import score_sample

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("questions", help="a file, a folder or a Hub data set")
    add = partial(add_flag, parser)
    add("split", help="of a data set with several")
    add("resolutions", metavar="FILE", help="the resolution set of a ForecastBench question set")
    _add_model_flags(parser.add_argument_group("policy"), prefix="")
    add_reading_arguments(parser)

    add = partial(add_flag, parser.add_argument_group("prompt"))
    add("domain", choices=DOMAINS, help="default: forecasting")
    add("reasoning", choices=REASONING, help="default: chain_of_thought")
    add("system_prompt", choices=SYSTEM_PROMPTS, help="default: none")
    add("template", metavar="TEXT", help="your own user message, with {question} in it")
    add("system", metavar="TEXT", help="your own system message")

    add = partial(add_flag, parser.add_argument_group("sampling"), help="default: %(default)s")
    defaults = SamplingSettings()
    add("samples_per_question", type=int, default=1, metavar="N")
    add("temperature", type=float, default=defaults.temperature, metavar="X")
    add("top_p", type=float, default=defaults.top_p, metavar="X")
    add("max_new_tokens", type=int, default=defaults.max_new_tokens, metavar="N")
    add("seed", type=int, default=defaults.seed, metavar="N")
    add("no_stop_at_answer", action="store_true", help='let a trace go on after "Final answer: P = X"')


def run(args: argparse.Namespace) -> None:
    keep_freed_memory()
    with libraries_to_stderr():
        records = _rollout(args)
    print_score(records, args)


def _rollout(args: argparse.Namespace) -> list[Record]:
    questions = read_questions(args.questions, split=args.split, resolutions=args.resolutions)
    settings = SamplingSettings(
        args.temperature, args.top_p, args.max_new_tokens, args.seed, not args.no_stop_at_answer
    )
    policy = BackendConfig(**_model_flags(args, prefix="")).build()
    readout = build_reader(args, policy)
    template = choose_template(
        domain=args.domain,
        reasoning=args.reasoning,
        system_prompt=args.system_prompt,
        template=args.template,
        system=args.system,
        states_prior=readout.needs_stated_prior,
    )
    return rollout(
        questions,
        policy,
        args.output,
        template=template,
        settings=settings,
        samples_per_question=args.samples_per_question,
        readout=readout,
    )


def add_flag(parser: Any, name: str, **options: Any) -> None:
    """Like TRL's parser, take both --top_p and --top-p."""
    parser.add_argument(f"--{name}", **options)
    if "_" in name:
        hidden = {"dest": name, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        parser.add_argument(f"--{name.replace('_', '-')}", **options | hidden)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = partial(add_flag, parser)
    add("output", required=True, metavar="FILE", help="the records (.jsonl); run again to resume")
    add("readout", choices=readout_names(), default="self_report", help="default: %(default)s")
    judge = parser.add_argument_group("judge", "The model that reads for judge, judge_steps and probe.")
    _add_model_flags(judge, prefix="judge_")
    add = partial(add_flag, judge, help="default: %(default)s")
    add("judge_max_new_tokens", type=int, default=JUDGE_MAX_NEW_TOKENS, metavar="N")


def build_reader(args: argparse.Namespace, policy: Backend | None = None) -> Readout:
    given = _model_flags(args, prefix="judge_")
    if given and "model" not in given:
        raise MartingaleError(f"--judge_{next(iter(given))} needs --judge_model: name the judge")
    judge = BackendConfig(**given).build() if given else None
    return build_readout(args.readout, ReaderModels(judge, policy, args.judge_max_new_tokens))


def print_score(records: list[Record], args: argparse.Namespace) -> None:
    # Not strict: a trial on two questions has no slope, and has not failed.
    score = score_sample(sample_from_records(records), strict=False)
    for warning in score.warnings:
        logger.warning(warning)
    show(args, score_table({Path(args.output).name: score}), score.to_dict())


def _add_model_flags(group: Any, prefix: str) -> None:
    def add(name: str, **options: Any) -> None:
        add_flag(group, prefix + name, default=None, **options)

    add("model", required=not prefix, metavar="NAME", help="a Hub name, a folder, or a server's name for it")
    add("backend", choices=backend_names(), help="default: openai with a base URL, else transformers")
    add("adapter", metavar="FOLDER", help="a LoRA adapter")
    add("base_url", metavar="URL", help="an OpenAI-compatible server, such as http://localhost:8000/v1")
    add("api_key_env", metavar="NAME", help="the environment variable that holds the server's key")
    add("batch_size", type=int, metavar="N", help="rows or requests under way at once")
    add("load_in_4bit", action="store_true", help="quantise with bitsandbytes")
    add("backend_options", type=_json_object, metavar="JSON", help="further arguments of the backend's class")


def _model_flags(args: argparse.Namespace, prefix: str) -> dict[str, Any]:
    values = {field.name: getattr(args, prefix + field.name) for field in fields(BackendConfig)}
    return {name: value for name, value in values.items() if value is not None}


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('give a JSON object, such as \'{"dtype": "float32"}\'')
    return value
