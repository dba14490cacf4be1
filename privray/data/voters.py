"""Recognize the columns that say who voted, which vote a row is, and when it was cast."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from privray.data.cells import PLACEHOLDERS, Row, is_blank, label, normal_name, structured

# These match a name in lower case and without separators, so WorkerId, worker_id and "Worker ID" are one.
_ROLE = (
    "(?:annotator|worker|rater|ranker|labell?er|voter|judge|reviewer|evaluator|assessor|grader|turker|tester"
    "|contributor|participant|respondent|customer|employee|member|student|patient|person|user)"
)
_KEY = "(?:id|uuid|guid|uid|pid|identifier|name|e?mail|hash|key|login|handle|alias|code|number|num|no|idx)"
_PERSON = re.compile(
    f"(?:crowd|human|mturk|anon|anonymous|hashed|end)?{_ROLE}s?|.*{_ROLE}s?{_KEY}{{1,2}}"
    f"|(?:completed|created|submitted|rated|ranked|voted|judged|graded|annotated|reviewed|labell?ed)by{_KEY}?"
    "|who|whovoted|uid|e?mail(?:address)?|prolific(?:p?id)"
)
# Each of these stands for the voter in some files, and for something else in others.
_MAYBE_A_PERSON = re.compile(
    f"(?:hashed)?(?:author|owner|creator|visitor|client|account|device|session|subject(?={_KEY})|ip(?:address)?){_KEY}?"
    f"|(?:full|first|last|nick|display)?name|login|by|.+{_ROLE}"
)
_VOTE_ID = re.compile("(?:row|vote|record|feedback|annotation|rating|judge?ment|event)?(?:id|uuid|guid)")
_TIME = re.compile(
    "time|timestamp|tstamp|ts|date|datetime|(?:created|submitted|submit|voted|vote|rated|annotated)(?:at|on|time|date)"
    "|created"
)
_DEEPEST = 2


@dataclass(frozen=True)
class KeyColumns:
    """`in_doubt` has the columns to choose among, if no single one surely says who voted."""

    person: str | None
    in_doubt: list[str]
    id: str | None
    time: str | None


def find_key_columns(rows: list[Row], unused: Collection[str], voter: str | None) -> KeyColumns:
    """Judge by the first `rows`. `unused` are the columns that hold no text or vote. An export names its `voter`."""
    values: dict[str, dict[int, Any]] = {}
    for number, row in enumerate(rows):
        for path, value in _cells(row, unused):
            values.setdefault(path, {})[number] = value

    usable = [path for path, own in values.items() if 2 * sum(map(_is_a_name, own.values())) > len(own)]
    sure = [path for path in usable if path == voter] or [path for path in usable if names_a_person(path)]
    doubtful = [path for path in usable if _may_name_a_person(path)]
    # A list of people for each row names voters too, though not in a way that can be capped.
    doubtful += [path for path, own in values.items() if names_a_person(path) and list in map(type, own.values())]
    is_clear = bool(sure) and all(_agree(values[sure[0]], values[other]) for other in sure[1:])

    outer = [path for path in values if path in unused]
    return KeyColumns(
        person=sure[0] if is_clear else None,
        in_doubt=[] if is_clear else sure or doubtful,
        id=next((path for path in outer if path in usable and _VOTE_ID.fullmatch(_squeezed(path))), None),
        time=next((path for path in outer if _TIME.fullmatch(_squeezed(path))), None),
    )


@lru_cache(maxsize=4096)
def names_a_person(path: str) -> bool:
    """Say whether the name alone says so, as `metadata.worker` and `user.id` do."""
    return any(_PERSON.fullmatch(_squeezed(path, steps)) for steps in (1, 2))


def _may_name_a_person(path: str) -> bool:
    # Inside an object, a name is usually a model's or a tool's.
    return not path.endswith(".name") and bool(_MAYBE_A_PERSON.fullmatch(_squeezed(path)))


def is_missing(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, str) and value.strip() in PLACEHOLDERS)


def holds_a_name(value: Any) -> bool:
    return not is_missing(value) and _is_a_name(value)


def _is_a_name(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= 256 and len(value.split()) <= 5
    return not isinstance(value, bool) and isinstance(value, int | float) and float(value).is_integer()


def _squeezed(path: str, steps: int = 1) -> str:
    return re.sub(r"[\W_]", "", "".join(path.split(".")[-steps:]))


def _cells(row: Row, unused: Collection[str], outer: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        path = outer + normal_name(str(name))
        if not (outer or path in unused or isinstance(value, dict)):
            continue
        if isinstance(value := structured(value), dict):
            if path.count(".") < _DEEPEST:
                yield from _cells(value, unused, f"{path}.")
        elif not is_missing(value):
            yield path, value


def _agree(one: dict[int, Any], other: dict[int, Any]) -> bool:
    """Say whether two columns, such as an id and an address, divide the rows among people alike."""
    both = {(label(one.get(row)), label(other.get(row))) for row in one.keys() | other.keys()}
    return len(both) == len({a for a, _ in both}) == len({b for _, b in both})
