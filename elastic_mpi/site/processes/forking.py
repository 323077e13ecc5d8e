"""Prepares the forks of a rank that become its workers, also after a user's script has run.

A fork has all that the script has set up before `initialize`, except its threads. It also has the
state of the script's random generators, which only the first worker may go on with.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import random
import sys
import threading
import time
from pathlib import Path

from elastic_mpi.site.processes import interpreter, linux

SETTLING_TRIES = 5
_STARTS_AGAIN_IN_A_FORK = "jemalloc_bg_thd"
_UCX_THREAD = "async"


def threads_lost_in_fork() -> list[str]:
    """Name the threads that a task could wait for in vain, such as those of OpenMP or CUDA."""
    own = threading.current_thread()
    if others := [thread.name for thread in threading.enumerate() if thread is not own]:
        return others
    os.waitpid(linux.fork(lambda: 0), 0)  # Libraries that can be forked end their threads for it.
    for _ in range(SETTLING_TRIES):
        names = _native_threads()
        if not names:
            break
        time.sleep(0.01)  # One of MPI's may have been busy, and so unrecognisable.
    return names


def _native_threads() -> list[str]:
    names = []
    process = Path("/proc/self/comm").read_text().strip()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            name = (thread / "comm").read_text().strip()
            if thread.name == str(threading.get_native_id()) or name == _STARTS_AGAIN_IN_A_FORK:
                continue
            # MPI's threads poll sockets. Those that compute for a library wait on a futex.
            if name not in (process, _UCX_THREAD) or "poll" not in _waits_in(thread):
                names.append(name)
    return names


def _waits_in(thread: Path) -> str:
    wchan = thread / "wchan"
    return wchan.read_text() if wchan.exists() else ""


class Inheritance:
    """The descriptors and random state that a rank has at its start, and passes to each worker."""

    def __init__(self, *, from_script: bool) -> None:
        self.from_script = from_script
        self.descriptors = linux.open_descriptors()
        self._random_state = random.getstate()
        self._positions = _read_positions(self.descriptors) if from_script else {}
        if from_script:
            interpreter.flush_files()  # Each fork would write what is buffered once more.

    def restore(self, *, is_first: bool) -> None:
        """Restore the positions in files, and seed the generators. Call this in a new worker."""
        for descriptor, position in self._positions.items():  # The last worker has moved them.
            os.lseek(descriptor, position, os.SEEK_SET)
        if self.from_script and is_first:
            random.setstate(self._random_state)  # Python seeds it anew in a fork.
            return
        if self.from_script:
            _seed_own_generators()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.seed()


def _read_positions(descriptors: set[int]) -> dict[int, int]:
    positions = {}
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # It is a pipe, or a thread of MPI's has closed it.
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def _seed_own_generators() -> None:
    numpy_random = sys.modules.get("numpy.random")
    gc.unfreeze()  # The collector does not list frozen objects.
    for each in gc.get_objects():
        kind = type(each)
        if issubclass(kind, random.Random):
            each.seed()
        elif numpy_random and issubclass(kind, numpy_random.BitGenerator):
            each.__setstate__(kind().__getstate__())
