"""The gradient that each method hands the optimizer, on one worker and on several."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from privray.mechanisms.coefficients import CoefficientPlan
from privray.mechanisms.dp_sgd.plan import DpSgdPlan
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.models.policy import Policy
from privray.models.sharding import ShardedModel, whole
from privray.objectives.losses import OBJECTIVES, Outcomes, dpo_loss
from privray.privacy.coins import Coins
from privray.training.plan import PrivateVotes
from privray.training.steps import steps_for
from tests import tiny
from tests.clipped import build, loss_of, plain_sum
from tests.workers import on_workers

BATCH_SIZE = 5


def method_with(mechanism, coins=None, lora=False, dtype=torch.float32):
    model = ShardedModel(Policy(build("llama", lora), packed=True), torch.device("cpu"), dtype, 60, False)
    data = PrivateVotes(Path(), mechanism, None, Path(), test_coins=coins)
    plan = SimpleNamespace(batch_size=BATCH_SIZE, seed=0, beta=0.1, data=data, private_votes=lambda _: data)
    plan.spare_bytes = 0
    plan.objective = lambda stage: OBJECTIVES[stage.objective]
    return steps_for(plan, SimpleNamespace(name="dpo", objective="dpo"), model, 1000)


def noisy_sum(method, step, pairs):
    method.set_gradient(step, pairs, lambda _, log_probs: loss_of(log_probs))
    return {name: whole(weight.grad) * BATCH_SIZE for name, weight in method.model.trainable.items()}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double()


def check_the_noise(_=None):
    pairs = tiny.random_pairs(7)
    for lora, dtype in ((False, torch.float32), (True, torch.bfloat16)):
        clipped, _, clip_norm = plain_sum(build("llama", lora), pairs)
        method = method_with(DpSgdPlan(1, 1e-5, 1.7, 0.005, 9, clip_norm, 1000, False), Coins(b"k"), lora, dtype)
        empty = [noisy_sum(method, step, []) for step in range(1, 9)]
        noises = torch.stack([flat(noise) for noise in empty]) / (1.7 * clip_norm)
        assert float(noises.var()) == pytest.approx(1, abs=0.03)
        for name in clipped:
            assert float(torch.stack([noise[name] for noise in empty]).std()) > 0.8 * 1.7 * clip_norm, name
        # Noise shared by two steps, two weights or two workers would show as repeated values.
        assert len(noises.unique()) > 0.98 * noises.numel()
        # The same step under the same test key has the same noise, so what is left is the clipped sum.
        full = noisy_sum(method, 1, pairs)
        tiny.assert_same({name: full[name] - empty[0][name] for name in full}, clipped, 0.08 if lora else 1e-3)

    # With keys from the operating system, workers agree on the batch, and a repeated step repeats nothing.
    plan = DpSgdPlan(1, 1e-5, 1.7, 0.5, 9, 1, 1000, False)
    first, second = method_with(plan), method_with(plan)
    batches = [None] * dist.get_world_size()
    dist.all_gather_object(batches, first.batch(1).tolist())
    assert all(batch == batches[0] for batch in batches)
    assert second.batch(1).tolist() != batches[0]
    noises = torch.cat([flat(noisy_sum(method, 1, [])) for method in (first, first, second)])
    assert len(noises.unique()) > 0.98 * len(noises)


def test_noise_of_variance_sigma_squared_c_squared_is_added_once_even_to_an_empty_batch(process_group):
    check_the_noise()


@pytest.mark.parametrize("workers", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_more_workers_add_the_same_amount_of_noise(workers, tmp_path):
    on_workers(workers, check_the_noise, tmp_path)


@pytest.mark.parametrize("name", ["duchi", "piecewise"])
def test_a_perturbed_slope_is_dpos_on_average_and_hides_the_vote(name, process_group):
    method, slopes = method_with(CoefficientPlan(name, VotePlan(1), 1, 9), Coins(b"k")), []
    method.set_gradient(1, tiny.random_pairs(1), lambda _, log_probs: loss_of(log_probs))
    for second_won in (False, True):
        # The margin of the first response over the second, which the text and the model alone set.
        margin = torch.full((200_000,), 0.7, requires_grad=True)
        h = -margin if second_won else margin
        [true] = torch.autograd.grad(dpo_loss(h, 0.1).sum(), margin, retain_graph=True)
        outcomes = Outcomes(h, dpo_loss(h, 0.1), dpo_loss(-h, 0.1), h.detach())
        [found] = torch.autograd.grad(
            method.preference_losses(outcomes, torch.full(h.shape, second_won), None).sum(), margin
        )
        assert float(found.mean()) == pytest.approx(float(true[0]), abs=0.02)
        slopes.append(np.histogram(found, 2 if name == "duchi" else 8, (-4.083, 4.083))[0])
    assert np.abs(np.log(slopes[0] / slopes[1])).max() < 1.04
