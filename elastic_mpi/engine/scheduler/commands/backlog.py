"""Says what the tasks ask for and what the sections offer, in the fleet's terms."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import chain

from distributed.scheduler import TaskState

from elastic_mpi.core.fleet.backlog import Backlog, Need, Offer, WorkerGroup
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.state.annotations import needs_one_node, width_of
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Withhold

_PLAIN = Need()


def backlog(state: PoolState, results: Results) -> Backlog:
    return Backlog(
        _needs(state),
        _offers(state),
        work_waits=state.ready_tasks > 0,
        holds_unkept_results=results.tracker.has_unkept_results,
    )


def _needs(state: PoolState) -> Counter[Need]:
    """Count the tasks that run or could. Dask queues only those that can run anywhere."""
    assigned = (assignment.task.ts for assignment in state.assignments)
    found = Counter(map(_need_of, chain(assigned, state.scheduler.unrunnable)))
    return found + Counter({_PLAIN: len(state.scheduler.queued)})


def _need_of(ts: TaskState) -> Need:
    if not (ts.resource_restrictions or ts.annotations):
        return _PLAIN
    width = width_of(ts)
    amounts = {} if ts.loose_restrictions else ts.resource_restrictions or {}
    return Need(frozenset(amounts.items()), width, bool(width) and needs_one_node(ts))


def _offers(state: PoolState) -> dict[str, Offer]:
    """Describe the workers that are staying, by section."""
    alike: dict[str, Counter[tuple[str, WorkerGroup]]] = defaultdict(Counter)
    for worker in state.workers:
        if Withhold.DRAINING not in worker.withheld:
            one = WorkerGroup(1, worker.ws.nthreads, frozenset(worker.ws.resources.items()))
            alike[worker.place.section][worker.place.host, one] += 1
    return {
        section: tuple(one._replace(number=number) for (_, one), number in groups.items())
        for section, groups in alike.items()
    }
