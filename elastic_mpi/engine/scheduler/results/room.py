"""Shares the room within --keep-limit.

Checkpoints, scattered data and the shards of shuffles come first, and take the room of results. A
small result takes that of a large one which saves far less work for each byte.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable

from elastic_mpi.config.units import format_size
from elastic_mpi.core.results.cost import SMALL
from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine.scheduler.state.barriers import can_keep
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.store.results.copies import Copy

WORTH_MORE = 4  # A result takes another's room if it saves so many times more for each byte.
SORT_EVERY = 2.0
_USES = {"checkpoint": "checkpoints", "shards": "shuffles"}


class Room:
    def __init__(self, state: PoolState, ledger: Ledger[TaskRecord]) -> None:
        self._state = state
        self._store = state.store
        self._ledger = ledger
        # Results leave so many bytes free, so that these tasks can replace their checkpoints.
        self._headroom = 0
        self._checkpointing: set[TaskRecord] = set()
        # These copies are given up in this order. Each has the seconds that one byte of it saves.
        self._expendable: deque[tuple[float, Copy]] = deque()
        self._sorted_at = -math.inf
        self._bytes_since = 0  # Copies of so many bytes have come since they were sorted.
        self._store.on_over_limit = self.shrink

    @property
    def bytes(self) -> int:
        """Return how large a result the disk would take now."""
        return self._store.room - self._headroom

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._checkpointing)

    def keep_for(self, task: TaskRecord, checkpoint_size: int) -> None:
        self._checkpointing.add(task)
        self._headroom = max(self._headroom, checkpoint_size)

    def stop_keeping_for(self, task: TaskRecord) -> None:
        self._checkpointing.remove(task)
        if not self._checkpointing:
            self._headroom = 0

    def on_copy_kept(self, copy: Copy) -> None:
        self._bytes_since += copy.whole_size

    # Each of these three returns whether so many bytes fit now, and gives up no copy in vain.

    def make_for_checkpoint(self, nbytes: int) -> bool:
        return self._free(nbytes - self._store.free)

    def make(self, nbytes: int) -> bool:
        """Make room for scattered data or shards."""
        return not self._store.broken and self._free(nbytes - self.bytes)

    def make_for_result(self, task: TaskRecord, nbytes: int) -> bool:
        if nbytes <= self.bytes or self._store.broken:
            return nbytes <= self.bytes
        if not task.ts.run_spec:
            return self.make(nbytes)
        if nbytes > SMALL:
            return False
        self._sort_if_old()
        return self._give_up(nbytes - self.bytes, below=self._ledger.worth(task) / WORTH_MORE)

    def shrink(self) -> None:
        """Give up copies of results until the pool is within a limit that has fallen."""
        if self._store.excess > 0:
            self._sort()
            self._lose(self._choose(self._store.excess, math.inf))

    def in_words(self) -> str:
        """Describe the limit and what uses it."""
        store = self._store
        uses = dict.fromkeys(["results", "scattered data", *_USES.values()], 0)
        for copy in store.copies:
            if not store.is_spare(copy):
                use = "scattered data" if "content" in copy.label.meta else "results"
                uses[_USES.get(copy.label.kind, use)] += copy.whole_size
        used = ", ".join(f"{format_size(size)} of {use}" for use, size in uses.items() if size)
        source = ", half of the disk's room" if store.limit.given is None else ""
        limit = f"--keep-limit ({format_size(store.limit.bytes)}{source})"
        return f"{limit}, which holds {used}" if used else limit

    def _free(self, short: int) -> bool:
        if short <= 0:
            return True
        self._sort_if_old()
        if self._give_up(short):
            return True
        if self._bytes_since < short:
            return False
        self._sort()
        return self._give_up(short)

    def _give_up(self, short: int, below: float = math.inf) -> bool:
        chosen = self._choose(short, below)
        is_enough = sum(copy.whole_size for copy in chosen) >= short
        if is_enough:
            self._lose(chosen)
        return is_enough

    def _choose(self, short: int, below: float) -> list[Copy]:
        while self._expendable and not self._is_in_use(self._expendable[0][1]):
            self._expendable.popleft()
        chosen = []
        for worth, copy in self._expendable:
            if short <= 0 or worth > below:
                break
            if self._is_in_use(copy):
                chosen.append(copy)
                short -= copy.whole_size
        return chosen

    def _is_in_use(self, copy: Copy) -> bool:
        return copy in self._store.copies and not self._store.is_spare(copy)

    def _lose(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self._store.lose(copy)

    def _sort_if_old(self) -> None:
        if self._bytes_since and self._state.clock() > self._sorted_at + SORT_EVERY:
            self._sort()

    def _sort(self) -> None:
        ledger = self._ledger
        # The result of a shuffle's own task says where its shards are, and is worth them all.
        tasks = (task for task in ledger.expendable() if can_keep(task.ts))
        self._expendable = deque((ledger.worth(task), task.copy) for task in tasks if task.copy)
        self._sorted_at = self._state.clock()
        self._bytes_since = 0
