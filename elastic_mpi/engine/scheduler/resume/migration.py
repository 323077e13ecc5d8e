"""Gives the results of state folder format 2 today's fingerprints, as their tasks come.

That format left Dask's token in the fingerprints of more tasks. A fingerprint can only be computed
from its task, so these results cannot be migrated when the folder is opened.
"""

from __future__ import annotations

from collections.abc import Iterable

from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.resume.origins import Origins, inputs_first
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.store.results.kept import Label


def is_of_format_2(label: Label) -> bool:
    return label.kind == "result" and "basis" in label.meta and "call" not in label.meta


class Migration:
    def __init__(self, state: PoolState, index: CopyIndex, origins: Origins) -> None:
        self._state = state
        self._index = index
        self._origins = origins
        self._old: dict[TaskRecord, str | None] = {}
        state.events.task_forgotten.subscribe(self._forget)

    def _forget(self, task: TaskRecord) -> None:
        self._old.pop(task, None)

    def migrate(self, tasks: Iterable[TaskRecord]) -> None:
        for task in tasks:
            old = self._old_fingerprint(task)
            copies = list(self._index.with_fingerprint(old)) if old else []
            new = self._origins.foresee(task) if copies else None
            for copy in copies if new and new != old else ():
                self._index.withdraw(copy)
                self._state.store.set_fingerprint(copy, new)
                self._index.offer(copy, dropped_by=None)

    def _old_fingerprint(self, wanted: TaskRecord) -> str | None:
        tasks = self._state.tasks

        def known(ts: TaskState) -> str | None:
            return self._old[tasks[ts]]

        for ts in inputs_first(wanted.ts, lambda ts: tasks[ts] in self._old):
            if ts.run_spec is None:
                self._old[tasks[ts]] = self._origins.foresee(tasks[ts])
            else:
                self._old[tasks[ts]] = self._origins.fingerprints.of(ts, known, as_in_format_2=True)
        return self._old[wanted]
