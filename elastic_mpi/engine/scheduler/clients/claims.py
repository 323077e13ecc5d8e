"""What callers wait for and hold in the scheduler, so that it ends with them.

A closed connection ends a wait, as no answer could be sent. It ends nothing that is held: Dask
closes idle connections of the living too.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple, TypeVar

from distributed import Scheduler
from distributed.comm import Comm

from elastic_mpi.engine.scheduler.clients.callers import Callers

logger = logging.getLogger(__name__)

T = TypeVar("T")


class CallerGone(Exception):
    pass


class Claim(NamedTuple):
    comm: Comm  # over which it was granted
    is_held: Callable[[], bool]
    release: Callable[[], None]


class Claims:
    def __init__(self, scheduler: Scheduler, callers: Callers) -> None:
        self._scheduler, self._callers = scheduler, callers
        self._waits: dict[asyncio.Timeout, Comm] = {}
        self._held: dict[Hashable, Claim] = {}

    async def wait(self, comm: Comm, call: Callable[[], Awaitable[T]]) -> T:
        """Cancels the call and raises `CallerGone` if nobody waits for its answer any more."""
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
        """A frozen worker looks well until it is given up, so wait for an answer or for that."""
        if ws := self._callers.worker_behind(comm):
            try:
                await self.wait(comm, self._scheduler.rpc(ws.address).echo)
            except OSError as error:  # if it has left, the check below says so
                logger.debug("The worker at %s did not answer: %s", ws.address, error)
        self.check(comm)

    def grant(self, name: Hashable, claim: Claim) -> None:
        """Raises `CallerGone`, and takes it back, if the caller has gone since the last tick."""
        if self._cannot_hear(claim.comm):
            if name not in self._held:  # else the caller has asked again, on a new connection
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
                try:
                    claim.release()
                except Exception:  # the others must be released all the same
                    logger.exception("Could not release %s, which a lost worker held.", name)

    def _cannot_hear(self, comm: Comm) -> bool:
        return comm.closed() or self._callers.is_gone(comm)
