"""Runs a program's process, with a thread that watches it while its task waits."""

from __future__ import annotations

import math
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.engine.current import CurrentTask
from elastic_mpi.engine.worker import subprocesses
from elastic_mpi.programs.rank_connections import RankConnections
from elastic_mpi.runtime.periodic import Jobs
from elastic_mpi.site.jobs import job_steps
from elastic_mpi.site.processes import linux, process_tree
from elastic_mpi.site.processes.environment import LOCAL_RANK
from elastic_mpi.site.processes.fence import Killer
from elastic_mpi.site.processes.signals import JOB_WIDE_SIGNALS

STEP = 0.05
SETTLES_IN = 0.2  # A younger program may not have set up its own signals yet.
LAUNCHER_TIMEOUT = 3.0  # A launcher gets this long to end by itself and remove its files.
SIBLINGS_TIMEOUT = 1.0  # The other ranks may be about to say what has gone wrong.
CHECK_SIGNALS_EVERY = 1.0
# A program's descendants inherit this variable, by which a daemon without parents is found.
ID_VARIABLE = "ELASTIC_MPI_PROGRAM"


class Program(subprocess.Popen[Any]):
    """A task's program, in a process group of its own that dies with the worker."""

    def __init__(
        self, argv: Sequence[str], connections: RankConnections | None, **options: Any
    ) -> None:
        if not options.get("start_new_session"):
            options["process_group"] = 0
        self._id = secrets.token_hex(8)
        given = options.get("env")
        if given is None or LOCAL_RANK in given:  # An environment made from nothing stays as it is.
            options["env"] = {**(os.environ if given is None else given), ID_VARIABLE: self._id}
        super().__init__(argv, **options)
        self._killer = Killer(-self.pid)
        self._connections = connections
        self._reaping = threading.Lock()
        self._has_ended = threading.Event()
        # Another task may keep the GIL from the watching thread at every step.
        self._age = AwakeClock(clamps=True)
        self._cut_at = math.inf
        self._signals_due = CHECK_SIGNALS_EVERY
        self._may_hear = False
        self._was_seen_draining = False
        self._terminated: set[int] = set()
        self.was_warned = False
        self.has_timed_out = False

    @property
    def age(self) -> float:
        """Return the seconds for which the program has run, less any suspension of its job."""
        return self._age.seconds

    @property
    def stayed_shielded(self) -> bool:
        """Return whether the shield is known to have held in all its processes until a warning."""
        if self._connections:
            return not self._connections.may_have_heard
        return self._was_seen_draining and not self._may_hear

    def watch(
        self, task: CurrentTask, timeout: float | None, warning: int | None, *, is_shielded: bool
    ) -> None:
        """Start the thread that times the program, passes a warning on to it, and ends it."""

        def step() -> None:
            self._age.read(time.monotonic())
            with self._reaping:  # Until it is reaped, the pid is the program's.
                if self.returncode is None:
                    self._step(task, math.inf if timeout is None else timeout, warning)
                    if is_shielded and not self._connections:
                        self._check_shield(task.draining)

        def repeat() -> None:
            jobs = Jobs(step)
            while not self._has_ended.wait(STEP):
                jobs.run()

        self._age.read(time.monotonic())
        threading.Thread(target=repeat, name="program", daemon=True).start()

    def wait(self, timeout: float | None = None) -> int:
        """Wait for the program to end. `timeout` is ignored, because `watch` keeps the time."""
        if self.returncode is None:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            with self._reaping, subprocesses.uncounted():
                self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._has_ended.set()
            if self.was_warned:  # Its task runs again.
                self._kill_descendants()
            if self._connections or self.was_warned:
                self._killer.close()
            else:  # As with subprocess.run, what it has left in the background goes on.
                self._killer.spare()
        return int(self.returncode)

    def kill(self) -> None:
        """Kill the program and all that it has started."""
        if self.returncode is None:
            self._kill_descendants(self.pid)

    def _kill_descendants(self, *known: int) -> None:
        descendants = process_tree.with_variable(f"{ID_VARIABLE}={self._id}")
        sruns = job_steps.kill_with_descendants({*known, *descendants})
        if known:
            process_tree.signal_all([-self.pid], signal.SIGKILL)
        with subprocesses.uncounted():
            job_steps.cancel_steps_of(sruns)

    def _step(self, task: CurrentTask, timeout: float, warning: int | None) -> None:
        age = self.age
        connections = self._connections
        self.has_timed_out |= age >= timeout
        if self.has_timed_out or task.is_abandoned:
            self._cut_at = min(self._cut_at, age)
        if connections:
            connections.listen(task.guard_lease_seconds)
            if connections.has_failed:
                self._cut_at = min(self._cut_at, age + SIBLINGS_TIMEOUT)
            if age >= self._cut_at:
                connections.cut()
        if age >= self._cut_at + (LAUNCHER_TIMEOUT if connections else 0):
            self.kill()
        elif task.draining and warning and not self.was_warned and age >= SETTLES_IN:
            self._warn(warning)

    def _warn(self, number: int) -> None:
        if self._connections is None:
            os.kill(self.pid, number)
        elif self._connections.all_connected:
            self._connections.send(number)
        else:
            return
        self.was_warned = True

    def _check_shield(self, draining: bool) -> None:
        """Note any process that has undone the shield, and carry out a SIGTERM that it blocks."""
        if self.age < self._signals_due and draining == self._was_seen_draining:
            return
        self._signals_due = self.age + CHECK_SIGNALS_EVERY
        self._was_seen_draining = draining
        family = process_tree.with_descendants([self.pid])
        self._may_hear |= process_tree.any_receives(family, JOB_WIDE_SIGNALS)
        # A SIGTERM that the section knows nothing of is meant, as that of `timeout` is.
        if not draining:
            pending = {pid for pid in family if linux.is_pending(pid, signal.SIGTERM)}
            process_tree.signal_all(pending & self._terminated, signal.SIGKILL)
            self._terminated = pending
