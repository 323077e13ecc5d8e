"""Reads a worker's output, passes it on to the job's log, and notes whose it is.

If that log is full or nobody reads it, a task that prints waits, as it would in Dask. The rank does
not.
"""

from __future__ import annotations

import codecs
import contextlib
import os
import socket
import time
from dataclasses import dataclass, field

import msgspec

from elastic_mpi.core.supervision.excerpts import Excerpts, Writers
from elastic_mpi.engine.worker.printing import Announcement
from elastic_mpi.section.worker.shared_state import SharedState
from elastic_mpi.site.processes import linux, stderr

TAIL_BYTES = 4000
CHUNK = 2**20
STREAM_FROM = 2**14  # A writer that gives so many bytes in one read would soon fill the pipe.
LINE_TIMEOUT = 0.5  # The rest of a line gets this long, as an unbuffered `print` writes in pieces.
_Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(eq=False)
class _Pipe:
    """One pipe that the worker writes to."""

    descriptor: int
    stream: int
    # This is None for a standard stream, to which any running task may write.
    writers: Writers | None
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: _Decoder("backslashreplace"))
    held: bytes = b""  # This is the start of a line.
    held_since: float = 0.0

    def whole_lines(self, data: bytes, now: float, may_hold: bool) -> bytes:
        """Return what is due now. An unfinished line is held, so that no output lands inside it."""
        if not self.held or b"\n" in data:
            self.held_since = now
        data = self.held + data
        cut = data.rfind(b"\n") + 1
        if not may_hold or now - self.held_since >= LINE_TIMEOUT or len(data) - cut > CHUNK:
            cut = len(data)
        self.held = data[cut:]
        return data[:cut]


class Output:
    """The rank's ends of a worker's standard streams, and of the pipes that its tasks announce."""

    def __init__(self, shared: SharedState, excerpts: Excerpts) -> None:
        self._shared = shared
        self._excerpts = excerpts
        self.last_errors = b""
        self._just_read = 0
        out, its_out = os.pipe()
        errors, its_errors = os.pipe()
        self._standard = [_Pipe(out, 1, None), _Pipe(errors, 2, None)]
        self._own: list[_Pipe] = []
        self._announcements, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._announcements.setblocking(False)
        self._is_announcing = True
        for pipe in self._standard:
            os.set_blocking(pipe.descriptor, False)
        self.worker_ends = its_out, its_errors, theirs.detach()

    def descriptors(self) -> list[int]:
        pipes = [pipe.descriptor for pipe in (*self._standard, *self._own)]
        return pipes + [self._announcements.fileno()] * self._is_announcing

    @property
    def trickles(self) -> bool:
        """Return whether the last read found only a little output."""
        return 0 < self._just_read < STREAM_FROM

    def read(self, is_last: bool = False) -> None:
        """Pass on what is in the pipes, without blocking."""
        self._just_read = 0
        # Whoever wrote these bytes is still running, and what it printed before is in its own pipe.
        waiting = [linux.unread_bytes(pipe.descriptor) for pipe in self._standard]
        attempts = self._shared.attempts() if any(waiting) else []
        self._accept()
        may_hold = not (is_last or any(waiting))
        self._own = [
            pipe for pipe in self._own if self._pass_on(pipe, CHUNK, pipe.writers or (), may_hold)
        ]
        running = tuple((attempt.run_id, attempt.key) for attempt in attempts)
        self._standard = [
            pipe
            for pipe, size in zip(self._standard, waiting, strict=True)
            if (self._pass_on(pipe, size, running, may_hold=False) if size else _is_open(pipe))
        ]

    def close(self) -> None:
        self.read(is_last=True)
        for pipe in (*self._standard, *self._own):
            os.close(pipe.descriptor)
        self._announcements.close()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._is_announcing:
                message, descriptors, *_ = socket.recv_fds(self._announcements, 4096, 1)
                self._is_announcing = bool(message)
                for descriptor in descriptors:
                    os.set_blocking(descriptor, False)
                    os.set_inheritable(descriptor, False)
                    announced = msgspec.msgpack.decode(message, type=Announcement)
                    self._own.append(_Pipe(descriptor, *announced))

    def _pass_on(self, pipe: _Pipe, size: int, writers: Writers, may_hold: bool) -> bool:
        """Pass on up to `size` bytes from a pipe, and return whether it is still open."""
        try:
            data = os.read(pipe.descriptor, size)
            is_open = bool(data)
        except BlockingIOError:
            is_open = True
            data = b""
        self._just_read += len(data)
        now = time.monotonic()
        data = pipe.whole_lines(data, now, may_hold and is_open)
        if text := pipe.decoder.decode(data, final=not is_open):
            self._excerpts.add(writers, text, now)
        if data:
            if pipe.stream == 2:
                self.last_errors = (self.last_errors + data)[-TAIL_BYTES:]
            stderr.relay(pipe.stream, data)
        if not is_open:
            os.close(pipe.descriptor)
        return is_open


def _is_open(pipe: _Pipe) -> bool:
    """Close a pipe that is spent, and return whether it is still open."""
    if linux.is_spent(pipe.descriptor):
        os.close(pipe.descriptor)
        return False
    return True
