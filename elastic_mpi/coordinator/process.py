"""A coordinator or a standby as the whole work of a process, which signals can end."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator import loop
from elastic_mpi.coordinator.garbage import collect_garbage_rarely
from elastic_mpi.coordinator.leader_lease import Outrun, TakeoverRequest
from elastic_mpi.coordinator.service import Coordinator
from elastic_mpi.coordinator.standby import Standby
from elastic_mpi.core.pool.membership import walltime_margin
from elastic_mpi.engine.scheduler.start import import_for_scheduler
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.deadlines import drain_deadline, job_ends_at
from elastic_mpi.section.world import World, time_of_queueing
from elastic_mpi.site.checks.refusal import refuse
from elastic_mpi.site.jobs import batch
from elastic_mpi.site.processes import linux
from elastic_mpi.site.processes.signals import Signals
from elastic_mpi.transport.scheduler_file import Contact

OUTLAST_BY = 2.0


class CoordinatorProcess:
    def __init__(self, settings: Settings, signals: Signals, world: World | None) -> None:
        self._settings, self._signals, self._world = settings, signals, world
        self._launcher = linux.find_launcher() if world else None
        self._began_at = time.monotonic()
        self._ends_at = job_ends_at(settings, world) if world else math.inf

    def coordinate(self, announce: Callable[[Contact], object] | None) -> int:
        try:
            loop.run(self._serve(self._settings, None, announce))
        except ElasticMPIError as error:
            return refuse(str(error))
        return 0

    def stand_by(self, section_has_left: Callable[[], bool]) -> int:
        world, signals = self._world, self._signals
        self._learn_the_end()
        since = world.queued_at if world else time_of_queueing(self._settings, _started_at())
        section = world.spec.id if world else None
        standby = Standby(self._settings, section, self._ends_at, since)

        def must_leave() -> bool:
            signals.clear()
            return bool(self._warning()) or section_has_left()

        import_for_scheduler(self._settings)
        try:
            while decision := standby.wait(signals.fileno(), must_leave):
                with contextlib.suppress(Outrun):
                    was_deposed = loop.run(self._serve(*decision, None))
                    if not (was_deposed and world):
                        break
                    # Its job lives on, as after a suspension, and may be the last that does.
                    standby = Standby(self._settings, section, self._ends_at, since)
        except ElasticMPIError as error:
            return refuse(str(error))
        return 0

    async def _serve(
        self,
        settings: Settings,
        takeover: TakeoverRequest | None,
        announce: Callable[[Contact], object] | None,
    ) -> bool:
        """Returns whether it was deposed."""
        collect_garbage_rarely()
        coordinator = Coordinator(settings, own=self._world.spec if self._world else None)
        await coordinator.start(takeover)
        if announce:
            announce(coordinator.contact)
        finished = asyncio.create_task(coordinator.finished())
        leaving: asyncio.Task[None] | None = None
        asking: asyncio.Task[None] | None = None
        while not (await asyncio.wait([finished], timeout=0.05))[0]:
            if leaving and leaving.done():
                leaving.result()  # raises what kept it from ending the coordinator
            if not (takeover or asking) and coordinator.has_standbys:
                asking = asyncio.create_task(asyncio.to_thread(self._learn_the_end))
            if self._signals.interrupted:
                await coordinator.stop("it got SIGINT")
            elif leaving is None:
                leaving = self._leave_if_due(coordinator)
        if leaving:
            leaving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await leaving
        return coordinator.was_deposed

    def _leave_if_due(self, coordinator: Coordinator) -> asyncio.Task[None] | None:
        now = time.monotonic()
        if reason := self._warning():
            deadline = drain_deadline(self._settings, now, self._ends_at) if self._world else now
            return asyncio.create_task(coordinator.step_down(reason, deadline + OUTLAST_BY))
        margin = walltime_margin(self._ends_at - self._began_at)
        is_late = now >= self._ends_at - margin
        reason = "its walltime is nearly over" if is_late else coordinator.why_its_section_leaves
        if reason and coordinator.has_heir(outlasting=self._ends_at + margin if is_late else now):
            return asyncio.create_task(coordinator.hand_over(reason))
        return None

    def _warning(self) -> str | None:
        if reason := self._signals.reason:
            return reason
        if self._launcher and linux.has_ended(self._launcher):
            return "its launcher was killed"
        return None

    def _learn_the_end(self) -> None:
        if job := batch.current_job():
            self._ends_at = min(self._ends_at, time.monotonic() + batch.time_left(job))


def _started_at() -> float:
    return time.time() - linux.process_age()
