"""Counts the bytes that a thread or this process has read and written, as Linux does.

Compiled code and finished subprocesses count too, but sockets and mapped files do not.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

_OWN_THREAD = "/proc/thread-self/io"
are_available = os.access(_OWN_THREAD, os.R_OK)


class Counts(NamedTuple):
    read: int = 0
    written: int = 0


class _CounterFile:
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class _ThisThread(threading.local):
    file: _CounterFile | None = None
    uncounted = Counts()


_thread = _ThisThread()
# This has the bytes that each thread has read and that do not count, by the thread's id.
_uncounted_reads: dict[int, int] = {}
_files: dict[str, _CounterFile] = {}


def of_thread() -> Counts:
    if not are_available:
        return Counts()
    if _thread.file is None:
        _thread.file = _CounterFile(_OWN_THREAD)
    read, written = _thread.uncounted
    total = _read(_thread.file)
    return Counts(total.read - read, total.written - written)


def read_by_process(loop_thread: int) -> int:
    """Count the bytes that all threads but the event loop's have read, with their subprocesses."""
    if not are_available:
        return 0
    uncounted = sum(count for id_, count in _uncounted_reads.copy().items() if id_ != loop_thread)
    paths = "/proc/self/io", f"/proc/self/task/{loop_thread}/io"
    for path in paths:
        if path not in _files:
            _files[path] = _CounterFile(path)
    process, loop = (_read(_files[path]).read for path in paths)
    return process - loop - uncounted


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave out what this thread reads and writes meanwhile."""
    before = of_thread()
    try:
        yield
    finally:
        after = of_thread()
        leave_out(after.read - before.read, after.written - before.written)


def _read(file: _CounterFile) -> Counts:
    text = os.pread(file.descriptor, 256, 0)
    leave_out(len(text))
    words = text.split(None, 4)
    return Counts(int(words[1]), int(words[3]))


def leave_out(read: int, written: int = 0) -> None:
    _thread.uncounted = Counts(_thread.uncounted.read + read, _thread.uncounted.written + written)
    id_ = threading.get_native_id()
    _uncounted_reads[id_] = _uncounted_reads.get(id_, 0) + read
