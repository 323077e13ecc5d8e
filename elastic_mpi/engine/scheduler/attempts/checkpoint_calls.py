"""Answers a worker's calls about checkpoints, if they come from the attempt that counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed.protocol import Serialized

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.consistency import Consistency
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.state.pool import PoolState


class CheckpointCalls:
    def __init__(
        self,
        state: PoolState,
        origins: Origins,
        results: Results,
        taken_items: TakenItems,
        consistency: Consistency,
        failures: Failures,
    ) -> None:
        self._state = state
        self._origins = origins
        self._checkpoints = results.checkpoints
        self._taken_items = taken_items
        self._consistency = consistency
        self._failures = failures

    def reserve(self, key: Key, run_id: int, size: int) -> dict[str, Any] | None:
        assignment = self._state.assignments.current(key, run_id)
        return self._checkpoints.reserve(assignment, size) if assignment else None

    async def put(
        self,
        key: Key,
        run_id: int,
        sources: Mapping[str, Sequence[str]],
        report: wire.TaskReport,
        durably: bool,
        state: Serialized | None = None,
        file: str | None = None,
    ) -> None:
        assignment = self._state.assignments.current(key, run_id)
        if assignment is None:
            return
        task = assignment.task
        self._origins.on_sources(assignment.worker, sources)
        origin = self._origins.after_running(assignment, report)
        if durably:
            self._consistency.mark_irreversible(task)
        self._consistency.note_checkpoint_inputs(task, dict(report.get("inputs", ())))
        if self._checkpoints.put(task, origin, state, file):
            self._taken_items.settle(task)
            self._failures.on_checkpoint(assignment)
            if durably:
                await self._state.store.flush()

    def find(self, key: Key) -> tuple[str, int, str] | None:
        task = self._state.tasks.get(key)
        return self._checkpoints.file_of(task) if task and task.assignment else None

    async def get(self, key: Key) -> Serialized | None:
        task = self._state.tasks.get(key)
        return await self._checkpoints.read(task) if task and task.assignment else None
