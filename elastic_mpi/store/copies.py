"""Kept bytes for an event loop: taken at once, written in batches on a thread, within a limit."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from elastic_mpi.config.units import format_size
from elastic_mpi.store.kept import Damaged, Entry, KeptStore, Label
from elastic_mpi.store.records import Frame

WRITE_EVERY = 0.1  # a result that is released sooner never touches the disk
SYNC_EVERY = 30.0
RETRY_AFTER = 30.0
_RECORD_OVERHEAD = 200
_STAYS_IN_MEMORY = 512  # bytes: about what its bookkeeping takes anyway


@dataclass(eq=False, slots=True)
class Copy:
    label: Label
    size: int
    frames: Sequence[Frame] | None
    pinned: bool = False  # it cannot be recomputed, so without a disk it stays in memory
    entry: Entry | None = None


class CopyStore:
    def __init__(
        self, store: KeptStore | None, limit: int, warn: Callable[[str, str], None]
    ) -> None:
        self.limit = limit
        self.backlog = 0  # bytes that wait to be written
        self.on_lost: Callable[[Copy], None] = lambda _: None
        self._store, self._warn = store, warn
        self._spare: dict[Copy, None] = {}  # for a later run, oldest first
        self._spare_bytes = self._waste = 0
        self._unwritten: dict[Copy, None] = {}
        self._to_delete: list[Entry] = []
        self._broken_until = 0.0 if store else math.inf
        self._writing = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="copies")
        entries = store.earlier if store else []
        self.earlier = [Copy(entry.label, entry.size, None, entry=entry) for entry in entries]
        self.copies = set(self.earlier)
        self.used = sum(copy.size for copy in self.earlier)
        entries.clear()

    @property
    def broken(self) -> bool:
        return time.monotonic() < self._broken_until

    @property
    def room(self) -> int:
        """How large a copy the disk would take now."""
        if self.broken:
            return -1
        return self.limit - self.used - self._waste + self._spare_bytes - _RECORD_OVERHEAD

    def add(
        self, label: Label, frames: Sequence[Frame], size: int, *, pinned: bool = False
    ) -> Copy:
        """Only a pinned copy may be larger than `room`."""
        copy = Copy(label, size + _RECORD_OVERHEAD, frames, pinned)
        if size <= self.room:
            self._unwritten[copy] = None
            self.backlog += copy.size
        self.copies.add(copy)
        self.used += copy.size
        while self._spare and copy in self._unwritten and self.used + self._waste > self.limit:
            self._warn(
                "evict",
                f"Deleting the oldest results of earlier runs, to stay within --keep-limit "
                f"({format_size(self.limit)}).",
            )
            self._lose(next(iter(self._spare)))
        return copy

    def drop(self, copy: Copy) -> None:
        if copy not in self.copies:
            return
        self.take_back(copy)
        self.copies.remove(copy)
        self.used -= copy.size
        if copy in self._unwritten:
            del self._unwritten[copy]
            self.backlog -= copy.size
        if copy.entry:
            self._to_delete.append(copy.entry)

    def set_aside(self, copy: Copy) -> None:
        """Keep a copy that nobody needs now, until its room is needed."""
        self._spare[copy] = None
        self._spare_bytes += copy.size

    def take_back(self, copy: Copy) -> None:
        if copy in self._spare:
            del self._spare[copy]
            self._spare_bytes -= copy.size

    async def read(self, copies: Sequence[Copy]) -> dict[Copy, Sequence[Frame]]:
        """Those that are damaged are left out, and lost."""
        found = {copy: copy.frames for copy in copies if copy.frames is not None}
        on_disk = [copy for copy in copies if copy.frames is None]
        if on_disk and self._store:  # which is gone while the coordinator ends
            loop = asyncio.get_running_loop()
            for copy, read in zip(
                on_disk, await loop.run_in_executor(self._thread, self._read, on_disk), strict=True
            ):
                if not isinstance(read, Exception):
                    found[copy] = read
                elif copy in self.copies:
                    self._warn("damaged", f"A kept result is computed again: {read}.")
                    self._lose(copy)
        return found

    async def keep_writing(self) -> None:
        synced_at = time.monotonic()
        while True:
            await asyncio.sleep(WRITE_EVERY)
            if sync := time.monotonic() - synced_at > SYNC_EVERY:
                synced_at = time.monotonic()
            await asyncio.shield(self.flush(sync=sync))

    async def flush(self, *, sync: bool = False) -> None:
        async with self._writing:
            if not self._store or not (self._unwritten or self._to_delete or sync):
                return
            batch, self._unwritten = list(self._unwritten), {}
            to_delete, self._to_delete = self._to_delete, []
            loop = asyncio.get_running_loop()
            try:
                await loop.run_in_executor(self._thread, self._write, batch, to_delete, sync)
            except OSError as error:
                self._break(error)
            self.backlog -= sum(copy.size for copy in batch)
            for copy in batch:
                self._settle(copy)
            self._waste = max(0, self._store.disk_bytes - (self.used - self.backlog))

    async def close(self) -> None:
        await self.flush()
        await self.flush()  # what was dropped while the first one wrote it
        if self._store:
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._store.close)
            except OSError as error:
                self._break(error)
        self._store, self._broken_until = None, math.inf
        self._thread.shutdown(wait=False)

    def _settle(self, copy: Copy) -> None:
        if copy.entry is None:
            if not copy.pinned and copy in self.copies:
                self._lose(copy)
        elif copy not in self.copies:
            self._to_delete.append(copy.entry)
        elif copy.size > _STAYS_IN_MEMORY + _RECORD_OVERHEAD:
            copy.frames = None

    def _lose(self, copy: Copy) -> None:
        self.drop(copy)
        self.on_lost(copy)

    def _break(self, error: OSError) -> None:
        self._broken_until = time.monotonic() + RETRY_AFTER
        self._warn(
            "disk",
            f"Cannot keep results on disk: {error.strerror or error}. The run goes on, and what a "
            "section takes with it is computed again. Free some space, or use --state-dir.",
        )

    # On the thread

    def _read(self, copies: Sequence[Copy]) -> list[Sequence[Frame] | Exception]:
        results: list[Sequence[Frame] | Exception] = []
        for copy in copies:
            try:
                if self._store is None or copy.entry is None:
                    raise Damaged(f"{copy.label.key} is no longer kept")
                results.append(self._store.read(copy.entry))
            except (Damaged, OSError) as error:
                results.append(error)
        return results

    def _write(self, batch: list[Copy], to_delete: list[Entry], sync: bool) -> None:
        assert self._store is not None
        # Old results make room first, but a checkpoint must outlive the writing of the next.
        last = [entry for entry in to_delete if entry.label.kind == "checkpoint"]
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._store.delete, last)
            self._store.delete(entry for entry in to_delete if entry.label.kind != "checkpoint")
            entries = self._store.put([(copy.label, copy.frames or ()) for copy in batch])
            for copy, entry in zip(batch, entries, strict=True):
                copy.entry = entry
        if sync:
            self._store.sync()
