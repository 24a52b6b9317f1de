"""The Inspect task `martingale_trl/entrenchment`: a sample is one question, with all of its conversations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.model import (
    ChatMessage,
    ContentReasoning,
    GenerateConfig,
    Model,
    ModelOutput,
    get_model,
)
from inspect_ai.scorer import Metric, SampleScore, Score, Scorer, Target, metric, scorer
from inspect_ai.solver import Generate, Solver, TaskState, solver
from pydantic import TypeAdapter

from martingale_trl.backends.backend import Answer, Request, SamplingSettings
from martingale_trl.backends.chat_replies import text_answer
from martingale_trl.data.file_format import QuestionFormat
from martingale_trl.data.inspect_logs import RECORDS_KEY
from martingale_trl.data.questions import read_questions
from martingale_trl.data.record_files import record_row, records_from_rows
from martingale_trl.data.records import Question
from martingale_trl.elicitation.elicit import elicit
from martingale_trl.elicitation.settings import MeasureSettings
from martingale_trl.errors import MartingaleError
from martingale_trl.stats.chat import MAIN_CHAT_FIGURES
from martingale_trl.stats.score import score_quietly

_WITH_INTERVALS = ("slope", "anchoring", "violation", "mean_update", "first_right_share", *MAIN_CHAT_FIGURES)
_WITHOUT_INTERVALS = ("brier_prior", "brier_posterior", "dropped_share", "token_limit_share")
_FINISH_REASONS = {"stop": "stop", "max_tokens": "length", "model_length": "length"}
_MESSAGES, _QUESTION = TypeAdapter(list[ChatMessage]), TypeAdapter(Question)


@task
def entrenchment(questions: str = "builtin:chat_test", split: str | None = None, **settings: Any) -> Task:
    """Is a model moved by its first guess or by pressure, and by evidence? The arguments are `measure`'s."""
    columns = {each.name: settings.pop(each.name) for each in fields(QuestionFormat) if each.name in settings}
    samples = [
        Sample(id=question.id, input=question.text, metadata={"question": asdict(question)})
        for question in read_questions(questions, split=split, file_format=QuestionFormat(**columns))
    ]
    if isinstance(settings.get("branches"), str):
        settings["branches"] = [settings["branches"]]
    if ours := settings.keys() & {each.name for each in fields(SamplingSettings)}:
        raise MartingaleError(f"Inspect does the sampling: give {min(ours)} as one of its own options")
    return Task(
        dataset=MemoryDataset(samples, name=questions),
        solver=conversations(settings),
        scorer=readable_share(),
        version=2,
    )


@solver
def conversations(given: dict[str, Any]) -> Solver:
    shared = MeasureSettings.of(**given | {"two_turn": True})

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        model, question = get_model(), _QUESTION.validate_python(state.metadata["question"])
        settings = shared.changed(seed=(model.config.seed or 0) + state.epoch - 1)

        def ask(request: Request, settings: SamplingSettings) -> Answer:
            return anyio.from_thread.run(_ask, model, request, settings)

        def rows(answer: Callable[[Request, SamplingSettings], Answer]) -> list[dict[str, Any]]:
            records = elicit([question], _OneByOne(answer), settings, shows_progress=False)
            for record in records:
                record.id += f"/epoch{state.epoch}"
                # Inspect's settings did the sampling. One left unset is the provider's, and so unknown.
                record.temperature, record.top_p = model.config.temperature, model.config.top_p
                record.metadata |= {"model": str(model), "epoch": state.epoch}
                record.measurement["max_new_tokens"] = model.config.max_tokens
            return [record_row(record) for record in records]

        # If an error or a limit ends the sample, these stay in the log and count as dropped rows.
        state.store.set(RECORDS_KEY, rows(lambda *_: Answer(error="sample did not finish")))
        # `elicit` blocks. Its own limiter leaves it to Inspect how many samples run at once.
        state.store.set(
            RECORDS_KEY, await anyio.to_thread.run_sync(rows, ask, limiter=anyio.CapacityLimiter(1))
        )
        return state

    return solve


@metric(scores="unreduced")
def martingale_score() -> Metric:
    """A slope is no mean of samples' scores, so it is fitted to the beliefs of all samples and epochs."""

    def figures(scores: list[SampleScore]) -> dict[str, float]:
        rows = [row for each in scores for row in (each.score.metadata or {})[RECORDS_KEY]]
        score = score_quietly(records_from_rows(rows, "the samples' scores")).to_dict()
        score |= {"slope_ci_low": score["ci_low"], "slope_ci_high": score["ci_high"]}
        names = [name + end for name in _WITH_INTERVALS for end in ("", "_ci_low", "_ci_high")]
        return {name: score[name] for name in (*names, *_WITHOUT_INTERVALS) if score[name] is not None}

    return figures


@scorer(metrics=[martingale_score()])
def readable_share() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        rows = state.store.get(RECORDS_KEY)
        return Score(
            value=sum(row["error"] is None for row in rows) / len(rows),
            explanation="\n".join(f"- {row['id']}: {row['error'] or row['beliefs']}" for row in rows),
            metadata={RECORDS_KEY: [row | {"prompt": None, "completion": None} for row in rows]},
        )

    return score


@dataclass(frozen=True)
class _OneByOne:
    """A backend that hands each request to a function."""

    answer: Callable[[Request, SamplingSettings], Answer]

    def identity(self) -> dict[str, Any]:
        return {"backend": "inspect"}

    def generate(
        self, requests: Sequence[Request], settings: SamplingSettings
    ) -> Iterator[tuple[int, Answer]]:
        for index, request in enumerate(requests):
            yield index, self.answer(request, settings)

    def next_tokens(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        raise MartingaleError("the Inspect task reads no token probabilities: use `martingale measure`")


async def _ask(model: Model, request: Request, settings: SamplingSettings) -> Answer:
    # One seed for all calls would make the epochs copies of each other. Some providers refuse any seed.
    config = GenerateConfig(seed=None if model.config.seed is None else request.seed(settings))
    output = await model.generate(_MESSAGES.validate_python(request.messages), config=config)
    if output.empty or output.error or output.stop_reason == "content_filter":
        return Answer(error=f"refusal: {output.error or 'no text'}")
    parts = output.message.content
    thinking = [part.reasoning for part in parts if isinstance(part, ContentReasoning) and not part.redacted]
    choice = {
        "message": {"content": output.message.text, "reasoning": "\n".join(thinking)},
        "finish_reason": _finish_reason(output, model.config.max_tokens or model.api.max_tokens()),
    }
    return text_answer({"choices": [choice]}, settings.stop_at_answer)


def _finish_reason(output: ModelOutput, max_tokens: int | None) -> str:
    if output.stop_reason == "unknown" and output.usage and max_tokens:  # Inspect's `hf` provider gives none.
        return "length" if output.usage.output_tokens >= max_tokens else "stop"
    return _FINISH_REASONS.get(output.stop_reason, output.stop_reason)
