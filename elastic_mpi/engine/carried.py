"""Carries arguments round Dask, where its signatures have no room for them.

Our code calls a method of Dask's, and that calls one of our overrides. What the first must tell
the last is carried round Dask here, and nowhere else.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

from distributed.scheduler import Scheduler, TaskState, WorkerState

from elastic_mpi.engine.compat.patches import replaced

T = TypeVar("T")


@dataclass(slots=True)
class Carried(Generic[T]):
    """This has a value for the length of one call, which must not await."""

    value: T

    def set_to(self, value: T) -> contextlib.AbstractContextManager[None]:
        return replaced(self, "value", value)


# These are read by Dask itself, from its own state.


def memory_limit(ws: WorkerState, limit: int) -> contextlib.AbstractContextManager[None]:
    """Set the limit with which `_add_to_processing` compares a task's inputs."""
    return replaced(ws, "memory_limit", limit)


def outputs_on(barrier: TaskState, workers: set[str]) -> contextlib.AbstractContextManager[None]:
    """Choose the workers to which `_calculate_worker_for` pins a shuffle's outputs."""
    return replaced(barrier, "worker_restrictions", workers)


def nobody_has_room(scheduler: Scheduler) -> contextlib.AbstractContextManager[None]:
    """Hide the free threads from `_transition_waiting_queued`. A later turn fills them."""
    return replaced(scheduler, "idle_task_count", set())


@contextlib.contextmanager
def counted_as_running(running: set[WorkerState], ws: WorkerState) -> Iterator[None]:
    """Let `_add_to_processing` give a draining worker back the task that it still runs."""
    was_running = ws in running
    running.add(ws)
    try:
        yield
    finally:
        if not was_running:
            running.discard(ws)


# This has the client and the graph id, from `update_graph` to the steps in which Dask loads it.
loading: ContextVar[tuple[str, str]] = ContextVar("loading", default=("", ""))
