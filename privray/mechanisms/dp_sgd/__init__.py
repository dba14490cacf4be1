"""DP-SGD (Abadi et al. 2016): all that its guarantee rests on.

Unit: one record (a prompt, both responses and the vote), or all the records of one annotator.
Assumes: the count of records is public, nobody who sees the output learns which were sampled, and a
pair's loss depends on that pair alone.
Guarantee: each step takes each record with probability q, clips its gradient to norm C, and adds
N(0, σ²C²) to the sum. σ = 1, q = 0.01 and 1,000 steps give ε = 1.83 at δ = 1e-5.

Read `plan` (σ and the receipt), `sampling` (the batches), then `gradient` (clipping and noise). That
gets a pair's gradient from `hooks`, in the forms of `pair_gradients`, which `operations` chooses.
Only the first two are imported here, since the rest need torch.
"""

from privray.mechanisms.dp_sgd.plan import (
    DEFAULT_CLIP_NORM,
    DEFAULT_EPOCHS,
    MECHANISM,
    RECEIPT_NOTES,
    DpSgdPlan,
    default_batch_size,
    precision_problems,
    record_claim,
    record_guarantee,
    record_limits,
)
from privray.mechanisms.dp_sgd.sampling import PoissonBatches

__all__ = [
    "DEFAULT_CLIP_NORM",
    "DEFAULT_EPOCHS",
    "MECHANISM",
    "RECEIPT_NOTES",
    "DpSgdPlan",
    "PoissonBatches",
    "default_batch_size",
    "precision_problems",
    "record_claim",
    "record_guarantee",
    "record_limits",
]
