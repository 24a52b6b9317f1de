"""What a command is, and flags made from the declarations of settings."""

import json
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from martingale_trl.data.file_format import FormatNeeded
from martingale_trl.errors import MartingaleError

T = TypeVar("T")

_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT"}


class Command(NamedTuple):
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], None]


def add_flags(
    group: Any, schema: Any, prefix: str = "", without: Collection[str] = (), only: Collection[str] = ()
) -> None:
    """One flag for each field of a dataclass that has `help` in its metadata. It is None unless given.

    Its choices are the metadata's `choices`, or those of a `Literal`.
    """
    for field in fields(schema):
        if field.name in without or (only and field.name not in only) or "help" not in field.metadata:
            continue
        kind = get_args(field.type)[0] if get_origin(field.type) in (Union, UnionType) else field.type
        choices = field.metadata.get("choices")
        if get_origin(kind) is Literal:
            kind, choices = str, get_args(kind)
        kind = get_origin(kind) or kind
        default = None if field.default is MISSING else field.default
        name, text = prefix + field.name, field.metadata["help"]
        options: dict[str, Any] = {"dest": name, "default": None}
        if kind is bool and default:
            name, text, options["action"] = f"no_{name}", f"do not {text}", "store_false"
        elif kind is bool:
            options["action"] = "store_true"
        elif kind is dict:
            options |= {"type": _json_object, "metavar": "JSON"}
        elif kind is tuple:
            options |= {"nargs": "+", "action": "extend"} if choices else {"action": "append"}
            options |= {"choices": choices} if choices else {"metavar": "TEXT"}
        else:
            text += "" if default is None else f" (default: {default})"
            options |= {"type": kind} | ({"choices": choices} if choices else {"metavar": _METAVARS[kind]})
            options["required"] = field.default is MISSING and field.default_factory is MISSING and not prefix
        group.add_argument(f"--{name}", help=text.replace("%", "%%"), **options)


def add_file_group(parser: ArgumentParser) -> Any:
    """The group for the flags of a file's format. It opens with `--split`."""
    group = parser.add_argument_group("reading a file")
    group.add_argument("--split", help="which split of a data set to read")
    return group


def given_flags(args: Namespace, schema: Any, prefix: str = "") -> dict[str, Any]:
    """The values for `schema`'s fields, without those that were left unset."""
    values = {field.name: getattr(args, prefix + field.name, None) for field in fields(schema)}
    return {name: value for name, value in values.items() if value is not None}


def from_flags(args: Namespace, schema: type[T]) -> T:
    return schema(**given_flags(args, schema))


@contextmanager
def showing_the_working_command(argv: Sequence[str], args: Namespace) -> Iterator[None]:
    try:
        yield
    except FormatNeeded as error:
        if not error.settings or error.settings.keys() - vars(args).keys():  # Some go in a YAML file.
            raise
        flags = [word for name, value in error.settings.items() for word in (f"--{name}", value)]
        command = shlex.join(["martingale", *argv, *flags])
        raise MartingaleError(
            f"{error.args[0]}.\nIf its flags fit the file, this reads it:\n  {command}"
        ) from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError('give a JSON object, such as \'{"dtype": "float32"}\'')
    return value
