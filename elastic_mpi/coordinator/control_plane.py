"""Serves the coordinator's end of the control plane on its event loop."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from elastic_mpi.core.pool.messages import Message, Reply, Request
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.periodic import INTERNAL_ERROR, ErrorReporter
from elastic_mpi.transport.control import ControlServer

logger = logging.getLogger(__name__)

BATCH = 1000

Answer = Callable[[Request], Awaitable[dict[str, Any]]]


class Listener(Protocol):
    def heard(self, peer: str, message: Message) -> None: ...

    def unreachable(self, peer: str) -> None: ...


class ControlPlane:
    """Passes the messages of ranks to a listener, and answers the requests of commands."""

    def __init__(self) -> None:
        self._server: ControlServer | None = None
        self._receive_is_due = False
        self._unreachable: set[str] = set()
        self._answering: set[asyncio.Task[None]] = set()
        self._errors = ErrorReporter()

    def open(self, server: ControlServer, listener: Listener, answer: Answer) -> str:
        """Begin to serve, and return the address."""
        self._server = server
        self._listener = listener
        self._answer = answer
        asyncio.get_running_loop().add_reader(self._server.fileno(), self.receive)
        return self._server.address

    def close(self) -> None:
        for answering in self._answering:
            answering.cancel()
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server.fileno())
            self._server.close()
            self._server = None

    def send(self, peer: str, message: Message) -> None:
        if self._server and not self._server.send(peer, message):
            self._unreachable.add(peer)
        if not self._receive_is_due:  # A send can swallow the socket's signal that more has come.
            self._receive_is_due = True
            asyncio.get_running_loop().call_soon(self.receive)

    def receive(self) -> None:
        self._receive_is_due = False
        if self._server is None:
            return
        # A peer that is already unreachable has sent all that it will, so any goodbye is read now.
        unreachable = self._unreachable
        self._unreachable = set()
        received = self._server.receive(BATCH)
        for peer, message in received:
            try:
                self._deliver(peer, message)
            except Exception as error:  # The messages of other ranks must still be delivered.
                self._errors.report(type(message), error)
        if len(received) == BATCH:
            self._unreachable |= unreachable
            asyncio.get_running_loop().call_soon(self.receive)
            return
        for peer in unreachable - {peer for peer, _ in received}:
            self._listener.unreachable(peer)

    def _deliver(self, peer: str, message: Message) -> None:
        if isinstance(message, Request):
            answering = asyncio.create_task(self._reply(peer, message))
            self._answering.add(answering)
            answering.add_done_callback(self._answering.discard)
        else:
            self._listener.heard(peer, message)

    async def _reply(self, peer: str, request: Request) -> None:
        try:
            reply = Reply(await self._answer(request))
        except ElasticMPIError as error:
            reply = Reply(error=str(error))
        except Exception as error:
            logger.exception(INTERNAL_ERROR)
            reply = Reply(error=f"The coordinator met an internal error, {error!r}. See its log.")
        self.send(peer, reply)
