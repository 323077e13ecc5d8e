"""Follows clients, and what they and their tasks hold in the scheduler.

`links.py` keeps a client through a broken connection. `callers.py` knows which worker is behind a
connection or a client, so that `claims.py` can end its waits and release its locks when it goes.
`coordination.py` serves Dask's locks, queues, events and variables through those claims. A task
that runs again gets back the items that it took from queues (`taken_items.py`), and finds the tasks
that it had submitted (`children.py`).

The other modules act on a graph as it is loaded: `snapshots.py` notes which version of the user's
modules it is for, `fusion.py` keeps its annotations, `large_maps.py` cuts it into parts, and
`load_errors.py` says why it could not be loaded.
"""

from __future__ import annotations

from collections.abc import Collection

from dask.typing import Key

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.clients.children import Children
from elastic_mpi.engine.scheduler.clients.claims import Claims
from elastic_mpi.engine.scheduler.clients.coordination import Coordination
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.clients.load_errors import LoadErrors
from elastic_mpi.engine.scheduler.clients.snapshots import Snapshots
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.state.pool import PoolState


class Clients:
    def __init__(self, state: PoolState) -> None:
        self.links = Links(state)
        self.snapshots = Snapshots(state, self.links)
        self.callers = Callers(state)
        self.taken_items = TakenItems(state)
        claims = Claims(state, self.callers)
        self.coordination = Coordination(state, claims, self.taken_items)
        self.children = Children(state, self.callers)

        state.scheduler.add_plugin(LoadErrors())
        state.scheduler.handlers["fetch_code"] = self.snapshots.for_a_new_worker
        state.scheduler.stream_handlers[wire.CODE] = self.snapshots.add
        state.jobs.add(self.links.pulse)
        state.slow_jobs.add(claims.tick)
        state.slow_jobs.add(self.children.tick)
        state.slow_jobs.add(self.links.give_up_the_dead)

    def before_release(self, client: str, keys: Collection[Key], *, died: bool) -> None:
        """Hold what a task will need again, if its worker's client gives these keys up unasked."""
        # A worker that closes has its client release every key, which no task has meant.
        is_involuntary = died or self.callers.is_leaving(client)
        self.children.before_release(client, keys, is_involuntary=is_involuntary)
        if is_involuntary:
            self.taken_items.hold_futures(keys)

    def on_client_left(self, client: str) -> None:
        self.callers.on_client_left(client)
        self.snapshots.on_client_left(client)
