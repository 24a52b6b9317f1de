"""`martingale reread`: stored traces to new readings."""

import argparse

from martingale_trl.cli.flags import add_flags
from martingale_trl.cli.sampling_flags import add_output_flag, add_reader_flags, build_reader, print_score
from martingale_trl.data.file_format import FileFormat
from martingale_trl.data.record_files import read_traces
from martingale_trl.elicitation.rollout import add_second_prior, reread
from martingale_trl.hardware import keep_freed_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("records", help="a file of traces, such as `martingale rollout` writes")
    parser.add_argument(
        "--second_prior",
        action="store_true",
        help="keep the beliefs, and add this read-out's view of each prior, for the noise-corrected slope",
    )
    parser.add_argument("--split", help="which split of a data set to read")
    add_flags(parser, FileFormat, without=["outcome_column"])
    add_output_flag(parser)
    add_reader_flags(parser, default="self_report")


def run(args: argparse.Namespace) -> None:
    keep_freed_memory()
    records = read_traces(args.records, split=args.split, encoding=args.encoding)
    read = add_second_prior if args.second_prior else reread
    records = read(records, args.output, readout=build_reader(args))
    print_score(records, args)
