"""Judges a finished row by the files and folders that its command names.

A worker stamps each of them before and after the program. If the two stamps differ, the program has
written the file or somebody has edited it meanwhile. The stamps do not tell which, so the evidence
of all rows is pooled by slot. A slot is a name before it is filled in, such as `out/{n}.nc`.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

MISSING = ""
MANY_CHANGES = 10  # Nobody saves a file so often that every row sees it change.
REPEATED_CHANGES = 3  # So few are enough once a file has changed in two runs of `map`.


class Sighting(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What one attempt found under one name. The order of the fields is a stored format.

    A name that was missing both before and after the attempt has no sighting.
    """

    name: str
    slot: str
    before: str
    after: str | None = None  # This is None if nothing has touched the file.
    has_only_grown: bool = False  # This folder has new files, and its others are as they were.

    @property
    def last(self) -> str:
        return self.before if self.after is None else self.after

    @property
    def has_changed(self) -> bool:
        return self.last != self.before


class NameVerdict(enum.Enum):
    """What one name means for a finished row."""

    HOLDS = enum.auto()
    CHANGED = enum.auto()  # The file is not as the row found or left it.
    EDITED_MEANWHILE = enum.auto()  # It changed during the row, and is not known as an output.
    IN_DOUBT = enum.auto()  # The same, but running the row again is unlikely to tell more.


class WriteEvidence:
    """Tells the rows' own writes from edits. Call `add` for every attempt before asking.

    `outputs` are the slots that are known to be written. `common` are the names that every row has,
    and `like_logs` those of them that are named like logs.
    """

    def __init__(
        self, outputs: Collection[str], common: Collection[str], like_logs: Collection[str]
    ) -> None:
        self._outputs = outputs
        self._common = common
        self._like_logs = like_logs
        self._created: set[str] = set()  # Some row has made or removed a file in these slots.
        self._read: set[str] = set()  # Some finished row has left a file in each untouched.
        # These have each new state of a file that was there already: by slot, and by name.
        self._changes: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        self._changes_of: Counter[str] = Counter()
        self._changed_earlier: set[str] = set()  # The attempts that saw these are in no place.
        self._writers: Counter[str] = Counter()
        self.finished = 0
        self.touched: set[str] = set()  # Something has written to these common names during a row.
        self._finders: Counter[str] = Counter()

    def add(self, files: Iterable[Sighting], *, is_in_place: bool, has_succeeded: bool) -> None:
        """Learn from one attempt. Only one that is in a row's place counts as a row."""
        is_finished = is_in_place and has_succeeded
        self.finished += is_finished
        for file in files:
            if is_finished and file.name in self._common:
                self._finders[file.name] += 1
                if file.after is not None:
                    self.touched.add(file.name)
            if file.after is None:
                if is_finished:
                    self._read.add(file.slot)
            elif file.has_changed:
                self._writers[file.name] += is_in_place
                self._add_change(file, is_in_place=is_in_place)

    def _add_change(self, file: Sighting, *, is_in_place: bool) -> None:
        if MISSING in (file.before, file.last) or file.has_only_grown:
            self._created.add(file.slot)
            return
        if not is_in_place:
            self._changed_earlier.add(file.name)
        if (file.name, file.last) not in self._changes[file.slot]:
            self._changes[file.slot].add((file.name, file.last))
            self._changes_of[file.name] += 1

    def output_slots(self) -> set[str]:
        """Return the slots whose changes say nothing about a row's inputs."""
        return {*self._outputs, *({*self._created, *self._like_logs} - self._read)}

    def shared_names(self, *, was_cut_short: bool) -> set[str]:
        """Return the names that several rows have changed. One may be a row that was cut short."""
        shared = {name for name, rows in self._writers.items() if rows > 1}
        if was_cut_short:
            shared.update(n for n in self._common if self._writers[n] and n not in self._read)
        return shared

    def is_log(self, name: str) -> bool:
        """Return whether all rows name a file that is called like a log, and it is theirs."""
        if name not in self._like_logs or not self._writers[name]:
            return False
        return name in self._outputs or name in self._created or name not in self._read

    def is_own_write(self, file: Sighting) -> bool:
        """Return whether the change of a file during a row is known to be that row's doing."""
        if file.slot in self._outputs or self.is_log(file.name):
            return True
        if file.before == MISSING:
            # Had the program made it, the other rows would not have finished without it.
            return file.name not in self._common or self._finders[file.name] == self.finished
        if file.slot in self._read:
            return False
        if file.slot in self._created or self._changes_of[file.name] >= MANY_CHANGES:
            return True
        is_again = file.name in self._changed_earlier
        return is_again and len(self._changes[file.slot]) >= REPEATED_CHANGES

    def judge(self, file: Sighting, now: str, left: Mapping[str, str]) -> NameVerdict:
        """Judge one name of a finished row. `left` has the last stamps of what rows share."""
        if self.is_log(file.name):
            return NameVerdict.HOLDS
        if now != file.last and not (file.has_changed and now == left.get(file.name)):
            return NameVerdict.CHANGED
        if not file.has_changed or self.is_own_write(file):
            return NameVerdict.HOLDS
        # Many rows are not repeated unasked for what may well be their old outputs.
        has_many = len(self._changes[file.slot]) >= MANY_CHANGES
        if (has_many and file.slot not in self._read) or file.name in self._changed_earlier:
            return NameVerdict.IN_DOUBT
        return NameVerdict.EDITED_MEANWHILE
