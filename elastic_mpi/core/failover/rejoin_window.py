"""How long a new coordinator waits for those who were with the last one."""

from __future__ import annotations

from dataclasses import dataclass, field

from elastic_mpi.core.clock import AwakeClock

REJOIN_WINDOW = 3.0  # A rank looks for a successor at least every 1.5 s.
LULL = 1.0  # The window closes after this long without an arrival.
WORKERS_PER_LULL = 200  # Each so many workers that are due extend that by as much again.


@dataclass
class RejoinWindow:
    """Tasks start again when all are back, so that none that still runs is started twice."""

    began_at: float
    lost_after: float
    death_timeout: float
    sections: set[str] = field(default_factory=set)  # that may live, and are not all back
    clients: set[str] = field(default_factory=set)  # likewise
    # Sections whose workers may be running tasks unseen, and the listening time until which.
    leases: dict[str, float] = field(default_factory=dict)
    knows_all: bool = True
    is_over: bool = False
    _arrival_at: float = 0.0
    _awake: AwakeClock = field(default_factory=lambda: AwakeClock(suspended_after=LULL / 2))

    def someone_came(self, now: float) -> None:
        self._arrival_at = now

    def review(self, now: float, listened: float, workers_due: int = 0) -> None:
        """A large pool takes longer, so it goes on while they keep coming.

        With many `workers_due`, whose ranks have come, a lull may be a pause between dials.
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
        """Their tasks run on meanwhile, but not for long at the cost of another client's."""
        patience = min(self.lost_after, self.death_timeout) if work_waits else self.death_timeout
        return bool(self.clients) and now < self.began_at + patience

    def awaits_sections(self, now: float) -> bool:
        return bool(self.sections) and now < self._latest

    @property
    def _latest(self) -> float:
        return self.began_at + max(REJOIN_WINDOW, self.lost_after)
