"""Tells the sections that were taken from the pool from those that the pool let go."""

from __future__ import annotations

from enum import StrEnum

from elastic_mpi.core.history.records import SectionRecord
from elastic_mpi.core.pool.sections import SectionState


class Departure(StrEnum):
    """The way in which a section was taken from the pool."""

    DRAINED = "drained"  # It was preempted, and left without interrupting a task.
    CUT_SHORT = "cut short"  # It was preempted, and was killed or had to abandon a task.
    VANISHED = "vanished"


def departure_of(section: SectionRecord) -> Departure | None:
    """Return how a section was taken from the pool.

    The answer is None if it is still there, failed to start, ran out its time or was told to leave.
    """
    if section.state == SectionState.LOST:
        return Departure.VANISHED
    if section.state not in (SectionState.LEFT, SectionState.CANCELLED) or not section.preempted:
        return None
    in_time = section.state == SectionState.LEFT and not section.interrupted
    return Departure.DRAINED if in_time else Departure.CUT_SHORT
