"""Reads a shuffle's shards from the state folder in few large calls.

An output needs a small shard of every input. So a worker also reads the shards of the neighbouring
outputs that it is going to run, and sets them aside in a window. A little of that is in memory,
and the rest in a scratch file.
"""

from __future__ import annotations

import functools
import logging
import math
import shutil
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from elastic_mpi.engine.worker.splitting import Piece, Pieces
from elastic_mpi.site.checks.surroundings import MEMORY_FILE_SYSTEMS, file_system_of
from elastic_mpi.store.results import files
from elastic_mpi.store.results.records import Damaged
from elastic_mpi.store.results.shards import Block, ShardFile, ShardRange, Span

logger = logging.getLogger(__name__)

READERS = 8  # So many calls are under way at once, which hides the file server's latency.
LARGEST_READ = 2 * 2**20  # Only a single shard can make a read larger.
MAX_WINDOWS = 8
# The windows of all shuffles take at most so much memory, and this part of the worker's limit.
MAX_IN_MEMORY = 64 * 2**20
MEMORY_SHARE = 1 / 20
SCRATCH_SHARE = 1 / 8  # A shuffle's windows take at most this part of the free scratch space.

Source = tuple[Block, int]  # It names a shard by its block and slot.
# This makes calls on other threads, which read about so many bytes in all, and waits for them.
RunAll = Callable[[Sequence[Callable[[], None]], int], None]


class Neighbours(NamedTuple):
    """The other outputs whose shards are worth reading along with those of one."""

    outputs: int
    slots_of: Callable[[Block], range]  # These include the slot of the output itself.


class WindowMemory:
    """Counts the memory that the windows of one worker take."""

    def __init__(self, worker_limit: int | None) -> None:
        self.worker_limit = worker_limit
        self._free = min(MAX_IN_MEMORY, (worker_limit or math.inf) * MEMORY_SHARE)
        self._lock = threading.RLock()  # The garbage collector may end an owner at any point.

    def lend(self, owner: object, nbytes: int) -> bool:
        """Return whether these bytes are free. They are then taken while `owner` lives."""
        with self._lock:
            if nbytes > self._free:
                return False
            self._free -= nbytes
        weakref.finalize(owner, self._take_back, nbytes)
        return True

    def _take_back(self, nbytes: int) -> None:
        with self._lock:
            self._free += nbytes


class _Window:
    """The shards that were read for later outputs."""

    def __init__(self, scratch: str, memory: WindowMemory, uses: int) -> None:
        self.uses_left = uses
        self.file = ShardFile.in_scratch(scratch)
        self._memory = memory
        self._in_memory: dict[Block, tuple[bytes, ShardRange]] = {}
        self._in_file: dict[Block, tuple[range, Span]] = {}
        self._heads: dict[bytes, tuple[int, int]] = {}  # Each digest has an offset and a size.

    @property
    def is_empty(self) -> bool:
        return not (self._in_memory or self._in_file)

    def add(self, block: Block, head: bytes, excerpt: ShardRange) -> None:
        if self._memory.lend(self, len(head) + excerpt.nbytes):
            self._in_memory[block] = head, excerpt
            return
        if block.head_digest not in self._heads:
            self._heads[block.head_digest] = self.file.append([head], len(head)), len(head)
        self._in_file[block] = excerpt.slots, excerpt.copy_to(self.file)

    def find(self, sources: Sequence[Source]) -> dict[Block, Piece]:
        """Return those of these shards that the window has."""
        pieces: dict[Block, Piece] = {}
        read_head = functools.cache(lambda digest: bytes(self.file.read(*self._heads[digest])))
        for block, slot in sources:
            if block in self._in_memory:
                head, excerpt = self._in_memory[block]
                if slot in excerpt.slots:
                    pieces[block] = head, excerpt.shard(slot)
            elif block in self._in_file:
                slots, span = self._in_file[block]
                if slot in slots:
                    pieces[block] = read_head(block.head_digest), self.file.shard(span, slot)
        return pieces


class _Load:
    """One trip to the state folder, for the shards of an output that no window has."""

    def __init__(self, near: Neighbours, window: _Window | None, allowance: int) -> None:
        self.pieces: dict[Block, Piece] = {}
        self.scratch_error: OSError | None = None
        self._near = near
        self._window = window
        self._allowance = allowance
        self._heads: dict[bytes, bytes] = {}

    def read(self, path: str, sources: list[Source]) -> None:
        for pause in files.READ_RETRIES:
            try:
                return self._read(path, sources)
            except OSError:
                time.sleep(pause)
        try:
            return self._read(path, sources)
        except FileNotFoundError:
            if _sees_the_run_of(Path(path)):
                raise Damaged(f"{path} is gone") from None
            raise  # This host does not see the folder.

    def _read(self, path: str, sources: list[Source]) -> None:
        file = ShardFile.at(path)
        for block, slot in sources:
            if block in self.pieces:  # An earlier try has read it.
                continue
            if block.head_digest not in self._heads:
                self._heads[block.head_digest] = file.head(block)
            head = self._heads[block.head_digest]
            window = None if self.scratch_error else self._window
            slots = self._near.slots_of(block) if window else range(slot, slot + 1)
            excerpt = file.excerpt(block, slot, slots, self._allowance - len(head))
            shard = excerpt.shard(slot)
            # A view would keep the whole excerpt in memory.
            self.pieces[block] = head, shard if len(excerpt.slots) == 1 else bytearray(shard)
            if window and len(excerpt.slots) > 1:
                try:
                    window.add(block, head, excerpt)
                except OSError as error:
                    self.scratch_error = error


class ReadAhead:
    """Reads the shards of one shuffle for all of a worker's threads."""

    def __init__(self, scratch: str, memory: WindowMemory, run_all: RunAll) -> None:
        self._scratch = scratch
        self._memory = memory
        self._run_all = run_all
        self._windows: list[_Window] = []  # The one that was used last comes first.
        self._has_scratch = True
        self._windows_lock = threading.Lock()
        self._load_lock = threading.Lock()

    def read(self, sources: Sequence[Source], neighbours: Callable[[], Neighbours]) -> Pieces:
        """Return the shards of one output. `neighbours` is called only if the folder is read."""
        pieces: dict[Block, Piece] = {}
        if missing := self._take_from_windows(sources, pieces):
            with self._load_lock:  # Another thread may be reading these very shards.
                if missing := self._take_from_windows(missing, pieces):
                    pieces |= self._load(missing, neighbours(), len(sources))
        return [pieces[block] for block, _ in sources]

    def _take_from_windows(
        self, sources: Sequence[Source], pieces: dict[Block, Piece]
    ) -> Sequence[Source]:
        """Add the shards that are in a window to `pieces`, and return the others."""
        for window in list(self._windows):
            if found := window.find(sources):
                self._note_use(window)
                pieces |= found
                sources = [source for source in sources if source[0] not in found]
        return sources

    def _note_use(self, window: _Window) -> None:
        with self._windows_lock:
            window.uses_left -= 1
            if window in self._windows:
                others = [each for each in self._windows if each is not window]
                self._windows = [window, *others] if window.uses_left > 0 else others

    def _load(self, sources: Sequence[Source], near: Neighbours, inputs: int) -> dict[Block, Piece]:
        window = None
        room = 0
        if near.outputs and self._has_scratch:
            try:
                room = self._room_for_a_window(inputs)
                window = _Window(self._scratch, self._memory, near.outputs)
            except OSError as error:
                self._do_without_scratch(error)
        load = _Load(near, window, room // inputs)
        calls = [functools.partial(load.read, *share) for share in _share_out(sources)]
        # A skewed output can be far larger than the average one.
        self._run_all(calls, room + 8 * max(block.size for block, _ in sources))
        if load.scratch_error:
            self._do_without_scratch(load.scratch_error)
        elif window and not window.is_empty:
            self._keep(window, 2 * room)
        return load.pieces

    def _room_for_a_window(self, inputs: int) -> int:
        """Return half of what the windows may take, since the last one may still be in use."""
        in_use = sum(window.file.appended for window in self._windows)
        free = shutil.disk_usage(self._scratch).free + in_use
        if self._memory.worker_limit and self._is_scratch_in_memory:
            free = min(free, self._memory.worker_limit)
        return min(inputs * LARGEST_READ, int(free * SCRATCH_SHARE / 2))

    @functools.cached_property
    def _is_scratch_in_memory(self) -> bool:
        return file_system_of(Path(self._scratch)) in MEMORY_FILE_SYSTEMS

    def _keep(self, window: _Window, limit: int) -> None:
        with self._windows_lock:
            windows = [window, *self._windows][:MAX_WINDOWS]
            while sum(each.file.appended for each in windows) > limit and len(windows) > 1:
                windows.pop()
            self._windows = windows

    def _do_without_scratch(self, error: OSError) -> None:
        self._has_scratch = False
        logger.warning(
            "A shuffle reads its shards one by one, which is slow, because %s cannot be written "
            "(%s). Give --local-directory a folder with more room.",
            self._scratch,
            error,
        )


def _sees_the_run_of(path: Path) -> bool:
    """Return whether the folder of a file's run is there. Files may be in numbered subfolders."""
    kept = next(folder for folder in path.parents if not folder.name.isdecimal())
    return kept.parent.is_dir()


def _share_out(sources: Sequence[Source]) -> list[tuple[str, list[Source]]]:
    """Divide shards among the readers, in lots that each need one file to be opened."""
    by_path: dict[str, list[Source]] = defaultdict(list)
    for block, slot in sources:
        by_path[block.path].append((block, slot))
    # A lot is large enough for its `open` not to matter.
    size = max(READERS, math.ceil(len(sources) / READERS))
    return [
        (path, alike[start : start + size])
        for path, alike in by_path.items()
        for start in range(0, len(alike), size)
    ]
