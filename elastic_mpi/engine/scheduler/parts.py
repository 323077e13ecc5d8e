"""Makes the scheduler's subjects, each from those below it."""

from __future__ import annotations

from distributed import Scheduler

from elastic_mpi.engine.scheduler.attempts import Attempts
from elastic_mpi.engine.scheduler.clients import Clients
from elastic_mpi.engine.scheduler.commands import Commands
from elastic_mpi.engine.scheduler.failover import Failover
from elastic_mpi.engine.scheduler.failover.predecessor_notes import any_may_live
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.shuffle import Shuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState, Surroundings
from elastic_mpi.engine.scheduler.workers import Workers


class Parts:
    def __init__(self, scheduler: Scheduler, given: Surroundings) -> None:
        self.state = state = PoolState(scheduler, given)
        clients_may_return = any_may_live(given.earlier_members.clients.values())
        self.resume = resume = Resume(state, clients_may_return=clients_may_return)
        self.results = results = Results(state, resume)
        self.shuffles = shuffles = Shuffles(state, results)
        self.clients = clients = Clients(state)
        self.placement = placement = Placement(state, shuffles)
        self.workers = workers = Workers(state, resume, results, shuffles, clients)
        self.attempts = Attempts(state, resume, results, shuffles, clients, placement, workers)
        self.failover = Failover(state, resume, results, shuffles, clients, workers, self.attempts)
        self.commands = Commands(state, placement, workers, self.attempts)
