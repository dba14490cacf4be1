"""Read a vote label. Words mean what they say; numbers are never guessed, as data sets disagree."""

import math
import re
from typing import Any

from privray.data.cells import Row, is_blank, is_unrated, label, normal_name, number
from privray.data.pairs import NO_VOTE, Reading, RowError, SkipRow, Vote, VoteValues
from privray.runtime.errors import InputError

_SIDES = {"a": Vote.FIRST, "b": Vote.SECOND, "tie": Vote.TIE, "up": Vote.UP, "down": Vote.DOWN}
_WORDS = {
    **dict.fromkeys(["a", "model_a", "response_a", "answer_a", "left"], Vote.FIRST),
    **dict.fromkeys(["b", "model_b", "response_b", "answer_b", "right"], Vote.SECOND),
    **dict.fromkeys(["tie", "tie_(bothbad)", "both_bad", "bothbad", "both_good", "draw", "equal"], Vote.TIE),
}
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_UP = "true t yes y 1 +1 up thumbs_up thumb_up thumbsup upvote good like liked positive helpful desirable 👍"
_DOWN = "false f no n 0 down thumbs_down thumb_down thumbsdown downvote bad dislike disliked negative unhelpful 👎"
_THUMBS = {
    **dict.fromkeys(_UP.split(), Vote.UP),
    **dict.fromkeys([*_DOWN.split(), "not_helpful", "undesirable", "-1", "−1"], Vote.DOWN),
    **dict.fromkeys(["neutral", "tie"], Vote.TIE),
}
_NUMBERS_FOR_DOWN = {"0": 0, "-1": -1, "−1": -1}
_SKIN_TONES = dict.fromkeys([*range(0x1F3FB, 0x1F400), 0xFE0F])
_OUT_OF = re.compile(r"(?<=\d)\s*(?:/\s*\d+|stars?|★)\s*$", re.IGNORECASE)


def parse_vote_values(text: str | None) -> VoteValues:
    """Read `a=0,b=1,tie=2`, or for thumbs `up=1,down=-1,tie=0`. A side may come more than once."""
    values: VoteValues = {}
    for entry in text.split(",") if text else []:
        side, _, value = entry.partition("=")
        if label(side) not in _SIDES or is_blank(value) or label(value) in values:
            raise InputError(f"--vote-values takes distinct values, as in a=0,b=1,tie=2, not {entry!r}")
        values[label(value)] = _SIDES[label(side)]
    if values and not {Vote.FIRST, Vote.SECOND} <= set(values.values()):
        raise InputError("--vote-values needs a value for both a and b, as in a=0,b=1")
    return values


def read_vote(value: Any, column: str, values: VoteValues) -> Vote:
    if is_blank(value):
        raise SkipRow(NO_VOTE)
    vote = values.get(label(value)) if values else _WORDS.get(normal_name(str(value)))
    if vote is not None:
        return vote
    # "None" may say that neither response won.
    if is_unrated(value) and label(value) != "none":
        raise SkipRow(NO_VOTE)
    if values:
        raise RowError(f"{column!r} holds a value that --vote-values does not list")
    raise RowError(f"{column!r} is not a, b or tie; say what its values mean, as in --vote-values a=0,b=1,tie=2")


def read_thumb(value: Any, column: str, reading: Reading) -> Vote:
    """A threshold is never worked out from the ratings: their median would tell something of each."""
    if reading.vote_values:
        return read_vote(value, column, reading.vote_values)
    good_from = reading.good_from
    if isinstance(value, bool) and good_from is None:
        return Vote.UP if value else Vote.DOWN
    if is_unrated(value):
        raise SkipRow(NO_VOTE)
    if good_from is not None:
        if isinstance(value, bool):
            raise RowError(f"{column!r} is true or false already; leave out --good-from")
        rating = number(_OUT_OF.sub("", value) if isinstance(value, str) else value, column)
        if rating is None or math.isnan(rating):
            raise SkipRow(NO_VOTE)
        return Vote.UP if rating >= good_from else Vote.DOWN
    word = label(value).translate(_SKIN_TONES)
    if (vote := _THUMBS.get(word, _THUMBS.get(normal_name(word)))) is None:
        raise RowError(
            f"{column!r} is not a thumb, such as true, 1, up or good; if it is a rating, give the lowest good one, as "
            "in --good-from 4"
        )
    if word in _NUMBERS_FOR_DOWN:
        reading.numbers_for_down.add(_NUMBERS_FOR_DOWN[word])
    return vote


def read_one_hot(row: Row) -> Vote:
    """The vote in columns such as `winner_model_a`, `winner_model_b` and `winner_tie`."""
    marked = []
    for column, value in row.items():
        side = _WORDS.get(column.removeprefix("winner_")) if column.startswith("winner_") else None
        if side is None or is_blank(value):
            continue
        if label(value) not in _TRUTH:
            raise RowError(f"{column!r} should be 0 or 1")
        if _TRUTH[label(value)]:
            marked.append(side)
    if not marked:
        raise SkipRow(NO_VOTE)
    if len(marked) > 1:
        raise RowError("more than one of the winner_* columns is set")
    return marked[0]
