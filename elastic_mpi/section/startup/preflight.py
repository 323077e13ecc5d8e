"""Finds what would stop a section, before anything starts. Each problem names its fix."""

from __future__ import annotations

import importlib.util
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.values import ports_in
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.checks.obstacles import (
    bind_error,
    coordinator_problems,
    is_readable,
    joining_problems,
    listening_host,
    nearest_existing,
)
from elastic_mpi.site.checks.refusal import rank_and_size

STOCK_CLASSES = ("distributed.Nanny", "distributed.Worker")


class WrongLauncher(ElasticMPIError):
    """The launcher belongs to another MPI than mpi4py's.

    This problem is raised, not returned, since such ranks cannot agree over MPI on who reports it.
    """


def problems(
    settings: Settings, *, rank: int, size: int, leads: bool, local_workers: int = 1
) -> list[str]:
    """Return this rank's problems. `leads` means that it will run a coordinator or a standby."""
    if mismatch := wrong_launcher(size):
        raise WrongLauncher(mismatch)
    if shortage := too_few_ranks(settings, size):
        return [shortage]
    found = coordinator_problems(settings) if leads else joining_problems(settings)
    found += _scratch(settings)
    if not found:
        found += _worker_ports(settings, local_workers)
    if rank == 0:
        found += [*_worker_class(settings), *_preloads(settings)]
    return found


def wrong_launcher(size: int) -> str | None:
    _, launched = rank_and_size()
    if size > 1 or launched == 1:
        return None
    return (
        f"The launcher started {launched} ranks, but MPI tells each that it is alone: the launcher "
        "and mpi4py belong to different MPIs. Use the mpirun of the MPI that mpi4py loads, or give "
        "srun --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH). 'elastic-mpi doctor' shows both."
    )


def too_few_ranks(settings: Settings, size: int) -> str | None:
    needed = 1 + settings.scheduler * max(settings.scheduler_rank, settings.exclusive_workers)
    needed += settings.standby * settings.scheduler_rank
    if size >= needed:
        return None
    advice = "lower --scheduler-rank" if settings.scheduler_rank else "add --inclusive-workers"
    return (
        f"Not enough MPI ranks to start cluster with exclusive_workers={settings.exclusive_workers}"
        f" and scheduler_rank={settings.scheduler_rank}, found {size} MPI ranks but needs {needed}."
        f" Start it with mpirun -np {needed} or more, or {advice}."
    )


def _worker_ports(settings: Settings, needed: int) -> Iterator[str]:
    if settings.worker_port in (None, "0") or not needed:
        return
    host = listening_host(settings)
    free = 0
    for port in ports_in(str(settings.worker_port)):
        free += bind_error(host, port) is None
        if free == needed:
            return
    yield (
        f"--worker-port {settings.worker_port} has {free} free on {socket.gethostname()}, and its "
        f"workers need {needed}. Give a wider range, like 9000:9100."
    )


def _scratch(settings: Settings) -> Iterator[str]:
    path = settings.local_directory
    if path is None:
        return
    base = nearest_existing(path)
    if not (base.is_dir() and os.access(base, os.W_OK | os.X_OK)):
        yield (
            f"--local-directory {path} cannot be used on {socket.gethostname()}: {base} is not a "
            "writable folder. Choose one on the node's own disk."
        )


def _preloads(settings: Settings) -> Iterator[str]:
    """Check files and modules. Dask also takes a URL or source, which only running could check."""
    for item in settings.preload:
        if item.endswith(".py"):
            found = "://" in item or is_readable(Path(item))
        elif all(part.isidentifier() for part in item.split(".")):
            found = importlib.util.find_spec(item.partition(".")[0]) is not None
        else:
            continue
        if not found:
            yield (
                f"--preload {item} is neither a readable file nor a module on PYTHONPATH. "
                f"The working folder is {Path.cwd()}."
            )


def _worker_class(settings: Settings) -> Iterator[str]:
    if settings.worker_class in STOCK_CLASSES and not settings.worker_options:
        return  # The usual case need not wait for an import.
    from elastic_mpi.engine.worker.options import worker_class_and_options

    try:
        worker_class_and_options(settings)
    except ElasticMPIError as error:
        yield str(error)
