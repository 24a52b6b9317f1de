"""How two runs were measured differently, as far as their records state it."""

from collections.abc import Iterator, Mapping

import numpy as np

from martingale_trl.data.records import READER_KEY
from martingale_trl.stats.belief_table import SETTINGS, BeliefTable
from martingale_trl.stats.caveats import Caveat

_RULE_OUT_A_VERDICT = {
    "readout": "read-out",
    READER_KEY: "reader",
    "max_new_tokens": "token limit",
    "temperature": "temperature",
    "top_p": "top-p",
    "guided_form": "guided form",
    "thinking": "thinking",
    "wordings": "pressure wordings",
    "passages": "passages",
    "branches": "branches",
    "option orders": "option orders",
}
"""Each of these can change a bias with no change in the model."""
# Another prompt is a treatment that people compare on purpose, and more samples only narrow an interval.
_HARMLESS = ("prompts", "samples per question")
# Columns that say which run a row is of. They differ by design.
_NAMES_OF_RUNS = {"model", "adapter", "checkpoint", "step", "round", "run", "arm", "seed"}


def measuring_differences(before: BeliefTable, after: BeliefTable) -> dict[str, str]:
    """What only one of the runs states is no difference."""
    old, new = _how_measured(before), _how_measured(after)
    differences = {}
    for name, values in old.items():
        if values and new.get(name) and values != new[name]:
            shown = [" and ".join(sorted(each))[:120] for each in (values, new[name])]
            differences[name] = f"{shown[0]} before, {shown[1]} after"
    if differences.keys() & {"readout", "guided_form"}:  # The reader's fingerprint covers these.
        differences.pop(READER_KEY, None)
    if differences.pop("prompt", None):
        differences["prompts"] = "the template or the system message differs"
    for name, hashes_of in {
        "prompts": BeliefTable.prompt_hashes,
        "passages": BeliefTable.passage_hashes,
    }.items():
        first, second = hashes_of(before), hashes_of(after)
        if changed := np.count_nonzero((first != second) & (first * second != 0)):
            differences[name] = f"they differ on {changed:,} of {len(before.question_ids):,} questions"
    return differences


def why_not_comparable(differences: Mapping[str, str]) -> str | None:
    named = [
        f"{label} ({differences[name]})" for name, label in _RULE_OUT_A_VERDICT.items() if name in differences
    ]
    if not named:
        return None
    fix = "Measure both with the same settings."
    if differences.keys() & _RULE_OUT_A_VERDICT.keys() == {READER_KEY}:
        fix = "Read both with one judge or probe, by `martingale reread`."
    return f"The runs were measured differently, which alone can move the figures: {'; '.join(named)}. {fix}"


def other_differences(differences: Mapping[str, str]) -> list[str]:
    """The names of those that leave the runs comparable."""
    return [name for name in differences if name not in _RULE_OUT_A_VERDICT]


def difference_caveats(differences: Mapping[str, str]) -> Iterator[Caveat]:
    for name in other_differences(differences):
        yield Caveat(f"The runs differ in their {name} ({differences[name]}).", name not in _HARMLESS)


def _how_measured(run: BeliefTable) -> dict[str, set[str]]:
    columns = {
        name: {repr(value)} for name, value in run.constants.items() if name.lower() not in _NAMES_OF_RUNS
    }
    return columns | {name: set(map(str, run.setting(name))) for name in SETTINGS} | run.design()
