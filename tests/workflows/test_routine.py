"""Any order of releases, extensions, erasures, crashes and mistakes. The true cost is found by watching the coins."""

import itertools
import os
import random
import shutil
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import privray
from privray.artifacts import vote_index
from privray.ledger.store import Ledger
from privray.privacy.receipt import Receipt
from tests.attackers import plain
from tests.helpers import Crash, people, released, sentences, spent, swapped

# A second flip then changes a vote every other time, so it cannot go unseen for long.
NOISY = 1e-3
EACH, CAP = 3, 2
KEYS = [{"annotator_column": "none"}, {"id_column": "none", "max_per_annotator": CAP}, {"max_per_annotator": CAP}]
MISTAKES = {
    "none": lambda rows, _: rows,
    "rows twice": lambda rows, _: rows + rows[::2],
    "respelt names": lambda rows, _: [row | {"who": row["who"].lstrip("0")} for row in rows],
    "ids made anew": lambda rows, seed: [row | {"id": f"{seed}-{row['id']}"} for row in rows],
    "ids in capitals": lambda rows, _: [row | {"id": row["id"].upper()} for row in rows],
    "other line ends": lambda rows, _: [row | {"prompt": row["prompt"] + "\r\n"} for row in rows],
    "another column": lambda rows, _: [row | {"who": f"{row['who']}@example.com"} for row in rows],
}


class Routine(RuleBasedStateMachine):
    """Each pair has one vote. It costs once for each first release that it is in, if it has one value under each.

    What the docs leave to the user is not played: a mistake in an export that lacks the released rows, and an
    older edition that is extended under a ledger that was rolled back.
    """

    places = st.integers(0, 9)
    crashes = st.sampled_from(
        [None] * 4 + [(Ledger, "reserve"), (Ledger, "commit"), (vote_index, "write_atomically"), (Receipt, "seal")]
    )
    exports = st.tuples(st.integers(0, 3), st.integers(0, 2**16), st.sampled_from(["none", *MISTAKES]))

    @initialize(keys=st.sampled_from(KEYS))
    def begin(self, keys):
        self.folder, self.numbers, self.made, self.backup = Path(tempfile.mkdtemp()), itertools.count(), [], None
        self.patch, self.home = pytest.MonkeyPatch(), self.folder / "home"
        self.patch.setenv("PRIVRAY_HOME", str(self.home))
        self.patch.setattr(os, "fsync", lambda _: None)
        self.keys, self.has_names = keys, "max_per_annotator" in keys
        privray.budget.create("team", unit="annotator-votes" if self.has_names else "vote", epsilon=3 * NOISY)
        self.values, self.forgotten, self.out, self.paid = {}, set(), None, 0
        self.attempt(privray.release, None, self.export(0, 0, "none"), epsilon=NOISY, account="team", **keys)

    def teardown(self):
        if hasattr(self, "patch"):
            self.patch.undo()
            shutil.rmtree(self.folder)

    def attempt(self, command, crash, *arguments, **options):
        """A crash comes just after the call that it names. The next command then uses the same --out."""
        self.out = self.out or self.folder / f"out-{next(self.numbers)}"
        with pytest.MonkeyPatch.context() as patch, suppress(Crash, privray.PrivRayError):
            if crash:
                real = getattr(*crash)
                patch.setattr(*crash, lambda *given, **more: (real(*given, **more), self.crash()))
            result = command(*arguments, out=self.out, **options)
            if result["epsilon"] == NOISY:
                votes = [(int(row["prompt"].split()[1]), row["chosen"]) for row in released(self.out)]
                assert len(dict(votes)) == len(votes)
                assert command is privray.forget or not {number // EACH for number, _ in votes} & self.forgotten
                for number, chosen in votes:
                    self.values.setdefault((number, result["charge_id"]), set()).add(chosen)
            self.made, self.out = [*self.made, self.out], None
            return result

    def crash(self):
        raise Crash

    def export(self, size, seed, mistake):
        rng, is_whole = random.Random(seed), mistake != "none"
        rows = [row for row in people(60) if is_whole or (row["id"] % 4 <= size and rng.random() < 0.8)]
        rows = [row | {"id": f"r{row['id']}", "who": f"{row['id'] // EACH + 1:04d}"} for row in rows]
        rows = [swapped(row) if rng.random() < 0.5 else row for row in rng.sample(rows, len(rows))]
        return MISTAKES[mistake](rows, seed)

    @rule(
        size=st.integers(0, 3),
        mistake=st.sampled_from(["none", "other line ends"]),
        is_named=st.booleans(),
        is_fresh=st.booleans(),
        crash=crashes,
    )
    def release(self, size, mistake, is_named, is_fresh, crash):
        export, account = self.export(size, 0, mistake), "team" if is_named else None
        options = {"epsilon": NOISY, "account": account, "fresh_coins": is_fresh}
        self.attempt(privray.release, crash, export, **options, **self.keys)

    @rule(export=exports, place=places, crash=crashes)
    def extend(self, export, place, crash):
        self.attempt(privray.release, crash, self.export(*export), extend=self.made[place % len(self.made)])

    @rule(place=places)
    def derive(self, place):
        self.attempt(privray.release, None, self.made[place % len(self.made)], epsilon=NOISY / 2)

    @rule(place=places, person=places, crash=crashes)
    def forget(self, place, person, crash):
        if self.attempt(privray.forget, crash, self.made[place % len(self.made)], annotator=str(person + 1)):
            self.forgotten.add(person)

    @rule(restore=st.booleans())
    def back_up_or_restore_the_index(self, restore):
        charges = self.home / "owner/charges"
        if restore and self.backup:
            shutil.rmtree(charges)
            shutil.copytree(self.backup, charges)
        else:
            self.backup = shutil.copytree(charges, self.folder / f"backup-{next(self.numbers)}")

    @rule()
    def extend_the_newest_edition_after_restoring_everything(self):
        before, whole = shutil.copytree(self.home, self.folder / "before"), self.export(3, 1, "other line ends")
        if self.attempt(privray.release, None, whole, extend=self.made[0]):
            self.home.rename(latest := self.folder / "latest")
            before.rename(self.home)
            self.attempt(privray.release, None, whole, extend=self.made[-1])
            shutil.rmtree(self.home)
            latest.rename(self.home)
        shutil.rmtree(before, ignore_errors=True)

    @invariant()
    def nobody_has_paid_more_than_the_ledger_says(self):
        costs = Counter()
        for (number, _), values in self.values.items():
            assert len(values) == 1
            costs[number // EACH if self.has_names else number] += NOISY / (CAP if self.has_names else 1)
        assert max(costs.values()) <= privray.budget.show("team")["spent_epsilon"] + 1e-12 <= 3 * NOISY + 2e-12


VOTES = sentences(300)
NUMBER_OF = {plain(row[side]): n for n, row in enumerate(VOTES) for side in ("chosen", "rejected")}
EDITS = {
    "capitals and quotation marks": lambda rows, _: [
        row | {side: f"“{row[side].upper()}”" for side in ("prompt", "chosen", "rejected")} for row in rows
    ],
    "end tags": lambda rows, _: [row | {"chosen": row["chosen"] + "</s>\n"} for row in rows],
    "a system prompt": lambda rows, _: [row | {"prompt": f"Be brief. {row['prompt']}"} for row in rows],
    "a few rows twice": lambda rows, _: rows + rows[:4],
    "a column less": lambda rows, seed: [row | {("id", "who")[seed % 2]: None} for row in rows],
}


class PlainUser(RuleBasedStateMachine):
    """Gives a file, an ε and an --out, and no other flag. A command that stops to ask gets no answer.

    So every receipt says that a vote, or a person where the file names people, has cost one ε in all.
    """

    exports = st.tuples(
        st.sampled_from([slice(280), slice(260), slice(0, 300, 2), slice(1, 300, 2), slice(250, 300), slice(9)]),
        st.sampled_from(["none", *MISTAKES, *EDITS]),
        st.integers(0, 3),
    )

    @initialize(columns=st.sampled_from([(), ("id",), ("who",), ("id", "who")]), export=exports)
    def begin(self, columns, export):
        self.folder, self.numbers, self.made = Path(tempfile.mkdtemp()), itertools.count(), []
        self.patch, self.columns = pytest.MonkeyPatch(), {"prompt", "chosen", "rejected", *columns}
        self.patch.setenv("PRIVRAY_HOME", str(self.folder / "home"))
        self.patch.setattr(os, "fsync", lambda _: None)
        self.paid, self.values, self.named, self.forgotten = {}, defaultdict(set), set(), set()
        self.release(export, NOISY, None, repeat=False)

    teardown = Routine.teardown

    def export(self, part, mistake, seed):
        rng, rows = random.Random(seed), [row | {"id": f"r{n}", "who": f"{n // 2:04d}"} for n, row in enumerate(VOTES)]
        # Only released rows can show that their people have been renamed.
        is_renamed = mistake == "another column"
        if is_renamed and not self.made:
            mistake = "none"
        rows = rows if is_renamed else rows[part]
        rows = [swapped(row) if rng.random() < 0.5 else row for row in rng.sample(rows, len(rows))]
        rows = (MISTAKES | EDITS)[mistake](rows, seed)
        return [{name: row[name] for name in self.columns if row[name] is not None} for row in rows]

    def attempt(self, command, data, out=None, **options):
        out = out or self.folder / f"out-{next(self.numbers)}"
        with suppress(privray.InputError):
            result = command(data, out=out, **options)
            numbers = [(NUMBER_OF[plain(row["chosen"])], row) for row in released(out)]
            assert len(dict(numbers)) == len(numbers) and privray.verify(out)["ok"]
            self.paid[result["charge_id"]] = result["charged"]["epsilon"]
            for number, row in numbers:
                # A derived release has coins of its own, which touch no true vote.
                seen = {plain(row["chosen"])} if result["epsilon"] == result["charged"]["epsilon"] else set()
                self.values[number, result["charge_id"]] |= seen
                if result["unit"] == "annotator-votes":
                    assert number // 2 not in self.forgotten
                    self.named.add(number)
            self.made.append(out)
            return result

    @rule(
        export=exports,
        epsilon=st.sampled_from([NOISY, NOISY, NOISY / 2, 2 * NOISY]),
        crash=Routine.crashes,
        repeat=st.booleans(),
    )
    def release(self, export, epsilon, crash, repeat):
        rows, out = self.export(*export), self.folder / f"out-{next(self.numbers)}"
        with pytest.MonkeyPatch.context() as patch, suppress(Crash):
            if crash:
                real = getattr(*crash)
                patch.setattr(*crash, lambda *given, **more: (real(*given, **more), Routine.crash(self)))
            result = self.attempt(privray.release, rows, out, epsilon=epsilon)
            assert not (result and "who" in rows[0]) or result["unit"] == "annotator-votes"
            return
        if repeat:
            self.attempt(privray.release, rows, out, epsilon=epsilon)

    @precondition(lambda self: self.made)
    @rule(place=Routine.places)
    def derive(self, place):
        self.attempt(privray.release, self.made[place % len(self.made)], epsilon=NOISY / 4)

    @precondition(lambda self: self.made)
    @rule(place=Routine.places, person=Routine.places)
    def forget(self, place, person):
        if self.attempt(privray.forget, self.made[place % len(self.made)], annotator=str(person)):
            self.forgotten.add(person)

    @precondition(lambda self: self.made)
    @rule(place=Routine.places)
    def delete(self, place):
        shutil.rmtree(self.made[place % len(self.made)], ignore_errors=True)

    @invariant()
    def no_vote_and_no_person_has_cost_more_than_one_receipt_says(self):
        assert all(len(values) <= 1 for values in self.values.values())
        assert max(Counter(number for number, _ in self.values).values(), default=1) == 1
        assert max(Counter(number // 2 for number in self.named).values(), default=1) == 1
        assert sum(self.paid.values()) <= (spent() if self.paid else 0) + 1e-12


TestRoutine, TestPlainUser = Routine.TestCase, PlainUser.TestCase
TestRoutine.settings = TestPlainUser.settings = settings(
    settings.get_profile("quick"), max_examples=int(os.environ.get("ROUTINES", 8)), stateful_step_count=14
)
