"""A task's connections to the guards of its MPI program. Nothing here blocks but `close`."""

from __future__ import annotations

import contextlib
import json
import math
import secrets
import signal
import socket
import time
from dataclasses import dataclass
from typing import Any

CLOSE_TIMEOUT = 5.0
STRANGERS = 64
LAST_COMES_WITHIN = 300.0  # of the first. The others would wait for it without end


@dataclass(eq=False)
class _RankConnection:
    connection: socket.socket
    heard: bytes = b""
    is_a_guard: bool = False
    has_reported: bool = False


class RankConnections:
    def __init__(self, ip: str, ranks: int) -> None:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self._listener = socket.create_server((ip, 0), family=family, backlog=ranks + STRANGERS)
        self._listener.setblocking(False)
        self.address, self.token = self._listener.getsockname()[:2], secrets.token_hex(16)
        self.has_failed = self.has_expired = self.may_have_heard = False
        # When the first rank has failed, and its code, which is 0 if its launcher has ended it.
        self._first_failure = math.inf, 0
        self._open: list[_RankConnection] = []
        self._absent = self._unfinished = ranks
        self._is_cut, self._all_due_at = False, math.inf

    @property
    def are_all_there(self) -> bool:
        return self._absent <= 0

    def exit_code(self, launchers: int) -> int:
        """A launcher whose job is cancelled may exit with 0, though its ranks were killed."""
        return self._first_failure[1] or launchers or (-signal.SIGKILL if self._unfinished else 0)

    def listen(self, lease: float) -> None:
        """`lease` is for how many seconds a guard that asks may go on."""
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            while self._absent and len(self._open) - len(self._guards()) < self._absent + STRANGERS:
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                self._open.append(_RankConnection(connection))
        for tether in list(self._open):
            self._hear(tether, lease)
        self.has_failed |= not self.are_all_there and time.monotonic() > self._all_due_at
        if self._is_cut:
            self.cut()

    def send(self, number: int) -> None:
        for tether in self._guards():
            _tell(tether, ["signal", number])

    def cut(self) -> None:
        """Have all ranks killed, also those that are yet to start."""
        self._is_cut = True
        for tether in self._open:
            with contextlib.suppress(OSError):
                tether.connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """A guard hangs up when nothing of its rank is left."""
        deadline, self._is_cut = time.monotonic() + CLOSE_TIMEOUT, True
        self.listen(0)
        while self._guards() and time.monotonic() < deadline:
            time.sleep(0.005)
            self.listen(0)
        for each in (self._listener, *(tether.connection for tether in self._open)):
            each.close()

    def _guards(self) -> list[_RankConnection]:
        return [tether for tether in self._open if tether.is_a_guard]

    def _hear(self, tether: _RankConnection, lease: float) -> None:
        try:
            data = tether.connection.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, tether.heard = (tether.heard + data).split(b"\n")
        if (
            not tether.is_a_guard
            and lines
            and secrets.compare_digest(lines.pop(0), self.token.encode())
        ):
            tether.is_a_guard = True
            self._absent -= 1
            self._all_due_at = min(self._all_due_at, time.monotonic() + LAST_COMES_WITHIN)
        if tether.is_a_guard:
            for line in lines:
                self._take(tether, json.loads(line), lease)
            self.has_failed |= not (data or tether.has_reported)  # it was killed
        if not data or not (tether.is_a_guard or self._may_be_a_token(data, tether.heard)):
            self._open.remove(tether)
            tether.connection.close()

    def _may_be_a_token(self, data: bytes, heard: bytes) -> bool:
        return b"\n" not in data and len(heard) <= len(self.token)

    def _take(self, tether: _RankConnection, message: list[Any], lease: float) -> None:
        match message:
            case ["lease", asked_at]:
                _tell(tether, ["lease", asked_at + lease])
            case ["ended", ended_at, code, has_expired, may_hear]:
                tether.has_reported = True
                self.has_expired |= has_expired
                self.may_have_heard |= may_hear
                if code == 0:
                    self._unfinished -= 1
                else:  # others may fail of it, and be heard of sooner
                    self._first_failure = min(self._first_failure, (ended_at, code or 0))
                    self.has_failed = True


def _tell(tether: _RankConnection, message: list[Any]) -> None:
    with contextlib.suppress(OSError):  # its rank has ended
        tether.connection.send(f"{json.dumps(message)}\n".encode())
