"""`privray plan DATA`: forecast quality against ε from the owner's own votes. Nothing is charged or published."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from zlib import crc32

import numpy as np

from privray.artifacts.releases import find_release
from privray.data.pairs import Comparison, Vote
from privray.data.selection import PrivatePairs
from privray.data.snapshot import Snapshot, joint_keys
from privray.ledger.opening import ledger_at_hand
from privray.mechanisms.central import MECHANISM, CentralPlan
from privray.mechanisms.votes.randomized_response import MECHANISM as FLIPS
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.methods import PRIVDPO
from privray.privacy import risk
from privray.privacy.accounting import default_delta
from privray.privacy.guarantee import Guarantee, Unit, as_typed
from privray.reward.fit import Array
from privray.runtime.errors import InputError
from privray.runtime.home import new_owner_file, scratch
from privray.runtime.storage import write_atomically
from privray.workflows.choices import command_line
from privray.workflows.datasets import SPOOLED
from privray.workflows.inputs import PrivateData
from privray.workflows.plan import schedule
from privray.workflows.plan.options import PlanOptions
from privray.workflows.plan.simulation import LONGER_WINS, NO_PRIVACY, VotedPairs, agreement, simulate
from privray.workflows.release.earlier import payments_for

_FOLDS, _DRAWS = 5, 10
# With fewer prompts than this, resampling them gives no interval worth the name.
_FEWEST_PROMPTS = 10
_BUCKETS, _PROMPT_BUCKETS, _CHARACTERS_READ = 256, 64, 2000
_SAMPLED_ROWS = 20_000
# Without --epsilon, these are tried. The advice is the least that keeps this much of the gain over chance.
_USUAL_EPSILONS, _GAIN_TO_KEEP = [0.5, 1.0, 2.0], 0.9
_WORD = re.compile(r"\w+|[^\w\s]")


def run(options: PlanOptions) -> dict[str, Any]:
    source = _open(options)
    options = source.options
    data, (rows, people), records, paid_before = _read(source)
    sized = options.model_copy(update={"rows": rows, "annotators": people})
    epsilons = options.epsilons or ([options.epsilon] if options.epsilon else _USUAL_EPSILONS)
    at_each = [sized.model_copy(update={"epsilon": epsilon}) for epsilon in epsilons]
    delta = options.delta or default_delta(records)
    arms = [
        (
            VotePlan(own.budget, (own.max_per_annotator or schedule.best_cap(own)) if people else None),
            CentralPlan.calibrated(own.budget, delta, by_annotator=bool(people), editions=_editions(own)),
        )
        for own in at_each
    ]
    folds = [data.prompts % _FOLDS == fold for fold in range(_FOLDS)]
    tallies = simulate(data, folds, [arm for both in arms for arm in both], _DRAWS)
    forecast = {
        "sampled_rows": len(data.votes),
        "prompts": int(data.prompts.max()) + 1,
        "ties": int((data.votes == Vote.TIE).sum()),
        **agreement(LONGER_WINS, tallies[LONGER_WINS]),
        **agreement(NO_PRIVACY, tallies[NO_PRIVACY]),
        "epsilons": [_compare(flips, central, tallies[flips], tallies[central]) for flips, central in arms],
    }
    result = schedule.run(at_each[0]) | {"forecast": forecast, "advice": [*paid_before, *_advice(forecast, source)]}
    result["decision"] = _decide(forecast, at_each[0], source.given)
    # A result that names a saved file stays out of a cluster's log.
    saved = new_owner_file("forecasts", ".json")
    write_atomically(saved, json.dumps({"format_version": 1, "data": source.locations, **result}, indent=2))
    return result | {"saved": str(saved)}


def _open(options: PlanOptions) -> PrivateData[PlanOptions]:
    if release := find_release(options.data):
        raise InputError(f"a forecast needs true votes, but {release.folder} is a release")
    if (source := PrivateData.open(options.data, options)).is_thumbs:
        raise InputError("a forecast needs pairs of responses, and this data has thumbs; give --rows instead")
    return source


def _read(source: PrivateData[PlanOptions]) -> tuple[VotedPairs, tuple[int, int | None], int, list[str]]:
    """Give a sample, the counts of all rows and people, the count behind δ, and any word of earlier runs."""
    by_person = source.options.by_person
    with scratch() as temporary:
        source.settle_doubts(pairs := source.read(temporary), is_paying=False)
        sample = _sample(pairs, by_person=by_person)
        data, _ = VotedPairs.of(sample, temporary, _embed, by_annotator=by_person)
    if len(np.unique(data.prompts[data.rows.pairs[data.votes != Vote.TIE]])) < _FEWEST_PROMPTS:
        raise InputError(f"a forecast holds prompts out, so it needs votes on {_FEWEST_PROMPTS}; give --rows instead")
    counts = len(pairs), len(pairs.votes_by_person()) if by_person else None
    records, paid_before = pairs.snapshot.records(by_annotator=by_person), _paid_before(pairs.snapshot, source.options)
    return replace(data, share=data.rows.people_count / (counts[1] or counts[0])), counts, records, paid_before


def _sample(pairs: PrivatePairs, *, by_person: bool) -> PrivatePairs:
    """Take whole people, or else rows, by their hashes. If a few people have most of the rows, take some of theirs."""
    if len(pairs) <= _SAMPLED_ROWS:
        return pairs
    index, kept = pairs.snapshot.index, pairs.kept.copy()
    if by_person:
        people = np.unique(index["annotator"][kept])
        kept &= index["annotator"] <= people[min(len(people) - 1, max(2000, len(people) * _SAMPLED_ROWS // len(pairs)))]
    keys = joint_keys(index["low"], pairs.snapshot.keys["person"], pairs.snapshot.keys["id"])
    rows = np.flatnonzero(kept)
    kept[rows[np.argsort(keys[rows], kind="stable")[_SAMPLED_ROWS:]]] = False
    return replace(pairs, kept=kept)


def _editions(options: PlanOptions) -> int:
    """Give as many as `align` would choose."""
    return (options.annotators and risk.best_editions(options.size, options.annotators, options.budget)) or 1


def _paid_before(snapshot: Snapshot, options: PlanOptions) -> list[str]:
    ledger = ledger_at_hand(options.ledger)
    if not (ledger and ledger.may_spend(options.account) and (releases := payments_for(snapshot, ledger, FLIPS))):
        return []
    if options.fresh_coins:
        spent = sum(float(charge.cost.epsilon) for charge in releases)
        return [f"Rows of this data were released before, so the ε of a run with --fresh-coins adds to {spent:g}."]
    return [f"Rows of this data were released before. Flipped votes at up to {releases[0].cost} cost nothing more."]


def _embed(text: Comparison) -> tuple[Array, Array]:
    """Describe a pair by hashed words and length. An encoder would take minutes on a CPU."""
    first, second = (np.append(_words(own, _BUCKETS), math.log1p(len(own.strip()))) for own in text.responses)
    return first - second, _words(text.prompt[-1][1], _PROMPT_BUCKETS)


def _words(text: str, buckets: int) -> Array:
    words = set(_WORD.findall(text.strip()[:_CHARACTERS_READ].lower()))
    hashes = np.array([crc32(word.encode()) for word in words], np.int64)
    return np.bincount(hashes % buckets, 1 - 2.0 * (hashes >> 31), buckets) / math.sqrt(len(words) or 1)


def _compare(flips: VotePlan, central: CentralPlan, of_flips: Array, of_central: Array) -> dict[str, Any]:
    gain = agreement("central_gain", of_central, of_flips, draws=_DRAWS)
    return {
        "epsilon": central.epsilon,
        "central_delta": central.delta,
        "editions": central.editions,
        "max_per_annotator": flips.max_per_annotator,
        **agreement("flipped", of_flips),
        **agreement("central", of_central),
        **gain,
        # Central noise costs a δ, and bounds what can be learned, so on average it must win clearly.
        "choose": MECHANISM if gain["central_gain_interval"][0] > 0 else PRIVDPO.name,
    }


def _decide(forecast: dict[str, Any], options: PlanOptions, given: PlanOptions) -> dict[str, Any]:
    """Advise the least ε that keeps most of what can be learnt, or else the one that keeps the most."""
    rows, units = sorted(forecast["epsilons"], key=lambda row: row["epsilon"]), options.annotators or options.size

    def is_central(row: dict[str, Any]) -> bool:
        return row["choose"] == MECHANISM

    def quality(row: dict[str, Any]) -> str:
        return "central" if is_central(row) else "flipped"

    def is_enough(row: dict[str, Any]) -> bool:
        if is_central(row):
            return units * row["epsilon"] >= risk.ENOUGH_FOR_A_SUM
        return risk.of_flips(units, row["epsilon"]) >= risk.ENOUGH_VOTES

    usable, wanted = list(filter(is_enough, rows)), 0.5 + _GAIN_TO_KEEP * (forecast[NO_PRIVACY] - 0.5)
    if forecast[f"{NO_PRIVACY}_interval"][0] <= 0.5:
        # The forecast cannot tell the values of ε apart, so the usual one stands.
        row = min(usable or rows, key=lambda row: abs(math.log(row["epsilon"])))
    else:
        good = (row for row in usable if row[quality(row)] >= wanted)
        row = next(good, max(usable or rows, key=lambda row: row[quality(row)]))
    settings = {"protect": "person" if options.by_person else "row", "method": row["choose"], "epsilon": row["epsilon"]}
    settings["editions"] = row["editions"] if is_central(row) and row["editions"] > 1 else None
    settings["max_per_annotator"] = (
        None if is_central(row) or row["max_per_annotator"] == 1 else row["max_per_annotator"]
    )
    reading = given.model_dump(include=set(given.given(*given.private_only(), "account", "ledger")))
    # Rows from Python have no lasting path.
    data = ["DATA"] if SPOOLED in given.data[0] else given.data
    places = {"data": data, "model": given.model or "MODEL", "out": "run"}
    guarantee = Guarantee(Unit.VOTE, as_typed(row["epsilon"]), as_typed(row["central_delta"] if is_central(row) else 0))
    return settings | {
        "too_few_people": not usable,
        "agreement": row[quality(row)],
        "agreement_interval": row[f"{quality(row)}_interval"],
        "best_guess": risk.best_guess(guarantee),
        "command": command_line("align", "data", places | reading | settings),
    }


def _advice(forecast: dict[str, Any], source: PrivateData[PlanOptions]) -> Iterator[str]:
    if forecast[f"{NO_PRIVACY}_interval"][0] <= 0.5:
        yield "Even without privacy, words and length cannot be told to predict these votes, so this says little of ε."
    if not source.options.by_person:
        flag = "--protect person" if source.reader.annotator_column else "--annotator-column"
        yield f"This protects single votes. If people gave several, {flag} forecasts protecting each person."
    yield "This is a small reward on words and length, fitted to four fifths of the prompts. A model may learn more."
