"""The table of what is trained. Each kind is a module that takes pairs and gives scores, as [pairs, responses].

torch is imported only when a model is loaded, so reading the table is quick.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from privray.objectives import OBJECTIVES, Objective
from privray.objectives.losses import FINE_TUNING, SFT
from privray.runtime.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import ArrayLike, NDArray

    from privray.models.lora import Lora
    from privray.models.policy import Policy
    from privray.models.source import ModelSource
    from privray.privacy.facts import Training


@dataclass(frozen=True, kw_only=True)
class ModelKind:
    name: str
    objectives: Mapping[str, Objective]
    # Its scores are log-probabilities: it can be fine-tuned on text, write answers, and drift from its base.
    writes_text: bool
    # The functions behind `start` and `tokenizer`, in `privray.models`.
    starter: str
    tokenizer_loader: str

    def start(
        self, source: ModelSource, dtype: torch.dtype | str, lora: Lora | int | None, *, packed: bool, **options: Any
    ) -> Policy:
        """The module before its first step. `options` go to `from_files`."""
        return resolve_name(f"privray.models.{self.starter}")(source, dtype, lora, packed=packed, **options)

    def tokenizer(self, source: ModelSource) -> Any:
        """Load the tokenizer as it is saved with the trained model."""
        return resolve_name(f"privray.models.{self.tokenizer_loader}")(source)

    def objective(self, name: str) -> Objective:
        if name not in self.objectives:
            raise InputError(f"there is no objective {name!r}; choose from {', '.join(self.objectives)}")
        return self.objectives[name]

    def objectives_for(self, *, is_thumbs: bool) -> list[str]:
        """The first is the default."""
        return [name for name, one in self.objectives.items() if one.takes_votes and one.takes_thumbs == is_thumbs]


POLICY = ModelKind(
    name="policy",
    objectives=OBJECTIVES | {SFT: FINE_TUNING},
    writes_text=True,
    starter="loading:start_policy",
    tokenizer_loader="tokenizing:load_tokenizer",
)
REWARD_MODEL = ModelKind(
    name="reward-model",
    # DPO is Bradley–Terry on an implicit reward. Here the score is the reward itself, at β = 1.
    objectives={
        "bradley-terry": replace(OBJECTIVES["dpo"], needs_reference=False),
        "logistic": replace(OBJECTIVES["dpo"], needs_reference=False, has_dpo_slope=False, takes_thumbs=True),
    },
    writes_text=False,
    starter="reward_model:start_reward_model",
    tokenizer_loader="reward_model:reward_tokenizer",
)
MODEL_KINDS = {kind.name: kind for kind in (POLICY, REWARD_MODEL)}


def trained_as(training: Training) -> tuple[ModelKind, Objective]:
    if (kind := MODEL_KINDS.get(training.model_kind)) is None:
        raise InputError(f"this PrivRay does not know the kind of model {training.model_kind!r}; upgrade it")
    return kind, kind.objective(training.objective)


def implicit_rewards(
    training: Training, policy: ArrayLike, reference: ArrayLike, tokens: ArrayLike
) -> NDArray[np.float64]:
    """Give a finished policy's rewards under its own objective, from log-probabilities and counts of tokens."""
    import torch

    objective = trained_as(training)[1]
    own, other, counts = (torch.tensor(values, dtype=torch.float64) for values in (policy, reference, tokens))
    return training.beta * objective.reward(own - other * objective.needs_reference, counts).numpy()
