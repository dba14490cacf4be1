"""Lay pairs out as prefix trees, with no padding and each token once, and share the passes among workers."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class TokenPair:
    """A prompt and its responses, in text order. Each has at least one token. A thumb has one response.

    Where a response is several turns, `scored` has a mask for each response: the model reads the user's and the
    tools' tokens in it, but is scored on its own alone. A response's first and last tokens are always scored.
    """

    prompt: Tokens
    responses: tuple[Tokens, ...]
    scored: tuple[NDArray[np.bool_], ...] | None = None

    @property
    def masks(self) -> tuple[NDArray[np.bool_], ...]:
        return self.scored or tuple(np.ones(len(response), np.bool_) for response in self.responses)

    @property
    def lengths(self) -> list[int]:
        """How many tokens of each response are scored."""
        return [int(mask.sum()) for mask in self.masks]

    def only(self, side: int) -> "TokenPair":
        return TokenPair(self.prompt, (self.responses[side],), self.scored and (self.scored[side],))

    @property
    def size(self) -> int:
        """The most input tokens that it takes in a packed sequence."""
        return len(self.prompt) + sum(len(response) - 1 for response in self.responses)

    @property
    def inputs(self) -> list[Tokens]:
        """What the model reads for each response, whose last token is only ever a target."""
        return [np.concatenate([self.prompt, response[:-1]], dtype=np.int32) for response in self.responses]


# Sharded workers must all run a pass whenever one does, so one with nothing to do runs this.
FILLER = TokenPair(np.zeros(1, np.int32), (np.zeros(1, np.int32), np.zeros(1, np.int32)))


@dataclass(frozen=True)
class PackedSequence:
    """The prefix tree of some pairs' inputs, depth first: texts that start alike hold that start once.

    The hidden state at `sources[i]` predicts `targets[i]`, a scored token of response number `owners[i]`.
    `runs` cuts the sequence into branches, giving each one's length and how many tokens it sees, itself
    included. `keys` lists those tokens, run after run.
    """

    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]
    owners: NDArray[np.int64]
    keys: NDArray[np.int64]
    runs: list[tuple[int, int]]


def pack(pairs: Sequence[TokenPair]) -> PackedSequence:
    texts = [text for pair in pairs for text in pair.inputs]
    inputs, positions, keys, runs = [], [], [], []
    paths: dict[int, NDArray[np.int64]] = {}
    end, before, path = 0, texts[0][:0], np.empty(0, np.int64)
    # In sorted order, a text shares no more with any earlier one than with the last.
    for index in sorted(range(len(texts)), key=lambda index: texts[index].tobytes()):
        text = texts[index]
        shared = _shared_start(before, text)
        paths[index] = path = np.concatenate([path[:shared], end + np.arange(len(text) - shared)])
        if shared < len(text):
            inputs.append(text[shared:])
            positions.append(np.arange(shared, len(text)))
            keys.append(path)
            runs.append((len(text) - shared, len(text)))
        end, before = end + len(text) - shared, text
    responses = [side for pair in pairs for side in zip(pair.responses, pair.masks, strict=True)]
    sources = [paths[index][-len(response) :][scored] for index, (response, scored) in enumerate(responses)]
    targets = [response[scored] for response, scored in responses]
    owners = np.repeat(np.arange(len(targets)), list(map(len, targets)))
    join = partial(np.concatenate, dtype=np.int64)
    return PackedSequence(join(inputs), join(positions), join(sources), join(targets), owners, join(keys), runs)


def _shared_start(one: Tokens, other: Tokens) -> int:
    most = min(len(one), len(other))
    differs = one[:most] != other[:most]
    return int(differs.argmax()) if differs.any() else most


def related_order(pairs: Iterable[TokenPair]) -> NDArray[np.int64]:
    """An order in which pairs that start alike are neighbours. It reads their text alone, and holds none of it."""
    keys = np.fromiter(map(_related_key, pairs), np.dtype((np.uint32, len(_DEPTHS) + 3)))
    return np.lexsort(keys.T[::-1])


_DEPTHS = (8, 16, 24, 32, 40, 48, 64, 96, 128, 192, 256, 512)


def _related_key(pair: TokenPair) -> list[int]:
    parts = (*(pair.prompt[:depth] for depth in _DEPTHS), pair.prompt, pair.responses[0], pair.responses[-1])
    return [zlib.crc32(part.tobytes()) for part in parts]


def related_parts(pairs: Iterable[TokenPair], tokens: int) -> Iterator[list[TokenPair]]:
    """Cut a stream of pairs where it has had about `tokens` tokens of distinct text."""
    part, seen, size = [], set[bytes](), 0
    for pair in pairs:
        part.append(pair)
        for piece in (pair.prompt, *pair.responses):
            # A repeat takes no computing, but some memory.
            size += len(piece) // 64 + 1 if (key := piece.tobytes()) in seen else len(piece)
            seen.add(key)
        if size >= tokens:
            yield part
            part, seen, size = [], set(), 0
    if part:
        yield part


def each_response(pairs: Sequence[TokenPair]) -> list[TokenPair]:
    """With no loss to compute, responses need not stay in pairs, and one that is in many pairs then runs once."""
    return [pair.only(side) for pair in pairs for side in range(len(pair.responses))]


def share(sizes: Sequence[int], workers: int, row_tokens: int) -> list[list[list[int]]]:
    """For each worker, its passes, each a list of indexes into `sizes`.

    Every worker gets as many passes, some perhaps empty, and those that run side by side have about as
    many tokens. A pass exceeds `row_tokens` only to hold a single longer pair.
    """
    longest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    rounds = max(1, -(-sum(min(size, row_tokens) for size in sizes) // (workers * row_tokens)))
    while True:
        passes: list[list[int]] = [[] for _ in range(rounds * workers)]
        loads = np.zeros(len(passes), np.int64)
        for index in longest_first:
            lightest = int(loads.argmin())
            passes[lightest].append(index)
            loads[lightest] += sizes[index]
        if all(load <= row_tokens or len(one) == 1 for one, load in zip(passes, loads, strict=True)):
            passes = [passes[index] for index in np.argsort(-loads, kind="stable")]
            return [passes[worker::workers] for worker in range(workers)]
        rounds += 1 + rounds // 16


def share_packed(pairs: Sequence[TokenPair], workers: int, row_tokens: int) -> list[list[list[int]]]:
    """Share `pairs` out by index. Those that start alike stay together, and what they share counts once."""
    texts = [pair.inputs for pair in pairs]
    order = sorted(range(len(pairs)), key=lambda index: [text.tobytes() for text in texts[index]])
    # What every text starts with (a system message, say) is in each pass once, whichever pairs it has.
    common = min((_shared_start(texts[0][0], text) for own in texts for text in own), default=0)
    alone = [_growth([texts[index][0][:common]], texts[index]) for index in order]
    added = alone[:1] + [_growth(texts[before], texts[index]) for before, index in pairwise(order)]
    room = max(1, row_tokens - common)
    # No tree is so large that other workers idle while one runs it.
    most, starts, ends = min(room, sum(added) // workers), list(range(len(order))), list(range(len(order)))
    sizes = dict(enumerate(alone))
    # Neighbours are joined, those that share most first, so that a cut falls where it costs least.
    for right in sorted(range(1, len(order)), key=lambda place: added[place] - alone[place]):
        left, saved = starts[right - 1], alone[right] - added[right]
        joined, (one, other) = sizes[left] + sizes[right] - saved, (pairs[order[place]] for place in (left, right))
        # Two lone responses to a prompt are no more than a pair.
        is_pair = len(one.responses) == ends[right] - left == 1 and np.array_equal(one.prompt, other.prompt)
        if is_pair or (16 * saved >= alone[right] and joined <= max(most, sizes[left], sizes[right])):
            starts[ends[right]], ends[left], sizes[left] = left, ends[right], joined
            del sizes[right]
    trees = [order[left : ends[left] + 1] for left in sizes]
    shares = share(list(sizes.values()), workers, room)
    return [[[index for tree in one for index in trees[tree]] for one in own] for own in shares]


def _growth(tree: list[Tokens], texts: list[Tokens]) -> int:
    """The tokens that `texts` add to the prefix tree of others."""
    total = 0
    for number, text in enumerate(texts):
        new = len(text) - max((_shared_start(text, other) for other in tree + texts[:number]), default=0)
        # A branch gathers the keys of its whole path, so a short one on a long path is not as cheap as it looks.
        total += new and max(new, len(text) // 16)
    return total


def share_padded(pairs: Sequence[TokenPair], workers: int, row_tokens: int) -> list[list[list[int]]]:
    """Share `pairs` out by index, with each response a sequence that is padded to its pass's longest."""
    lengths = [len(pair.prompt) + max(map(len, pair.responses)) for pair in pairs]
    passes: list[list[int]] = []
    for index in sorted(range(len(pairs)), key=lambda index: -lengths[index]):
        last = passes[-1] if passes else []
        sequences = (len(last) + 1) * len(pairs[index].responses)
        if last and sequences * lengths[last[0]] <= row_tokens and len(last) < len(pairs) / workers:
            last.append(index)
        else:
            passes.append([index])
    passes += [[] for _ in range(-len(passes) % workers if passes else workers)]
    return [passes[worker::workers] for worker in range(workers)]


def share_singly(pairs: Sequence[TokenPair], workers: int) -> list[list[list[int]]]:
    """Share pairs out one to a pass, each on a worker that its own tokens choose.

    Balancing the load would let one pair send another to a device that rounds differently.
    """
    shares: list[list[list[int]]] = [[] for _ in range(workers)]
    for index in sorted(range(len(pairs)), key=lambda index: -pairs[index].size):
        tokens = np.concatenate([pairs[index].prompt, *pairs[index].responses])
        shares[zlib.crc32(tokens.tobytes()) % workers].append([index])
    rounds = max(1, *map(len, shares))
    return [own + [[] for _ in range(rounds - len(own))] for own in shares]
