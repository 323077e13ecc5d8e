"""Decides how long a new coordinator waits for the sections and clients of the last one."""

from __future__ import annotations

from dataclasses import dataclass, field

from elastic_mpi.core.clock import AwakeClock

REJOIN_WINDOW = 3.0  # A rank looks for a successor at least every 1.5 s.
LULL = 1.0  # The window closes after this long without an arrival.
WORKERS_PER_LULL = 200  # Each so many workers that are due extend that by as much again.


@dataclass
class RejoinWindow:
    """Holds tasks back until all have rejoined, so that none that still runs is started twice."""

    began_at: float
    lost_after: float
    death_timeout: float
    # These may live, and not all their ranks are back.
    sections: set[str] = field(default_factory=set)
    clients: set[str] = field(default_factory=set)  # These may live, and are not back.
    # The workers of these sections may be running tasks unseen, until the listening time given.
    leases: dict[str, float] = field(default_factory=dict)
    knows_all: bool = True
    is_over: bool = False
    _arrival_at: float = 0.0
    _awake: AwakeClock = field(default_factory=lambda: AwakeClock(suspended_after=LULL / 2))

    def note_arrival(self, now: float) -> None:
        self._arrival_at = now

    def review(self, now: float, listened: float, workers_due: int = 0) -> None:
        """Close the window if it is due. It stays open while arrivals continue.

        `workers_due` counts the workers whose ranks have rejoined. If they are many, a lull may be
        just a pause between their attempts to connect.
        """
        self._awake.read(now)
        if self._awake.gap:  # The coordinator was busy, so this was no lull.
            self._arrival_at = now
        lull = LULL * (1 + workers_due / WORKERS_PER_LULL)
        due = min(max(self.began_at + REJOIN_WINDOW, self._arrival_at + lull), self._latest)
        all_are_back = self.knows_all and not (self.sections or self.clients)
        self.leases = {name: end for name, end in self.leases.items() if listened <= end}
        self.is_over |= not self.leases and (all_are_back or now >= due)

    def awaits_clients(self, now: float, *, work_waits: bool) -> bool:
        """Return whether to keep missing clients' tasks. The wait is short if other work waits."""
        timeout = min(self.lost_after, self.death_timeout) if work_waits else self.death_timeout
        return bool(self.clients) and now < self.began_at + timeout

    def awaits_sections(self, now: float) -> bool:
        return bool(self.sections) and now < self._latest

    @property
    def _latest(self) -> float:
        return self.began_at + max(REJOIN_WINDOW, self.lost_after)
