"""Counts time without the periods in which a process was suspended."""

from __future__ import annotations

import math
from dataclasses import dataclass

SUSPENDED_AFTER = 1.0


@dataclass
class AwakeClock:
    """Seconds in which the process that reads it was running. It must be read often."""

    seconds: float = 0.0
    _read_at: float | None = None

    def read(self, now: float, at_most: float = math.inf) -> float:
        if self._read_at is not None and now - self._read_at < SUSPENDED_AFTER:
            self.seconds = max(self.seconds, min(at_most, self.seconds + now - self._read_at))
        self._read_at = now
        return self.seconds
