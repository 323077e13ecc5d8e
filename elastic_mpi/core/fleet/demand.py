"""Steadies the number of sections that a script keeps, so that the fleet does not flap."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Demand:
    """`wanted` moves only to a level that the need has not contradicted for a whole delay."""

    rise_after: float
    fall_after: float
    minimum: int = 0
    maximum: int = 0
    wanted: int = 0
    _seen: dict[int, float] = field(default_factory=dict)  # Each level was last needed then.

    def bound(self, minimum: int, maximum: int, now: float) -> None:
        self.minimum = minimum
        self.maximum = maximum
        self.wanted = self._clamp(self.wanted)
        self._seen = {self.wanted: now}

    def at_least(self, sections: int, now: float) -> None:
        """Take jobs that exist already as needed, until the backlog has had time to show."""
        self.wanted = self._clamp(max(self.wanted, sections))
        self._seen[self.wanted] = now

    def follow(self, needed: int, now: float) -> None:
        self._seen[self._clamp(needed)] = now
        lowest = min(level for level, at in self._seen.items() if now - at <= self.rise_after)
        highest = max(level for level, at in self._seen.items() if now - at <= self.fall_after)
        self.wanted = min(max(self.wanted, lowest), highest)

    def _clamp(self, sections: int) -> int:
        return min(max(sections, self.minimum), self.maximum)
