"""`privray plan DATA`: forecast quality against ε from the owner's own votes. Nothing is charged or published."""

import json
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any
from zlib import crc32

import numpy as np

from privray.artifacts.releases import find_release
from privray.data.pairs import Comparison, Vote
from privray.data.snapshot import Snapshot
from privray.ledger.opening import ledger_at_hand
from privray.mechanisms.central import MECHANISM, CentralPlan
from privray.mechanisms.votes.randomized_response import MECHANISM as FLIPS
from privray.mechanisms.votes.randomized_response import VotePlan
from privray.methods import PRIVDPO
from privray.privacy.accounting import default_delta
from privray.reward.from_a_sum import Array
from privray.runtime.errors import InputError
from privray.runtime.home import owner_folder, scratch
from privray.runtime.storage import write_atomically
from privray.workflows.inputs import PrivateData
from privray.workflows.plan import schedule
from privray.workflows.plan.options import PlanOptions
from privray.workflows.plan.simulation import LONGER_WINS, NO_PRIVACY, VotedPairs, agreement, simulate
from privray.workflows.release.earlier import payments_for

_FOLDS, _DRAWS = 5, 10
# With fewer prompts than this, resampling them gives no interval worth the name.
_FEWEST_PROMPTS = 10
_BUCKETS, _CHARACTERS_READ = 256, 2000
_WORD = re.compile(r"\w+|[^\w\s]")


def run(options: PlanOptions) -> dict[str, Any]:
    source = _open(options)
    options = source.options
    data, records, paid_before = _read(source)
    people = data.rows.people_count if options.by_person else None
    sized = options.model_copy(update={"rows": len(data.votes), "annotators": people})
    at_each = [sized.model_copy(update={"epsilon": epsilon}) for epsilon in options.epsilons or [options.budget]]
    delta = options.delta or default_delta(records)
    arms = [
        (
            VotePlan(own.budget, (own.max_per_annotator or schedule.best_cap(own)) if people else None),
            CentralPlan.calibrated(own.budget, delta, by_annotator=bool(people)),
        )
        for own in at_each
    ]
    folds = (data.prompts % _FOLDS == fold for fold in range(_FOLDS))
    tallies = simulate(data, folds, [arm for both in arms for arm in both], _DRAWS)
    forecast = {
        "prompts": int(data.prompts.max()) + 1,
        "ties": int((data.votes == Vote.TIE).sum()),
        **agreement(LONGER_WINS, tallies[LONGER_WINS]),
        **agreement(NO_PRIVACY, tallies[NO_PRIVACY]),
        "epsilons": [_compare(flips, central, tallies[flips], tallies[central]) for flips, central in arms],
    }
    result = schedule.run(at_each[0]) | {"forecast": forecast, "advice": [*paid_before, *_advice(forecast, source)]}
    # A result that names a saved file stays out of a cluster's log.
    saved = owner_folder("forecasts") / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.json"
    write_atomically(saved, json.dumps({"format_version": 1, "data": source.locations, **result}, indent=2))
    return result | {"saved": str(saved)}


def _open(options: PlanOptions) -> PrivateData[PlanOptions]:
    if release := find_release(options.data):
        raise InputError(f"a forecast needs true votes, but {release.folder} is a release")
    if (source := PrivateData.open(options.data, options)).is_thumbs:
        raise InputError("a forecast needs pairs of responses, and this data has thumbs; give --rows instead")
    return source


def _read(source: PrivateData[PlanOptions]) -> tuple[VotedPairs, int, list[str]]:
    by_person = source.options.by_person
    with scratch() as temporary:
        source.settle_doubts(pairs := source.read(temporary), is_paying=False)
        data, _ = VotedPairs.of(pairs, temporary, _difference, by_annotator=by_person)
    if len(np.unique(data.prompts[data.rows.pairs[data.votes != Vote.TIE]])) < _FEWEST_PROMPTS:
        raise InputError(f"a forecast holds prompts out, so it needs votes on {_FEWEST_PROMPTS}; give --rows instead")
    return data, pairs.snapshot.records(by_annotator=by_person), _paid_before(pairs.snapshot, source.options)


def _paid_before(snapshot: Snapshot, options: PlanOptions) -> list[str]:
    ledger = ledger_at_hand(options.ledger)
    if not (ledger and ledger.may_spend(options.account) and (releases := payments_for(snapshot, ledger, FLIPS))):
        return []
    if options.fresh_coins:
        spent = sum(float(charge.cost.epsilon) for charge in releases)
        return [f"Rows of this data were released before, so the ε of a run with --fresh-coins adds to {spent:g}."]
    return [f"Rows of this data were released before. Flipped votes at up to {releases[0].cost} cost nothing more."]


def _difference(text: Comparison) -> Array:
    return _features(text.first.strip()) - _features(text.second.strip())


def _features(response: str) -> Array:
    """Its hashed set of words, at unit length, and its log length. An encoder would take minutes on a CPU."""
    words = set(_WORD.findall(response[:_CHARACTERS_READ].lower()))
    hashes = np.array([crc32(word.encode()) for word in words], np.int64)
    counts = np.bincount(hashes % _BUCKETS, 1 - 2.0 * (hashes >> 31), _BUCKETS)
    return np.append(counts / math.sqrt(len(words) or 1), math.log1p(len(response)))


def _compare(flips: VotePlan, central: CentralPlan, of_flips: Array, of_central: Array) -> dict[str, Any]:
    gain = agreement("central_gain", of_central, of_flips, draws=_DRAWS)
    return {
        "epsilon": central.epsilon,
        "central_delta": central.delta,
        "max_per_annotator": flips.max_per_annotator,
        **agreement("flipped", of_flips),
        **agreement("central", of_central),
        **gain,
        # Central noise costs a δ, and bounds what can be learned, so on average it must win clearly.
        "choose": MECHANISM if gain["central_gain_interval"][0] > 0 else PRIVDPO.name,
    }


def _advice(forecast: dict[str, Any], source: PrivateData[PlanOptions]) -> Iterator[str]:
    def where(method: str) -> str:
        return ", ".join(f"{row['epsilon']:g}" for row in forecast["epsilons"] if row["choose"] == method)

    if forecast[f"{NO_PRIVACY}_interval"][0] <= 0.5:
        yield "Even without privacy, words and length cannot be told to predict these votes, so this says little of ε."
    if epsilons := where(MECHANISM):
        yield (
            f"Choose --method central at ε = {epsilons}, if you can accept a δ and a release that cannot be extended: "
            "it beats flipped votes there by more than chance."
        )
    if epsilons := where(PRIVDPO.name):
        yield (
            f"Keep privdpo at ε = {epsilons}. Central noise is not clearly better there, and flipped votes need no δ "
            "and can be extended."
        )
    if not source.options.by_person:
        flag = "--protect person" if source.reader.annotator_column else "--annotator-column"
        yield f"This protects single votes. If people gave several, {flag} forecasts protecting each person."
    yield "This is a small reward on words and length, fitted to four fifths of the prompts. A model may learn more."
