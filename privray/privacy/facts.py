"""A receipt's `parameters`, with types. In this stored format, a field never changes meaning, and each is optional."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from privray.runtime.errors import InputError

# Under `held_by` and `may_be_held_by`, the ids of editions.
Holders = dict[str, list[str]]


class _Stored(BaseModel):
    """Fields that only one method's plan reads, or that a later release adds, are kept as they are."""

    model_config = ConfigDict(frozen=True, extra="allow")

    def stored(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class ModelName(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    revision: str


class Signal(_Stored):
    """How many standard errors a private reward's noisy sum stood from chance."""

    z: float


class Part(_Stored):
    """One of the releases in a mixture."""

    pairs: int
    flip_probability: float


class Training(_Stored):
    """The earliest runs name no objective and no kind of model."""

    sft: bool
    lora: bool
    beta: float
    max_length: int
    precision: str
    objective: str = "dpo"
    model_kind: str = "policy"
    batch_size: int | None = None
    learning_rate: float | None = None
    quantize: str | None = None
    steps: list[int] = []
    pairs_trained_on: int | None = None
    signal: float | None = None
    rounds: int | None = None


class Export(_Stored):
    run: str
    revision: str
    precision: str
    kept_in_bf16: float | None


class Silo(_Stored):
    weight: float
    rounds: int
    guarantee: str


class Facts(_Stored):
    # These describe the rows, where their text is public.
    pairs: int | None = None
    new_pairs: int | None = None
    quoted_rows: int = 0
    exposed_rows: dict[str, int] = {}
    kept_telling_rows: bool = False
    most_votes_of_one_person: int = 0
    scrubbed: bool = False
    feedback: str | None = None
    edition: str | None = None
    erasure: Holders | None = None
    erasure_entry: str | None = None
    releases: list[Part] | None = None
    # These describe the noise.
    flip_probability: float | None = None
    max_per_annotator: int | None = None
    ties: str | None = None
    randomized_by: str | None = None
    epsilon_per_visit: float | None = None
    visits: int | None = None
    noise_multiplier: float | None = None
    sensitivity: float | None = None
    sampling_rate: float | None = None
    steps: int | None = None
    pairs_per_pass: int | None = None
    records: int | None = None
    people: int | None = None
    by_annotator: bool = False
    editions: int = 1
    edition_number: int = 1
    # These describe a private reward.
    encoder: ModelName | None = None
    prior: ModelName | None = None
    features: int | None = None
    recipe: str | None = None
    clusters: int | None = None
    reward_model: ModelName | None = None
    signal: Signal | None = None
    random_reward: bool = False
    # These describe what was made from it, for free.
    synthesis: dict[str, Any] | None = None
    silos: dict[str, Silo] | None = None
    training: Training | None = None
    export: Export | None = None
    vouched_by: str | None = None

    @classmethod
    def read(cls, parameters: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(parameters)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise InputError(f"a receipt has a parameter that is not valid: {place}: {problem['msg']}") from None

    @classmethod
    def of_result(cls, result: dict[str, Any]) -> Self:
        """Read those of the receipt that a command's result repeats."""
        return cls.read(result["parameters"])

    def __or__(self, later: "Facts") -> "Facts":
        return Facts.read(self.stored() | later.stored())

    def without(self, *names: str) -> "Facts":
        return Facts.read({name: value for name, value in self.stored().items() if name not in names})

    def only(self, *names: str) -> "Facts":
        return Facts.read({name: value for name, value in self.stored().items() if name in names})
