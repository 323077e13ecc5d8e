"""Runs a coordinator or a standby as the whole work of a process, and obeys its signals."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable

from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator import loop
from elastic_mpi.coordinator.garbage import collect_garbage_rarely
from elastic_mpi.coordinator.leader_lease import TakeoverLost, TakeoverRequest
from elastic_mpi.coordinator.service import Coordinator
from elastic_mpi.coordinator.standby import Standby
from elastic_mpi.core.pool.membership import walltime_margin
from elastic_mpi.core.pool.reasons import Preemption
from elastic_mpi.engine.scheduler.start import import_for_scheduler
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.periodic import Jobs
from elastic_mpi.runtime.retries import DiskFault
from elastic_mpi.section.deadlines import drain_deadline, job_ends_at
from elastic_mpi.section.startup.world import World, time_of_queueing
from elastic_mpi.site.checks.refusal import refuse
from elastic_mpi.site.jobs import batch
from elastic_mpi.site.processes import linux
from elastic_mpi.site.processes.signals import Signals
from elastic_mpi.transport.scheduler_file import Contact

POLL_INTERVAL = 0.05
OUTLAST_BY = 2.0  # A warned coordinator stays this much longer than its own section may drain.


class CoordinatorProcess:
    def __init__(self, settings: Settings, signals: Signals, world: World | None) -> None:
        self._settings = settings
        self._signals = signals
        self._world = world
        self._launcher = linux.find_launcher() if world else None
        self._began_at = time.monotonic()
        self._ends_at = job_ends_at(settings, world) if world else math.inf
        self._knows_job_end = False
        self._leaving: asyncio.Task[None] | None = None

    def coordinate(self, announce: Callable[[Contact], object] | None) -> int:
        """Serve as the coordinator until that ends, and return the exit status."""
        try:
            loop.run(self._serve(self._settings, None, announce))
        except ElasticMPIError as error:
            return refuse(str(error))
        return 0

    def stand_by(self, section_has_left: Callable[[], bool]) -> int:
        """Stand by, serve as the coordinator when that is due, and return the exit status."""
        world = self._world
        signals = self._signals
        self._look_up_job_end()
        self._knows_job_end = True
        since = world.queued_at if world else time_of_queueing(self._settings, _started_at())
        section = world.spec.id if world else None
        standby = Standby(self._settings, section, self._ends_at, since)

        def must_leave() -> bool:
            signals.clear()
            return bool(self._warning()) or section_has_left()

        import_for_scheduler(self._settings)
        try:
            while decision := standby.wait(signals.fileno(), must_leave):
                try:
                    was_deposed = loop.run(self._serve(*decision, None))
                except TakeoverLost:
                    continue
                except DiskFault as fault:
                    standby.put_off(fault)
                    continue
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
        """Run one coordinator to its end, and return whether it was deposed."""
        collect_garbage_rarely()
        coordinator = Coordinator(settings, own=self._world.spec if self._world else None)
        await coordinator.start(takeover)
        if announce:
            announce(coordinator.contact)
        finished = asyncio.create_task(coordinator.finished())
        self._leaving = None
        jobs = Jobs(
            lambda: self._ask_for_job_end(coordinator), lambda: self._leave_if_due(coordinator)
        )
        while not finished.done():
            if self._leaving and self._leaving.done():
                self._leaving.result()  # This raises whatever kept it from ending the coordinator.
            if self._signals.interrupted:
                await coordinator.stop("it got SIGINT")
            else:
                jobs.run()
            await asyncio.wait([finished], timeout=POLL_INTERVAL)
        if self._leaving:
            self._leaving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._leaving
        return coordinator.was_deposed

    def _ask_for_job_end(self, coordinator: Coordinator) -> None:
        """Ask the batch system once, when there is a standby that could take over in time."""
        if not self._knows_job_end and coordinator.has_standbys:
            self._knows_job_end = True
            threading.Thread(target=Jobs(self._look_up_job_end).run, daemon=True).start()

    def _leave_if_due(self, coordinator: Coordinator) -> None:
        if self._leaving:
            return
        now = time.monotonic()
        if reason := self._warning():
            deadline = drain_deadline(self._settings, now, self._ends_at) if self._world else now
            self._leaving = asyncio.create_task(
                coordinator.step_down(reason, deadline + OUTLAST_BY)
            )
            return
        margin = walltime_margin(self._ends_at - self._began_at)
        is_late = now >= self._ends_at - margin
        reason = "its walltime is nearly over" if is_late else coordinator.why_its_section_leaves
        needed_until = self._ends_at + margin if is_late else now
        if reason and coordinator.has_standby_outlasting(needed_until):
            self._leaving = asyncio.create_task(coordinator.hand_over(reason))

    def _warning(self) -> str | None:
        if reason := self._signals.reason:
            return reason
        if self._launcher and linux.has_ended(self._launcher):
            return Preemption.LAUNCHER_KILLED
        return None

    def _look_up_job_end(self) -> None:
        if job := batch.current_job():
            self._ends_at = min(self._ends_at, time.monotonic() + batch.time_left(job))


def _started_at() -> float:
    return time.time() - linux.process_age()
