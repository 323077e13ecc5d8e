"""Gives a task that prints, or starts a subprocess, pipes of its own to the rank.

What compiled code and other threads write still goes to the worker's standard output and error.
The rank ascribes that to whatever is running, so a task does not end while any of it is unread.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TextIO, cast

import msgspec

from elastic_mpi.core.supervision.excerpts import Writers, label_of
from elastic_mpi.engine.current import current_task
from elastic_mpi.engine.worker.tracebacks import WrappersHidden
from elastic_mpi.site.processes import linux

READ_TIMEOUT = 0.2
PAUSE_AFTER_STALL = 5.0
_IOLBF = 1


class Announcement(NamedTuple):
    """Goes to the rank along with the read end of a pipe, and says who writes to it."""

    stream: int  # It is 1 for standard output, and 2 for standard error.
    writers: Writers


class _StandardStream(NamedTuple):
    file: TextIO
    pipe: int  # This duplicates the file's descriptor, which a task may point elsewhere.
    inode: int


class _Capture:
    """The pipes of one worker's tasks, which are opened on first use."""

    def __init__(self, rank: socket.socket, standard: dict[int, _StandardStream]) -> None:
        self._rank = rank
        self.standard = standard
        self._loop_thread = threading.get_ident()
        # These are the files of each task. Those under None are the event loop's.
        self._files: dict[object, dict[int, TextIO]] = {None: {}}
        self._running: dict[object, tuple[int, object]] = {}  # This has each task's run id and key.
        self._paused_until = 0.0

    def on_task_start(self, task: object, run_id: int, key: object) -> None:
        self._running[task] = run_id, key

    def on_task_end(self, task: object) -> None:
        del self._running[task]
        for file in self._files.pop(task, {}).values():
            with contextlib.suppress(OSError):  # The rank has gone.
                file.close()
        for stream, standard in self.standard.items():
            with contextlib.suppress(OSError, ValueError):  # A task has closed it.
                type(standard.file).flush(standard.file)
            self._wait_until_read(stream)

    def file_for(self, stream: int) -> TextIO | None:
        """Return the file for the caller's output, or None to use the standard stream."""
        task = current_task.get()
        is_the_loop = task is None and threading.get_ident() == self._loop_thread
        if task not in self._running and not is_the_loop:
            return None
        try:
            if os.fstat(stream).st_ino != self.standard[stream].inode:
                return None
            if task:
                self._wait_until_read(stream)  # This keeps the log in order.
            files = self._files.setdefault(task, {})
            return files.get(stream) or files.setdefault(stream, self._open(stream, task))
        except OSError:  # No descriptor is left, which is no reason to lose the text.
            return None

    def open_file(self, stream: int) -> TextIO | None:
        return self._files.get(current_task.get(), {}).get(stream)

    def drop_pipes(self) -> None:
        """Close the pipes without a flush, whose lock another thread may have held at the fork."""
        for files in self._files.values():
            for file in files.values():
                cast(Any, file.buffer).raw.close()

    def _open(self, stream: int, task: object) -> TextIO:
        known = self._running.get(task)
        writers = ((known[0], label_of(known[1])),) if known else ()
        read_end, write_end = os.pipe()
        try:
            message = msgspec.msgpack.encode(Announcement(stream, writers))
            socket.send_fds(self._rank, [message], [read_end])
        except OSError:
            os.close(write_end)
            raise
        finally:
            os.close(read_end)
        like = self.standard[stream].file
        return open(write_end, "w", buffering=1, encoding=like.encoding, errors=like.errors)

    def _wait_until_read(self, stream: int) -> None:
        pipe = self.standard[stream].pipe
        if linux.unread_bytes(pipe) and (began := time.monotonic()) >= self._paused_until:
            while linux.unread_bytes(pipe):
                if time.monotonic() - began > READ_TIMEOUT:
                    self._paused_until = began + PAUSE_AFTER_STALL
                    return
                time.sleep(0.0002)


_capture: _Capture | None = None


def capture(rank: socket.socket) -> None:
    """Start capturing output. Call this on the thread that is to run the worker's loop."""
    global _capture
    files = {1: sys.__stdout__, 2: sys.__stderr__}
    standard = {n: _StandardStream(f, os.dup(n), os.fstat(n).st_ino) for n, f in files.items() if f}
    _capture = _Capture(rank, standard)
    for stream, (file, *_) in standard.items():
        _divert(file, stream)
    subprocess.Popen.__init__ = _divert_popen(subprocess.Popen.__init__)  # type: ignore[method-assign]
    libc = ctypes.CDLL(None)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _IOLBF, 0)
    os.register_at_fork(after_in_child=_release_in_fork)
    atexit.register(_release)


def on_task_start(task: object, run_id: int, key: object) -> None:
    if _capture:
        _capture.on_task_start(task, run_id, key)


def on_task_end(task: object) -> None:
    if _capture:
        _capture.on_task_end(task)


def _divert(file: Any, stream: int) -> None:
    """Divert a standard stream in place, as log handlers and libraries hold on to the object."""
    write = file.write
    flush = file.flush
    is_unbuffered = file.write_through
    # `print` writes a line in pieces, and finding the file takes two system calls.
    line_file: ContextVar[TextIO | None] = ContextVar("line_file", default=None)

    def diverted_write(text: str) -> int:
        own = line_file.get()
        if own is None or own.closed or _capture is None:
            own = _capture.file_for(stream) if _capture else None
        if own is None:
            return int(write(text))
        count = own.write(text)
        if is_unbuffered:
            own.flush()
        else:
            line_file.set(None if text.endswith("\n") else own)
        return count

    def diverted_flush() -> None:
        line_file.set(None)
        if _capture and (own := _capture.open_file(stream)):
            own.flush()
        flush()

    file.reconfigure(line_buffering=True)
    file.write = diverted_write
    file.flush = diverted_flush


def _divert_popen(start: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Popen.__init__` so that a task's subprocess inherits the task's pipes."""

    @functools.wraps(start)
    def diverted_start(process: object, *args: Any, **kwargs: Any) -> None:
        if _capture and current_task.get() and len(args) < 5:  # The fifth is `stdout`.
            for name, inherited in ("stdout", 1), ("stderr", 2):
                given = kwargs.get(name)
                stream = next(
                    (n for n, its in _capture.standard.items() if its.file is given), None
                )
                if (stream or given is None) and (own := _capture.file_for(stream or inherited)):
                    own.flush()
                    kwargs[name] = own
        with WrappersHidden():
            start(process, *args, **kwargs)

    return diverted_start


def _release_in_fork() -> None:
    """Have a fork write to the standard streams, because it may serve later tasks too."""
    if _capture:
        _capture.drop_pipes()
    _release()


def _release() -> None:
    global _capture
    if _capture:
        for file, *_ in _capture.standard.values():
            vars(file).pop("write", None)
            vars(file).pop("flush", None)
    _capture = None
