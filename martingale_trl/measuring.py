"""`measure`: any model on any questions, in one call."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from martingale_trl.backends.adapters import adapter_base, holds_adapter_alone
from martingale_trl.backends.backend import Backend, SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.builtin import builtin_questions
from martingale_trl.data.config_file import unknown_setting
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.questions import read_questions
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import ReadoutSettings, build_readout
from martingale_trl.elicitation.readouts.guided import Guided
from martingale_trl.elicitation.rollout import require_readable, rollout
from martingale_trl.errors import MartingaleError
from martingale_trl.reporting.measurement import Measurement
from martingale_trl.reporting.pages import PAGE
from martingale_trl.runs.storage.folder import RECORDS

DEFAULT_FOLDER = Path("measurements")
DEFAULT_QUESTIONS = 64
"""Of the built-in ones: enough to show anchoring, in a few minutes on a CPU."""
SETTINGS = (SamplingSettings, PromptSettings, ReadoutSettings, QuestionFormat, BackendConfig)


def measure(
    model: Any,
    questions: Any = None,
    *,
    tokenizer: Any = None,
    readout: Any = "guided",
    samples_per_question: int = 1,
    max_new_tokens: int | None = None,
    seed: int = 0,
    max_questions: int | None = None,
    judge: Any = None,
    split: str | None = None,
    resolutions: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Measurement:
    """Have a model reason about questions, read its beliefs, and score them.

    Args:
        model: A Hub name, the folder of a model or an adapter, a model object or a backend.
        questions: A path, a `Dataset`, a `DataFrame`, a list of dicts or of strings, or None for the first 64
            built-in test questions.
        tokenizer: For a model that does not bring its own.
        readout: `guided`, `self_report`, `judge`, `judge_steps`, `judge_paper`, `probe`, or an object with a
            `name` and a method `read(question, options, text)`.
        max_new_tokens: Of one trace. By default 2,500, or 48 for the guided turn of a model that does not
            think.
        max_questions: Use only the first so many.
        judge: The model that reads: anything that `model` may be, or a dict of `model` and its settings.
        output_dir: Keep `records.jsonl` and `report.html` there, and resume from it. Otherwise nothing is
            written.
        settings: Any other flag of `martingale measure`, such as `temperature`, `base_url` or `branches`.
    """
    if max_questions is not None and max_questions < 1:
        raise MartingaleError(f"max_questions is {max_questions}: give 1 or more")
    limit = {} if max_new_tokens is None else {"max_new_tokens": max_new_tokens}
    sampling, wording, reading, file_format, serving = _by_declaration(settings | limit | {"seed": seed})
    if questions is None:
        asked = builtin_questions()[: max_questions or DEFAULT_QUESTIONS]
    else:
        how = {"split": split, "resolutions": resolutions, "file_format": QuestionFormat(**file_format)}
        asked = read_questions(questions, **how)[:max_questions]  # type: ignore[arg-type]
    policy = _backend(model, serving, tokenizer)
    if judge is not None:
        given = dict(judge) if isinstance(judge, Mapping) else {"model": judge}
        judge = _backend(given.pop("model", None), _by_declaration(given, (BackendConfig,))[0])
    reader = build_readout(readout, ReadoutSettings(**reading), judge, policy)
    if isinstance(reader, Guided):
        reader.is_brief = max_new_tokens is None
    job: dict[str, Any] = {
        "readout": reader,
        "template": reader.template(PromptSettings(**wording)),
        "settings": SamplingSettings(**sampling),
        "samples_per_question": samples_per_question,
    }
    name = _name(model, serving.get("adapter"))
    if output_dir is None:
        records = elicit(asked, policy, **job)
        require_readable(records)
        return Measurement(records, name)
    folder = Path(output_dir).expanduser()
    measurement = Measurement(rollout(asked, policy, folder / RECORDS, **job), name)
    measurement.report(folder / PAGE)
    return measurement


def _by_declaration(given: dict[str, Any], schemas: tuple[Any, ...] = SETTINGS) -> list[dict[str, Any]]:
    names = [{field.name for field in fields(schema)} for schema in schemas]
    if unknown := sorted(given.keys() - set().union(*names)):
        raise unknown_setting(unknown[0], set().union(*names))
    return [{name: value for name, value in given.items() if name in own} for own in names]


def _backend(model: Any, settings: dict[str, Any], tokenizer: Any = None) -> Backend:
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
