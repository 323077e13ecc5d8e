"""Finds the tasks of a shuffle in a graph. All of a shuffle's transfers lead to its barrier."""

from __future__ import annotations

from collections.abc import Iterable

from dask._task_spec import Alias
from distributed.scheduler import TaskState
from distributed.shuffle._core import id_from_key


def is_barrier(ts: TaskState) -> bool:
    return id_from_key(ts.key) is not None


def can_keep(ts: TaskState) -> bool:
    """Return whether a copy could stand in for a task's result.

    It could not for an actor, nor for a P2P transfer or barrier, whose rows stay on the workers.
    """
    return not ts.actor and barrier_behind(ts) is None


def barrier_behind(ts: TaskState) -> TaskState | None:
    """Return the task itself if it is a barrier, and its shuffle's barrier if it is a transfer."""
    if is_barrier(ts):
        return ts
    # A transfer has one dependent. Looking at a few spares the walk for a widely used input.
    for dts in ts.dependents if len(ts.dependents) <= 4 else ():
        is_next = is_barrier(dts) or isinstance(dts.run_spec, Alias)
        if is_next and (barrier := barrier_behind(dts)):
            return barrier
    return None


def transfers_of(barrier: TaskState) -> list[TaskState]:
    """List a shuffle's transfers, with the aliases behind which Dask puts those that it fuses."""
    found = list(barrier.dependencies)
    for ts in found:
        if isinstance(ts.run_spec, Alias):
            found += ts.dependencies
    return found


def with_aliases(transfers: Iterable[TaskState]) -> list[TaskState]:
    """List these transfers, and the aliases through which their barrier gets their results."""
    found = list(transfers)
    for ts in found:
        found += [dts for dts in ts.dependents if isinstance(dts.run_spec, Alias)]
    return found
