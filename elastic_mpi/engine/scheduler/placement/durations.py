"""Which sections have the time for a task that declares its duration."""

from __future__ import annotations

import math

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.config.units import format_duration, seconds_in
from elastic_mpi.core.placement.pacing import sections_for
from elastic_mpi.core.pool.sections import SectionState
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import STOCK_WORKERS, Roster
from elastic_mpi.store.journal.pool_log import PoolLog

DURATION = "duration"  # the annotation


class Durations:
    def __init__(self, sections: Sections, roster: Roster, log: PoolLog, clock: Clock) -> None:
        self._sections, self._roster, self._log, self._clock = sections, roster, log, clock

    def declared_by(self, ts: TaskState) -> float | None:
        if not ts.annotations or (declared := ts.annotations.get(DURATION)) is None:
            return None
        try:
            return seconds_in(declared)
        except ValueError as error:
            self._log.warn(DURATION, f"The annotation duration={declared!r} {error}.")
            return None

    def too_short(self, ts: TaskState, workers: set[WorkerState]) -> list[set[WorkerState]]:
        """The workers of each section where it may not start, if it is to have one of these."""
        if (duration := self.declared_by(ts)) is None:
            return []
        sections, members, now = self._sections.by_id, self._roster.in_section, self._clock()
        left = {
            name: math.inf if name == STOCK_WORKERS else sections[name].time_left(now)
            for name, its_own in members.items()
            if not its_own.isdisjoint(workers)
        }
        fits = any(seconds >= duration for seconds in left.values())
        expected = not fits and self._expects_a_section_for(duration, now)
        chosen = sections_for(duration, left, expected)
        if left and not fits:
            outcome = "waits for a new one" if expected else "runs where the most time is left"
            self._log.warn(
                f"too long, {outcome}",
                f"Task {ts.key!r} declares {format_duration(duration)}, and no section has more "
                f"than {format_duration(max(left.values()))} left. It {outcome}, as do others "
                "like it. Ask for longer jobs, or save progress with elastic_mpi.checkpoint().",
            )
        return [members[name] for name in left.keys() - chosen]

    def _expects_a_section_for(self, duration: float, now: float) -> bool:
        known = self._sections.by_id.values()
        if any(s.state is SectionState.STARTING and s.time_left(now) >= duration for s in known):
            return True
        # More sections are no help if even a new one is too short.
        fits_a_new_one = any(s.time_left(s.joined_at) >= duration for s in known)
        return fits_a_new_one and self._sections.expects_more
