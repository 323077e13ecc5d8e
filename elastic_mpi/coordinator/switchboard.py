"""Connects the control plane, the membership and the scheduler, and keeps the log of it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from elastic_mpi.core.membership import Changed, Evict, Instruction, Membership, Send
from elastic_mpi.core.messages import Hello, Message, Reply, Request, WorkerEnded
from elastic_mpi.core.sections import Section, State
from elastic_mpi.core.text import counted, one_line
from elastic_mpi.engine.launching import warn_clients
from elastic_mpi.engine.scheduler import PoolScheduler
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.service import Fleet
from elastic_mpi.section import checks
from elastic_mpi.settings import Settings
from elastic_mpi.store.journal import Journal
from elastic_mpi.transport.control import ControlServer

logger = logging.getLogger(__name__)

BATCH = 1000


class Switchboard:
    """The scheduler's `Host`."""

    scheduler: PoolScheduler
    fleet: Fleet | None = None

    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        wind_up: Callable[[str], Awaitable[None]],
    ) -> None:
        self.settings, self.journal = settings, journal
        self.membership = Membership(settings.lost_after, checks.package_versions())
        self.greeted: dict[str, set[int]] = {}  # the ranks of launches that someone waits for
        self._wind_up = wind_up
        self._server: ControlServer | None = None
        self._answer: Callable[[Request], dict[str, Any]] = lambda _: {}
        self._todo: deque[Instruction] = deque()
        self._carrying_out = self._receive_is_due = False
        self._unreachable: set[str] = set()
        self._recounted: dict[Section, None] = {}
        self._logged: dict[Section, tuple[State, str | None]] = {}
        self._warned: set[str] = set()

    def open(self, host: str, key: bytes, answer: Callable[[Request], dict[str, Any]]) -> str:
        self._server, self._answer = ControlServer(host, key), answer
        asyncio.get_running_loop().add_reader(self._server.fileno(), self._receive)
        return self._server.address

    def close(self) -> None:
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server.fileno())
            self._server.close()
            self._server = None

    @property
    def expects_more(self) -> bool:
        return self.fleet is not None and self.fleet.expects_more

    async def wind_up(self, reason: str) -> None:
        await self._wind_up(reason)

    def note(self, text: str) -> None:
        logger.info("%s", text)
        self.journal.record("note", level="info", text=text)

    def warn(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", text)
            self.journal.record("note", level="warning", text=text)
            if hasattr(self, "scheduler"):
                warn_clients(self.scheduler, text)

    def exclude(self, host: str) -> None:
        reason = f"tasks keep failing on {host} that succeed elsewhere"
        self.warn(f"bad host {host}", f"Sections on {host} are drained: {reason}.")
        self.carry_out(self.membership.ban_host(host, reason, time.monotonic()))
        if self.fleet:
            self.fleet.exclude(host)

    def recount(self, section: Section) -> None:
        self._recounted[section] = None

    def tick(self, now: float) -> None:
        self._receive()
        self.carry_out(self.membership.tick(now))

    def tick_slowly(self, now: float) -> None:
        roster = self.scheduler.roster
        for section in self.membership.sections.values():
            if section.live:
                done = self.scheduler.progress.has_work_of(section.id)
                if done or any(ws.processing for ws in roster.workers_of(section)):
                    section.busy_at = now
        # A rank without a worker has no connection whose closing the scheduler would see.
        for rank in list(self.membership.ranks.values()):
            if rank.worker is None:
                self.carry_out(self.membership.probe(rank, now))
        self.record_sections()

    def record_sections(self) -> None:
        for section in list(self._recounted):
            self._record(section)

    def carry_out(self, instructions: Sequence[Instruction]) -> None:
        """In order, also those that carrying out an earlier one gives rise to."""
        self._todo += instructions
        if self._carrying_out or not self._todo:
            return
        self._carrying_out = True
        try:
            while self._todo:
                match self._todo.popleft():
                    case Send(peer, message):
                        self._send(peer, message)
                    case Evict(rank):
                        self.scheduler.roster.evict(rank)
                    case Changed(section):
                        self.scheduler.roster.section_changed(section)
                        self._record(section)
                        self._log(section)
        finally:
            self._carrying_out = False

    def _send(self, peer: str, message: Message) -> None:
        if self._server and not self._server.send(peer, message):
            self._unreachable.add(peer)
        if not self._receive_is_due:  # a send can swallow the socket's signal that more has come
            self._receive_is_due = True
            asyncio.get_running_loop().call_soon(self._receive)

    def _receive(self) -> None:
        self._receive_is_due = False
        if self._server is None:
            return
        # Those found unreachable so far cannot have a goodbye behind what is read now.
        unreachable, self._unreachable = self._unreachable, set()
        received = self._server.receive(BATCH)
        for peer, message in received:
            self._handle(peer, message)
        if len(received) == BATCH:
            self._unreachable |= unreachable
            asyncio.get_running_loop().call_soon(self._receive)
            return
        for peer in unreachable - {peer for peer, _ in received}:
            self.carry_out(self.membership.unreachable(peer, time.monotonic()))

    def _handle(self, peer: str, message: Message) -> None:
        if isinstance(message, Request):
            try:
                reply = Reply(self._answer(message))
            except ElasticMPIError as error:
                reply = Reply(error=str(error))
            self._send(peer, reply)
            return
        if isinstance(message, Hello) and message.launch.id in self.greeted:
            self.greeted[message.launch.id].add(message.rank)
        self.carry_out(self.membership.heard(peer, message, time.monotonic()))
        if isinstance(message, WorkerEnded) and (rank := self.membership.ranks.get(peer)):
            self.scheduler.referee.worker_ended(rank, message)
            if rank.worker == message.serial:  # a process that it forked may hold its connection
                self.scheduler.roster.evict(rank)

    def _record(self, section: Section) -> None:
        self._recounted.pop(section, None)
        if not section.live:
            self.scheduler.progress.record()  # its last work belongs before its end
        launch, workers = section.launch, self.scheduler.roster.workers_of(section)
        left = None if section.ends_at is None else section.ends_at - time.monotonic()
        self.journal.record(
            "section",
            section=section.id,
            name=launch.name,
            state=section.state,
            reason=section.reason,
            job=launch.job,
            ticket=launch.ticket,
            log=launch.log,
            size=launch.size,
            workers=len(workers),
            threads=sum(ws.nthreads for ws in workers),
            hosts=sorted(section.hosts),
            ends_at=None if left is None else time.time() + left,
        )

    def _log(self, section: Section) -> None:
        news = section.state, section.reason
        if self._logged.pop(section, None) != news and not self.membership.stopping:
            job = f" (job {section.launch.job})" if section.launch.job else ""
            name = one_line(f"{section.id}{job}")
            if section.state is State.STARTING:
                logger.info("Section %s joins with %s.", name, counted(section.launch.size, "rank"))
            elif section.state is not State.ACTIVE:
                level = logging.WARNING if section.state is State.FAILED else logging.INFO
                what = _HAS[section.state]
                logger.log(level, "Section %s %s: %s.", name, what, one_line(section.reason or ""))
        if section.live:
            self._logged[section] = news


_HAS = {
    State.DRAINING: "is draining",
    State.LEFT: "has left",
    State.CANCELLED: "was cancelled",
    State.LOST: "was lost",
    State.FAILED: "has failed",
}
