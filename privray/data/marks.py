"""Stray marks at the ends of a response. They tell which pipeline wrote it, and so often whether it won."""

import re
import string
from zlib import crc32

from privray.data.pairs import Comparison, Outcome, Vote, compare, thumb
from privray.data.turns import REASONING, Rich, pack_chat, response_chat

_BLANKS = string.whitespace + "\x00\x85\xa0\u200b\u200c\u200d\u2028\u2029\u2060\u3000\ufeff"
_MAY_BE_TRIMMED = frozenset(_BLANKS + "<>")
_LONGEST_MARK = 40

# The control tokens of the common tokenizers. An answer may rightly end in any other tag, such as </html>.
_TOKEN = r"<(?:/?s|[be]os|pad|(?:start|end)_of_turn|[|｜][^|｜<>\s]{1,32}[|｜])>"
_LEADING_TOKEN = re.compile(_TOKEN, re.IGNORECASE)
_TRAILING_TOKEN = re.compile(rf"{_TOKEN}\Z", re.IGNORECASE)

# Outer space, a tag, capitals in square brackets, or a run of symbols that no sentence begins or ends with.
_MARK = r"""\s+|<[^<>\s]+>|\[[/A-Z_]{2,}\]|[^\w\s.,;:!?'"‘-‟«»()\[\]…。！？*`$%/-]+"""
_LEADING_MARK = re.compile(_MARK)
_TRAILING_MARK = re.compile(rf"(?:{_MARK})\Z")
_ORDINARY = frozenset(string.ascii_letters + string.digits + ".!?")


def _bounds(said: str) -> tuple[int, int]:
    """Find where the text starts and ends, inside any blanks and control tokens."""
    start, end = 0, len(said)
    while start < end:
        if said[end - 1] in _BLANKS:
            end -= 1
        elif said[start] in _BLANKS:
            start += 1
        elif said[end - 1] == ">" and (token := _TRAILING_TOKEN.search(said, max(start, end - _LONGEST_MARK), end)):
            end = token.start()
        elif said[start] == "<" and (token := _LEADING_TOKEN.match(said, start, end)):
            start = token.end()
        else:
            break
    return start, end


def bare(said: str) -> str:
    """Take off the outer blanks and control tokens."""
    if said[:1] not in _MAY_BE_TRIMMED and said[-1:] not in _MAY_BE_TRIMMED:
        return said
    start, end = _bounds(said)
    return said[start:end]


def trimmed(comparison: Comparison, vote: Vote) -> Outcome | None:
    """Leave each response only the outer blanks and tokens that the other has too. None if that changes nothing.

    A thumb has no other response, so it loses them all.
    """
    prompt, first, second, plain = comparison
    if not (isinstance(first, Rich) or isinstance(second, Rich)) and _MAY_BE_TRIMMED.isdisjoint(
        first[:1] + first[-1:] + second[:1] + second[-1:]
    ):
        return None
    (lead_a, a, tail_a), (lead_b, b, tail_b) = _split(first), _split(second)
    if lead_a == lead_b and tail_a == tail_b:
        return None
    # TRL's plain responses start with the space that parts them from the prompt.
    lead = lead_a if lead_a == lead_b else " " if lead_a[:1] == lead_b[:1] == " " else ""
    tail = tail_a if tail_a == tail_b else ""
    a, b = _with_last_text(first, lead + a + tail), _with_last_text(second, lead + b + tail)
    return thumb(prompt, a, vote, plain) if comparison.is_thumb else compare(prompt, a, b, vote, plain)


def _last_text(response: str) -> str:
    return response.chat[-1]["content"] if isinstance(response, Rich) else response


def _split(response: str) -> tuple[str, str, str]:
    said = _last_text(response)
    start, end = _bounds(said)
    return said[:start], said[start:end], said[end:]


def _with_last_text(response: str, said: str) -> str:
    if not isinstance(response, Rich):
        return said
    chat = response.chat
    return pack_chat([*chat[:-1], chat[-1] | {"content": said}])


def marks_of(response: str) -> tuple[int, int, bool]:
    """Give a 16-bit hash of the mark at each end, or 0 for none, and whether the response has reasoning."""
    has_reasoning = isinstance(response, Rich) and any(REASONING in said for said in response_chat(response))
    said = _last_text(response)
    leading = None if said[:1] in _ORDINARY else _LEADING_MARK.match(said, 0, _LONGEST_MARK)
    trailing = None if said[-1:] in _ORDINARY else _TRAILING_MARK.search(said[-_LONGEST_MARK:])
    return _hash(leading), _hash(trailing), has_reasoning


def _hash(mark: re.Match[str] | None) -> int:
    return 0 if mark is None else 1 + crc32(mark[0].encode()) % 0xFFFF
