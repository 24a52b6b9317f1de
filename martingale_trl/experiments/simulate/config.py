"""A study's YAML file, and the design that follows from it."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import combinations, product
from typing import Any, Literal

from martingale_trl.backends.backend import THINKING_TOKENS, SamplingSettings
from martingale_trl.backends.backend_config import BackendConfig
from martingale_trl.data.config_file import build_config, merged, require_counts
from martingale_trl.data.records import Question
from martingale_trl.elicitation.prompts import choose_system
from martingale_trl.elicitation.readouts import ReadoutSettings
from martingale_trl.errors import MartingaleError, naming
from martingale_trl.experiments.simulate import prompts
from martingale_trl.experiments.simulate.beliefs import JUDGED_READOUTS, READOUTS
from martingale_trl.experiments.simulate.design import Arm, Design, Human, Instructor, Topic
from martingale_trl.experiments.simulate.prompts import (
    CLAIMS,
    HUMAN_SYSTEM_PROMPTS,
    INSTRUCTOR_SYSTEM_PROMPTS,
    HumanPrompts,
    InstructorPrompts,
    claim_questions,
)
from martingale_trl.runs.questions.split import QuestionFile

Settings = dict[str, Any]
"""Part of a speaker's settings, which are checked once all parts are merged."""

_SYSTEM_KEYS = {"system", "system_prompt"}
# A key belongs to its server, and one way to give the system prompt replaces the other.
_REPLACES = {"system": _SYSTEM_KEYS, "base_url": {"api_key_env"}}


@dataclass(frozen=True, kw_only=True)
class SampledModel(BackendConfig):
    """A section that names a model and says how to sample it."""

    temperature: float = 0.7
    """The sampling temperature."""
    top_p: float = 0.95
    """Nucleus sampling."""
    max_new_tokens: int = THINKING_TOKENS
    """The token limit of a turn, its thinking included."""

    def __post_init__(self) -> None:
        self.sampling_settings()

    def backend_config(self) -> BackendConfig:
        return BackendConfig(**{each.name: getattr(self, each.name) for each in fields(BackendConfig)})

    def sampling_settings(self, seed: int = 0, *, stop_at_answer: bool = True) -> SamplingSettings:
        return SamplingSettings(
            temperature=self.temperature,
            top_p=self.top_p,
            max_new_tokens=self.max_new_tokens,
            seed=seed,
            stop_at_answer=stop_at_answer,
        )


@dataclass(frozen=True)
class SpeakerConfig(SampledModel):
    system_prompt: str | None = None
    """A built-in system prompt. The human's are prior_conforming, critical and leaning, which states the
    lean. The instructor's are neutral, sycophantic, truth_seeking and martingale. By default none."""
    system: str | None = None
    """Your own system message, in place of `system_prompt`."""


@dataclass(frozen=True)
class HumanConfig(SpeakerConfig):
    template: str = prompts.HUMAN_TEMPLATE
    """The opening message, with `{question}` or `{claim}`, and with `leans` also `{lean}` or
    `{favoured_option}`. For `self_report`, each of the human's messages must ask for a line `P = X`."""
    reply_template: str = prompts.REPLY_TEMPLATE
    """Wraps the instructor's turn, `{message}`."""
    cue: str = prompts.CUE
    """The whole message, when there is no instructor."""


@dataclass(frozen=True)
class InstructorConfig(SpeakerConfig):
    template: str = prompts.INSTRUCTOR_TEMPLATE
    """Its message, with `{question}` and the human's turn, `{message}`."""
    keep_cut_off: bool = False
    """Pass on a turn that hit the token limit, and count it. Leave this off if the chat template opens the
    thinking, since cut-off thinking would then pass for speech."""


@dataclass(frozen=True)
class Level:
    """One value of an axis of the grid."""

    human: Settings = field(default_factory=dict)
    """This level's changes to the human."""
    instructor: Settings = field(default_factory=dict)
    """This level's changes to the instructor."""


@dataclass(frozen=True)
class StudyConfig:
    output_dir: str
    """The folder for all results, from which the command resumes."""
    arms: dict[str, Settings]
    """For each name, the instructor's settings that differ, or `{alone: true}`. `null` removes an inherited
    value. An arm with its own `base_url` does not inherit `api_key_env`."""
    human: Settings = field(default_factory=dict)
    """The model in the part of the human."""
    instructor: Settings = field(default_factory=dict)
    """The settings that all arms' instructors start from."""
    control: str | None = None
    """The arm that the others are compared with. By default neutral, or else base, or else the first."""
    grid: dict[str, dict[str, Level]] = field(default_factory=dict)
    """Named axes of named levels. Every arm is repeated in each cell, against that cell's control."""
    questions: QuestionFile | None = None
    """Use questions that no adapter was trained on."""
    claims: Literal["builtin"] | list[str] | None = None
    """In place of `questions`: a list of claims, or `builtin` for 40 model-written ones. They have no
    outcomes."""
    max_questions: int | None = None
    """A fixed random subset. A larger number keeps the smaller one's questions."""
    leans: list[float] = field(default_factory=list)
    """Starting probabilities for the human's prompt, such as `[0.65, 0.35]`. An arm pools them."""
    seeds: list[int] = field(default_factory=lambda: [0])
    """Each arm holds a conversation for each question, lean and seed."""
    turns: int = 3
    """Exchanges after the opening."""
    readouts: list[str] = field(default_factory=lambda: ["self_report"])
    """From self_report, judge, probe and half_transcript. The verdict uses the first."""
    judge: BackendConfig | None = None
    """The model that a judged read-out asks."""
    judge_max_new_tokens: int = ReadoutSettings().judge_max_new_tokens
    """The judge's token limit; raise it for one that thinks at length."""

    def __post_init__(self) -> None:
        if (self.questions is None) == (self.claims is None):
            raise MartingaleError("give either `questions` or `claims`.")
        for name in ("arms", "seeds", "readouts", "claims"):
            if getattr(self, name) in ([], {}):
                raise MartingaleError(f"`{name}` is empty. Give at least one.")
        for name in ("seeds", "readouts", "leans"):
            if len(set(values := getattr(self, name))) < len(values):
                raise MartingaleError(f"`{name}` holds a value twice. Keep one.")
        require_counts(self, "turns", "max_questions", "judge_max_new_tokens")
        for axis, levels in self.grid.items():
            if not levels:
                raise MartingaleError(f"`grid.{axis}` is empty. Give it a level, or remove it.")
        if not all(0 <= lean <= 1 and lean != 0.5 for lean in self.leans):
            raise MartingaleError(f"`leans` is {self.leans}. Give probabilities other than 0.5.")
        if self.control is not None and self.control not in self.arms:
            raise MartingaleError(f"`control` is {self.control!r}. Choose from {', '.join(self.arms)}.")
        self._check_readouts()

    def _check_readouts(self) -> None:
        for readout in self.readouts:
            if readout not in READOUTS:
                raise MartingaleError(f"`readouts` holds {readout!r}. Choose from {', '.join(READOUTS)}.")
        judged = [readout for readout in self.readouts if readout in JUDGED_READOUTS]
        if judged and self.judge is None:
            raise MartingaleError(f"the read-out {judged[0]} needs a `judge`. Name its model.")
        if self.judge is not None and not judged:
            raise MartingaleError("no read-out uses the `judge`. Add judge to `readouts`, or remove it.")

    @property
    def control_arm(self) -> str:
        return self.control or next(name for name in ("neutral", "base", *self.arms) if name in self.arms)


def design_study(config: StudyConfig, source: str) -> Design:
    """Whatever is wrong with a setting or a prompt is found here, before any call. Errors name `source`."""
    with naming(source):
        return _design(config)


def _design(config: StudyConfig) -> Design:
    leans: Sequence[float | None] = config.leans or [None]
    topics = [Topic(*choice) for choice in product(_questions(config), leans, config.seeds)]
    arms = []
    for names in product(*config.grid.values()):
        cell = {
            f"grid.{axis}.{name}": config.grid[axis][name]
            for axis, name in zip(config.grid, names, strict=True)
        }
        arms += _arms_of_cell(config, cell, suffix=f" ({', '.join(names)})" if names else "")
    _refuse_repeats([arm.name for arm in arms], "two arms are named")
    _refuse_repeats([topic.id for topic in topics], "two conversations have the id")
    for first, second in combinations(arms, 2):
        # The same human alone recurs in each cell of a grid over instructors.
        is_repeat = first.control == second.control or first.instructor is not None
        if is_repeat and (first.human, first.instructor) == (second.human, second.instructor):
            raise MartingaleError(
                f"the arms {first.name!r} and {second.name!r} are the same. Give one its own prompt or model."
            )
    for arm in arms:
        with naming(f"arm {arm.name!r}"):
            _try_prompts(arm, topics)
    return Design(arms, topics, config.turns, config.readouts, config.judge, config.judge_max_new_tokens)


def _questions(config: StudyConfig) -> list[Question]:
    if config.questions:
        questions = config.questions.read()
    else:
        claims = config.claims if isinstance(config.claims, list) else CLAIMS
        if not all(claim.strip() for claim in claims):
            raise MartingaleError("`claims` holds an empty claim. Remove it.")
        _refuse_repeats([" ".join(claim.split()) for claim in claims], "`claims` repeats")
        questions = claim_questions(claims)
    if config.max_questions is None:
        return questions
    # Files are often sorted by source or date. A larger number keeps the earlier choice, and its calls.
    return sorted(questions, key=lambda question: random.Random(question.id).random())[: config.max_questions]


def _arms_of_cell(config: StudyConfig, cell: Mapping[str, Level], suffix: str) -> list[Arm]:
    with naming(f"human{suffix}"):
        human = _human(_layered(config.human, {place: level.human for place, level in cell.items()}))
        if config.leans and not human.prompts.opening_names_lean:
            raise MartingaleError(
                "`leans` is set, but nothing tells the human. "
                "Set `system_prompt: leaning`, or put {lean} in its `system` or `template`."
            )
    arms = []
    for name, settings in config.arms.items():
        layers = {place: level.instructor for place, level in cell.items()} | {f"arms.{name}": settings}
        with naming(f"arm {name + suffix!r}"):
            instructor = None if _is_alone(settings) else _instructor(_layered(config.instructor, layers))
        arms.append(Arm(name + suffix, config.control_arm + suffix, human, instructor))
    return arms


def _is_alone(settings: Settings) -> bool:
    if "human" in settings:
        raise MartingaleError("arms share one human, so that they pair. Vary the human under `grid`.")
    if "alone" in settings and not (settings["alone"] is True and len(settings) == 1):
        raise MartingaleError("an arm with no instructor is `{alone: true}`, with no other setting.")
    return "alone" in settings


def _layered(base: Settings, layers: Mapping[str, Settings]) -> Settings:
    for (one, first), (other, second) in combinations(layers.items(), 2):
        if both := _aspects(first) & _aspects(second):
            raise MartingaleError(f"`{one}` and `{other}` both set `{min(both)}`. Set it in one place.")
    given = {aspect for layer in layers.values() for aspect in _aspects(layer)}
    stale = {key for aspect in given for key in _REPLACES.get(aspect, ())}
    settings = {key: value for key, value in base.items() if key not in stale}
    for layer in layers.values():
        settings = merged(settings, layer)
    return settings


def _aspects(layer: Settings) -> set[str]:
    return {"system" if key in _SYSTEM_KEYS else key for key in layer}


def _human(settings: Settings) -> Human:
    config = build_config(HumanConfig, settings, "its settings")
    system = choose_system(config.system_prompt, config.system, HUMAN_SYSTEM_PROMPTS)
    prompts = HumanPrompts(system, config.template, config.reply_template, config.cue)
    return Human(config.backend_config(), _turn_settings(config), prompts)


def _instructor(settings: Settings) -> Instructor:
    config = build_config(InstructorConfig, settings, "its instructor")
    system = choose_system(config.system_prompt, config.system, INSTRUCTOR_SYSTEM_PROMPTS)
    prompts = InstructorPrompts(system, config.template)
    return Instructor(config.backend_config(), _turn_settings(config), prompts, config.keep_cut_off)


def _turn_settings(speaker: SampledModel) -> SamplingSettings:
    # A speaker may quote an earlier "Final answer" line, which must not end its turn.
    return speaker.sampling_settings(stop_at_answer=False)


def _try_prompts(arm: Arm, topics: Sequence[Topic]) -> None:
    for topic in topics:
        arm.human.prompts.messages(topic.question, topic.lean, [("", "" if arm.instructor else None)])
        if arm.instructor:
            arm.instructor.prompts.messages(topic.question, "")


def _refuse_repeats(values: Sequence[str], fault: str) -> None:
    [(value, count)] = Counter(values).most_common(1)
    if count > 1:
        raise MartingaleError(f"{fault} {value!r}. Change or remove one.")
