"""Stores kept results on disk as opaque bytes. All calls block, and must come from one thread.

A segment is a file of records that is only ever appended to. Deleting a record writes its offset
to a tombstone file. A segment goes when nothing in it is alive, or when so little is that the
rest is worth moving. Every step is ordered so that a kill between any two loses no live entry
and brings back no deleted one. Files of earlier runs are read and removed, never changed.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from elastic_mpi.runtime.atomic import file_time_beside, sync_path
from elastic_mpi.runtime.retries import Retries
from elastic_mpi.store.folder import (
    OPEN_TIMEOUT,
    StateFolder,
    make_unless_full,
    run_began_at,
    run_number,
)
from elastic_mpi.store.results import files, records
from elastic_mpi.store.results.files import WorkerFiles, kept_files
from elastic_mpi.store.results.records import SERIAL_BITS, Damaged, Frame, Label

__all__ = ["Damaged", "Entry", "KeptStore", "Label"]

logger = logging.getLogger(__name__)

LARGE_BYTES = 2**20  # An entry this big gets a segment to itself.
SEGMENT_BYTES = 2**23  # A shared segment takes no more once it is this big.
MIN_WASTE_BYTES = 2**14  # Less waste than this is not worth a compaction.


@dataclass(eq=False, slots=True)
class Entry:
    label: Label
    size: int  # This counts the bytes on disk.
    _serial: int  # This orders entries by age, and stays the same when one is moved.
    _segment: _Segment | None = field(default=None, repr=False)
    _offset: int = 0

    @property
    def run(self) -> int:
        return self._serial >> SERIAL_BITS


@dataclass(eq=False)
class _Segment:
    path: Path
    size: int = 0
    live: dict[int, Entry] = field(default_factory=dict)  # The keys are offsets.
    live_bytes: int = 0
    unmarked: list[int] = field(default_factory=list)  # These are dead but lack a tombstone.
    tombstones: dict[Path, int] = field(default_factory=dict)  # The values are file sizes.

    @property
    def sparse(self) -> bool:
        return self.size - self.live_bytes > max(self.live_bytes, MIN_WASTE_BYTES)

    def hold(self, entry: Entry, offset: int) -> None:
        entry._segment = self
        entry._offset = offset
        self.live[offset] = entry
        self.live_bytes += entry.size


_Record = tuple[Entry, list[Frame]]


class KeptStore:
    def __init__(self, folder: StateFolder, run: Path) -> None:
        self.disk_bytes = 0  # This includes the files of earlier runs.
        self._folder = run / "kept"
        self._state = folder
        retries = Retries(OPEN_TIMEOUT)
        # On a full disk this holds the error, and each write tries to make the folders again.
        self.lack_of_room = retries.call(self._make_folders)
        self.clock_lag = _clock_lag(self._folder)
        self._serials = itertools.count(run_number(run) << SERIAL_BITS)
        self._segment_numbers = itertools.count(1)
        self._shared: _Segment | None = None  # Small entries go into this segment.
        self._changed: set[_Segment] = set()  # The disk does not show their deletions yet.
        self._unsynced: set[Path] = set()
        self.files = WorkerFiles(run)
        order = run_number(run), run.name
        every_run = retries.call(StateFolder.runs, folder.path)
        runs = [r for r in every_run if (run_number(r), r.name) < order]
        self._began_at = {run_number(other): run_began_at(other) for other in runs}
        self.earlier = self._load(runs, retries)

    def put(self, items: Sequence[tuple[Label, Sequence[Frame]]]) -> list[Entry]:
        """Store all of the items, or none of them and raise."""
        batch: list[_Record] = []
        for (label, frames), serial in zip(items, self._serials, strict=False):
            pieces = records.encode(serial, label, frames)
            batch.append((Entry(label, sum(map(len, pieces)), serial), pieces))
        entries = [entry for entry, _ in batch]
        try:
            self._require_folders()
            self._write(batch)
        except Exception:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                self.delete(entries)
            raise
        return entries

    def read(self, entry: Entry) -> list[bytearray | memoryview]:
        if entry._segment is None:
            raise Damaged(f"{entry.label.key} is no longer kept")
        path = entry._segment.path
        try:
            with path.open("rb") as file:
                return _read(file, entry)
        except FileNotFoundError:
            raise Damaged(f"{entry.label.key} was kept in {path}, which is gone") from None
        except Damaged as error:
            raise Damaged(f"{entry.label.key} in {path} is damaged: {error}") from None

    def delete(self, entries: Iterable[Entry]) -> None:
        """Delete entries so that no kill brings them back. The next call finishes a failed one."""
        for entry in entries:
            self._release(entry)
        self._remove_empty()  # This comes first, as a full disk needs the room for what follows.
        self._require_folders()
        sparse = [segment for segment in self._changed if segment.sparse]
        for segment in list(self._changed):
            self._write_tombstones(segment)
        for segment in sparse:
            self._compact(segment)

    def run_began_at(self, entry: Entry) -> float:
        return self._began_at.get(entry.run, 0.0)

    def sync(self) -> None:
        """Make what is written outlast a crash of the host, not only of the process."""
        for path in list(self._unsynced):
            with contextlib.suppress(FileNotFoundError):  # The user may have discarded it.
                sync_path(path)
            self._unsynced.discard(path)

    def close(self) -> None:
        self.delete(())
        self.sync()
        for folder in [*self._folder.glob("[0-9]*/"), self._folder]:
            files.remove_empty_folders(folder, self._folder.parent)

    # These methods open the store.

    def _make_folders(self) -> OSError | None:
        return (
            self._state.make_unless_full()
            or make_unless_full(self._folder.parent)
            or make_unless_full(self._folder)
        )

    def _require_folders(self) -> None:
        self.lack_of_room = self.lack_of_room and self._make_folders()
        if self.lack_of_room:
            raise self.lack_of_room

    def _load(self, runs: list[Path], retries: Retries) -> list[Entry]:
        """Read the entries of earlier runs, and remove the files that none of them needs."""
        folders = [run / "kept" for run in runs]
        tombstones = retries.call(files.tombstone_files, folders)
        entries: dict[int, Entry] = {}
        has_read_all = True
        for folder in folders:
            for path in retries.call(kept_files, folder, ".seg"):
                its_tombstones = tombstones.pop(files.tombstone_name(path), [])
                try:
                    segment = retries.call(self._load_segment, path, its_tombstones)
                except OSError as error:
                    logger.warning("Cannot read the results kept in %s: %s", path, error.strerror)
                    has_read_all = False
                    continue
                for entry in list(segment.live.values()):
                    if entry._serial in entries:  # A compaction was killed half way.
                        self._release(entries[entry._serial])
                    entries[entry._serial] = entry
        named = {entry.label.meta.get("file", "") for entry in entries.values()}
        try:
            retries.call(self._remove_empty)
            for path in itertools.chain.from_iterable(tombstones.values()):
                retries.call(path.unlink, missing_ok=True)
            # A segment that could not be read may name any file, and may be read next time.
            for run in runs if has_read_all else ():
                retries.call(self.files.remove_earlier_orphans, run, named)
        except OSError as error:
            logger.warning("Cannot remove the needless files of earlier runs: %s", error)
        for folder in folders:
            self._tidy(folder)
        return [entries[serial] for serial in sorted(entries)]

    def _load_segment(self, location: Path, tombstones: list[Path]) -> _Segment:
        segment = _Segment(location)
        dead: set[int] = set()
        trusted = True
        for path in tombstones:
            data = path.read_bytes()
            segment.tombstones[path] = len(data)
            try:
                dead |= records.decode_tombstones(data)
            except Damaged:
                logger.warning("%s is damaged, so all of %s is dropped", path, segment.path)
                trusted = False
        with segment.path.open("rb") as file:
            segment.size = os.fstat(file.fileno()).st_size
            for offset, head in records.scan(file, segment.size) if trusted else ():
                if offset not in dead:
                    segment.hold(Entry(head.label, head.size, head.serial), offset)
        self.disk_bytes += segment.size + sum(segment.tombstones.values())
        if segment.sparse or not segment.live:
            self._changed.add(segment)
        return segment

    # These methods write records.

    def _write(self, batch: list[_Record]) -> None:
        for record in batch:
            if record[0].size >= LARGE_BYTES:
                self._append(self._new_segment(), [record], record[1])
        for small in _in_chunks(record for record in batch if record[0].size < LARGE_BYTES):
            if self._shared is None or self._shared.size >= SEGMENT_BYTES:
                self._shared = self._new_segment()
            joined = b"".join([piece for _, pieces in small for piece in pieces])
            try:
                self._append(self._shared, small, [joined])
            except FileNotFoundError:  # The user has discarded the segment.
                self._shared = self._new_segment()
                self._append(self._shared, small, [joined])

    def _new_segment(self) -> _Segment:
        # The folder is made each time, in case the user has discarded it.
        self._folder.mkdir(mode=0o700, exist_ok=True)
        number = next(self._segment_numbers)
        path = self._folder / files.place_of(number, f"{number:08}.seg")
        self._unsynced.update((self._folder, path.parent))
        return _Segment(path)

    def _append(self, segment: _Segment, batch: list[_Record], data: list[Frame]) -> None:
        try:
            _write_at(segment.path, segment.size, data, create=not segment.size)
        except OSError:
            self._seal(segment)
            self._changed.add(segment)
            raise
        self._unsynced.add(segment.path)
        for entry, _ in batch:
            self._release(entry)  # An entry that is being moved leaves its old place.
            segment.hold(entry, segment.size)
            segment.size += entry.size
            self.disk_bytes += entry.size

    def _seal(self, segment: _Segment) -> None:
        if segment is self._shared:
            self._shared = None

    # These methods delete records, and reclaim their space.

    def _release(self, entry: Entry) -> None:
        segment = entry._segment
        if segment is not None:
            entry._segment = None
            del segment.live[entry._offset]
            segment.live_bytes -= entry.size
            segment.unmarked.append(entry._offset)
            self._changed.add(segment)

    def _write_tombstones(self, segment: _Segment) -> None:
        if segment.unmarked:
            name = files.tombstone_name(segment.path)
            path = self._folder / files.place_of(int(segment.path.stem), name)
            size = segment.tombstones.setdefault(path, 0)
            data = records.encode_tombstones(segment.unmarked)
            try:
                _write_at(path, size, [data], create=True)
            except FileNotFoundError:
                if segment.path.exists():  # Otherwise the user has discarded the state.
                    raise
            else:
                segment.tombstones[path] += len(data)
                self.disk_bytes += len(data)
                self._unsynced.update((path, path.parent, self._folder))
            segment.unmarked.clear()
        self._changed.discard(segment)

    def _compact(self, segment: _Segment) -> None:
        if not segment.sparse:  # An earlier compaction has just filled it.
            return
        self._seal(segment)
        moving: list[_Record] = []
        with contextlib.suppress(FileNotFoundError), segment.path.open("rb") as file:
            for entry in segment.live.values():
                with contextlib.suppress(Damaged):  # Its next reader is told.
                    frames = _read(file, entry)
                    moving.append((entry, records.encode(entry._serial, entry.label, frames)))
        self._write(moving)
        for path in {entry._segment.path for entry, _ in moving if entry._segment}:
            sync_path(path)  # The copies must be safe before the originals go.
        self._changed.add(segment)
        for entry in list(segment.live.values()):
            self._release(entry)
        self._remove_empty()

    def _remove_empty(self) -> None:
        for segment in [segment for segment in self._changed if not segment.live]:
            self._seal(segment)
            # Tombstones go last: without them the segment's records would count as alive.
            paths = [segment.path, *segment.tombstones]
            for path in paths:
                path.unlink(missing_ok=True)
                self._unsynced.discard(path)
                self._unsynced.add(path.parent)
            self.disk_bytes -= segment.size + sum(segment.tombstones.values())
            self._changed.discard(segment)
            for folder in {path.parent for path in paths}:
                self._tidy(folder)

    def _tidy(self, folder: Path) -> None:
        """Remove a folder if nothing is left in it, and those above it but for this run's own."""
        is_own = folder.is_relative_to(self._folder)
        files.remove_empty_folders(folder, self._folder if is_own else self._folder.parents[1])


def _clock_lag(folder: Path) -> float:
    """Return how far the clock that dates files here is behind this host's, if it is."""
    try:
        return max(0.0, time.time() - file_time_beside(folder / "clock"))
    except OSError:  # The first write reports a disk that is full or failing.
        return 0.0


def _read(file: BinaryIO, entry: Entry) -> list[bytearray | memoryview]:
    file.seek(entry._offset)
    head = records.read_head(file)
    if (head.serial, head.size, head.label.key) != (entry._serial, entry.size, entry.label.key):
        raise Damaged("another record is in its place")
    return records.read_body(file, head)


def _in_chunks(batch: Iterable[_Record]) -> Iterator[list[_Record]]:
    chunk: list[_Record] = []
    size = 0
    for record in batch:
        chunk.append(record)
        size += record[0].size
        if size >= LARGE_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _write_at(path: Path, offset: int, data: Iterable[Frame], *, create: bool) -> None:
    """Extend a file of `offset` bytes, or leave it at that size and raise.

    The file is closed each time, which makes NFS show the bytes to a successor on another host.
    """
    descriptor = files.create(path) if create else os.open(path, os.O_WRONLY)
    try:
        position = offset
        for piece in data:
            view = memoryview(piece)
            while view:
                written = os.pwrite(descriptor, view, position)
                position += written
                view = view[written:]
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, offset)
        raise
    finally:
        os.close(descriptor)
