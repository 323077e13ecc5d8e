"""Describes copies, and brings the disk up to date with their changes in an order that is safe."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from elastic_mpi.runtime.writer import Step
from elastic_mpi.store.results.kept import LARGE_BYTES, Damaged, Entry, KeptStore, Label
from elastic_mpi.store.results.records import Frame


@dataclass(eq=False, slots=True)
class Space:
    """A reservation of disk space for a file that a worker writes."""

    name: str
    size: int


@dataclass(eq=False, slots=True)
class Copy:
    """One kept value, which is in memory as `frames`, on disk as an `entry`, or both."""

    label: Label
    size: int  # This counts only the bytes in the coordinator's own files.
    frames: Sequence[Frame] | None
    pinned: bool = False  # It cannot be recomputed, so it stays in memory if the disk fails.
    entry: Entry | None = None
    space: Space | None = None  # A worker's file has the value, and the entry only names that.
    replaces: Copy | None = None  # That copy stays until this one is on disk.
    is_dropped: bool = False

    @property
    def whole_size(self) -> int:
        return self.size + (self.space.size if self.space else 0)


@dataclass
class Changes:
    """The changes that the disk does not show yet."""

    unwritten: dict[Copy, None] = dataclasses.field(default_factory=dict)
    relabelled: dict[Copy, None] = dataclasses.field(default_factory=dict)
    to_delete: list[Entry] = dataclasses.field(default_factory=list)
    to_unlink: list[str] = dataclasses.field(default_factory=list)
    sync: bool = False
    tidy: bool = False
    close: bool = False
    has_begun: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def put_before(self, later: Changes) -> None:
        for name, change in vars(self).items():
            other = getattr(later, name)
            setattr(later, name, change + other if isinstance(change, list) else change | other)

    def steps(
        self, store: KeptStore, in_charge: Callable[[], bool], known: set[str], named: int
    ) -> Iterator[Step]:
        """Yield the steps of one write. This runs on the writer's thread.

        New copies are written before old ones are deleted. An old one is often needless only
        because of a new one, and a kill must not take both.
        """
        if not in_charge():
            return
        self.has_begun = True
        together = [copy for copy in self.unwritten if not _is_written_alone(copy)]
        yield functools.partial(_put_making_room, store, together, self)
        for copy in self.unwritten:
            # It is written alone, or one copy that cannot be stored has failed the whole batch.
            if copy.entry is None and not (copy.is_dropped and _is_written_alone(copy)):
                yield functools.partial(_put_making_room, store, [copy], self)
        yield functools.partial(_delete, store, self)
        for copy in self.relabelled:
            yield functools.partial(_rewrite, store, copy)
        if self.tidy:
            yield functools.partial(store.files.remove_orphans, known, named)
        if self.sync:
            yield store.sync
        if self.close:
            yield store.close


def _put(store: KeptStore, copies: list[Copy]) -> None:
    entries = store.put([(copy.label, copy.frames or ()) for copy in copies])
    for copy, entry in zip(copies, entries, strict=True):
        copy.entry = entry


def _is_written_alone(copy: Copy) -> bool:
    """Return whether it is large scattered data, which may be released before its turn comes."""
    return copy.pinned and copy.size >= LARGE_BYTES and copy.label.kind == "result"


def _put_making_room(store: KeptStore, copies: list[Copy], changes: Changes) -> None:
    try:
        _put(store, copies)
    except OSError:  # A full disk needs the room first.
        store.files.remove(changes.to_unlink)
        store.delete(changes.to_delete)
        _put(store, copies)


def _delete(store: KeptStore, changes: Changes) -> None:
    try:
        if changes.sync:  # A crash of the host must not take a checkpoint and the one before it.
            store.sync()
    finally:
        _delete_now(store, changes)


def _delete_now(store: KeptStore, changes: Changes) -> None:
    try:
        store.delete(changes.to_delete)
    finally:
        # The files go last, so that no record names a file that is gone.
        store.files.remove(changes.to_unlink)


def _rewrite(store: KeptStore, copy: Copy) -> None:
    with contextlib.suppress(Damaged):  # Its next reader is told.
        if old := copy.entry:
            (copy.entry,) = store.put([(copy.label, () if copy.space else store.read(old))])
            store.delete([old])
