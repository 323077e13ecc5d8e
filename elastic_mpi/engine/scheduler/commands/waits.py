"""Puts into words the reason that the records give for a task's wait. Each follows "waits for"."""

from __future__ import annotations

from typing import NamedTuple

from distributed.core import Status
from distributed.scheduler import TaskState

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.text import counted, shorten
from elastic_mpi.engine.scheduler.placement.lines import Shape
from elastic_mpi.engine.scheduler.placement.rank_candidates import RankCandidates
from elastic_mpi.engine.scheduler.placement.resources import supplies
from elastic_mpi.engine.scheduler.state.annotations import width_of
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    Assignment,
    Hold,
    Line,
    Shortage,
    Stage,
    TaskRecord,
    Withhold,
)

HOLDS = {
    Hold.LAST_ATTEMPT: "its last attempt to end",
    Hold.INPUTS: "its last worker to say whether it has begun, and may have changed its inputs",
    Hold.VERDICT: "the verdict on the worker that it was on",
    Hold.FAILING: "its error, as it has taken down too many workers",
    Hold.ITS_WORKER: (
        "the worker that runs it to reach the new coordinator, once it can take the GIL"
    ),
    Hold.ROLL_CALL: "the last coordinator's workers to say what they run, or to be given up",
    Hold.REPLAY: "workers to tell the new coordinator what they have of it",
    Hold.VALIDATION: "a worker to check whether a kept result can be reused",
}
SHORTAGES = {
    Shortage.TURN: "the coordinator to place earlier tasks",
    Shortage.WORKER: "a worker that is paused or leaving",
    Shortage.ROOM: "a free thread",
    Shortage.QUOTA: "a free thread and resources",
}
# These follow "a worker which".
WITHHOLDS = {
    Withhold.DRAINING: "is leaving",
    Withhold.SECTION_ON_HOLD: "is paused until the ranks of its section have answered",
    Withhold.ENDING_ATTEMPT: "is paused while it ends a cancelled task",
    Withhold.PAUSED: "is paused, and about to be replaced",
    Withhold.OUTDATED: "is about to be replaced, as it has an old version of a module",
    Withhold.RESERVED: "is reserved for a wide task",
}


class UnmetNeed(NamedTuple):
    what: str
    advice: str
    topic: str


class Waits:
    def __init__(self, state: PoolState, rank_candidates: RankCandidates) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._rank_candidates = rank_candidates

    def reason(self, task: TaskRecord) -> str:
        ts = task.ts
        if task.assignment:
            return self._on_its_worker(task.assignment)
        if task.stage is Stage.BLOCKED:
            return f"{len(ts.waiting_on or ()):,} of its {counted(len(ts.dependencies), 'input')}"
        if task.stage is Stage.HELD:
            return next(words for hold, words in HOLDS.items() if hold in task.holds)
        if need := self.unmet_need(ts):
            return need.what
        if not self._scheduler.running:
            some = "all of the pool's are paused or leaving"
            return f"a worker, and {some if self._scheduler.workers else 'the pool has none'}"
        if ts.state == "queued" or task.line is None:
            return SHORTAGES[Shortage.ROOM]
        return self._in_line(task, task.line)

    def _in_line(self, task: TaskRecord, line: Line) -> str:
        if isinstance(line.kind, Shape):
            too_wide = self._rank_candidates.too_wide(line.kind)
            return too_wide or f"{counted(line.kind.width, 'free rank')} together"
        duration = self._state.limits.declared_duration(task)
        if line.shortage is Shortage.ROOM and duration:
            return f"a free thread in a section that has {format_duration(duration)} left"
        return SHORTAGES[line.shortage]

    def unmet_need(self, ts: TaskState) -> UnmetNeed | None:
        """Say what a task asks for that no worker offers, whether that is free or not."""
        if ts.loose_restrictions:
            return None
        workers = list(self._scheduler.workers.values())
        names = {*(ts.worker_restrictions or ()), *(ts.host_restrictions or ())}
        if names:
            hosts = {self._scheduler.coerce_hostname(host) for host in ts.host_restrictions or ()}
            workers = [ws for ws in workers if ws.address in names or ws.host in hosts]
            if not workers:
                named = shorten(" or ".join(sorted(map(str, names))), 200)
                return UnmetNeed(
                    f"the worker {named} (workers=), which is not in the pool",
                    "A replaced worker has a new address, so give allow_other_workers=True",
                    "workers",
                )
        needs = ts.resource_restrictions or {}
        if not needs or any(supplies(ws, needs) for ws in workers):
            return None
        most = {
            name: max((ws.resources.get(name, 0) for ws in workers), default=0) for name in needs
        }
        offered = f" (the most is {_listed(most)})" if any(most.values()) else ""
        nobody = "none of its workers=" if names else "no worker"
        return UnmetNeed(
            f"the resources {_listed(needs)}, which {nobody} offers{offered}",
            "Start a section with those --resources, or ask for less",
            f"resources {sorted(needs)}",
        )

    def _on_its_worker(self, assignment: Assignment) -> str:
        ts = assignment.task.ts
        worker = assignment.worker
        # A wide task is at home on a reserved worker.
        reasons = worker.withheld - {Withhold.RESERVED} if width_of(ts) else worker.withheld
        for reason, words in WITHHOLDS.items():
            if reason in reasons:
                return f"{worker.title}, which {words}"
        if worker.own_status is not Status.running:
            is_paused = worker.own_status is Status.paused
            return f"{worker.title}, which is {'paused' if is_paused else 'leaving'}"
        if missing := [dts for dts in ts.dependencies if dts in worker.ws.needs_what]:
            holders = self._state.workers.of(missing[0].who_has)
            source = next((each.title for each in holders if not each.has_left), "the state folder")
            return (
                f"{counted(len(missing), 'input')} to reach {worker.title}, the first from {source}"
            )
        if worker.blocks(ts.key):
            return f"a cancelled task to end on {worker.title}"
        what = "a free thread and resources" if ts.resource_restrictions else "a free thread"
        return f"{what} on {worker.title}"


def _listed(resources: dict[str, float]) -> str:
    return ",".join(f"{name}={amount:g}" for name, amount in sorted(resources.items()))
