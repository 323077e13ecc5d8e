"""Records the paths and folders that one attempt uses, each stamped before its first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from elastic_mpi.code.stamps import is_in_python
from elastic_mpi.core.resume.validation import Fact, Subject, unknown
from elastic_mpi.engine.worker.observing import counters
from elastic_mpi.engine.worker.observing.folders import Folders, Scan
from elastic_mpi.engine.worker.observing.paths import Access, PathRecord
from elastic_mpi.site.inputs import first_use, stamps

MAX_PATHS = 100_000
MAX_FOLDERS = 16

_DEVICES = ("null", "zero", "urandom", "random", "std", "tty", "fd/", "nvidia")
NO_FILES = ("/proc/", "/sys/", *(f"/dev/{name}" for name in _DEVICES))
_GENERAL_FOLDERS = ("/tmp", "/dev/shm", "/dev", "/usr", "/etc", os.path.expanduser("~"))
_LOOKS = Access.NAMED | Access.LOOKED_FOR | Access.READ
_GUESSES = Access.NAMED | Access.IN_COMMAND


class Site(NamedTuple):
    """What all attempts on one worker share. Its paths each end in a slash."""

    scratch: str
    own: tuple[str, ...]  # These files and folders are the pool's.
    folders: Folders
    loop_thread: int
    # A package is stamped as soon as it is imported, so that a later upgrade counts as a change.
    stamp_new_modules: Callable[[], None]


class Trace:
    """All paths in here are absolute, since a task may change its working folder."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.start_folder = os.readlink("/proc/self/cwd")  # This works even if it was removed.
        self.script = ""
        self.paths: dict[str, PathRecord] = {}
        self.folders: dict[str, Scan] = {}
        self.handed_over: set[str] = set()  # A library has taken these folders.
        self.listings: dict[str, str] = {}
        self.facts: set[Fact] = set()
        self.has_run_a_program = False
        self.bytes_opened = 0  # The files that Python has opened to read have so many.
        self.may_read_back = False  # Python has opened a file both to write and to read.
        self.before_first_path: Callable[[], object] = tuple
        self._refreshed: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.paths or self.folders or self.listings or self.facts)

    def add(self, subject: Subject, name: str, stamp: str) -> None:
        self.facts.add(Fact(subject, os.fsencode(name), stamp))

    def doubt(self, why: str) -> None:
        self.facts.add(unknown(why))

    def resolve(self, path: str) -> str:
        """Make a path absolute. Facts have it relative again, if it is in the start folder."""
        if not os.path.isabs(path):
            path = os.path.join(os.getcwd(), path)
        elif path.startswith(self.start_folder + os.sep) and not self.is_ignored(path):
            self.add(Subject.START_FOLDER, "", self.start_folder)
        return path if os.pardir in path else os.path.normpath(path)

    def is_ignored(self, path: str) -> bool:
        return (path + os.sep).startswith(NO_FILES + self.site.own) or is_in_python(path)

    def note(self, path: str, access: Access) -> None:
        path = self.resolve(path)
        record = self.paths.get(path)
        if record is None:
            if self.is_ignored(path):
                return
            if len(self.paths) >= MAX_PATHS:
                self.doubt(f"used more than {MAX_PATHS:,} files")
                return
            if not self.paths:
                self.before_first_path()
            record = self.paths.setdefault(path, PathRecord(self._look_at(path, access), Access(0)))
        elif record.before.stamp == stamps.MISSING and access in _LOOKS:
            look = self._look_at(path, access)
            if record.access in _LOOKS:  # A task that waits for a file depends on what it finds.
                record.before = look
        if access in _GUESSES and record.before.status and not record.is_input:
            with counters.uncounted():
                record.watch = first_use.watch(path)
        record.add(access)

    def _look_at(self, path: str, access: Access) -> stamps.Look:
        look = stamps.look_at(path)
        if look.stamp == stamps.MISSING and access in _LOOKS:
            # NFS may remember an earlier miss of ours, and so hide a new file from the task.
            stamps.refresh_folders_of(path, self._refreshed if access == Access.NAMED else set())
            look = stamps.look_at(path)
        if look.status and look.status.size <= stamps.SMALL_FILE:
            counters.leave_out(look.status.size)
        return look

    def name_file(self, path: str) -> None:
        if not path.endswith(".py"):  # Only Python reads its sources, and that is seen.
            self.note(path, Access.NAMED)

    def name_folder(self, folder: str, *, may_be_the_start: bool = False) -> None:
        """Scan a folder. Texts such as "." and "/" seldom mean one, and all things change there."""
        folder = self.resolve(folder)
        real = os.path.realpath(folder)
        if folder in self.folders or self.is_ignored(real) or self.is_in_scratch(real):
            return
        is_above = real in folders_above(self.start_folder) or real in _GENERAL_FOLDERS
        if may_be_the_start if real == self.start_folder else not is_above:
            has_room = len(self.folders) < MAX_FOLDERS
            scan = self.site.folders.before(folder, self.script) if has_room else Scan(None)
            self.folders[folder] = scan

    def is_in_scratch(self, path: str) -> bool:
        return (path + os.sep).startswith(self.site.scratch)


def folders_above(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield parent
        path = parent
