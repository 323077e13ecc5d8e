"""Runs the shuffles and rechunks that Dask would run through its P2P.

P2P keeps a shuffle's rows on the workers, so it starts again whenever one of them leaves. With
`files.py` the workers write their shards to the state folder instead, and a loss costs only the
tasks that were running. Shards that get no room there stay with their worker, and its loss also
costs the inputs that they came from. A shuffle falls back to P2P if a worker cannot use the folder,
or if a stock worker takes part. It is P2P from the start if Dask's `distributed.p2p.storage.disk`
is off. `p2p.py` adapts Dask's own plugin to a pool whose workers drain.
"""

from __future__ import annotations

from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.shuffle.files import FileShuffles
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment


class Shuffles:
    def __init__(self, state: PoolState, results: Results) -> None:
        self.p2p: PoolShuffles = state.scheduler.extensions["shuffle"]
        self.files = FileShuffles(state, results, self.p2p)
        state.scheduler.handlers.update(
            open_shuffle=self.files.open,
            reserve_shards=self.files.reserve,
            shards_in_trouble=self.files.on_trouble,
            shards_met_full_disk=self.files.on_full_disk,
            blocks_lost=self.files.on_blocks_lost,
            ended_shuffles=self.files.ended,
            shuffle_get_or_create=self.files.get_or_create_p2p,
        )
        state.slow_jobs.add(self.files.tick)

    def on_task_raised(self, assignment: Assignment, error: str) -> None:
        """Start the task's shuffle again if the error is the shuffle's, and not the task's."""
        self.p2p.restart_if_excused(assignment.task.ts, error)
        if assignment.is_current:
            self.files.on_task_raised(assignment)
