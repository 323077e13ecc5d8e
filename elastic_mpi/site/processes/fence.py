"""Has the kernel kill processes when their guardian dies, or fails to put off a deadline.

A suspended job runs nothing, and all its processes wake together, so no process can do that in
time. But the kernel signals the *owner* of a descriptor when something happens to it, and the
owner can be a process group and the signal SIGKILL. A stopped process then dies at once, and one
in a frozen cgroup before its next instruction. This module needs only the standard library.

A POSIX timer can signal only its own process, so the timer here is a TCP socket that times out. It
shows as a few retransmissions on loopback.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import signal
import socket
import struct
import time

_IP_MINTTL = 21
_TCP_BEGINS_TO_COUNT = 0.5  # TCP begins to count its timeout at most so many seconds after a send.
_TIMER_SLACK = 1.07  # The kernel rounds the last of the doubling intervals up by an eighth.
_LONGEST = 7 * 86400.0
_HELD_UP = 0.03


def _kill_on_event(descriptor: int, target: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # It has just ended.
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, target)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


class Killer:
    """Kills a process or a group when it is closed, as it also is if this process dies."""

    def __init__(self, target: int) -> None:
        """Take a pid, or the negative number of a group, as kill(2) does."""
        self._ends = os.pipe()
        for end in self._ends:
            _kill_on_event(end, target)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)

    def spare(self) -> None:
        """Close this without killing the target."""
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        self.close()


class _Timer:
    """Kills a process or a group shortly before a deadline.

    A POSIX timer can signal only its own process. This is a socket that is connected to itself and
    drops all that it receives, so the byte that it has sent makes it time out.
    """

    def __init__(self, target: int, deadline: float) -> None:
        connection = socket.socket()
        self._socket = connection
        connection.bind(("127.0.0.1", 0))
        connection.connect(connection.getsockname())
        connection.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        _kill_on_event(connection.fileno(), target)
        # If this process is suspended meanwhile, the timer may fire before it is set again.
        with contextlib.suppress(TimeoutError):
            self._set(deadline)

    def _set(self, deadline: float) -> None:
        while True:
            now = time.monotonic()
            seconds = (min(deadline - now, _LONGEST) - _TCP_BEGINS_TO_COUNT) / _TIMER_SLACK
            timeout = max(1, int(1000 * seconds))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout)
            self._socket.send(b".")
            if time.monotonic() - now < _HELD_UP:  # Otherwise the timeout is out of date.
                return

    @property
    def has_fired(self) -> bool:
        try:
            self._socket.getpeername()
        except OSError:
            return True
        return False

    def cancel(self) -> bool:
        """Cancel the timer, and return whether it had already fired."""
        with self._socket:
            fcntl.fcntl(self._socket, fcntl.F_SETFL, 0)
            return self.has_fired


class Fence:
    """Kills its targets by a deadline on the monotonic clock, unless that is put off in time."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._timers: dict[int, _Timer] = {}
        self._has_fired = False

    @property
    def has_fired(self) -> bool:
        """Return whether any target has been killed."""
        self._has_fired |= any(timer.has_fired for timer in self._timers.values())
        return self._has_fired

    def set_targets(self, targets: set[int]) -> None:
        """Replace the targets, which are numbered as for kill(2)."""
        for target in self._timers.keys() - targets:
            self._has_fired |= self._timers.pop(target).cancel()
        for target in targets - self._timers.keys() if math.isfinite(self._deadline) else ():
            self._timers[target] = _Timer(target, self._deadline)

    def postpone(self, deadline: float) -> None:
        if deadline > self._deadline:
            self._deadline = deadline
            for target, timer in self._timers.items():
                self._timers[target] = _Timer(target, deadline)
                self._has_fired |= timer.cancel()

    def close(self) -> None:
        self.set_targets(set())
        self._deadline = math.inf
