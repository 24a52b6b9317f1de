"""The `martingale` command."""

import argparse
import io
import logging
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from importlib import import_module

from martingale_trl import __version__
from martingale_trl.cli.flags import showing_the_working_command
from martingale_trl.errors import exit_on_error

# Each is a module of this folder with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "measure": "sample a model, read its beliefs, score them and write a report",
    "demo": "measure a small model's bias and train it away, on a CPU",
    "init": "write a starter run.yaml and accelerate config",
    "rollout": "sample a model on questions and read its beliefs",
    "reread": "read stored traces again, with another read-out",
    "check_reader": "test a judge or probe on traces whose beliefs are known",
    "score": "the Martingale Score of a file of beliefs",
    "compare": "compare two files of beliefs, paired by question",
    "report": "write one self-contained HTML page",
    "run": "rounds of rollout, training and evaluation; resumes when run again",
    "sweep": "several arms of a run, each with several seeds",
    "distill": "plant a bias in a model by fine-tuning",
    "simulate": "two-agent studies: does an assistant entrench the one it talks to?",
    "plan": "memory per GPU for a training config",
}


def with_underscores(word: str) -> str:
    """Like TRL's parser, take --top-p for --top_p."""
    return re.sub(r"(?<=^--)[a-z][\w-]*(?==|$)", lambda flag: flag[0].replace("-", "_"), word)


def build_parser(chosen: Collection[str]) -> argparse.ArgumentParser:
    """Only the chosen commands are imported and get their flags, which keeps start-up short."""
    parser = argparse.ArgumentParser(
        prog="martingale", description="Measure and train away belief entrenchment in language models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in chosen:
            module = import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print JSON instead of a table")
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    argv = [with_underscores(word) for word in (sys.argv[1:] if argv is None else argv)]
    args = build_parser(argv[:1]).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's text must not fail a finished command.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("martingale_trl").setLevel(logging.INFO)
    _warn_once_of_statistics()
    args.stdout = sys.stdout
    # DeepSpeed prints to standard output when imported, which would break the JSON there.
    with exit_on_error(), showing_the_working_command(argv, args), redirect_stdout(sys.stderr):
        args.run(args)


def _warn_once_of_statistics() -> None:
    """Each comparison of the same questions would repeat their warnings."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not (was_seen and record.name.startswith("martingale_trl.stats."))

    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:
            handler.addFilter(is_new)
