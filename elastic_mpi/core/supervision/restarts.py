"""Decides when a rank replaces a worker that has ended, and when it gives up."""

from __future__ import annotations

from dataclasses import dataclass

MAX_FAILED_STARTS = 3
MAX_IDLE_DEATHS = 20
STEADY_AFTER = 60.0
MAX_DELAY = 5.0


@dataclass
class RestartPolicy:
    """Counts the deaths of a rank's workers that no task can have caused.

    A crash after a task has begun is charged to the task, and costs the rank nothing.
    """

    failed_starts: int = 0
    idle_deaths: int = 0
    has_joined: bool = False

    def delay(
        self, *, closed: bool, joined: bool, worked: bool, lived: float, disk_full: bool = False
    ) -> float | None:
        """Note a worker's end. Return the seconds until the next starts, or None to give up."""
        self.has_joined |= joined
        if not joined and not closed:
            if disk_full and self.has_joined:  # The set-up is right, and room may come again.
                return MAX_DELAY
            self.failed_starts += 1
            return 0.5 * self.failed_starts if self.failed_starts < MAX_FAILED_STARTS else None
        self.failed_starts = 0
        if worked or lived > STEADY_AFTER:
            self.idle_deaths = 0
            return 0.0
        if closed:
            return 0.0 if joined else 0.5
        self.idle_deaths += 1
        if self.idle_deaths >= MAX_IDLE_DEATHS:
            return None
        return min(MAX_DELAY, 0.01 * 1.6**self.idle_deaths)
