"""Lists and loads kept results from outside the pool, without a lock and without writing anything.

A coordinator may be moving and deleting records meanwhile. It writes a record's new place before it
deletes the old one. So a pass that reads the tombstones first, and then finds every segment that it
has listed, has seen every record that stayed alive. Segments only grow, so another pass reads only
what is new.
"""

from __future__ import annotations

import errno
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from elastic_mpi.core.results.listing import StoredResult, ValueId
from elastic_mpi.core.resume.retention import INNER
from elastic_mpi.store.folder import StateFolder, run_began_at, run_number
from elastic_mpi.store.results import files, records, values
from elastic_mpi.store.results.records import SERIAL_BITS, Damaged, Head, Label, Truncated

T = TypeVar("T")
logger = logging.getLogger(__name__)

MAX_PASSES = 50


class Gone(Exception):
    """A value has been deleted since it was listed."""


class Foreign(Exception):
    """A value is in another user's file, and to unpickle it would run that user's code."""


class KeptContents(NamedTuple):
    results: list[StoredResult]
    checkpoints: int


@dataclass
class _Scanned:
    """What has been read of one segment. The records are under their offsets."""

    end: int = 0
    is_damaged: bool = False
    results: dict[int, StoredResult] = field(default_factory=dict)
    checkpoints: dict[int, ValueId] = field(default_factory=dict)


class KeptReader:
    """Reads one state folder. Its methods block, and several threads may load at once."""

    def __init__(self, state: Path) -> None:
        self._state = state.absolute()  # A value may be loaded after a change of directory.
        self._scanning = threading.Lock()
        self._segments: dict[Path, _Scanned] = {}
        self._places: dict[ValueId, tuple[Path, int]] = {}
        self._began_at: dict[int, float] = {}

    def contents(self) -> KeptContents:
        """Read the labels of the live records, and none of their values."""
        results: dict[ValueId, StoredResult] = {}
        checkpoints: set[ValueId] = set()
        with self._scanning:
            for segment, dead in _despite_changes(self._scan_with_tombstones):
                checkpoints.update(_alive(segment.checkpoints, dead))
                # A record that is being moved is in two places, and the later one counts.
                results.update((each.value, each) for each in _alive(segment.results, dead))
        return KeptContents(list(results.values()), len(checkpoints))

    def load(self, value: ValueId, load: values.Load, load_frames: values.LoadFrames) -> Any:
        """Unpickle a listed value. This raises `Gone`, `Foreign` or `Damaged` if it cannot."""
        if value.file is not None:
            with self._open_worker_file(value.file) as file:
                return values.read_any_format(file, value.first_key, load, load_frames)
        file, offset = _despite_changes(lambda: self._open_segment(value))
        with file:
            file.seek(offset)
            head = records.read_head(file)
            if _id_of(head) != value:
                raise Damaged("another record is in its place")
            frames = records.read_body(file, head)
        return load_frames(frames)

    def _open_worker_file(self, name: str) -> BinaryIO:
        if not files.is_worker_file(name):
            raise Damaged("its label names no file of the state folder")
        try:
            return _open_own(self._state / "runs" / name)
        except FileNotFoundError:
            raise Gone from None

    def _open_segment(self, value: ValueId) -> tuple[BinaryIO, int]:
        """Open the segment that has a value now, and return it with the record's offset."""
        path, offset = self._places[value]
        try:
            return _open_own(path), offset
        except OSError as error:
            if not _has_vanished(error):
                raise
        with self._scanning:
            self._scan(self._kept_folders())
        if self._places[value] == (path, offset):
            raise Gone
        return self._open_segment(value)

    def _kept_folders(self) -> list[Path]:
        runs = StateFolder.runs(self._state)
        self._began_at.update((run_number(run), run_began_at(run)) for run in runs)
        return [run / "kept" for run in runs]

    def _scan_with_tombstones(self) -> list[tuple[_Scanned, set[int]]]:
        """Return each segment that can be trusted, with the offsets of its deleted records."""
        listed = files.tombstone_files(self._kept_folders())
        tombstones = {name: list(map(Path.read_bytes, paths)) for name, paths in listed.items()}
        found = []
        for path in self._scan(self._kept_folders()):
            try:
                dead = map(
                    records.decode_tombstones, tombstones.get(files.tombstone_name(path), ())
                )
                found.append((self._segments[path], set().union(*dead)))
            except Damaged as error:
                logger.warning("The results in %s are left out, because %s.", path, error)
        return found

    def _scan(self, folders: list[Path]) -> list[Path]:
        """Read the records that are new since the last scan, and return the segments."""
        # One listing of a large folder can miss both places of a record that moves meanwhile.
        listed = (path for folder in 2 * folders for path in files.kept_files(folder, ".seg"))
        paths = list(dict.fromkeys(listed))
        for path in paths:
            segment = self._segments.setdefault(path, _Scanned())
            if not segment.is_damaged:
                with path.open("rb") as file:
                    self._scan_segment(path, file, segment)
        return paths

    def _scan_segment(self, path: Path, file: BinaryIO, segment: _Scanned) -> None:
        for offset, head in records.scan(file, os.fstat(file.fileno()).st_size, segment.end):
            segment.end = offset + head.size
            if head.label.kind == "checkpoint":
                segment.checkpoints[offset] = _id_of(head)
            elif _is_a_tasks_result(head.label):
                result = self._result_of(head)
                segment.results[offset] = result
                self._places[result.value] = path, offset
        file.seek(segment.end)
        try:
            records.read_head(file)
        except Truncated:  # This is the end, or a record that is being written.
            return
        except Damaged as error:
            segment.is_damaged = True
            logger.warning("%s is damaged (%s), so results may be missing.", path, error)

    def _result_of(self, head: Head) -> StoredResult:
        meta = head.label.meta
        run = meta.get("run", head.serial >> SERIAL_BITS)
        return StoredResult(
            serial=head.serial,
            value=_id_of(head),
            key=meta.get("for", head.label.key),
            call=meta.get("call"),
            time=meta.get("at") or self._began_at.get(run, 0.0),
            seconds=meta.get("took"),
            run=run,
            inner=bool(meta.get(INNER)),
        )


def _is_a_tasks_result(label: Label) -> bool:
    """Tell a task's result from scattered data, which is stored as the same kind.

    Formats 1 and 2 have no calls. There, only a task has a fingerprint or a client's graph id.
    """
    has_task = "call" in label.meta or label.fingerprint or "/" in label.meta.get("mark", "")
    return label.kind == "result" and bool(has_task)


def _id_of(head: Head) -> ValueId:
    meta = head.label.meta
    size = meta.get("size") or sum(head.frame_sizes)
    return ValueId(head.label.key, meta.get("at"), size, head.body_check, meta.get("file"))


def _alive(by_offset: dict[int, T], dead: set[int]) -> Iterator[T]:
    return (record for offset, record in by_offset.items() if offset not in dead)


def _open_own(path: Path) -> BinaryIO:
    """Check the owner of the open file, since its name can be given to another meanwhile."""
    file = path.open("rb")
    owner = os.fstat(file.fileno()).st_uid
    if owner != os.geteuid():
        file.close()
        raise Foreign(f"{path} belongs to another user (uid {owner})")
    return file


def _has_vanished(error: OSError) -> bool:
    return error.errno in (errno.ENOENT, errno.ESTALE)  # NFS gives the second for a deleted file.


def _despite_changes(read: Callable[[], T]) -> T:
    """Repeat a pass until no file is deleted under it."""
    for _ in range(MAX_PASSES - 1):
        try:
            return read()
        except OSError as error:
            if not _has_vanished(error):
                raise
    return read()
