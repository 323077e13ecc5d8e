"""Finds the sections that have too little time left for a task that declares its duration."""

from __future__ import annotations

import math

from distributed.scheduler import WorkerState

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.placement.pacing import sections_for
from elastic_mpi.core.pool.sections import SectionState
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import STOCK_WORKERS, TaskRecord
from elastic_mpi.engine.scheduler.state.sections import Sections


def too_short(
    state: PoolState, task: TaskRecord, workers: set[WorkerState]
) -> list[set[WorkerState]]:
    """Return the workers of each section where a task that is for these workers may not start."""
    duration = state.limits.declared_duration(task)
    if duration is None:
        return []
    now = state.clock()
    members = state.workers.in_section
    left = {
        name: math.inf if name == STOCK_WORKERS else state.sections.by_id[name].time_left(now)
        for name, its_own in members.items()
        if not its_own.isdisjoint(workers)
    }
    fits = any(seconds >= duration for seconds in left.values())
    is_expected = not fits and _expects_a_section(state.sections, duration, now)
    if left and not fits:
        outcome = "waits for a new one" if is_expected else "runs where the most time is left"
        state.log.warn(
            f"too long, {outcome}",
            f"Task {task.key!r} declares {format_duration(duration)}, and no section has more "
            f"than {format_duration(max(left.values()))} left. It {outcome}, as do others "
            "like it. Ask for longer jobs, or save progress with elastic_mpi.checkpoint().",
        )
    return [members[name] for name in left.keys() - sections_for(duration, left, is_expected)]


def _expects_a_section(sections: Sections, duration: float, now: float) -> bool:
    known = sections.by_id.values()
    if any(s.state is SectionState.STARTING and s.time_left(now) >= duration for s in known):
        return True
    # More sections are no help if even a new one is too short.
    fits_a_new_one = any(s.time_left(s.joined_at) >= duration for s in known)
    return fits_a_new_one and sections.expects_more
