"""Decides when to copy the results that a script holds, but that are quick to compute again.

To copy such a result at once could take longer than to compute it. So a worker's tasks give these
copies only a small share of their time, and the rest is done when the worker has time to spare.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from elastic_mpi.core.results.cost import MIN_SAVING_FACTOR, copy_seconds

K = TypeVar("K", bound=Hashable)

TINY = 16 * 1024  # A result of this size is always copied as its task ends.
ALLOWANCE = 0.03  # Tasks may wait so many seconds for copies in one go,
ALLOWANCE_SHARE = 0.02  # and this share of their time in the long run.
FIRST_WAIT = 1.0  # Many results are released sooner, as those of one round in a loop are.
QUICK_WEIGHT = 4  # The copy of a very quick result saves little, so its time counts so many times.
IDLE_AFTER = 0.25  # A shorter pause is only the gap between two graphs.
IDLE_BYTES = 2**27  # An idle worker gets so much to copy at a time, since work may come.
_CPU_SPEED = 2e9  # A core hashes and writes about so many bytes of an array in a second.
_CPU_OVERHEAD = 0.0005


class CopyAllowance:
    """The time that the ends of one worker's tasks may still spend on such copies."""

    def __init__(self) -> None:
        self._seconds = ALLOWANCE
        self._read_at: float | None = None

    def seconds(self, now: float) -> float:
        earned = 0.0 if self._read_at is None else ALLOWANCE_SHARE * (now - self._read_at)
        self._read_at = now
        self._seconds = min(ALLOWANCE, self._seconds + earned)
        return max(0.0, self._seconds)

    def nbytes(self, now: float, speed: float) -> float:
        """Return the size of the largest result that could be copied in that time."""
        return max(TINY, speed * (self.seconds(now) - copy_seconds(0, speed)))

    def spend(self, seconds: float) -> None:
        self._seconds = max(-ALLOWANCE, self._seconds - seconds)


class _Waiting(NamedTuple):
    nbytes: int
    weight: int
    not_before: float  # A busy worker does not copy it before this time.

    @property
    def price(self) -> float:
        return self.weight * _cpu_seconds(self.nbytes)


class CopyBacklog(Generic[K]):
    """The results on one worker whose copies have been put off, oldest first."""

    def __init__(self, now: float) -> None:
        self._waiting: OrderedDict[K, _Waiting] = OrderedDict()
        self._weight = 1  # This is of the last result that was taken, or 0 if the worker was idle.
        self._credit = 0.0  # So many seconds of the worker's processor may go to copies.
        self._read_at = now
        self._busy_at = now

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, key: K, nbytes: int, seconds: float, now: float) -> None:
        """Add a result that took so many `seconds`. Only a very quick one must wait."""
        if seconds > MIN_SAVING_FACTOR * _cpu_seconds(nbytes):
            self._waiting[key] = _Waiting(nbytes, 1, now)
        else:
            self._waiting[key] = _Waiting(nbytes, QUICK_WEIGHT, now + FIRST_WAIT)

    def discard(self, key: K) -> None:
        self._waiting.pop(key, None)

    def measured(self, nbytes: int, cpu_seconds: float) -> None:
        """Charge what a copy has cost beyond its estimate, as one of many small objects does."""
        self._credit -= self._weight * max(0.0, cpu_seconds - _cpu_seconds(nbytes))

    def take_all(self) -> list[K]:
        keys = list(self._waiting)
        self._waiting.clear()
        return keys

    def take_due(self, now: float, *, is_busy: bool, is_copying: bool) -> list[K]:
        """Return the results to copy now. `is_busy` says that no thread of the worker is free."""
        first = next(iter(self._waiting.values()), None)
        most = (first.price if first else 0.0) + FIRST_WAIT / MIN_SAVING_FACTOR
        self._credit = min(most, self._credit + (now - self._read_at) / MIN_SAVING_FACTOR)
        self._read_at = now
        if is_busy:
            self._busy_at = now
        spare_bytes = IDLE_BYTES if now - self._busy_at >= IDLE_AFTER else 0
        due = []
        while self._waiting and not is_copying:
            key, first = next(iter(self._waiting.items()))
            if spare_bytes > 0:
                spare_bytes -= first.nbytes
                self._weight = 0
            elif now >= first.not_before and self._credit >= first.price:
                self._credit -= first.price
                self._weight = first.weight
            else:
                break
            del self._waiting[key]
            due.append(key)
        return due


def _cpu_seconds(nbytes: int) -> float:
    return _CPU_OVERHEAD + nbytes / _CPU_SPEED
