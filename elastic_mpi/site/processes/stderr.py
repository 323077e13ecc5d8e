"""Writes a process's log and the output that it relays, without blocking if nobody reads them."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Iterator

BEHIND_BYTES = 2**20
MAX_BYTES = 2**23
# A line is awaited this long, so that a kill does not take the last lines of a working log.
LINE_TIMEOUT = 0.05
EXIT_TIMEOUT = 5.0


class _StderrBacklog:
    """A bounded queue of output. A hung disk or a full pipe stops only its writing thread."""

    def __init__(self) -> None:
        self.size = 0
        self._dropped = 0
        self._pieces: deque[tuple[int, bytes] | None] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, name="stderr", daemon=True).start()

    def add(self, descriptor: int, data: bytes, timeout: float) -> None:
        """Queue data, or drop it if the queue is full. Wait for its write if the log keeps up."""
        with self._changed:
            if self.size > MAX_BYTES:
                self._dropped += len(data)
                return
            keeps_up = not self.size
            self._append(descriptor, data)
            if keeps_up:
                self._changed.wait_for(lambda: not self.size, timeout)

    def close(self) -> None:
        with self._changed:
            while self.size and self._changed.wait(EXIT_TIMEOUT):
                pass
            self._pieces.append(None)
            self._changed.notify_all()

    def _append(self, descriptor: int, data: bytes) -> None:
        self._pieces.append((descriptor, data))
        self.size += len(data)
        self._changed.notify_all()

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces)
                piece = self._pieces.popleft()
                if piece is None:
                    return
            _write(*piece)
            with self._changed:
                self.size -= len(piece[1])
                if self._dropped and not self.size:
                    dropped = self._dropped
                    self._dropped = 0
                    self._append(2, b"elastic-mpi: The log stalled, and lost %d bytes.\n" % dropped)
                self._changed.notify_all()


_backlog: _StderrBacklog | None = None


@contextlib.contextmanager
def never_blocking() -> Iterator[None]:
    """Send this process's log and relayed output through a backlog while the block runs."""
    global _backlog
    backlog = _StderrBacklog()
    _backlog = backlog
    try:
        yield
    finally:
        _backlog = None
        backlog.close()


def _drop_parent_backlog() -> None:
    global _backlog
    _backlog = None


os.register_at_fork(after_in_child=_drop_parent_backlog)


def is_behind() -> bool:
    """Return whether the log is so far behind that writers who can wait should."""
    return _backlog is not None and _backlog.size > BEHIND_BYTES


def relay(descriptor: int, data: bytes) -> None:
    """Pass on what another process has written."""
    if _backlog:
        _backlog.add(descriptor, data, 0)
    else:
        _write(descriptor, data)


class LogStream:
    """A stream for a `logging.StreamHandler`, which goes through the backlog if there is one."""

    def write(self, text: str) -> None:
        real = sys.__stderr__
        if _backlog and real and sys.stderr is real:
            _backlog.add(2, text.encode(real.encoding, "backslashreplace"), LINE_TIMEOUT)
            return
        with contextlib.suppress(OSError):  # The launcher has gone, and the rank must still save.
            sys.stderr.write(text)
            sys.stderr.flush()


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # The launcher has gone, or the log's disk is full.
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
