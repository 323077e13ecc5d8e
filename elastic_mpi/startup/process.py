"""The one way in which a rank or a lone coordinator starts, from a command or from Python."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable

from elastic_mpi.config.settings import Settings
from elastic_mpi.engine.compat.imports import import_dask
from elastic_mpi.engine.compat.probe import dask_warning, require_dask
from elastic_mpi.section.world import ChildMeeting, World, meet
from elastic_mpi.site import checks, environment, interpreter, linux
from elastic_mpi.site.mpi import start_mpi
from elastic_mpi.site.refusal import BAD_INPUT
from elastic_mpi.site.signals import Signals
from elastic_mpi.transport.scheduler_file import Contact

logger = logging.getLogger("elastic_mpi")

Announce = Callable[[Contact], object]


def run_section(settings: Settings) -> int:
    """Be one rank of an `mpirun` or `srun`. Returns the exit code."""
    with Signals(final=True) as signals:
        if settings.nanny:
            meeting = ChildMeeting(settings)
            import_dask()
            world = meeting.world()
        else:
            world = meet(start_mpi().COMM_WORLD, settings)
        return _play_part(settings, world, signals)


def run_rank(
    settings: Settings,
    world: World,
    *,
    contact: Contact | None = None,
    worker_name: str | int | None = None,
    announce: Announce | None = None,
) -> int:
    """Like `run_section`, for a rank that has met the others over the caller's own MPI."""
    with Signals() as signals:
        return _play_part(settings, world, signals, contact, worker_name, announce)


def run_coordinator(settings: Settings) -> int:
    with Signals(final=True) as signals:
        prepare_process()
        return _coordinate(settings, signals, None, None)


def _play_part(
    settings: Settings,
    world: World,
    signals: Signals,
    contact: Contact | None = None,
    worker_name: str | int | None = None,
    announce: Announce | None = None,
) -> int:
    if world.refused:
        return BAD_INPUT
    prepare_process()
    if world.speaks:
        _warn_of_surroundings(settings, world)
    if not world.works:
        return _coordinate(settings, signals, world, announce) if world.leads else 0

    from elastic_mpi.section.supervisor import Supervisor

    threads = environment.blas_threads(os.environ, cpus=world.cpus, nthreads=world.share.nthreads)
    os.environ.update(threads)
    if not world.leads:
        return Supervisor(settings, world, signals, contact, worker_name).run()

    # A rank forks its workers, so it must stay free of the coordinator's threads.
    coordinator, contact = _fork_coordinator(settings, world, signals)
    code = 0
    if contact is not None:
        if announce:
            announce(contact)
        code = Supervisor(settings, world, signals, contact, worker_name).run()
    return os.waitstatus_to_exitcode(os.waitpid(coordinator, 0)[1]) or code


def _fork_coordinator(
    settings: Settings, world: World, signals: Signals
) -> tuple[int, Contact | None]:
    hears, tells = os.pipe()

    def tell(contact: Contact) -> None:
        with open(tells, "w") as pipe:
            json.dump(contact.to_json(), pipe)

    def coordinate() -> int:
        with Signals(final=True) as own:
            own.received += signals.received
            return _coordinate(settings, own, world, tell)

    pid = linux.fork(coordinate)
    signals.forward_to = pid
    os.close(tells)
    with open(hears) as pipe:
        told = pipe.read()
    return pid, Contact.from_json(json.loads(told)) if told else None


def _coordinate(
    settings: Settings, signals: Signals, world: World | None, announce: Announce | None
) -> int:
    from elastic_mpi.coordinator.process import coordinate

    return coordinate(settings, signals, world, announce)


def prepare_process() -> None:
    linux.raise_open_file_limit()
    interpreter.tune_malloc()
    import_dask()
    require_dask()
    from elastic_mpi.engine.compat.logs import quieten_dask

    quieten_dask()
    if not logger.handlers:
        handler = _Stderr()
        handler.setFormatter(logging.Formatter("%(asctime)s elastic-mpi: %(message)s", "%F %T"))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the launcher has gone, and the rank must still save
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


def _warn_of_surroundings(settings: Settings, world: World) -> None:
    for warning in checks.startup_warnings(settings, nthreads=world.share.nthreads):
        logger.warning("%s", warning)
    if not settings.scheduler and (untested := dask_warning()):  # else its coordinator says it
        logger.warning("%s", untested)
    if world.spec.batch_system == "slurm" and not os.environ.get("ELASTIC_MPI_LAUNCHED"):
        logger.warning(
            "This job does not use 'elastic-mpi launch'. A preemption will fail no task, but the "
            "ranks may get no warning and the job may not be requeued. End the job script with: "
            "exec elastic-mpi launch -- mpirun ..."
        )
