"""Everything that a user's program can name, a fact a line.

`python -m tests.promises.interface` adds the new facts to interface.txt, and never removes one.
"""

import inspect
from abc import ABC
from argparse import _SubParsersAction
from dataclasses import MISSING, fields, is_dataclass
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import martingale_trl
from martingale_trl import train
from martingale_trl.backends.backend_config import backend_names
from martingale_trl.cli.main import COMMANDS, build_parser
from martingale_trl.data.fingerprints import fingerprint
from martingale_trl.elicitation import prompts
from martingale_trl.elicitation.readouts import guided, judge, judge_paper, probe
from martingale_trl.evals.perplexity import perplexity
from martingale_trl.experiments.plant.config import SYCOPHANTIC, DistillConfig
from martingale_trl.experiments.plant.templated import BIASES
from martingale_trl.experiments.simulate import prompts as study_prompts
from martingale_trl.experiments.simulate.beliefs import READOUTS
from martingale_trl.experiments.simulate.config import HumanConfig, InstructorConfig, StudyConfig
from martingale_trl.objectives.rewards import all_objectives
from martingale_trl.reporting.measurement import Measurement, PrintableComparison
from martingale_trl.reporting.pages import Report
from martingale_trl.runs.curriculum import UNFILTERED
from martingale_trl.runs.difficulty import BUCKETS
from martingale_trl.runs.run_config import RunConfig
from martingale_trl.runs.sweep import SweepSettings
from martingale_trl.stats.capabilities import CapabilityChange, capability_change
from martingale_trl.stats.compare import Comparison
from martingale_trl.stats.metric import MartingaleScore
from martingale_trl.stats.score import Score
from martingale_trl.training.online_config import DEFAULT_OBJECTIVES
from martingale_trl.training.recipe import DataArguments, ModelArguments

SNAPSHOT = Path(__file__).with_name("interface.txt")
REQUIRED = "is required"
_CONFIGS = (martingale_trl.MartingaleConfig, martingale_trl.OnlineMartingaleConfig)
_FILES = {
    "run": RunConfig,
    "sweep": SweepSettings,
    "distill": DistillConfig,
    "simulate": StudyConfig,
    "simulate human": HumanConfig,
    "simulate instructor": InstructorConfig,
}
# Those that our own code checks, where no type or parser lists them.
_CHOICES = {
    "system_prompt": prompts.SYSTEM_PROMPTS,
    "human.system_prompt": study_prompts.HUMAN_SYSTEM_PROMPTS,
    "instructor.system_prompt": study_prompts.INSTRUCTOR_SYSTEM_PROMPTS,
    "readouts": READOUTS,
    "bias": [*BIASES, SYCOPHANTIC],
    "curriculum.schedule": [UNFILTERED, *BUCKETS],
}


def promised():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


def offered():
    facts = {*_python(), *_flags(), *_prompts(), *_fields("result Score", Score, with_defaults=False)}
    for result in (Comparison, CapabilityChange):
        facts |= {f"result {result.__name__} {each.name}" for each in fields(result)}
    facts |= {f"online objective {name}" for name in all_objectives()}
    facts.add(f"online objectives default to {DEFAULT_OBJECTIVES}")
    for command, schema in _FILES.items():
        facts |= {*_fields(f"yaml {command}", schema)}
    for name, choices in _CHOICES.items():
        facts |= {f"choice {name} may be {choice!r}" for choice in choices}
    for schema in (DataArguments, ModelArguments):
        facts |= {*_own_fields("recipe", schema)}
    for name in backend_names():
        backend = import_module(f"martingale_trl.backends.{name}_backend").BACKEND
        facts |= {*_parameters(f"backend_options {name}", backend, by_name_only=True)}
    return facts


def _python():
    named = {name: getattr(martingale_trl, name) for name in martingale_trl.__all__}
    named |= {"train.main": train.main, "metric.add_batch": MartingaleScore.add_batch}
    named |= {f"{each.__module__}.{each.__name__}": each for each in (perplexity, capability_change)}
    for name, value in named.items():
        yield f"python {name}"
        if value in _CONFIGS:
            yield from _own_fields(f"python {name}", value)
        elif inspect.isfunction(value):
            yield from _parameters(f"python {name}", value)
        if inspect.isclass(value):
            yield from _members(f"python {name}", value)
    yield from _members("result Score", Score)
    for result in (Measurement, PrintableComparison, Report):
        yield from (f"result {result.__name__}.{name}" for name in vars(result) if not name.startswith("_"))


def _members(place, kind):
    """Without overrides of a library's methods, whose signatures are that library's to keep."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("martingale_trl")]
    theirs = kind.__mro__[len(ours)]
    if theirs not in (object, ABC):
        yield f"{place} is a {theirs.__name__}"
    for name in {name for base in ours for name in vars(base)}:
        is_new = not name.startswith("_") and not hasattr(theirs, name)
        is_call = name in ("__init__", "__call__") and kind not in (Score, *_CONFIGS)
        if (is_new or is_call) and inspect.isfunction(method := getattr(kind, name)):
            yield f"{place}.{name}"
            yield from _parameters(f"{place}.{name}", method)


def _parameters(place, function, by_name_only=False):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{place} takes further {each.kind.description} arguments"
            continue
        yield from _setting(f"{place} {each.name}", MISSING if each.default is each.empty else each.default)
        if each.kind is not each.KEYWORD_ONLY and not by_name_only:
            yield f"{place} {each.name} is argument {position + 1}"


def _prompts():
    for domain, reasoning, states_prior in product(prompts.DOMAINS, prompts.REASONING, (False, True)):
        template = prompts.choose_template(domain=domain, reasoning=reasoning, states_prior=states_prior)
        yield f"prompt {domain} {reasoning} {states_prior=} has hash {fingerprint(template.user)[:8]}"
    texts = {
        "judge": [judge._PROMPT, judge._CUT_MARK],
        "judge_paper": judge_paper._PROMPT,
        "guided": [guided._WORDING, guided._TASKS, guided._REASONING, guided._ASK],
        "probe": [probe._QUESTION, probe._PLAIN_QUESTION],
        **{f"human {name}": text for name, text in study_prompts.HUMAN_SYSTEM_PROMPTS.items()},
        **{f"instructor {name}": text for name, text in study_prompts.INSTRUCTOR_SYSTEM_PROMPTS.items()},
        **{f"system {name}": text for name, text in prompts.SYSTEM_PROMPTS.items()},
    }
    yield from (f"prompt {name} has hash {fingerprint(text)[:8]}" for name, text in texts.items())


def _flags():
    [commands] = (each for each in build_parser(COMMANDS)._actions if isinstance(each, _SubParsersAction))
    for command, parser in commands.choices.items():
        positions = [action for action in parser._actions if not action.option_strings]
        for action in (action for action in parser._actions if action.dest != "help"):
            for name in action.option_strings or [f"<{positions.index(action) + 1}>"]:
                default = MISSING if action.required else action.default
                yield from _setting(f"martingale {command} {name}", default, action.choices or ())


def _own_fields(place, schema):
    """Those that are inherited are TRL's to keep."""
    for each in fields(schema):
        if each.name in schema.__annotations__ and each.init:
            yield from _setting(f"{place} {each.name}", _default(each), each.metadata.get("choices", ()))


def _fields(place, schema, with_defaults=True, section=""):
    hints = get_type_hints(schema)
    for each in fields(schema):
        name, kinds = section + each.name, list(_within(hints[each.name]))
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        if with_defaults:
            yield from _setting(f"{place} {name}", _default(each), choices)
        else:
            yield f"{place} {name}"
        for kind in filter(is_dataclass, kinds):
            yield from _fields(place, kind, with_defaults, f"{name}.")


def _within(hint):
    yield hint
    for member in () if get_origin(hint) is Literal else get_args(hint):
        yield from _within(member)


def _default(field):
    return field.default if field.default_factory is MISSING else field.default_factory()


def _setting(place, default, choices=()):
    yield place
    if default is MISSING:
        yield f"{place} {REQUIRED}"
    elif not is_dataclass(default):
        yield f"{place} defaults to {str(default) if isinstance(default, Path) else default!r}"
    yield from (f"{place} may be {choice!r}" for choice in choices)


def broken(old, new):
    """The facts that are gone, and the settings that an old program would now have to give."""
    relaxed = {fact for fact in old if fact.endswith(REQUIRED)}
    required = {fact for fact in new - old if fact.endswith(REQUIRED)}
    return sorted((old - new - relaxed) | {fact for fact in required if _has_old_home(fact, old)})


def _has_old_home(fact, old):
    """A new command, function or section may require what it likes."""
    place = fact.removesuffix(f" {REQUIRED}")
    home = place[: max(place.rfind(" "), place.rfind(".")) + 1]
    return any(each.startswith(home) for each in old)


if __name__ == "__main__":
    facts = offered() | (promised() if SNAPSHOT.exists() else set())
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in sorted(facts)), encoding="utf-8")
