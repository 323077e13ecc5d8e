"""The one way by which a task takes a stored copy, or a value that it has not computed here.

The copy may be from an earlier run (`resume`), or from the last coordinator (`failover`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask.typing import Key
from distributed.scheduler import WorkerState

from elastic_mpi.core.resume.origins import Origin
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.tracker import inputs_with_users
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM
from elastic_mpi.engine.scheduler.state.barriers import is_barrier
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord
from elastic_mpi.engine.scheduler.state.scripts import Match
from elastic_mpi.store.results.copies import Copy

# Dask's transitions return the next ones to make, and messages for clients and for workers.
Transition = tuple[dict[Key, Any], dict[str, Any], dict[str, Any]]
FindCopy = Callable[[TaskRecord], Copy | None]


class Adoption:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        keeper: Keeper,
        copier: Copier,
        checkpoints: Checkpoints,
        checksums: Checksums,
    ) -> None:
        self._state = state
        self._resume = resume
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._copier = copier
        self._checkpoints = checkpoints
        self._checksums = checksums
        self.reused = 0
        state.events.match_accepted.subscribe(self._on_match_accepted)

    def adopt(self, task: TaskRecord, copy: Copy, origin: Origin | None = None) -> None:
        """Make a stored copy the task's result, checkpoint or checksum, as its label says."""
        origin = origin or self._resume.origins.read_label(task, copy.label)
        if copy.label.kind == "checkpoint" and self._checkpoints.exists_for(task):
            return
        self._resume.retention.give(task, copy)
        if copy.label.kind == "checkpoint":
            self._checkpoints.set(task, copy, origin)
        elif copy.label.kind == CHECKSUM:
            self._checksums.set(task, copy.label.meta[CHECKSUM], copy)
        else:
            self._enter(task, copy.label.meta["n"])
            self._resume.origins.set(task, origin)
            self._keeper.own(task, copy)
            self._checksums.set(task, copy.label.meta.get(CHECKSUM))
            self._checksums.store(task)

    def finish_without_running(
        self,
        task: TaskRecord,
        copy: Copy | None,
        holders: Sequence[WorkerRecord] = (),
        nbytes: int = 0,
    ) -> Transition:
        """Move a released task to memory, with a copy, or workers that hold its value, or both."""
        self._keeper.release(self._ledger.forgotten(task))
        if copy:
            self.adopt(task, copy, task.match.origin if task.match else None)
        else:
            self._enter(task, nbytes)
        transition = self._put_in_memory(task, [worker.ws for worker in holders])
        # A barrier's copy would free its receipts, which a loss of some shards needs again.
        if not copy and not is_barrier(task.ts):
            self._copier.protect(task, holders[0])
        return transition

    def trace_lineage(self, unkept: Iterable[TaskRecord], find_copy: FindCopy) -> None:
        """Have results that came without a copy rely on the nearest copies, as they did before."""
        entered = []
        for result in unkept:
            stack = [result]
            while stack:
                task = stack[-1]
                unknown = self._unknown_inputs(task)
                entered += unknown
                for each in unknown:
                    if copy := find_copy(each):
                        self.adopt(each, copy)
                    else:
                        self._enter(each, 0)
                        stack.append(each)
                if not unknown and stack.pop().ts.run_spec:
                    inputs = inputs_with_users(self._state, task)
                    self._ledger.finished(task, inputs, 0.0, task.ts.get_nbytes(), keepable=True)
        for task in entered:
            self._keeper.release(self._ledger.released(task))

    def _unknown_inputs(self, task: TaskRecord) -> list[TaskRecord]:
        released = self._state.tasks.of(d for d in task.ts.dependencies if d.state == "released")
        return [each for each in released if not self._ledger.is_needed(each)]

    def _on_match_accepted(self, task: TaskRecord, match: Match) -> None:
        if match.copy.label.kind != "result":
            self.adopt(task, *match)
            return
        # Dask lets go of the task's inputs as it releases it, and then finds that it is needed.
        task.match = match
        self._state.scheduler.transitions({task.key: "released"}, "reuse")
        task.match = None
        self.reused += not self._resume.index.is_offered(match.copy)

    def _enter(self, task: TaskRecord, nbytes: int) -> None:
        task.ts.set_nbytes(nbytes)
        task.ts.type = "kept"
        if task.ts.run_spec:
            self._ledger.finished(task, [], 0.0, nbytes, keepable=True)
        else:
            self._ledger.scattered(task, nbytes)

    def _put_in_memory(self, task: TaskRecord, holders: list[WorkerState]) -> Transition:
        scheduler = self._state.scheduler
        ts = task.ts
        if not holders:
            self._ledger.restored(task)
        first, *others = holders or [self._keeper.stand_in]
        ts.waiters = {dts for dts in ts.dependents if dts.state == "waiting"}
        next_steps: dict[Key, Any] = {}
        to_clients: dict[str, Any] = {}
        scheduler._add_to_memory(ts, first, next_steps, to_clients, b"", "kept")
        for ws in others:
            scheduler.add_replica(ts, ws)
        for dts in ts.dependencies:
            if dts.state == "released":  # Another task may just have asked for it to run.
                next_steps.pop(dts.key, None)
        return next_steps, to_clients, {}
