"""The options that commands share, and their types. Flags, job specs and the Python API are three ways to fill them.

They live apart from the workflows so that `--help` and a usage error never wait for heavy imports.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from privray.methods import DEFAULT_ENCODER, PRIVDPO, Method, Settings, Votes
from privray.runtime.errors import InputError


@dataclass(frozen=True)
class AlsoTakes:
    """Marks a type that a validator converts, so that the Python function's signature allows it."""

    kind: Any


def as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_flag_text(value: Any) -> Any:
    return ",".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else value


Location = Annotated[str, BeforeValidator(as_text), AlsoTakes(os.PathLike[str]), Field(min_length=1)]
Locations = Annotated[list[Location], BeforeValidator(as_list), Field(min_length=1)]
Words = Annotated[list[str], BeforeValidator(as_list)]
Mapping = Annotated[str, BeforeValidator(_as_flag_text), AlsoTakes(dict[str, Any])]
Column = Annotated[str | None, BeforeValidator(lambda name: name or None)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]

# Outside these, a vote is as good as a coin or as good as public, and float64 loses the difference.
MIN_EPSILON, MAX_EPSILON = 1e-6, 100.0
# The accountant's own rounding is about 1e-13.
MIN_DELTA = 1e-10


# In place of a column's name, this says that the data has no such column.
NO_COLUMN = "none"

# These change where or how fast a job goes, not what it computes, so they may differ when it is resumed.
FREE_ON_RESUME = frozenset(
    [
        "workers",
        "row_tokens",
        "activation_checkpointing",
        "checkpoint_every",
        "parallel",
        "min_actors",
        "max_actors",
        "tensor_parallel",
        "engine",
        "report_to",
        "ledger",
        "resume",
        "fresh_coins",
        "allow_shared_prompts",
        "dry_run",
    ]
)


def _split(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    parts = (item.split(",") if isinstance(item, str) else [item] for item in items)
    return [part.strip() if isinstance(part, str) else part for own in parts for part in own if part != ""]


COMMAS, ONCE = BeforeValidator(_split), AfterValidator(lambda items: list(dict.fromkeys(items)))


def _as_template(value: Any) -> Any:
    """The text itself, so that `config.yaml` repeats the run without the file."""
    if not isinstance(value := os.fspath(value) if isinstance(value, os.PathLike) else value, str) or "{{" in value:
        return value
    try:
        text = Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError):
        raise ValueError(f"{value} is not a readable UTF-8 file") from None
    if "{{" not in text:
        raise ValueError(f"{value} is not a Jinja template")
    return text


Template = Annotated[str, BeforeValidator(_as_template), AlsoTakes(os.PathLike[str])]


def flag(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")


def sentence(phrase: str) -> str:
    return f"{phrase[0].upper()}{phrase[1:]}."


def help_text(field: FieldInfo) -> str:
    """An option's description, with its default. Where that is None, the description says what happens then."""
    text = field.description or ""
    if field.is_required() or "(default: " in text:
        return text
    shown = "off" if field.default is False else "none" if field.default in (None, []) else field.default
    return f"{text} (default: {shown})"


def between(low: float, high: float) -> AfterValidator:
    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"should be between {low:g} and {high:g}")
        return value

    return AfterValidator(check)


Epsilon = Annotated[Positive, between(MIN_EPSILON, MAX_EPSILON)]
Delta = Annotated[Positive, between(MIN_DELTA, 0.1)]


# Several commands take these, and describe them alike.
Revision = Annotated[str | None, Field(description="the hub model's branch, tag or commit (default: main)")]
GivenDelta = Annotated[
    Delta | None, Field(description="the δ of a guarantee that has one (default: 1e-5, or a tenth of 1/rows if less)")
]
MaxLength = Annotated[
    Annotated[int, Field(ge=8)] | None,
    Field(description="the most tokens of a prompt and one response (default: 1024, or the model's limit)"),
]
BatchSize = Annotated[
    Count | None, Field(description="pairs in a step, over all workers (default: chosen by the data's size)")
]
ClipNorm = Annotated[
    Annotated[Positive, between(1e-6, 1e6)] | None,
    Field(description="the norm to which DP-SGD clips each pair's gradient (default: 0.1)"),
]
RowTokens = Annotated[
    Count | None,
    Field(
        description="tokens in one forward pass; fewer take less memory, and gradients add up over passes "
        "(default: chosen by the device)"
    ),
]
EncoderName = Annotated[
    Location | None,
    Field(
        description="the public sentence encoder or language model that a private reward reads "
        f"(default: PRIVRAY_ENCODER, or else {DEFAULT_ENCODER})"
    ),
]
PriorName = Annotated[
    Location | None,
    Field(description="a public reward model or classifier for the private reward to start from (default: none)"),
]
Editions = Annotated[
    Annotated[Count, Field(le=1000)] | None,
    Field(description="under central, pay once for this many editions, which --extend and `forget` use (default: 1)"),
]
Engine = Annotated[
    Literal["vllm", "transformers"] | None,
    Field(description="the library that writes responses (default: vllm if it is installed, or else transformers)"),
]
MaxNewTokens = Annotated[Count | None, Field(description="the longest response to generate, in tokens (default: 256)")]
SharedPrompts = Annotated[
    bool, Field(description="accept --prompts that the private data has too, because they were public to begin with")
]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    # Inherited fields that are no options of this command, and the value that each always has.
    lacks: ClassVar[dict[str, Any]] = {}

    @classmethod
    def parse(cls, **values: Any) -> Self:
        values = {name: value for name, value in values.items() if value is not None}
        # An output's config has the fixed values.
        if unknown := [name for name, fixed in cls.lacks.items() if values.get(name, fixed) != fixed]:
            raise InputError(f"{flag(unknown[0])} is not an option of this command")
        try:
            return cls(**values | cls.lacks)
        except ValidationError as error:
            problem = error.errors()[0]
            if not problem["loc"]:
                raise InputError(str(problem["ctx"]["error"])) from None
            cause = {"missing": "is required", "extra_forbidden": "is not an option of this command"}.get(
                problem["type"], problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
            )
            raise InputError(f"{flag(str(problem['loc'][0]))} {cause}") from None

    def given(self, *names: str) -> list[str]:
        """List those of `names` that differ from their defaults."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class LedgerOptions(Options):
    ledger: Location | None = Field(
        None,
        description="the ledger's SQLite path, or PostgreSQL's or the budget service's URL "
        "(default: PRIVRAY_LEDGER, or else a file in PRIVRAY_HOME)",
    )


class ReadingOptions(Options):
    # Whether the columns for the person, the id and the time are looked for where none is named.
    finds_columns: ClassVar[bool] = False

    columns: Mapping | None = Field(
        None, description="which columns hold what, as in prompt=q,a=x,b=y,vote=label (default: found from their names)"
    )
    vote_values: Mapping | None = Field(
        None,
        description="what the vote column's labels mean, as in a=0,b=1,tie=2 or up=1,down=-1,tie=0 "
        "(default: only words such as a, b and tie are read)",
    )
    good_from: float | None = Field(
        None, description="count a rating of this or more as a thumbs up (default: labels must be thumbs, such as true)"
    )
    ties: Literal["coin", "drop"] = Field("coin", description="settle each tie by a fair coin, or leave ties out")
    drop_quoting_rows: bool | None = Field(
        None,
        description="leave out or trim the rows whose text gives a vote away "
        "(default: on where votes are released or paid for, and their text is not protected)",
    )
    id_column: str | None = Field(
        None,
        description="the column of row ids, which are never published, or none (default: one with a name such as id)",
    )
    annotator_column: Column = Field(
        None,
        description="the column that says who voted, or none (default: one with a name such as worker or user_id)",
    )
    max_per_annotator: Count | None = Field(
        None, description="the most votes to keep from each person (default: 1, or all with central or dp-sgd)"
    )

    @property
    def protects_text(self) -> bool:
        """Say whether the data is read for a guarantee whose unit is the record."""
        return False

    @property
    def takes_conversations(self) -> bool:
        """Say whether the command has a use for data with no votes."""
        return False

    @property
    def by_person(self) -> bool:
        return self.annotator_column not in (None, NO_COLUMN)

    @property
    def guards_text(self) -> bool:
        return bool(self.drop_quoting_rows)

    @property
    def keeps_repeats_once(self) -> bool:
        return False

    @property
    def annotator_cap(self) -> int | None:
        return self.max_per_annotator or (1 if self.by_person and not self.protects_text else None)

    @property
    def meaning_of_votes(self) -> tuple[Any, ...]:
        """The options that can change which way a row's vote is read."""
        return self.columns, self.vote_values, self.good_from, self.ties

    def needing_people(self) -> str | None:
        """Name an option that was given, and that is of no use unless the data says who voted."""
        return "--max-per-annotator" if self.max_per_annotator else None


class UnitOptions(ReadingOptions):
    """For reading data under a guarantee. Its defaults protect each person, and each vote once."""

    finds_columns: ClassVar[bool] = True

    protect: Literal["person", "row"] | None = Field(
        None,
        description="what ε covers: all that one person gave, or each row alone "
        "(default: person, where the data says who voted)",
    )
    repeats: Literal["once", "separate"] | None = Field(
        None,
        description="whether rows that no id, person or time tells apart are one vote, or separate ones "
        "(default: once, unless that would leave many out)",
    )

    @model_validator(mode="after")
    def _a_cap_is_for_people(self) -> Self:
        if self.max_per_annotator and self.protect == "row":
            raise ValueError("--max-per-annotator is for --protect person")
        return self

    @model_validator(mode="after")
    def _a_prediction_hides_ties(self) -> Self:
        if self.ties == "drop" and (method := self.privacy_method).trains_on is Votes.PREDICTED:
            raise ValueError(f"--ties drop would show which rows were ties; under {method.name} they add nothing")
        return self

    @classmethod
    def private_only(cls) -> list[str]:
        """Name the options that say how private data is read, and that a release has no use for."""
        return [*UnitOptions.model_fields, *{"fresh_coins"}.intersection(cls.model_fields)]

    @property
    def privacy_method(self) -> Method:
        return PRIVDPO

    @property
    def is_private(self) -> bool:
        return self.privacy_method.is_private

    @property
    def protects_text(self) -> bool:
        return self.privacy_method.protects_text

    @property
    def annotator_cap(self) -> int | None:
        return self.max_per_annotator or (1 if self.by_person and not self.privacy_method.bounds_people else None)

    @property
    def by_person(self) -> bool:
        return self.protect != "row" and super().by_person

    @property
    def guards_text(self) -> bool:
        if self.drop_quoting_rows is None:
            return self.is_private and not self.protects_text
        return self.drop_quoting_rows

    @property
    def keeps_repeats_once(self) -> bool:
        return self.repeats == "once" or (self.repeats is None and self.is_private)

    def needing_people(self) -> str | None:
        return "--protect person" if self.protect == "person" else super().needing_people()


class SpendingOptions(UnitOptions, LedgerOptions):
    # What `config.yaml` calls the command.
    command: ClassVar[str]

    data: Locations = Field(description="private data (files, folders, globs or URIs), or a release")
    out: Location = Field(description="a new or empty folder for the output, or an s3:// URI")
    epsilon: Epsilon | None = Field(
        None,
        description="the privacy budget ε, which private data needs; smaller is more private "
        "(default: a release's own)",
    )
    account: str | None = Field(
        None, description="the ledger account to charge (default: the one that knows this data, or a new one)"
    )
    fresh_coins: bool = Field(False, description="pay again for rows that were released before, with new noise")

    @property
    def settings(self) -> Settings:
        """What the method may read. Each command adds its own options."""
        if self.epsilon is None and self.is_private:
            cure = "" if self.privacy_method.trains_on is Votes.SYNTHETIC else "; --method dpo trains without privacy"
            raise InputError(f"--epsilon is required with private data{cure}")
        cap, epsilon = self.annotator_cap, self.epsilon or math.inf
        return Settings(epsilon=epsilon, by_person=self.by_person, annotator_cap=cap, ties=self.ties)
