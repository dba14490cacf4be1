"""The errors PrivRay raises on purpose. A message never holds private text or a vote."""


class PrivRayError(Exception):
    """Something went wrong that is neither the input's fault nor the budget's."""

    exit_code = 1


class InputError(PrivRayError, ValueError):
    """A file or an option cannot be used as given."""

    exit_code = 2


class ChoiceError(InputError):
    """PrivRay stopped before any charge, to ask. After its first line, the message has the commands to choose from."""


class BudgetError(PrivRayError):
    """The ledger refused a charge."""

    exit_code = 3


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit ours. Not for errors that may quote private data."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def root_cause(error: BaseException) -> str:
    """Give the first line of the error that began it all, and its last, where NCCL says what really went wrong."""
    seen = {id(error)}
    while error.__cause__ and id(error.__cause__) not in seen:
        seen.add(id(error := error.__cause__))
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " … ".join(dict.fromkeys([lines[0], lines[-1]]))


def require_readable(place: object, version: int, newest: int) -> None:
    """Refuse a stored format that only a later PrivRay knows."""
    if version > newest:
        raise InputError(f"{place} has format version {version}; upgrade PrivRay to read it")
