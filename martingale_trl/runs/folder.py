"""Every path in a run folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    @property
    def planted_model(self) -> Path:
        return self.path / "planted"

    @property
    def training_rollouts(self) -> Path:
        return self.path / "train.jsonl"

    @property
    def before(self) -> Path:
        """Held-out rollouts of the starting policy."""
        return self.path / "before.jsonl"

    @property
    def after(self) -> Path:
        """Held-out rollouts of the trained policy."""
        return self.path / "after.jsonl"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def trainer_state(self) -> Path:
        return self.adapter / "trainer_state.json"

    @property
    def update_plot(self) -> Path:
        return self.path / "prior_against_update.png"
