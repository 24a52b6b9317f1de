"""YAML files into nested, typed dataclasses, with one clear error for whatever is wrong.

    settings = read_config("run.yaml", RunConfig, overrides=["training.beta=2"])

A schema is a plain dataclass. Its fields may be numbers, text, `Literal`s, lists, dicts, `X | None` and other
dataclasses, and its `__post_init__` may raise `MartingaleError`. `dict[str, Any]` takes any keys.

A relative path starts from the working directory, as in a flag, and never from the file's own folder.
"""

import json
import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import yaml
from pydantic import TypeAdapter, ValidationError

from martingale_trl.data.text_files import open_text
from martingale_trl.errors import MartingaleError

T = TypeVar("T")

# YAML 1.2's rules. PyYAML's older ones read 1e-4 as text, `no` as false, 010 as 8 and 1:30 as 90.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
# Sections that go to other libraries unchecked, where the text "no" would count as true.
_UNTYPED = ("_kwargs", "_options")
_SWITCHES = {"yes", "no", "on", "off"}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"({form})\Z")) for tag, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"`{key.value}` is given twice. Keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def read_config(path: str | os.PathLike[str], schema: type[T], overrides: Sequence[str] = ()) -> T:
    """The file as a `schema`. Each override is `key.sub=value`, as `--set` gives it, and wins."""
    values = with_overrides(read_yaml(path), overrides)
    return build_config(schema, values, f"{path} or --set" if overrides else os.fspath(path))


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's plain values, unchecked. Dates stay text."""
    name = os.fspath(path)
    if not Path(path).is_file():
        raise MartingaleError(f"there is no file {name}. Paths start from the working directory.")
    with open_text(Path(path), name) as file:
        values = _parse(file.read(), name)
    if not isinstance(values, dict):
        raise MartingaleError(f"{name} must hold `setting: value` lines.")
    return values


def with_overrides(values: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """A copy with each `key.sub=value` applied. The value is YAML: `3`, `null`, `[0, 1]` or `"'text'"`."""
    result = dict(values)
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals or not all(path.split(".")):
            raise MartingaleError(f"--set {override}: write it as key=value, such as training.beta=0.1")
        change = _parse(text, f"--set {path}", path.split("."))
        for key in reversed(path.split(".")):
            change = {key: change}
        result = merged(result, change)
    return result


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. Any other value, a list too, replaces the old one."""
    result = dict(base)
    for key, value in changes.items():
        old = result.get(key)
        result[key] = merged(old, value) if isinstance(old, Mapping) and isinstance(value, Mapping) else value
    return result


def build_config(schema: type[T], values: Mapping[str, Any], place: str) -> T:
    """Plain values as a `schema`. `place` names their source in errors."""
    try:
        # Strict, so that `true` is no number; by way of JSON, where a mapping may still stand for a class.
        return TypeAdapter(schema).validate_json(json.dumps(values, default=str), strict=True, extra="forbid")
    except ValidationError as error:
        raise MartingaleError(f"{place}: {_describe(error, values, schema)}") from None


def unknown_setting(key: str, known: Iterable[str], section: str = "") -> MartingaleError:
    """The error for a key that is none of `known`. `section` is empty or ends in a dot."""
    known = sorted(known)
    close = get_close_matches(key, known, n=1)
    listing = f"The settings here are {', '.join(known)}." if len(known) <= 30 else "Check its spelling."
    hint = f"Did you mean `{section}{close[0]}`?" if close else listing
    return MartingaleError(f"`{section}{key}` is not a setting. {hint}")


def require_counts(settings: object, *names: str) -> None:
    """Each of these fields is None, a number above 0, or a list of such numbers."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and min(value if isinstance(value, list) else [value], default=0) < 1:
            raise MartingaleError(f"`{name}` is {value}. Give 1 or more.")


def _parse(text: str, place: str, section: Sequence[str] = ()) -> Any:
    try:
        values = yaml.load(text, _Loader)
        # An alias can make a section hold itself, and no stage's file can store 1e999.
        json.dumps(values, default=str, allow_nan=False)
        _refuse_vague_switches(yaml.compose(text, _Loader), any(key.endswith(_UNTYPED) for key in section))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        raise MartingaleError(f"{place}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise MartingaleError(f"{place}: {error}") from None
    return values


def _refuse_vague_switches(node: yaml.Node | None, is_untyped: bool) -> None:
    if isinstance(node, yaml.MappingNode):
        for key, item in node.value:
            _refuse_vague_switches(item, is_untyped or str(key.value).endswith(_UNTYPED))
    elif (
        is_untyped
        and isinstance(node, yaml.ScalarNode)
        and not node.style
        and node.value.lower() in _SWITCHES
    ):
        problem = f"`{node.value}` would be passed on as text. Write true or false, or put it in quotes"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _paths(kind: Any, section: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Of every setting. `*` stands for a key or a position that the user chooses."""
    if is_dataclass(kind):
        hints = get_type_hints(kind)
        for each in fields(kind):
            yield (*section, each.name)
            yield from _paths(hints[each.name], (*section, each.name))
    for member in get_args(kind):
        yield from _paths(member, (*section, "*") if get_origin(kind) in (dict, list, tuple) else section)


def _describe_unknown(path: list[str], schema: type) -> str:
    """Pydantic says only that the key is unexpected."""
    known, name = list(_paths(schema)), ".".join(path)
    if homes := [f"`{'.'.join(each)}`" for each in known if each[-1] == path[-1] and "*" not in each]:
        return f"`{name}` is not a setting. Did you mean {' or '.join(homes)}?"
    beside = {
        each[-1]
        for each in known
        if len(each) == len(path)
        and all(step in ("*", given) for step, given in zip(each[:-1], path, strict=False))
    }
    return str(unknown_setting(path[-1], beside, name.removesuffix(path[-1])))


def _describe(error: ValidationError, values: Any, schema: type) -> str:
    """The first fault. A value that fits no member of a union has one fault for each."""
    faults = [(_path_in(values, fault["loc"]), fault) for fault in error.errors()]
    for path, fault in faults:  # A misspelt key explains a missing one.
        if fault["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
            return _describe_unknown(path, schema)
    path, fault = max(
        (each for each in faults if each[0][: len(faults[0][0])] == faults[0][0]),
        key=lambda each: (len(each[0]), each[1]["type"] in ("missing", "value_error")),
    )
    name = ".".join(path)
    if fault["type"] == "missing":
        return f"`{'.'.join([*path, str(fault['loc'][-1])])}` is missing. Add it."
    if fault["type"] == "value_error":
        return f"in `{name}`, {fault['ctx']['error']}" if name else str(fault["ctx"]["error"])
    wanted = " or ".join(dict.fromkeys(_wanted(each["msg"]) for at, each in faults if at == path))
    quote = " Put it in quotes." if "text" in wanted and fault["input"] is not None else ""
    return f"`{name}` is {json.dumps(fault['input'])[:80]}, but should be {wanted}.{quote}"


def _wanted(message: str) -> str:
    kind = message.removeprefix("Input should be ").replace("a valid ", "a ")
    plain = {"a string": "text", "a integer": "a whole number", "a boolean": "true or false"}
    return (plain | {"a array": "a list", "an object": "a section of settings"}).get(kind, kind)


def _path_in(values: Any, location: Sequence[str | int]) -> list[str]:
    """Without the names of union members, which pydantic mixes in."""
    path = []
    for step in location:
        keys = range(len(values)) if type(values) is list else values
        if isinstance(keys, Mapping | range) and step in keys:
            values = values[step]
            path.append(str(step))
    return path
