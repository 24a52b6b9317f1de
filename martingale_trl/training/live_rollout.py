"""Records from a trainer's weights, whichever backend samples and however many ranks there are."""

import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

from peft import PeftModel
from torch import Tensor

from martingale_trl.backends.adapters import share_with_server
from martingale_trl.backends.backend import Answer, Backend
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.records import Question, Record, count_drops, describe_drops
from martingale_trl.elicitation.elicit import elicit, read_beliefs
from martingale_trl.elicitation.readouts import Unread, build_readout
from martingale_trl.elicitation.readouts.guided import Guided
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.training.models import adapter_off, adapter_off_is_base, save_adapter, training_paused
from martingale_trl.training.sampling_ahead import IdleClock
from martingale_trl.training.sharding import (
    from_each_rank,
    refuse_other_parallelism,
    waiting_group,
    whole_adapter,
    whole_model,
)

Result = TypeVar("Result")
_Work = Callable[[Backend, Sequence[Question]], list[Result]]

_HANDED_OVER = "_adapter-"  # `push_to_hub` skips names with a `_`.


class LiveRollout:
    """Every rank must make the same calls. Each gets all results, or the same error.

    Ranks split the questions when their own model samples. So do groups of `ranks_per_engine` ranks that
    run one vLLM engine together. Any other model is run by rank 0 alone.
    """

    def __init__(
        self,
        trainer: Any,
        policy: dict[str, Any],
        judge: dict[str, Any] | None = None,
        ranks_per_engine: int | None = None,
    ) -> None:
        """Checks all that it can without loading weights or sending a request."""
        refuse_other_parallelism(trainer)
        if "adapter" in policy:
            raise MartingaleError("policy may not name an adapter: it is handed the one being trained")
        self._trainer, self.in_place = trainer, samples_in_place(policy)
        self._ranks_per_copy = 1 if self.in_place else ranks_per_engine
        self._policy_config = _in_place(trainer, policy) if self.in_place else _for_adapter(trainer, policy)
        self._policy: Any = self._policy_config.build()
        self._judge = None if judge is None else backend_config("judge", judge).build()
        self.clock = IdleClock()

    def check(self, questions: Sequence[Question], settings: MeasureSettings) -> None:
        template = build_readout(settings.reading, self._judge, self._policy).template(settings.prompt)
        for question in questions:
            template.messages(question)

    def run(
        self, questions: Sequence[Question], settings: MeasureSettings, is_for_training: bool = False
    ) -> list[Record]:
        """From the current weights, in the questions' order."""

        def sample(policy: Backend, share: Sequence[Question]) -> list[Record]:
            policy = _WithoutOutages(policy) if is_for_training else policy
            return elicit(share, policy, self._sampling_only(settings, is_for_training))

        with self.clock.waiting(), training_paused(self._trainer):
            adapter = None if self.in_place else self._hand_over(whole_adapter(self._trainer))
            try:
                with self.clock.sampling():
                    records = self._shared_out(sample, questions, adapter)
            finally:
                self._remove(adapter)
            return self._read(records, questions, settings)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Within it a server samples what `start` is given, one batch after another. The rest is dropped."""
        self._background, self._has_ended = ThreadPoolExecutor(1), threading.Event()
        try:
            yield
        finally:
            self._has_ended.set()
            self._background.shutdown()

    def start(
        self, questions: Sequence[Question], settings: MeasureSettings, weights: dict[str, Tensor]
    ) -> Callable[[], list[Record]]:
        """Begin to sample for training, with these adapter weights. Call the result for the records."""

        def sample() -> list[Record]:
            try:
                if self._has_ended.is_set():
                    return []
                with self.clock.sampling():
                    policy = _WithoutOutages(self._with_adapter(adapter), self._has_ended)
                    return elicit(questions, policy, sampling, shows_progress=False)
            finally:
                self._remove(adapter)

        def finish() -> list[Record]:
            with self.clock.waiting(), training_paused(self._trainer):
                return self._read(self._on_rank_zero(lambda: job.result()), questions, settings)

        adapter, sampling = self._hand_over(weights), self._sampling_only(settings, is_for_training=True)
        if self._trainer.args.process_index == 0:
            job = self._background.submit(sample)
        return finish

    def with_untrained_model(self, work: _Work[Result], questions: Sequence[Question]) -> list[Result]:
        """With the adapter off. A model that has none is asked as it is, so call this before it trains."""
        model = self._trainer.model
        is_off = (
            self.in_place and isinstance(model, PeftModel) and adapter_off_is_base(model.active_peft_config)
        )
        with training_paused(self._trainer), adapter_off(model) if is_off else nullcontext():
            return self._shared_out(
                lambda policy, share: work(_WithoutOutages(policy), share), questions, None
            )

    def remove_leftovers(self) -> None:
        """The adapters that a killed training had handed over."""
        for folder in Path(self._trainer.args.output_dir).glob(f"{_HANDED_OVER}*"):
            self._remove(folder)

    def _sampling_only(self, settings: MeasureSettings, is_for_training: bool) -> MeasureSettings:
        readout = build_readout(settings.reading, self._judge, self._policy)
        if self._judge is not None:  # It reads later, once the ranks' traces are together.
            return settings.changed(readout=Unread(readout))
        if is_for_training and isinstance(readout, Guided):
            return settings.changed(readout=Guided(settings.reading, is_for_training=True))
        return settings

    def _read(
        self, records: list[Record], questions: Sequence[Question], settings: MeasureSettings
    ) -> list[Record]:
        place = {question.id: place for place, question in enumerate(questions)}
        records.sort(key=lambda record: place[record.question_id])
        if all(record.completion is None for record in records):
            raise MartingaleError(f"the policy wrote no trace: {describe_drops(count_drops(records))}.")
        if self._judge is None:
            return records
        readout = build_readout(settings.reading, self._judge, self._policy)
        return self._on_rank_zero(lambda: read_beliefs(records, readout))

    def _shared_out(
        self, work: _Work[Result], questions: Sequence[Question], adapter: Path | None
    ) -> list[Result]:
        args, size = self._trainer.args, self._ranks_per_copy
        if size is None:
            return self._on_rank_zero(lambda: work(self._with_adapter(adapter), questions))
        if (
            self.in_place and self._trainer.model is not self._policy_config.model
        ):  # `model_init` makes new ones.
            self._policy_config = replace(self._policy_config, model=self._trainer.model)
            self._policy = self._policy_config.build()

        def do_share() -> list[Result]:
            # The ranks of one engine must send it the same requests.
            share = questions[args.process_index // size :: args.world_size // size]
            with nullcontext() if self.in_place else self._policy.awake():
                return work(self._with_adapter(adapter), share) if share else []

        with whole_model(self._trainer) if self.in_place else nullcontext():
            by_rank = from_each_rank(do_share, waiting_group())
        return list(chain.from_iterable(by_rank[::size]))

    def _on_rank_zero(self, work: Callable[[], list[Result]]) -> list[Result]:
        return from_each_rank(work if self._trainer.args.process_index == 0 else list, waiting_group())[0]

    def _hand_over(self, weights: dict[str, Tensor]) -> Path:
        def save() -> list[Path]:
            # A server, or another machine's rank, is likelier to see this folder than /tmp.
            output_dir = Path(self._trainer.args.output_dir).resolve()
            output_dir.mkdir(parents=True, exist_ok=True)
            folder = Path(mkdtemp(prefix=_HANDED_OVER, dir=output_dir))
            if (saved := save_adapter(self._trainer.model, folder, dict(weights))) != folder:
                for file in saved.iterdir():
                    file.replace(folder / file.name)
            # A server that applies a template of its own is checked against this one.
            if isinstance(template := _tokenizer_of(self._trainer).chat_template, str):
                (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
            share_with_server(folder)
            return [folder]

        return self._on_rank_zero(save)[0]

    def _remove(self, adapter: Path | None) -> None:
        if adapter is not None and self._trainer.args.process_index == 0:
            shutil.rmtree(adapter, ignore_errors=True)

    def _with_adapter(self, adapter: Path | None) -> Backend:
        if adapter is None:
            return self._policy
        if hasattr(self._policy, "with_adapter"):  # It keeps its base model loaded.
            return self._policy.with_adapter(adapter)
        return replace(self._policy_config, adapter=str(adapter)).build()


class _WithoutOutages:
    """A backend whose outage is an error. Dropping those rows would make the weights depend on its timing."""

    def __init__(self, backend: Backend, has_ended: threading.Event | None = None) -> None:
        self._backend, self._has_ended = backend, has_ended or threading.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def identity(self) -> dict[str, Any]:
        return self._backend.identity()

    def generate(self, *args: Any) -> Iterator[tuple[int, Answer]]:
        return self._checked(self._backend.generate, *args)

    def next_tokens(self, *args: Any) -> Iterator[tuple[int, Answer]]:
        return self._checked(self._backend.next_tokens, *args)

    def _checked(self, ask: Callable[..., Any], *args: Any) -> Iterator[tuple[int, Answer]]:
        self._require_wanted()
        with closing(ask(*args)) as arriving:
            for index, answer in arriving:
                self._require_wanted()
                if answer.retryable:
                    raise MartingaleError(f"the sampler failed ({answer.error}). Check it, and resume.")
                yield index, answer

    def _require_wanted(self) -> None:
        if self._has_ended.is_set():
            raise MartingaleError("the training has ended")


def samples_in_place(policy: dict[str, Any]) -> bool:
    return not any(policy.get(key) for key in ("backend", "base_url", "model"))


def backend_config(role: str, given: dict[str, Any]) -> BackendConfig:
    known = [field.name for field in fields(BackendConfig)]
    if unknown := [key for key in given if key not in known]:
        raise MartingaleError(f"{role} has no setting {unknown[0]!r}: choose from {', '.join(known)}")
    if given.get("model") in (None, ""):
        raise MartingaleError(f"{role} needs a `model`: a Hub name, a folder, or a server's name for it")
    return BackendConfig(**given)


def _tokenizer_of(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def _in_place(trainer: Any, policy: dict[str, Any]) -> BackendConfig:
    ours = {
        "tokenizer": _tokenizer_of(trainer),
        "chat_template_kwargs": getattr(trainer.args, "chat_template_kwargs", None),
    }
    config = backend_config("policy", policy | {"model": trainer.model})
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
    ours = {
        "model": policy.get("model") or model.config.name_or_path,
        "chat_template_kwargs": policy.get("chat_template_kwargs")
        or getattr(trainer.args, "chat_template_kwargs", None),
    }
    config = backend_config("policy", policy | ours)
    if config.name not in ("transformers", "vllm", "vllm_server"):
        return config
    tokenizer = deepcopy(_tokenizer_of(trainer))  # A tokenizer serves one thread at a time.
    return replace(config, backend_options={"tokenizer": tokenizer} | config.backend_options)
