"""Runs and signals an MPI launcher, which may be below any number of wrappers.

Intel MPI's mpirun and many sites' own are scripts that neither `exec` the real one nor pass a
signal on. So signals go to the topmost process that handles them, and a wrapper may die first.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.processes import linux, process_tree
from elastic_mpi.site.processes.fence import Killer
from elastic_mpi.site.processes.signals import WARNINGS

# A shell with a trap on EXIT catches every signal, only to run the trap and die.
_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "ksh93", "zsh", "csh", "tcsh", "busybox"})


def shield() -> None:
    """Make a new child block all warnings but SIGUSR1, and die with `launch`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, WARNINGS - {signal.SIGUSR1})
    linux.die_with_parent()


class RunningLauncher:
    """The launcher's command as a child process, and any real launchers that it wraps."""

    def __init__(self, argv: list[str], environment: dict[str, str]) -> None:
        linux.adopt_orphans()
        try:
            self._command = subprocess.Popen(argv, env=environment, preexec_fn=shield)
        except OSError as error:
            raise ElasticMPIError(
                f"Cannot run {argv[0]!r}: {error.strerror}. Load your MPI's module first."
            ) from None
        # These are the real launchers below the command, by pid.
        self._wrapped: dict[int, Killer] = {}
        self._code: int | None = None

    def poll(self) -> int | None:
        """Return the launcher's exit code, or None while it runs."""
        code = self._command.poll()
        if code is None:
            self._find_wrapped()
            return None
        if code >= 0:
            return code
        for pid in list(self._wrapped):  # A signal has killed their wrapper.
            with contextlib.suppress(ChildProcessError):  # It is below another wrapper.
                ended, status = os.waitpid(pid, os.WNOHANG)
                self._code = os.waitstatus_to_exitcode(status) if ended else self._code
        self._forget_ended()
        if self._wrapped:
            return None
        return code if self._code is None else self._code

    def warn(self) -> bool:
        """Send SIGUSR1. Return False if no process takes it, as may be so just after the start."""
        listeners = self._listeners()
        _send(listeners, signal.SIGUSR1)
        return bool(listeners)

    def interrupt(self) -> None:
        _send(self._listeners() or [self._command.pid], signal.SIGINT)

    def kill(self) -> None:
        self._find_wrapped()
        while self._wrapped:
            self._wrapped.popitem()[1].close()
        self._command.kill()
        self._command.wait()

    def _listeners(self) -> list[int]:
        if self._command.returncode is None:
            return _topmost_listeners(self._command.pid)
        return list(self._wrapped)

    def _find_wrapped(self) -> None:
        self._forget_ended()
        for pid in set(self._listeners()) - {self._command.pid, *self._wrapped}:
            self._wrapped[pid] = Killer(pid)

    def _forget_ended(self) -> None:
        for pid in [pid for pid in self._wrapped if not os.path.exists(f"/proc/{pid}")]:
            self._wrapped.pop(pid).spare()


def _topmost_listeners(pid: int) -> list[int]:
    if linux.program_of(pid) not in _SHELLS and linux.handles(pid, signal.SIGUSR1):
        return [pid]
    return [found for child in process_tree.children(pid) for found in _topmost_listeners(child)]


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
