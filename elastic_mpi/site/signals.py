"""Signals are only noted. The loop that owns the process acts on them."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any

WARNINGS = frozenset({signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP})
ENDINGS = WARNINGS | {signal.SIGINT}


class Signals:
    """With `final`, they are ignored afterwards, so that a late one cannot spoil the exit code."""

    def __init__(self, *, final: bool = False) -> None:
        self.received: list[signal.Signals] = []  # each once, in order
        self.forward_to: int | None = None  # a child that should hear of them too
        self._final = final
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        self._wake, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if threading.current_thread() is threading.main_thread():
            for number in (*ENDINGS, signal.SIGCHLD):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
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
        return signal.SIGINT in self.received

    def fileno(self) -> int:
        """Readable after a signal or the end of a child, until `clear`."""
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
