"""A coordinator as the whole work of a process, which signals can end."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator.service import Coordinator
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.deadlines import drain_deadline, job_ends_at
from elastic_mpi.section.world import World
from elastic_mpi.site import linux
from elastic_mpi.site.refusal import refuse
from elastic_mpi.site.signals import Signals
from elastic_mpi.transport.scheduler_file import Contact

OUTLAST_BY = 2.0


def coordinate(
    settings: Settings,
    signals: Signals,
    world: World | None,
    announce: Callable[[Contact], object] | None,
) -> int:
    try:
        asyncio.run(_coordinate(settings, signals, world, announce))
    except ElasticMPIError as error:
        return refuse(str(error))
    return 0


async def _coordinate(
    settings: Settings,
    signals: Signals,
    world: World | None,
    announce: Callable[[Contact], object] | None,
) -> None:
    coordinator = Coordinator(settings, own=world.spec if world else None)
    await coordinator.start()
    if announce:
        announce(coordinator.contact)
    launcher = linux.find_launcher() if world else None
    finished = asyncio.create_task(coordinator.finished())
    leaving: asyncio.Task[None] | None = None
    while not (await asyncio.wait([finished], timeout=0.05))[0]:
        if leaving and leaving.done():
            leaving.result()  # raises what kept it from ending the coordinator
        if signals.interrupted:
            await coordinator.stop("it got SIGINT")
        elif leaving is None and (signals.received or (launcher and linux.has_ended(launcher))):
            reason = (
                f"it got {signals.received[0].name}"
                if signals.received
                else "its launcher was killed"
            )
            now = time.monotonic()
            deadline = drain_deadline(settings, now, job_ends_at(settings, world)) if world else now
            leaving = asyncio.create_task(coordinator.step_down(reason, deadline + OUTLAST_BY))
    if leaving:
        leaving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await leaving
