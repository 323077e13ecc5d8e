"""Counts time without a process's suspensions, and relates the clocks of different hosts."""

from __future__ import annotations

import math
from dataclasses import dataclass

SUSPENDED_AFTER = 1.0  # A longer gap between two readings is a suspension.
SAME_CLOCK_WITHIN = 3.0  # A smaller difference may be only that of a file system's coarse times.


def clock_offset(written_at: float, age: float, now: float) -> float:
    """Return how far the clock of a file's writer is ahead of the one that shows `now`.

    The file states `written_at` by its writer's clock, and the file system gives its `age`.
    """
    offset = written_at + age - now
    return offset if abs(offset) > SAME_CLOCK_WITHIN else 0.0


@dataclass
class AwakeClock:
    """Counts the seconds in which the process that reads it was running.

    A process cannot see that it was suspended, frozen or starved, except as a gap between two
    readings. So the clock must be read several times in each `suspended_after` seconds.

    A gap normally counts as nothing. With `clamps` it counts as `suspended_after`. That is for a
    loop whose own calls may block at every step, and whose timeout must expire all the same.
    """

    suspended_after: float = SUSPENDED_AFTER
    clamps: bool = False
    seconds: float = 0.0
    gap: float = 0.0  # The last reading found a suspension of this length, or 0 if it found none.
    _read_at: float | None = None

    def read(self, now: float, at_most: float = math.inf) -> float:
        """Advance to the monotonic time `now`, but not past `at_most`, and return `seconds`."""
        step = 0.0 if self._read_at is None else now - self._read_at
        self._read_at = now
        self.gap = step if step >= self.suspended_after else 0.0
        if self.gap:
            step = self.suspended_after if self.clamps else 0.0
        self.seconds = max(self.seconds, min(at_most, self.seconds + step))
        return self.seconds
