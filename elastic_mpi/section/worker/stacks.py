"""Takes the stacks of a running worker, which must never disturb a task."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import socket
import threading

from elastic_mpi.site.processes import linux

_SIGNAL = signal.SIGRTMAX - 1
GIL_TIMEOUT = 1.0
DUMP_SECONDS = 0.1
MAX_BYTES = 2**22


def serve_stacks(requests: int, file: int) -> None:
    """Answer the rank's requests for stacks. Call this in the worker."""

    def answer() -> None:
        with contextlib.suppress(OSError):  # The rank has gone.
            while number := os.read(requests, 1):
                faulthandler.dump_traceback(file)
                os.write(requests, number)

    threading.Thread(target=answer, name="stacks", daemon=True).start()
    faulthandler.register(_SIGNAL, file)


def own_stacks() -> str:
    """Return a dump of all threads of this process."""
    with open(linux.memory_file(), "w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read()


class Stacks:
    """The rank's side of a request for its worker's stacks.

    A thread of the worker writes them, which is safe but needs the GIL. If it does not get that, no
    Python frame is changing, and so a signal's handler can safely read them.
    """

    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair()
        self._requests.setblocking(False)
        self._file = linux.memory_file()
        self.worker_ends = theirs.detach(), os.dup(self._file)
        self._number = 0
        self._asked_at: float | None = None
        self._signalled_at: float | None = None

    def take(self, pid: int, now: float) -> tuple[str, str] | None:
        """Return the dump and a remark on it, or None if this must be called again."""
        if self._asked_at is None:
            self._ask(now)
            return None
        if self._has_answered():
            return self._finish("")
        if linux.is_stopped(pid):
            return self._finish("Its worker's process is stopped.")
        if self._signalled_at is None and now - self._asked_at >= GIL_TIMEOUT:
            self._signalled_at = now
            os.kill(pid, _SIGNAL)  # It goes to the main thread, and interrupts no task's call.
        elif self._signalled_at is not None and now - self._signalled_at >= DUMP_SECONDS:
            if os.fstat(self._file).st_size:
                return self._finish("A thread of its worker holds the GIL.")
            if now - self._signalled_at >= GIL_TIMEOUT:
                return self._finish("Its worker takes no signal, as on a file system that hangs.")
        return None

    def close(self) -> None:
        self._requests.close()
        os.close(self._file)

    def _ask(self, now: float) -> None:
        os.ftruncate(self._file, 0)
        os.lseek(self._file, 0, os.SEEK_SET)
        self._number = (self._number + 1) % 256
        self._asked_at = now
        with contextlib.suppress(OSError):  # It has ended, or has left many requests unread.
            self._requests.send(bytes([self._number]))

    def _has_answered(self) -> bool:
        try:
            return self._requests.recv(2**16)[-1:] == bytes([self._number])
        except OSError:
            return False

    def _finish(self, remark: str) -> tuple[str, str]:
        self._asked_at = None
        self._signalled_at = None
        return os.pread(self._file, MAX_BYTES, 0).decode(errors="replace"), remark
