"""Find the prompts that quote another row's response. A conversation usually goes on from the winner.

Where a prompt is a list of turns, each reply in it is matched by its `exchange`. Flat text has no turns that can be
relied on, so there each response leaves a needle, which is looked for in the words of every prompt.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import Any, AnyStr
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

# A prompt at `position` quotes the response that has this `key`, which is an exchange or a needle's.
QUOTES = np.dtype([("position", "<i8"), ("key", "<u8")])

# A needle is some words, known by their `length` and `checksum`. Its `anchor` hashes the bytes that start `offset`
# into it. If it has a reply, that must follow it. `slot` is twice its row's position, plus its side. A stored format.
NEEDLE = np.dtype(
    [
        ("anchor", "<u8"),
        *((name, "<u4") for name in ("offset", "length", "checksum", "reply_length", "reply_checksum", "slot")),
    ]
)
_ANCHOR_BYTES = 16
_DRAFT = np.dtype([("anchor", "<u8", 2), *NEEDLE.descr[1:]])
_pack_draft = struct.Struct(f"<{_ANCHOR_BYTES}s6I").pack

# A shorter response, such as "Yes, of course", may be in an unrelated prompt by chance.
LONG_RESPONSE = 32
# How much of a prompt's end tells its conversation from others, and how far a marker may put the reply from it.
_CUE_BYTES, _MARKER_BYTES = 64, 64
_CANDIDATES_AT_ONCE = 1 << 21
# The arrays for so much text stay in the processor's cache.
_BYTES_AT_ONCE = 1 << 19
_SPACE, _ABSENT = ord(" "), 0xFF


def exchange(asked: str, said: str) -> bytes:
    """Hash a response together with the turn that it answers."""
    return hashlib.sha256(f"{asked.strip()}\0{said.strip()}".encode()).digest()[:8]


def _draft(prompt: bytes, response: bytes, slot: int) -> bytes:
    """Describe what a prompt holds if it quotes this response. It may be nothing.

    A long response is its own needle. One that is short, or that its own prompt holds already, counts only where it
    follows the end of that prompt.
    """
    if len(response) >= LONG_RESPONSE and not holds(prompt, response):
        needle, reply = response, b""
    elif response.strip() and len(prompt) >= _ANCHOR_BYTES:
        needle, reply = _cue(prompt), response[:_CUE_BYTES]
    else:
        return b""
    # Many responses start or end alike, but few share their middle.
    size = len(needle)
    offset = needle.rfind(b" ", 0, (size // 2 if size >= 2 * _ANCHOR_BYTES else size - _ANCHOR_BYTES) + 1)
    anchor = needle[offset : offset + _ANCHOR_BYTES]
    return _pack_draft(anchor, offset, size, crc32(needle), len(reply), crc32(reply), slot)


def holds(text: AnyStr, part: AnyStr) -> bool:
    """Say whether `part in text`. Python prepares a long search at some cost, so a short one goes first."""
    return part[:_ANCHOR_BYTES] in text and part in text


def _cue(prompt: bytes) -> bytes:
    """Take the end of a prompt, and more of it while that is only a template which the prompt repeats."""
    size = _CUE_BYTES
    while (start := prompt.rfind(b" ", 0, max(0, len(prompt) - size))) > 0:
        if prompt.find(prompt[start:]) == start:
            return prompt[start:]
        size *= 2
    return prompt


def needles_of(prompts: list[bytes], responses: list[bytes]) -> NDArray[Any]:
    """Give the needles of the responses. All text is as `words` spells it, and each prompt has two responses."""
    drafts = [_draft(prompts[slot // 2], response, slot) for slot, response in enumerate(responses)]
    drafted = np.frombuffer(b"".join(drafts), _DRAFT)
    needles = np.empty(len(drafted), NEEDLE)
    for name in (NEEDLE.names or ())[1:]:
        needles[name] = drafted[name]
    needles["anchor"] = _anchors(drafted["anchor"][:, 0], drafted["anchor"][:, 1])
    return needles


def needle_keys(needles: NDArray[Any]) -> NDArray[np.uint64]:
    checksums = needles["checksum"].astype(np.uint64) << np.uint64(32) | needles["reply_checksum"]
    return needles["anchor"] ^ checksums


def _anchors(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed = first * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(32)) ^ second) * np.uint64(0xD6E8FEB86659FD93)


class Finder:
    """Looks for all the needles at once, in a time that grows with the prompts' words and hardly with the needles."""

    def __init__(self, needles: NDArray[Any]) -> None:
        # The needles themselves are not copied, since there are two for each row.
        order = np.unique(needle_keys(needles), return_index=True)[1]
        self._needles, self._order = needles, order[np.argsort(needles["anchor"][order])]
        self._anchors = needles["anchor"][self._order]
        # By an anchor's first bits: the fewest bytes that must come before and after it. A look here rules out nearly
        # every word.
        bits = min(26, len(order).bit_length() + 4)
        self._shift = np.uint64(64 - bits)
        self._before, self._after = np.full((2, 1 << bits), _ABSENT, np.uint8)
        after = needles["length"] - needles["offset"] + (needles["reply_length"] > 0)
        for table, needed in ((self._before, needles["offset"]), (self._after, after)):
            np.minimum.at(table, needles["anchor"] >> self._shift, needed.clip(max=_ABSENT - 1).astype(np.uint8))

    def quotes(self, prompts: bytes, first_position: int) -> NDArray[Any]:
        """Search `prompts`, which has each prompt's words and then a line end."""
        found, begin = list[tuple[int, int]](), 0
        while begin < len(prompts):
            end = prompts.find(b"\n", begin + _BYTES_AT_ONCE) + 1 or len(prompts)
            some = prompts[begin:end]
            found += [
                (first_position + row, key)
                for start, row, needle, key in self._candidates(some)
                if _is_at(some, start, *needle)
            ]
            begin, first_position = end, first_position + some.count(b"\n")
        return np.array(found, QUOTES)

    def _candidates(self, prompts: bytes) -> Iterator[tuple[int, int, tuple[int, ...], int]]:
        text = np.frombuffer(prompts + bytes(_ANCHOR_BYTES), np.uint8)
        ends = np.flatnonzero(text == ord("\n"))
        spaces = np.flatnonzero(text == _SPACE)
        rows = np.repeat(np.arange(len(ends)), np.diff(np.searchsorted(spaces, ends), prepend=0))
        eight_bytes_from = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
        anchors = _anchors(eight_bytes_from[spaces], eight_bytes_from[spaces + 8])

        cells = (anchors >> self._shift).view(np.int64)
        likely = np.flatnonzero(self._after[cells] <= (ends[rows] - spaces).clip(max=_ABSENT - 1))
        row_starts = np.concatenate([[0], ends + 1])
        likely = likely[self._before[cells[likely]] <= spaces[likely] - row_starts[rows[likely]]]
        # Sorted lookups are several times quicker than scattered ones.
        likely = likely[np.argsort(anchors[likely])]
        firsts = np.searchsorted(self._anchors, anchors[likely])
        counts = np.searchsorted(self._anchors, anchors[likely], side="right") - firsts
        for part in np.array_split(np.arange(len(likely)), 1 + int(counts.sum()) // _CANDIDATES_AT_ONCE):
            own = counts[part]
            hits = np.repeat(likely[part], own)
            places = np.repeat(firsts[part] - np.cumsum(own) + own, own) + np.arange(len(hits))
            needles = self._needles[self._order[places]]
            starts = spaces[hits] - needles["offset"]
            lasts = starts + needles["length"] - 1
            fits = (starts >= 0) & (lasts + (needles["reply_length"] > 0) < ends[rows[hits]])
            fits[fits] = (text[starts[fits]] == _SPACE) & (text[lasts[fits]] == _SPACE)
            details = needles[fits][["length", "checksum", "reply_length", "reply_checksum"]].tolist()
            keys = needle_keys(needles[fits]).tolist()
            yield from zip(starts[fits].tolist(), rows[hits[fits]].tolist(), details, keys, strict=True)


def _is_at(prompts: bytes, start: int, length: int, checksum: int, reply_length: int, reply_checksum: int) -> bool:
    if crc32(prompts[start : start + length]) != checksum:
        return False
    if not reply_length:
        return True
    after = prompts[start + length - 1 : start + length + _MARKER_BYTES + reply_length].partition(b"\n")[0]
    spaces = (place for place, byte in enumerate(after[:_MARKER_BYTES]) if byte == _SPACE)
    return any(crc32(after[place : place + reply_length]) == reply_checksum for place in spaces)
