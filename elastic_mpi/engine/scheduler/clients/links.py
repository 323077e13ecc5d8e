"""The scheduler's end of each client's link. A client stays while its connection is down.

A killed client and a broken tunnel look alike from here, so the evidence decides how long to wait.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, cast

import msgspec
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status

from elastic_mpi.core.failover.handover import Process
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.keyed import KeyedListener
from elastic_mpi.engine.comm.lasting import LastingStream
from elastic_mpi.engine.comm.network import Ending
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.site.processes import linux

PULSE_EVERY = 1.0
REDIALS_WITHIN = 5.0  # a live client, on a network that has just carried its hang-up


class Session(LastingStream):
    def __init__(self, first: Comm, client: str, process: Process) -> None:
        super().__init__(first)
        self.client, self.process = client, process
        self.heard_at = 0.0
        self.is_elsewhere = False  # on another host
        self.give_up_at: float | None = None

    @property
    def is_a_scripts(self) -> bool:
        return not self.client.startswith(wire.WORKER_CLIENT)


class Links:
    def __init__(self, scheduler: Scheduler, clock: Clock) -> None:
        self._scheduler, self._clock = scheduler, clock
        self._by_name: dict[str, Session] = {}
        self.by_client: dict[str, Session] = {}
        self._heard: dict[Session, int] = {}
        self._pulse_due = 0.0
        self.changes = 0  # in `scripts`
        self.introduce: Callable[[], list[wire.Message]] = list  # what a new script is told first
        scheduler.handlers[wire.LINK] = self._link

    def invite(self, terms: wire.LinkOptions) -> None:
        self._terms = terms
        for listener in self._scheduler.listeners:
            if isinstance(listener, KeyedListener):
                listener.introduction[wire.LINKS] = msgspec.to_builtins(terms)

    @property
    def scripts(self) -> list[Session]:
        return [session for session in self.by_client.values() if session.is_a_scripts]

    def tell(self, client: str, message: wire.Message) -> None:
        """Ahead of what Dask has yet to send."""
        if session := self.by_client.get(client):
            session.send(message)

    def tick(self, now: float) -> None:
        if now < self._pulse_due:
            return
        self._pulse_due, heard = now + PULSE_EVERY, {}
        for session in self.scripts:
            session.pulse()
            if session.heard != self._heard.get(session):
                session.heard_at = now
            heard[session] = session.heard
        self._heard = heard

    def give_up_the_dead(self) -> None:
        now = self._clock()
        for session in list(self.by_client.values()):
            if session.give_up_at is None or session.is_connected:
                continue
            if now >= session.give_up_at or linux.lives(session.process) is False:
                session.abort()

    async def say_stopped(self) -> None:
        for session in self.by_client.values():
            session.send({"op": wire.STOPPED})
        await asyncio.gather(*(session.close() for session in list(self.by_client.values())))

    def hang_up(self) -> None:
        for session in self.by_client.values():
            session.abort()

    async def _link(
        self, comm: Comm, link: str, was_with: str | None, received: int, **client: Any
    ) -> Status:
        is_ours, session = was_with == self._terms.pool, self._by_name.get(link)
        if session.closed() if session else is_ours:
            await comm.write(None)
            return Status.dont_reply
        if session is None:
            process = msgspec.convert(client["process"], Process)
            session = self._by_name[link] = Session(comm, client["client"], process)
            serve = self._scheduler._ongoing_background_tasks.call_soon
            serve(self._serve, link, session, client["versions"])
        ending, has_arrived = Ending(comm), session.move_to(comm)
        session.is_elsewhere, session.give_up_at = ending.is_elsewhere, None
        with contextlib.suppress(OSError):  # `carry` meets the same
            await comm.write(has_arrived)
        await session.carry(comm, received if is_ours else 0)
        if not (session.is_connected or session.closed()):
            self._was_cut(session, hung_up=ending.was_a_hang_up)
        return Status.dont_reply

    async def _serve(self, link: str, session: Session, versions: Any) -> None:
        self.by_client[session.client] = session
        self.changes += session.is_a_scripts
        if session.is_a_scripts and (news := self.introduce()):
            session.send(*news)
        try:
            register = self._scheduler.handlers["register-client"]
            await register(comm=cast(Comm, session), client=session.client, versions=versions)
        finally:
            session.abort()
            del self._by_name[link]
            if self.by_client.get(session.client) is session:
                del self.by_client[session.client]
                self.changes += session.is_a_scripts

    def _was_cut(self, session: Session, *, hung_up: bool) -> None:
        lives = linux.lives(session.process)
        patience = REDIALS_WITHIN if hung_up and not lives else self._terms.patience
        session.give_up_at = self._clock() + patience
        if lives is False:
            session.abort()
