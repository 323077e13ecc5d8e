"""Hooks through which a subject hears of an event without being known to its source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.records import (
    Assignment,
    TaskRecord,
    Withhold,
    WorkerRecord,
)
from elastic_mpi.engine.scheduler.state.scripts import Match
from elastic_mpi.runtime.periodic import ErrorReporter

P = ParamSpec("P")


class Hook(Generic[P]):
    """Calls its handlers in the order in which they subscribed, which is lower subjects first."""

    def __init__(self) -> None:
        self._handlers: list[Callable[P, object]] = []

    def subscribe(self, handler: Callable[P, object]) -> None:
        self._handlers.append(handler)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for handler in self._handlers:
            handler(*args, **kwargs)


class IsolatingHook(Hook[P]):
    """Reports a handler that raises and calls the others, so that the event still takes place."""

    def __init__(self) -> None:
        super().__init__()
        self._errors = ErrorReporter()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for handler in self._handlers:
            with self._errors.catching(handler):
                handler(*args, **kwargs)


class Events:
    def __init__(self) -> None:
        # Dask is about to look at the task's inputs, and then to place it.
        self.task_will_run = Hook[[TaskRecord]]()
        # The task's last hold has been lifted.
        self.task_unheld = Hook[[TaskRecord]]()
        # The task has a worker, and its message is about to be made.
        self.task_assigned = Hook[[Assignment]]()
        # Dask is about to forget the task, and its record goes with it.
        self.task_forgotten = Hook[[TaskRecord]]()
        # A copy from an earlier run is valid for the task.
        self.match_accepted = Hook[[TaskRecord, Match]]()

        # The worker has a record, and no task yet.
        self.worker_joined = IsolatingHook[[WorkerRecord]]()
        # The worker has come from the last coordinator. This follows `worker_joined`.
        self.worker_rejoined = IsolatingHook[[WorkerRecord, wire.Holdings]]()
        self.worker_withheld = Hook[[WorkerRecord, Withhold]]()
        self.worker_restored = Hook[[WorkerRecord, Withhold]]()
        # Dask is about to requeue the worker's tasks. The flag is whether its leaving was expected.
        self.worker_leaving = IsolatingHook[[WorkerRecord, bool]]()
        # Dask has requeued its tasks and forgotten it.
        self.worker_left = IsolatingHook[[WorkerRecord]]()
