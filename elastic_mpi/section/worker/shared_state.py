"""The memory that a rank shares with its worker. It outlives a crash, and needs no GIL to read.

It is an array of 64-bit cells. The first ones hold single values, and the rest are slots, each of
which describes one running attempt.
"""

from __future__ import annotations

import mmap
import threading
import time
from typing import NamedTuple

from elastic_mpi.core.pool.messages import Barred, Barrier, Running
from elastic_mpi.core.supervision.excerpts import KEY_LENGTH, label_of

_SLOTS = 2048
_DRAINING, _CROWDED, _USED, _CLOSING, _AWAKE, _PULSE, _CALLS, _SPILL_ERROR, _BORROWED = range(9)
_EPOCH, _GUARDS, _BARRIER, _PASSED, _CLAIMED, _FIRST_SLOT = range(9, 15)
_RUN, _SINCE, _AWAKE_AT, _THREAD, _NATIVE_THREAD, _SECEDED, _KEY_SIZE, _KEY = range(8)
_KEY_BYTES = 4 * KEY_LENGTH
_SLOT_SIZE = _KEY + _KEY_BYTES // 8
_CELLS = _FIRST_SLOT + _SLOTS * _SLOT_SIZE


class Attempt(NamedTuple):
    """An attempt that is running on the worker."""

    run_id: int
    key: str
    seconds: float
    awake_seconds: float  # This leaves out the time in a suspended job.
    thread: int  # This is Python's id of the thread.
    native_thread: int  # This is the kernel's id of it.
    has_seceded: bool


class _Cell:
    """An attribute of `SharedState` that lives in one cell."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, state: SharedState, _: type) -> int:
        return state._cells[self._index]

    def __set__(self, state: SharedState, value: int) -> None:
        state._cells[self._index] = value


class SharedState:
    """The state that both processes see. The rank makes it before it forks the worker."""

    # The rank sets these.
    draining = _Cell(_DRAINING)
    crowded = _Cell(_CROWDED)  # The job as a whole is short of memory on this node.
    awake_ms = _Cell(_AWAKE)  # This is the rank's `AwakeClock`.
    epoch = _Cell(_EPOCH)  # The coordinator of this epoch has been told what the worker runs.
    guards_ms = _Cell(_GUARDS)  # The lease of the guards ends then, on the monotonic clock.

    # The worker sets these.
    used = _Cell(_USED)  # This is the last slot that a task has had, and 0 until one has begun.
    closing = _Cell(_CLOSING)  # It has begun to close, which a task that holds the GIL prevents.
    pulse = _Cell(_PULSE)  # Its event loop counts this up.
    calls = _Cell(_CALLS)  # That loop is inside so many calls of clients.
    spill_error = _Cell(_SPILL_ERROR)  # This is the errno of a failed spill. The rank clears it.
    borrowed = _Cell(_BORROWED)  # Its multi-rank task has so many other ranks of this node.

    def __init__(self) -> None:
        self._bytes = mmap.mmap(-1, 8 * _CELLS)
        self._cells = memoryview(self._bytes).cast("q")
        self._free = list(reversed(range(_FIRST_SLOT, _CELLS, _SLOT_SIZE)))

    def bar(self, barrier: Barrier | None, serial: int) -> Barred | None:
        """Set the barrier if it is for this worker, and report if the worker is held at it.

        The rank calls this at each step. Nothing orders the two processes' reads and writes, so
        the report comes a step late. By then a claim that has missed the barrier can be seen here.
        """
        cells = self._cells
        number = barrier.number if barrier and barrier.worker == serial else 0
        was_set = cells[_BARRIER] == number
        cells[_BARRIER] = number
        if barrier and was_set and cells[_PASSED] < number:
            claimed = cells[_CLAIMED]
            return Barred(barrier, claimed - 1 if claimed else None)
        return None

    def claim(self, run_id: int) -> bool:
        """Return whether the worker may begin this task. If so, it must tell its scheduler."""
        cells = self._cells
        before = cells[_CLAIMED]
        cells[_CLAIMED] = run_id + 1
        if is_barred := cells[_PASSED] < cells[_BARRIER]:
            cells[_CLAIMED] = before
        return not is_barred

    def pass_barrier(self, number: int) -> None:
        """Note that the worker has read its scheduler's messages up to this barrier."""
        self._cells[_PASSED] = number

    def reset_for_new_scheduler(self) -> None:
        """Reset barriers and claims before joining a new coordinator, which numbers them anew."""
        self._cells[_PASSED] = 0
        self._cells[_CLAIMED] = 0

    def begin(self, run_id: int, key: object) -> int | None:
        """Note that a task begins on this thread. Return its slot, or None if all are taken."""
        try:
            slot = self._free.pop()
        except IndexError:
            return None
        cells = self._cells
        label = label_of(key).encode(errors="replace")
        if slot > cells[_USED]:
            cells[_USED] = slot
        cells[slot + _SINCE] = time.monotonic_ns()
        cells[slot + _AWAKE_AT] = cells[_AWAKE]
        cells[slot + _THREAD] = threading.get_ident()
        cells[slot + _NATIVE_THREAD] = threading.get_native_id()
        cells[slot + _SECEDED] = 0
        cells[slot + _KEY_SIZE] = len(label)
        self._bytes[8 * (slot + _KEY) : 8 * (slot + _KEY) + len(label)] = label
        cells[slot + _RUN] = run_id + 1
        return slot

    def secede(self, slot: int) -> None:
        self._cells[slot + _SECEDED] = 1

    def end(self, slot: int) -> None:
        self._cells[slot + _RUN] = 0
        self._free.append(slot)

    def attempts(self) -> list[Attempt]:
        """Return the attempts that are running now."""
        cells = self._cells
        found = []
        for slot in range(_FIRST_SLOT, cells[_USED] + 1, _SLOT_SIZE):
            run, since, awake_at, thread, native, seceded, size = cells[slot : slot + _KEY]
            key = self._bytes[8 * (slot + _KEY) : 8 * (slot + _KEY) + size].decode(errors="replace")
            # Otherwise the slot is free, or has changed meanwhile.
            if run and run == cells[slot + _RUN]:
                ages = (time.monotonic_ns() - since) / 1e9, (cells[_AWAKE] - awake_at) / 1e3
                found.append(Attempt(run - 1, key, *ages, thread, native, bool(seceded)))
        return found

    def running(self) -> tuple[Running, ...]:
        """Return the suspects for a crash. Seceded tasks mostly wait, so others come first."""
        attempts = self.attempts()
        suspects = [attempt for attempt in attempts if not attempt.has_seceded] or attempts
        return tuple(Running(attempt.run_id, attempt.seconds) for attempt in suspects)
