"""Notes the signals that warn of a job's end. The loop that owns the process acts on them."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any

from elastic_mpi.core.pool.reasons import Preemption

# LSF begins to end a job with SIGINT. Flux sends SIGALRM at the time limit.
_IN_LSF = "LSB_JOBID" in os.environ and os.environ.get("LSB_INTERACTIVE") != "Y"
_FLUX_WARNINGS = {signal.SIGALRM} if "FLUX_JOB_ID" in os.environ else set()

# A batch system may send any of the job-wide signals to every process of a job.
TERMINATIONS = frozenset({signal.SIGTERM, signal.SIGINT} if _IN_LSF else {signal.SIGTERM})
JOB_WIDE_SIGNALS = TERMINATIONS | {signal.SIGUSR1, signal.SIGUSR2}
WARNINGS = JOB_WIDE_SIGNALS | {signal.SIGHUP, *_FLUX_WARNINGS}
ENDINGS = WARNINGS | {signal.SIGINT}


class Signals:
    """A context manager that records the signals that end a job, instead of dying of them.

    With `final`, they are ignored afterwards, so that a late one cannot spoil the exit code.
    """

    def __init__(self, *, final: bool = False) -> None:
        self.received: list[signal.Signals] = []  # Each is listed once, in order.
        self.forward_to: int | None = None  # This child should hear of them too.
        self._final = final
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        self._wake, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if threading.current_thread() is threading.main_thread():
            for number in (*ENDINGS, signal.SIGCHLD):
                # Under nohup, SIGHUP stays ignored.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._note)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDINGS)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            ignore = self._final and number in ENDINGS
            signal.signal(number, signal.SIG_IGN if ignore else handler or signal.SIG_DFL)
        os.close(self._wake)
        os.close(self._waker)

    @property
    def interrupted(self) -> bool:
        """Return whether a person has pressed Ctrl-C, and so wants the process to end now."""
        return signal.SIGINT in self.received and not _IN_LSF

    @property
    def reason(self) -> str | None:
        """Return the first signal as a reason to leave. All but Ctrl-C are a `Preemption`."""
        if not self.received:
            return None
        first = self.received[0]
        if first is signal.SIGINT and not _IN_LSF:
            return "it got SIGINT"
        return Preemption[first.name]

    def fileno(self) -> int:
        """Return a descriptor that is readable after a signal or a child's end, until `clear`."""
        return self._wake

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake, 4096)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number != signal.SIGCHLD and number not in self.received:
            self.received.append(signal.Signals(number))
            if self.forward_to:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.forward_to, number)
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")
