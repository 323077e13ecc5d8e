"""What the tasks ask for and what the sections offer, in the fleet's terms."""

from __future__ import annotations

from collections import Counter, defaultdict
from itertools import chain

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.core.fleet.backlog import Need, Offer, Workers
from elastic_mpi.engine.scheduler.placement.wide_tasks import SAME_NODE, width_of
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.workers import Roster

_PLAIN = Need()


def needs(scheduler: Scheduler, assignments: Assignments) -> Counter[Need]:
    """Of the tasks that run or could. Dask queues only those that can run anywhere."""
    assigned = (assignment.ts for assignment in assignments.by_key.values())
    found = Counter(map(_need_of, chain(assigned, scheduler.unrunnable)))
    return found + Counter({_PLAIN: len(scheduler.queued)})


def _need_of(ts: TaskState) -> Need:
    if not (ts.resource_restrictions or ts.annotations):
        return _PLAIN
    width, amounts = width_of(ts), {} if ts.loose_restrictions else ts.resource_restrictions or {}
    same_node = bool(width and (ts.annotations or {}).get(SAME_NODE))
    return Need(frozenset(amounts.items()), width, same_node)


def offers(scheduler: Scheduler, roster: Roster) -> dict[str, Offer]:
    """Of the workers that are staying, by section."""
    alike: dict[str, Counter[tuple[str, Workers]]] = defaultdict(Counter)
    for ws in scheduler.workers.values():
        if ws not in roster.draining:
            place, resources = roster.place_of(ws), frozenset(ws.resources.items())
            one = Workers(1, ws.nthreads, resources)
            alike[place.section][place.host, one] += 1
    return {
        section: tuple(one._replace(number=number) for (_, one), number in groups.items())
        for section, groups in alike.items()
    }
