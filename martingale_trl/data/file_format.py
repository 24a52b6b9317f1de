"""What a user can tell the readers about a file. Each field is also a flag, and for questions a YAML key."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from martingale_trl.errors import MartingaleError


def _setting(description: str) -> Any:
    return field(default=None, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    outcome_column: str | None = _setting("the column that says what came true; '' reads no outcomes")
    encoding: str | None = _setting("a text file's encoding, such as cp1251 (default: detected)")

    def __post_init__(self) -> None:
        for name, choices in self.choices().items():
            if getattr(self, name) not in (None, *choices):
                raise MartingaleError(f"{name} is {getattr(self, name)!r}; choose from {', '.join(choices)}")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise MartingaleError(
                f"encoding is {self.encoding!r}; give one such as utf-8 or cp1251"
            ) from None

    def named_columns(self) -> list[str]:
        given = {each.name: getattr(self, each.name) for each in fields(self) if "help" in each.metadata}
        given = {name: value for name, value in given.items() if value and name.endswith("_column")}
        ids = given.pop("id_column").split(",") if "id_column" in given else []
        return [*given.values(), *ids]

    @classmethod
    def choices(cls) -> dict[str, tuple[str, ...]]:
        listed = {
            each.name: get_args(get_args(each.type)[0]) for each in fields(cls) if "help" in each.metadata
        }
        return {name: choices for name, choices in listed.items() if choices}


@dataclass(frozen=True, kw_only=True)
class QuestionFormat(FileFormat):
    question_column: str | None = _setting("the column with the question's text")
    evidence_column: str | None = _setting("the column with passages that bear on the question; '' for none")
    evidence_for_column: str | None = _setting("the column with passages that favour the first option")
    evidence_against_column: str | None = _setting("the column with passages that favour the second option")
    evidence_irrelevant_column: str | None = _setting("the column with passages that favour neither option")
    messages_column: str | None = _setting("the column with an earlier conversation; '' for none")
    answer_coding: Literal["name", "letter", "index_from_0", "index_from_1", "outcome"] | None = _setting(
        "how an answer names one of the options; `outcome` is 1 for the first and 0 for the second "
        "(default: the one way that fits every row)"
    )
    multiple_choice: Literal["draw", "skip"] | None = _setting(
        "ask about a random option of a multiple-choice question, or leave the question out (default: draw)"
    )


@dataclass(frozen=True, kw_only=True)
class BeliefFormat(FileFormat):
    prior_column: str | None = _setting("the column with the first belief")
    posterior_column: str | None = _setting("the column with the last belief")
    belief_column: str | None = _setting("the column with a list of beliefs, or with one belief a turn")
    turn_column: str | None = _setting("with one row a turn, the number or date that orders the turns")
    id_column: str | None = _setting(
        "the column that names the question; with one row a turn, add any that tell its trajectories apart, "
        "as in market,forecaster"
    )
    belief_scale: Literal["probability", "percent"] | None = _setting("0 to 1 (the default), or 0 to 100")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.turn_column and not self.belief_column:
            raise MartingaleError("turn_column needs belief_column, the column with each turn's belief")
        if self.belief_column and (self.prior_column or self.posterior_column):
            raise MartingaleError("give belief_column, or prior_column and posterior_column, but not both")
        if self.prior_column and self.prior_column == self.posterior_column:
            raise MartingaleError("prior_column and posterior_column are the same; name two columns")


class FormatNeeded(MartingaleError):
    """A refusal that other settings may mend. A command shows them as its flags."""

    def __init__(self, cause: str, settings: dict[str, str] | None = None) -> None:
        super().__init__(cause)
        self.settings = settings or {}

    def __str__(self) -> str:
        listed = ", ".join(f"`{name}: {value}`" for name, value in self.settings.items())
        return f"{self.args[0]}. If they fit, these settings read it: {listed}" if listed else self.args[0]
