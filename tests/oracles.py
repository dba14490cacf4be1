"""Other people's accountants, and a closed form, called without PrivRay's wrappers."""

import math
import warnings

import dp_accounting
from opacus.accountants import PRVAccountant
from scipy.stats import norm

PRV_ERROR = 0.01


def pld_epsilon(events, delta):
    accountant = dp_accounting.pld.PLDAccountant()
    for multiplier, rate, steps in events:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier)), steps)
    return accountant.get_epsilon(delta)


def prv_epsilon(events, delta):
    """An upper bound, at most about twice `PRV_ERROR` above the truth."""
    accountant = PRVAccountant()
    accountant.history = [tuple(event) for event in events]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return accountant.get_epsilon(delta, eps_error=PRV_ERROR)


def gaussian_delta(multiplier, epsilon):
    """One Gaussian mechanism's exact δ (Balle and Wang, 2018)."""
    middle, half = -epsilon * multiplier, 0.5 / multiplier
    return norm.cdf(middle + half) - math.exp(epsilon) * norm.cdf(middle - half)
