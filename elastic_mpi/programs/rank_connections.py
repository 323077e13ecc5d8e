"""Holds a task's connections to the guards of its MPI program. Only `close` blocks."""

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
MAX_UNVERIFIED = 64  # This many connections that have not shown the token may be open besides.
# The last guard must connect within this time of the first, or the rest would wait for ever.
CONNECT_TIMEOUT = 300.0


@dataclass(eq=False)
class _RankConnection:
    connection: socket.socket
    heard: bytes = b""
    is_guard: bool = False
    has_reported: bool = False


class RankConnections:
    """Admits the guards that know the token, grants them leases, and collects their exit codes."""

    def __init__(self, ip: str, ranks: int) -> None:
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self._listener = socket.create_server(
            (ip, 0), family=family, backlog=ranks + MAX_UNVERIFIED
        )
        self._listener.setblocking(False)
        self.address = self._listener.getsockname()[:2]
        self.token = secrets.token_hex(16)
        self.has_failed = False
        self.has_expired = False
        self.may_have_heard = False
        # This is the time and code of the first failure. The code is 0 if the launcher ended the
        # rank.
        self._first_failure = math.inf, 0
        self._open: list[_RankConnection] = []
        self._absent = ranks
        self._unfinished = ranks
        self._is_cut = False
        self._all_due_at = math.inf

    @property
    def all_connected(self) -> bool:
        return self._absent <= 0

    def exit_code(self, launcher_code: int) -> int:
        """Return the program's exit code, given the launcher's.

        A launcher whose job is cancelled may exit with 0, though its ranks were killed.
        """
        return (
            self._first_failure[1] or launcher_code or (-signal.SIGKILL if self._unfinished else 0)
        )

    def listen(self, lease: float) -> None:
        """Admit guards and answer them. One that asks may go on for `lease` seconds."""
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            while (
                self._absent
                and len(self._open) - len(self._guards()) < self._absent + MAX_UNVERIFIED
            ):
                connection, _ = self._listener.accept()
                connection.setblocking(False)
                self._open.append(_RankConnection(connection))
        for peer in list(self._open):
            self._hear(peer, lease)
        self.has_failed |= not self.all_connected and time.monotonic() > self._all_due_at
        if self._is_cut:
            self.cut()

    def send(self, number: int) -> None:
        """Have each guard send this signal to its rank."""
        for peer in self._guards():
            _tell(peer, ["signal", number])

    def cut(self) -> None:
        """Have all ranks killed, also those that are yet to start."""
        self._is_cut = True
        for peer in self._open:
            with contextlib.suppress(OSError):
                peer.connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Cut all connections and wait. A guard hangs up when nothing of its rank is left."""
        deadline = time.monotonic() + CLOSE_TIMEOUT
        self._is_cut = True
        self.listen(0)
        while self._guards() and time.monotonic() < deadline:
            time.sleep(0.005)
            self.listen(0)
        for each in (self._listener, *(peer.connection for peer in self._open)):
            each.close()

    def _guards(self) -> list[_RankConnection]:
        return [peer for peer in self._open if peer.is_guard]

    def _hear(self, peer: _RankConnection, lease: float) -> None:
        try:
            data = peer.connection.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, peer.heard = (peer.heard + data).split(b"\n")
        if (
            not peer.is_guard
            and lines
            and secrets.compare_digest(lines.pop(0), self.token.encode())
        ):
            peer.is_guard = True
            self._absent -= 1
            self._all_due_at = min(self._all_due_at, time.monotonic() + CONNECT_TIMEOUT)
        if peer.is_guard:
            for line in lines:
                self._take(peer, json.loads(line), lease)
            self.has_failed |= not (data or peer.has_reported)  # The guard was killed.
        if not data or not (peer.is_guard or self._may_be_token(data, peer.heard)):
            self._open.remove(peer)
            peer.connection.close()

    def _may_be_token(self, data: bytes, heard: bytes) -> bool:
        return b"\n" not in data and len(heard) <= len(self.token)

    def _take(self, peer: _RankConnection, message: list[Any], lease: float) -> None:
        match message:
            case ["lease", asked_at]:
                _tell(peer, ["lease", asked_at + lease])
            case ["ended", ended_at, code, has_expired, may_hear]:
                peer.has_reported = True
                self.has_expired |= has_expired
                self.may_have_heard |= may_hear
                if code == 0:
                    self._unfinished -= 1
                else:  # Others may fail because of it, and be heard of sooner.
                    self._first_failure = min(self._first_failure, (ended_at, code or 0))
                    self.has_failed = True


def _tell(peer: _RankConnection, message: list[Any]) -> None:
    with contextlib.suppress(OSError):  # Its rank has ended.
        peer.connection.send(f"{json.dumps(message)}\n".encode())
