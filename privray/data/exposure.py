"""Ways in which the text alone can tell a vote, whatever ε is.

Each way singles out one response of a pair, and none looks at a vote, so its count may go on a receipt.
Whether the response that is singled out is the winner only the owner can tell, with `inspect`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from privray.data.snapshot import ENDS_THE_QUESTION, IS_LONG, Keys, Mask, Snapshot, is_among, joint_keys
from privray.privacy.facts import Facts

Checksums = NDArray[np.uint32]

QUOTED, _ONE_AGAINST_MANY, _UNPAIRED = "quoted", "one_against_many", "unpaired"

# What each way's rows have in common.
WAYS = {
    QUOTED: "a response that another row's prompt quotes, and conversations usually go on from the winner",
    "in_own_prompt": "a prompt that holds one of its own two responses",
    _ONE_AGAINST_MANY: "a response that meets several others which meet nothing else, as one winner does its losers",
    "stock_response": "a response that many other prompts have too, as a canned loser does",
    "formatting": "a stray mark on one response only, as if the two came from different sources",
    "reasoning": "reasoning in one response only, as if the two came from different sources",
    _UNPAIRED: "one other thumb on the same prompt, as if both came from one vote on a pair, which they show twice",
}

# Each way happens by chance in a row or two of clean data, where it says nothing. These counts do not, and a leak
# is no smaller for being in a large file.
_FEW, _SEVERAL, _MANY = 3, 5, 10
_PARTS = 4


def receipt_limits(facts: Facts) -> list[str]:
    limits = [
        f"The votes on {count:,} rows with {WAYS[way]}. The text itself may give those away."
        for way, count in from_facts(facts).items()
    ]
    if facts.kept_telling_rows:
        limits.insert(0, "Any vote that the text gives away: --no-drop-quoting-rows kept such rows as they were.")
    return limits


def as_facts(counts: dict[str, int]) -> Facts:
    facts, others = Facts(quoted_rows=counts.get(QUOTED, 0)), {way: n for way, n in counts.items() if way != QUOTED}
    return facts | Facts(exposed_rows=others) if others else facts


def from_facts(facts: Facts) -> dict[str, int]:
    return {way: count for way, count in ({QUOTED: facts.quoted_rows} | facts.exposed_rows).items() if count}


@dataclass(frozen=True)
class Patterns:
    """The ways that need no quotation, judged on a whole input. `sides` has [rows, 2] for each one found.

    The ways in `groups` show only while a group has several distinct pairs. Those have each row's group.
    """

    sides: dict[str, Mask]
    groups: dict[str, Keys]
    pairs: Keys

    @staticmethod
    def of(snapshot: Snapshot) -> "Patterns":
        traits, pairs = snapshot.traits, snapshot.keys["text"]
        prompts, responses = traits["prompt"], traits["responses"]
        if snapshot.is_thumbs:
            # The other ways set one response against the other, and a thumb has no other.
            voters = joint_keys(prompts, snapshot.keys["person"])
            found = {
                "stock_response": _stock_thumbs(prompts, traits["response_words"]),
                _UNPAIRED: _unpaired(voters, pairs),
            }
            groups = {_UNPAIRED: voters}
        else:
            candidates = np.column_stack([joint_keys(prompts, side) for side in responses.T])
            hubs = _one_against_many(prompts, candidates, pairs)
            found = {
                "in_own_prompt": _in_own_prompt(traits["echo"]),
                _ONE_AGAINST_MANY: hubs,
                "stock_response": _stock_responses(prompts, traits["response_words"]),
                "formatting": _stray(traits["marks"][..., 0], responses) | _stray(traits["marks"][..., 1], responses),
                "reasoning": _stray(traits["marks"][..., 2], responses),
            }
            groups = {_ONE_AGAINST_MANY: np.where(hubs[:, 0], candidates[:, 0], candidates[:, 1])}
        found = {way: sides for way, sides in found.items() if sides.any()}
        return Patterns(found, {way: own for way, own in groups.items() if way in found}, pairs)

    def shown_by(self, kept: Mask) -> dict[str, Mask]:
        """Give what is left of each way in the `kept` rows."""
        shown = {way: sides & kept[:, None] for way, sides in self.sides.items()}
        for way, groups in self.groups.items():
            rows = np.flatnonzero(shown[way].any(axis=1))
            shown[way][rows[_distinct_in(groups[rows], self.pairs[rows]) == 1]] = False
        return shown

    def removable(self, way: str, kept: Mask, released: Mask) -> Mask:
        """Mark the rows to leave out. A group keeps one pair, chosen by its text: a `released` one if it can."""
        rows = self.sides[way].any(axis=1) & kept
        if (groups := self.groups.get(way)) is not None:
            own = np.flatnonzero(rows)
            own = own[np.lexsort((self.pairs[own], ~released[own], groups[own]))]
            firsts = own[np.searchsorted(groups[own], groups[own])]
            rows[own[self.pairs[own] == self.pairs[firsts]]] = False
        return rows


def _alone(sides: Mask) -> Mask:
    return sides & ~sides[:, ::-1]


def _if_at_least(fewest: float, sides: Mask) -> Mask:
    return sides & (sides.sum() >= fewest)


def _in_own_prompt(echo: NDArray[np.uint8]) -> Mask:
    """A summary may copy a sentence now and then, and a choice among options is always in its question."""
    alone, is_last, is_long = _alone(echo > 0), echo & ENDS_THE_QUESTION > 0, echo & IS_LONG > 0
    return (
        _if_at_least(_FEW, alone & is_last & is_long)
        | _if_at_least(_MANY, alone & is_last)
        | _if_at_least(2 * _MANY, alone & is_long)
        | _if_at_least(max(_MANY, len(echo) / 5), alone)
    )


def _one_against_many(prompts: Checksums, candidates: Keys, pairs: Keys) -> Mask:
    """Mark each response that meets several others, none of which meets a third."""
    sides = np.zeros(candidates.shape, np.bool_)
    rows = np.flatnonzero(_occurrences(prompts) > 1)
    firsts, places = np.unique(pairs[rows], return_index=True, return_inverse=True)[1:]
    firsts = rows[firsts]
    prompts, candidates = prompts[firsts], candidates[firsts]

    opponents = _occurrences(candidates)
    is_hub = (opponents > 1) & ~is_among(candidates, candidates[opponents[:, ::-1] > 1])
    found = is_hub & (opponents >= _FEW)
    found &= len(np.unique(candidates[found])) >= _FEW
    # Two pairs that people drew freely often share a response. That tells only if few prompts have anything else.
    with_hubs, with_several = (len(np.unique(prompts[own])) for own in (is_hub.any(axis=1), _occurrences(prompts) > 1))
    if with_hubs >= max(_FEW, 0.8 * with_several):
        found = is_hub
    sides[rows] = found[places]
    return sides


def _stock_responses(prompts: Checksums, responses: Checksums) -> Mask:
    """Mark each response that answers several prompts, where its opponent answers far fewer."""
    uses = _distinct_in(responses, prompts[:, None])
    return (uses >= _SEVERAL) & ((uses[:, ::-1] < _SEVERAL) | (uses >= _SEVERAL * uses[:, ::-1]))


def _stock_thumbs(prompts: Checksums, responses: Checksums) -> Mask:
    is_stock = _distinct_in(responses[:, 0], prompts) >= _MANY
    return np.column_stack([is_stock, np.zeros_like(is_stock)])


def _unpaired(voters: Keys, pairs: Keys) -> Mask:
    """TRL makes thumbs from pairs so. It marks both sides, as the text does not say which of the two is up."""
    rows = _if_at_least(2 * _SEVERAL, _distinct_in(voters, pairs) == 2)
    return np.column_stack([rows, rows])


def _stray(marks: NDArray[np.uint16], responses: Checksums) -> Mask:
    """Mark the responses with a mark that is on one side of many pairs, and hardly ever on both."""
    is_on_both = marks[:, 0] == marks[:, 1]
    alone = (marks > 0) & ~is_on_both[:, None]
    on_both = np.bincount(marks[is_on_both, 0], minlength=1 << 16)[marks[alone]]
    sides = np.zeros(marks.shape, np.bool_)
    sides[alone] = _distinct_in(marks[alone], responses[alone]) >= _MANY * (1 + on_both)
    return sides


def _occurrences(values: NDArray[Any]) -> NDArray[np.int32]:
    counts = np.empty(values.shape, np.int32)
    for part in _parts(values):
        _, places, found = np.unique(values[part], return_inverse=True, return_counts=True)
        counts[part] = found[places]
    return counts


def _distinct_in(groups: NDArray[Any], members: NDArray[Any]) -> NDArray[np.int32]:
    """For each entry, count the distinct members of its group."""
    counts, members = np.ones(groups.shape, np.int32), np.broadcast_to(members, groups.shape)
    for part in _parts(groups):
        in_order = np.sort(own := groups[part])
        # Most groups have one entry, and are spared the rest.
        part[part.copy()] = is_among(own, in_order[1:][in_order[1:] == in_order[:-1]])
        places = np.unique(groups[part], return_inverse=True)[1]
        firsts = np.unique(joint_keys(places, members[part]), return_index=True)[1]
        counts[part] = np.bincount(places[firsts])[places]
    return counts


def _parts(hashes: NDArray[Any]) -> Iterator[Mask]:
    """Split entries so that equal ones stay together. Counting all at once would take 50 bytes for each."""
    last_bits = hashes.astype(np.uint8) % _PARTS
    return (last_bits == number for number in range(_PARTS))
