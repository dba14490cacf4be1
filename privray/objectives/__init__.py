"""Losses, and corrections for flipped votes: tensors in, one loss for each pair out. No model, trainer or Ray.

torch is imported only when a loss runs, so reading the tables' names is quick.
"""

from privray.objectives.corrections import CORRECTIONS, Correction, find_correction
from privray.objectives.losses import OBJECTIVES, Objective, Outcomes, sft_loss

__all__ = [
    "CORRECTIONS",
    "OBJECTIVES",
    "Correction",
    "Objective",
    "Outcomes",
    "find_correction",
    "sft_loss",
]
