"""What a shape is told as it reads a row, and what it has to tell the user in return."""

from dataclasses import dataclass, field

from privray.data.pairs import Vote

VoteValues = dict[str, Vote]


@dataclass
class Reading:
    """With `legacy`, a row is read as it was for the first format of releases and fingerprints.

    That reading is how a stored release knows its rows, and a ledger its data. So any rule that would give another
    text for a row that was readable must ask `is_current` first. Otherwise a released vote would look new.
    """

    vote_values: VoteValues = field(default_factory=dict)
    good_from: float | None = None
    legacy: bool = False
    # A run that began in the first formats goes on with the text that it had.
    first_formats: bool = False
    differs_from_legacy: bool = False
    is_prompt_implicit: bool = False
    notices: set[str] = field(default_factory=set)
    # Both 0 and -1 stand for a thumb down, but not in one file.
    numbers_for_down: set[int] = field(default_factory=set)

    def is_current(self) -> bool:
        self.differs_from_legacy = True
        return not self.legacy
