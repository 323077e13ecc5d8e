"""Judges whether the modules and files that a kept result was made from are still the same."""

from __future__ import annotations

from collections.abc import Container, Sequence
from enum import IntEnum
from typing import NamedTuple


class Module(NamedTuple):
    """A module that was loaded when a result was computed."""

    name: str
    path: str
    stamp: str  # This is empty if no stamp was taken.
    # Earlier releases stamped too little. For their results, this is when the coordinator began.
    since: float | None = None


class File(NamedTuple):
    """A file that a task's arguments named, as the task found it."""

    name: bytes
    # For a result of an earlier release, `size` is negative and `time` is when its coordinator
    # began.
    size: int
    time: int  # This is the modification time in nanoseconds.
    place: int  # This checksum of its real path changes with a link or another folder.
    script: str  # The task belonged to this script.


class FileNow(NamedTuple):
    """A file as a worker finds it now."""

    size: int
    mtime: int
    ctime: int
    place: int


class Freshness(IntEnum):
    """One worker's finding about a module or a file. The highest of several findings counts."""

    ABSENT = 0  # Another section, with other modules or disks, may well have it.
    SAME = 1
    BUSY = 2  # The file changed while its script ran, so it is not an input.
    STALE = 3  # The module is the same on disk, but the worker has loaded another version.
    CHANGED = 4


def judge_file(
    file: File, now: FileNow | None, *, busy: Container[bytes], ran_until: int
) -> Freshness:
    """Compare a file as a task found it with the file as it is now.

    `busy` holds the files that were seen to change while the task's script ran, and `ran_until` is
    when that script ended.
    """
    if file.size < 0:  # Any text may have been taken for a file's name, so an absent file is fine.
        return Freshness.CHANGED if now and now.ctime > file.time else Freshness.SAME
    if now and (now.size, now.mtime) == (file.size, file.time):
        return Freshness.SAME
    if file.name in busy or (now and now.place == file.place and now.ctime <= ran_until):
        return Freshness.BUSY
    return Freshness.CHANGED if now else Freshness.ABSENT


def objection(item: Module | File, findings: Sequence[tuple[Freshness, str]]) -> str | None:
    """Return why the workers' findings forbid reusing what was made from `item`, or None."""
    finding, what = max(findings)
    if isinstance(item, File):
        what = f"the input {item.name.decode(errors='replace')}"
    match finding:
        case Freshness.ABSENT:
            return f"the workers do not find {what}"
        case Freshness.STALE:
            return f"workers still run another version of {what} (client.restart() renews them)"
        case Freshness.CHANGED if isinstance(item, Module) and what.startswith("/"):
            is_moved = item.path not in ("", what)
            return f"{what} differs from {item.path}" if is_moved else f"{what} has changed since"
        case Freshness.CHANGED:
            return f"{what} has changed since"
    return None
