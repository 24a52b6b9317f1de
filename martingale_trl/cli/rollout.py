"""`martingale rollout`: questions to records."""

import argparse
import json
import logging
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from martingale_trl.data.questions import read_questions
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.hardware import keep_freed_memory
from martingale_trl.sampling.backend import Backend, SamplingSettings
from martingale_trl.sampling.backend_config import BackendConfig, backend_names
from martingale_trl.sampling.prompts import DOMAINS, REASONING, SYSTEM_PROMPTS, choose_template
from martingale_trl.sampling.readouts import build_readout, readout_names
from martingale_trl.sampling.rollout import rollout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("questions", help="a file, a folder or a Hub data set")
    parser.add_argument("--split", help="of a data set with several")
    parser.add_argument(
        "--resolutions", metavar="FILE", help="the resolution set of a ForecastBench question set"
    )
    add_reading_arguments(parser)

    add_model_arguments(parser, "policy", prefix="")
    add_model_arguments(parser, "judge", prefix="judge_")

    prompt = parser.add_argument_group("prompt")
    prompt.add_argument("--domain", choices=DOMAINS, help="default: forecasting")
    prompt.add_argument("--reasoning", choices=REASONING, help="default: chain_of_thought")
    prompt.add_argument("--system_prompt", choices=SYSTEM_PROMPTS, help="default: none")
    prompt.add_argument("--template", metavar="TEXT", help="your own user message, with {question} in it")
    prompt.add_argument("--system", metavar="TEXT", help="your own system message")

    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--samples_per_question", type=int, default=1, metavar="N", help="default: 1")
    for name, default in asdict(SamplingSettings()).items():
        if name != "stop_at_answer":
            sampling.add_argument(
                f"--{name}", type=type(default), default=default, metavar="X", help="default: %(default)s"
            )
    sampling.add_argument(
        "--no_stop_at_answer", action="store_true", help='let a trace go on after "Final answer: P = X"'
    )


def run(args: argparse.Namespace) -> None:
    keep_freed_memory()
    questions = read_questions(args.questions, split=args.split, resolutions=args.resolutions)
    settings = SamplingSettings(
        args.temperature, args.top_p, args.max_new_tokens, args.seed, not args.no_stop_at_answer
    )
    policy = build_backend(args, prefix="")
    assert policy is not None  # --model is required
    readout = build_readout(args.readout, build_backend(args, prefix="judge_"), policy)
    template = choose_template(
        domain=args.domain,
        reasoning=args.reasoning,
        system_prompt=args.system_prompt,
        template=args.template,
        system=args.system,
        states_prior=readout.needs_stated_prior,
    )
    records = rollout(
        questions,
        policy,
        args.output,
        template=template,
        settings=settings,
        samples_per_question=args.samples_per_question,
        readout=readout,
    )
    print_score(records, args)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", required=True, metavar="FILE", help="the records (.jsonl); run again to resume"
    )
    parser.add_argument(
        "--readout", choices=readout_names(), default="self_report", help="default: %(default)s"
    )


def add_model_arguments(parser: argparse.ArgumentParser, title: str, prefix: str) -> None:
    group = parser.add_argument_group(title)

    def add(name: str, **options: Any) -> None:
        group.add_argument(f"--{prefix}{name}", default=None, **options)

    add("model", required=not prefix, metavar="NAME", help="a Hub name, a folder, or a server's name for it")
    add("backend", choices=backend_names(), help="default: openai with a base URL, else transformers")
    add("adapter", metavar="FOLDER", help="a LoRA adapter")
    add("base_url", metavar="URL", help="an OpenAI-compatible server, such as http://localhost:8000/v1")
    add("api_key_env", metavar="NAME", help="the environment variable that holds the server's key")
    add("batch_size", type=int, metavar="N", help="rows or requests under way at once")
    add("load_in_4bit", action="store_true", help="quantise with bitsandbytes")
    add("backend_options", type=_json_object, metavar="JSON", help="further arguments of the backend's class")


def build_backend(args: argparse.Namespace, prefix: str) -> Backend | None:
    values = {field.name: getattr(args, prefix + field.name) for field in fields(BackendConfig)}
    given = {name: value for name, value in values.items() if value is not None}
    if given and "model" not in given:
        raise MartingaleError(f"--{prefix}{next(iter(given))} needs --{prefix}model: name the model")
    return BackendConfig(**given).build() if given else None


def print_score(records: list[Record], args: argparse.Namespace) -> None:
    from martingale_trl.reporting.tables import score_table
    from martingale_trl.stats.sample import sample_from_records
    from martingale_trl.stats.score import score_sample

    # Not strict: a trial on two questions has no slope, and has not failed.
    score = score_sample(sample_from_records(records), strict=False)
    for warning in score.warnings:
        logging.getLogger(__name__).warning(warning)
    print(json.dumps(score.to_dict()) if args.json else score_table({Path(args.output).name: score}))


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('give a JSON object, such as \'{"dtype": "float32"}\'')
    return value
