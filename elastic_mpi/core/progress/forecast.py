"""Estimates how long tasks of one kind take, how fast the run goes, and how long it has left."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

LEAST_WINDOW = 60.0
WINDOW_IN_TASKS = 10  # The window also spans so many tasks of the usual duration.
SAMPLES = 60
QUICK = 1.0  # For shorter tasks, the time between them matters.
UNKNOWN_SHARE = 0.1
STRAGGLER_FACTOR = 10
STRAGGLER_FROM = 20.0
STRAGGLER_SIBLINGS = 3


@dataclass
class DurationStats:
    """Duration statistics of finished tasks."""

    count: int = 0
    seconds: float = 0.0
    longest: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds
        self.longest = max(self.longest, seconds)

    @property
    def mean(self) -> float:
        return self.seconds / max(self.count, 1)

    def is_straggler(self, age: float) -> bool:
        """Return whether a task of this age is a straggler. A known long tail raises the limit."""
        limit = max(STRAGGLER_FROM, STRAGGLER_FACTOR * self.mean, 2 * self.longest)
        return self.count >= STRAGGLER_SIBLINGS and age >= limit


class Speed(NamedTuple):
    """The recent speed of a run."""

    tasks: float  # This many tasks finish in a second.
    seconds: float  # This many seconds of compute finish in a second.


class Throughput:
    """Measures the speed over the recent part of the time since the pool last had no work."""

    def __init__(self) -> None:
        self.finished = DurationStats()
        self._samples: deque[tuple[float, int, float]] = deque(maxlen=SAMPLES)

    def sample(self, now: float, *, busy: bool) -> None:
        if not busy:
            self._samples.clear()
        step = max(LEAST_WINDOW, WINDOW_IN_TASKS * self.finished.mean) / SAMPLES
        if not self._samples or now - self._samples[-1][0] >= step:
            self._samples.append((now, self.finished.count, self.finished.seconds))

    def speed(self, now: float) -> Speed | None:
        if len(self._samples) < 2:
            return None
        at, count, seconds = self._samples[0]
        if self.finished.count == count:
            return None
        span = now - at
        return Speed((self.finished.count - count) / span, (self.finished.seconds - seconds) / span)


class TaskKind(NamedTuple):
    """The unfinished tasks of one kind."""

    unfinished: int
    ages: Sequence[float]  # These are the ages of those that run.
    finished: DurationStats


def time_left(kinds: Sequence[TaskKind], speed: Speed | None) -> float | None:
    """Estimate the seconds until all tasks have finished.

    Return None if that would be a guess: too many are of a kind that was never timed, or one hangs.
    """
    known = [kind for kind in kinds if kind.finished.count]
    count = sum(kind.unfinished for kind in known)
    unknown = sum(kind.unfinished for kind in kinds) - count
    ages = [(age, kind.finished) for kind in known for age in kind.ages]
    if not (count and speed) or unknown > max(1, UNKNOWN_SHARE * count):
        return None
    if any(finished.is_straggler(age) for age, finished in ages):
        return None
    work = sum(kind.unfinished * kind.finished.mean for kind in known)
    if work < QUICK * count:
        return work / speed.seconds if speed.seconds else count / speed.tasks
    if not ages:
        return None
    done = sum(min(age, finished.mean) for age, finished in ages)
    return max((work - done) / len(ages), *(finished.mean - age for age, finished in ages))
