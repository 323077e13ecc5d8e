"""Chooses the worker for each task, and moves tasks that have not begun.

Dask places most tasks. `choice.py` takes over where its choice would be wrong or slow: for a task
that is held, has failed before, declares a duration (`durations.py`) or is one of many with
resources (`resources.py`), and in a large pool. A task that gets no worker waits in one of the
`lines.py`, under the shortage that keeps it there. `queueing.py` serves Dask's own queue, and sends
quick tasks ahead. `shuffle_outputs.py` gives each worker `stretches.py` of neighbouring outputs.

`rebalancing.py` picks tasks that would do better on another worker, and `retractions.py` takes them
back. A wide task needs several ranks at once: `rank_candidates.py` finds where it could run, and
`reservations.py` withholds those ranks and starts it.
"""

from __future__ import annotations

import functools

from distributed.scheduler import WorkerState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.lines import Lines
from elastic_mpi.engine.scheduler.placement.queueing import Queueing
from elastic_mpi.engine.scheduler.placement.rank_candidates import RankCandidates
from elastic_mpi.engine.scheduler.placement.rebalancing import Rebalancing
from elastic_mpi.engine.scheduler.placement.reservations import Reservations
from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.placement.shuffle_outputs import ShuffleOutputs
from elastic_mpi.engine.scheduler.shuffle import Shuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState


class Placement:
    def __init__(self, state: PoolState, shuffles: Shuffles) -> None:
        self._state = state
        self.lines = Lines(state)
        outputs = ShuffleOutputs(state, shuffles.files)
        self.choice = WorkerChoice(state, self.lines, outputs)
        self.retractions = Retractions(state, shuffles.p2p)
        self.queueing = Queueing(state, self.lines, self.choice, self.retractions, outputs)
        self.rebalancing = Rebalancing(state, self.choice, self.retractions)
        self.rank_candidates = RankCandidates(state, self.lines, self.choice)
        self.reservations = Reservations(state, self.lines, self.rank_candidates)

        state.scheduler.handlers["outputs_near"] = outputs.near
        state.scheduler.stream_handlers[wire.RETRACT_REPLY] = self.retractions.on_answer
        state.quick_jobs.add(self.retractions.tick)
        state.quick_jobs.add(self.queueing.retract_overtaken)
        state.quick_jobs.add(self.reservations.tick)
        state.quick_jobs.add(self.rebalancing.tick)
        state.slow_jobs.add(self.rebalancing.retract_too_long)
        state.slow_jobs.add(functools.partial(self.lines.place_all, "tick"))

    def review_load(self, ws: WorkerState) -> None:
        """Correct Dask's idea of whether a worker has room, just after Dask has formed it."""
        worker = self._state.workers[ws]
        if worker.has_left or worker.is_reserved or worker.is_filled_by_abandoned:
            self._state.scheduler.idle_task_count.discard(ws)
        self.choice.on_load_changed(worker)
