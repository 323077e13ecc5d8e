"""Sends a task to the worker that was chosen for it, with the terms on which it is to run."""

from __future__ import annotations

from distributed.scheduler import TaskState

from elastic_mpi.core.keeping import Stakes
from elastic_mpi.engine import wire
from elastic_mpi.engine.keeping.checkpoints import Checkpoints
from elastic_mpi.engine.keeping.results import Results
from elastic_mpi.engine.packing import is_coroutine, pack_task
from elastic_mpi.engine.scheduler.assignments import Assignments
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.roster import Roster


class Dispatch:
    def __init__(
        self,
        roster: Roster,
        assignments: Assignments,
        placement: Placement,
        results: Results,
        checkpoints: Checkpoints,
    ) -> None:
        self._roster, self._assignments, self._placement = roster, assignments, placement
        self._results, self._checkpoints = results, checkpoints

    def assign(self, ts: TaskState, stock: wire.Message) -> wire.Message:
        """Returns what to send in place of Dask's own message."""
        ws = ts.processing_on
        assert ws is not None and ts.run_spec is not None
        assignment = self._assignments.add(ts, ws, self._placement.kind_of(ts))
        if ws not in self._roster.supervised:
            self._results.began(ts)  # it will not say when
            return stock
        packed = pack_task(ts.run_spec)
        assignment.fingerprint = self._results.fingerprint(ts, packed.digest())
        stakes = self._results.stakes(ts)
        _, frees, multiple, speed = stakes or Stakes(0.0)
        keeping = frees, multiple, speed, self._results.room
        terms = wire.Terms(
            is_coro=is_coroutine(ts.run_spec),
            cost=stakes.cost if stakes else None,
            alone=self._placement.runs_alone(ts),
            has_checkpoint=self._checkpoints.exists_for(ts, assignment.fingerprint),
            keeping=keeping if self._roster.writes_copies(ws) else None,
        )
        return wire.compute(stock, packed.for_message(), terms)
