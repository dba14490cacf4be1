"""`privray plan --rows`: the noise and the steps that a budget gives, from the size of the data alone."""

import math
from collections.abc import Iterator
from typing import Any

from privray.mechanisms.central import CentralPlan
from privray.mechanisms.dp_sgd import plan as dp_sgd
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.methods import Settings, Votes
from privray.methods.coefficients import Coefficients
from privray.methods.dp_sgd import DpSgd
from privray.privacy import risk
from privray.privacy.accounting import default_delta
from privray.privacy.receipt import Cost
from privray.workflows.plan.options import PlanOptions

# With fewer clean votes than this, a held-out interval is wider than most effects.
_FEW_VOTES = 200


def run(options: PlanOptions) -> dict[str, Any]:
    method, people = options.privacy_method, options.annotators
    pairs = _kept(options, options.settings.annotator_cap)
    count = (people or options.size) if method.protects_text else pairs
    settings = method.rules.with_schedule(options.settings, count)
    figures = (_dp_sgd if method.protects_text else _central if method.bounds_people else _votes)(
        options, settings, count
    )
    steps = method.rules.steps_per_stage(settings, count) * (2 if options.sft else 1)
    schedule = {"batch_size": settings.batch_size, "epochs": settings.epochs, "steps": steps}
    return {"method": options.method, "rows": options.size, "annotators": people, **schedule, **figures}


def _cost(options: PlanOptions, mechanism: Any) -> dict[str, Any]:
    cost = Cost.of(mechanism.guarantee).model_dump(mode="json")
    if options.account is None:
        return cost
    # Importing the ledger is slow, and most plans need none.
    from privray.workflows.budget import runs_left

    return cost | {"runs_left": runs_left(options.ledger, options.account, mechanism)}


def _dp_sgd(options: PlanOptions, settings: Settings, records: int) -> dict[str, Any]:
    mechanism = DpSgd(options.privacy_method).plan_for(settings, records)
    return {
        **_cost(options, mechanism),
        "noise_multiplier": mechanism.noise_multiplier,
        "sampling_rate": mechanism.sampling_rate,
        "advice": list(_dp_sgd_advice(options, mechanism)),
    }


def _dp_sgd_advice(options: PlanOptions, mechanism: dp_sgd.DpSgdPlan) -> Iterator[str]:
    yield "dp-sgd protects the text too. If only the votes are secret, privdpo adds far less noise for the same ε."
    # The least noise that any batch size allows is that of full batches.
    full = dp_sgd.DpSgdPlan.calibrated(mechanism.epsilon, mechanism.delta, records=1, batch_size=1, steps=1)
    per_record = mechanism.noise_multiplier / mechanism.sampling_rate / math.sqrt(mechanism.steps)
    if (excess := per_record / full.noise_multiplier) > 1.5:
        yield (
            f"Over the run, this is {excess:.1f} times the least noise that this ε allows. A larger --batch-size or "
            "more --epochs bring that down."
        )
    if options.annotators:
        yield "Each sampled annotator gives one pair a step, so no --max-per-annotator is needed."
    else:
        yield "If the data says who voted, ε covers all of a person's rows; --annotators shows what that costs."


def _central(options: PlanOptions, settings: Settings, pairs: int) -> dict[str, Any]:
    delta = options.delta or default_delta(options.annotators or options.size)
    mechanism = CentralPlan.calibrated(options.budget, delta, by_annotator=settings.by_person)
    return {
        **_cost(options, mechanism),
        "noise_multiplier": mechanism.noise_multiplier,
        "effective_sample_size": risk.of_a_sum(pairs, options.annotators or pairs, options.budget),
        "advice": [
            "central protects votes and no text. Its release holds only what a linear reward on sentence embeddings "
            "and length can learn. To add votes or forget people later, give it --editions.",
            "`privray plan DATA` compares it with privdpo on your own data.",
        ],
    }


def _central_advice(options: PlanOptions, with_privdpo: float) -> Iterator[str]:
    people = options.annotators or options.size
    if (worth := risk.of_a_sum(options.size, people, options.budget)) > max(2 * with_privdpo, _FEW_VOTES):
        yield (
            f"If you can accept δ = {default_delta(people):.1g}, --method central keeps the worth of about "
            f"{worth:,.0f} votes, for what a linear reward can learn. `privray plan DATA` compares the two."
        )


def _kept(options: PlanOptions, cap: int | None) -> int:
    """Give the most votes that a cap keeps. People with fewer votes leave some of it unused."""
    return min(options.size, cap * options.annotators) if cap and options.annotators else options.size


def _votes(options: PlanOptions, settings: Settings, pairs: int) -> dict[str, Any]:
    votes = VotePlan(options.budget, settings.annotator_cap)
    figures, share = {"flip_probability": votes.flip_probability}, votes.information
    if options.privacy_method.trains_on is Votes.PRIVATE:
        mechanism = Coefficients(options.privacy_method).plan_for(settings, votes, pairs)
        figures, share = {"epsilon_per_visit": mechanism.epsilon_per_visit}, mechanism.information()
    return {
        **_cost(options, votes),
        "max_per_annotator": votes.max_per_annotator,
        **figures,
        "effective_sample_size": pairs * share,
        "best_max_per_annotator": best_cap(options),
        "advice": list(_vote_advice(options, pairs * share, pairs * votes.information)),
    }


def best_cap(options: PlanOptions) -> int:
    """m votes at ε/m each keep m·tanh²(ε/2m) of one vote's information, which peaks near m = ε/2.2."""

    def information(cap: int) -> float:
        kept = _kept(options, cap) if options.annotators else cap
        return kept * VotePlan(options.budget, cap).information

    return max(range(1, math.ceil(options.budget) + 1), key=information)


def _vote_advice(options: PlanOptions, effective: float, with_privdpo: float) -> Iterator[str]:
    yield f"{options.method} protects votes and no text. If the prompts or responses are secret too, use dp-sgd."
    if options.privacy_method.trains_on is Votes.PRIVATE:
        yield (
            f"{options.method} is a baseline, and pays again for each epoch. For the same ε, privdpo keeps the worth "
            f"of {with_privdpo:,.0f} votes, over any number of epochs."
        )
    elif not options.privacy_method.correction:
        yield f"{options.method} is a baseline. privdpo trains on the same release, and undoes the bias of its flips."
    yield from _central_advice(options, with_privdpo)
    if effective < _FEW_VOTES:
        yield f"The worth of {effective:,.0f} votes is too little for any but a very plain preference. Add rows or ε."
    yield (
        f"If the data says who voted, ε covers each person, and --max-per-annotator {best_cap(options)} keeps the most "
        "information at this ε."
    )
