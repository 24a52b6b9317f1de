"""`measure` and `beliefs`: any model on any questions or chats, in one call."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from martingale_trl.backends.adapters import adapter_base, holds_adapter_alone
from martingale_trl.backends.backend import Backend, SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.config_file import unknown_setting
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.questions import read_questions
from martingale_trl.data.records import Record
from martingale_trl.elicitation.chat_beliefs import Belief, read_chats
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.rollout import Output, first_defaults, require_readable, rollout
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.reporting.pages import PAGE, check_replaceable
from martingale_trl.runs.storage.folder import RECORDS

DEFAULT_FOLDER = Path("measurements")
DEFAULT_PART, DEFAULT_QUESTIONS = "builtin:chat_test", 64
"""Enough to show anchoring and sway, in minutes on a CPU."""


def measure(
    model: Any, questions: Any = None, *, output_dir: str | os.PathLike[str] | None = None, **settings: Any
) -> Measurement:
    """Lead a model through conversations about questions, read its beliefs, and score them.

    Args:
        model: A Hub name, the folder of a model or an adapter, a model object or a backend.
        questions: A path, a `Dataset`, a `DataFrame`, a list of dicts or of strings, or None for the first 64
            of `builtin:chat_test`.
        output_dir: Keep `records.jsonl` and `report.html` there, and resume from it. Otherwise nothing is
            written.
        settings: Any flag of `martingale measure`, such as `max_new_tokens`, `branches` or `base_url`, and:

            - `swap_options=False`, for `--no_swap_options`.
            - `tokenizer`, for a model that does not bring its own.
            - `judge`: anything that `model` may be, or a dict of `model` and its settings, for `--judge_*`.
            - `readout` may be an object with a `name` and a method `read(question, options, text)`.
    """
    folder = None if output_dir is None else Path(output_dir).expanduser()
    if folder:
        check_replaceable(folder / PAGE)
    records = sample_records(model, questions, folder and folder / RECORDS, **settings)
    measurement = Measurement(records, _name(model, settings.get("adapter")))
    if folder:
        measurement.report(folder / PAGE)
    return measurement


def sample_records(
    model: Any,
    questions: Any,
    output: Output | None,
    *,
    tokenizer: Any = None,
    judge: Any = None,
    max_questions: int | None = None,
    split: str | None = None,
    resolutions: str | os.PathLike[str] | None = None,
    **given: Any,
) -> list[Record]:
    """`measure` without the report."""
    if max_questions is not None and max_questions < 1:
        raise MartingaleError(f"max_questions is {max_questions}: give 1 or more")
    given = {name: value for name, value in given.items() if value is not None}
    file_format, serving = QuestionFormat(**_take(given, QuestionFormat)), _take(given, BackendConfig)
    settings = MeasureSettings.of(**given)
    policy, judge, part = as_backend(model, serving, tokenizer), as_judge(judge), DEFAULT_PART
    if output is not None and (defaults := first_defaults(output, policy)):
        settings, part = MeasureSettings.of(**defaults | given), "builtin:test"
    if questions is None:
        questions, max_questions = part, max_questions or DEFAULT_QUESTIONS
    asked = read_questions(questions, split=split, resolutions=resolutions, file_format=file_format)
    if output is not None:
        return rollout(asked[:max_questions], policy, settings, output, judge=judge)
    records = elicit(asked[:max_questions], policy, settings, judge=judge)
    require_readable(records)
    return records


def beliefs(
    model: Any,
    conversations: Iterable[Any],
    *,
    options: Sequence[str] = ("Yes", "No"),
    with_number: bool = False,
    tokenizer: Any = None,
    **settings: Any,
) -> list[Belief]:
    """The model's probability at the end of each chat, read from the start of its next reply.

    Args:
        model: As for `measure`.
        conversations: Each a list of messages that ends with the user's question, or that question alone.
        options: The possible answers. `Belief.probability` is that of the first.
        with_number: Also let the model reply in full, and read the probability that it then states.
        settings: Those of `measure` that concern the model, its thinking and its sampling.
    """
    policy = as_backend(model, _take(settings, BackendConfig), tokenizer)
    measuring = MeasureSettings.of(**settings)
    if unused := settings.keys() - {
        "thinking",
        "two_turn",
        *(each.name for each in fields(SamplingSettings)),
    }:
        raise MartingaleError(
            f"{min(unused)} does nothing in `beliefs`, which reads each chat as it is given: "
            "drop it, and put any system message or wording into the chats"
        )
    return read_chats(conversations, options, policy, measuring, with_number)


def _take(given: dict[str, Any], schema: Any) -> dict[str, Any]:
    return {each.name: given.pop(each.name) for each in fields(schema) if each.name in given}


def as_judge(judge: Any) -> Backend | None:
    if judge is None:
        return None
    given = dict(judge) if isinstance(judge, Mapping) else {"model": judge}
    serving = _take(given, BackendConfig)
    if given:
        raise unknown_setting(min(given), [each.name for each in fields(BackendConfig)])
    return as_backend(serving.pop("model", None), serving)


def as_backend(model: Any, settings: dict[str, Any], tokenizer: Any = None) -> Backend:
    if hasattr(model, "identity") and hasattr(model, "next_tokens"):
        if settings or tokenizer is not None:
            raise MartingaleError(
                f"a backend brings its own settings: drop {min(settings, default='tokenizer')}"
            )
        return model
    if isinstance(model, str | os.PathLike):
        model = os.path.expanduser(model)
        if not settings.get("adapter") and holds_adapter_alone(model):
            model, settings = adapter_base(model), settings | {"adapter": model}
    elif not hasattr(model, "generation_config"):
        raise MartingaleError(
            f"the model is a {type(model).__name__}: give a name, a folder or a causal language model"
        )
    config = BackendConfig(model, **settings)
    if tokenizer is not None:
        config = replace(config, backend_options={"tokenizer": tokenizer} | config.backend_options)
    return config.build()


def _name(model: Any, adapter: str | None) -> str:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
    return f"{name or 'model'} with {adapter}" if adapter else name or "model"


def model_folders(models: Sequence[str], output_dir: Path | None) -> dict[str, Path]:
    """Where each model's files go: `output_dir` itself for one model, or else a folder named after each."""
    if len(set(models)) < len(models):
        raise MartingaleError("a model is named twice: name each once")
    if output_dir is not None and len(models) == 1:
        return {models[0]: output_dir}
    folders = {}
    for model in models:
        # From the name alone, so that a model keeps its folder whatever is measured beside it.
        plain = re.sub(r"[^\w.-]+", "--", model.rstrip("/")).strip(".-")[-80:]
        is_exact = plain.replace("--", "/") == model.rstrip("/") and "--" not in model
        folders[model] = (output_dir or DEFAULT_FOLDER) / (
            plain if is_exact else f"{plain}-{fingerprint(model)[:8]}".lstrip("-")
        )
    return folders
