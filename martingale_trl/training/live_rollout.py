"""Records from a trainer's current weights, whichever backend samples and however many ranks there are."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from peft import PeftModel

from martingale_trl.backends.adapters import share_with_server
from martingale_trl.backends.backend import Backend
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.records import Question, Record, count_drops, describe_drops
from martingale_trl.elicitation.elicit import elicit, read_beliefs
from martingale_trl.elicitation.readouts import Unread, build_readout
from martingale_trl.elicitation.readouts.guided import Guided
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.training.models import adapter_off, adapter_off_is_base, save_adapter, training_paused
from martingale_trl.training.sharding import (
    from_each_rank,
    refuse_other_parallelism,
    whole_adapter,
    whole_model,
)

Result = TypeVar("Result")
_Work = Callable[[Backend, Sequence[Question]], list[Result]]


class LiveRollout:
    """Ranks split the questions when their own model samples. Any other model is run by rank 0 alone."""

    def __init__(self, trainer: Any, policy: dict[str, Any], judge: dict[str, Any] | None = None) -> None:
        """Checks all that it can without loading weights or sending a request."""
        refuse_other_parallelism(trainer)
        if "adapter" in policy:
            raise MartingaleError("policy may not name an adapter: it is handed the one being trained")
        self._trainer = trainer
        self._in_place = not any(policy.get(key) for key in ("backend", "base_url", "model"))
        self._policy_config = _in_place(trainer, policy) if self._in_place else _for_adapter(trainer, policy)
        self._policy = self._policy_config.build()
        self._judge = None if judge is None else _config("judge", judge).build()

    def check(self, questions: Sequence[Question], settings: MeasureSettings) -> None:
        template = build_readout(settings.reading, self._judge, self._policy).template(settings.prompt)
        for question in questions:
            template.messages(question)

    def run(
        self, questions: Sequence[Question], settings: MeasureSettings, is_for_training: bool = False
    ) -> list[Record]:
        """Every rank must call it. Each gets all records, in the questions' order, or the same error."""
        readout = build_readout(settings.reading, self._judge, self._policy)
        if self._judge is not None:  # It reads later, once the ranks' traces are together.
            settings = settings.changed(readout=Unread(readout))
        elif is_for_training and isinstance(readout, Guided):
            settings = settings.changed(readout=Guided(settings.reading, is_for_training=True))

        def sample(policy: Backend, share: Sequence[Question]) -> list[Record]:
            return elicit(share, policy, settings) if share else []

        with training_paused(self._trainer):
            records = (self._sample_in_place if self._in_place else self._sample_with_adapter)(
                sample, questions
            )
            place = {question.id: place for place, question in enumerate(questions)}
            records.sort(key=lambda record: place[record.question_id])
            if all(record.completion is None for record in records):
                raise MartingaleError(f"the policy wrote no trace: {describe_drops(count_drops(records))}.")
            if self._judge is None:
                return records
            return self._on_rank_zero(lambda: read_beliefs(records, readout))

    def with_untrained_model(self, work: _Work[Result], questions: Sequence[Question]) -> list[Result]:
        """With the adapter off. A model that has none is asked as it is, so call this before it trains."""
        model = self._trainer.model

        def unless_idle(policy: Backend, share: Sequence[Question]) -> list[Result]:
            return work(policy, share) if share else []

        with training_paused(self._trainer):
            if not self._in_place:
                return self._on_rank_zero(lambda: work(self._policy, questions))
            is_off = isinstance(model, PeftModel) and adapter_off_is_base(model.active_peft_config)
            with adapter_off(model) if is_off else nullcontext():
                return self._sample_in_place(unless_idle, questions)

    def _sample_in_place(self, sample: _Work[Result], questions: Sequence[Question]) -> list[Result]:
        args = self._trainer.args
        share = questions[args.process_index :: args.world_size]
        if self._trainer.model is not self._policy_config.model:  # `model_init` makes one at each `train()`
            self._policy_config = replace(self._policy_config, model=self._trainer.model)
            self._policy = self._policy_config.build()
        with whole_model(self._trainer):
            by_rank = from_each_rank(lambda: sample(self._policy, share))
        return list(chain.from_iterable(by_rank))

    def _sample_with_adapter(self, sample: _Work[Record], questions: Sequence[Question]) -> list[Record]:
        def hand_over() -> list[Record]:
            # A server is likelier to see this folder than /tmp, and `push_to_hub` skips names with a `_`.
            output_dir = Path(self._trainer.args.output_dir)
            output_dir.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix="_adapter-", dir=output_dir) as folder:
                adapter = str(save_adapter(self._trainer.model, Path(folder).resolve(), weights))
                share_with_server(adapter)
                if hasattr(self._policy, "with_adapter"):  # It keeps its base model loaded.
                    return sample(self._policy.with_adapter(adapter), questions)
                return sample(replace(self._policy_config, adapter=adapter).build(), questions)

        weights = whole_adapter(self._trainer)
        return self._on_rank_zero(hand_over)

    def _on_rank_zero(self, work: Callable[[], list[Result]]) -> list[Result]:
        return from_each_rank(work if self._trainer.args.process_index == 0 else list)[0]


def _config(role: str, given: dict[str, Any]) -> BackendConfig:
    known = [field.name for field in fields(BackendConfig)]
    if unknown := [key for key in given if key not in known]:
        raise MartingaleError(f"{role} has no setting {unknown[0]!r}: choose from {', '.join(known)}")
    if given.get("model") in (None, ""):
        raise MartingaleError(f"{role} needs a `model`: a Hub name, a folder, or a server's name for it")
    return BackendConfig(**given)


def _in_place(trainer: Any, policy: dict[str, Any]) -> BackendConfig:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    ours = {
        "tokenizer": tokenizer,
        "chat_template_kwargs": getattr(trainer.args, "chat_template_kwargs", None),
    }
    config = _config("policy", policy | {"model": trainer.model})
    return replace(config, backend_options=ours | config.backend_options)


def _for_adapter(trainer: Any, policy: dict[str, Any]) -> BackendConfig:
    model = trainer.model
    if not (
        isinstance(model, PeftModel)
        and len(model.active_adapters) == 1
        and adapter_off_is_base(model.active_peft_config)
    ):
        raise MartingaleError(
            "another backend can be handed only one adapter that leaves its base model unchanged, and this "
            "run trains something else. Take backend, base_url and model out of policy, to sample in place."
        )
    return _config("policy", policy | {"model": policy.get("model") or model.config.name_or_path})
