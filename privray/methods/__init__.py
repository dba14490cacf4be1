"""The table of privacy methods. Nothing outside this package asks for a method by its name.

A row has what the command line must know at once. The module that it names has the rest, and is imported when needed.
"""

import os
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from privray.methods.rules import Rules

DEFAULT_ENCODER = "intfloat/e5-small-v2"
# In place of an encoder's name, this has the teacher read the base model alone.
NO_ENCODER = "none"


class Votes(Enum):
    """What the training loop is given."""

    RELEASED = auto()
    # True votes, for which each step draws noise.
    PRIVATE = auto()
    UNPROTECTED = auto()
    # Pairs that `synth` made, and that a private reward ranked.
    SYNTHETIC = auto()
    # The data's own pairs, with the votes that a private reward predicts.
    PREDICTED = auto()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that a method may read of a command's options. None asks for the method's default."""

    epsilon: float
    delta: float | None = None
    by_person: bool = False
    annotator_cap: int | None = None
    ties: str = "coin"
    already_randomized: bool = False
    encoder: str | None = None
    prior: str | None = None
    editions: int | None = None
    recipe: str | None = None
    clusters: int | None = None
    clip_norm: float | None = None
    clipping: str | None = None
    sft: bool = False
    epochs: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    seed: int = 0

    @property
    def encoder_name(self) -> str:
        return encoder_or_usual(self.encoder)


@dataclass(frozen=True)
class Method:
    name: str
    trains_on: Votes
    rules_class: str
    # Its unit is the record, so the text and all counts of it are secret too.
    protects_text: bool = False
    # It bounds each person's weight however many votes they gave, so it needs no cap on those.
    bounds_people: bool = False
    # It is here to be compared with, and is not advised.
    is_baseline: bool = False
    # Options that other methods refuse.
    own_options: tuple[str, ...] = ()
    # Its default among the corrections for flipped votes.
    correction: str | None = None
    needs_dpo_slope: bool = False

    @cached_property
    def rules(self) -> "Rules[Any]":
        return resolve_name(f"privray.methods.{self.rules_class}")(self)

    @property
    def is_private(self) -> bool:
        return self.trains_on is not Votes.UNPROTECTED

    @property
    def releases(self) -> bool:
        """Say whether it publishes something that is then free to use, and so need not be paid for twice."""
        return self.trains_on not in (Votes.PRIVATE, Votes.UNPROTECTED)


PRIVDPO = Method(
    "privdpo",
    Votes.RELEASED,
    "privdpo:Flips",
    own_options=("loss", "denoise", "encoder", "prior"),
    correction="likelihood",
)
CENTRAL = Method(
    "central",
    Votes.PREDICTED,
    "central:Central",
    bounds_people=True,
    own_options=("delta", "encoder", "prior", "editions"),
)
DP_SGD = Method(
    "dp-sgd", Votes.PRIVATE, "dp_sgd:DpSgd", protects_text=True, bounds_people=True,
    own_options=("delta", "clip_norm", "clipping"),
)  # fmt: skip
DPPREFSYN = Method(
    "dpprefsyn", Votes.SYNTHETIC, "dpprefsyn:DpPrefSyn", protects_text=True, bounds_people=True, own_options=("delta",)
)
METHODS = {
    method.name: method
    for method in (
        PRIVDPO,
        CENTRAL,
        DP_SGD,
        DPPREFSYN,
        Method("rr", Votes.RELEASED, "privdpo:Flips", is_baseline=True),
        Method("duchi", Votes.PRIVATE, "coefficients:Coefficients", is_baseline=True, needs_dpo_slope=True),
        Method("piecewise", Votes.PRIVATE, "coefficients:Coefficients", is_baseline=True, needs_dpo_slope=True),
        Method("dpo", Votes.UNPROTECTED, "unprotected:Unprotected", is_baseline=True),
    )
}


def names(*kinds: Votes) -> tuple[str, ...]:
    return tuple(name for name, method in METHODS.items() if method.trains_on in kinds)


# Synthetic pairs are made by `synth`, and then trained on as any release is.
ALIGN_METHODS = names(Votes.RELEASED, Votes.PREDICTED, Votes.PRIVATE, Votes.UNPROTECTED)
RELEASE_METHODS = tuple(name for name in names(Votes.RELEASED, Votes.PREDICTED) if not METHODS[name].is_baseline)


def usual_encoder() -> str | None:
    """Name the encoder to use where none is asked for, or give None if this site has turned that off."""
    name = os.environ.get("PRIVRAY_ENCODER") or DEFAULT_ENCODER
    return None if name == NO_ENCODER else name


def encoder_or_usual(given: str | None) -> str:
    return given or usual_encoder() or DEFAULT_ENCODER


def taking(option: str) -> list[str]:
    """Name the methods that an option is for. An option that is for all has none."""
    return [name for name, method in METHODS.items() if option in method.own_options]
