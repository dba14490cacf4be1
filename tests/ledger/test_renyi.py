"""Rényi accounts, held against dp-accounting's privacy loss distributions and Opacus's divergences."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import cache

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from dp_accounting.pld.common import DifferentialPrivacyParameters
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.accountants.analysis.rdp import compute_rdp

from privray import BudgetError, InputError
from privray.ledger import totals
from privray.ledger.accounts import Account
from privray.ledger.balances import Spending
from privray.ledger.store import Ledger
from privray.privacy import renyi
from privray.privacy.accounting import Gaussian
from privray.privacy.guarantee import Guarantee, Unit
from tests.ledger.test_ledger import cost, reserve

CAP = cost("4", Unit.RECORD, "0.00001")
RUN = Spending(cost("1", Unit.RECORD, "0.00001"), (Gaussian(2.42, 0.1, 30),))


def renyi_ledger(location=None, cap=CAP):
    ledger = Ledger(location)
    ledger.create_account("team", cap, "renyi")
    return ledger


def ask(ledger, run=RUN, **more):
    return reserve(ledger, run.cost, events=run.events, **more)


@cache
def losses_of(run):
    grid = {"value_discretization_interval": 2e-3}
    if not run.events:
        return pld.from_privacy_parameters(DifferentialPrivacyParameters(float(run.cost.epsilon), 0), **grid)
    [(multiplier, rate, steps)] = run.events
    return pld.from_gaussian_mechanism(multiplier, sampling_prob=rate, **grid).self_compose(steps)


def true_epsilon(runs, delta):
    whole = pld.identity(2e-3)
    for run in runs:
        whole = whole.compose(losses_of(run))
    return whole.get_epsilon_for_delta(delta)


def test_twelve_runs_fit_where_plain_sums_allow_one_and_fifteen_would_truly_pass_the_cap(location):
    ledger = renyi_ledger(location)
    ledger.create_account("plain", CAP)
    assert (ledger.balance("team").room_for(RUN), ledger.balance("plain").room_for(RUN)) == (12, 1)
    for left in reversed(range(12)):
        ledger.commit(ask(ledger).id)
        assert ledger.account("team").runs_left() == left
    with pytest.raises(BudgetError, match="Rényi budget"):
        ask(Ledger(location))
    assert true_epsilon([RUN] * 12, 1e-5) < 4 < true_epsilon([RUN] * 15, 1e-5)
    shown = ledger.account("team").as_json()
    [one] = compute_rdp(q=0.1, noise_multiplier=2.42, steps=30, orders=[6])
    budget = 4 - math.log(5 / 6) + math.log(6e-5) / 5
    assert shown["renyi"] == pytest.approx({"order": 6, "used": 12 * one, "budget": budget}, rel=1e-9)
    assert shown["renyi"]["used"] > 12 * one and shown["renyi"]["budget"] < budget
    assert (shown["spent_epsilon"], shown["spent_delta"]) == (4, 1e-5)
    assert Account.from_json(shown) == ledger.account("team")


# Each states a loose ε, which a Rényi account has no use for.
MENU = [
    *(
        Spending(cost("9", Unit.RECORD, "0.00001"), (Gaussian(*event),))
        for event in [(2.42, 0.1, 30), (1.1, 0.02, 60), (0.9, 0.005, 20), (3, 1, 1), (12, 1, 4), (25, 1, 9)]
    ),
    *(Spending(cost(epsilon, Unit.RECORD)) for epsilon in ("0.1", "0.3", "1")),
]


@settings(max_examples=15)
@given(st.sampled_from([("1", "1e-6"), ("2", "1e-3"), ("4", "1e-5")]), st.data())
def test_an_adversary_who_chooses_each_run_after_seeing_the_last_never_passes_the_cap(tmp_path_factory, cap, data):
    cap = cost(cap[0], Unit.RECORD, cap[1])
    ledger, held = renyi_ledger(str(tmp_path_factory.mktemp("ledger") / "file"), cap), {}
    for _ in range(data.draw(st.integers(0, 12))):
        # It sees the balance, and what is drawn here stands for whatever the last run's output told it.
        fitting = [run for run in MENU if ledger.balance("team").room_for(run)]
        run = data.draw(st.sampled_from(MENU + 2 * fitting))
        try:
            charge = ask(ledger, run)
        except BudgetError:
            assert run not in fitting
            continue
        ending = data.draw(st.sampled_from([ledger.commit, ledger.charge, ledger.cancel]))
        held |= {charge.id: run} if ending(charge.id).state != "cancelled" else {}
    # Then it takes all that is left, in an order of its own choosing.
    for run in data.draw(st.permutations(MENU)):
        with suppress(BudgetError):
            for _ in range(200):
                held[ask(ledger, run).id] = run
    assert 0.3 * float(cap.epsilon) < true_epsilon(held.values(), float(cap.delta)) <= cap.epsilon
    kept = ledger.balance("team")
    with ledger._transaction(write=True) as db:
        totals.rebuild(db)
    assert ledger.balance("team") == kept


def test_64_racing_clients_never_pass_the_cap(location):
    renyi_ledger(location)
    clients, start = [Ledger(location) for _ in range(64)], threading.Barrier(64)
    clients[0].cancel(ask(clients[0]).id)

    def attempt(ledger):
        start.wait()
        with suppress(BudgetError):
            return ledger.commit(ask(ledger).id)

    with ThreadPoolExecutor(64) as pool:
        admitted = list(filter(None, pool.map(attempt, clients)))
    account = clients[0].account("team")
    assert len(admitted) == len(account.charges) == account.tally.committed == 12
    assert account.tally.divergence == sum(charge.divergence for charge in admitted)


@pytest.mark.parametrize(
    ("run", "more", "cause"),
    [
        (Spending(RUN.cost), {}, "must state its Gaussian"),
        (Spending(RUN.cost, [Gaussian(2.0, 0.1, 30)]), {}, "its noise gives ε = 1.2"),
        (Spending(RUN.cost, [Gaussian(0.3, 1, 10**9)]), {}, "far larger"),
        (Spending(RUN.cost, [Gaussian(1e-9)]), {}, "less noise"),
        (Spending(cost("1", Unit.RECORD), RUN.events), {}, "smaller δ"),
        (Spending(cost("1", delta="0.00001"), RUN.events), {}, "cannot be sampled"),
        (RUN, {"steps": 31}, "only 30"),
        (Spending(Guarantee(Unit.NONE)), {}, "not private"),
    ],
)
def test_a_curve_that_is_missing_or_does_not_give_its_epsilon_is_refused(run, more, cause):
    ledger = renyi_ledger()
    with pytest.raises((BudgetError, InputError), match=cause):
        ask(ledger, run, **more)
    assert ledger.account("team").charges == []


def test_a_key_is_bound_to_its_noise():
    ledger = renyi_ledger()
    assert ask(ledger, key="k") == ask(ledger, key="k")
    for events in ([Gaussian(3.0, 0.1, 30)], []):
        with pytest.raises(InputError, match="other parameters"):
            ask(ledger, Spending(RUN.cost, events), key="k")


def test_votes_count_by_their_pure_epsilon_extensions_are_free_and_records_do_not_convert():
    ledger = renyi_ledger(cap=cost("4", delta="0.00001"))
    small = ledger.commit(reserve(ledger, cost("0.1", Unit.ANNOTATOR_VOTES)).id)
    ledger.commit(reserve(ledger, cost("1")).id)
    ledger.commit(reserve(ledger, small.cost, extends=small.id).id)
    assert ledger.balance("team").tally.divergence == Decimal("1.03")
    assert ledger.balance("team").spent() == cost("1.1")
    for run in (RUN, Spending(cost("0.1", Unit.RECORD))):
        with pytest.raises(BudgetError, match="does not carry over"):
            ask(ledger, run)
        assert ledger.balance("team").room_for(run) == 0
    central = ledger.commit(ask(ledger, Spending(cost("1", delta="0.00001"), [Gaussian(4.0)])).id)
    assert float(central.divergence) == pytest.approx(6 / (2 * 4**2))
    with pytest.raises(InputError, match="cannot be extended"):
        reserve(ledger, central.cost, extends=central.id)


@given(st.floats(0.001, 20), st.integers(2, 30))
def test_a_pure_charge_counts_for_no_less_than_randomized_response_diverges(epsilon, order):
    flip = 1 / (1 + math.exp(epsilon))
    moment = (1 - flip) * math.exp((order - 1) * epsilon) + flip * math.exp(-(order - 1) * epsilon)
    assert renyi.divergence(cost(repr(epsilon)), (), order) >= math.log(moment) / (order - 1) * (1 - 1e-12)


def test_a_cap_that_leaves_no_budget_is_refused():
    for cap, cause in ((cost("4"), "delta above 0"), (cost("0.001", delta="1e-9"), "too small")):
        with pytest.raises(InputError, match=cause):
            renyi_ledger(cap=cap)
