"""What the methods that protect whole records share."""

from privray.data.selection import PrivatePairs
from privray.mechanisms.dp_sgd import record_guarantee
from privray.methods.rules import Rules, Settings, required_epsilon
from privray.privacy.accounting import default_delta
from privray.privacy.guarantee import Guarantee


class ByRecord(Rules):
    def cost(self, settings: Settings, count: int | None = None) -> Guarantee:
        delta = settings.delta or (default_delta(count) if count else 0)
        return record_guarantee(required_epsilon(settings), delta, settings.by_person)

    def public_count(self, settings: Settings, pairs: PrivatePairs) -> int:
        """How many rows were usable is a secret."""
        return pairs.snapshot.records(by_annotator=settings.by_person)
