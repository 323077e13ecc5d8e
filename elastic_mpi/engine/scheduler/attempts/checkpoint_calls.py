"""Answers a worker's calls about checkpoints. Any but the attempt that counts gets None."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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

    def reserve(self, key: Key, run_id: int, size: int) -> wire.CheckpointReply | None:
        assignment = self._state.assignments.current(key, run_id)
        return self._checkpoints.reserve(assignment, size) if assignment else None

    async def put(
        self,
        key: Key,
        run_id: int,
        sources: Mapping[str, Sequence[str]],
        report: wire.TaskReport,
        irreversible: bool,
        state: Serialized | None = None,
        file: str = "",
        is_disk_full: bool = False,
    ) -> wire.CheckpointReply | None:
        assignment = self._state.assignments.current(key, run_id)
        if assignment is None:
            return None
        task = assignment.task
        if is_disk_full:
            return self._checkpoints.on_disk_full(task, file)
        self._origins.on_sources(assignment.worker, sources)
        origin = self._origins.after_running(assignment, report)
        if irreversible:
            self._consistency.mark_irreversible(task)
        if refusal := self._checkpoints.put(task, origin, state, file):
            return refusal
        self._consistency.note_checkpoint_inputs(task, dict(report.get("inputs", ())))
        self._taken_items.settle(task)
        self._failures.on_checkpoint(assignment)
        return await self._checkpoints.wait_until_safe(task)

    async def get(self, key: Key, run_id: int, as_file: bool) -> wire.CheckpointReply | None:
        assignment = self._state.assignments.current(key, run_id)
        return await self._checkpoints.get(assignment.task, as_file=as_file) if assignment else None
