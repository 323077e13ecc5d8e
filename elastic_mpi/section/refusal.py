"""Say once what is wrong with a launch, though every rank has found it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping

BAD_INPUT = 2
HEAD_START_SECONDS = 2.0

CRLF_ADVICE = (
    "ends in a carriage return, so the job script has Windows (CRLF) line ends. "
    "Convert it with dos2unix or sed -i 's/\\r$//'"
)

# What each launcher calls the rank and the size. mpirun comes first, because inside a Slurm job
# its ranks inherit Slurm's variables too.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def place_in_launch(environ: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """This process's rank and the number of ranks, as the launcher tells them without MPI."""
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
    """Like `refuse`, for a problem that a rank found before it had started MPI.

    A launcher kills all ranks when the first one fails, so none may exit before the message is
    out. They meet over MPI to make sure, which also releases any rank that found nothing wrong.
    """
    rank, size = place_in_launch()
    if rank == 0:
        refuse(problem)  # first, in case MPI itself is broken
    if size > 1:
        _meet(problem, said=rank == 0)
    return BAD_INPUT


def _meet(problem: str, *, said: bool) -> None:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # no MPI library, so give rank 0 time to speak
        time.sleep(0 if said else HEAD_START_SECONDS)
        return
    comm = MPI.COMM_WORLD
    # `None` tells a rank that is starting normally to leave. Those ranks take no further part.
    answers = comm.allgather(None)
    if not said and comm.size > 1 and answers.index(None) == comm.rank:
        refuse(problem)
    if comm.size == 1 and not said:  # the launcher is another MPI's, so nobody has met
        time.sleep(HEAD_START_SECONDS)
    MPI.Finalize()
