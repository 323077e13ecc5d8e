"""Takes copies on an event loop at once, and writes them in the background, within a limit.

A kill of the coordinator loses the copies of the last `WRITE_EVERY`, and a crash of its host those
of the last `SYNC_EVERY`.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from elastic_mpi.config.units import format_size
from elastic_mpi.core.results.cost import timeout_for
from elastic_mpi.core.results.limit import KeepLimit
from elastic_mpi.runtime.disk_threads import ends_within
from elastic_mpi.runtime.periodic import ErrorReporter, Jobs
from elastic_mpi.runtime.recurring import Cleared, RecurringWarning, Warn
from elastic_mpi.runtime.writer import BackgroundWriter, Write
from elastic_mpi.store.folder import is_lack_of_room
from elastic_mpi.store.results import files, values
from elastic_mpi.store.results.changes import Changes, Copy, Space
from elastic_mpi.store.results.kept import Damaged, KeptStore, Label
from elastic_mpi.store.results.records import Frame
from elastic_mpi.store.results.spares import MAX_SPARES, Spares, Tier

__all__ = ["Copy", "CopyStore", "Space"]

WRITE_EVERY = 0.1  # A result that is released sooner never touches the disk.
SYNC_EVERY = 30.0
RETRY_AFTER = 30.0
ASK_AGAIN_AFTER = 1.0
GIVE_BACK_EVERY = 2.0  # Many writes fail together, and the deletions take a moment.
MAX_BACKLOG = 64 * 2**20
_RECORD_OVERHEAD = 200
_STAYS_IN_MEMORY = 512  # A copy's bookkeeping takes about as many bytes anyway.


class CopyStore:
    """Holds the copies of this run and of earlier ones. No method blocks its event loop."""

    def __init__(
        self,
        store: KeptStore | None,
        limit: int | None,
        warn: Warn,
        in_charge: Callable[[], bool] = lambda: True,
        cleared: Cleared | None = None,
    ) -> None:
        """`in_charge` is called on the writer's thread, before anything on disk is changed.

        If it raises `OSError`, the changes are tried again later.
        """
        self.on_over_limit: Callable[[], None] = lambda: None
        self.backlog = 0  # This many bytes are waiting to be written.
        self.on_lost: Callable[[Copy], None] = lambda _: None
        self._store = store
        self.clock_lag = store.clock_lag if store else 0.0
        self._in_charge = in_charge
        self.spares = Spares()
        self._waste = 0  # These bytes of deleted entries are still on disk.
        self._spaces: set[Space] = set()
        self._space_bytes = 0
        self._granted: set[Space] = set()  # No copy has these yet.
        self._changes = Changes()
        self._writer = BackgroundWriter(self._collect)
        self._wake = asyncio.Event()
        self._is_urgent = False
        self._synced_at = time.monotonic()
        self._gave_back_at = -math.inf
        self._broken_until = 0.0 if store else math.inf
        self._last_error: OSError | None = None
        self._paused_until = 0.0
        self._errors = ErrorReporter()
        self._warn = warn
        self._cannot_write = RecurringWarning("disk", warn, cleared)
        self._slow_disk = RecurringWarning("stall", warn, cleared)
        self._damage = RecurringWarning("damaged", warn, cleared)
        entries = store.earlier if store else []
        self.earlier = [Copy(entry.label, entry.size, None, entry=entry) for entry in entries]
        self.copies = set(self.earlier)
        self.used = sum(copy.size for copy in self.earlier)
        for copy in self.earlier:
            if name := copy.label.meta.get("file"):
                copy.space = self._occupy(Space(name, 0), copy.label.meta["size"])
        entries.clear()
        self.limit = KeepLimit(limit, self.used)
        if store and store.lack_of_room:
            self._break(store.lack_of_room)

    @property
    def broken(self) -> bool:
        """Return whether there is no disk, or it has lately refused a write."""
        return time.monotonic() < self._broken_until

    @property
    def has_disk(self) -> bool:
        return self._store is not None

    @property
    def folder(self) -> Path | None:
        return self._store.files.path_of("") if self._store else None

    @property
    def stalled(self) -> bool:
        return self._writer.stalled

    @property
    def free(self) -> int:
        """Return the bytes that the limit leaves, counting those of spare copies as free."""
        return self.limit.bytes - self._needed - _RECORD_OVERHEAD

    @property
    def excess(self) -> int:
        """Return the bytes that the pool should give back, beyond those of spare copies."""
        return self._needed - self.limit.bytes_at(time.monotonic())

    @property
    def _granted_bytes(self) -> int:
        return sum(space.size for space in self._granted)

    @property
    def _needed(self) -> int:
        return self.used + self._waste - self.spares.bytes

    @property
    def room(self) -> int:
        """Return the size of the largest copy that the disk would take now."""
        return -1 if self.broken else -self.excess - _RECORD_OVERHEAD

    @property
    def is_behind(self) -> bool:
        """Return whether so much is waiting to be written that no more should be added."""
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
        """Keep a value. Only a pinned copy may be larger than `room`."""
        copy = Copy(label, size + _RECORD_OVERHEAD, frames, pinned)
        # A checkpoint tries even a disk that has lately failed, since its task waits for it.
        is_awaited = label.kind == "checkpoint" and self.has_disk
        return self._add(copy, replaces, to_disk=is_awaited or size <= self.room)

    def add_file(self, label: Label, space: Space, *, replaces: Copy | None = None) -> Copy:
        """Keep the value that a worker has written to its reserved space."""
        meta = {**label.meta, "file": space.name, "size": space.size}
        copy = Copy(dataclasses.replace(label, meta=meta), _RECORD_OVERHEAD, (), True, space=space)
        self._granted.discard(space)
        self.write_soon()
        return self._add(copy, replaces, to_disk=True)

    def relabel(self, copy: Copy, **details: object) -> None:
        """Change some details of a label. One that is given as None is removed."""
        # The new record belongs to this run, so it must say which run has computed the value.
        first = {"run": copy.entry.run} if copy.entry else {}
        meta = {**first, **copy.label.meta, **details}
        for name in [name for name, value in details.items() if value is None]:
            del meta[name]
        copy.label = dataclasses.replace(copy.label, meta=meta)
        if copy not in self._changes.unwritten:
            self._changes.relabelled[copy] = None

    def set_fingerprint(self, copy: Copy, fingerprint: str | None) -> None:
        copy.label = dataclasses.replace(copy.label, fingerprint=fingerprint)
        self.relabel(copy)

    def is_on_disk(self, copy: Copy) -> bool:
        return copy.entry is not None and copy.entry.label is copy.label

    def drop(self, copy: Copy) -> None:
        if copy not in self.copies:
            return
        self.unmark_spare(copy)
        self.copies.remove(copy)
        copy.is_dropped = True
        self._changes.relabelled.pop(copy, None)
        self.used -= copy.size
        if copy in self._changes.unwritten:
            del self._changes.unwritten[copy]
            self.backlog -= copy.size
        if copy.entry:
            self._changes.to_delete.append(copy.entry)
        if copy.space:
            self.release_space(copy.space)
        self._drop_replaced(copy)

    def lose(self, copy: Copy) -> None:
        """Drop a copy, and tell whoever was using it."""
        if copy in self.copies:
            self.drop(copy)
            self.on_lost(copy)

    def mark_spare(self, copy: Copy, tier: Tier = Tier.WANTED) -> None:
        """Keep a copy that nobody needs now, until its room is needed."""
        if copy in self.copies:
            self.spares.add(copy, tier)
            while oldest := self.spares.dropped_in_excess():
                self.lose(oldest)
            if self.spares.are_too_many:
                self._evict_one(f"their number within {MAX_SPARES:,}")

    def unmark_spare(self, copy: Copy) -> None:
        """Undo `mark_spare`, because the copy is needed again."""
        self.spares.remove(copy)

    def is_spare(self, copy: Copy) -> bool:
        return copy in self.spares

    def has_failed(self, copy: Copy) -> bool:
        """Return whether a copy's write has failed, though the disk would take it now."""
        is_idle = copy not in self._changes.unwritten and not self._writer.busy
        return copy.entry is None and is_idle and self.room > copy.size

    def run_began_at(self, copy: Copy) -> float:
        """Return when the earlier run that wrote a copy began, or zero if that is not known."""
        return self._store.run_began_at(copy.entry) if self._store and copy.entry else 0.0

    # These methods change the limit.

    def set_limit(self, given: int | None) -> None:
        self.limit.given = given
        self._shrink()

    def measured(self, free: int) -> None:
        """Take the news of how many bytes the disk has free."""
        unwritten = self.backlog + self._granted_bytes
        self.limit.measured(free, self.used + self._waste - unwritten)
        self._shrink()

    def met_full_disk(self) -> None:
        """Give room back, because a write has met a full disk or quota."""
        now = time.monotonic()
        if now > self._gave_back_at + GIVE_BACK_EVERY:
            self._gave_back_at = now
            unwritten = self._granted_bytes
            self.limit.met_full_disk(self.used + self._waste - unwritten, now)
            self._shrink()
            self.limit.gave_back(self.used - unwritten)

    def _shrink(self) -> None:
        self._evict()
        if self.excess > 0:
            self.on_over_limit()
            self.write_soon()

    # These methods handle the files that workers write.

    def reserve(
        self, size: int, more_of: Space | None = None, *, for_checkpoint: bool = False
    ) -> Space | None:
        """Reserve space for a new file, or enlarge `more_of`. Return None if it does not fit."""
        if size > (self.free if for_checkpoint else self.room) or not self._store:
            return None
        space = self._occupy(more_of or Space(self._store.files.new_name(), 0), size)
        if not more_of:
            self._granted.add(space)
        self._evict()
        return space

    def release_space(self, space: Space) -> None:
        """Release a reservation, and delete its file."""
        if space in self._spaces:
            self._spaces.remove(space)
            self._granted.discard(space)
            self.used -= space.size
            self._space_bytes -= space.size
            self._changes.to_unlink.append(space.name)
            self.write_soon()

    def file_of(self, copy: Copy) -> tuple[str, int, str] | None:
        """Return the path, size and labelled key of a copy that a worker has written."""
        if copy.space is None:
            return None
        return str(self.path_of(copy.space)), copy.space.size, copy.label.key

    def path_of(self, space: Space) -> Path | None:
        """Return the path of a reserved file, or None if the store has been closed."""
        return self._store.files.path_of(space.name) if self._store else None

    # These methods bring the disk up to date.

    async def read(self, copies: Sequence[Copy], timeout: float) -> dict[Copy, Sequence[Frame]]:
        """Read the copies that the disk gives in time. A damaged one is left out, and lost."""
        found = {c: c.frames for c in copies if c.frames is not None and c.space is None}
        on_disk = [copy for copy in copies if copy not in found]
        if not on_disk or not self._store:  # The store is gone once it has been closed.
            return found
        call = functools.partial(_read, self._store, on_disk)
        allowed = timeout_for(sum(copy.whole_size for copy in on_disk))
        reading = self._writer.disk.run(call, allowed)
        if not await ends_within(reading, timeout):
            reading.cancel()
            return found
        for copy, read in zip(on_disk, reading.result(), strict=True):
            if not isinstance(read, Exception):
                found[copy] = read
                self._damage.clear()
            elif copy in self.copies:
                self._damage.give(f"A kept {copy.label.kind} cannot be used: {read}.")
                self.lose(copy)
        return found

    def write_soon(self) -> None:
        """Have `keep_writing` begin the next write as soon as the disk is free."""
        self._is_urgent = True
        self._wake.set()

    async def keep_writing(self) -> None:
        """Write all changes as they come, until cancelled."""
        await Jobs(self._tick).repeat(WRITE_EVERY, self._wake)

    async def flush(self, *, sync: bool = False) -> None:
        """Wait until all changes are written or have failed, unless the disk stalls."""
        self._changes.sync |= sync
        if not await self._writer.flush():
            self.report_stall()

    async def sync(self) -> OSError | None:
        """Wait until all changes are safe from a crash, however slow the disk. Return its error."""
        before = self._last_error
        self._changes.sync = True
        while self._store and not await self._writer.flush():
            await asyncio.sleep(WRITE_EVERY)
        return None if self._last_error is before else self._last_error

    async def flush_within(self, seconds: float) -> None:
        await self._writer.flush(seconds)

    async def close(self) -> None:
        for space in self._spaces - {copy.space for copy in self.copies}:
            self.release_space(space)
        await self.flush()
        self._changes.tidy = True
        await self.flush(sync=True)  # This deletes what was dropped while it was being written.
        self._changes.close = True
        await self.flush()
        self._store = None
        self._broken_until = math.inf
        self._writer.close()

    def report_stall(self) -> None:
        self._slow_disk.give(
            "The state folder is slow or does not answer. The run goes on, but results may not be "
            "kept meanwhile. Check its file system, or give --state-dir a folder on another."
        )

    def _tick(self) -> None:
        if self.stalled:
            self.report_stall()
        else:
            self._slow_disk.clear()
        if time.monotonic() - self._synced_at > SYNC_EVERY:
            self._synced_at = time.monotonic()
            self._changes.sync = self._changes.tidy = True
        self._writer.tick()

    def _collect(self) -> Write | None:
        self._is_urgent = False
        if not (self._store and self._changes) or time.monotonic() < self._paused_until:
            return None
        changes = self._changes
        self._changes = Changes()
        size = sum(copy.size for copy in changes.unwritten)
        # Spaces are reserved on the loop, so the writer's thread gets a list of them as of now.
        known = {space.name for space in self._spaces} if changes.tidy else set()
        steps = changes.steps(self._store, self._in_charge, known, self._store.files.named)
        finish = functools.partial(self._on_written, self._store, changes, size)
        return Write(steps, finish, timeout_for(size))

    def _on_written(
        self, store: KeptStore, changes: Changes, size: int, error: Exception | None
    ) -> None:
        self.backlog -= size
        if isinstance(error, OSError):
            self._last_error = error
            if not changes.has_begun:
                self._try_again(changes)
                return
            self._break(error)
        elif error:  # The deletions may not have been made, and it is harmless to repeat them.
            self._changes.to_delete += changes.to_delete
            self._changes.to_unlink += changes.to_unlink
        elif changes.unwritten:  # A full disk allows deletions, so only new copies prove anything.
            self._cannot_write.clear()
        if changes.has_begun:  # Otherwise a successor has taken over.
            for copy in (*changes.unwritten, *changes.relabelled):
                try:
                    self._settle(copy)
                except Exception as bug:  # It came from `on_lost`, which the others need too.
                    self._errors.report("settle", bug)
        self._waste = max(0, store.disk_bytes - (self.used - self._space_bytes - self.backlog))
        if self._is_urgent:
            self._wake.set()

    def _try_again(self, changes: Changes) -> None:
        """Put changes back that could not begin, as it is not known who is in charge."""
        for waiting in (changes.unwritten, changes.relabelled):
            for copy in waiting.keys() - self.copies:
                del waiting[copy]
        self.backlog += sum(copy.size for copy in changes.unwritten)
        changes.put_before(self._changes)
        self._paused_until = time.monotonic() + ASK_AGAIN_AFTER

    def _add(self, copy: Copy, replaces: Copy | None, *, to_disk: bool) -> Copy:
        if replaces and replaces.entry is None:  # The last copy on disk is the one before that.
            unwritten = replaces
            replaces = unwritten.replaces
            unwritten.replaces = None
            self.drop(unwritten)
        copy.replaces = replaces
        self.copies.add(copy)
        self.used += copy.size
        if to_disk:
            self._changes.unwritten[copy] = None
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
        limit = self.limit.bytes_at(time.monotonic())
        while self.spares.bytes and self.used + self._waste > limit:
            self._evict_one(f"within --keep-limit ({format_size(limit)})")

    def _evict_one(self, to_stay: str) -> None:
        copy = self.spares.least_useful()
        if self.spares.tier_of(copy) is Tier.WANTED:
            text = "Deleting the oldest results that were left for a later run, to keep"
            self._warn("evict", f"{text} {to_stay}.")
        self.lose(copy)

    def _settle(self, copy: Copy) -> None:
        """Act on the outcome of a copy's write."""
        if copy.entry is None:
            if not copy.pinned:
                self.lose(copy)
        elif copy not in self.copies:
            self._changes.to_delete.append(copy.entry)
        else:
            self._drop_replaced(copy)
            if copy.size > _STAYS_IN_MEMORY + _RECORD_OVERHEAD:
                copy.frames = None

    def _drop_replaced(self, copy: Copy) -> None:
        replaced = copy.replaces
        copy.replaces = None
        if replaced:
            self.drop(replaced)

    def _break(self, error: OSError) -> None:
        self._broken_until = time.monotonic() + RETRY_AFTER
        if is_lack_of_room(error):
            self.met_full_disk()
        self._cannot_write.give(
            f"Cannot keep results on disk: {error.strerror or error}. The run goes on, and what a "
            "section takes with it is computed again. Free some space, or use --state-dir."
        )


def _read(store: KeptStore, copies: Sequence[Copy]) -> list[Sequence[Frame] | Exception]:
    pauses = iter(files.READ_RETRIES)

    def read(copy: Copy) -> Sequence[Frame] | Exception:
        try:
            if copy.space:
                return values.read_frames(store.files.path_of(copy.space.name), copy.label.key)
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
