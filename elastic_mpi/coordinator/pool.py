"""Joins the membership and the scheduler, and tells each what the other has learnt.

It opens no file and knows no ZeroMQ, so a test or the doctor can run one with ranks of its own.
"""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Protocol

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_duration
from elastic_mpi.coordinator.inspections import Inspections
from elastic_mpi.coordinator.section_log import SectionLog
from elastic_mpi.core.failover.handover import Members
from elastic_mpi.core.fleet.backlog import Backlog
from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.membership import Evict, Instruction, Membership, SectionChanged, Send
from elastic_mpi.core.pool.messages import (
    Barrier,
    Hello,
    InspectReply,
    Message,
    Printed,
    WorkerEnded,
)
from elastic_mpi.core.pool.sections import PoolSection, Rank
from elastic_mpi.core.progress.present import Present
from elastic_mpi.engine.scheduler.commands.backlog import backlog
from elastic_mpi.engine.scheduler.results.room import Room
from elastic_mpi.engine.scheduler.server import PoolScheduler
from elastic_mpi.engine.scheduler.start import chosen_worker_ttl, start_scheduler
from elastic_mpi.engine.scheduler.state.pool import Predecessor, Surroundings
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.periodic import Jobs
from elastic_mpi.site.checks import surroundings
from elastic_mpi.site.jobs import batch
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import CopyStore
from elastic_mpi.transport.scheduler_file import host_and_port

PROBES_A_TICK = 100


class SectionSupply(Protocol):
    @property
    def expects_more(self) -> bool: ...

    @property
    def trouble(self) -> str | None: ...


class LivePool:
    scheduler: PoolScheduler
    fleet: SectionSupply | None = None
    on_output: Callable[[Place, Printed], None] | None = None

    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        log: PoolLog,
        send: Callable[[str, Message], None],
        clock: Clock = time.monotonic,
    ) -> None:
        self._settings = settings
        self._journal = journal
        self._log = log
        self._send = send
        self._clock = clock
        path = str(settings.scheduler_file.absolute()) if settings.scheduler_file else None
        self.membership = Membership(
            settings.lost_after, surroundings.package_versions(), chosen_worker_ttl(), path
        )
        self._inspections = Inspections(send)
        self.greeted: dict[str, set[int]] = {}  # These ranks of awaited specs have come.
        self.own_section: str | None = None  # The section with this id has the coordinator too.
        self._section_log = SectionLog(journal)
        self._unrecorded: dict[PoolSection, None] = {}
        self._todo: deque[Instruction] = deque()
        self._carrying_out = False
        self._jobs = Jobs(self._tick_membership)
        self._slow_jobs = Jobs(self._note_activity, self._probe_bare_ranks, self.record_sections)

    async def start(
        self,
        store: CopyStore,
        before_closing: Callable[[str], Awaitable[None]],
        handover: Handover,
        predecessor: Predecessor | None = None,
    ) -> None:
        members = handover.take("members", Members, Members(are_known=False))
        ids = {spec: known.id for spec, known in members.sections.items()}
        self.membership.inherit_ids(self._journal.history.sections, ids)
        given = Surroundings(
            settings=self._settings,
            sections=self,
            store=store,
            journal=self._journal,
            log=self._log,
            clock=self._clock,
            handover=handover,
            earlier_members=members,
            predecessor=predecessor,
        )
        self.scheduler = await start_scheduler(given, before_closing)
        self._parts = self.scheduler.parts
        self.retention = self._parts.resume.retention
        self.script_ends = self._parts.resume.script_ends
        self.ledger = self._parts.results.keeper.ledger

    # The coordinator calls these periodically.

    def rebalance(self) -> None:
        self._parts.state.quick_jobs.run()

    def tick(self) -> None:
        self._jobs.run()
        self._parts.state.jobs.run()

    def tick_slowly(self) -> None:
        self._slow_jobs.run()
        self._parts.state.slow_jobs.run()

    def _tick_membership(self) -> None:
        self._carry_out(self.membership.tick(self._clock()))

    def _note_activity(self) -> None:
        for section in self.membership.sections.values():
            if section.live and self._parts.attempts.progress.is_busy(section):
                self.membership.section_busy(section, self._clock())
        self.membership.work_waits(self._parts.state.ready_tasks > 0)

    def _probe_bare_ranks(self) -> None:
        # A rank without a worker has no connection whose closing the scheduler would see.
        bare = [rank for rank in self.membership.ranks.values() if rank.worker is None]
        for rank in random.sample(bare, min(len(bare), PROBES_A_TICK)):
            self.probe(rank)

    def record_sections(self) -> None:
        for section in list(self._unrecorded):
            self._record(section)

    # These methods handle events from the ranks.

    def heard(self, peer: str, message: Message) -> None:
        if isinstance(message, Hello) and message.spec.id in self.greeted:
            self.greeted[message.spec.id].add(message.rank)
        self._carry_out(self.membership.heard(peer, message, self._clock()))
        if (rank := self.rank_of(peer)) is None:
            return
        match message:
            case Hello():
                self._parts.failover.recovered.on_rank_joined(rank)
            case WorkerEnded():
                self._parts.attempts.failures.on_worker_ended(rank, message)
                if rank.worker == message.serial:  # A process that it forked may hold its socket.
                    self._parts.workers.departures.evict(rank)
            case InspectReply():
                self._inspections.on_reply(message)
            case Printed() if self.on_output:
                self.on_output(rank.place, message)

    def unreachable(self, peer: str) -> None:
        self._carry_out(self.membership.unreachable(peer, self._clock()))

    # The scheduler calls these, through its protocol `Sections`.

    @property
    def by_id(self) -> Mapping[str, PoolSection]:
        return self.membership.sections

    @property
    def listened(self) -> float:
        return self.membership.listened

    @property
    def expects_more(self) -> bool:
        return self.fleet is not None and self.fleet.expects_more

    @property
    def supply_trouble(self) -> str | None:
        return self.fleet.trouble if self.fleet else None

    def rank_of(self, peer: str) -> Rank | None:
        return self.membership.ranks.get(peer)

    def worker_joined(self, rank: Rank, serial: int) -> None:
        self._carry_out(self.membership.worker_joined(rank, serial))
        self._unrecorded[rank.section] = None

    def worker_left(self, rank: Rank, serial: int) -> None:
        self._unrecorded[rank.section] = None
        self._carry_out(self.membership.worker_left(rank, serial, self._clock()))

    def subprocess_signalled(self, rank: Rank) -> None:
        self.membership.subprocess_signalled(rank, self._clock())

    def probe(self, rank: Rank) -> None:
        self._carry_out(self.membership.probe(rank, self._clock()))

    async def inspect(self, rank: Rank, run_id: int | None = None) -> InspectReply | None:
        return await self._inspections.inspect(rank, run_id)

    def end_runs(self, rank: Rank, run_ids: tuple[int, ...]) -> None:
        self._carry_out(self.membership.end_runs(rank, run_ids, self._clock()))

    def bar(self, rank: Rank, barrier: Barrier) -> None:
        self._carry_out(self.membership.bar(rank, barrier, self._clock()))

    def replace_worker(self, rank: Rank, because: str | None = None) -> None:
        self._carry_out(self.membership.replace_worker(rank, rank.worker, self._clock(), because))

    def end_worker(self, rank: Rank, serial: int) -> None:
        because = "its worker had lost its connection"
        self._carry_out(self.membership.replace_worker(rank, serial, self._clock(), because))

    def dismiss(self, rank: Rank, reason: str) -> None:
        self._carry_out(self.membership.dismiss(rank, reason, self._clock()))

    def ban(self, host: str) -> None:
        reason = f"tasks keep failing on {host} that succeed elsewhere"
        self._log.warn(
            f"bad host {host}",
            f"Sections on {host} are drained: {reason}. The ban lasts for "
            f"{format_duration(self._settings.ban_time)}, or until 'elastic-mpi unban {host}'.",
        )
        self._carry_out(self.membership.ban_host(host, reason, self._clock()))

    def lift_ban(self, host: str) -> None:
        self._log.note(f"The ban on {host} has ended.")
        self._log.cleared(f"bad host {host}")
        self.membership.lift_ban(host)

    # The fleet and the commands call these.

    def sections(self) -> list[PoolSection]:
        return list(self.membership.sections.values())

    def ends_with_coordinator(self, section: PoolSection) -> bool:
        job = batch.current_job()
        return section.spec.id == self.own_section or bool(job and job.id == section.spec.job)

    def section_of(self, spec: str) -> PoolSection | None:
        """Return the latest section that has this spec."""
        return self.membership.latest.get(spec)

    def hears_other_hosts(self, own_spec: str | None) -> bool:
        """Return whether other hosts are heard. If so, it is a silent standby that is cut off."""
        since = self._clock() - self._settings.lost_after / 2
        here = host_and_port(self.scheduler.address)[0]
        elsewhere = (w.supervisor for w in self._parts.state.workers if w.ws.host != here)
        ranks = (rank for rank in elsewhere if rank and rank.section.spec.id != own_spec)
        scripts = (each for each in self._parts.clients.links.scripts if each.is_on_another_host)
        return any(r.heard_at > since for r in ranks) or any(s.heard_at > since for s in scripts)

    def present(self) -> Present:
        return self._parts.commands.present()

    def expects_clients(self) -> bool:
        return self._parts.failover.notes.expects_clients()

    def leave_notes(self) -> None:
        self._parts.failover.notes.note_all()

    def record_all(self) -> None:
        self.record_sections()
        self._parts.attempts.progress.record()

    def backlog(self) -> Backlog:
        return backlog(self._parts.state, self._parts.results)

    def banned_hosts(self) -> Collection[str]:
        return self._parts.attempts.failures.bans().keys()

    @property
    def room(self) -> Room:
        return self._parts.results.keeper.room

    def set_keep_limit(self, limit: int | None) -> None:
        self._parts.state.store.set_limit(limit)
        self._parts.state.log.note(f"The pool now has {self.room.in_words()}.")

    def unban(self, hosts: Sequence[str]) -> list[str]:
        """Lift the bans on these hosts, or on all if none is given, and return the hosts."""
        banned = sorted(self.banned_hosts())
        if unknown := [host for host in hosts if host not in banned]:
            raise ElasticMPIError(
                f"{unknown[0]} is not banned. The banned hosts: {', '.join(banned) or 'none'}."
            )
        lifted = sorted(set(hosts or banned))
        for host in lifted:
            self._parts.attempts.failures.lift_ban(host)
        return lifted

    def drain(self, section: PoolSection, reason: str) -> None:
        self._carry_out(self.membership.drain(section, reason, self._clock()))

    def stop(self, reason: str) -> None:
        self._carry_out(self.membership.stop(reason, self._clock()))

    def job_ends_in(self, section: PoolSection, seconds: float) -> None:
        self._carry_out(self.membership.job_ends_in(section, seconds, self._clock()))

    def job_logs_to(self, section: PoolSection, log: str) -> None:
        self.membership.job_logs_to(section, log)
        self._unrecorded[section] = None

    def job_explained(self, section: PoolSection, cause: str, cancellation: bool) -> None:
        self._carry_out(self.membership.job_explained(section, cause, cancellation, self._clock()))

    def _carry_out(self, instructions: Sequence[Instruction]) -> None:
        """Carry instructions out in order, also those that an earlier one gives rise to."""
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
                        self._parts.workers.departures.evict(rank)
                    case SectionChanged(section):
                        self._parts.workers.drains.on_section_changed(section)
                        self._record(section)
                        if not self.membership.stopping:
                            self._section_log.log(section)
        finally:
            self._carrying_out = False

    def _record(self, section: PoolSection) -> None:
        self._unrecorded.pop(section, None)
        if not section.live:
            self._parts.attempts.progress.record()  # Its last work belongs before its end.
        threads = [worker.ws.nthreads for worker in self._parts.state.workers.of_section(section)]
        self._section_log.record(section, threads, self._clock())
