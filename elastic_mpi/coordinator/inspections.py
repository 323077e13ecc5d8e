"""Asks a rank what its worker is doing, and waits for the answer."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable

from elastic_mpi.core.pool.messages import InspectReply, InspectRequest, Message
from elastic_mpi.core.pool.sections import Rank

TIMEOUT = 4.0


class Inspections:
    def __init__(self, send: Callable[[str, Message], None]) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[InspectReply]] = {}

    async def inspect(self, rank: Rank, run_id: int | None) -> InspectReply | None:
        """Ask a rank about its worker. Return None if it has gone or does not reply in time."""
        if rank.gone:
            return None
        number = next(self._numbers)
        answer = asyncio.get_running_loop().create_future()
        self._awaited[number] = answer
        try:
            self._send(rank.peer, InspectRequest(number, run_id))
            await asyncio.wait([answer], timeout=TIMEOUT)
            return answer.result() if answer.done() else None
        finally:
            del self._awaited[number]

    def on_reply(self, reply: InspectReply) -> None:
        answer = self._awaited.get(reply.number)
        if answer and not answer.done():
            answer.set_result(reply)
