"""How many sections the backlog is worth, steadied so that the fleet does not flap."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from elastic_mpi.core.sections import Section, State


@dataclass(frozen=True)
class Load:
    tasks: int  # runnable or running. A wide one counts for all the threads that it takes
    section_threads: float | None  # in one of the fleet's sections, if one is active
    other_threads: float = 0.0  # that the fleet did not bring
    holds_unkept_results: bool = False

    @classmethod
    def measure(
        cls,
        tasks: int,
        threads: int,
        own: Sequence[Section],
        everyone: Sequence[Section],
        holds_unkept_results: bool,
    ) -> Load:
        """The pool's `threads` are shared out by workers, as if all were alike."""
        own_workers = _workers(own)
        if not own_workers:
            return cls(tasks, None, threads, holds_unkept_results)
        workers = _workers(everyone)
        size = max(section.spec.size for section in own)
        others = threads * (workers - own_workers) / workers
        return cls(tasks, size * threads / workers, others, holds_unkept_results)

    def sections(self, section_threads: float | None) -> int:
        """Enough for a thread per task. While their size is unknown, one will show it."""
        excess = max(0.0, self.tasks - self.other_threads)
        needed = math.ceil(excess / section_threads) if section_threads else excess > 0
        return max(int(needed), int(self.holds_unkept_results and not self.other_threads))


def _workers(sections: Iterable[Section]) -> int:
    active = (section for section in sections if section.state is State.ACTIVE)
    return sum(rank.worker is not None for section in active for rank in section.ranks.values())


@dataclass
class Demand:
    """`wanted` moves only to a level that the need has not contradicted for a whole delay."""

    rise_after: float
    fall_after: float
    minimum: int = 0
    maximum: int = 0
    wanted: int = 0
    _section_threads: float | None = None
    _seen: dict[int, float] = field(default_factory=dict)  # when each level was last needed

    def bound(self, minimum: int, maximum: int, now: float) -> None:
        self.minimum, self.maximum = minimum, maximum
        self.wanted = self._clamp(self.wanted)
        self._seen = {self.wanted: now}

    def at_least(self, sections: int, now: float) -> None:
        """Take jobs that exist already as needed, until the backlog has had time to show."""
        self.wanted = self._clamp(max(self.wanted, sections))
        self._seen[self.wanted] = now

    def follow(self, load: Load, now: float) -> None:
        self._section_threads = load.section_threads or self._section_threads
        self._seen[self._clamp(load.sections(self._section_threads))] = now
        lowest = min(level for level, at in self._seen.items() if now - at <= self.rise_after)
        highest = max(level for level, at in self._seen.items() if now - at <= self.fall_after)
        self.wanted = min(max(self.wanted, lowest), highest)

    def _clamp(self, sections: int) -> int:
        return min(max(sections, self.minimum), self.maximum)
