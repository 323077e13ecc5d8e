"""What the pool needs of Linux to watch its processes, and to see that none is left behind."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PAGE = resource.getpagesize()
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_LAUNCHERS = ("mpirun", "mpiexec", "prte", "orte", "hydra_", "slurmstepd", "palsd")

_prctl = ctypes.CDLL(None).prctl
_exit = os._exit  # a worker wraps os._exit, to note who called it


def fork(main: Callable[[], int]) -> int:
    """Run `main` in a child that dies with this process, and return the child's pid."""
    flush_output()
    parent = os.getpid()
    if pid := os.fork():
        return pid
    code = 1
    try:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == parent:
            code = main()
    except BaseException:
        traceback.print_exc()
    finally:
        exit_now(code)


def exit_now(code: int) -> NoReturn:
    flush_output()
    _exit(code)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # the launcher has gone
            stream.flush()


def adopt_orphans() -> None:
    """Daemons that tasks start become this process's children, where it can find them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the kernel's own ceiling can be lower
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}


def process_age() -> float:
    """Seconds since this process began. psutil's figure can be a second off."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


def children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError, psutil.Error):  # it has just ended
        if not _LISTS_CHILDREN:
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                found += map(int, file.read().split())
    return found


def with_descendants(pids: list[int]) -> list[int]:
    family = list(pids)
    for pid in family:
        family += children(pid)
    return family


def private_memory(pids: list[int]) -> int:
    """Resident bytes, less mapped files and shared memory, which would count many times."""
    pages = 0
    for pid in pids:
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/statm", "rb") as file:
            _, resident, shared, *_ = file.read().split()
            pages += int(resident) - int(shared)
    return pages * _PAGE


def find_launcher() -> psutil.Process | None:
    """The mpirun, or its daemon on this node, that started this process."""
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if ancestor.name().startswith(_LAUNCHERS):
                return ancestor
    return None


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_log() -> str | None:
    """The file in which this process's stderr ends up, through the launcher's pipes."""
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(), *psutil.Process().parents()):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{process.pid}/fd/2")
                if os.path.isfile(target):
                    return target
    return None


class GroupKiller:
    """Has the kernel kill a process group when this is closed, by this process's death too.

    The parent-death signal reaches only a child. Closing one end of a pipe signals the owner of
    the other end, which can be a whole group, with any signal.
    """

    def __init__(self, group: int) -> None:
        self._ends = os.pipe()
        with contextlib.suppress(ProcessLookupError):  # the group has just ended
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)
