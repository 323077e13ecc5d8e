"""Whether the modules and files that a kept result was made from are still what they were."""

from __future__ import annotations

from collections.abc import Container, Sequence
from enum import IntEnum
from typing import NamedTuple


class Module(NamedTuple):
    name: str
    path: str
    stamp: str  # empty if it was not taken
    # For a result of an earlier release, which stamped too little: when its coordinator began.
    since: float | None = None


class File(NamedTuple):
    """A file that a task's arguments named, as the task found it."""

    name: bytes
    size: int  # negative for a result of an earlier release: `time` is when its coordinator began
    time: int  # in nanoseconds
    place: int  # a checksum of its real path, which a link or another folder would change
    script: str  # whose task it was


class FileNow(NamedTuple):
    size: int
    mtime: int
    ctime: int
    place: int


class Freshness(IntEnum):
    """What one worker has found. Of several, the highest counts."""

    ABSENT = 0  # which another section, with other modules or disks, may well have
    SAME = 1
    BUSY = 2  # the file changed while its script ran, so it is no input
    STALE = 3  # the module is the same on disk, but the worker has loaded another version
    CHANGED = 4


def judge_file(
    file: File, now: FileNow | None, *, busy: Container[bytes], ran_until: int
) -> Freshness:
    """`busy` are the files seen to change while its script ran, which was till `ran_until`."""
    if file.size < 0:  # any text may have been a file's name
        return Freshness.CHANGED if now and now.ctime > file.time else Freshness.SAME
    if now and (now.size, now.mtime) == (file.size, file.time):
        return Freshness.SAME
    if file.name in busy or (now and now.place == file.place and now.ctime <= ran_until):
        return Freshness.BUSY
    return Freshness.CHANGED if now else Freshness.ABSENT


def objection(item: Module | File, findings: Sequence[tuple[Freshness, str]]) -> str | None:
    """Why what is made from `item` is not reused, given what some workers have found."""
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
