"""Hears what one attempt of a task does, and says what its result depends on."""

from __future__ import annotations

import glob
import multiprocessing
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from elastic_mpi.core.resume.validation import Fact, Subject, of_checkpoint, unknown
from elastic_mpi.engine.worker.observing import checking, names
from elastic_mpi.engine.worker.observing.conclusions import conclude
from elastic_mpi.engine.worker.observing.counters import Meter
from elastic_mpi.engine.worker.observing.paths import Access
from elastic_mpi.engine.worker.observing.trace import (
    MAX_FOLDERS,
    NO_FILES,
    Site,
    Trace,
    folders_above,
)
from elastic_mpi.engine.worker.observing.variables import Variables
from elastic_mpi.site.inputs import commands, stamps

MAX_MENTIONS = 1000
_UNSIZED_FILE = 2**16  # A file in /proc has no size, and is taken to have at most this.
_REMOTE_FILE_SYSTEMS = {f"pyarrow._{name}" for name in ("s3fs", "gcsfs", "hdfs", "azurefs")}
_WRITING = os.O_WRONLY | os.O_RDWR
_MADE = Access.WRITTEN | Access.MADE


class Observer:
    def __init__(self, site: Site, *, is_coroutine: bool = False) -> None:
        self.trace = Trace(site)
        self.variables = Variables()
        self.modules: set[str] = set()  # It has imported these by name, or unpickled from them.
        self.has_globbed = False
        self.is_on_the_loop = is_coroutine  # The task's own code runs there, or unpickles it.
        self._meter = Meter(site.loop_thread)
        self._mentions_left = MAX_MENTIONS
        self._texts: set[str] = set()
        self._arguments: Callable[[], set[str]] = set
        self._survey: Callable[[], Iterable[str]] = tuple

    @property
    def has_facts(self) -> bool:
        return bool(self.trace or self.variables)

    def hears_this_thread(self) -> bool:
        """The event loop works for the pool, even in a callback that a task has caused."""
        return self.is_on_the_loop or threading.get_native_id() != self.trace.site.loop_thread

    def begin(
        self, script: str, survey: Callable[[], Iterable[str]], arguments: Callable[[], set[str]]
    ) -> None:
        """Stamp what the task names. `survey` gives all its texts, and `arguments` its own few."""
        self.trace.script = script
        self._survey = survey
        self._arguments = arguments
        self.trace.site.stamp_new_modules()
        self._stamp_names()
        if not self.is_on_the_loop:
            self._meter.start(with_all_threads=bool(self.trace.folders))

    def has_imported(self, is_users: bool) -> None:
        """Hear that an import has ended. A module of the user's may name more files."""
        if not self.is_on_the_loop:
            self.trace.site.stamp_new_modules()
        if is_users:
            self._stamp_names()

    def _stamp_names(self) -> None:
        texts = set(self._survey()) - self._texts
        self._texts |= texts
        if texts:
            found = names.paths_among(texts)
            for path in found.files:
                self.trace.name_file(path)
            for folder in sorted(found.folders):
                self.trace.name_folder(folder)

    def facts(self, *, is_finished: bool) -> set[Fact]:
        """Return what the result depends on, or a checkpoint if the attempt is not finished."""
        trace = self.trace
        facts = conclude(trace, self._meter.read(), self._arguments, is_finished=is_finished)
        facts.update(self.variables.facts(self._texts, has_run_a_program=trace.has_run_a_program))
        if multiprocessing.active_children():
            facts.add(unknown("may have used Python processes, whose reads cannot be seen"))
        return facts if is_finished else of_checkpoint(facts)

    # The hooks call these methods.

    def doubt(self, why: str) -> None:
        self.trace.doubt(why)

    def unpickles_from(self, module: str, _name: str) -> None:
        if module in _REMOTE_FILE_SYSTEMS:  # These use the network in compiled code.
            self.doubt("used a remote file system")
        self.imports(module)

    def imports(self, module: str) -> None:
        self.modules.add(module.partition(".")[0])

    def opens(self, path: str, flags: int) -> None:
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND)
        access = Access.READ if is_read else Access(0)
        if flags & _WRITING:
            is_added_to = flags & os.O_APPEND and not flags & os.O_TRUNC
            access |= Access.APPENDED if is_added_to else _MADE
        self.trace.may_read_back |= bool(flags & os.O_RDWR)
        if flags & (os.O_DIRECTORY | os.O_PATH) or (flags & _WRITING and os.path.isdir(path)):
            return  # This is how a temporary file is made, or a folder is synced.
        if flags & os.O_APPEND and flags & os.O_RDWR and not commands.is_named_like_a_log(path):
            access |= Access.READ
        if not flags & os.O_WRONLY:
            self.accounts_for(path)
        self.trace.note(path, access)

    def accounts_for(self, path: str) -> None:
        """Account for the bytes of a file that Python reads."""
        try:
            size = os.stat(path).st_size
        except (OSError, ValueError):
            return
        self.trace.bytes_opened += size if size or not path.startswith(NO_FILES) else _UNSIZED_FILE

    def looks_for(self, path: str) -> None:
        self.trace.note(path, Access.LOOKED_FOR)

    def executes(self, source: str) -> None:
        self.trace.note(source, Access.READ)

    def makes(self, path: str) -> None:
        self.trace.note(path, _MADE)

    def makes_folder(self, path: str) -> None:
        """Hear of a new folder, which compiled code may be about to fill."""
        self.makes(path)
        is_inside = not self.trace.folders.keys().isdisjoint(
            folders_above(self.trace.resolve(path))
        )
        if len(self.trace.folders) < MAX_FOLDERS and not is_inside:
            self.trace.name_folder(path)

    def removes(self, path: str) -> None:
        self.trace.note(path, Access.WRITTEN)

    def moves(self, source: str, target: str) -> None:
        inside = stamps.scan(source, fresh=False) if os.path.isdir(source) else ()
        for suffix in ("", *(os.sep + name for name in inside)):
            self.removes(source + suffix)
            self.makes(target + suffix)

    def lists(self, folder: str) -> None:
        folder = self.trace.resolve(folder)
        record = self.trace.paths.get(folder)
        is_own = record is not None and record.before.stamp == stamps.MISSING
        if not (is_own or folder in self.trace.listings or self.trace.is_ignored(folder)):
            self.trace.listings[folder] = checking.stamp_listing(folder)

    def globs(self, folder: str, pattern: str) -> None:
        self.has_globbed = True
        pattern = os.path.join(glob.escape(folder), pattern)
        if os.getcwd() != self.trace.start_folder:
            pattern = os.path.join(glob.escape(os.getcwd()), pattern)
        if not self.trace.is_ignored(self.trace.resolve(pattern)):
            self.trace.add(Subject.MATCHES, pattern, checking.stamp_matches(pattern))

    def uses_database(self, name: str) -> None:
        path = names.without_scheme(name)
        for suffix in ("", "-wal"):
            self.trace.note(path + suffix, Access.NAMED)

    def mentions(self, path: str) -> None:
        if self._mentions_left:
            self._mentions_left -= 1
            if os.path.isfile(path):
                self.trace.name_file(path)

    def hands_over(self, path: str) -> None:
        """Hear of a path that a library is probably about to give to its compiled code."""
        if path.startswith("~"):
            path = os.path.expanduser(path)
        if names.is_url(path):
            self.doubt("named an address on the network")
            return
        found = names.paths_among([path])
        for file in found.files | ({path} - found.folders):
            self.trace.name_file(file)
            self.looks_for(file)
        for folder in found.folders:
            self.trace.name_folder(folder)
            self.trace.handed_over.add(self.trace.resolve(folder))

    def runs(self, words: list[str], folder: str | None, environ: Mapping[Any, Any] | None) -> None:
        """Hear that a program is about to start."""
        self.trace.has_run_a_program = True
        own_path = os.pathsep.join(os.get_exec_path())
        search_path = os.pathsep.join(os.get_exec_path(environ))
        named = commands.named_by(words, folder or "", search_path)
        if named.has_url:
            self.doubt("ran a program that names an address on the network")
        self.variables.add(named.variables)
        for program in named.programs:
            if search_path == own_path:
                self.trace.add(Subject.PROGRAM, program, checking.stamp_program(program))
            else:
                self.trace.note(shutil.which(program, path=search_path) or program, Access.READ)
        for path in map(os.path.expandvars, named.logs):
            self.trace.note(path, Access.APPENDED)
        for path in map(os.path.expandvars, named.outputs):
            self.trace.note(path, Access.TARGET)
        paths = named.paths | named.in_scripts | named.folders_in_scripts
        for pattern in map(os.path.expandvars, named.patterns):
            self.globs("", pattern)
            paths.update(glob.iglob(pattern))
        for path in paths:
            self.trace.note(path, Access.IN_COMMAND)
            if os.path.isdir(path):
                self.trace.name_folder(path, may_be_the_start=path in words)
        if folder:
            self.trace.name_folder(folder)
