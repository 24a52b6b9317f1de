"""Write docs/settings.md from the declarations of the settings.

python -m scripts.build_settings

A field's help is the `help` in its metadata, or else the string below it.
"""

import ast
import inspect
import json
import re
import textwrap
from argparse import Action, _SubParsersAction
from collections.abc import Collection, Iterable, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from importlib import import_module
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import martingale_trl
from martingale_trl import MartingaleConfig, OnlineMartingaleConfig
from martingale_trl.backends.backend_config import backend_names
from martingale_trl.cli.main import COMMANDS, build_parser
from martingale_trl.experiments.plant.config import DistillConfig
from martingale_trl.experiments.simulate.config import HumanConfig, InstructorConfig, StudyConfig
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.sweep import SweepSettings
from martingale_trl.training.config import PolicyConfig
from martingale_trl.training.recipe import DataArguments, ModelArguments

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
_INTRODUCTION = """# Settings

<!-- Written by `python -m scripts.build_settings`. Change the declarations, and not this page. -->

This page lists the flags of the [commands](#commands), the keys of their [YAML files](#yaml-files), the
settings of the [trainers](#trainers), the [backends' options](#backend-options) and the arguments of the
[Python interface](#python). A setting that recurs unchanged is described the first time, and only named
after that.
"""
_YAML = """## YAML files

`a.b` is the key `b` in the section `a`, and `--set a.b=value` replaces it. Paths start from the working
directory. An unknown key, a repeated key or a wrong type is an error. A sweep's file holds a run's keys too.
"""
_TRAINERS = """## Trainers

Each config also takes the settings of [both trainers](#both-trainers), and those of TRL's `SFTConfig`. In a
recipe, every setting is a YAML key and a flag, as are those of TRL's `ScriptArguments` and `ModelConfig`.
Flags win over the `--config` file.
"""
[_COMMANDS] = (each for each in build_parser(COMMANDS)._actions if isinstance(each, _SubParsersAction))
_FILES = {"run": RunConfig, "sweep": SweepSettings, "distill": DistillConfig, "simulate": StudyConfig}
# A study checks these sections only once an arm's changes are merged into them.
_SPEAKERS = {(StudyConfig, "human"): HumanConfig, (StudyConfig, "instructor"): InstructorConfig}
_CALLABLES = ("measure", "beliefs", "compare", "report", "martingale_score", "OnlineMartingaleTrainer")
_CALLABLES += ("MartingaleTrainer", "MartingaleReward", "BrierReward", "MartingaleEvalCallback")


class Setting(NamedTuple):
    name: str
    default: str
    help: str


def settings_page() -> str:
    parts = [_INTRODUCTION, "## Commands\n", *_commands(), _YAML, *_files(), _TRAINERS, *_trainers()]
    parts += ["## Backend options\n", "These go in `backend_options`, or in the setting of the same name.\n"]
    for name in backend_names():
        backend = import_module(f"martingale_trl.backends.{name}_backend").BACKEND
        parts += _signature(name, backend)
    parts.append("## Python\n")
    for name in _CALLABLES:
        parts += _signature(name, getattr(martingale_trl, name))
    return "\n".join(parts)


def _commands() -> Iterator[str]:
    seen: dict[Setting, str] = {}
    for name, parser in _COMMANDS.choices.items():
        flags = [_flag(action) for action in parser._actions if action.dest != "help"]
        yield f"### martingale {name}\n\n{_sentence(parser.description)}\n"
        yield from _table(f"martingale {name}", flags, seen)


def _files() -> Iterator[str]:
    seen: dict[Setting, str] = {}
    for name, schema in _FILES.items():
        yield f"### {name}.yaml\n"
        yield from _table(f"{name}.yaml", _keys(schema), seen)


def _trainers() -> Iterator[str]:
    for title, schemas in (
        ("OnlineMartingaleConfig", [OnlineMartingaleConfig]),
        ("MartingaleConfig", [MartingaleConfig]),
        ("Both trainers", [PolicyConfig]),
        ("Recipes", [DataArguments, ModelArguments]),
    ):
        own = [_key(s, f) for s in schemas for f in fields(s) if f.init and f.name in s.__annotations__]
        yield from (f"### {title}\n", *_table(title, own, {}))


def _flag(action: Action) -> Setting:
    values = [action.metavar] if isinstance(action.metavar, str) else action.metavar or ()
    name = " ".join([*action.option_strings, *values]) or action.dest.upper()
    text = (action.help or "") % vars(action)
    default = "required" if action.required and action.nargs != "*" else ""
    return _setting(name, default, text, action.choices or ())


def _keys(schema: Any, section: str = "", without: Collection[str] = ()) -> Iterator[Setting]:
    # The required keys first, and each section after the plain keys beside it.
    found = [(each, _section_of(schema, each)) for each in fields(schema) if each.name not in without]
    for each, inner in sorted(found, key=lambda pair: (_default(pair[0]) is not MISSING, bool(pair[1]))):
        yield _key(schema, each, section)
        if inner:
            levels = ".AXIS.LEVEL" if each.name == "grid" else ""
            yield from _keys(inner, f"{section}{each.name}{levels}.", each.metadata.get("without", ()))


def _section_of(schema: Any, field: Field) -> Any:
    return _SPEAKERS.get((schema, field.name)) or next(filter(is_dataclass, _within(field.type)), None)


def _within(hint: Any) -> list[Any]:
    members = () if get_origin(hint) is Literal else get_args(hint)
    return [hint, *(kind for member in members for kind in _within(member))]


def _key(schema: Any, field: Field, section: str = "") -> Setting:
    texts = (_declared_help(base).get(field.name) for base in schema.__mro__ if is_dataclass(base))
    literals = [get_args(kind) for kind in _within(field.type) if get_origin(kind) is Literal]
    choices = field.metadata.get("choices") or next((each for each in literals if len(each) > 1), ())
    return _setting(section + field.name, _shown(_default(field)), next(filter(None, texts), ""), choices)


@cache
def _declared_help(schema: Any) -> dict[str, str]:
    own = inspect.get_annotations(schema)
    helps = {each.name: each.metadata.get("help", "") for each in fields(schema) if each.name in own}
    if schema.__module__.startswith("martingale_trl"):
        [definition] = ast.parse(inspect.getsource(schema)).body
        for above, below in pairwise(definition.body):  # type: ignore[attr-defined]
            if isinstance(above, ast.AnnAssign) and isinstance(below, ast.Expr):
                name = ast.unparse(above.target)
                helps[name] = helps.get(name) or ast.literal_eval(below.value)
    return helps


def _default(field: Field) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _shown(default: Any) -> str:
    if default is MISSING:
        return "required"
    if default is None or is_dataclass(default) or default in ([], {}):
        return ""
    text = default if isinstance(default, str) else json.dumps(default)
    return "built in" if len(text) > 40 else f"`{text}`"


def _setting(name: str, default: str, text: str, choices: Iterable[str]) -> Setting:
    """A default that the help spells out goes into its own column."""
    text = " ".join(text.split())
    if stated := re.fullmatch(r"(.*) \(default: (.*)\)", text):
        text, default = stated[1], stated[2] if " " in stated[2] else f"`{stated[2]}`"
    if not text:
        raise ValueError(f"`{name}` has no help. Add it to its declaration.")
    listed = ", ".join(f"`{choice}`" for choice in choices)
    return Setting(name, default, _sentence(text) + (f" Choices: {listed}." if listed else ""))


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:] + ("" if text[-1] in ".?" else ".")


def _table(title: str, settings: Iterable[Setting], seen: dict[Setting, str]) -> Iterator[str]:
    """`seen` holds the title under which each setting was first described."""
    settings = list(settings)
    repeated = sorted((each for each in settings if each in seen), key=seen.__getitem__)
    new = {each: title for each in settings if each not in seen}
    if new:
        rows = [f"| `{each.name}` | {each.default} | {_escaped(each.help)} |\n" for each in new]
        yield "| Setting | Default | Meaning |\n|---|---|---|\n" + "".join(rows)
    for home, group in groupby(repeated, key=seen.__getitem__):
        anchor = home.replace(".", "").replace(" ", "-")
        yield f"As in [{home}](#{anchor}): {', '.join(f'`{each.name.split()[0]}`' for each in group)}.\n"
    seen |= new


def _escaped(text: str) -> str:
    """Outside code, Markdown would take a tag for HTML."""
    pieces = text.replace("|", r"\|").split("`")
    return "`".join(each if n % 2 else each.replace("<", "&lt;") for n, each in enumerate(pieces))


def _signature(title: str, function: Any) -> list[str]:
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    call = textwrap.fill(f"{function.__name__}{inspect.Signature(bare)}", 106, subsequent_indent="    ")
    return [f"### {title}\n", f"```text\n{call}\n\n{inspect.getdoc(function)}\n```\n"]


if __name__ == "__main__":
    PAGE.write_text(settings_page(), encoding="utf-8")
