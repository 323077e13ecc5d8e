"""Turns the trace of an attempt into the facts that its result depends on."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping

import psutil

from elastic_mpi.code.stamps import is_in_python
from elastic_mpi.core.resume.validation import Fact, Subject, unknown
from elastic_mpi.engine.worker.observing import names
from elastic_mpi.engine.worker.observing.counters import MeterReading
from elastic_mpi.engine.worker.observing.folders import Scan, Use
from elastic_mpi.engine.worker.observing.paths import SEEN, Access, PathRecord, Unseen, facts_of
from elastic_mpi.engine.worker.observing.trace import Trace, folders_above
from elastic_mpi.site.inputs import stamps

# So many bytes may be read unseen and be no input, as when a library asks how many cores there are.
STRAY_BYTES = 1024
# Text is read from end to end, and at most so many times. Any other file may be read over and over.
REREADS = 4
_TEXT = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".xml")
_SMALLEST_DATA_FILE = 256

Paths = Mapping[str, PathRecord]


def conclude(
    trace: Trace, reading: MeterReading, arguments: Callable[[], set[str]], *, is_finished: bool
) -> set[Fact]:
    if not trace and reading.by_thread <= STRAY_BYTES:
        return set()
    paths = _as_left(trace)
    # The worker's other threads read a few bytes now and then.
    read = max(reading.by_thread, reading.by_all - _SMALLEST_DATA_FILE)
    unseen = Unseen(
        max(0, read - trace.bytes_opened),
        max(0, reading.written - sum(record.growth for record in paths.values())),
        trace.has_run_a_program,
    )
    if not is_finished:
        paths = {p: record for p, record in paths.items() if not _is_yet_unused(p, record, unseen)}
    facts = set(_facts_of_paths(trace, paths, unseen))
    listings = trace.listings.copy().items()
    facts.update(Fact(Subject.LISTING, os.fsencode(folder), stamp) for folder, stamp in listings)
    folders = _folders_of(trace, paths)
    own_texts = arguments() if folders else set()
    for folder, scan in folders.items():
        use = _use_of(folder, trace, paths, unseen, own_texts)
        use.has_written |= not is_finished  # Its outputs may be yet to come.
        facts.update(trace.site.folders.facts(folder, scan, use))
    if _has_read_a_nameless_file(trace, paths, reading):
        facts.add(unknown("read a file in compiled code, and no text of it names that file"))
    return trace.facts | {_relative(fact, trace.start_folder) for fact in facts}


def _relative(fact: Fact, start_folder: str) -> Fact:
    """Name a file as seen from the start folder, so that another checkout has its own files."""
    start = os.fsencode(start_folder)
    if fact.subject == Subject.UNKNOWN:
        return fact._replace(name=fact.name.replace(b" " + start + b"/", b" "))
    return fact._replace(name=b"." if fact.name == start else fact.name.removeprefix(start + b"/"))


def _as_left(trace: Trace) -> Paths:
    paths = trace.paths.copy()
    refreshed: set[str] = set()
    for path, record in paths.items():
        if trace.has_run_a_program:  # It may have written on another host.
            stamps.refresh_folders_of(path, refreshed)
        record.look_again(path)
    return paths


def _is_yet_unused(path: str, record: PathRecord, unseen: Unseen) -> bool:
    """Return whether a file that an unfinished attempt names is likely its log or its output.

    Only a binary file may have been mapped into memory, which no counter shows.
    """
    if record.access != Access.NAMED or record.has_changed:
        return False
    is_text = path.endswith(_TEXT) or not names.has_suffix(path)
    is_unread = is_text and not (unseen.read or unseen.has_run_a_program)
    return is_unread or record.before.stamp == stamps.MISSING


def _facts_of_paths(trace: Trace, paths: Paths, unseen: Unseen) -> Iterator[Fact]:
    written = [path for path, record in paths.items() if Access.WRITTEN in record.access]
    around_outputs = {folder for path in written for folder in folders_above(path)}
    for path, record in paths.items():
        if record.is_unchanged(stamps.MISSING):
            is_temporary = Access.MADE in record.access
            is_a_mere_word = record.access == Access.IN_COMMAND and not names.has_suffix(path)
            is_needless = is_temporary or is_a_mere_word
        else:
            is_needless = path in around_outputs and record.is_unchanged(stamps.FOLDER)
        if not is_needless and (record.is_input or not trace.is_in_scratch(path)):
            yield from facts_of(path, record, unseen)


def _folders_of(trace: Trace, paths: Paths) -> dict[str, Scan]:
    """Add the folders that have been made unseen, and leave out those that are gone again."""
    folders = trace.folders.copy()
    for path, record in paths.items():
        if record.before.stamp == stamps.MISSING:
            if not stamps.is_folder(record.after.stamp):
                folders.pop(path, None)
            elif Access.MADE not in record.access:
                folders[path] = Scan({})
    return folders


def _use_of(folder: str, trace: Trace, paths: Paths, unseen: Unseen, arguments: set[str]) -> Use:
    root = folder + os.sep
    seen = {
        path.removeprefix(root): record
        for path, record in paths.items()
        if path.startswith(root)
        and (record.has_changed or (record.access & SEEN and record.before.status))
    }
    writes = Access.WRITTEN | Access.APPENDED
    is_blind = unseen.has_run_a_program or (folder in trace.handed_over and not seen)
    return Use(
        seen,
        arguments,
        is_the_start=os.path.realpath(folder) == trace.start_folder,
        has_written=any(record.has_changed or record.access & writes for record in seen.values()),
        has_read_unseen=is_blind or unseen.read > 0,
        has_written_unseen=is_blind or unseen.written > 0,
    )


def _has_read_a_nameless_file(trace: Trace, paths: Paths, reading: MeterReading) -> bool:
    """Return whether the task's thread has read more than any known file can account for."""
    known = trace.bytes_opened + (reading.written if trace.may_read_back else 0)
    left = reading.by_thread - STRAY_BYTES - REREADS * known
    if left <= 0 or trace.has_run_a_program:
        return False
    if any(scan.files != {} for scan in trace.folders.copy().values()):
        return False
    for path, record in paths.items():
        is_data = record.before.size >= _SMALLEST_DATA_FILE and not path.endswith(_TEXT)
        if is_data and record.access & (Access.NAMED | Access.READ):
            return False
        left -= 0 if record.access & SEEN else REREADS * record.after.size
    # A library may keep a file of its own open, as matplotlib does its fonts.
    return left > 0 and not any(is_in_python(file.path) for file in psutil.Process().open_files())
