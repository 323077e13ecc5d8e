"""Runs a rank's worker as a child process, and collects the evidence of how it ended."""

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
from elastic_mpi.core.pool.reasons import Death, EndReason
from elastic_mpi.core.pool.worker_lease import WorkerLease
from elastic_mpi.core.supervision.excerpts import Excerpts
from elastic_mpi.section.worker.child import DUMP_STACK, ChildEnds, WorkerChild
from elastic_mpi.section.worker.handle import LEASE_EXPIRED, WorkerHandle, WorkerMain
from elastic_mpi.section.worker.output import Output
from elastic_mpi.section.worker.scratch import REMOVAL_TIMEOUT, remove_scratch
from elastic_mpi.section.worker.stacks import Stacks
from elastic_mpi.site.jobs import job_steps
from elastic_mpi.site.processes import linux, process_tree, stderr
from elastic_mpi.site.processes.fence import Killer
from elastic_mpi.site.processes.forking import Inheritance
from elastic_mpi.site.processes.signals import JOB_WIDE_SIGNALS, TERMINATIONS

STACK_BYTES = 4000
KILL_TIMEOUT = 2.0  # On a file system that hangs, even SIGKILL may not end it.
# Some orphans, such as a compressor, finish by themselves once their input has closed.
ORPHANS_GRACE = 1.0
FAMILY_TIMEOUT = 3.0
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_CREDENTIALS = struct.Struct("iII")


class WorkerProcess(WorkerHandle):
    """A worker in a fork of its rank. Nothing that it or its tasks have started outlives it."""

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
        # This is what ended it while it closed, if its rank did not.
        self.closing_failure: str | None = None
        self._spared = set(process_tree.adopted(os.getpid()))
        self._killed_for: Death | None = None
        self._killed_at = math.inf
        self._has_told = False
        self._ended_at: float | None = None
        self._orphans_grace = 0.0
        self._exit_code = -signal.SIGKILL.value
        self._cancelling: threading.Thread | None = None
        self._removal: Future[None] | None = None
        self._output = Output(self.shared, excerpts)
        self._stacks = Stacks()
        self._stack, its_stack = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        self._caught, its_caught = socket.socketpair(type=kind)
        self._caught.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        ends = ChildEnds(
            rank=self._theirs.detach(),
            caught=its_caught.detach(),
            stack=its_stack,
            output=self._output.worker_ends,
            stacks=self._stacks.worker_ends,
        )
        child = WorkerChild(main, self.shared, ends, inheritance, is_first=serial == 0)
        # Until the child has handlers of its own, it would note a signal as if it were the rank.
        with linux.blocking(signal.valid_signals()):
            self.pid = linux.fork(child)
        with contextlib.suppress(OSError):  # Whichever of the two comes first does it.
            os.setpgid(self.pid, self.pid)
        self._group_killers: dict[int, Killer] = {}
        self.guard([self.pid])
        for descriptor in ends.all():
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
        """Reap orphans, and ensure that the groups of tasks die with the rank or the lease."""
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
            self._fence.set_targets({-group for group in self._group_killers})

    def kill(self, death: Death) -> None:
        if self._ended_at is not None:
            return
        if self._killed_for is None:
            self._killed_for = death
            self._killed_at = time.monotonic()
            if death.how not in (
                EndReason.EXPIRED,
                EndReason.SIGNALLED,
            ):  # The stack shows the cause.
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
            self._check_process()
        elif self._has_told:
            self._tidy_up(time.monotonic() - self._ended_at)
        if self._has_told or not self._may_report_end():
            return None
        self._has_told = True
        how, cause = self._explain(self._exit_code)
        tail = self._output.last_errors.decode(errors="replace")
        return WorkerEnded(self.serial, how, cause, self.shared.running(), self.stack, tail)

    def _check_process(self) -> None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        self._listen()
        self._note_signals()
        # Otherwise the task waits for the log, as it would in Dask.
        if pid or not stderr.is_behind():
            self._output.read(is_last=bool(pid))
        if not pid:
            return
        self._ended_at = time.monotonic()
        code = os.waitstatus_to_exitcode(status)
        self._exit_code = code
        if code and self.closed and not self._killed_for:
            self.closing_failure = _in_words(code)
        self._read_stack()
        if self.closed and not code and not self.shared.running():
            self._orphans_grace = ORPHANS_GRACE
        elif sruns := self._kill(self.orphans()) | self.sruns.keys():
            self._cancelling = job_steps.cancel_in_the_background(sruns)
        self._fence.close()

    def _may_report_end(self) -> bool:
        """Return whether the end may be reported, upon which its tasks run elsewhere at once."""
        if self._ended_at is not None:
            return not (self._cancelling and self._cancelling.is_alive())
        is_unkillable = time.monotonic() - self._killed_at > KILL_TIMEOUT
        return is_unkillable or bool(self.closed and not self.shared.running())

    def _explain(self, code: int) -> Death:
        if self._fence.has_fired or (
            self._killed_for and self._killed_for.how is EndReason.EXPIRED
        ):
            return LEASE_EXPIRED
        if self.closed or self.is_dismissed:
            return Death(EndReason.CLOSED, self.closed or "its rank closed the worker")
        if code >= 0 and self.failure:
            return Death(EndReason.RAISED, self.failure)
        if code >= 0:
            return Death(EndReason.EXITED, _in_words(code))
        if -code == signal.SIGKILL:
            by_another = Death(EndReason.KILLED, "SIGKILL, from the kernel or someone else")
            return self._killed_for or by_another
        return Death(
            EndReason.FAULTED if -code in _FAULTS else EndReason.SIGNALLED, _in_words(code)
        )

    def _note_signals(self) -> None:
        """Note the signals that the worker has caught.

        A fork by compiled code has the worker's handler too, but its signals do not count.
        """
        room = socket.CMSG_SPACE(_CREDENTIALS.size)
        with contextlib.suppress(BlockingIOError):
            while True:
                numbers, [(_, _, credentials)], *_ = self._caught.recvmsg(16, room)
                is_its_own = _CREDENTIALS.unpack(credentials)[0] == self.pid
                self.was_warned |= is_its_own and not JOB_WIDE_SIGNALS.isdisjoint(numbers)
                if is_its_own and not TERMINATIONS.isdisjoint(numbers):
                    self.signalled_at = self.signalled_at or time.monotonic()

    def _read_stack(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.stack += os.read(self._stack, 2**16).decode(errors="replace")
        if self._killed_for is None or self._killed_for.how is not EndReason.CLOSED:
            self.stack = self.stack[:STACK_BYTES]

    def orphans(self) -> set[int]:
        return set(process_tree.adopted(os.getpid())) - self._spared - {self.pid}

    def _kill(self, orphans: set[int]) -> set[int]:
        """Kill these orphans with their descendants, and return the sruns among them."""
        sruns = job_steps.kill_with_descendants(orphans)
        for pid in orphans:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return sruns

    def _tidy_up(self, waited: float) -> None:
        """End the orphans of a dead worker, then close its pipes and remove its scratch folder."""
        if self._removal is None:
            orphans = self.orphans()
            if orphans and waited < self._orphans_grace:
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
