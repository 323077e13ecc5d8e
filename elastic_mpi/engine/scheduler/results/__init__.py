"""Keeps copies of results, so that the loss of a worker loses no finished work.

`core/results/ledger.py` decides which results are worth a copy, and for how long each is needed.
`tracker.py` tells it what Dask does. Most copies arrive with their task's outcome (`receiver.py`,
`space.py`). For the others `copier.py` carries out the ledger's plans, by a fetch to the disk
(`fetches.py`) or a mirror in another section (`mirrors.py`, `memory_manager.py`). Those of
quick results wait in `deferred.py` for their turn. `room.py` decides what gives way at the limit,
which follows what `disk_watch.py` finds. `last_copies.py` sees them through when a client leaves.

`keeper.py` owns the copies. When a result's last worker goes, the keeper stands in as its holder,
and `reads.py` serves it. `adoption.py` is the one way by which a task takes a copy that it has not
made, and `losses.py` deals with a copy that turns out to be unusable. `replicas.py` sees that no
worker counts as a holder for an older value.

The rest are special values: `checkpoints.py`, `checksums.py` (with `repeatable.py`), inputs that
a task may have changed (`used_inputs.py`), and scattered data (`scattering.py`,
`irreplaceable.py`).
"""

from __future__ import annotations

from elastic_mpi.engine.scheduler.results.adoption import Adoption
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.deferred import DeferredCopies
from elastic_mpi.engine.scheduler.results.disk_watch import DiskWatch
from elastic_mpi.engine.scheduler.results.fetches import Fetches
from elastic_mpi.engine.scheduler.results.irreplaceable import Irreplaceable
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.last_copies import LastCopies
from elastic_mpi.engine.scheduler.results.losses import Losses
from elastic_mpi.engine.scheduler.results.mirrors import Mirrors
from elastic_mpi.engine.scheduler.results.reads import Reads
from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.results.replicas import Replicas
from elastic_mpi.engine.scheduler.results.scattering import Scattering
from elastic_mpi.engine.scheduler.results.space import SpaceReservations
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.results.used_inputs import UsedInputs
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment


class Results:
    def __init__(self, state: PoolState, resume: Resume) -> None:
        self.keeper = keeper = Keeper(state, resume)
        space = SpaceReservations(state)
        self.receiver = CopyReceiver(state, keeper, space)
        self.replicas = Replicas(state)
        self.mirrors = Mirrors(state, keeper.ledger)
        deferred = DeferredCopies(keeper.ledger)
        fetches = Fetches(state, keeper.ledger, self.receiver, deferred)
        self.copier = Copier(state, keeper, fetches, self.mirrors, deferred)
        self.last_copies = LastCopies(state, resume, keeper, self.copier)
        self.reads = Reads(state, keeper)
        self.checkpoints = Checkpoints(state, resume, keeper.room, space)
        self.checksums = Checksums(state, resume, keeper)
        self.used_inputs = UsedInputs(state, self.receiver)
        self.tracker = ResultTracker(
            state, resume, keeper, self.receiver, self.mirrors, self.copier, self.checksums
        )
        self.adoption = Adoption(
            state, resume, keeper, self.copier, self.checkpoints, self.checksums
        )
        self.losses = Losses(state, resume, keeper, self.copier)
        self.irreplaceable = Irreplaceable(state, keeper, self.tracker, self.adoption)
        self.scattering = Scattering(
            state, resume, keeper, self.copier, self.tracker, self.irreplaceable
        )
        state.scheduler.handlers.update(
            get_data=self.reads.serve_stock_worker,
            read_copies=self.reads.serve_own_worker,
            copy_is_unusable=self.reads.on_unusable,
            reserve_result=self.receiver.reserve,
            results_inspected=self.tracker.on_inspected,
        )
        state.scheduler.stream_handlers["add-keys"] = self.replicas.on_fetched
        state.jobs.add(DiskWatch(state).tick)
        state.jobs.add(space.tick)
        state.jobs.add(self.mirrors.tick)
        state.jobs.add(self.copier.tick)
        state.jobs.add(self.last_copies.tick)
        state.slow_jobs.add(self.checksums.tick)
        state.slow_jobs.add(self.irreplaceable.tick)

    def on_task_begun(self, assignment: Assignment) -> None:
        self.tracker.on_task_begun(assignment.task)
        self.used_inputs.on_task_begun(assignment)
