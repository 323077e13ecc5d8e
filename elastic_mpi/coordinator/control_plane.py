"""The coordinator's end of the control plane, on its event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from elastic_mpi.core.messages import Message, Reply, Request
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.control import ControlServer

BATCH = 1000

Answer = Callable[[Request], dict[str, Any]]


class Listener(Protocol):
    def heard(self, peer: str, message: Message) -> None: ...

    def unreachable(self, peer: str) -> None: ...


class ControlPlane:
    """What ranks say goes to a listener, and the requests of commands are answered."""

    def __init__(self) -> None:
        self._server: ControlServer | None = None
        self._receive_is_due = False
        self._unreachable: set[str] = set()

    def open(self, host: str, key: bytes, listener: Listener, answer: Answer) -> str:
        self._server, self._listener, self._answer = ControlServer(host, key), listener, answer
        asyncio.get_running_loop().add_reader(self._server.fileno(), self.receive)
        return self._server.address

    def close(self) -> None:
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server.fileno())
            self._server.close()
            self._server = None

    def send(self, peer: str, message: Message) -> None:
        if self._server and not self._server.send(peer, message):
            self._unreachable.add(peer)
        if not self._receive_is_due:  # a send can swallow the socket's signal that more has come
            self._receive_is_due = True
            asyncio.get_running_loop().call_soon(self.receive)

    def receive(self) -> None:
        self._receive_is_due = False
        if self._server is None:
            return
        # Those found unreachable so far cannot have a goodbye behind what is read now.
        unreachable, self._unreachable = self._unreachable, set()
        received = self._server.receive(BATCH)
        for peer, message in received:
            if isinstance(message, Request):
                self.send(peer, self._reply_to(message))
            else:
                self._listener.heard(peer, message)
        if len(received) == BATCH:
            self._unreachable |= unreachable
            asyncio.get_running_loop().call_soon(self.receive)
            return
        for peer in unreachable - {peer for peer, _ in received}:
            self._listener.unreachable(peer)

    def _reply_to(self, request: Request) -> Reply:
        try:
            return Reply(self._answer(request))
        except ElasticMPIError as error:
            return Reply(error=str(error))
