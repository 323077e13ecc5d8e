"""Arguments that must be set before a call, because Dask's signatures have no room for them.

Our code calls a method of Dask's, and that calls one of our overrides. What the first must tell
the last is carried round Dask here, and nowhere else.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState, WorkerState

from elastic_mpi.store.results.records import Frame

T = TypeVar("T")


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@dataclass(slots=True)
class Carried(Generic[T]):
    """Has a value for the length of one call, which must not await."""

    value: T

    def set_to(self, value: T) -> contextlib.AbstractContextManager[None]:
        return _replaced(self, "value", value)


class Scattered(NamedTuple):
    frames: Sequence[Frame]
    content: str  # their hash


class Graph(NamedTuple):
    client: str
    parent: TaskState | None  # the task that submits it
    has_actors: bool


class CarriedArguments:
    """Those of one scheduler."""

    def __init__(self) -> None:
        # `transitions` to `decide_worker_non_rootish`: where a task that is moved should go.
        self.destinations = Carried[Mapping[Key, WorkerState]]({})
        # `transitions` to `decide_worker_rootish_queuing_enabled`: who gets the next in the queue.
        self.prefetcher = Carried[WorkerState | None](None)
        # `remove_client` to the release of each key: the client did not give it up.
        self.client_died = Carried(False)
        # `_create_taskstate_from_graph` to `_generate_taskstates`.
        self.graph = Carried(Graph("", None, has_actors=False))
        # `scatter` to `update_data`. It awaits, so this one is by key.
        self.scattered: dict[Key, Scattered] = {}

    @contextlib.contextmanager
    def scattering(self, data: Mapping[Key, Scattered]) -> Iterator[None]:
        self.scattered.update(data)
        try:
            yield
        finally:
            for key in data:
                self.scattered.pop(key, None)


# These are read by Dask itself, from its own state.


def memory_limit(ws: WorkerState, limit: int) -> contextlib.AbstractContextManager[None]:
    """For `_add_to_processing`, which compares a task's inputs with it."""
    return _replaced(ws, "memory_limit", limit)


def outputs_on(barrier: TaskState, workers: set[str]) -> contextlib.AbstractContextManager[None]:
    """For `_calculate_worker_for`, which pins a shuffle's outputs."""
    return _replaced(barrier, "worker_restrictions", workers)


def nobody_has_room(scheduler: Scheduler) -> contextlib.AbstractContextManager[None]:
    """For `_transition_waiting_queued`, which validates that. A later turn fills the room."""
    return _replaced(scheduler, "idle_task_count", set())


@contextlib.contextmanager
def counted_as_running(running: set[WorkerState], ws: WorkerState) -> Iterator[None]:
    """For `_add_to_processing`, which validates that. A worker that drains still has its tasks."""
    was_running = ws in running
    running.add(ws)
    try:
        yield
    finally:
        if not was_running:
            running.discard(ws)


# `update_graph`, which awaits, to the steps in which Dask loads it: the client and the graph_id.
loading: ContextVar[tuple[str, str]] = ContextVar("loading", default=("", ""))

# In a worker, `dumps` to our log filter: the caller reports a failure itself.
dask_log_muted: ContextVar[bool] = ContextVar("dask_log_muted", default=False)
