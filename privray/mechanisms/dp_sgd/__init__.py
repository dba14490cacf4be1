"""DP-SGD (Abadi et al. 2016): all that its guarantee rests on.

Unit: one record (a prompt, both responses and the vote), or all the records of one annotator.
Assumes: the count of records is public, nobody who sees the output learns which were sampled, and a
pair's loss depends on that pair alone.
Guarantee: each step takes each record with probability q, clips its gradient to norm C, and adds
N(0, σ²C²) to the sum. σ = 1, q = 0.01 and 1,000 steps give ε = 1.83 at δ = 1e-5.

Read `plan` (σ, the batches and the receipt), then `gradient` (clipping and noise). That
gets a pair's gradient from `hooks`, in the forms of `pair_gradients`, which `operations` chooses.
"""
