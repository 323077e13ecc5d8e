"""Wraps what the pool needs of Linux to watch its processes, and to leave none behind."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import resource
import select
import signal
import sys
import termios
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

import psutil

from elastic_mpi.core.failover.handover import Process
from elastic_mpi.site.processes.process_tree import read_proc

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_LAUNCHERS = ("mpirun", "mpiexec", "prte", "orte", "hydra_", "slurmstepd", "palsd")

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
_exit = os._exit  # A worker wraps os._exit, to note who called it.


def fork(main: Callable[[], int]) -> int:
    """Run `main` in a child that dies with this process, and return the child's pid."""
    flush_output()
    parent = os.getpid()
    if pid := os.fork():
        return pid
    run_as_child(parent, main)


def run_as_child(parent: int, main: Callable[[], int]) -> NoReturn:
    """Run `main` in a new child and exit, unless its parent has died already."""
    code = 1
    try:
        die_with_parent()
        if os.getppid() == parent:
            code = main()
    except BaseException:
        traceback.print_exc()
    finally:
        exit_now(code)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def exit_now(code: int) -> NoReturn:
    flush_output()
    _exit(code)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # The launcher has gone.
            stream.flush()


def adopt_orphans() -> None:
    """Make the daemons that tasks start this process's children, where it can find them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # The kernel's own ceiling can be lower.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def by_core(cpus: Iterable[int]) -> list[int]:
    """Sort CPUs so that the hardware threads of one core are neighbours."""

    def first_sibling(cpu: int) -> int:
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
                return int(re.split("[,-]", file.read())[0])
        except OSError:  # A container may hide it.
            return cpu

    return sorted(sorted(cpus), key=first_sibling)


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd"))
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}


def memory_file() -> int:
    """Open a file that needs no disk or $TMPDIR. Some builds of Python lack `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(b"elastic-mpi", _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


@contextlib.contextmanager
def blocking(signals: Iterable[int]) -> Iterator[None]:
    """Block these signals for a while. A child that starts meanwhile has them blocked too."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def process_age(pid: int | None = None) -> float:
    """Return the seconds since a process began, by default this one. psutil can be a second off."""
    with open(f"/proc/{pid or 'self'}/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


def own_process() -> Process:
    return Process(_machine(), os.getpid(), _start_ticks(os.getpid()) or 0)


def lives(process: Process) -> bool | None:
    """Return whether a process lives, or None if it is on another machine or in a container."""
    if not process.began or process.machine != _machine():
        return None
    return _start_ticks(process.pid) == process.began


@functools.cache
def _machine() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # A client need not run on Linux.
        return ""


def _start_ticks(pid: int) -> int | None:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    return int(fields[19]) if fields and fields[0] != b"Z" else None


def is_stopped(pid: int) -> bool:
    """Return whether a signal has stopped the process. A debugger's stop does not count."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()[:1] == [b"T"]


def is_pending(pid: int, number: int) -> bool:
    """Return whether the process has been sent this signal, and blocks it."""
    masks = re.findall(rb"^(?:ShdPnd|SigPnd):\s*(\w+)", read_proc(pid, "status"), re.MULTILINE)
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def handles(pid: int, number: int) -> bool:
    """Return whether the process catches this signal, or blocks it to wait for it."""
    masks = re.findall(rb"^(?:SigCgt|SigBlk):\s*(\w+)", read_proc(pid, "status"), re.MULTILINE)
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def program_of(pid: int) -> str:
    """Return the name of the process's executable. For a script that is the interpreter."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:  # It has just ended.
        return ""


def bytes_moved(pid: int) -> int:
    """Return how many bytes a process's main thread has read and written."""
    return sum(map(int, re.findall(rb"[rw]char: (\d+)", read_proc(pid, f"task/{pid}/io"))))


def unread_bytes(pipe: int) -> int:
    """Return how many bytes wait in a pipe. Either end will do."""
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def is_spent(pipe: int) -> bool:
    """Return whether a pipe is empty, and nobody can write to it any more."""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return poller.poll(0) == [(pipe, select.POLLHUP)]


def resident_memory(pids: list[int]) -> int:
    """Return the memory of processes, less mapped files.

    This is quick, but a page counts once for each process that has it.
    """
    return sum(_bytes_in(read_proc(pid, "status"), b"RssAnon", b"RssShmem") for pid in pids)


def charged_memory(pids: list[int]) -> int:
    """Return `resident_memory` with shared pages counted once. This is slow for a large heap."""
    total = 0
    for pid in pids:
        status = read_proc(pid, "status")
        parent = re.search(rb"^PPid:\s*(\d+)", status, re.MULTILINE)
        # Until its exec, the child of a vfork shows its parent's memory as its own.
        if parent and read_proc(pid, "statm") != read_proc(int(parent[1]), "statm"):
            resident = _bytes_in(status, b"RssAnon", b"RssShmem")
            maps = read_proc(pid, "smaps_rollup") or read_proc(pid, "smaps")
            share = _bytes_in(maps, b"Pss") - _bytes_in(maps, b"Pss_File")
            total += min(resident, share) if maps else resident
    return total


def _bytes_in(table: bytes, *rows: bytes) -> int:
    pattern = rb"^(?:%b):\s*(\d+) kB" % b"|".join(rows)
    return 1024 * sum(map(int, re.findall(pattern, table, re.MULTILINE)))


def find_launcher() -> psutil.Process | None:
    """Find the mpirun, or its daemon on this node, that started this process."""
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
    """Find the file in which this process's stderr ends up, through the launcher's pipes."""
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(), *psutil.Process().parents()):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{process.pid}/fd/2")
                if os.path.isfile(target):
                    return target
    return None
