"""A measurement's settings: one object, which goes whole from a flag, a file or a trainer to `elicit`."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from martingale_trl.backends.backend import SamplingSettings
from martingale_trl.data.config_file import require_counts, unknown_setting
from martingale_trl.elicitation.prompts import PromptSettings
from martingale_trl.elicitation.readouts import ReadoutSettings

_GROUPS = ("sampling", "prompt", "reading")


@dataclass(frozen=True)
class MeasureSettings:
    """A new setting is a field of one of the groups. Its flag, YAML key and argument follow."""

    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    prompt: PromptSettings = field(default_factory=PromptSettings)
    reading: ReadoutSettings = field(default_factory=ReadoutSettings)
    samples_per_question: int = field(default=1, metadata={"help": "rollouts of each question"})

    def __post_init__(self) -> None:
        require_counts(self, "samples_per_question")

    @classmethod
    def of(cls, **flat: Any) -> Self:
        """From settings by their own names, as flags and keyword arguments give them."""
        return cls().changed(**flat)

    def changed(self, **flat: Any) -> Self:
        known = self.flat()
        if unknown := sorted(flat.keys() - known.keys()):
            raise unknown_setting(unknown[0], known)
        groups = {}
        for name in _GROUPS:
            group = getattr(self, name)
            groups[name] = replace(
                group, **{f.name: flat.pop(f.name) for f in fields(group) if f.name in flat}
            )
        return replace(self, **groups, **flat)

    def flat(self) -> dict[str, Any]:
        """Every setting by its own name, as a JSON value."""
        groups = [getattr(self, name) for name in _GROUPS]
        values = {f.name: getattr(group, f.name) for group in groups for f in fields(group)}
        values |= {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _GROUPS}
        values["readout"] = getattr(self.reading.readout, "name", self.reading.readout)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
