"""Reads a worker's output, passes it on to the job's log, and notes whose it is."""

from __future__ import annotations

import codecs
import contextlib
import os
import socket
import time
from dataclasses import dataclass, field

import msgspec

from elastic_mpi.core.excerpts import Excerpts, Writers
from elastic_mpi.engine.worker.printing import Announcement
from elastic_mpi.section.shared_state import SharedState
from elastic_mpi.site import linux, stderr

TAIL_BYTES = 4000
CHUNK = 2**20
STREAM_FROM = 2**14  # in one read. Its writer would soon fill the pipe
_Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(eq=False)
class _Pipe:
    descriptor: int
    stream: int
    writers: Writers | None  # None for a standard stream, to which any running task may write
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: _Decoder("backslashreplace"))


class Output:
    def __init__(self, shared: SharedState, excerpts: Excerpts) -> None:
        self._shared, self._excerpts = shared, excerpts
        self.last_errors = b""
        self._just_read = 0
        (out, its_out), (errors, its_errors) = os.pipe(), os.pipe()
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
        return 0 < self._just_read < STREAM_FROM

    def read(self) -> None:
        self._just_read = 0
        # Whoever wrote these bytes is still running, and what it printed before is in its own pipe.
        waiting = [linux.unread_bytes(pipe.descriptor) for pipe in self._standard]
        attempts = self._shared.attempts() if any(waiting) else []
        self._accept()
        self._own = [pipe for pipe in self._own if self._pass_on(pipe, CHUNK, pipe.writers or ())]
        running = tuple((attempt.run_id, attempt.key) for attempt in attempts)
        self._standard = [
            pipe
            for pipe, size in zip(self._standard, waiting, strict=True)
            if (self._pass_on(pipe, size, running) if size else _is_open(pipe))
        ]

    def close(self) -> None:
        self.read()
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

    def _pass_on(self, pipe: _Pipe, size: int, writers: Writers) -> bool:
        """Returns whether it is still open."""
        try:
            data = os.read(pipe.descriptor, size)
        except BlockingIOError:
            return True
        self._just_read += len(data)
        if text := pipe.decoder.decode(data, final=not data):
            self._excerpts.add(writers, text, time.monotonic())
        if not data:
            os.close(pipe.descriptor)
            return False
        if pipe.stream == 2:
            self.last_errors = (self.last_errors + data)[-TAIL_BYTES:]
        stderr.relay(pipe.stream, data)
        return True


def _is_open(pipe: _Pipe) -> bool:
    if is_spent := linux.is_spent(pipe.descriptor):
        os.close(pipe.descriptor)
    return not is_spent
