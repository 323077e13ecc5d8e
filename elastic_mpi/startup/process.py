"""Starts a rank or a lone coordinator, whether from a command or from Python."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
import mmap
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from elastic_mpi.config.settings import Settings
from elastic_mpi.engine.compat.imports import import_dask, lasting_imports
from elastic_mpi.engine.compat.probe import dask_warning, require_dask
from elastic_mpi.engine.import_order import lock_packages_first
from elastic_mpi.section.startup.world import ChildMeeting, World, meet
from elastic_mpi.site.checks import surroundings
from elastic_mpi.site.checks.refusal import BAD_INPUT
from elastic_mpi.site.mpi.child import start_mpi
from elastic_mpi.site.processes import environment, forking, interpreter, linux, stderr
from elastic_mpi.site.processes.signals import ENDINGS, Signals
from elastic_mpi.transport.scheduler_file import Contact

if TYPE_CHECKING:
    from elastic_mpi.coordinator.process import CoordinatorProcess

logger = logging.getLogger("elastic_mpi")

Announce = Callable[[Contact], object]


def run_section(settings: Settings) -> int:
    """Run one rank of an `mpirun` or `srun`, and return its exit code."""
    with Signals(final=True) as signals:
        if settings.nanny:
            meeting = ChildMeeting(settings)
            import_dask()
            interpreter.import_from_start_folder()
            world = meeting.world()
        else:
            interpreter.import_from_start_folder()
            world = meet(start_mpi().COMM_WORLD, settings)
        return _run_role(settings, world, signals)


def run_rank(
    settings: Settings,
    world: World,
    *,
    contact: Contact | None = None,
    worker_name: str | int | None = None,
    announce: Announce | None = None,
) -> int:
    """Run one rank of a script, which has met the other ranks over its own MPI."""
    prepare_process()
    if world.works and settings.nanny and (threads := forking.threads_lost_in_fork()):
        settings = dataclasses.replace(settings, nanny=False)
        if world.speaks:
            logger.info(
                "Workers run in their ranks, as with nanny=False, because a fork would lack the "
                "script's threads (%s). A task that crashes will end the job.",
                ", ".join(sorted(set(threads))),
            )
    with Signals() as signals:
        return _run_role(settings, world, signals, contact, worker_name, announce, in_script=True)


def run_coordinator(settings: Settings) -> int:
    """Run a coordinator or a standby that belongs to no section, and return its exit code."""
    with Signals(final=True) as signals:
        prepare_process()
        interpreter.import_from_start_folder()
        with stderr.never_blocking():
            if settings.standby:
                return _coordinator_process(settings, signals, None).stand_by(lambda: False)
            return _coordinator_process(settings, signals, None).coordinate(None)


def _run_role(
    settings: Settings,
    world: World,
    signals: Signals,
    contact: Contact | None = None,
    worker_name: str | int | None = None,
    announce: Announce | None = None,
    *,
    in_script: bool = False,
) -> int:
    """Run the coordinator, a worker's supervisor or both, as `world` assigns them."""
    if world.refused:
        return BAD_INPUT
    prepare_process()
    with stderr.never_blocking():
        if world.speaks:
            _warn_of_surroundings(settings, world)
        if not world.works:
            return (
                _coordinator_process(settings, signals, world).coordinate(announce)
                if world.leads
                else 0
            )

        with contextlib.nullcontext() if in_script else lasting_imports():
            from elastic_mpi.section.supervisor import Supervisor

        nthreads = world.share.nthreads
        os.environ.update(environment.blas_threads(os.environ, cpus=world.cpus, nthreads=nthreads))

        def supervise(contact: Contact | None) -> int:
            return Supervisor(settings, world, signals, contact, worker_name, in_script).run()

        if not world.leads:
            standby = _StandbyChild(settings, world, signals) if world.stands_by else None
            code = supervise(contact)
            return (standby.join() if standby else 0) or code

        # A rank may fork its workers, so it must stay free of the coordinator's threads.
        coordinator, contact = _start_coordinator(settings, world, signals)
        code = 0
        if contact is not None:
            if announce:
                announce(contact)
            code = supervise(contact)
        return os.waitstatus_to_exitcode(os.waitpid(coordinator, 0)[1]) or code


def _start_coordinator(
    settings: Settings, world: World, signals: Signals
) -> tuple[int, Contact | None]:
    """Fork the coordinator. Return its pid, and its contact unless it has failed to start."""
    read_end, write_end = os.pipe()
    main = functools.partial(_coordinate_in_child, settings, world, signals.received, write_end)
    with linux.blocking(ENDINGS):
        pid = linux.fork(main)
        signals.forward_to = pid
    os.close(write_end)
    with open(read_end) as pipe:
        announced = pipe.read()
    return pid, Contact.from_json(json.loads(announced)) if announced else None


def _coordinate_in_child(
    settings: Settings, world: World, received: list[signal.Signals], write_end: int
) -> int:
    def announce(contact: Contact) -> None:
        with open(write_end, "w") as pipe:
            json.dump(contact.to_json(), pipe)

    with Signals(final=True) as signals, stderr.never_blocking():
        signals.received += received
        return _coordinator_process(settings, signals, world).coordinate(announce)


class _StandbyChild:
    """A standby in a child of a rank.

    It is forked at once, while the rank has no threads and no connections.
    """

    def __init__(self, settings: Settings, world: World, signals: Signals) -> None:
        self._section_has_left = mmap.mmap(-1, 1)

        def main() -> int:
            with Signals(final=True) as own, stderr.never_blocking():
                own.received += signals.received
                process = _coordinator_process(settings, own, world)
                return process.stand_by(lambda: bool(self._section_has_left[0]))

        with linux.blocking(ENDINGS):
            self._pid = linux.fork(main)
            signals.forward_to = self._pid

    def join(self) -> int:
        """Wait for the standby to end. One that has taken over stays while the pool needs it."""
        self._section_has_left[0] = 1
        # If it was killed, another has taken over, and the section has done its work all the same.
        return max(0, os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]))


def _coordinator_process(
    settings: Settings, signals: Signals, world: World | None
) -> CoordinatorProcess:
    from elastic_mpi.coordinator.process import CoordinatorProcess

    return CoordinatorProcess(settings, signals, world)


def prepare_process() -> None:
    """Set up a process that the pool owns: its limits, Dask, the import lock and logging."""
    linux.raise_open_file_limit()
    interpreter.tune_malloc()
    import_dask()
    require_dask()
    lock_packages_first()
    from elastic_mpi.engine.compat.logs import quieten_dask

    quieten_dask()
    if not logger.handlers:
        handler = logging.StreamHandler(stderr.LogStream())
        handler.setFormatter(logging.Formatter("%(asctime)s elastic-mpi: %(message)s", "%F %T"))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


def _warn_of_surroundings(settings: Settings, world: World) -> None:
    for warning in surroundings.startup_warnings(settings, nthreads=world.share.nthreads):
        logger.warning("%s", warning)
    if world.gpu_warning:
        logger.warning("%s", world.gpu_warning)
    # A rank with a coordinator leaves this warning to that coordinator.
    if not settings.scheduler and (untested := dask_warning()):
        logger.warning("%s", untested)
    if world.spec.batch_system not in (None, "flux") and not os.environ.get("ELASTIC_MPI_LAUNCHED"):
        logger.warning(
            "This job does not use 'elastic-mpi launch'. A preemption will fail no task, but the "
            "ranks may get no warning and the job may not be requeued. End the job script with: "
            "exec elastic-mpi launch -- mpirun ..."
        )
