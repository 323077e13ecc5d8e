"""Makes the message that sends a task to its worker, with the options under which it is to run."""

from __future__ import annotations

from typing import Any, cast

from distributed.core import error_message
from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.packing import MAX_DIGESTED_BYTES, is_coroutine, pack_task
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.results.replicas import run_ids_of
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.state.annotations import check_width
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord
from elastic_mpi.errors import ElasticMPIError


class Unsendable(Exception):
    """A task cannot be run, as when it has an annotation that makes no sense. See the cause."""

    def for_dask(self, ts: TaskState) -> dict[str, Any]:
        """Return the arguments of the task's transition to "erred"."""
        assert self.__cause__ is not None
        message = cast(dict[str, Any], error_message(self.__cause__))
        fields = ("exception", "traceback", "exception_text", "traceback_text")
        return {"cause": ts.key, **{name: message[name] for name in fields}}


class Dispatch:
    def __init__(
        self,
        state: PoolState,
        origins: Origins,
        results: Results,
        placement: Placement,
        snapshots: Snapshots,
    ) -> None:
        self._state = state
        self._origins = origins
        self._results = results
        self._placement = placement
        self._snapshots = snapshots
        # To note what a result depends on costs calls to shared disks, so only reuse pays that.
        self._is_resumable = state.settings.keep and state.settings.reuses
        # An attempt keeps its id under the next coordinator, so the ids of two must differ.
        self._first_run_id = (state.predecessor.generation if state.predecessor else 0) << 36

    def assign(self, task: TaskRecord, stock: wire.Message, *, was_sent: bool) -> wire.Message:
        """Record that a task has a worker, and return what to send in place of Dask's message."""
        ts = task.ts
        assert ts.processing_on is not None
        worker = self._state.workers[ts.processing_on]
        orphan = task.orphan
        ts.run_id = stock["run_id"] = (
            orphan.run_id if orphan else self._first_run_id + stock["run_id"]
        )
        assignment = self._state.assignments.add(task, worker, self._placement.choice.kind_of(task))
        rank_group = self._placement.reservations.bind(assignment)
        self._state.events.task_assigned(assignment)
        try:
            check_width(ts)
            code = self._snapshots.send_ahead(task, worker) if worker.supervisor else None
        except (ValueError, ElasticMPIError) as error:
            raise Unsendable from error
        if orphan:
            self._state.assignments.mark_running(assignment, assignment.sent_at - orphan.started_at)
        if orphan or not worker.supervisor:  # Neither will say that it begins.
            self._results.on_task_begun(assignment)
        if not worker.supervisor:
            return stock
        packed = self._pack(assignment)
        options = self._options(task, code, rank_group, was_sent=was_sent)
        return wire.compute(stock, packed, options)

    def _pack(self, assignment: Assignment) -> Any:
        task = assignment.task
        assert task.ts.run_spec is not None
        try:
            packed = pack_task(task.ts.run_spec)
        except Exception as error:
            error.add_note(f"The coordinator cannot pickle {task.key!r}, to send it to a worker.")
            raise Unsendable from error
        assignment.sent_bytes = packed.size
        if self._is_resumable and packed.rest.size <= MAX_DIGESTED_BYTES:
            assignment.input_origin = self._origins.before_running(task)
        return packed.for_message()

    def _options(
        self,
        task: TaskRecord,
        code: str | None,
        rank_group: dict[str, Any] | None,
        *,
        was_sent: bool,
    ) -> wire.RunOptions:
        results = self._results
        cost = results.tracker.recompute_cost(task)
        assert task.ts.run_spec is not None
        return wire.RunOptions(
            is_coro=is_coroutine(task.ts.run_spec),
            alone=task.steering.alone,
            has_checkpoint=results.checkpoints.exists_for(task),
            cost=cost and tuple(cost),
            code=code,
            was_sent_before=was_sent,
            needs_checksum=results.tracker.needs_checksum(task),
            input_run_ids=run_ids_of(task.ts.dependencies),
            is_final=not task.ts.dependents,
            local_paths=results.receiver.local_paths_in_inputs(task),
            is_observed=self._is_resumable,
            graph_id=task.graph_id,
            rank_group=rank_group,
        )
