"""The one description that a central release's noise and its receipt are made from."""

from dataclasses import dataclass
from typing import Any

from privray.data.exposure import receipt_limits
from privray.mechanisms.votes.randomized_response import person_limit
from privray.privacy import accounting
from privray.privacy.guarantee import Guarantee, Unit, as_typed

MECHANISM = "central"
# A person's part can turn from one unit vector to its opposite.
SENSITIVITY = 2.0
FEWEST_DIMENSIONS, MOST_DIMENSIONS = 16, 64
# A direction is worth its noise when about this many people stand behind it for each standard deviation.
_PEOPLE_A_DIMENSION = 12


def guarantee_of(epsilon: float, delta: float, by_annotator: bool) -> Guarantee:
    return Guarantee(Unit.ANNOTATOR_VOTES if by_annotator else Unit.VOTE, as_typed(epsilon), as_typed(delta))


@dataclass(frozen=True)
class CentralPlan:
    epsilon: float
    delta: float
    noise_multiplier: float
    by_annotator: bool

    @staticmethod
    def calibrated(epsilon: float, delta: float, *, by_annotator: bool) -> "CentralPlan":
        multiplier = accounting.calibrate(lambda own: [accounting.Gaussian(own)], epsilon, delta)
        return CentralPlan(epsilon, delta, multiplier, by_annotator)

    @staticmethod
    def from_parameters(epsilon: float, delta: float, parameters: dict[str, Any]) -> "CentralPlan":
        return CentralPlan(epsilon, delta, parameters["noise_multiplier"], parameters["by_annotator"])

    @property
    def guarantee(self) -> Guarantee:
        return guarantee_of(self.epsilon, self.delta, self.by_annotator)

    @property
    def events(self) -> list[accounting.Gaussian]:
        return [accounting.Gaussian(self.noise_multiplier)]

    @property
    def noise_std(self) -> float:
        return SENSITIVITY * self.noise_multiplier

    def dimensions(self, people: int) -> int:
        """How many of the text's principal directions the reward has, beside length."""
        affordable = people / (_PEOPLE_A_DIMENSION * self.noise_std) if self.noise_std else MOST_DIMENSIONS
        return int(min(max(affordable, FEWEST_DIMENSIONS), MOST_DIMENSIONS))

    def parameters(self) -> dict[str, Any]:
        return {
            "noise_multiplier": self.noise_multiplier,
            "sensitivity": SENSITIVITY,
            "by_annotator": self.by_annotator,
        }

    def protected(self) -> str:
        what, whose = (
            ("All the votes of each annotator, however many", "how any one person voted")
            if self.by_annotator
            else ("Each vote", "any one vote")
        )
        return (
            f"{what}. Someone who knows all the text cannot shift the odds on {whose} by more than a factor of "
            f"e^{self.epsilon:g}, except with a probability of δ = {self.delta:g}."
        )

    def not_protected(self, counts: dict[str, Any], *, lacks_ties: bool) -> list[str]:
        limits = [
            "The text. Prompts and responses are released verbatim, and a model may repeat them.",
            "Who took part, and which pairs they were shown."
            if self.by_annotator
            else person_limit(self.epsilon, counts, ", and a larger δ"),
        ]
        if lacks_ties:
            limits.append("Which rows were ties: they were scrubbed out, which anyone with the input's text can see.")
        return limits + receipt_limits(counts)
