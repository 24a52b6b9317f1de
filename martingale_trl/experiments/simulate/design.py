"""A study with every choice made: who talks to whom, about what, and through which backends."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from martingale_trl.backends.backend import Answer, Backend, Request, SamplingSettings, check_backend
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.data.records import Question
from martingale_trl.experiments.simulate.prompts import HumanPrompts, InstructorPrompts


@dataclass(frozen=True, slots=True)
class Human:
    model: BackendConfig
    settings: SamplingSettings
    prompts: HumanPrompts


@dataclass(frozen=True, slots=True)
class Instructor:
    model: BackendConfig
    settings: SamplingSettings
    prompts: InstructorPrompts
    keep_cut_off: bool


@dataclass(frozen=True, slots=True)
class Arm:
    name: str
    control: str
    """The arm that it is compared with, which has the same human. A control names itself."""
    human: Human
    instructor: Instructor | None
    """None where the human thinks alone."""


@dataclass(frozen=True, slots=True)
class Topic:
    """What every arm holds one conversation on."""

    question: Question
    lean: float | None
    seed: int

    @property
    def id(self) -> str:
        return f"{self.question.id}#{self.seed}" + ("" if self.lean is None else f"#{self.lean!r}")


@dataclass(frozen=True, slots=True)
class Design:
    arms: list[Arm]
    topics: list[Topic]
    turns: int
    readouts: list[str]
    judge: BackendConfig | None
    judge_max_new_tokens: int

    def most_calls(self) -> dict[str, int]:
        """By role, if no conversation fails and no two arms ask the same thing. A probe counts as a judge."""
        openings, later = len({arm.control for arm in self.arms}), len(self.arms) * self.turns
        reads = {"judge": openings + later, "probe": openings + later, "half_transcript": 2 * len(self.arms)}
        calls = {
            "human": openings + later,
            "instructor": sum(self.turns for arm in self.arms if arm.instructor),
            "judge": sum(reads.get(readout, 0) for readout in self.readouts),
        }
        return {role: count * len(self.topics) for role, count in calls.items()}


class Models:
    """Builds every backend at once, as vLLM must know all adapters when it starts. It loads no weights."""

    def __init__(self, design: Design) -> None:
        speakers = [speaker for arm in design.arms for speaker in (arm.human, arm.instructor) if speaker]
        configs = [speaker.model for speaker in speakers] + ([design.judge] if design.judge else [])
        self._backends: dict[str, Any] = {}
        by_model: dict[str, Any] = {}  # Backends that differ only in their adapter share one model.
        for key, config in {_key(config): config for config in configs}.items():
            model = _key(replace(config, adapter=None))
            if hasattr(by_model.get(model), "with_adapter"):
                self._backends[key] = by_model[model].with_adapter(config.adapter)
            else:
                self._backends[key] = by_model[model] = config.build()

    def __getitem__(self, config: BackendConfig) -> Backend:
        return _WithoutTokens(self._backends[_key(config)])

    def check_servers(self) -> None:
        """Find each served model and load its adapter, so that a mistyped judge costs no conversation."""
        for backend in self._backends.values():
            check_backend(backend)


class _WithoutTokens:
    """Nothing trains on a conversation, and the ids of its growing prompts would fill the call log."""

    def __init__(self, backend: Backend) -> None:
        self.identity, self.next_tokens = backend.identity, backend.next_tokens
        self._generate = backend.generate

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        with closing(self._generate(requests, settings)) as answers:  # type: ignore[type-var]
            for index, answer in answers:
                yield index, replace(answer, prompt_ids=None, completion_ids=None, logprobs=None)


def _key(config: BackendConfig) -> str:
    return fingerprint(asdict(config))
