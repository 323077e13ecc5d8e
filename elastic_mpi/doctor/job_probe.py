"""What `doctor --sbatch` runs on the workers of its job."""

from __future__ import annotations

import asyncio
import os
import resource
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

from distributed import Worker

from elastic_mpi.doctor.speed import measure_scratch, measure_state_folder
from elastic_mpi.site.checks import surroundings
from elastic_mpi.site.checks.surroundings import Finding
from elastic_mpi.site.jobs import gpus
from elastic_mpi.site.processes.environment import TRIAL_INSTEAD_OF

LONGEST_HOLD = 120.0

_is_holding, _is_released = threading.Event(), threading.Event()


@dataclass(frozen=True)
class WorkerFacts:
    host: str
    threads: int
    memory: int
    cpus: frozenset[int]
    gpus: tuple[str, ...]
    resources: dict[str, float]
    scheduler_file: str | None  # that its script names


async def facts(dask_worker: Worker) -> WorkerFacts:
    return WorkerFacts(
        host=socket.gethostname(),
        threads=dask_worker.state.nthreads,
        memory=dask_worker.memory_manager.memory_limit or 0,
        cpus=frozenset(os.sched_getaffinity(0)),
        gpus=(await asyncio.to_thread(gpus.visible_gpus)).ids,
        resources=dict(dask_worker.state.total_resources),
        scheduler_file=os.environ.get(TRIAL_INSTEAD_OF),
    )


async def host_findings(
    state: Path, versions: dict[str, str], dask_worker: Worker
) -> list[Finding]:
    return [
        await asyncio.to_thread(measure_state_folder, state),
        await asyncio.to_thread(measure_scratch, Path(dask_worker.local_directory).parent),
        surroundings.check_versions(surroundings.package_versions(), versions),
        surroundings.check_open_files(resource.getrlimit(resource.RLIMIT_NOFILE)[1]),
    ]


def hold() -> bool:
    """A task that runs through the warning."""
    _is_holding.set()
    return _is_released.wait(LONGEST_HOLD)


def is_holding() -> bool:
    return _is_holding.is_set()


def release() -> None:
    _is_released.set()
