"""Tracks what callers wait for and hold in the scheduler, so that it ends with them.

A closed connection ends a wait, as no answer could be sent. It ends nothing that is held, because
Dask closes idle connections of the living too.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple, TypeVar

from distributed.comm import Comm

from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.state.pool import PoolState

logger = logging.getLogger(__name__)
T = TypeVar("T")


class CallerGone(Exception):
    pass


class Claim(NamedTuple):
    comm: Comm  # It was granted over this connection.
    is_held: Callable[[], bool]
    release: Callable[[], None]


class Claims:
    def __init__(self, state: PoolState, callers: Callers) -> None:
        self._scheduler = state.scheduler
        self._callers = callers
        self._waits: dict[asyncio.Timeout, Comm] = {}
        self._held: dict[Hashable, Claim] = {}

    async def wait(self, comm: Comm, call: Callable[[], Awaitable[T]]) -> T:
        """Await a call. If its caller goes meanwhile, cancel it and raise `CallerGone`."""
        self.check(comm)
        wait = asyncio.timeout(None)
        self._waits[wait] = comm
        try:
            async with wait:
                return await call()
        except TimeoutError:
            if wait.expired():
                raise CallerGone from None
            raise
        finally:
            self._waits.pop(wait, None)

    def check(self, comm: Comm) -> None:
        if self._cannot_hear(comm):
            raise CallerGone

    async def check_awake(self, comm: Comm) -> None:
        """Wait until a caller answers or is given up. A frozen worker looks well until then."""
        if worker := self._callers.worker_behind(comm):
            try:
                await self.wait(comm, self._scheduler.rpc(worker.address).echo)
            except OSError as error:  # If it has left, the check below says so.
                logger.debug("The worker at %s did not answer: %s", worker.address, error)
        self.check(comm)

    def grant(self, name: Hashable, claim: Claim) -> None:
        """Note a claim. If its caller has just gone, release it and raise `CallerGone`."""
        if self._cannot_hear(claim.comm):
            if name not in self._held:  # Otherwise the caller has asked again on a new connection.
                claim.release()
            raise CallerGone
        self._held[name] = claim

    def tick(self) -> None:
        for wait in [wait for wait, comm in self._waits.items() if self._cannot_hear(comm)]:
            del self._waits[wait]
            wait.reschedule(0)
        for name, claim in list(self._held.items()):
            if not claim.is_held():
                del self._held[name]
            elif self._callers.is_gone(claim.comm):
                del self._held[name]
                claim.release()

    def _cannot_hear(self, comm: Comm) -> bool:
        return comm.closed() or self._callers.is_gone(comm)
