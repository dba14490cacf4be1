"""How a row and a person are known again in a later export: by hashes of text, ids and names. No vote goes in."""

import hashlib
import json
import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from privray.data.cells import Row, at_path, label
from privray.data.marks import bare
from privray.data.pairs import NO_RESPONSE, Comparison, RowError
from privray.data.turns import CALLS, TOOLS, Rich, map_strings, spoken, without_null_arguments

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


_WIDEST_PADDING = 24
# Two responses with this many letters between them are no coincidence.
_TELLING_LETTERS = 64
# The hash of a question's words, and their length.
QUESTION = np.dtype([("key", "<u8"), ("bytes", "<u4")])


class Identity(NamedTuple):
    """Hashes that ignore quotation marks, case, spacing and outer control tokens. They are a stored format.

    `responses` leaves the prompt out if the responses are long enough to know the row by, so that it outlasts an
    edited prompt. `is_swapped` says that the responses change places once they are spelt so.
    """

    text: bytes
    responses: bytes
    is_swapped: bool


def as_known(comparison: Comparison) -> Comparison:
    """Leave out null arguments, which one export of a call has and another lacks."""
    prompt = tuple((role, without_null_arguments(said)) for role, said in comparison.prompt)
    return Comparison(
        prompt, without_null_arguments(comparison.first), without_null_arguments(comparison.second), comparison.plain
    )


def identify(comparison: Comparison) -> Identity:
    comparison = as_known(comparison)
    turns = (_canonical(json.loads(said)) if role == TOOLS else _spelt_out(said) for role, said in comparison.prompt)
    prompt, responses = folded("\n".join(turns)), (comparison.first, comparison.second)
    whole = identify_folded(prompt, *(folded(bare(_spelt_out(response))) for response in responses))

    # Another export may have the same responses with or without their reasoning.
    first, second = (folded(bare(spoken(response))) for response in responses)
    heard = identify_folded(prompt, first, second)
    is_telling = heard.responses != heard.text and letters(first) != letters(second)
    return heard._replace(text=whole.text) if is_telling else whole


def identify_folded(prompt: str, first: str, second: str) -> Identity:
    a, b, is_thumb = letters(first), letters(second), second == NO_RESPONSE
    is_swapped = a > b and not is_thumb
    responses = hashlib.sha256(b + b"\xff" + a if is_swapped else a + b"\xff" + b).digest()
    text = hashlib.sha256(responses + letters(prompt)).digest()[:8]
    is_telling = len(a) + len(b) >= _TELLING_LETTERS and not is_thumb
    return Identity(text, responses[:8] if is_telling else text, is_swapped)


def _spelt_out(said: str) -> str:
    return _canonical(_with_parsed_calls(said)) if isinstance(said, Rich) else said


def _canonical(value: object) -> str:
    return json.dumps(map_strings(value, lambda said: letters(folded(bare(said))).decode()), sort_keys=True)


def _with_parsed_calls(said: Rich) -> object:
    chat = said.chat
    for function in (call["function"] for turn in chat for call in turn.get(CALLS, ())):
        function["arguments"] = json.loads(function["arguments"])
    return chat


def name_hash(name: str | None) -> bytes:
    """Hash a name as it is spelt. A missing one has an empty hash."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:16] if name else b""


def as_number(digest: bytes) -> int:
    """Take a hash's first eight bytes, which is how arrays hold it."""
    return int.from_bytes(digest[:8], "little")


def plain_name(name: str) -> str:
    """One spelling for a person, whatever a spreadsheet did to it: 00042, 42.0 and 42 are the same."""
    name = label(name)
    return name.lstrip("0") or "0" if name.isdecimal() else name


@lru_cache(maxsize=1 << 12)
def person_hashes(name: str) -> tuple[bytes, ...]:
    """The hash of the plain spelling, and then those of the padded ones, under which older indexes have people."""
    plain = plain_name(name)
    widths = range(len(plain), max(_WIDEST_PADDING, len(name)) + 1) if plain.isdecimal() else [0]
    # NumPy drops a string's last zero bytes.
    return tuple(name_hash(plain.zfill(width)).rstrip(b"\0") for width in widths)


def first_text_hash(comparison: Comparison) -> tuple[bytes, bool]:
    """Hash a row as versions 1 and 2 of the index did, ignoring spacing alone. Also say if the responses swap."""
    comparison = as_known(comparison)
    turns = [
        (role, _even_json(json.loads(content)) if role == TOOLS else _even(content))
        for role, content in comparison.prompt
    ]
    a, b = _even(comparison.first), _even(comparison.second)
    return hashlib.sha256(json.dumps([turns, sorted((a, b))]).encode()).digest()[:16].rstrip(b"\0"), a > b


class Alias(NamedTuple):
    """Ties a row's `first_text_hash` to its `Identity`. `is_flipped` says that they order the responses differently."""

    first_text: int
    text: int
    responses: int
    is_flipped: bool


def alias_of(comparison: Comparison) -> Alias | None:
    """Give None for text that is not valid Unicode, which was never released."""
    try:
        (first_text, was_swapped), now = first_text_hash(comparison), identify(comparison)
    except UnicodeEncodeError:
        return None
    return Alias(as_number(first_text), as_number(now.text), as_number(now.responses), was_swapped != now.is_swapped)


def _even_json(value: object) -> str:
    return json.dumps(map_strings(value, _even), sort_keys=True)


def _even(text: str) -> str:
    if isinstance(text, Rich):
        return _even_json(_with_parsed_calls(text))
    return unicodedata.normalize("NFC", " ".join(text.split()))


@dataclass(frozen=True)
class Forgotten:
    """Hashes of people who were erased, the `columns` that named them, and hashes of the `texts` that they voted on."""

    people: frozenset[bytes] = field(default_factory=frozenset)
    columns: frozenset[str] = field(default_factory=frozenset)
    texts: frozenset[bytes] = field(default_factory=frozenset)

    def __or__(self, other: "Forgotten") -> "Forgotten":
        return Forgotten(self.people | other.people, self.columns | other.columns, self.texts | other.texts)

    def gave(self, row: Row, annotator: str | None, readings: list[Comparison]) -> bool:
        """A row without the column that named them is known by its text alone."""
        names = [name for column in self.columns if (name := _name_in(row, column))]
        if any(not self.people.isdisjoint(person_hashes(name)) for name in filter(None, [*names, annotator])):
            return True
        hashes = (own for text in readings for own in (identify(text).text, first_text_hash(text)[0]))
        return not names and any(as_number(own) in self._text_numbers for own in hashes)

    @cached_property
    def _text_numbers(self) -> set[int]:
        return set(map(as_number, self.texts))

    def as_json(self) -> dict[str, list[str]]:
        hashes = {name: sorted(value.hex() for value in getattr(self, name)) for name in ("people", "texts")}
        return hashes | {"columns": sorted(self.columns)}

    @staticmethod
    def from_json(stored: dict[str, list[str]]) -> "Forgotten":
        people, texts = (frozenset(map(bytes.fromhex, stored.get(name, ()))) for name in ("people", "texts"))
        return Forgotten(people, frozenset(stored.get("columns", ())), texts)


def _name_in(row: Row, column: str) -> str:
    try:
        value = at_path(row, column)
    except RowError:
        return ""
    return "" if value is None else label(value)


def question_keys(questions: Iterable[str]) -> NDArray[Any]:
    """Give each question's `QUESTION`, whatever its letter case, spacing and punctuation."""
    rest, keys = map(folded, questions), [np.empty(0, QUESTION)]
    while some := list(islice(rest, 4096)):
        keys.append(np.array([(as_number(name_hash(own.decode())), len(own)) for own in words(some)], QUESTION))
    return np.concatenate(keys)
