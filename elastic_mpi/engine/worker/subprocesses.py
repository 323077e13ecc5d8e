"""Notices a task's subprocesses, which a job's cancellation may signal before the worker."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from elastic_mpi.engine.worker.tracebacks import WrappersHidden
from elastic_mpi.site.processes.signals import ENDINGS

_SIGNALS = (*ENDINGS, signal.SIGKILL)
# These are the exit codes of a signalled process, as Python and as a shell report them.
SIGNALLED = frozenset(code for number in _SIGNALS for code in (-number, 128 + number))


class SubprocessCount(NamedTuple):
    """Counters of this process that change whenever one of its children ends."""

    signalled: int
    page_faults: int  # This sums all reaped children, so it grows with each one.
    unreaped: int | None  # This is the pid of a child that has ended, and awaits reaping.


_signalled = 0
_shielded = 0
_uncounted_page_faults = 0
_lock = threading.Lock()
_accounted_for: weakref.WeakSet[subprocess.Popen[Any]] = weakref.WeakSet()


def count() -> SubprocessCount:
    """Read the counters. Shielded programs are left out, as they report to their own tasks."""
    with _lock:
        return SubprocessCount(_signalled, _page_faults() - _uncounted_page_faults, _unreaped())


def _unreaped() -> int | None:
    try:
        if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            is_shielded = _shielded and os.getpgid(ended.si_pid) == ended.si_pid
            return None if is_shielded else ended.si_pid
    except (ChildProcessError, ProcessLookupError):
        pass  # There is no child, or that one has just been reaped.
    return None


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Mark a period in which a shielded program may exist. It leads its own process group."""
    global _shielded
    with _lock:
        _shielded += 1
    try:
        yield
    finally:
        with _lock:
            _shielded -= 1


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave out a brief wait for a process that has ended, or that is the pool's own."""
    global _uncounted_page_faults
    with _lock:
        before = _page_faults()
        try:
            yield
        finally:
            _uncounted_page_faults += _page_faults() - before


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def ended_since(before: SubprocessCount) -> bool | None:
    """Return whether a subprocess is known to have been signalled, or None if none has ended."""
    after = count()
    return None if after == before else after.signalled != before.signalled


@functools.cache
def watch() -> None:
    """Observe exit statuses as tasks collect them, since the kernel gives them to nobody else."""
    os.register_at_fork(after_in_child=_reset_lock)
    for name in ("wait", "poll"):
        setattr(subprocess.Popen, name, _counting_status(getattr(subprocess.Popen, name)))
    send_signal = subprocess.Popen.send_signal
    system = os.system

    @functools.wraps(send_signal)
    def send_own_signal(process: subprocess.Popen[Any], sig: int) -> None:
        _accounted_for.add(process)
        send_signal(process, sig)

    @functools.wraps(system)
    def counting_system(command: Any) -> int:
        status = system(command)
        if status > 0:
            _count_status(os.waitstatus_to_exitcode(status))
        return status

    subprocess.Popen.send_signal = send_own_signal  # type: ignore[method-assign,assignment]
    os.system = counting_system


def _counting_status(method: Callable[..., int | None]) -> Callable[..., int | None]:
    @functools.wraps(method)
    def wrapper(process: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> int | None:
        with WrappersHidden():
            code = method(process, *args, **kwargs)
        if code and process not in _accounted_for:
            _accounted_for.add(process)
            _count_status(code)
        return code

    return wrapper


def _count_status(code: int) -> None:
    global _signalled
    _signalled += code in SIGNALLED
