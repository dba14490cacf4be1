"""What the coordinator and the silos agree on before the first round. All of it is public."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

PHASES = ("keys", "shares", "update", "unmask")
Count = Annotated[int, Field(gt=0)]


class Terms(BaseModel):
    """`revision` is the base model's, and `size` the number of values in its adapter."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: Literal[1] = 1
    id: str = Field(pattern="^[0-9a-f]+$")
    model: str
    revision: str
    weights: dict[str, Annotated[float, Field(gt=0)]]
    threshold: Annotated[int, Field(ge=2)]
    rounds: Count
    local_steps: Count
    lora_rank: Count
    beta: float
    max_length: Count
    learning_rate: float | None
    size: Count

    def share_of(self, *silos: str) -> float:
        return sum(self.weights[silo] for silo in silos) / sum(self.weights.values())
