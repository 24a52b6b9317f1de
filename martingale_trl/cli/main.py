"""The `martingale` command."""

import argparse
import io
import logging
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import redirect_stdout
from pkgutil import resolve_name
from typing import Any

from martingale_trl import __version__
from martingale_trl.cli.flags import showing_the_working_command
from martingale_trl.errors import exit_on_error, show_our_messages

# Each one's place in this folder, and its summary. A place is a `Command`, or a module with the same names.
COMMANDS = {
    "measure": ("measure", "sample a model, read its beliefs, score them and write a report"),
    "demo": ("demo", "measure a small model's bias and train it away, on a CPU"),
    "init": ("init", "write a starter run.yaml and accelerate config"),
    "rollout": ("reading:ROLLOUT", "sample a model on questions and read its beliefs"),
    "reread": ("reading:REREAD", "read stored traces again, with another read-out"),
    "check_reader": ("reading:CHECK_READER", "test a judge or probe on traces whose beliefs are known"),
    "score": ("scoring:SCORE", "the Martingale Score of a file of beliefs"),
    "compare": ("scoring:COMPARE", "compare two files of beliefs, paired by question"),
    "report": ("report", "write one self-contained HTML page"),
    "run": ("run:RUN", "rounds of rollout, training and evaluation; resumes when run again"),
    "sweep": ("run:SWEEP", "several arms of a run, each with several seeds"),
    "distill": ("studies:DISTILL", "plant a bias in a model by fine-tuning"),
    "simulate": ("studies:SIMULATE", "two-agent studies: does an assistant entrench the one it talks to?"),
    "plan": ("plan", "memory per GPU for a training config"),
}


class _ShortUsage(argparse.HelpFormatter):
    """Only what is required: fifty optional flags would push the help, or an error, off the screen."""

    def add_usage(self, usage: str | None, actions: Iterable[argparse.Action], *args: Any, **kw: Any) -> None:
        needed = [action for action in actions if action.required or not action.option_strings]
        options = argparse.Action(["options"], "options", nargs=0)
        super().add_usage(usage, [options, *needed], groups=[])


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
    for name, (place, summary) in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, formatter_class=_ShortUsage
        )
        if name in chosen:
            command = resolve_name(f"{__package__}.{place}")
            command.add_arguments(subparser)
            subparser.add_argument("--json", action="store_true", help="print JSON instead of a table")
            subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    argv = [with_underscores(word) for word in (sys.argv[1:] if argv is None else argv)]
    args = build_parser(argv[:1]).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's text must not fail a finished command.
    show_our_messages()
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
