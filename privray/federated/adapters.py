"""A LoRA adapter as one vector, and the training loop taken a round at a time."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from privray.federated.rounds import Terms
from privray.federated.silo import Train
from privray.models.loading import load_model
from privray.models.lora import add_lora
from privray.models.sharding import local
from privray.models.source import ModelSource
from privray.training.loop import StageRun
from privray.training.plan import Stage, TrainingPlan
from privray.training.steps import steps_to_take

Weights = dict[str, Any]


def new_adapter(base: ModelSource, rank: int) -> tuple[Any, Weights]:
    torch.manual_seed(0)
    model = add_lora(load_model(base), base, rank)
    return model, {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def as_vector(weights: Weights) -> NDArray[np.float32]:
    return torch.cat([local(weights[name]).float().flatten() for name in sorted(weights)]).cpu().numpy()


@torch.no_grad()
def set_vector(weights: Weights, vector: NDArray[np.float32]) -> None:
    tensors = [local(weights[name]) for name in sorted(weights)]
    for tensor, values in zip(tensors, torch.tensor(vector).split([one.numel() for one in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))


class SiloRun(StageRun):
    """The reference was scored before any adapter came, so it is the base model in every round."""

    def __init__(
        self, terms: Terms, take_part: Callable[[Train], None], plan: TrainingPlan, stage: Stage, device: torch.device
    ) -> None:
        self._terms, self._take_part = terms, take_part
        super().__init__(plan, stage, device)

    def run(self) -> None:
        self._take_part(self._round)

    def _round(self, number: int, adapter: NDArray[np.float32]) -> NDArray[np.float32]:
        """Once the leases have run out, the adapter comes back unchanged, however often the coordinator asks."""
        set_vector(self.model.trainable, adapter)
        done = 0 if self.is_leased else max(number - 1, 0) * self._terms.local_steps
        for step in islice(steps_to_take(self.plan, self.stage, done, self.device), self._terms.local_steps):
            self._publish(step, {"step": step, "stage": self.stage.name, **self._step(step)})
        self._flush_later()()
        return as_vector(self.model.trainable)
