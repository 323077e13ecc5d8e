"""Answers the commands that people give a running pool, and tells them when it is stuck.

`task_search.py` finds tasks for `tasks` and `explain`, and `task_rows.py` shows each. `waits.py`
puts into words the reason that a task's record gives for its wait. `cancelling.py` carries out
`cancel`. `stall_watch.py` looks for what keeps a run from going on. `backlog.py` tells the fleet
what the tasks need, and `metrics.py` serves Prometheus. Nothing here changes a record.
"""

from __future__ import annotations

from elastic_mpi.core.progress.present import Present
from elastic_mpi.engine.scheduler.attempts import Attempts
from elastic_mpi.engine.scheduler.commands.cancelling import Cancelling
from elastic_mpi.engine.scheduler.commands.stall_watch import StallWatch
from elastic_mpi.engine.scheduler.commands.task_rows import TaskRows
from elastic_mpi.engine.scheduler.commands.task_search import TaskSearch
from elastic_mpi.engine.scheduler.commands.waits import Waits
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.workers import Workers


class Commands:
    def __init__(
        self, state: PoolState, placement: Placement, workers: Workers, attempts: Attempts
    ) -> None:
        self._state = state
        self._attempts = attempts
        waits = Waits(state, placement.rank_candidates)
        self.rows = TaskRows(state, attempts.failures, waits)
        self.search = TaskSearch(state, self.rows)
        self.cancelling = Cancelling(state, attempts, workers.replacements, self.rows)
        reporters = (
            workers.reachability.stalls,
            workers.pauses.stalls,
            attempts.killer.stalls,
            placement.rank_candidates.stalls,
        )
        self._stall_watch = StallWatch(state, attempts, waits, reporters)
        state.slow_jobs.add(self._stall_watch.tick)

    def present(self) -> Present:
        """Return what `status` shows beyond the journal."""
        oldest = next(map(self.rows.row, self.rows.running()), None)
        return Present(
            self._stall_watch.standing,
            self._attempts.forecasts.rate(),
            self._attempts.forecasts.time_left(),
            oldest,
            len(self._state.abandoned),
            bans=self._attempts.failures.bans(),
        )
