"""Says once what is wrong with a section, though every rank has found it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from elastic_mpi.site.processes.environment import LOCAL_RANKS

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

BAD_INPUT = 2
HEAD_START_SECONDS = 2.0

# These are each launcher's names for the rank and the size. Those of mpirun come first, because
# inside a Slurm job its ranks inherit Slurm's variables too.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank_and_size(environ: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """Return this process's rank and the number of ranks, from the launcher and without MPI."""
    for names in _LAUNCHER_VARIABLES:
        rank, size = (environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def refuse(problem: str) -> int:
    """Print the problem and return the exit code for it."""
    sys.stderr.write(f"elastic-mpi: {problem}\n")
    sys.stderr.flush()
    return BAD_INPUT


def refuse_once(problem: str) -> int:
    """Refuse for a problem that a rank found before it had started MPI.

    A launcher kills all ranks when the first one fails, so none may exit before the message is
    out. They meet over MPI to make sure, which also releases any rank that found nothing wrong.
    """
    rank, size = rank_and_size()
    if size == 1:
        return refuse(problem)
    if rank == 0:
        refuse(problem)  # This comes first, in case MPI itself is broken.
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # There is no MPI library.
        met = False
    else:
        met = MPI.COMM_WORLD.size > 1  # Otherwise the launcher is another MPI's.
        refuse_together(MPI.COMM_WORLD, problem if met and rank else None)
        MPI.Finalize()
    if rank and not met:
        time.sleep(HEAD_START_SECONDS)
    return BAD_INPUT


def refuse_apart(problem: str, leader: int) -> int:
    """Refuse in ranks that cannot meet over MPI, or that have done so already.

    The problem may be one node's alone, so each node speaks unless the job has ended by then.
    """
    rank, size = rank_and_size()
    if rank == leader or size == 1:
        return refuse(problem)
    time.sleep(HEAD_START_SECONDS)
    local_rank = next(filter(None, map(os.environ.get, LOCAL_RANKS)), "0")
    return refuse(problem) if local_rank == "0" else BAD_INPUT


def refuse_together(comm: Intracomm, problem: str | None) -> None:
    """Take part in `world.meet` as a rank that has failed. The lowest such rank prints."""
    if comm.allgather(None).index(None) == comm.rank and problem:
        refuse(problem)
