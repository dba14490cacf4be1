import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from privray.training import objectives

MARGINS, EPSILONS = st.floats(-12, 12), st.floats(0.05, 8)


def slope(loss, h):
    h = torch.tensor(h, dtype=torch.float64, requires_grad=True)
    return float(torch.autograd.grad(loss(h), h)[0])


@given(MARGINS, EPSILONS, st.booleans())
def test_privdpo_has_the_gradient_of_the_papers_rescaled_loss(h, epsilon, flipped):
    psi = 1 / (1 + math.exp(h))
    draw = psi - math.exp(epsilon) / math.expm1(epsilon) if flipped else psi + 1 / math.expm1(epsilon)
    rescaled = slope(lambda h: draw / psi * objectives.dpo_loss(h), h)
    ours = slope(lambda h: objectives.unbiased_loss(-h if flipped else h, 1 / (1 + math.exp(epsilon))), h)
    assert ours == pytest.approx(rescaled, rel=1e-7, abs=1e-9)


@given(MARGINS, EPSILONS)
def test_privdpo_is_unbiased_over_the_flip(h, epsilon):
    p = 1 / (1 + math.exp(epsilon))
    expected = slope(lambda h: (1 - p) * objectives.unbiased_loss(h, p) + p * objectives.unbiased_loss(-h, p), h)
    assert expected == pytest.approx(slope(objectives.dpo_loss, h), abs=1e-9)


@given(st.floats(-500, 500), EPSILONS)
def test_the_likelihood_loss_is_its_closed_form_and_bounded(h, epsilon):
    p, win = 1 / (1 + math.exp(epsilon)), 1 / (1 + math.exp(-h))
    loss = float(objectives.likelihood_loss(torch.tensor(h, dtype=torch.float64), p))
    assert loss == pytest.approx(-math.log((1 - p) * win + p * (1 - win)))
    assert 0 < loss <= -math.log(p) + 1e-12


def test_sft_weighs_both_responses_alike_whatever_their_length():
    assert objectives.sft_loss(torch.tensor([[-10.0, -3.0]]), torch.tensor([[10, 1]])).tolist() == [2.0]
