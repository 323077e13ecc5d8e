"""Sends a task to the worker that was chosen for it, with the terms on which it is to run."""

from __future__ import annotations

from typing import Any

from distributed.core import error_message
from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.packing import MAX_DIGESTED_BYTES, is_coroutine, pack_task
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.wide_tasks import WideTasks, check_width
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.errors import ElasticMPIError


class Unsendable(Exception):
    """A task cannot be run, as when it has an annotation that makes no sense. See the cause."""

    def for_dask(self, ts: TaskState) -> dict[str, Any]:
        """The arguments of its transition to "erred"."""
        assert self.__cause__ is not None
        message = error_message(self.__cause__)
        fields = ("exception", "traceback", "exception_text", "traceback_text")
        return {"cause": ts.key, **{name: message[name] for name in fields}}  # type: ignore[literal-required]


class Dispatch:
    def __init__(
        self,
        roster: Roster,
        assignments: Assignments,
        placement: WorkerChoice,
        wide: WideTasks,
        results: ResultTracker,
        checkpoints: Checkpoints,
        origins: Origins | None,
        graph_ids: GraphIds,
        survivors: RecoveredWork,
        snapshots: Snapshots,
        generation: int,
    ) -> None:
        """Without `origins` nothing is kept, and nothing need be known of how it was made."""
        self._roster, self._assignments, self._placement = roster, assignments, placement
        self._results, self._checkpoints, self._origins = results, checkpoints, origins
        self._graph_ids, self._survivors, self._wide = graph_ids, survivors, wide
        self._snapshots = snapshots
        # An attempt keeps its id under the next coordinator, so those of two must differ.
        self._first_id = generation << 36

    def assign(self, ts: TaskState, stock: wire.Message, *, was_sent_before: bool) -> wire.Message:
        """Returns what to send in place of Dask's own message."""
        ws = ts.processing_on
        assert ws is not None and ts.run_spec is not None
        orphan = self._survivors.adopt(ts, ws)
        ts.run_id = stock["run_id"] = orphan.run_id if orphan else self._first_id + stock["run_id"]
        assignment = self._assignments.add(ts, ws, self._placement.kind_of(ts))
        if team := self._wide.starting.get(ts):
            team.run_id = assignment.id
        try:
            check_width(ts)
            code = self._snapshots.send_ahead_of(ts, ws) if self._roster.has_rank(ws) else None
        except (ValueError, ElasticMPIError) as error:
            raise Unsendable from error
        if orphan:
            self._assignments.start(assignment, assignment.sent_at - orphan.started_at)
            self._results.began(ts)
        if ws not in self._roster.supervised:
            self._results.began(ts)  # it will not say when
            return stock
        try:
            packed = pack_task(ts.run_spec, with_buffers=True)
        except Exception as error:
            error.add_note(f"The coordinator cannot pickle {ts.key!r}, to send it to a worker.")
            raise Unsendable from error
        assignment.size = packed.size
        if self._origins and packed.rest.size <= MAX_DIGESTED_BYTES:
            assignment.origin = self._checkpoints.continued(ts, self._origins.before_running(ts))
        stakes = self._results.stakes(ts)
        terms = wire.RunOptions(
            is_coro=is_coroutine(ts.run_spec),
            alone=self._placement.runs_alone(ts),
            has_checkpoint=self._checkpoints.exists_for(ts),
            stakes=stakes and tuple(stakes),
            room=self._results.room,
            code=code,
            was_sent_before=was_sent_before,
            needs_checksum=self._results.needs_checksum(ts),
            is_final=not ts.dependents,
            local_paths=self._results.local_paths_of(ts.dependencies),
            vouch=self._origins is not None,
            graph_id=self._graph_ids.of(ts),
            team=team.for_the_worker() if team else None,
        )
        return wire.compute(stock, packed.for_message(), terms)
