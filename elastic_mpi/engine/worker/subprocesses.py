"""Notices that a task had subprocesses, which a cancellation's signal may have reached first."""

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
# As Python reports them, and as a shell does.
SIGNALLED = frozenset(code for number in _SIGNALS for code in (-number, 128 + number))


class SubprocessCount(NamedTuple):
    signalled: int
    page_faults: int  # of all children that were waited for, so it grows with each one
    unreaped: int | None


_signalled = _shielded = _uncounted_page_faults = 0
_counting = threading.Lock()
_accounted_for: weakref.WeakSet[subprocess.Popen[Any]] = weakref.WeakSet()


def tally() -> SubprocessCount:
    """Shielded programs are left out, as they tell their tasks themselves."""
    with _counting:
        return SubprocessCount(_signalled, _page_faults() - _uncounted_page_faults, _unreaped())


def _unreaped() -> int | None:
    try:
        if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            is_shielded = _shielded and os.getpgid(ended.si_pid) == ended.si_pid
            return None if is_shielded else ended.si_pid
    except (ChildProcessError, ProcessLookupError):
        pass  # it has no child, or that one has just been reaped
    return None


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """For as long as there may be such a program, which leads a process group."""
    global _shielded
    with _counting:
        _shielded += 1
    try:
        yield
    finally:
        with _counting:
            _shielded -= 1


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For the brief wait for a process that has ended, or that is the pool's own."""
    global _uncounted_page_faults
    with _counting:
        before = _page_faults()
        try:
            yield
        finally:
            _uncounted_page_faults += _page_faults() - before


def _unlock_in_a_fork() -> None:
    global _counting
    _counting = threading.Lock()


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def ended_since(before: SubprocessCount) -> bool | None:
    """None if no subprocess has ended since, else whether one is known to have been signalled."""
    after = tally()
    return None if after == before else after.signalled != before.signalled


@functools.cache
def watch() -> None:
    """See exit statuses as tasks collect them. The kernel tells them to no one else."""
    os.register_at_fork(after_in_child=_unlock_in_a_fork)
    for name in ("wait", "poll"):
        setattr(subprocess.Popen, name, _noting_status(getattr(subprocess.Popen, name)))
    send_signal, system = subprocess.Popen.send_signal, os.system

    @functools.wraps(send_signal)
    def send_own_signal(process: subprocess.Popen[Any], sig: int) -> None:
        _accounted_for.add(process)
        send_signal(process, sig)

    @functools.wraps(system)
    def system_noting_status(command: Any) -> int:
        status = system(command)
        if status > 0:
            _note(os.waitstatus_to_exitcode(status))
        return status

    subprocess.Popen.send_signal = send_own_signal  # type: ignore[method-assign,assignment]
    os.system = system_noting_status


def _noting_status(method: Callable[..., int | None]) -> Callable[..., int | None]:
    @functools.wraps(method)
    def wrapper(process: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> int | None:
        with WrappersHidden():
            code = method(process, *args, **kwargs)
        if code and process not in _accounted_for:
            _accounted_for.add(process)
            _note(code)
        return code

    return wrapper


def _note(code: int) -> None:
    global _signalled
    _signalled += code in SIGNALLED
