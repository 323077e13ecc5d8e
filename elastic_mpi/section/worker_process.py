"""A rank's worker as a child process: its start, its end, and the evidence of how it ended."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import struct
import threading
import time
from concurrent.futures import Future, wait

from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.reasons import Death, Ending
from elastic_mpi.core.pool.worker_lease import WorkerLease
from elastic_mpi.core.supervision.excerpts import Excerpts
from elastic_mpi.section.output import Output
from elastic_mpi.section.scratch import REMOVAL_TIMEOUT, remove_scratch
from elastic_mpi.section.stacks import Stacks
from elastic_mpi.section.worker_child import DUMP_STACK, WorkerChild
from elastic_mpi.section.worker_handle import LEASE_EXPIRED, WorkerHandle, WorkerMain
from elastic_mpi.site.jobs import job_steps
from elastic_mpi.site.processes import linux, process_tree, stderr
from elastic_mpi.site.processes.fence import Killer
from elastic_mpi.site.processes.forking import Inheritance
from elastic_mpi.site.processes.signals import SWEEPS, TERMINATIONS

STACK_BYTES = 4000
KILL_TIMEOUT = 2.0  # on a file system that hangs, even SIGKILL may not end it
ORPHANS_GRACE = 1.0  # to finish, for those that end with their input: a compressor, for one
FAMILY_TIMEOUT = 3.0
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_CREDENTIALS = struct.Struct("iII")


class WorkerProcess(WorkerHandle):
    def __init__(
        self,
        serial: int,
        main: WorkerMain,
        lease: WorkerLease,
        inheritance: Inheritance,
        excerpts: Excerpts,
    ) -> None:
        super().__init__(serial, lease)
        self.stack = ""
        self.spoilt_by: str | None = None  # what ended it, other than its rank, while it closed
        self._spared = set(process_tree.adopted(os.getpid()))
        self._killed_for: Death | None = None
        self._killed_at = math.inf
        self._has_told = False
        self._ended_at: float | None = None
        self._orphans_grace = 0.0
        self._exit_code = -signal.SIGKILL.value
        self._cancelling: threading.Thread | None = None
        self._removal: Future[None] | None = None
        self._output, self._stacks = Output(self.shared, excerpts), Stacks()
        self._stack, its_stack = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        self._caught, its_caught = socket.socketpair(type=kind)
        self._caught.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        child = WorkerChild(
            main,
            self.shared,
            self._theirs.detach(),
            its_caught.detach(),
            its_stack,
            self._output.worker_ends,
            self._stacks.worker_ends,
            inheritance,
            is_first=serial == 0,
        )
        # Until the child has handlers of its own, it would note a signal as if it were the rank.
        with linux.blocking(signal.valid_signals()):
            self.pid = linux.fork(child)
        with contextlib.suppress(OSError):  # whichever of the two comes first does it
            os.setpgid(self.pid, self.pid)
        self._group_killers: dict[int, Killer] = {}
        self.guard([self.pid])
        for descriptor in child.descriptors:
            os.close(descriptor)

    def descriptors(self) -> list[int]:
        if self._ended_at is not None:
            return []
        output = [] if stderr.is_behind() else self._output.descriptors()
        return [*super().descriptors(), self._caught.fileno(), *output]

    @property
    def trickles(self) -> bool:
        return self._ended_at is None and self._output.trickles

    def stacks(self, now: float) -> tuple[str, str] | None:
        return self._stacks.take(self.pid, now)

    def family(self) -> list[int]:
        return process_tree.with_descendants([self.pid, *self.orphans()])

    def guard(self, family: list[int]) -> None:
        """Reap orphans, and see that the groups of tasks die with the rank or the lease."""
        for pid in family[1:]:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        groups = {self.pid, *process_tree.groups_of(family[1:])}
        for group in groups - self._group_killers.keys():
            self._group_killers[group] = Killer(-group)
        for group in self._group_killers.keys() - groups:
            if not _exists(group):
                self._group_killers.pop(group).close()
        if self._ended_at is None:
            self._fence.enclose({-group for group in self._group_killers})

    def kill(self, death: Death) -> None:
        if self._ended_at is not None:
            return
        if self._killed_for is None:
            self._killed_for = death
            self._killed_at = time.monotonic()
            if death.how not in (Ending.EXPIRED, Ending.SIGNALLED):  # The stack shows the cause.
                os.kill(self.pid, DUMP_STACK)
                time.sleep(0.02)
                self._read_stack()
        os.kill(self.pid, signal.SIGKILL)

    @property
    def unfinished(self) -> str | None:
        if self._ended_at is not None or self._killed_for:
            return None
        return self.stage or self._why_not_closed()

    def poll(self) -> WorkerEnded | None:
        if self._ended_at is None:
            self._look()
        elif self._has_told:
            self._tidy_up(time.monotonic() - self._ended_at)
        if self._has_told or not self._runs_nothing():
            return None
        self._has_told = True
        how, cause = self._explain(self._exit_code)
        tail = self._output.last_errors.decode(errors="replace")
        return WorkerEnded(self.serial, how, cause, self.shared.running(), self.stack, tail)

    def _look(self) -> None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        self._listen()
        self._note_signals()
        if pid or not stderr.is_behind():  # else the task waits for the log, as it would in Dask
            self._output.read(is_the_last=bool(pid))
        if not pid:
            return
        self._ended_at = time.monotonic()
        self._exit_code = code = os.waitstatus_to_exitcode(status)
        if code and self.closed and not self._killed_for:
            self.spoilt_by = _in_words(code)
        self._read_stack()
        if self.closed and not code and not self.shared.running():
            self._orphans_grace = ORPHANS_GRACE
        elif sruns := self._kill(self.orphans()) | self.sruns.keys():
            self._cancelling = job_steps.cancel_in_the_background(sruns)
        self._fence.close()

    def _runs_nothing(self) -> bool:
        """Its tasks run elsewhere as soon as its end is reported."""
        if self._ended_at is not None:
            return not (self._cancelling and self._cancelling.is_alive())
        is_unkillable = time.monotonic() - self._killed_at > KILL_TIMEOUT
        return is_unkillable or bool(self.closed and not self.shared.running())

    def _explain(self, code: int) -> Death:
        if self._fence.has_fired or (self._killed_for and self._killed_for.how is Ending.EXPIRED):
            return LEASE_EXPIRED
        if self.closed or self.is_dismissed:
            return Death(Ending.CLOSED, self.closed or "its rank closed the worker")
        if code >= 0 and self.failure:
            return Death(Ending.RAISED, self.failure)
        if code >= 0:
            return Death(Ending.EXITED, _in_words(code))
        if -code == signal.SIGKILL:
            by_another = Death(Ending.KILLED, "SIGKILL, from the kernel or someone else")
            return self._killed_for or by_another
        return Death(Ending.FAULTED if -code in _FAULTS else Ending.SIGNALLED, _in_words(code))

    def _note_signals(self) -> None:
        """A fork by compiled code has the worker's handler too, but what it gets is its own."""
        room = socket.CMSG_SPACE(_CREDENTIALS.size)
        with contextlib.suppress(BlockingIOError):
            while True:
                numbers, [(_, _, credentials)], *_ = self._caught.recvmsg(16, room)
                is_its_own = _CREDENTIALS.unpack(credentials)[0] == self.pid
                self.was_swept |= is_its_own and not SWEEPS.isdisjoint(numbers)
                if is_its_own and not TERMINATIONS.isdisjoint(numbers):
                    self.signalled_at = self.signalled_at or time.monotonic()

    def _read_stack(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.stack += os.read(self._stack, 2**16).decode(errors="replace")
        if self._killed_for is None or self._killed_for.how is not Ending.CLOSED:
            self.stack = self.stack[:STACK_BYTES]

    # What it leaves behind

    def orphans(self) -> set[int]:
        return set(process_tree.adopted(os.getpid())) - self._spared - {self.pid}

    def _kill(self, orphans: set[int]) -> set[int]:
        """Return the sruns among those that were killed."""
        sruns = job_steps.kill_with_all_they_started(orphans)
        for pid in orphans:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return sruns

    def _tidy_up(self, waited: float) -> None:
        if self._removal is None:
            if (orphans := self.orphans()) and waited < self._orphans_grace:
                return self.guard([self.pid, *orphans])
            if orphans and waited < FAMILY_TIMEOUT:
                self._kill(orphans)
                return
            self._output.close()
            self._stacks.close()
            for killer in self._group_killers.values():
                killer.close()
            self._ours.close()
            self._caught.close()
            os.close(self._stack)
            self._removal = remove_scratch(self.scratch)
            wait([self._removal], 0.01)
        self.is_gone = self._removal.done() or waited > REMOVAL_TIMEOUT


def _in_words(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"{name} ({signal.strsignal(-code) or 'unknown'})"


def _exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
