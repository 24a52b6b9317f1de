"""`martingale rollout`: questions to records."""

from argparse import ArgumentParser, Namespace

from martingale_trl.backends.backend import SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.cli.flags import from_flags
from martingale_trl.cli.sampling_flags import (
    add_output_flag,
    add_question_flags,
    add_readout_flags,
    add_sampling_flags,
    build_reader,
    print_score,
)
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.questions import read_questions
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.rollout import rollout
from martingale_trl.hardware import keep_freed_memory


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("questions", help="a file, a folder or a Hub data set")
    add_output_flag(parser)
    add_sampling_flags(parser)
    add_readout_flags(parser, default="self_report")
    add_question_flags(parser)


def run(args: Namespace) -> None:
    keep_freed_memory()
    file_format = from_flags(args, QuestionFormat)
    questions = read_questions(
        args.questions, split=args.split, resolutions=args.resolutions, file_format=file_format
    )
    settings = from_flags(args, SamplingSettings)
    policy = from_flags(args, BackendConfig).build()
    readout = build_reader(args, policy)
    records = rollout(
        questions,
        policy,
        args.output,
        readout=readout,
        template=readout.template(from_flags(args, PromptSettings)),
        settings=settings,
        samples_per_question=args.samples_per_question,
    )
    print_score(records, args)
