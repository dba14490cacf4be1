"""What a guarantee means in plain terms: what an attacker can do, and how much is left to learn."""

import math
from typing import Any

from privray.privacy.accounting import default_delta
from privray.privacy.guarantee import Guarantee, Unit
from privray.privacy.receipt import Receipt


def best_guess(guarantee: Guarantee) -> float:
    """How often anyone can be right between two neighbouring data sets that had even odds: (e^ε + δ)/(e^ε + 1).

    That is 73.1% at ε = 1, which randomized response attains (Kairouz, Oh and Viswanath 2015).
    """
    odds = math.exp(-float(guarantee.epsilon))
    return min(1.0, (1 + float(guarantee.delta) * odds) / (1 + odds))


def total_in(costs: list[Guarantee], unit: Unit) -> Guarantee | None:
    """Add the costs up in one unit. None if any has no guarantee in that unit."""
    converted = [own for cost in costs if cost.unit != Unit.NONE and (own := cost.as_unit(unit))]
    return sum(converted, Guarantee(unit)) if len(converted) == len(costs) else None


def joint_total(costs: list[Guarantee], unit: Unit) -> Guarantee | None:
    """Add the costs up in `unit` if they all protect that, or else in the widest unit that they do."""
    return next(filter(None, (total_in(costs, own) for own in (unit, Unit.ANNOTATOR_VOTES, Unit.VOTE))), None)


def lineage_costs(receipt: Receipt) -> dict[str, Guarantee]:
    """Give every charge behind a receipt, by its id."""
    return {entry.charge_id: entry.charged.guarantee for entry in receipt.lineage()}


def strongest_total(receipt: Receipt) -> Guarantee | None:
    return joint_total(list(lineage_costs(receipt).values()), receipt.unit) if receipt.is_private else None


# With the worth of 25 true votes, a preference of 70% stands two standard errors above chance.
ENOUGH_VOTES = 25
_PLENTY_OF_VOTES = 10_000
# On CEBaB and on UKP, a sum did as well as flips from about this many people times ε, for one edition.
_A_SUM_WINS = 100
# Fewer votes than this are within chance even if they all agree.
_FEWEST_VOTES = 5
# These are people, or records, times ε. The noise on a sum of unit vectors has a length of about 4√d/ε for records,
# and twice that for votes, which can turn. So with fewer, even votes that all agree are hardly seen through it: in the
# 17 dimensions of the smallest central reward, or in the hundreds of an encoder or a model.
ENOUGH_FOR_A_SUM, ENOUGH_FOR_RECORDS = 70, 200


def of_flips(votes: int, epsilon: float) -> float:
    """Count the true votes that tell as much as these flipped ones. 100 at ε = 1 are worth 21."""
    return votes * math.tanh(epsilon / 2) ** 2


def of_a_sum(votes: int, people: int, epsilon: float) -> float:
    """Count the true votes that tell as much as one noisy sum. At ε = 1, 2,000 people's single votes are worth 1,110.

    In each of the smallest reward's 17 dimensions, n people's parts have a variance of n/17, and the noise σ². One
    person's k votes count as √k, since they share a taste. The textbook σ is near enough, and needs no accountant.
    """
    noise_variance = 8 * math.log(1.25 / default_delta(people)) / epsilon**2
    return math.sqrt(votes * people) / (1 + 17 * noise_variance / people)


def best_editions(votes: int, people: int, epsilon: float) -> int:
    """Give the most editions with which a sum does as well as one flipped vote a person, or 0 if flips are better.

    Flips need no δ, so they stand where they keep most of what there is. With the worth of 10,000 votes, a large model
    may also learn more from them than a linear reward can hold.
    """
    if of_flips(people, epsilon) >= min(_PLENTY_OF_VOTES, votes / 2):
        return 0
    return next((count for count in (12, 4, 1) if people * epsilon >= _A_SUM_WINS * math.sqrt(count)), 0)


def hopeless_because(receipt: Receipt) -> str | None:
    """Say why even votes that all agreed could not be told from a receipt's noise, if that is so."""
    facts, epsilon = receipt.facts, receipt.epsilon or math.inf
    who = "people" if receipt.unit in (Unit.ANNOTATOR_VOTES, Unit.ANNOTATOR_RECORDS) else "rows"
    for count, enough in ((facts.records, ENOUGH_FOR_RECORDS), (facts.people, ENOUGH_FOR_A_SUM * facts.editions**0.5)):
        if count is not None and count * epsilon < enough:
            needed = math.ceil(enough / epsilon)
            return f"at ε = {epsilon:g}, the noise drowns {count:,} {who}; it takes at least {needed:,}"
    if facts.ties and (left := of_flips(facts.pairs or 0, epsilon / (facts.max_per_annotator or 1))) < _FEWEST_VOTES:
        return f"at ε = {epsilon:g}, its {facts.pairs:,} votes are worth only {left:.1f} true ones"
    return None


def as_outcome(problem: str | None) -> dict[str, Any]:
    """Give the keys by which a command's result says that it finished, but is of no use."""
    return {"ok": problem is None, "problems": [] if problem is None else [problem]}
