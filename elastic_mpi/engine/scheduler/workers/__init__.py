"""Admits, drains, replaces and removes workers.

`arrivals.py` makes a worker's record, and `departures.py` drops it. In between, a worker may be
withheld because its section drains (`drains.py`), or because it is to be replaced
(`replacements.py`): it stays paused (`pauses.py`), has old code (`outdated.py`), or runs an attempt
that must end. Its results are saved before it goes. `restarts.py` replaces workers for a client.

When a worker leaves, `calls.py` ends the scheduler's calls to it, and `peer_news.py` tells the
other workers. `reachability.py` and `code_versions.py` warn of workers that cannot work together,
`nanny_plugins.py` stands in for Nannies, and `overhead.py` bounds what Dask spends on each worker.
"""

from __future__ import annotations

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients import Clients
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.shuffle import Shuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.workers.arrivals import Arrivals
from elastic_mpi.engine.scheduler.workers.calls import WorkerCalls
from elastic_mpi.engine.scheduler.workers.code_versions import CodeVersions
from elastic_mpi.engine.scheduler.workers.departures import Departures
from elastic_mpi.engine.scheduler.workers.drains import Drains
from elastic_mpi.engine.scheduler.workers.nanny_plugins import NannyPlugins
from elastic_mpi.engine.scheduler.workers.outdated import OutdatedWorkers
from elastic_mpi.engine.scheduler.workers.overhead import Overhead
from elastic_mpi.engine.scheduler.workers.pauses import Pauses
from elastic_mpi.engine.scheduler.workers.peer_news import PeerNews
from elastic_mpi.engine.scheduler.workers.reachability import Reachability
from elastic_mpi.engine.scheduler.workers.replacements import Replacements
from elastic_mpi.engine.scheduler.workers.restarts import Restarts


class Workers:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        results: Results,
        shuffles: Shuffles,
        clients: Clients,
    ) -> None:
        scheduler = state.scheduler
        self.calls = WorkerCalls(state)
        self.departures = Departures(state)
        self.replacements = Replacements(state, results.copier)
        self.arrivals = Arrivals(state, self.departures, self.replacements, clients.coordination)
        self.drains = Drains(state, results.copier, shuffles.p2p)
        self.pauses = Pauses(state, self.replacements)
        self.restarts = Restarts(state)
        self.peer_news = PeerNews(state)
        self.reachability = Reachability(state)
        self.nanny_plugins = NannyPlugins(state)
        outdated = OutdatedWorkers(state, clients.snapshots, self.replacements)
        code_versions = CodeVersions(state, resume.origins, clients.snapshots)
        overhead = Overhead(state)

        scheduler.add_plugin(self.arrivals)
        scheduler.add_plugin(self.reachability)
        scheduler.handlers["fetch_nanny_plugins"] = self.nanny_plugins.fetch
        scheduler.stream_handlers[wire.SOURCES] = code_versions.on_sources
        scheduler.stream_handlers[wire.OUTDATED] = outdated.on_report
        state.jobs.add(self.drains.tick)
        state.jobs.add(outdated.tick)
        state.jobs.add(self.peer_news.tick)
        state.slow_jobs.add(self.pauses.tick)
        state.slow_jobs.add(overhead.pace_monitor)
