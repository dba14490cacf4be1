"""The forms of a text that stay the same when a tool respells it."""

import re
import string
import unicodedata
from collections.abc import Sequence

import numpy as np

_QUOTATION_MARKS = b"'\"`"
_WIDE_QUOTATION_MARKS = re.compile("[«»‹›‘-‟′″´ʼ「」『』〝-〟]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_WIDE_SPACES = re.compile("[\x85\u1680\u2028\u2029]")
_WIDE_PUNCTUATION = re.compile(r"[^\x00-\x7f\w]")

_LOWER_CASE = bytes(range(256)).lower()
_IGNORED = string.whitespace.encode() + _QUOTATION_MARKS
_ONLY_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in _LOWER_CASE)


def folded(text: str) -> str:
    """Give each letter, quotation mark and space beyond ASCII its one plain form."""
    if text.isascii():
        return text
    text = _WIDE_SPACES.sub(" ", _INVISIBLE.sub("", _WIDE_QUOTATION_MARKS.sub("'", text)))
    return unicodedata.normalize("NFKC", text).casefold()


def letters(folded_text: str) -> bytes:
    """Drop case, spacing and quotation marks. Rows are matched by what is left."""
    return folded_text.encode().translate(_LOWER_CASE, _IGNORED)


def words(folded_texts: Sequence[str]) -> list[bytes]:
    """Keep only each text's words, with one space before and after each. Quotations are found in this form.

    It takes many texts at once, which is several times quicker than splitting each.
    """
    plain = (text if text.isascii() else _WIDE_PUNCTUATION.sub(" ", text) for text in folded_texts)
    # No UTF-8 text holds the byte 0xFF.
    joined = b" %b " % b" \xff ".join(map(str.encode, plain))
    if b"\\" in joined:
        # A history that was stored as JSON spells its line ends out.
        joined = joined.replace(b"\\n", b" ").replace(b"\\t", b" ")
    spelt = np.frombuffer(joined.translate(_ONLY_WORDS, _QUOTATION_MARKS), np.uint8)
    is_kept = spelt != ord(" ")
    is_kept[1:] |= is_kept[:-1].copy()
    is_kept[0] = True
    return spelt[is_kept].tobytes().split(b"\xff")[: len(folded_texts)]
