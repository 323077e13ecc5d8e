"""Decides whether a result is worth a copy outside its section, for workers and the ledger."""

from __future__ import annotations

from typing import NamedTuple

# Up to this size a result travels with the news that its task has finished.
SMALL = 256 * 1024
# Above this size a result should go from worker to worker, and not through the coordinator.
BIG = 16 * 1024**2

# A copy must save so many times its own time. Copies then add at most a tenth to a run.
MIN_SAVING_FACTOR = 10.0
# This is in bytes a second, and holds until workers have measured the state folder.
FIRST_SPEED = 500e6
_OVERHEAD = 0.002  # Each copy takes so many seconds, whatever its size.
_MUCH_SMALLER = 4


class RecomputeCost(NamedTuple):
    """An estimate, made before a task runs, of how much a copy of its result would save."""

    cost: float  # It takes so many seconds to compute its inputs again. Infinity forces a copy.
    frees: float = 0.0  # This many bytes of copies are held only so that it can be computed again.
    multiple: float = MIN_SAVING_FACTOR
    speed: float = FIRST_SPEED
    # If it has several users, and is lost and then differs, so many seconds of work are redone.
    dependents_cost: float | None = None
    is_held: bool = False  # It gets a copy in any case, which may be put off unless it is worth it.

    def worth_a_copy(self, seconds: float, nbytes: int) -> bool:
        """Return whether to copy a result of `nbytes` that took `seconds` to compute."""
        if self.dependents_cost is not None and nbytes <= SMALL:
            return True
        saved = self.cost + seconds + (self.dependents_cost or 0)
        if saved > self.multiple * copy_seconds(nbytes, self.speed):
            return True
        return self.frees > max(SMALL, _MUCH_SMALLER * nbytes)


def copy_seconds(nbytes: int, speed: float) -> float:
    return _OVERHEAD + nbytes / speed


def timeout_for(nbytes: int) -> float:
    """Return the seconds after which a disk or a peer that has not taken these bytes is slow."""
    return 5.0 + nbytes / 10e6
