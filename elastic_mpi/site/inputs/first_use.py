"""Tells whether the first thing that happened to a file on this host was a write.

A file that changes while a program runs may be its output, or an input that somebody has edited. If
it was overwritten before any process here had read it, its old content was no input. Linux's
inotify sees that, also on a network file system.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import threading
import weakref

_READS = 0x1 | 0x10  # These are IN_ACCESS and IN_CLOSE_NOWRITE.
_WRITES = 0x2 | 0x400  # These are IN_MODIFY and IN_DELETE_SELF.
_ONCE = 0x80000000
_EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None)
_lock = threading.Lock()
_watches: weakref.WeakValueDictionary[int, FileWatch] = weakref.WeakValueDictionary()


class FileWatch:
    """Waits for the first use of one file, for as long as it is referred to."""

    def __init__(self, number: int) -> None:
        self._first_event = 0
        weakref.finalize(self, _libc.inotify_rm_watch, _queue(), number)

    @property
    def was_overwritten_unread(self) -> bool:
        _collect_events()
        return bool(self._first_event & _WRITES)


def watch(path: str) -> FileWatch | None:
    """Begin to watch a file. It gives None if the system allows no more watches."""
    _collect_events()
    with _lock:
        events = ctypes.c_uint32(_READS | _WRITES | _ONCE)
        number = _libc.inotify_add_watch(_queue(), os.fsencode(path), events)
        if number < 0:
            return None
        # Those who watch one file at the same time are given one number.
        found = _watches.get(number) or FileWatch(number)
        _watches[number] = found
        return found


@functools.cache
def _queue() -> int:
    return int(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def _collect_events() -> None:
    with _lock, contextlib.suppress(BlockingIOError):
        while _queue() >= 0:
            for number, event, *_ in _EVENT.iter_unpack(os.read(_queue(), 256 * _EVENT.size)):
                if found := _watches.get(number):
                    found._first_event = found._first_event or event
