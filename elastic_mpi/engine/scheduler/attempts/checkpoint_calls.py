"""Answers a worker's calls about checkpoints, if they are of the attempt that counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed.protocol import Serialized

from elastic_mpi.engine.scheduler.attempts.consistency import Consistency
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.engine.wire import TaskReport


class CheckpointCalls:
    def __init__(
        self,
        roster: Roster,
        assignments: Assignments,
        checkpoints: Checkpoints,
        origins: Origins,
        failures: Failures,
        consistency: Consistency,
        taken: TakenItems,
    ) -> None:
        self._roster, self._assignments, self._consistency = roster, assignments, consistency
        self._checkpoints, self._origins, self._failures = checkpoints, origins, failures
        self._taken = taken

    def reserve(self, key: Key, run_id: int, size: int) -> dict[str, Any] | None:
        assignment = self._assignments.current(key, run_id)
        if assignment is None:
            return None
        return self._checkpoints.reserve(assignment.ts, assignment.ws, size)

    async def put(
        self,
        key: Key,
        run_id: int,
        sources: Mapping[str, Sequence[str]],
        notes: TaskReport,
        durably: bool,
        state: Serialized | None = None,
        file: str | None = None,
    ) -> None:
        if (assignment := self._assignments.current(key, run_id)) is None:
            return
        ts, ws, origins = assignment.ts, assignment.ws, self._origins
        origins.loaded(ws, sources)
        section = self._roster.group_of(ws)
        origin = origins.after_running(ts, assignment.origin, ws, section, notes)
        if durably:
            self._consistency.cannot_be_undone(ts)
        self._consistency.checkpoint_is_from(ts, dict(notes.get("inputs", ())))
        if self._checkpoints.put(ts, origin, state, file):
            self._taken.are_dealt_with(ts)
            self._failures.checkpointed(assignment, self._roster.place_of(ws))
            if durably:
                await self._checkpoints.flush()

    def find(self, key: Key) -> tuple[str, int, str] | None:
        assignment = self._assignments.by_key.get(key)
        return self._checkpoints.file_of(assignment.ts) if assignment else None

    async def get(self, key: Key) -> Serialized | None:
        assignment = self._assignments.by_key.get(key)
        return await self._checkpoints.get(assignment.ts) if assignment else None
