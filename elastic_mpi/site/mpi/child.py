"""Runs MPI in a child process, as MPI is large, unsafe to fork, and may abort or hang at start."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.mpi.launchers import how_to_get_mpi
from elastic_mpi.site.processes import linux

EXIT_TIMEOUT = 60.0


class MPIChild:
    """Runs `main` in a child, which talks to this process through the pipe that it is given."""

    def __init__(self, main: Callable[[Connection], None]) -> None:
        self.pipe, theirs = Pipe()

        def run() -> int:
            main(theirs)
            # MPICH takes leave of its launcher in a C exit handler, which os._exit would skip.
            return int(ctypes.CDLL(None).exit(0))

        self._pid = linux.fork(run)
        theirs.close()

    def answer(self, seconds: float | None = None) -> Any:
        """Return the child's next message. Raise `TimeoutError`, or `EOFError` if it has ended."""
        try:
            if not self.pipe.poll(seconds):
                raise TimeoutError
            return self.pipe.recv()
        except ConnectionError:
            raise EOFError from None

    def end(self, timeout: float = EXIT_TIMEOUT) -> None:
        """Give the child `timeout` seconds to exit, and then kill it."""
        with self.pipe, contextlib.suppress(ChildProcessError):
            if not (timeout and self.pipe.poll(timeout)):  # Its exit closes the pipe.
                os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def start_mpi() -> Any:
    """Import and return `mpi4py.MPI`, which initialises MPI."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ElasticMPIError(
            f"mpi4py found no MPI library ({str(error).splitlines()[0]}). {how_to_get_mpi()}"
        ) from None
    return MPI
