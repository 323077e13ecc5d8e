"""Serves each client's link, so that the client stays while its connection is down.

A killed client and a broken tunnel look alike from here, so the evidence decides how long to wait.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any, cast

import msgspec
from distributed.comm import Comm
from distributed.core import Status

from elastic_mpi.core.failover.handover import Process
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.keyed import KeyedListener
from elastic_mpi.engine.comm.lasting import ResumableStream
from elastic_mpi.engine.comm.network import CloseWatcher
from elastic_mpi.engine.scheduler.state.events import Hook
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.site.processes import linux

PULSE_EVERY = 1.0
REDIALS_WITHIN = 5.0  # A live client does so, on a network that has just carried its hang-up.


class Session(ResumableStream):
    """The scheduler's end of one link."""

    def __init__(self, first: Comm, client: str, process: Process) -> None:
        super().__init__(first)
        self.client = client
        self.process = process
        self.heard_at = 0.0
        self.heard_by_last_pulse: int | None = None
        self.is_on_another_host = False
        self.give_up_at: float | None = None

    @property
    def is_of_a_script(self) -> bool:
        return not self.client.startswith(wire.WORKER_CLIENT)


class Links:
    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._by_name: dict[str, Session] = {}
        self._pulse_due = 0.0
        self.by_client: dict[str, Session] = {}
        self.script_changes = 0  # It goes up whenever a script's link comes or goes.
        self.script_linked = Hook[[Session]]()
        state.scheduler.handlers[wire.LINK] = self._link

    def invite(self, options: wire.LinkOptions) -> None:
        """Offer a link to every client that connects from now on."""
        self._options = options
        for listener in self._scheduler.listeners:
            if isinstance(listener, KeyedListener):
                listener.introduction[wire.LINKS] = msgspec.to_builtins(options)

    @property
    def scripts(self) -> list[Session]:
        return [session for session in self.by_client.values() if session.is_of_a_script]

    def tell(self, client: str, message: wire.Message) -> None:
        """Send a message to a linked client, ahead of what Dask has yet to send."""
        if session := self.by_client.get(client):
            session.send(message)

    def pulse(self) -> None:
        now = self._state.clock()
        if now < self._pulse_due:
            return
        self._pulse_due = now + PULSE_EVERY
        for session in self.scripts:
            session.pulse()
            if session.heard != session.heard_by_last_pulse:
                session.heard_at = now
                session.heard_by_last_pulse = session.heard

    def give_up_the_dead(self) -> None:
        now = self._state.clock()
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
        was_here = was_with == self._options.pool
        session = self._by_name.get(link)
        was_given_up = session.closed() if session else was_here
        if was_given_up:
            await comm.write(None)
            return Status.dont_reply
        if session is None:
            session = Session(comm, client["client"], msgspec.convert(client["process"], Process))
            if session.is_of_a_script:  # It may be the rerun of one that has just been killed.
                self.give_up_the_dead()
            self._by_name[link] = session
            self._state.run_in_background(self._serve, link, session, client["versions"])
        watcher = CloseWatcher(comm)
        has_arrived = session.move_to(comm)
        session.is_on_another_host = watcher.is_elsewhere
        session.give_up_at = None
        with contextlib.suppress(OSError):  # `serve` meets the same error.
            await comm.write(has_arrived)
        await session.serve(comm, received if was_here else 0)
        if not (session.is_connected or session.closed()):
            self._on_cut(session, hung_up=watcher.was_closed_by_peer)
        return Status.dont_reply

    async def _serve(self, link: str, session: Session, versions: Any) -> None:
        self.by_client[session.client] = session
        if session.is_of_a_script:
            self.script_changes += 1
            self.script_linked(session)
        try:
            register = self._scheduler.handlers["register-client"]
            await register(comm=cast(Comm, session), client=session.client, versions=versions)
        finally:
            session.abort()
            del self._by_name[link]
            if self.by_client.get(session.client) is session:
                del self.by_client[session.client]
                self.script_changes += session.is_of_a_script

    def _on_cut(self, session: Session, *, hung_up: bool) -> None:
        lives = linux.lives(session.process)
        timeout = REDIALS_WITHIN if hung_up and not lives else self._options.death_timeout
        session.give_up_at = self._state.clock() + timeout
        if lives is False:
            session.abort()
