"""Decides when to ask the batch system, and what its answer says about the pool's sections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.pool.sections import Cause, PoolSection

BURST = 15  # This many queries may come at the fastest rate.


@dataclass
class Pace:
    """Allows a query soon after something has happened, then ever more rarely, within a budget."""

    fastest: float
    sustained: float  # The mean interval is at least this, however much happens.
    slowest: float
    _asked_at: float = -math.inf
    _active_at: float = -math.inf
    _paid_until: float = -math.inf

    def note_activity(self, now: float) -> None:
        self._active_at = now

    def take_turn(self, now: float) -> bool:
        """Return whether a query may be sent now, and if so, count it."""
        interval = min(max((now - self._active_at) / 3, self.fastest), self.slowest)
        if now - self._asked_at < interval or self._paid_until - now > (BURST - 1) * self.sustained:
            return False
        self._asked_at = now
        self._paid_until = max(self._paid_until, now) + self.sustained
        return True


@dataclass(frozen=True)
class EndsIn:
    """The section's job reaches its time limit in this many seconds."""

    section: PoolSection
    seconds: float


@dataclass(frozen=True)
class Explain:
    """The batch system has said why the section ends."""

    section: PoolSection
    cause: str
    cancellation: bool


@dataclass
class _Case:
    restarts: int | None = None  # The job had this count while the section was in it.
    cause: Cause | None = None
    closed: bool = False


@dataclass
class Inquiry:
    """Follows each section's job, whoever submitted it, until the section's end is explained."""

    _cases: dict[str, _Case] = field(default_factory=dict)

    def open_cases(self, sections: Sequence[PoolSection]) -> list[PoolSection]:
        """Return the sections that are still followed, and forget any that are not listed."""
        self._cases = {section.id: self._cases.get(section.id) or _Case() for section in sections}
        return [section for section in sections if not self._cases[section.id].closed]

    def close(self, section: PoolSection) -> None:
        """Stop following a section, because nothing that happens to its job now explains it."""
        self._cases.setdefault(section.id, _Case()).closed = True

    def read(
        self, section: PoolSection, listing: Listing, asked_at: float
    ) -> list[EndsIn | Explain]:
        """Return what the listing of a section's job says about the section."""
        case = self._cases.setdefault(section.id, _Case())
        if case.closed or section.joined_at >= asked_at:
            return []
        if case.restarts is None and section.live and listing.phase is Phase.RUNNING:
            case.restarts = listing.restarts
        requeued = listing.phase in (Phase.QUEUED, Phase.STUCK) or (
            case.restarts is not None and listing.restarts > case.restarts
        )
        if requeued:
            case.cause = case.cause or Cause.REQUEUED
        elif listing.phase is not Phase.SUSPENDED:
            case.cause = listing.cause or case.cause
        elif not section.live:  # A short suspension ends no section, and should drain none.
            case.cause = Cause.SUSPENDED

        found: list[EndsIn | Explain] = []
        running = listing.phase is Phase.RUNNING and not requeued
        if section.live and running and listing.ends_in is not None:
            found.append(EndsIn(section, listing.ends_in))
        if case.cause:
            found.append(Explain(section, case.cause.reason, case.cause.is_cancellation))
        elif listing.phase is Phase.ENDED and listing.detail and not section.live:
            found.append(Explain(section, f"{section.reason}; its job {listing.detail}", False))
        case.closed = not section.live and (bool(case.cause) or listing.phase is Phase.ENDED)
        return found
