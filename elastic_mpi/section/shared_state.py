"""Memory that a rank shares with its worker. It outlives a crash, and needs no GIL to be read."""

from __future__ import annotations

import mmap
import os
import time
from typing import Any

from elastic_mpi.core.messages import Running
from elastic_mpi.site import linux

_SLOTS = 2048
_DRAINING, _CROWDED, _USED, _CLOSING, _FIRST_SLOT = range(5)
_RUN, _SINCE, _SECEDED, _SLOT_SIZE = range(4)
_CELLS = _FIRST_SLOT + _SLOTS * _SLOT_SIZE


class SharedState:
    def __init__(self, descriptor: int = -1) -> None:
        """Without a descriptor it is shared with forks and threads only."""
        self.descriptor = descriptor
        self._cells = memoryview(mmap.mmap(descriptor, 8 * _CELLS)).cast("q")
        self._free = list(reversed(range(_FIRST_SLOT, _CELLS, _SLOT_SIZE)))

    @classmethod
    def for_another_program(cls) -> SharedState:
        os.ftruncate(descriptor := linux.memory_file(), 8 * _CELLS)
        return cls(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedState, (self.descriptor,)

    @property
    def draining(self) -> bool:
        return bool(self._cells[_DRAINING])

    @draining.setter
    def draining(self, value: bool) -> None:
        self._cells[_DRAINING] = value

    @property
    def crowded(self) -> bool:
        """Whether the job as a whole is short of memory on this node."""
        return bool(self._cells[_CROWDED])

    @crowded.setter
    def crowded(self, value: bool) -> None:
        self._cells[_CROWDED] = value

    @property
    def closing(self) -> bool:
        """Whether the worker has begun to close, which a task that holds the GIL prevents."""
        return bool(self._cells[_CLOSING])

    @closing.setter
    def closing(self, value: bool) -> None:
        self._cells[_CLOSING] = value

    @property
    def used(self) -> bool:
        """Whether any task has begun."""
        return bool(self._cells[_USED])

    def begin(self, run_id: int) -> int | None:
        """Note that a task begins, from any thread. Returns its slot, unless all are taken."""
        try:
            slot = self._free.pop()
        except IndexError:
            return None
        cells = self._cells
        cells[_USED] = 1
        cells[slot + _SINCE] = time.monotonic_ns()
        cells[slot + _SECEDED] = 0
        cells[slot + _RUN] = run_id + 1
        return slot

    def secede(self, slot: int) -> None:
        self._cells[slot + _SECEDED] = 1

    def end(self, slot: int) -> None:
        self._cells[slot + _RUN] = 0
        self._free.append(slot)

    def running(self) -> tuple[Running, ...]:
        """A task that has seceded is most likely waiting for others, so those are the suspects."""
        cells, now = self._cells, time.monotonic_ns()
        taken = [slot for slot in range(_FIRST_SLOT, _CELLS, _SLOT_SIZE) if cells[slot + _RUN]]
        suspects = [slot for slot in taken if not cells[slot + _SECEDED]] or taken
        return tuple(
            Running(cells[slot + _RUN] - 1, (now - cells[slot + _SINCE]) / 1e9) for slot in suspects
        )
