"""Keeps each section's compute over time, in a fixed number of bins however long the run."""

from __future__ import annotations

from msgspec import Struct

MAX_BINS = 160


class Series(Struct, array_like=True):
    """The seconds of compute in consecutive bins, the first of which is number `first`."""

    first: int
    values: list[float] = []

    def __getitem__(self, index: int) -> float:
        offset = index - self.first
        return self.values[offset] if 0 <= offset < len(self.values) else 0.0

    def add(self, index: int, seconds: float) -> None:
        if index < self.first:
            self.values[:0] = [0.0] * (self.first - index)
            self.first = index
        offset = index - self.first
        self.values += [0.0] * (offset + 1 - len(self.values))
        self.values[offset] = round(self.values[offset] + seconds, 3)

    def halved(self) -> Series:
        """Return the series for bins that are twice as wide."""
        merged = Series(self.first // 2)
        for index, seconds in enumerate(self.values, self.first):
            merged.add(index // 2, seconds)
        return merged


class Timeline(Struct):
    """The compute of all sections, in bins that double in width as the run goes on.

    Times are seconds since the pool started.
    """

    width: float = 0.5
    lanes: dict[str, dict[str, Series]] = {}  # The keys are the section, then the kind of compute.

    def spread(self, section: str, kind: str, start: float, end: float, seconds: float) -> None:
        """Share `seconds` of compute evenly over the time from `start` to `end`."""
        end = max(end, 0.001)
        start = max(0.0, min(start, end - 0.001))
        while end >= MAX_BINS * self.width:
            self._widen()
        first = int(start / self.width)
        last = int(end / self.width)
        series = self.lanes.setdefault(section, {}).setdefault(kind, Series(first))
        for index in range(first, last + 1):
            series.add(index, seconds * self.overlap(index, start, end) / (end - start))

    def overlap(self, index: int, start: float, end: float) -> float:
        """Return how many seconds of a bin lie between two times."""
        return max(0.0, min(end, (index + 1) * self.width) - max(start, index * self.width))

    def _widen(self) -> None:
        self.width *= 2
        for lane in self.lanes.values():
            lane.update({kind: series.halved() for kind, series in lane.items()})
