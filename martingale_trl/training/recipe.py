"""A training recipe: TRL's usual flags and YAML, read into a trainer."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml
from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from martingale_trl.data.record_files import read_records, records_from_rows
from martingale_trl.data.records import Record
from martingale_trl.errors import MartingaleError
from martingale_trl.training import models
from martingale_trl.training.config import MartingaleConfig
from martingale_trl.training.trainer import MartingaleTrainer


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
    training: MartingaleConfig


_SECTIONS = (DataArguments, ModelArguments, MartingaleConfig)


def parse_recipe(argv: Sequence[str] | None = None) -> Recipe:
    """Flags win over the `--config` file."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[-1:] == ["--config"]:
        raise MartingaleError("--config needs a YAML file.")
    with _blaming(f"{argv[argv.index('--config') + 1]} or the flags" if "--config" in argv else "the flags"):
        recipe = Recipe(*TrlParser(_SECTIONS).parse_args_and_config(argv))
    _require_model(recipe.model)
    return recipe


def read_recipe_file(path: str) -> dict[str, Any]:
    """The file's plain values, read as TRL's parser reads them."""
    with _blaming(path):
        values = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
        if not isinstance(values, dict):
            raise ValueError("it must hold `setting: value` lines.")
    values.pop("env", None)
    return values


def recipe_settings(values: Mapping[str, Any], place: str) -> tuple[ModelArguments, Namespace]:
    """With the defaults, but no `MartingaleConfig`, which would insist on the hardware that they name."""
    parser = TrlParser(_SECTIONS)
    with _blaming(place):
        if unknown := parser.set_defaults_with_config(**values)[::2]:
            raise ValueError(f"unknown settings {', '.join(n[2:] for n in unknown)}. Check their spelling.")
        settings = parser.parse_args([])
        model = ModelArguments(**{f.name: getattr(settings, f.name) for f in fields(ModelArguments)})
    _require_model(model)
    return model, settings


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, ImportError, yaml.YAMLError) as error:
        raise MartingaleError(f"{place}: {error}") from None


def _require_model(model: ModelArguments) -> None:
    if not model.model_name_or_path:
        raise MartingaleError("model_name_or_path is not set. Give a model's name or folder.")


def build_trainer(recipe: Recipe) -> MartingaleTrainer:
    data, model, args = recipe.data, recipe.model, recipe.training
    if not data.dataset_name:
        raise MartingaleError("dataset_name is not set. Give a file of rollouts, or a Hub data set.")
    if data.dataset_streaming:
        raise MartingaleError("dataset_streaming is not supported: the reward is fitted on all rows at once.")
    train_rows = _read(data.dataset_name, data.dataset_config, data.dataset_train_split)
    eval_rows = None
    if data.eval_dataset_name and args.eval_strategy == "no":
        raise MartingaleError("eval_dataset_name would go unused. Set eval_strategy to epoch or steps.")
    if args.eval_strategy != "no":
        eval_name = data.eval_dataset_name or data.dataset_name
        if data.eval_dataset_name is None and Path(eval_name).is_file():
            raise MartingaleError(f"{eval_name} is one file, with no test split. Set eval_dataset_name.")
        eval_rows = _read(eval_name, data.dataset_config, data.dataset_test_split)

    given: dict[str, Any] = {
        "revision": model.model_revision,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
    }
    args.model_init_kwargs = {k: v for k, v in given.items() if v is not None} | (
        args.model_init_kwargs or {}
    )
    compute_dtype = (
        model.dtype if model.dtype not in (None, "auto") else "bfloat16" if args.bf16 else "float32"
    )
    # A later round passes the last round's adapter as the model, with the same YAML.
    continues_adapter = models.saved_adapter(model.model_name_or_path, **models.hub_kwargs(args)) is not None
    with _blaming(f"cannot train {model.model_name_or_path} on {data.dataset_name}"):
        return MartingaleTrainer(
            model=model.model_name_or_path,
            args=args,
            train_dataset=train_rows,
            eval_dataset=eval_rows,
            peft_config=None if continues_adapter else get_peft_config(model),
            quantization_config=get_quantization_config(replace(model, dtype=compute_dtype)),
            ref_model=model.ref_model_name_or_path,
        )


def _read(name: str, config: str | None, split: str) -> list[Record]:
    if config is not None:
        return records_from_rows(load_dataset(name, config, split=split), name)
    return read_records(name, split=None if Path(name).is_file() else split)
