"""Describes a job, both as a back end lists it and as the fleet remembers it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from elastic_mpi.core.pool.sections import Cause, PoolSection, SectionState


class Phase(Enum):
    QUEUED = auto()
    STUCK = auto()  # The job is held in the queue for good, because it could not be started.
    RUNNING = auto()
    SUSPENDED = auto()
    ENDING = auto()  # The job may yet turn out to have been requeued.
    ENDED = auto()


@dataclass(frozen=True)
class Listing:
    """One job in a back end's answer."""

    id: str
    phase: Phase
    ticket: str | None = None
    cause: Cause | None = None
    detail: str | None = None  # This says why the job waits, or how it exited.
    restarts: int = 0
    ends_in: float | None = None
    log: str | None = None


class JobState(StrEnum):
    PENDING = "pending"
    STARTING = "starting"
    ACTIVE = "active"
    DRAINING = "draining"
    LEFT = "left"
    CANCELLED = "cancelled"
    LOST = "lost"
    FAILED = "failed"


Standing = tuple[JobState, str | None]


@dataclass
class JobStart:
    """One allocation of a job. A requeue begins a new one."""

    after: float = -math.inf  # Sections that joined before this belong to an earlier start.
    section: PoolSection | None = None
    worked: bool = False
    cause: Cause | None = None
    idle_since: float | None = None  # The job has run without a working section since then.
    ending_since: float | None = None

    @property
    def joined(self) -> bool:
        return self.section is not None and self.section.live

    @property
    def excused(self) -> bool:
        """Return whether the job could end now without counting as a failed start."""
        warned = self.section is not None and self.section.warned
        return self.worked or warned or (self.cause is not None and self.cause.excuses_start)


@dataclass(eq=False)
class FleetJob:
    """One submission. Its `id` is unknown until the back end has confirmed it."""

    ticket: str
    submitted_at: float
    id: str | None = None
    log: str | None = None
    waits_for: str | None = None
    restarts: int = 0
    listed_at: float = -math.inf
    worked_at: float = -math.inf
    allocation: JobStart = field(default_factory=JobStart)
    retired: str | None = None  # This says why the fleet no longer wants the job.
    outcome: Standing | None = None
    cancel_at: float | None = None  # The job is then cancelled, or cancelled again.
    reported: tuple[Standing, str | None, str | None] | None = None

    @property
    def standing(self) -> Standing:
        """Return the job's state, and the reason for it."""
        section = self.allocation.section
        if self.outcome:
            return self.outcome
        if section and section.live:
            return JobState(section.state), section.reason
        if section:
            return JobState.DRAINING, "its section has gone"
        if self.allocation.idle_since is None:
            return JobState.PENDING, self.waits_for
        return JobState.STARTING, None

    @property
    def state(self) -> JobState:
        return self.standing[0]

    @property
    def working(self) -> bool:
        section = self.allocation.section
        return section is not None and section.state in (SectionState.ACTIVE, SectionState.DRAINING)
