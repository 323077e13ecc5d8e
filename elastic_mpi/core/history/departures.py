"""Tells the sections that were taken from the pool from those that the pool let go."""

from __future__ import annotations

from enum import StrEnum

from elastic_mpi.core.history.records import SectionRecord
from elastic_mpi.core.pool.sections import Cause, SectionState

# The reasons that ranks and the fleet give. SIGINT is a person's Ctrl-C, and no batch system's.
_PREEMPTIONS = (
    "it got SIG",
    "its launcher was killed",
    *(f"its job {cause}" for cause in Cause if cause.excuses_start),
)
_INTERRUPT = "it got SIGINT"


class Departure(StrEnum):
    DRAINED = "drained"  # it was preempted, and left without interrupting a task
    CUT_SHORT = "cut short"  # it was preempted, and was killed or had to abandon a task
    VANISHED = "vanished"


def departure_of(section: SectionRecord) -> Departure | None:
    """None if it is still there, failed to start, ran out its time, or was told to leave."""
    if section.state == SectionState.LOST:
        return Departure.VANISHED
    if section.state not in (SectionState.LEFT, SectionState.CANCELLED):
        return None
    # The first reason counts, because the fleet also cancels the job of a section that it let go.
    leaving = (SectionState.DRAINING, SectionState.LEFT, SectionState.CANCELLED)
    reason = next((step["reason"] for step in section.steps if step["state"] in leaving), None)
    if not reason or reason == _INTERRUPT or not reason.startswith(_PREEMPTIONS):
        return None
    in_time = section.state == SectionState.LEFT and not section.interrupted
    return Departure.DRAINED if in_time else Departure.CUT_SHORT
