"""Says in words what a task that has not begun is waiting for."""

from __future__ import annotations

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.text import counted, shorten
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.durations import Durations
from elastic_mpi.engine.scheduler.placement.rank_candidates import RankCandidates
from elastic_mpi.engine.scheduler.placement.resource_index import supplies
from elastic_mpi.engine.scheduler.placement.wide_tasks import WideTasks
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.workers import Roster


class Waits:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        abandoned: AbandonedAttempts,
        placement: WorkerChoice,
        durations: Durations,
        wide: WideTasks,
        teaming: RankCandidates,
    ) -> None:
        self._scheduler, self._roster = scheduler, roster
        self._abandoned, self._placement, self._durations = abandoned, placement, durations
        self._wide, self._teaming = wide, teaming

    def reason(self, ts: TaskState) -> str:
        """It continues "waits for"."""
        if ts.state == "waiting":
            return f"{len(ts.waiting_on or ()):,} of its {counted(len(ts.dependencies), 'input')}"
        if ts.processing_on:
            return self._on_its_worker(ts, ts.processing_on)
        if ts.key in self._placement.awaiting_an_end:
            return "its last attempt to end"
        if self._placement.is_held(ts):
            return "the verdict on the worker that it was on"
        if ts in self._placement.pinned:
            return "the worker that runs it to reach the new coordinator, once it can take the GIL"
        if ts in self._placement.on_offer:
            return "a worker to check whether a kept result can be reused"
        if need := self.unmet_need(ts):
            return need
        if not self._scheduler.running:
            some = "all of the pool's are paused or leaving"
            return f"a worker, and {some if self._scheduler.workers else 'the pool has none'}"
        if shape := self._wide.waiting.kinds.get(ts):
            return self._teaming.too_wide(shape) or f"{counted(shape.width, 'free rank')} together"
        if duration := self._durations.declared_by(ts):
            return f"a free thread in a section that has {format_duration(duration)} left"
        if ts in self._placement.unplaced.for_a_ration.kinds:
            return "a free thread and resources"
        if ts.state == "queued" or self._roster.withheld:
            return "a free thread"
        return "a worker that is paused or leaving"

    def unmet_need(self, ts: TaskState) -> str | None:
        """What it asks for that no worker offers, whether that is free or not."""
        if ts.loose_restrictions:
            return None
        scheduler = self._scheduler
        workers = list(scheduler.workers.values())
        if names := {*(ts.worker_restrictions or ()), *(ts.host_restrictions or ())}:
            hosts = {scheduler.coerce_hostname(host) for host in ts.host_restrictions or ()}
            workers = [ws for ws in workers if ws.address in names or ws.host in hosts]
            if not workers:
                named = shorten(" or ".join(sorted(map(str, names))), 200)
                return f"the worker {named} (workers=), which is not in the pool"
        needs = ts.resource_restrictions or {}
        if not needs or any(supplies(ws, needs) for ws in workers):
            return None
        most = {
            name: max((ws.resources.get(name, 0) for ws in workers), default=0) for name in needs
        }
        offered = f" (the most is {_listed(most)})" if any(most.values()) else ""
        nobody = "none of its workers=" if names else "no worker"
        return f"the resources {_listed(needs)}, which {nobody} offers{offered}"

    def _on_its_worker(self, ts: TaskState, ws: WorkerState) -> str:
        name = self._roster.name_of(ws)
        if ws not in self._scheduler.running:
            return f"{name}, which is {'paused' if ws.status is Status.paused else 'leaving'}"
        if missing := [dts for dts in ts.dependencies if dts in ws.needs_what]:
            holder = next(iter(missing[0].who_has or ()), None)
            is_worker = holder and holder.address in self._scheduler.workers
            source = self._roster.name_of(holder) if holder and is_worker else "the state folder"
            return f"{counted(len(missing), 'input')} to reach {name}, the first from {source}"
        if self._abandoned.blocks(ws, ts.key):
            return f"a cancelled task to end on {name}"
        what = "a free thread and resources" if ts.resource_restrictions else "a free thread"
        return f"{what} on {name}"


def _listed(resources: dict[str, float]) -> str:
    return ",".join(f"{name}={amount:g}" for name, amount in sorted(resources.items()))
