"""Records what one attempt has done with each path, and makes facts of that."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from elastic_mpi.core.resume.validation import Fact, Subject, presence, unknown
from elastic_mpi.site.inputs import stamps
from elastic_mpi.site.inputs.commands import is_named_like_a_log
from elastic_mpi.site.inputs.first_use import FileWatch
from elastic_mpi.site.inputs.stamps import MISSING, SPECIAL, Look, Status

TAIL = 256
_NOTHING = Look(MISSING)
_LEAST_OUTPUT = 64  # Fewer bytes are more likely a printed line than a file of compiled code.
# What is appended to such a file is a result. Any other file that is only appended to is a log.
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".dat", ".bin", ".pkl", ".npy", ".gz")


class Access(Flag):
    NAMED = auto()  # Something unseen may have read or written it.
    IN_COMMAND = auto()  # It is a word of a program's command.
    TARGET = auto()  # That command says that it is an output.
    LOOKED_FOR = auto()
    READ = auto()
    WRITTEN = auto()  # It may have been removed.
    MADE = auto()
    APPENDED = auto()


SEEN = Access.READ | Access.WRITTEN | Access.APPENDED | Access.IN_COMMAND


class Unseen(NamedTuple):
    """What an attempt has done beyond the hooks' sight. The counts are in bytes."""

    read: int
    written: int
    has_run_a_program: bool


@dataclass(slots=True)
class PathRecord:
    before: Look  # This is what was there before the attempt's first access.
    access: Access
    is_input: bool = False  # It was read before it was written.
    after: Look = _NOTHING
    watch: FileWatch | None = None

    def add(self, access: Access) -> None:
        is_its_own = self.access & (Access.WRITTEN | Access.TARGET) or self.before.stamp == MISSING
        self.is_input |= Access.READ in access and not is_its_own
        self.access |= access

    def look_again(self, path: str) -> None:
        """Stamp the path as the attempt has left it."""
        is_same = not self.access & (Access.WRITTEN | Access.IN_COMMAND) and self._is_same(path)
        self.after = self.before if is_same else stamps.look_at(path)

    def _is_same(self, path: str) -> bool:
        try:
            return Status.of(os.stat(path)) == self.before.status
        except (OSError, ValueError):
            return self.before.stamp == MISSING

    @property
    def has_changed(self) -> bool:
        return self.after.stamp != self.before.stamp

    def is_unchanged(self, stamp: str) -> bool:
        return self.before.stamp == self.after.stamp == stamp

    @property
    def growth(self) -> int:
        """Return how many bytes Python has written to it, at most."""
        if Access.WRITTEN in self.access:
            return self.after.size
        return self.after.size - self.before.size if Access.APPENDED in self.access else 0


def facts_of(path: str, record: PathRecord, unseen: Unseen) -> Iterator[Fact]:
    """Say what must hold of a path for the attempt's result to be reused."""
    name = os.fsencode(path)
    access = record.access
    if not access & (Access.WRITTEN | Access.APPENDED):
        yield from _facts_without_a_write(path, record, unseen)
        return
    if record.is_input:
        yield Fact(Subject.INPUT, name, record.before.stamp)
    if Access.WRITTEN in access:
        yield Fact(Subject.OUTPUT, name, record.after.stamp)
    elif path.endswith(_TABLES) and record.after.status:
        size = record.after.size
        yield Fact(Subject.ADDITION, name, stamp_of_tail(path, size), str(size))


def _facts_without_a_write(path: str, record: PathRecord, unseen: Unseen) -> Iterator[Fact]:
    name = os.fsencode(path)
    is_used = record.is_input or (Access.IN_COMMAND in record.access and not record.has_changed)
    if is_named_like_a_log(path) and not is_used:
        if record.access & (Access.LOOKED_FOR | Access.READ) and not record.has_changed:
            yield Fact(Subject.INPUT, name, record.before.stamp)
    elif record.before.stamp == SPECIAL:
        if is_used:
            yield unknown(f"read {path}, which is a pipe or a device")
    elif path.endswith(".py") and not record.access & (Access.READ | Access.IN_COMMAND):
        yield presence(name, record.before.stamp)  # A task may resolve its script's `__file__`.
    elif not record.has_changed:
        yield Fact(Subject.INPUT, name, record.before.stamp)
    elif _was_written_unseen(record, unseen):
        yield Fact(Subject.OUTPUT, name, record.after.stamp)
    else:
        yield unknown(f"may have read {path}, which changed while it ran")


def _was_written_unseen(record: PathRecord, unseen: Unseen) -> bool:
    """Tell a file that compiled code or a program has written from one that was edited."""
    if not (unseen.has_run_a_program or unseen.written >= _LEAST_OUTPUT):
        return False
    if record.before.stamp == MISSING or (record.watch and record.watch.was_overwritten_unread):
        return True
    if unseen.has_run_a_program:
        return Access.TARGET in record.access and not record.is_input
    # A library may read a few bytes to learn the format of a file that it replaces.
    return unseen.read < min(record.before.size, _LEAST_OUTPUT) and not record.is_input


def stamp_of_tail(path: str, size: int) -> str:
    """Stamp the last bytes of what a file held when it had this size."""
    try:
        with open(path, "rb", buffering=0) as file:
            return xxh3_64_hexdigest(os.pread(file.fileno(), min(size, TAIL), max(0, size - TAIL)))
    except OSError:
        return MISSING
