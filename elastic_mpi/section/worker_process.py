"""A rank's worker as a child process: its start, its end, and the evidence of how it ended."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from typing import NoReturn

from elastic_mpi.core.messages import WorkerEnded
from elastic_mpi.section.worker_handle import WorkerHandle, WorkerMain
from elastic_mpi.site import environment, linux

TAIL_BYTES = 4000
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_DUMP_STACK = signal.SIGRTMAX


class WorkerProcess(WorkerHandle):
    def __init__(self, serial: int, main: WorkerMain, inherited: set[int]) -> None:
        """`inherited` are the descriptors that belong to the program, not to the rank."""
        super().__init__(serial)
        self._spared = set(linux.children(os.getpid()))
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115
        self._tail = b""
        self._verdict: tuple[str, str] | None = None
        self._stderr, stderr = os.pipe()
        self._caught, caught = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.set_blocking(self._stderr, False)
        # Until the child has handlers of its own, it would note a signal as if it were the rank.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = linux.fork(lambda: self._be_the_worker(main, inherited, stderr, caught))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        with contextlib.suppress(OSError):  # whichever of the two comes first does it
            os.setpgid(self.pid, self.pid)
        self._group_killers = {self.pid: linux.GroupKiller(self.pid)}
        self._theirs.close()
        os.close(stderr)
        os.close(caught)
        self._open = {self._stderr, self._caught}

    def descriptors(self) -> list[int]:
        return [*super().descriptors(), *self._open]

    def family(self) -> list[int]:
        """The worker, then all that its tasks have started."""
        orphans = set(linux.children(os.getpid())) - self._spared - {self.pid}
        return linux.with_descendants([self.pid, *orphans])

    def guard(self, family: list[int]) -> None:
        """Reap orphans, and see that groups which tasks have made will die with the rank."""
        groups = {self.pid}
        for pid in family[1:]:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
            with contextlib.suppress(ProcessLookupError):
                groups.add(os.getpgid(pid))
        groups.discard(os.getpgrp())
        for group in groups - self._group_killers.keys():
            self._group_killers[group] = linux.GroupKiller(group)
        for group in self._group_killers.keys() - groups:
            if not _exists(group):
                self._group_killers.pop(group).close()

    def kill(self, how: str, cause: str) -> None:
        if self._verdict is None:
            self._verdict = how, cause
            if how == "memory":
                os.kill(self.pid, _DUMP_STACK)
                time.sleep(0.02)
        os.kill(self.pid, signal.SIGKILL)

    def poll(self) -> WorkerEnded | None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if pid:
            self._end_the_family()
        self._listen()
        if signal.SIGTERM in self._read(self._caught) and self.signalled_at is None:
            self.signalled_at = time.monotonic()
        self._relay_stderr()
        if not pid:
            return None
        self._stack.seek(0)
        stack = self._stack.read(TAIL_BYTES).decode(errors="replace")
        self._release()
        how, cause = self._explain(os.waitstatus_to_exitcode(status))
        stderr = self._tail.decode(errors="replace")
        return WorkerEnded(self.serial, how, cause, self.shared.running(), stack, stderr)

    def _explain(self, code: int) -> tuple[str, str]:
        if self.closed or self.closing_since is not None:
            return "closed", self.closed or "its rank closed the worker"
        if code >= 0:
            return "exited", self.failure or f"exit code {code}"
        if -code == signal.SIGKILL:
            return self._verdict or ("killed", "SIGKILL, from the kernel or someone else")
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        cause = f"{name} ({signal.strsignal(-code) or 'unknown'})"
        return "faulted" if -code in _FAULTS else "killed", cause

    def _end_the_family(self) -> None:
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            if not (orphans := set(linux.children(os.getpid())) - self._spared):
                return
            for pid in linux.with_descendants(list(orphans)):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, os.WNOHANG)
            time.sleep(0.002)

    def _relay_stderr(self) -> None:
        if data := self._read(self._stderr):
            self._tail = (self._tail + data)[-TAIL_BYTES:]
            with contextlib.suppress(OSError):  # the launcher has gone
                while data:
                    data = data[os.write(2, data) :]

    def _read(self, descriptor: int) -> bytes:
        try:
            data = os.read(descriptor, 2**20)
        except BlockingIOError:
            return b""
        if not data:
            self._open.discard(descriptor)
        return data

    def _release(self) -> None:
        super()._release()
        for killer in self._group_killers.values():
            killer.close()
        self._stack.close()
        os.close(self._stderr)
        os.close(self._caught)
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(f"{self.scratch}.dirlock")

    # The child's side

    def _be_the_worker(self, main: WorkerMain, keep: set[int], stderr: int, caught: int) -> int:
        os.setpgid(0, 0)  # out of reach of the signals that a launcher forwards
        gc.freeze()  # so that the pages of the rank's imports stay shared
        os.dup2(stderr, 2)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        keep = keep - {int(os.environ.get("PMI_FD", -1))}
        keep |= {0, 1, 2, caught, self._theirs.fileno(), self._stack.fileno()}
        for descriptor in linux.open_descriptors() - keep:
            os.close(descriptor)
        for name in environment.of_the_launcher(os.environ):
            del os.environ[name]
        _take_over_signals(caught)
        self._leave_a_stack()
        try:
            return self._serve(main)
        except SystemExit as exit_:
            traceback.print_exc(file=open(self._stack.fileno(), "w", 1))  # noqa: SIM115
            return exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)

    def _leave_a_stack(self) -> None:
        stack, worker, real_exit = self._stack.fileno(), os.getpid(), os._exit
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(_DUMP_STACK, stack, all_threads=True)

        def exit_with_a_stack(status: int) -> NoReturn:
            if os.getpid() == worker:
                faulthandler.dump_traceback(stack, all_threads=False)
            real_exit(status)

        os._exit = exit_with_a_stack


def _take_over_signals(caught: int) -> None:
    """A SIGTERM is only passed to the rank, by a write that needs no GIL."""
    signal.set_wakeup_fd(caught, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # which the tasks' subprocesses inherit
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def be_an_ordinary_child() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.disable()

    os.register_at_fork(after_in_child=be_an_ordinary_child)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(random.getrandbits(32))  # or each new worker would repeat the last


def _exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
