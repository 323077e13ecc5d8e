"""Holds the functions that `doctor --sbatch` runs on the workers of its job."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import resource
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from distributed import Worker

from elastic_mpi.doctor.speed import measure_scratch, measure_state_folder
from elastic_mpi.runtime.disk_threads import DiskThreads
from elastic_mpi.site.checks import surroundings
from elastic_mpi.site.checks.surroundings import Finding
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.processes.environment import TRIAL_INSTEAD_OF

T = TypeVar("T")

LONGEST_HOLD = 120.0

_is_holding = threading.Event()
_is_released = threading.Event()


@dataclass(frozen=True)
class WorkerFacts:
    """The resources that one worker of the job has been given."""

    host: str
    threads: int
    memory: int
    cpus: frozenset[int]
    gpus: tuple[str, ...]
    resources: dict[str, float]
    scheduler_file: str | None  # The job script names this file, which the trial has overridden.


async def off_loop(call: Callable[[], T]) -> T:
    """Run a call that uses the disk on a thread of its own, and wait for its result."""
    with contextlib.closing(DiskThreads(1)) as disk:
        return await asyncio.wrap_future(disk.submit(call, math.inf))


async def facts(dask_worker: Worker) -> WorkerFacts:
    return WorkerFacts(
        host=socket.gethostname(),
        threads=dask_worker.state.nthreads,
        memory=dask_worker.memory_manager.memory_limit or 0,
        cpus=frozenset(os.sched_getaffinity(0)),
        gpus=(await off_loop(gpus.visible_gpus)).ids,
        resources=dict(dask_worker.state.total_resources),
        scheduler_file=os.environ.get(TRIAL_INSTEAD_OF),
    )


async def host_findings(
    state: Path, versions: dict[str, str], dask_worker: Worker
) -> list[Finding]:
    """Check the worker's host. `versions` are those of the coordinator's packages."""
    scratch = Path(dask_worker.local_directory).parent
    return await off_loop(
        lambda: [
            measure_state_folder(state),
            measure_scratch(scratch),
            surroundings.check_versions(surroundings.package_versions(), versions),
            surroundings.check_open_files(resource.getrlimit(resource.RLIMIT_NOFILE)[1]),
        ]
    )


def hold() -> bool:
    """Run as a task until released, so that a task is running when the warning comes."""
    _is_holding.set()
    return _is_released.wait(LONGEST_HOLD)


def is_holding() -> bool:
    return _is_holding.is_set()


def release() -> None:
    _is_released.set()
