"""When a result is worth a copy outside its section. A worker and the ledger both ask this."""

from __future__ import annotations

from typing import NamedTuple

# Up to this size a result travels with the news that its task has finished.
SMALL = 256 * 1024
# Above this size it would rather go from worker to worker than through the coordinator.
BIG = 16 * 1024**2

MUCH_MORE = 10.0  # so copies add at most a tenth to a run
FIRST_SPEED = 500e6  # bytes a second, until workers have measured the state folder
_OVERHEAD = 0.002  # seconds for each copy
_MUCH_SMALLER = 4


class RecomputeCost(NamedTuple):
    """What is known before a task runs of how much a copy of its result would save."""

    cost: float  # seconds to compute its inputs again; infinite if it must have a copy
    frees: float = 0.0  # bytes of the copies that are held so that it can be computed again
    multiple: float = MUCH_MORE
    speed: float = FIRST_SPEED
    # The seconds of work that is redone if it has several users, and is lost and then differs.
    of_users: float | None = None

    def worth_a_copy(self, seconds: float, nbytes: int) -> bool:
        if self.of_users is not None and nbytes <= SMALL:
            return True
        if self.cost + seconds + (self.of_users or 0) > self.multiple * copy_seconds(
            nbytes, self.speed
        ):
            return True
        return self.frees > max(SMALL, _MUCH_SMALLER * nbytes)


def copy_seconds(nbytes: int, speed: float) -> float:
    return _OVERHEAD + nbytes / speed


def timeout_for(nbytes: int) -> float:
    """After so many seconds, a disk or a peer that has not taken these bytes counts as slow."""
    return 5.0 + nbytes / 10e6
