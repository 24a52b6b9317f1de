"""A training recipe: TRL's usual flags and YAML, read into a trainer."""

import os
from argparse import ArgumentError, ArgumentParser, Namespace
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, make_dataclass, replace
from inspect import get_annotations
from pathlib import Path
from typing import Any, get_args

from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from martingale_trl.data.builtin import PREFIX as BUILTIN_PREFIX
from martingale_trl.data.config_file import build_config, read_yaml, unknown_setting
from martingale_trl.data.questions import read_questions
from martingale_trl.data.record_files import read_records, records_from_rows
from martingale_trl.data.records import Question, Record
from martingale_trl.data.sources import HUB_PREFIX
from martingale_trl.errors import MartingaleError
from martingale_trl.hub_errors import loading
from martingale_trl.training import models
from martingale_trl.training.config import MartingaleConfig, PolicyConfig
from martingale_trl.training.offline import MartingaleTrainer
from martingale_trl.training.online import OnlineMartingaleTrainer
from martingale_trl.training.online_config import OnlineMartingaleConfig


@dataclass
class DataArguments(ScriptArguments):
    eval_dataset_name: str | None = field(
        default=None, metadata={"help": "Rows to evaluate on. By default the test split of dataset_name."}
    )


@dataclass
class ModelArguments(ModelConfig):
    dtype: str | None = field(
        default=None,
        metadata={
            "help": "The weights' type. By default bf16 where that loses no updates, else fp32.",
            "choices": ["auto", "bfloat16", "float16", "float32"],
        },
    )
    ref_model_name_or_path: str | None = field(
        default=None, metadata={"help": "The KL reference, if it is not the model with its adapter off."}
    )


@dataclass(frozen=True)
class Recipe:
    data: DataArguments
    model: ModelArguments
    training: PolicyConfig


_PLAIN_TYPES = {bool, int, float, str, type(None)}
_PARSING: dict[str, Any] = {
    "usage": "accelerate launch %(prog)s [--config X.yaml] [--SETTING VALUE ...]",
    "allow_abbrev": False,
    "exit_on_error": False,
}


def parse_recipe(argv: Sequence[str] | None = None, online: bool = False) -> Recipe:
    """Flags win over the `--config` file. As in TRL, the file's `env` section sets environment variables."""
    finder = ArgumentParser(add_help=False, **_PARSING)
    finder.add_argument("--config")
    with blaming("the flags"):
        found, flags = finder.parse_known_args(argv)
    values = {} if found.config is None else read_yaml(found.config)
    with blaming(f"{found.config} or the flags" if values else "the flags"):
        parser = _parser(values, online)
        if unknown := parser.parse_known_args(flags)[1]:
            raise unknown_setting(unknown[0].lstrip("-").partition("=")[0], _settings(online))
        os.environ.update({name: str(value) for name, value in values.get("env", {}).items()})
        recipe = Recipe(*parser.parse_args_into_dataclasses(flags, look_for_args_file=False))
    _require_model(recipe.model)
    return recipe


def recipe_from(values: Mapping[str, Any], place: str, online: bool = False) -> Recipe:
    """As `parse_recipe` reads a file of these values. `place` names their source in errors."""
    with blaming(place):
        parser = _parser(values, online)
    _check_plain_types(values, place, online)
    with blaming(place):
        return Recipe(*parser.parse_args_into_dataclasses([], look_for_args_file=False))


def _check_plain_types(values: Mapping[str, Any], place: str, online: bool) -> None:
    """The libraries check their own richer types, but would take 1.5 for a count."""
    # Not the fields' own types, which TRL's parser narrows in place for the rest of the process.
    declared = ChainMap(*(get_annotations(base) for kind in _sections(online) for base in kind.__mro__))
    given = {
        key: value
        for key, value in values.items()
        if key in declared
        and value is not None
        and set(get_args(declared[key]) or [declared[key]]) <= _PLAIN_TYPES
    }
    build_config(make_dataclass("Recipe", [(key, declared[key]) for key in given]), given, place)


def recipe_settings(
    values: Mapping[str, Any], place: str, online: bool = False
) -> tuple[ModelArguments, Namespace]:
    """With the defaults, but no `MartingaleConfig`, which would insist on the hardware that they name."""
    with blaming(place):
        settings = _parser(values, online).parse_args([])
        model = ModelArguments(**{f.name: getattr(settings, f.name) for f in fields(ModelArguments)})
    _require_model(model)
    return model, settings


def _sections(online: bool) -> tuple[Any, ...]:
    return DataArguments, ModelArguments, OnlineMartingaleConfig if online else MartingaleConfig


def _settings(online: bool) -> list[str]:
    return [setting.name for section in _sections(online) for setting in fields(section) if setting.init]


def _parser(values: Mapping[str, Any], online: bool) -> TrlParser:
    for key in values:
        if key not in (*_settings(online), "env"):
            raise unknown_setting(key, _settings(online))
    if not isinstance(values.get("env", {}), dict):
        raise MartingaleError("`env` must be a section of `NAME: value` lines.")
    parser = TrlParser(_sections(online), **_PARSING)
    parser.set_defaults_with_config(**values)
    return parser


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """The libraries refuse a bad setting with errors like these."""
    try:
        yield
    except (ArgumentError, ValueError, TypeError, ImportError) as error:
        raise MartingaleError(f"{place}: {error}") from None


def _require_model(model: ModelArguments) -> None:
    if not model.model_name_or_path:
        raise MartingaleError("model_name_or_path is not set. Give a model's name or folder.")


def build_trainer(recipe: Recipe) -> MartingaleTrainer | OnlineMartingaleTrainer:
    data, model, args = recipe.data, recipe.model, recipe.training
    online = isinstance(args, OnlineMartingaleConfig)
    if not data.dataset_name:
        rows = "questions, builtin:train" if online else "rollouts"
        raise MartingaleError(f"dataset_name is not set. Give a file of {rows}, or a Hub data set.")
    if online and model.ref_model_name_or_path:
        raise MartingaleError("online, the reference is the adapter's base. Drop ref_model_name_or_path.")
    if data.dataset_streaming:
        raise MartingaleError("dataset_streaming is not supported: the reward is fitted on all rows at once.")
    train_rows = _read(data.dataset_name, data.dataset_config, data.dataset_train_split, online)
    eval_rows = None
    if data.eval_dataset_name and args.eval_strategy == "no":
        raise MartingaleError("eval_dataset_name would go unused. Set eval_strategy to epoch or steps.")
    if args.eval_strategy != "no":
        eval_name = data.eval_dataset_name or data.dataset_name
        if data.eval_dataset_name is None and _has_no_splits(eval_name):
            raise MartingaleError(f"{eval_name} is one file, with no test split. Set eval_dataset_name.")
        eval_rows = _read(eval_name, data.dataset_config, data.dataset_test_split, online)

    given: dict[str, Any] = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
    }
    args.model_init_kwargs = {k: v for k, v in given.items() if v is not None} | (
        args.model_init_kwargs or {}
    )
    compute_dtype = models.compute_dtype(args) if model.dtype in (None, "auto") else model.dtype
    # A later round passes the last round's adapter as the model, with the same YAML.
    continues_adapter = models.saved_adapter(model.model_name_or_path, **models.hub_kwargs(args)) is not None
    trainer: Any = OnlineMartingaleTrainer if online else MartingaleTrainer
    with blaming(f"cannot train {model.model_name_or_path} on {data.dataset_name}"):
        return trainer(
            model=model.model_name_or_path,
            args=args,
            train_dataset=train_rows,
            eval_dataset=eval_rows,
            peft_config=None if continues_adapter else get_peft_config(model),
            quantization_config=get_quantization_config(replace(model, dtype=compute_dtype)),
            **{} if online else {"ref_model": model.ref_model_name_or_path},
        )


def _read(name: str, config: str | None, split: str, online: bool) -> list[Record] | list[Question]:
    if config is not None:
        with loading("the data set", name.removeprefix(HUB_PREFIX)):
            rows = load_dataset(name, config, split=split)
        return read_questions(rows) if online else records_from_rows(rows, name)
    return (read_questions if online else read_records)(name, split=None if _has_no_splits(name) else split)


def _has_no_splits(name: str) -> bool:
    return Path(name).is_file() or name.startswith(BUILTIN_PREFIX)
