"""These run over the tables, so a new objective or correction cannot skip them."""

import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from privray import InputError
from privray.objectives import CORRECTIONS, OBJECTIVES, Outcomes, find_correction, sft_loss
from privray.training.kinds import POLICY

MARGINS, EPSILONS, BETA = st.floats(-12, 12), st.floats(0.05, 8), 0.3
every_objective = pytest.mark.parametrize("name", OBJECTIVES)


def number(value):
    return torch.tensor(value, dtype=torch.float64)


def slope(loss, h):
    h = number(h).requires_grad_()
    return float(torch.autograd.grad(loss(h), h)[0])


def corrected(outcomes, correction, p):
    return outcomes.if_true if correction is None else CORRECTIONS[correction].loss(outcomes, number(p))


def loss_of(name, correction=None, p=None):
    """The part that depends on the margin alone."""
    row = OBJECTIVES[name]
    return lambda h: corrected(
        Outcomes(h, row.loss(h, BETA), row.loss(-h, BETA), row.log_odds(h.detach(), BETA)), correction, p
    )


def examples(name, count=5):
    """The policy's and the reference's log-probabilities, the counts of tokens, and the votes."""
    torch.manual_seed(0)
    row, shape = OBJECTIVES[name], (count, 1 if OBJECTIVES[name].takes_thumbs else 2)
    policy, reference = -3 * torch.rand(2, *shape, dtype=torch.float64)
    return policy, reference * row.needs_reference, torch.randint(1, 9, shape), torch.arange(count) > 2


@given(MARGINS, EPSILONS, st.booleans())
def test_privdpo_has_the_gradient_of_the_papers_rescaled_loss(h, epsilon, flipped):
    psi = 1 / (1 + math.exp(h))
    draw = psi - math.exp(epsilon) / math.expm1(epsilon) if flipped else psi + 1 / math.expm1(epsilon)
    unbiased = loss_of("dpo", "unbiased", 1 / (1 + math.exp(epsilon)))
    assert slope(lambda h: unbiased(-h if flipped else h), h) == pytest.approx(-draw, rel=1e-7, abs=1e-9)


@every_objective
@given(EPSILONS, st.floats(0.05, 0.95))
def test_the_unbiased_correction_is_unbiased_over_the_flip(name, epsilon, up_share):
    p, (policy, reference, lengths, votes) = 1 / (1 + math.exp(epsilon)), examples(name)

    def gradient(recorded, correction):
        outcomes = OBJECTIVES[name].outcomes(policy.requires_grad_(), reference, lengths, recorded, BETA, up_share)
        return torch.autograd.grad(corrected(outcomes, correction, p).sum(), policy)[0]

    expected = (1 - p) * gradient(votes, "unbiased") + p * gradient(~votes, "unbiased")
    torch.testing.assert_close(expected, gradient(votes, None))


@pytest.mark.parametrize("name", [name for name, row in OBJECTIVES.items() if row.takes_thumbs])
@pytest.mark.parametrize("correction", CORRECTIONS)
def test_unbalanced_thumbs_pull_a_response_that_they_say_nothing_of_neither_way(name, correction):
    p, up_share, policy = 0.2, 0.9, torch.zeros(2, 1, dtype=torch.float64, requires_grad=True)
    outcomes = OBJECTIVES[name].outcomes(policy, policy.detach(), None, torch.tensor([False, True]), BETA, up_share)
    up, down = torch.autograd.grad(corrected(outcomes, correction, p).sum(), policy)[0].flatten().tolist()
    recorded_up = p + (1 - 2 * p) * up_share
    assert up < 0 < down and recorded_up * up + (1 - recorded_up) * down == pytest.approx(0, abs=1e-12)


# KTO's loss goes on falling, so no margin is its best.
@pytest.mark.parametrize("name", sorted(set(OBJECTIVES) - {"kto"}))
@pytest.mark.parametrize("correction", [None, *CORRECTIONS])
@given(st.floats(-0.45, 0.45), EPSILONS)
def test_a_margin_that_has_the_true_chance_of_a_win_stays_where_it_is(name, correction, h, epsilon):
    p, win = (
        1 / (1 + math.exp(epsilon)) if correction else 0,
        float(OBJECTIVES[name].log_odds(number(h), BETA).sigmoid()),
    )
    loss, released = loss_of(name, correction, p), (1 - p) * win + p * (1 - win)

    def expected(h):
        return released * loss(h) + (1 - released) * loss(-h)

    assert slope(expected, h) == pytest.approx(0, abs=1e-9)
    assert slope(expected, h - 0.04) < 0 < slope(expected, h + 0.04)


@given(st.floats(-500, 500), EPSILONS)
def test_dpos_likelihood_loss_is_its_closed_form_and_bounded(h, epsilon):
    p, win, lose = 1 / (1 + math.exp(epsilon)), 1 / (1 + math.exp(-h)), 1 / (1 + math.exp(h))
    loss, chance = loss_of("dpo", "likelihood", p), (1 - p) * win + p * lose
    assert float(loss(number(h))) == pytest.approx(-math.log(chance))
    assert 0 < float(loss(number(h))) <= -math.log(p) + 1e-12
    assert slope(loss, h) == pytest.approx(-(1 - 2 * p) * win * lose / chance, abs=1e-12)


@every_objective
@pytest.mark.parametrize("correction", [None, *CORRECTIONS])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -1e30])
def test_a_poisoned_example_changes_no_others_gradient(name, correction, poison):
    clean, reference, lengths, votes = examples(name)

    def gradients(policy):
        outcomes = OBJECTIVES[name].outcomes(policy.requires_grad_(), reference, lengths, votes, BETA)
        return torch.autograd.grad(corrected(outcomes, correction, 0.2).sum(), policy)[0][1:]

    poisoned = clean.clone()
    poisoned[0, 0] = poison
    assert torch.equal(gradients(poisoned), gradients(clean)) and gradients(clean).all()


@every_objective
def test_only_an_objective_with_dpos_slope_says_that_it_has_it(name):
    has_it = all(slope(loss_of(name), h) == pytest.approx(-1 / (1 + math.exp(h))) for h in (-9, 0, 2))
    assert has_it or not OBJECTIVES[name].has_dpo_slope


@pytest.mark.parametrize("find", [POLICY.objective, find_correction])
def test_an_unknown_name_is_an_error(find):
    with pytest.raises(InputError, match="'hinge'; choose from"):
        find("hinge")


def test_the_tables_import_nothing_heavy():
    code = "import sys, privray.objectives, privray.mechanisms.dp_sgd; "
    code += "assert not {'torch', 'ray', 'trl', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sft_weighs_both_responses_alike_whatever_their_length():
    assert sft_loss(torch.tensor([[-10.0, -3.0]]), torch.tensor([[10, 1]])).tolist() == [2.0]
