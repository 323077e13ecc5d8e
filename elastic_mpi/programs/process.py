"""A program's process, and the thread that looks after it while its task waits."""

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
from elastic_mpi.site.processes.signals import SWEEPS

STEP = 0.05
SETTLES_IN = 0.2  # a younger program may not have its own signals yet
LAUNCHER_TIMEOUT = 3.0  # to end by itself, and remove its files
SIBLINGS_TIMEOUT = 1.0  # the other ranks may be about to say what has gone wrong
LOOK_AT_SIGNALS_EVERY = 1.0
# Its descendants inherit this variable, so a daemon can be found when it has lost its parents.
MARK = "ELASTIC_MPI_PROGRAM"


class Program(subprocess.Popen[Any]):
    """In a process group of its own, which dies with the worker."""

    def __init__(
        self, argv: Sequence[str], tethers: RankConnections | None, **options: Any
    ) -> None:
        if not options.get("start_new_session"):
            options["process_group"] = 0
        self._mark, given = secrets.token_hex(8), options.get("env")
        if given is None or LOCAL_RANK in given:  # An environment made from nothing stays as it is.
            options["env"] = {**(os.environ if given is None else given), MARK: self._mark}
        super().__init__(argv, **options)
        self._killer, self._connections = Killer(-self.pid), tethers
        self._reaping, self._has_ended = threading.Lock(), threading.Event()
        # Another task may keep the GIL from the watching thread at every step.
        self._age = AwakeClock(clamps=True)
        self._cut_at = math.inf
        self._signals_due = LOOK_AT_SIGNALS_EVERY
        self._may_hear = self._was_seen_draining = False
        self._terminated: set[int] = set()
        self.was_warned = self.has_timed_out = False

    @property
    def age(self) -> float:
        """The seconds for which the program has run, less any suspension of its job."""
        return self._age.seconds

    @property
    def was_deaf(self) -> bool:
        """Whether none of its processes is seen to have undone the shield, up to a warning."""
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
                        self._mind_the_shield(task.draining)

        def repeat() -> None:
            jobs = Jobs(step)
            while not self._has_ended.wait(STEP):
                jobs.run()

        self._age.read(time.monotonic())
        threading.Thread(target=repeat, name="program", daemon=True).start()

    def wait(self, timeout: float | None = None) -> int:
        """It takes no `timeout`, which `watch` keeps."""
        if self.returncode is None:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            with self._reaping, subprocesses.uncounted():
                self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._has_ended.set()
            if self.was_warned:  # Its task runs again.
                self._kill_what_it_started()
            if self._connections or self.was_warned:
                self._killer.close()
            else:  # as with subprocess.run, what it has left in the background goes on
                self._killer.spare()
        return int(self.returncode)

    def kill(self) -> None:
        """With all that it has started."""
        if self.returncode is None:
            self._kill_what_it_started(self.pid)

    def _kill_what_it_started(self, *known: int) -> None:
        marked = process_tree.with_variable(f"{MARK}={self._mark}")
        sruns = job_steps.kill_with_all_they_started({*known, *marked})
        if known:
            process_tree.signal_all([-self.pid], signal.SIGKILL)
        with subprocesses.uncounted():
            job_steps.cancel_steps_of(sruns)

    def _step(self, task: CurrentTask, timeout: float, warning: int | None) -> None:
        age, tethers = self.age, self._connections
        self.has_timed_out |= age >= timeout
        if self.has_timed_out or task.is_abandoned:
            self._cut_at = min(self._cut_at, age)
        if tethers:
            tethers.listen(task.guards_may_run_for)
            if tethers.has_failed:
                self._cut_at = min(self._cut_at, age + SIBLINGS_TIMEOUT)
            if age >= self._cut_at:
                tethers.cut()
        if age >= self._cut_at + (LAUNCHER_TIMEOUT if tethers else 0):
            self.kill()
        elif task.draining and warning and not self.was_warned and age >= SETTLES_IN:
            self._warn(warning)

    def _warn(self, number: int) -> None:
        if self._connections is None:
            os.kill(self.pid, number)
        elif self._connections.are_all_there:
            self._connections.send(number)
        else:
            return
        self.was_warned = True

    def _mind_the_shield(self, draining: bool) -> None:
        if self.age < self._signals_due and draining == self._was_seen_draining:
            return
        self._signals_due, self._was_seen_draining = self.age + LOOK_AT_SIGNALS_EVERY, draining
        family = process_tree.with_descendants([self.pid])
        self._may_hear |= process_tree.any_would_notice(family, SWEEPS)
        if not draining:  # A SIGTERM that the section knows nothing of is meant, as `timeout`'s is.
            pending = {pid for pid in family if linux.is_pending(pid, signal.SIGTERM)}
            process_tree.signal_all(pending & self._terminated, signal.SIGKILL)
            self._terminated = pending
