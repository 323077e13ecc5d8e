"""Kept bytes for an event loop: taken at once, written in batches on a thread, within a limit."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from elastic_mpi.config.units import format_size
from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within
from elastic_mpi.store.results import files
from elastic_mpi.store.results.kept import Damaged, Entry, KeptStore, Label
from elastic_mpi.store.results.records import Frame

WRITE_EVERY = 0.1  # a result that is released sooner never touches the disk
SYNC_EVERY = 30.0
RETRY_AFTER = 30.0
MAX_BACKLOG = 64 * 2**20
MAX_SPARES = 500_000  # each has its label in the coordinator's memory
_RECORD_OVERHEAD = 200
_STAYS_IN_MEMORY = 512  # bytes: about what its bookkeeping takes anyway


@dataclass(eq=False, slots=True)
class Space:
    """Room for a file that a worker writes."""

    name: str
    size: int


@dataclass(eq=False, slots=True)
class Copy:
    label: Label
    size: int  # in the coordinator's own files
    frames: Sequence[Frame] | None
    pinned: bool = False  # it cannot be recomputed, so without a disk it stays in memory
    entry: Entry | None = None
    space: Space | None = None  # a worker's file has the value, and the entry only names that
    replaces: Copy | None = None  # which stays until this one is on disk

    @property
    def whole_size(self) -> int:
        return self.size + (self.space.size if self.space else 0)


class CopyStore:
    def __init__(
        self,
        store: KeptStore | None,
        limit: int,
        warn: Callable[[str, str], None],
        in_charge: Callable[[], bool] = lambda: True,
    ) -> None:
        """`in_charge` is asked on the disk's thread, before anything there is changed."""
        self.limit, self._in_charge = limit, in_charge
        self.backlog = 0  # bytes that wait to be written
        self.on_lost: Callable[[Copy], None] = lambda _: None
        self._store, self._warn = store, warn
        # For a later run, oldest first. Of the two, those in the first go first.
        self._spares: tuple[OrderedDict[Copy, None], ...] = OrderedDict(), OrderedDict()
        self._spare_bytes = self._waste = self._space_bytes = 0
        self._spaces: set[Space] = set()
        self._unwritten: dict[Copy, None] = {}
        self._relabelled: dict[Copy, None] = {}
        self._to_delete: list[Entry] = []
        self._to_unlink: list[str] = []
        self._broken_until = 0.0 if store else math.inf
        self._writing, self._urgent = asyncio.Lock(), asyncio.Event()
        self._disk, self._is_deposed = DiskThreads(1), False
        entries = store.earlier if store else []
        self.earlier = [Copy(entry.label, entry.size, None, entry=entry) for entry in entries]
        self.copies = set(self.earlier)
        self.used = sum(copy.size for copy in self.earlier)
        for copy in self.earlier:
            if name := copy.label.meta.get("file"):
                copy.space = self._occupy(Space(name, 0), copy.label.meta["size"])
        entries.clear()
        if store and store.lack_of_room:
            self._break(store.lack_of_room)

    @property
    def broken(self) -> bool:
        return time.monotonic() < self._broken_until

    @property
    def has_disk(self) -> bool:
        return self._store is not None

    @property
    def stalled(self) -> bool:
        return self._disk.overdue

    @property
    def free(self) -> int:
        """How much the limit leaves, once the results of earlier runs have gone."""
        return self.limit - self.used - self._waste + self._spare_bytes - _RECORD_OVERHEAD

    @property
    def room(self) -> int:
        """How large a copy the disk would take now."""
        return -1 if self.broken else self.free

    @property
    def is_behind(self) -> bool:
        """Whether so much waits in memory that no more should."""
        return self.backlog > MAX_BACKLOG

    def add(
        self,
        label: Label,
        frames: Sequence[Frame],
        size: int,
        *,
        pinned: bool = False,
        replaces: Copy | None = None,
    ) -> Copy:
        """Only a pinned copy may be larger than `room`."""
        copy = Copy(label, size + _RECORD_OVERHEAD, frames, pinned)
        return self._add(copy, replaces, to_disk=size <= self.room)

    def add_file(self, label: Label, space: Space, *, replaces: Copy | None = None) -> Copy:
        """The worker has written it."""
        meta = {**label.meta, "file": space.name, "size": space.size}
        copy = Copy(dataclasses.replace(label, meta=meta), _RECORD_OVERHEAD, (), True, space=space)
        self._urgent.set()
        return self._add(copy, replaces, to_disk=True)

    def relabel(self, copy: Copy, **details: object) -> None:
        copy.label = dataclasses.replace(copy.label, meta={**copy.label.meta, **details})
        if copy not in self._unwritten:
            self._relabelled[copy] = None

    def is_on_disk(self, copy: Copy) -> bool:
        return copy.entry is not None and copy.entry.label is copy.label

    def drop(self, copy: Copy) -> None:
        if copy not in self.copies:
            return
        self.take_back(copy)
        self.copies.remove(copy)
        self._relabelled.pop(copy, None)
        self.used -= copy.size
        if copy in self._unwritten:
            del self._unwritten[copy]
            self.backlog -= copy.size
        if copy.entry:
            self._to_delete.append(copy.entry)
        if copy.space:
            self.give_back(copy.space)
        self._drop_replaced(copy)

    def lose(self, copy: Copy) -> None:
        """Drop it, and tell whoever was using it."""
        if copy in self.copies:
            self.drop(copy)
            self.on_lost(copy)

    def set_aside(self, copy: Copy, *, goes_first: bool = False) -> None:
        """Keep a copy that nobody needs now, until its room is needed."""
        if copy in self.copies and not self.is_spare(copy):
            self._spares[not goes_first][copy] = None
            self._spare_bytes += copy.whole_size
            if sum(map(len, self._spares)) > MAX_SPARES:
                self._evict_one(f"their number within {MAX_SPARES:,}")

    def take_back(self, copy: Copy) -> None:
        for spares in self._spares:
            if copy in spares:
                del spares[copy]
                self._spare_bytes -= copy.whole_size

    def is_spare(self, copy: Copy) -> bool:
        return copy in self._spares[0] or copy in self._spares[1]

    def has_failed(self, copy: Copy) -> bool:
        """Whether it is not on disk nor on its way there, though the disk would take it now."""
        is_idle = copy not in self._unwritten and not self._writing.locked()
        return copy.entry is None and is_idle and self.room > copy.size

    def run_began_at(self, copy: Copy) -> float:
        """When the earlier coordinator that wrote it had begun, or zero if that is not known."""
        return self._store.run_began_at(copy.entry) if self._store and copy.entry else 0.0

    # Files that workers write

    def reserve(self, size: int, more_of: Space | None = None) -> Space | None:
        """None if there is no room."""
        if size > self.room or not self._store:
            return None
        space = self._occupy(more_of or Space(self._store.files.new_name(), 0), size)
        self._evict()
        return space

    def give_back(self, space: Space) -> None:
        if space in self._spaces:
            self._spaces.remove(space)
            self.used -= space.size
            self._space_bytes -= space.size
            self._to_unlink.append(space.name)
            self._urgent.set()

    def path_of(self, space: Space) -> Path | None:
        """None while the coordinator ends."""
        return self._store.files.path_of(space.name) if self._store else None

    # The disk

    async def read(self, copies: Sequence[Copy], patience: float) -> dict[Copy, Sequence[Frame]]:
        """Those that the disk does not give in time are left out. Damaged ones are also lost."""
        found = {c: c.frames for c in copies if c.frames is not None and c.space is None}
        on_disk = [copy for copy in copies if copy not in found]
        if not on_disk or not self._store:  # which is gone while the coordinator ends
            return found
        call = functools.partial(_read, self._store, on_disk)
        allowed = timeout_for(sum(copy.whole_size for copy in on_disk))
        reading = asyncio.wrap_future(self._disk.submit(call, allowed))
        if not await ends_within(reading, patience):
            reading.cancel()
            return found
        for copy, read in zip(on_disk, reading.result(), strict=True):
            if not isinstance(read, Exception):
                found[copy] = read
            elif copy in self.copies:
                self._warn("damaged", f"A kept {copy.label.kind} cannot be used: {read}.")
                self.lose(copy)
        return found

    def write_soon(self) -> None:
        self._urgent.set()

    async def keep_writing(self) -> None:
        synced_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._urgent.wait(), WRITE_EVERY)
            self._urgent.clear()
            if sync := time.monotonic() - synced_at > SYNC_EVERY:
                synced_at = time.monotonic()
            await self.flush(sync=sync)

    async def flush(self, *, sync: bool = False) -> None:
        """Returns when all is written, or the disk has stalled."""
        if self.stalled:
            self.report_stall()
        else:
            await self._unless_stalled(asyncio.ensure_future(self._flush(sync)))

    async def flush_within(self, seconds: float) -> None:
        if not self.stalled:
            await ends_within(asyncio.ensure_future(self._flush(False)), seconds)

    async def close(self) -> None:
        for space in self._spaces - {copy.space for copy in self.copies}:
            self.give_back(space)
        await self.flush()
        await self.flush(sync=True)  # what was dropped while the first one wrote it
        if (store := self._store) and not self.stalled and not self._is_deposed:
            closing = asyncio.wrap_future(self._disk.submit(store.close, timeout_for(0)))
            try:
                await self._unless_stalled(closing)
            except OSError as error:
                self._break(error)
        self._store, self._broken_until = None, math.inf
        self._disk.close()

    def report_stall(self) -> None:
        self._warn(
            "stall",
            "The state folder is slow or does not answer. The run goes on, but results may not be "
            "kept meanwhile. Check its file system, or give --state-dir a folder on another.",
        )

    async def _unless_stalled(self, work: asyncio.Future[None]) -> None:
        while not await ends_within(work, WRITE_EVERY):
            if self.stalled:
                return self.report_stall()
        work.result()

    async def _flush(self, sync: bool) -> None:
        async with self._writing:
            store, changes = self._store, self._unwritten or self._relabelled
            if not store or not (changes or self._to_delete or self._to_unlink or sync):
                return
            relabelled, self._relabelled = list(self._relabelled), {}
            batch, self._unwritten = list(self._unwritten), {}
            to_delete, self._to_delete = self._to_delete, []
            to_unlink, self._to_unlink = self._to_unlink, []
            known = {space.name for space in self._spaces} if sync else None
            named, size = store.files.named, sum(copy.size for copy in batch)

            def write() -> None:
                if not self._in_charge():
                    self._is_deposed = True
                    return
                _exchange(store, batch, to_delete, to_unlink)
                for copy in relabelled:
                    _rewrite(store, copy)
                if known is not None:
                    store.remove_orphans(known, named)
                    store.sync()

            try:
                await asyncio.wrap_future(self._disk.submit(write, timeout_for(size)))
            except OSError as error:
                self._break(error)
            self.backlog -= size
            for copy in (*batch, *relabelled) if not self._is_deposed else ():
                self._settle(copy)
            self._waste = max(0, store.disk_bytes - (self.used - self._space_bytes - self.backlog))

    def _add(self, copy: Copy, replaces: Copy | None, *, to_disk: bool) -> Copy:
        if replaces and replaces.entry is None:  # the last one on disk is the one before it
            unwritten = replaces
            replaces, unwritten.replaces = unwritten.replaces, None
            self.drop(unwritten)
        copy.replaces = replaces
        self.copies.add(copy)
        self.used += copy.size
        if to_disk:
            self._unwritten[copy] = None
            self.backlog += copy.size
            self._evict()
        return copy

    def _occupy(self, space: Space, size: int) -> Space:
        self._spaces.add(space)
        space.size += size
        self.used += size
        self._space_bytes += size
        return space

    def _evict(self) -> None:
        while self._spare_bytes and self.used + self._waste > self.limit:
            self._evict_one(f"within --keep-limit ({format_size(self.limit)})")

    def _evict_one(self, to_stay: str) -> None:
        if not self._spares[0]:
            text = "Deleting the oldest results that were left for a later run, to keep"
            self._warn("evict", f"{text} {to_stay}.")
        self.lose(next(iter(self._spares[0] or self._spares[1])))

    def _settle(self, copy: Copy) -> None:
        if copy.entry is None:
            if not copy.pinned:
                self.lose(copy)
        elif copy not in self.copies:
            self._to_delete.append(copy.entry)
        else:
            self._drop_replaced(copy)
            if copy.size > _STAYS_IN_MEMORY + _RECORD_OVERHEAD:
                copy.frames = None

    def _drop_replaced(self, copy: Copy) -> None:
        replaced, copy.replaces = copy.replaces, None
        if replaced:
            self.drop(replaced)

    def _break(self, error: OSError) -> None:
        self._broken_until = time.monotonic() + RETRY_AFTER
        self._warn(
            "disk",
            f"Cannot keep results on disk: {error.strerror or error}. The run goes on, and what a "
            "section takes with it is computed again. Free some space, or use --state-dir.",
        )


def _exchange(store: KeptStore, new: list[Copy], entries: list[Entry], names: list[str]) -> None:
    """What goes is often needless only because of what comes, and a kill must not take both."""

    def put() -> None:
        written = store.put([(copy.label, copy.frames or ()) for copy in new])
        for copy, entry in zip(new, written, strict=True):
            copy.entry = entry

    try:
        put()
    except OSError:  # a full disk needs the room first
        store.files.remove(names)
        store.delete(entries)
        return put()
    try:
        store.delete(entries)
    finally:
        store.files.remove(names)  # last, so that no record names a file that is gone


def _rewrite(store: KeptStore, copy: Copy) -> None:
    with contextlib.suppress(Damaged):  # whoever reads it next is told
        if old := copy.entry:
            (copy.entry,) = store.put([(copy.label, () if copy.space else store.read(old))])
            store.delete([old])


def _read(store: KeptStore, copies: Sequence[Copy]) -> list[Sequence[Frame] | Exception]:
    pauses = iter(files.READ_RETRIES)

    def read(copy: Copy) -> Sequence[Frame] | Exception:
        try:
            if copy.space:
                return files.read_record(store.files.path_of(copy.space.name), copy.label.key)
            assert copy.entry is not None
            return store.read(copy.entry)
        except Damaged as error:
            return error
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                return error
        time.sleep(pause)
        return read(copy)

    return list(map(read, copies))
