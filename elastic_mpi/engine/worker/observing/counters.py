"""Counts the bytes that a thread or this process has read and written, as Linux does.

Compiled code and finished subprocesses count too, but sockets and mapped files do not.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

_OWN_THREAD = "/proc/thread-self/io"
_ARE_AVAILABLE = os.access(_OWN_THREAD, os.R_OK)


class Counts(NamedTuple):
    read: int = 0
    written: int = 0


class _CounterFile:
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class _ThreadCounts(threading.local):
    file: _CounterFile | None = None
    uncounted = Counts()


_thread = _ThreadCounts()
_uncounted_reads = 0  # All threads but the event loop's have read so many bytes that do not count.
_loop_threads: set[int] = set()
_files: dict[str, _CounterFile] = {}


class MeterReading(NamedTuple):
    """The bytes that an attempt's thread has read and written, and that all threads have read."""

    by_thread: int
    written: int
    by_all: int


class Meter:
    """Measures one attempt. Where it cannot, anything may have been read and written."""

    def __init__(self, loop_thread: int) -> None:
        _loop_threads.add(loop_thread)
        self._loop_thread = loop_thread
        self._thread = 0
        self._of_thread = Counts()
        self._of_process: int | None = None

    def start(self, *, with_all_threads: bool) -> None:
        if _ARE_AVAILABLE:
            self._thread = threading.get_native_id()
            self._of_process = _read_by_process(self._loop_thread) if with_all_threads else None
            self._of_thread = _of_thread()

    def read(self) -> MeterReading:
        if threading.get_native_id() != self._thread:
            return MeterReading(0, sys.maxsize, sys.maxsize)
        now = _of_thread()
        read = now.read - self._of_thread.read
        by_all = read
        if self._of_process is not None:
            by_all = max(read, _read_by_process(self._loop_thread) - self._of_process)
        return MeterReading(read, now.written - self._of_thread.written, by_all)


def _of_thread() -> Counts:
    if not _ARE_AVAILABLE:
        return Counts()
    if _thread.file is None:
        _thread.file = _CounterFile(_OWN_THREAD)
    read, written = _thread.uncounted
    total = _read(_thread.file)
    return Counts(total.read - read, total.written - written)


def _read_by_process(loop_thread: int) -> int:
    """Count the bytes that all threads but the event loop's have read, with their subprocesses."""
    uncounted = _uncounted_reads
    paths = "/proc/self/io", f"/proc/self/task/{loop_thread}/io"
    for path in paths:
        if path not in _files:
            _files[path] = _CounterFile(path)
    process, loop = (_read(_files[path]).read for path in paths)
    return process - loop - uncounted


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave out what this thread reads and writes meanwhile."""
    before = _of_thread()
    try:
        yield
    finally:
        after = _of_thread()
        leave_out(after.read - before.read, after.written - before.written)


def _read(file: _CounterFile) -> Counts:
    text = os.pread(file.descriptor, 256, 0)
    leave_out(len(text))
    words = text.split(None, 4)
    return Counts(int(words[1]), int(words[3]))


def leave_out(read: int, written: int = 0) -> None:
    global _uncounted_reads
    _thread.uncounted = Counts(_thread.uncounted.read + read, _thread.uncounted.written + written)
    if threading.get_native_id() not in _loop_threads:
        _uncounted_reads += read
