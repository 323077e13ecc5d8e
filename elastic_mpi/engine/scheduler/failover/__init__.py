"""Carries a run from one coordinator to the next.

A coordinator prepares for its own end. It notes who is in the pool and what runs
(`successor_notes.py`), stores its plugins (`plugins.py`), and tells each client which graphs to
remember (`graph_acks.py`).

Its successor reads those notes (`predecessor_notes.py`), and `roll_call.py` waits for those whom
they name. Workers bring their values and attempts (`recovered.py`), and clients replay their graphs
(`replays.py`). `recovery.py` then lifts the hold on the replayed tasks, and `reconciler.py` gives
each its value, its attempt or its error. `interruptions.py` accounts for what nobody has claimed.
`lost_state.py` makes an error of using what is not carried over.

A coordinator that leaves in good order hangs up as a killed one does, so there is one path for
both. An *orphan* is an attempt that a worker has brought from the last coordinator, until a task
claims it.
"""

from __future__ import annotations

from elastic_mpi.engine.scheduler.attempts import Attempts
from elastic_mpi.engine.scheduler.clients import Clients
from elastic_mpi.engine.scheduler.failover.graph_acks import GraphAcks
from elastic_mpi.engine.scheduler.failover.interruptions import Interruptions
from elastic_mpi.engine.scheduler.failover.lost_state import LostState
from elastic_mpi.engine.scheduler.failover.plugins import PluginHandover
from elastic_mpi.engine.scheduler.failover.predecessor_notes import PredecessorNotes
from elastic_mpi.engine.scheduler.failover.reconciler import Reconciler
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.failover.recovery import Recovery
from elastic_mpi.engine.scheduler.failover.replays import Replays
from elastic_mpi.engine.scheduler.failover.successor_notes import SuccessorNotes
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.shuffle import Shuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.workers import Workers


class Failover:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        results: Results,
        shuffles: Shuffles,
        clients: Clients,
        workers: Workers,
        attempts: Attempts,
    ) -> None:
        earlier = PredecessorNotes(state)
        self.notes = SuccessorNotes(state, earlier, clients.links, attempts.failures)
        self.plugins = PluginHandover(state, workers.nanny_plugins)
        LostState(state, earlier, clients.links)
        self.graph_acks = GraphAcks(state, clients.links, results.tracker)
        self.replays = Replays(state, resume.index, clients, self.graph_acks)
        self.recovered = RecoveredWork(state, attempts.killer)
        self.reconciler = Reconciler(
            state, resume, results, shuffles.files, attempts.killer, self.replays, self.recovered
        )
        interruptions = Interruptions(state, attempts, earlier, self.recovered, self.reconciler)
        self.recovery = Recovery(
            state, resume, clients, earlier, self.replays, self.reconciler, interruptions
        )

        state.jobs.add(self.recovery.tick)
        state.jobs.add(self.recovered.tick)
        state.jobs.add(interruptions.record)
        state.jobs.add(self.notes.tick)
        state.slow_jobs.add(lambda: self.graph_acks.tick(self.replays.by_client))
        state.slow_jobs.add(self.notes.note_members)
