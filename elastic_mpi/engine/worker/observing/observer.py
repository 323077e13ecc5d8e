"""Follows one attempt of a task, and says what its result depends on."""

from __future__ import annotations

import glob
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from elastic_mpi.code.stamps import is_in_python
from elastic_mpi.core.resume.validation import Fact, Subject, of_checkpoint, unknown
from elastic_mpi.engine.worker.observing import checking, counters, names
from elastic_mpi.engine.worker.observing.folders import Folders, Scan, Use
from elastic_mpi.engine.worker.observing.paths import (
    SEEN,
    Access,
    PathRecord,
    Unseen,
    facts_of,
    is_a_plain_folder,
)
from elastic_mpi.engine.worker.observing.variables import Variables
from elastic_mpi.site.inputs import commands, first_use, stamps

MAX_PATHS = 100_000
MAX_MENTIONS = 1000
# So many bytes may be read unseen and be no input, as when a library asks how many cores there are.
STRAY_BYTES = 1024
# A file of at least this size may be read any number of times, and a smaller one is hardly reread.
REREAD_SIZE = 4096
REREADS = 4
_UNSIZED_FILE = 2**16  # A file in /proc has no size, and is taken to have at most this.
_NO_FILES = (
    "/proc/",
    "/sys/",
    "/dev/null",
    "/dev/zero",
    "/dev/urandom",
    "/dev/random",
    "/dev/std",
    "/dev/tty",
    "/dev/fd/",
    "/dev/nvidia",
)
_WRITING = os.O_WRONLY | os.O_RDWR
_LOOKS = Access.NAMED | Access.LOOKED_FOR | Access.READ
_GUESSES = Access.NAMED | Access.IN_COMMAND
_MADE = Access.WRITTEN | Access.MADE


class Site(NamedTuple):
    """What all observers of one worker share."""

    start_folder: str
    scratch: str
    own: tuple[str, ...]  # These paths of the pool's files each end in a slash.
    folders: Folders
    loop_thread: int


class Observer:
    def __init__(self, site: Site, *, is_coroutine: bool = False) -> None:
        self.variables = Variables()
        self.modules: set[str] = set()  # It has imported these by name, or unpickled from them.
        self.has_globbed = False
        self.is_on_the_loop = is_coroutine  # The task's own code runs there, or unpickles it.
        self._site = site
        self._is_coroutine = is_coroutine
        self._paths: dict[str, PathRecord] = {}
        self._facts: set[Fact] = set()
        self._listings: dict[str, str] = {}
        self._folders: dict[str, Scan] = {}
        self._handed_over: set[str] = set()
        self._refreshed: set[str] = set()
        self._mentions_left = MAX_MENTIONS
        self._has_run_a_program = False
        self._bytes_opened = 0
        self._has_opened_a_large_file = False
        self._script = ""
        self._texts: set[str] = set()
        self._arguments: Callable[[], set[str]] = set
        self._survey: Callable[[], Iterable[str]] = tuple
        self._counts: counters.Counts | None = None
        self._process_count: int | None = None
        self._thread = 0

    @property
    def has_facts(self) -> bool:
        return bool(self._paths or self._facts or self._listings or self._folders or self.variables)

    def hears_this_thread(self) -> bool:
        """The event loop works for the pool, even in a callback that a task has caused."""
        return self.is_on_the_loop or threading.get_native_id() != self._site.loop_thread

    def begin(
        self, script: str, survey: Callable[[], Iterable[str]], arguments: Callable[[], set[str]]
    ) -> None:
        """Stamp what the task names. `survey` gives all its texts, and `arguments` its own few."""
        self._script = script
        self._survey = survey
        self._arguments = arguments
        self.name_again()
        if counters.are_available and not self._is_coroutine:
            self._thread = threading.get_native_id()
            if self._folders:
                self._process_count = counters.read_by_process(self._site.loop_thread)
            self._counts = counters.of_thread()

    def name_again(self) -> None:
        """Stamp what the task names, which may be more after it has imported a module."""
        texts = set(self._survey()) - self._texts
        self._texts |= texts
        if texts:
            found = names.paths_among(texts)
            for path in found.files:
                self._name_file(path)
            for folder in sorted(found.folders):
                self._name_folder(folder)

    # The hooks call these methods.

    def doubt(self, why: str) -> None:
        self._facts.add(unknown(why))

    def imports(self, module: str) -> None:
        self.modules.add(module.partition(".")[0])

    def opens(self, path: str, flags: int) -> None:
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND)
        access = Access.READ if is_read else Access(0)
        if flags & _WRITING:
            is_added_to = flags & os.O_APPEND and not flags & os.O_TRUNC
            access |= Access.APPENDED if is_added_to else _MADE
        if flags & (os.O_DIRECTORY | os.O_PATH) or (flags & _WRITING and os.path.isdir(path)):
            return  # This is how a temporary file is made, or a folder is synced.
        if flags & os.O_APPEND and flags & os.O_RDWR and not commands.is_named_like_a_log(path):
            access |= Access.READ
        if not flags & os.O_WRONLY:
            self.reads_no_input(path)
        self._note(path, access)

    def reads_no_input(self, path: str) -> None:
        """Account for the bytes of a file that Python reads."""
        try:
            size = os.stat(path).st_size
        except (OSError, ValueError):
            return
        self._bytes_opened += size if size or not path.startswith(_NO_FILES) else _UNSIZED_FILE
        self._has_opened_a_large_file |= size >= REREAD_SIZE and not path.endswith(".py")

    def looks_for(self, path: str) -> None:
        self._note(path, Access.LOOKED_FOR)

    def makes(self, path: str) -> None:
        self._note(path, _MADE)

    def makes_folder(self, path: str) -> None:
        """Hear of a new folder, which compiled code may be about to fill."""
        self.makes(path)
        is_inside = not self._folders.keys().isdisjoint(_folders_above(self._name_of(path)))
        if len(self._folders) < names.MAX_FOLDERS and not is_inside:
            self._name_folder(path)

    def removes(self, path: str) -> None:
        self._note(path, Access.WRITTEN)

    def moves(self, source: str, target: str) -> None:
        inside = stamps.scan(source, fresh=False) if os.path.isdir(source) else ()
        for suffix in ("", *(os.sep + name for name in inside)):
            self.removes(source + suffix)
            self.makes(target + suffix)

    def lists(self, folder: str) -> None:
        folder = self._name_of(folder)
        record = self._paths.get(folder)
        is_own = record is not None and record.before.stamp == stamps.MISSING
        if not (is_own or folder in self._listings or self._is_ignored(folder)):
            self._listings[folder] = checking.stamp_listing(folder)

    def globs(self, folder: str, pattern: str) -> None:
        self.has_globbed = True
        pattern = self._name_of(os.path.join(glob.escape(folder), pattern))
        if not self._is_ignored(pattern):
            self._add(Subject.MATCHES, pattern, checking.stamp_matches(pattern))

    def uses_database(self, name: str) -> None:
        path = names.without_scheme(name)
        for suffix in ("", "-wal"):
            self._note(path + suffix, Access.NAMED)

    def mentions(self, path: str) -> None:
        if self._mentions_left and path not in self._paths:
            self._mentions_left -= 1
            if os.path.isfile(path):
                self._name_file(path)

    def hands_over(self, path: str) -> None:
        """Hear of a path that a library is probably about to give to its compiled code."""
        if path.startswith("~"):
            path = os.path.expanduser(path)
        if names.is_url(path):
            self.doubt("named an address on the network")
            return
        found = names.paths_among([path])
        for file in found.files | ({path} - found.folders):
            self._name_file(file)
        for folder in found.folders:
            self._name_folder(folder)
            self._handed_over.add(self._name_of(folder))

    def runs(self, words: list[str], folder: str | None, environ: Mapping[Any, Any] | None) -> None:
        """Hear that a program is about to start."""
        self._has_run_a_program = True
        own_path = os.pathsep.join(os.get_exec_path())
        search_path = os.pathsep.join(os.get_exec_path(environ))
        named = commands.named_by(words, folder or "", search_path)
        if named.has_url:
            self.doubt("ran a program that names an address on the network")
        self.variables.add(named.variables)
        for program in named.programs:
            if search_path == own_path:
                self._add(Subject.PROGRAM, program, checking.stamp_program(program))
            else:
                self._note(shutil.which(program, path=search_path) or program, Access.READ)
        for path in named.logs:
            self._note(path, Access.APPENDED)
        for path in named.outputs:
            self._note(path, Access.TARGET)
        paths = named.paths | named.in_scripts | named.folders_in_scripts
        for pattern in named.patterns:
            self.globs("", pattern)
            paths.update(glob.iglob(pattern))
        for path in paths:
            self._note(path, Access.IN_COMMAND)
            if os.path.isdir(path):
                self._name_folder(path, may_be_the_start=path in words)
        if folder:
            self._name_folder(folder)

    # These methods keep the records.

    def _add(self, subject: Subject, name: str, stamp: str) -> None:
        self._facts.add(Fact(subject, os.fsencode(name), stamp))

    def _name_of(self, path: str) -> str:
        """Keep a path relative to the start folder, so that another checkout has its own files."""
        if not os.path.isabs(path) and (here := os.getcwd()) != self._site.start_folder:
            path = os.path.join(here, path)
        inside = path.removeprefix(self._site.start_folder + os.sep)
        if inside != path and not self._is_ignored(path):
            self._add(Subject.START_FOLDER, "", self._site.start_folder)
            path = inside.lstrip(os.sep)
        return path if os.pardir in path else os.path.normpath(path)

    def _is_ignored(self, path: str) -> bool:
        whole = os.path.join(self._site.start_folder, path, "")
        return whole.startswith(_NO_FILES + self._site.own) or is_in_python(whole)

    def _note(self, path: str, access: Access) -> None:
        path = self._name_of(path)
        record = self._paths.get(path)
        if record is None:
            if self._is_ignored(path):
                return
            if len(self._paths) >= MAX_PATHS:
                self.doubt(f"used more than {MAX_PATHS:,} files")
                return
            record = self._paths.setdefault(
                path, PathRecord(self._look_at(path, access), Access(0))
            )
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

    def _name_file(self, path: str) -> None:
        if not path.endswith(".py"):  # Only Python reads its sources, and that is seen.
            self._note(path, Access.NAMED)

    def _name_folder(self, folder: str, *, may_be_the_start: bool = False) -> None:
        """Scan a folder. Texts such as "." and "/" seldom mean one, and all things change there."""
        folder = self._name_of(folder)
        real = os.path.join(os.path.realpath(folder), "")
        start = os.path.join(self._site.start_folder, "")
        is_general = start.startswith(real) or real in _general_folders()
        if folder in self._folders or self._is_ignored(real) or real.startswith(self._site.scratch):
            return
        if is_general and not (may_be_the_start and real == start):
            return
        if len(self._folders) < names.MAX_FOLDERS:
            self._folders[folder] = self._site.folders.before(folder, self._script)
        else:
            self._folders[folder] = Scan(None, 0, 0)

    # These methods make the facts.

    def facts(self, *, is_finished: bool) -> set[Fact]:
        """Return what the result depends on, or a checkpoint if the attempt is not finished."""
        read, written, read_by_all = self._count()
        paths = self._paths.copy()
        refreshed: set[str] = set()
        for path, record in list(paths.items()):
            if self._has_run_a_program:  # It may have written on another host.
                stamps.refresh_folders_of(path, refreshed)
            record.look_again(path)
            if not is_finished and record.is_a_mere_name:  # It may be an output that is to come.
                del paths[path]
        unseen = Unseen(
            max(0, read_by_all - self._bytes_opened),
            max(0, written - sum(record.growth for record in paths.values())),
            self._has_run_a_program,
        )
        facts = self._facts | {*self._facts_of_paths(paths, unseen)}
        facts.update(Fact(Subject.LISTING, os.fsencode(f), s) for f, s in self._listings.items())
        for folder, scan in self._folders_to_judge(paths).items():
            use = self._use_of(folder, paths, unseen, is_finished=is_finished)
            facts.update(self._site.folders.facts(folder, scan, use))
        facts.update(self.variables.facts(self._texts, has_run_a_program=self._has_run_a_program))
        if self._has_read_a_nameless_file(read, paths):
            facts.add(unknown("read a file in compiled code, and no text of it names that file"))
        if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].active_children():
            facts.add(unknown("may have used Python processes, whose reads cannot be seen"))
        return facts if is_finished else of_checkpoint(facts)

    def _count(self) -> tuple[int, int, int]:
        """Return the bytes that the task's thread has read and written, and that all have read."""
        if self._counts is None or threading.get_native_id() != self._thread:
            return 0, sys.maxsize, sys.maxsize
        now = counters.of_thread()
        read = now.read - self._counts.read
        read_by_all = read
        if self._process_count is not None:
            count = counters.read_by_process(self._site.loop_thread)
            read_by_all = max(read, count - self._process_count)
        return read, now.written - self._counts.written, read_by_all

    def _facts_of_paths(self, paths: Mapping[str, PathRecord], unseen: Unseen) -> Iterator[Fact]:
        written = [path for path, record in paths.items() if Access.WRITTEN in record.access]
        around_outputs = {folder for path in written for folder in _folders_above(path)}
        for path, record in paths.items():
            is_gone = not record.before.stamp and not (record.after and record.after.stamp)
            if path.startswith(self._site.scratch) and not record.is_input:
                continue
            if is_gone and Access.MADE in record.access:  # It was a temporary file.
                continue
            if is_gone and record.access == Access.IN_COMMAND and not names.looks_like_a_path(path):
                continue  # Most words of a command are no paths.
            if not (path in around_outputs and is_a_plain_folder(record)):
                yield from facts_of(path, record, unseen)

    def _folders_to_judge(self, paths: Mapping[str, PathRecord]) -> dict[str, Scan]:
        """Add the folders that have been made unseen, and leave out those that are gone again."""
        folders = self._folders.copy()
        for path, record in paths.items():
            if record.before.stamp == stamps.MISSING and record.after:
                if not stamps.is_folder(record.after.stamp):
                    folders.pop(path, None)
                elif Access.MADE not in record.access:
                    folders[path] = Scan({}, -1, 0)
        return folders

    def _use_of(
        self, folder: str, paths: Mapping[str, PathRecord], unseen: Unseen, *, is_finished: bool
    ) -> Use:
        root = os.path.join(os.path.abspath(folder), "")
        seen = {}
        for path, record in paths.items():
            whole = os.path.join(self._site.start_folder, path)
            is_a_file = record.before.status or (record.after and record.after.status)
            is_known = record.access & SEEN or record.has_changed
            if whole.startswith(root) and is_known and (is_a_file or record.has_changed):
                seen[whole.removeprefix(root)] = record
        has_written = any(
            record.has_changed or record.access & (Access.WRITTEN | Access.APPENDED)
            for record in seen.values()
        )
        is_blind = unseen.has_run_a_program or (folder in self._handed_over and not seen)
        return Use(
            seen,
            has_written or not is_finished,
            self._arguments(),
            has_read_unseen=is_blind or unseen.read > 0,
            has_written_unseen=is_blind or unseen.written > 0,
        )

    def _has_read_a_nameless_file(self, read: int, paths: Mapping[str, PathRecord]) -> bool:
        left = read - REREADS * self._bytes_opened - STRAY_BYTES
        if left <= 0 or self._has_run_a_program or self._has_opened_a_large_file:
            return False
        if any(scan.files != {} for scan in self._folders.copy().values()):
            return False
        looks = (look for record in paths.values() for look in (record.before, record.after))
        sizes = [look.status.size for look in looks if look and look.status]
        return max(sizes, default=0) < REREAD_SIZE and left > REREADS * sum(sizes)


def _general_folders() -> set[str]:
    folders = ("/tmp", "/dev/shm", "/dev", "/usr", "/etc", os.path.expanduser("~"))
    return {os.path.join(folder, "") for folder in folders}


def _folders_above(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield parent
        path = parent
