"""Stamps files and folders. A stamp is only compared with another, and never with a clock.

A small file is stamped by its content, so saving it again is no change. A larger one is stamped by
its size and its two dates, which no edit can both keep.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

MISSING = ""
FOLDER = "folder"
SPECIAL = "special"  # This is a pipe, a socket or a device.
SMALL_FILE = 2**18
MAX_FILES = 50_000

SYSTEM = ("/usr/bin/", "/usr/sbin/", "/usr/lib", "/usr/share/", "/bin/", "/sbin/", "/lib/")
_LOCK = struct.Struct("hhqqi4x")  # This is Linux's `struct flock`.
_left_open: dict[tuple[int, int], int] = {}


class TooManyFiles(Exception):
    """A folder has more entries than can be stamped."""


class Status(NamedTuple):
    """The size and the dates of a file, in nanoseconds by the clock of its file system."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, found: os.stat_result) -> Status:
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Look(NamedTuple):
    stamp: str
    status: Status | None = None  # Only a regular file has one.

    @property
    def size(self) -> int:
        return self.status.size if self.status else 0


def look_at(path: str) -> Look:
    """Stamp what is at a path, without a folder's content.

    A file is opened, because NFS otherwise answers from attributes that are up to a minute old.
    """
    try:
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            return Look(f"{FOLDER} {os.readlink(path)}" if os.path.islink(path) else FOLDER)
        if not stat.S_ISREG(found.st_mode):
            return Look(SPECIAL)
        with contextlib.suppress(PermissionError):  # A program may be executable and no more.
            return _read(path, SMALL_FILE)
        return _by_status(path, found)
    except (OSError, ValueError):
        return Look(MISSING)


def is_folder(stamp: str) -> bool:
    return stamp.startswith(FOLDER)


def refresh_folders_of(path: str, refreshed: set[str]) -> None:
    """Make NFS forget that a name is missing, which it believes until the folder is opened.

    `refreshed` has the folders that are done, and gets these too.
    """
    folder = os.path.dirname(path) or os.curdir
    if folder not in refreshed:
        refreshed.add(folder)
        refresh_folders_of(folder, refreshed)
        with contextlib.suppress(OSError, ValueError):  # The caller's look meets the same error.
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def scan(
    folder: str, *, fresh: bool, skip: Callable[[str], object] | None = None
) -> dict[str, Status]:
    """Return the status of each file below a folder, by its path within that folder.

    `fresh` opens each file, for NFS's sake. `skip` is asked about each file and each subfolder.
    """
    files: dict[str, Status] = {}
    prefixes = [""]
    visited = set()
    entries_left = MAX_FILES
    for prefix in prefixes:
        place = os.path.join(folder, prefix)
        real = os.path.realpath(place)
        if real in visited:  # A link may lead back.
            continue
        visited.add(real)
        # What has gone meanwhile, or may not be read, is no input either.
        with contextlib.suppress(OSError), os.scandir(place) as entries:
            for entry in entries:
                entries_left -= 1
                if entries_left < 0:
                    raise TooManyFiles(f"{folder} has more than {MAX_FILES:,} files")
                name = prefix + entry.name
                if entry.name == "__pycache__" or (skip and skip(name)):
                    continue
                if entry.is_dir():
                    prefixes.append(name + os.sep)
                elif status := _status_of(entry, fresh=fresh):
                    files[name] = status
    return files


def digest_of(files: Mapping[str, Status]) -> str:
    """Stamp the files that `scan` has found."""
    return xxh3_128_hexdigest(ascii([(name, *files[name]) for name in sorted(files)]).encode())


def _status_of(entry: os.DirEntry[str], *, fresh: bool) -> Status | None:
    try:
        if not entry.is_file():
            return None
        if fresh:
            with contextlib.suppress(PermissionError):
                return _read(entry.path, -1).status
        return Status.of(entry.stat())
    except OSError:
        return None


def _by_status(path: str, found: os.stat_result) -> Look:
    status = Status.of(found)
    # Each node has installed its own copy of the system's files, at a time of its own.
    fields = status[:2] if path.startswith(SYSTEM) else status
    return Look(" ".join(map(str, fields)), status)


def _read(path: str, max_size: int) -> Look:
    descriptor = _left_open.pop(_identity(os.stat(path)), None) if _left_open else None
    if descriptor is None:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    content = b""
    try:
        found = os.fstat(descriptor)
        if found.st_size > max_size:
            return _by_status(path, found)
        content = os.pread(descriptor, max_size, 0)
        return Look(xxh3_128_hexdigest(content), Status.of(found))
    finally:
        # Closing any descriptor of a file ends all of the process's locks on it, and a database
        # relies on those. So such a file stays open until it is next stamped.
        is_text = content and b"\0" not in content
        if not is_text and _is_locked_by_this_process(descriptor):
            _left_open[_identity(os.fstat(descriptor))] = descriptor
        else:
            os.close(descriptor)


def _identity(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino


def _is_locked_by_this_process(descriptor: int) -> bool:
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except OSError:  # The file system has no locks.
        return False
    kind, *_, holder = _LOCK.unpack(answer)
    return bool(kind != fcntl.F_UNLCK and holder == os.getpid())
