"""Checks that the launcher and mpi4py fit together. If they do not, MPI may abort or hang."""

from __future__ import annotations

import os
import shutil
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from elastic_mpi.core.text import counted, one_line
from elastic_mpi.site.checks.surroundings import Finding, Level
from elastic_mpi.site.mpi.child import MPIChild
from elastic_mpi.site.mpi.launchers import how_to_get_mpi, version_of

T = TypeVar("T")

START_SECONDS = 60.0
GATHER_SECONDS = 300.0  # Another rank may be timing a slow import.

OPEN_MPI = "Open MPI"
MPICH = "MPICH"
# Intel MPI, MVAPICH and Cray's MPI descend from MPICH, and share its way of launching.
_FAMILIES = {
    OPEN_MPI: ("open mpi", "open-mpi", "openrte", "prte", "spectrum"),
    MPICH: ("mpich", "hydra", "intel", "mvapich"),
}
_SRUN_PLUGINS = {OPEN_MPI: "--mpi=pmix", MPICH: "--mpi=pmi2"}


class MPIFailure(Exception):
    """MPI did not do its part. The text completes "MPI ..."."""


class WorldCheck:
    """Runs MPI in a child process, so that the doctor outlives it and can say what it did."""

    def __init__(self) -> None:
        self._child = MPIChild(_serve)
        self._working = False

    def library(self) -> str:
        """Return the first line of the library's own description. Call this first."""
        return str(self._answer("could not be loaded", START_SECONDS))

    def start(self) -> tuple[int, int]:
        """Start MPI, and return this process's rank and the number of ranks."""
        self._child.pipe.send(True)
        rank, size = self._answer("did not start", START_SECONDS)
        return rank, size

    def allgather(self, value: T) -> list[T]:
        self._child.pipe.send(value)
        return list(self._answer("could not exchange a message", GATHER_SECONDS))

    def close(self) -> None:
        if self._working:
            self._child.pipe.send(None)
        self._child.end(START_SECONDS if self._working else 0)

    def _answer(self, otherwise: str, seconds: float) -> Any:
        self._working = False
        try:
            answer = self._child.answer(seconds)
        except TimeoutError:
            raise MPIFailure(f"{otherwise} within {seconds:.0f} s") from None
        except EOFError:
            raise MPIFailure(f"{otherwise}: it ended its process") from None
        if isinstance(answer, MPIFailure):
            raise MPIFailure(f"{otherwise}: {answer}")
        self._working = True
        return answer


def _serve(pipe: Connection) -> None:
    """Make the MPI calls of a `WorldCheck`, in its child process."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI

        pipe.send(MPI.Get_library_version().strip("\0\n ").partition("\n")[0])
        if pipe.recv():
            MPI.Init()
            pipe.send((MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size))
            while (value := pipe.recv()) is not None:
                pipe.send(MPI.COMM_WORLD.allgather(value))
            MPI.Finalize()
    except Exception as error:
        pipe.send(MPIFailure(str(error).partition("\n")[0]))


def family_of(description: str) -> str | None:
    text = description.lower()
    return next((name for name, words in _FAMILIES.items() if any(w in text for w in words)), None)


def launched_by() -> str | None:
    """Return the family of the mpirun that started this process, or "srun", or `None`."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return OPEN_MPI
    if "MPI_LOCALNRANKS" in os.environ:
        return MPICH
    return "srun" if "SLURM_STEP_NUM_TASKS" in os.environ else None


def check_missing(failure: MPIFailure) -> Finding:
    return Finding("MPI", Level.PROBLEM, f"MPI {str(failure).rstrip('.')}.", how_to_get_mpi())


def check_launcher(library: str, launcher: str | None, trouble: str | None, size: int) -> Finding:
    """Judge MPI under this launcher. If anything went wrong, `trouble` completes "MPI ..."."""
    if trouble is None:
        text = f"{counted(size, 'rank')} of {_name(library)} can talk to each other."
        return Finding("MPI", Level.OK, text)
    text = f"MPI {trouble}. mpi4py loads {_name(library)}"
    family = family_of(library)
    if launcher == "srun":
        plugin = _SRUN_PLUGINS.get(family or "", "one of the plugins in `srun --mpi=list`")
        return Finding("MPI", Level.PROBLEM, f"{text}, under srun.", f"Give srun {plugin}.")
    if launcher and family and launcher != family:
        return _mismatch(f"{text}, but the launcher is {launcher}'s.", family)
    fix = "See MPI's own message above, and try `mpirun -np 2 python -m mpi4py.bench helloworld`."
    return Finding("MPI", Level.PROBLEM, f"{text}.", fix)


def check_path(library: str) -> Finding:
    """Compare the library with the launcher that a job script would find."""
    text = f"mpi4py loads {_name(library)}"
    path = shutil.which("mpirun") or shutil.which("mpiexec")
    if not path:
        if shutil.which("srun"):
            return Finding("MPI", Level.OK, f"{text}. Run `srun elastic-mpi doctor` to try it.")
        fix = "Load the site's MPI module, or activate the environment that has MPI."
        return Finding("MPI", Level.PROBLEM, f"{text}, but no mpirun is on the PATH.", fix)
    ours = family_of(library)
    theirs = family_of(version_of(path))
    if ours and theirs and ours != theirs:
        return _mismatch(f"{text}, but {path} is {theirs}'s.", ours)
    if ours and theirs:
        return Finding("MPI", Level.OK, f"{text}, and {path} belongs to it.")
    return Finding("MPI", Level.SKIPPED, f"{text}. Run the doctor under {path} to try the two.")


def _mismatch(text: str, family: str) -> Finding:
    fix = f"Put {family}'s mpirun first on the PATH, or make mpi4py load the launcher's MPI."
    return Finding("MPI", Level.PROBLEM, text, fix)


def _name(library: str) -> str:
    return one_line(library.partition(",")[0].replace("Version:", ""))
