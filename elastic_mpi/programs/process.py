"""A program's process, and the thread that looks after it while its task waits."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

from elastic_mpi.engine.current import CurrentTask
from elastic_mpi.engine.worker import subprocesses
from elastic_mpi.programs.tethers import Tethers
from elastic_mpi.site import linux

STEP = 0.05
LONGEST_STEP = 1.0  # a longer one was spent in a suspended job
SETTLES_IN = 0.2  # a younger program may not have its own signals yet
LAUNCHER_PATIENCE = 3.0  # to end by itself, and remove its files
SIBLINGS_PATIENCE = 1.0  # the other ranks may be about to say what has gone wrong
LOOK_FOR_SIGTERM_EVERY = 1.0


class Program(subprocess.Popen[Any]):
    """In a process group of its own, which dies with the worker."""

    def __init__(self, argv: Sequence[str], tethers: Tethers | None, **options: Any) -> None:
        if not options.get("start_new_session"):
            options["process_group"] = 0
        super().__init__(argv, **options)
        self._killer, self._tethers = linux.Killer(-self.pid), tethers
        self._reaping, self._has_ended = threading.Lock(), threading.Event()
        self.age, self._cut_at = 0.0, math.inf
        self._sigterms_due = LOOK_FOR_SIGTERM_EVERY
        self._terminated: set[int] = set()
        self.was_warned = self.has_timed_out = False

    def watch(self, task: CurrentTask, timeout: float | None, warning: int | None) -> None:
        def look_after() -> None:
            last = time.monotonic()
            while not self._has_ended.wait(STEP):
                before, last = last, time.monotonic()
                self.age += min(LONGEST_STEP, last - before)
                with self._reaping:  # until then the pid is the program's
                    if self.returncode is None:
                        self._step(task, math.inf if timeout is None else timeout, warning)

        threading.Thread(target=look_after, name="program", daemon=True).start()

    def wait(self, timeout: float | None = None) -> int:
        """It takes no `timeout`, which `watch` keeps."""
        if self.returncode is None:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            with self._reaping, subprocesses.uncounted():
                self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._has_ended.set()
            if self._tethers or (self.was_warned and self.returncode):
                self._killer.close()
            else:  # as with subprocess.run, what it has left in the background goes on
                self._killer.spare()
        return int(self.returncode)

    def kill(self) -> None:
        """With all that it has started."""
        if self.returncode is None:
            _kill(linux.with_descendants([self.pid]))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _step(self, task: CurrentTask, timeout: float, warning: int | None) -> None:
        age, tethers = self.age, self._tethers
        self.has_timed_out |= age >= timeout
        if self.has_timed_out or task.is_abandoned:
            self._cut_at = min(self._cut_at, age)
        if tethers:
            tethers.listen()
            if tethers.has_failed:
                self._cut_at = min(self._cut_at, age + SIBLINGS_PATIENCE)
            if age >= self._cut_at:
                tethers.cut()
        if age >= self._cut_at + (LAUNCHER_PATIENCE if tethers else 0):
            self.kill()
        elif not task.draining:
            self._finish_off_the_terminated()
        elif warning and not self.was_warned and age >= SETTLES_IN:
            self._warn(warning)

    def _warn(self, number: int) -> None:
        if self._tethers is None:
            os.kill(self.pid, number)
        elif self._tethers.are_all_there:
            self._tethers.send(number)
        else:
            return
        self.was_warned = True

    def _finish_off_the_terminated(self) -> None:
        """A SIGTERM that the section knows nothing of is meant, as is that of `timeout`."""
        if self.age >= self._sigterms_due and not self._tethers:
            self._sigterms_due = self.age + LOOK_FOR_SIGTERM_EVERY
            family = linux.with_descendants([self.pid])
            pending = {pid for pid in family if linux.is_pending(pid, signal.SIGTERM)}
            _kill(list(pending & self._terminated))
            self._terminated = pending


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
