"""`privray audit membership`: can the pairs behind a model or a synthetic set be told from others?"""

import math
from functools import partial
from typing import Any

from privray.artifacts.releases import Release, SyntheticSet
from privray.artifacts.rewards import LinearRewards
from privray.auditing import attacks
from privray.evaluation.subjects import Trained
from privray.privacy.guarantee import Unit
from privray.privacy.receipt import read_receipt
from privray.reports.pages import save_findings
from privray.reward.linear import Rewards
from privray.runtime.errors import InputError
from privray.runtime.home import scratch
from privray.runtime.locations import locate
from privray.runtime.tasks import placed
from privray.workflows.audit.options import MembershipAuditOptions
from privray.workflows.inputs import require_pairs
from privray.workflows.measuring.samples import data_behind, read_both


def run(options: MembershipAuditOptions) -> dict[str, Any]:
    receipt = read_receipt(folder := locate(options.target))
    release = None if receipt.base_model else Release.open(folder)
    if release and not isinstance(release, SyntheticSet):
        raise InputError(f"{folder} holds its pairs' text verbatim, so their membership is no secret")
    data = data_behind(folder, options.data, options)
    if data.has_votes:
        require_pairs(data, "`privray audit membership`")
    with scratch() as temporary:
        samples = read_both(folder, data, options.held_out, options.max_pairs, temporary)
        if release:
            signals = partial(
                attacks.set_signals,
                release.pairs,
                Rewards.load(folder),
                LinearRewards.of(release, options.encoder).models,
            )
            inside, outside = placed([partial(signals, sample) for sample in samples])
        else:
            inside, outside = map(partial(attacks.model_signals, Trained.open(folder)), samples)
    found = {name: attacks.attack(inside[name], outside[name]) for name in inside}
    # A guarantee for votes says nothing of membership.
    is_covered = receipt.unit in (Unit.RECORD, Unit.ANNOTATOR_RECORDS)
    for rate in (rate for attack in found.values() for rate in attack["rates"]):
        allowed = math.exp(receipt.epsilon or 0) * rate["false_positive_rate"] + (receipt.delta or 0)
        rate["most_allowed"] = min(allowed, 1.0) if is_covered else None
    result = {
        "target": str(folder),
        **receipt.model_dump(mode="json", include={"mechanism", "unit", "epsilon", "delta"}),
        "members": len(samples[0]),
        "non_members": len(samples[1]),
        "attacks": found,
    }
    return save_findings("audit membership", result, data=data.locations)
