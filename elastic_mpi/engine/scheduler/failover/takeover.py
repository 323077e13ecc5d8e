"""Sees a change of coordinator through: awaits workers and clients, and counts what it has cost."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable

from distributed import Scheduler
from distributed.comm import Comm
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import TaskState

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.failover.handover import KnownSection, Underway
from elastic_mpi.core.failover.rejoin_window import RejoinWindow
from elastic_mpi.core.pool.attempts import FailedAttempt, Verdict
from elastic_mpi.core.pool.sections import PoolSection
from elastic_mpi.core.text import counted
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.attempts.replacements import Replacements
from elastic_mpi.engine.scheduler.clients.callers import Callers
from elastic_mpi.engine.scheduler.clients.coordination import Coordination
from elastic_mpi.engine.scheduler.clients.links import Links
from elastic_mpi.engine.scheduler.failover.notes import HandoverNotes, Predecessor
from elastic_mpi.engine.scheduler.failover.reconciler import Reconciler
from elastic_mpi.engine.scheduler.failover.recovered import Orphan, RecoveredWork
from elastic_mpi.engine.scheduler.failover.replays import Replays
from elastic_mpi.engine.scheduler.placement.reservations import Reservations
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.loop_budget import LoopBudget
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.site.processes import linux
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.transport.scheduler_file import host_and_port

CONNECT_TIMEOUT = 1.0
PROBE_INTERVAL = 0.25
UNKNOWN_SECTIONS = ""


class Recovery(SchedulerPlugin):
    name = "elastic-mpi-takeover"

    def __init__(
        self,
        scheduler: Scheduler,
        settings: Settings,
        predecessor: Predecessor | None,
        sections: Sections,
        roster: Roster,
        links: Links,
        callers: Callers,
        testament: HandoverNotes,
        graph_ids: GraphIds,
        survivors: RecoveredWork,
        reservations: Reservations,
        replays: Replays,
        carrying: Reconciler,
        resume: Retention,
        assignments: Assignments,
        failures: Failures,
        endings: AttemptKiller,
        replacements: Replacements,
        coordination: Coordination,
        turns: LoopBudget,
        journal: Journal,
        log: PoolLog,
        clock: Clock,
    ) -> None:
        self._scheduler, self._predecessor, self._sections = scheduler, predecessor, sections
        self._roster, self._links, self._callers = roster, links, callers
        self._testament, self._graph_ids, self._survivors = testament, graph_ids, survivors
        self._replays, self._carrying, self._resume = replays, carrying, resume
        self._assignments, self._failures = assignments, failures
        self._endings, self._coordination, self._turns = endings, coordination, turns
        self._replacements, self._reservations = replacements, reservations
        self._journal, self._log, self._clock = journal, log, clock
        self._muster = RejoinWindow(clock(), settings.lost_after, settings.death_timeout)
        self._arriving: dict[str, tuple[Comm, wire.Holdings]] = {}  # by address
        self._processes: set[str] = set()  # whose clients have come back
        self._cost = {"ran_on": 0, "results": 0, "interrupted": 0, "lost": 0.0}
        self._recorded: object = None
        self._resumed_at: float | None = None
        self._is_done = predecessor is None
        self._muster.is_over = self._is_done

    def begin(self) -> None:
        """Just before the scheduler file is written."""
        members, muster = self._testament.awaited, self._muster
        muster.began_at, muster.knows_all = self._clock(), members.are_known
        muster.sections.update(members.sections)
        muster.clients.update(members.clients)
        for spec, known in members.sections.items():
            muster.leases[spec] = known.patience
            self._scheduler._ongoing_background_tasks.call_soon(self._account_for, spec, known)
        if not members.are_known:
            muster.leases[UNKNOWN_SECTIONS] = muster.lost_after
        if not self._is_done:
            self._coordination.hold_locks()

    def registers(self, address: str, comm: Comm, holdings: wire.Holdings | None) -> None:
        if holdings is not None:
            self._arriving[address] = comm, holdings

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """Dask calls this when it knows the worker, and before it gives it a task."""
        if (arrival := self._arriving.pop(worker, None)) is None:
            return
        ws, (comm, holdings) = scheduler.workers[worker], arrival
        self._muster.someone_came(self._clock())
        self._callers.worker_rejoined(ws, holdings["client"])
        if (client := holdings["client"]) and client not in self._testament.returned:
            self._muster.clients.add(client)
        if not self._coordination.reclaim(comm, holdings["locks"]):
            self._replacements.replace(ws, "as a lock that it held has gone to another")
        self._testament.were_seen(attempt[0] for attempt in holdings["attempts"])
        self._survivors.worker_came(ws, holdings)
        self._reservations.worker_came(ws, holdings)
        self._carrying.worker_came_late(ws, holdings)

    def graph_came(self) -> None:
        """Before any of its tasks is placed."""
        if self._survivors and not self._replays.returns:
            self._release_the_displaced()

    def tick(self, now: float) -> None:
        if self._is_done and not (self._replays.returns or self._survivors.are_left):
            return
        muster = self._muster
        self._call_the_roll()
        muster.review(now, self._sections.listened, 0 if muster.is_over else self._workers_due())
        if muster.is_over:
            self._coordination.grant_locks()
            self._start_the_returned()
            self._let_go(now)
        self._carrying.trace_lineage()
        self._survivors.tick()
        self._record()

    async def _account_for(self, spec: str, known: KnownSection) -> None:
        """Wait until each worker of a section is dead, or its rank has said what it runs."""
        for number, address in known.workers.items():
            while not (self._has_come(spec, number) or await _is_dead(address)):
                if spec not in self._muster.leases:
                    return
                await asyncio.sleep(PROBE_INTERVAL)
        self._muster.leases.pop(spec, None)
        if self._sections.section_of(spec) is None:  # It has died with the coordinator.
            self._muster.sections.discard(spec)

    def _has_come(self, spec: str, number: int) -> bool:
        if (section := self._sections.section_of(spec)) is None:
            return False
        return not section.live or any(each.hello.rank == number for each in section.ranks.values())

    def _call_the_roll(self) -> None:
        muster, members = self._muster, self._testament.awaited
        if muster.sections:
            muster.sections -= {s.spec.id for s in self._sections.by_id.values() if self._is_in(s)}
        for client in list(muster.clients):
            back, process = self._replays.returns.get(client), members.clients.get(client)
            is_back = back is not None and back.is_complete
            is_dead = linux.lives(process) is False if process else self._has_no_home(client)
            if is_back or is_dead:
                muster.clients.remove(client)

    def _workers_due(self) -> int:
        sections = self._sections.by_id.values()
        return sum(rank.awaits_worker for section in sections for rank in section.ranks.values())

    def _has_no_home(self, client: str) -> bool:
        return not self._callers.homes_of(client)

    def _is_in(self, section: PoolSection) -> bool:
        known = self._testament.awaited.sections.get(section.spec.id)
        ranks = section.ranks.values()
        has_all = known is None or len(ranks) >= known.ranks
        return not section.live or (has_all and not any(rank.awaits_worker for rank in ranks))

    def _start_the_returned(self) -> None:
        replays, links = self._replays, self._links.by_client
        ready = [c for c, back in replays.returns.items() if back.is_complete or c not in links]
        returns = replays.unpark(ready)
        if not returns:
            return
        if more_to_come := any(back.unfinished for back in replays.returns.values()):
            self._turns.pause()  # a worker whose own task is in a later part looks idle
        else:
            self._turns.resume()
        tasks = [ts for back in returns.values() for ts in back.tasks]
        for client in returns:
            self._muster.clients.discard(client)
            self._testament.client_returned(client)
            if client in links:
                self._processes.add(process := links[client].remote_info[wire.SCRIPT])
                self._resume.client_returned(client, process)
        for ts, attempts in self._testament.pasts_of(tasks):
            self._failures.inherit(ts, attempts)
        self._release_the_displaced()
        self._carrying.start(returns)
        if not more_to_come:
            self._resumed_at = self._resumed_at or time.time()
        self._charge_the_interrupted(tasks)

    def _release_the_displaced(self) -> None:
        """An attempt whose key has a new meaning must not get that task behind it."""
        for orphan in self._survivors.orphans():
            ts = self._scheduler.tasks.get(orphan.key)
            if (
                ts
                and ts not in self._replays.parked
                and not self._graph_ids.fits(ts, orphan.graph_id)
            ):
                self._release(orphan)

    def _charge_the_interrupted(self, tasks: Iterable[TaskState]) -> None:
        for ts, underway in self._testament.underway_of(tasks):
            if ts.state not in ("memory", "erred", "released") and not self._survivors.has_task(ts):
                self._failures.had_saved(ts.key, underway.place, underway.saved)
                self._failures.was_interrupted(ts, self._cut_short(underway))

    def _let_go(self, now: float) -> None:
        """Of what nobody has come for."""
        muster, survivors = self._muster, self._survivors
        self._testament.sections_are_overdue(muster.sections if muster.awaits_sections(now) else ())
        if self._replays.returns or muster.awaits_clients(now, work_waits=self._work_waits()):
            return
        for orphan in survivors.orphans():
            if orphan.ts is None:
                self._release(orphan)
        survivors.release_values()
        self._resumed_at = self._resumed_at or time.time()
        if self._is_done or muster.awaits_clients(now, work_waits=False):
            return
        if not (muster.awaits_sections(now) or survivors):
            self._finish()

    def _work_waits(self) -> bool:
        unbegun = len(self._assignments.by_key) - len(self._assignments.begun)
        return bool(self._scheduler.queued or unbegun)

    def _release(self, orphan: Orphan) -> None:
        self._survivors.release(orphan.key, orphan.ws)
        if wire.process_of(orphan.graph_id) in self._processes:  # it has given the task up itself
            return
        place, seconds = self._roster.place_of(orphan.ws), self._clock() - orphan.started_at
        cause = "its client did not come back after a change of coordinator"
        self._count(attempt := FailedAttempt(place, seconds, Verdict.CANCELLED, cause))
        self._failures.record_attempt(str(orphan.key), attempt)
        is_alone = not self._assignments.running_on(orphan.ws)
        if is_alone and not orphan.has_ended:
            self._endings.end(orphan.run_id, is_urgent=False)

    def _finish(self) -> None:
        self._is_done = True
        for underway in self._testament.give_up():
            if wire.process_of(underway.graph_id) not in self._processes:
                attempt = self._cut_short(underway)
                self._failures.record_attempt(underway.label, attempt, underway.saved)
        if absent := [c for c in self._muster.clients if not c.startswith(wire.WORKER_CLIENT)]:
            self._log.note(f"Gave up on {counted(len(absent), 'client')} of the last coordinator.")
        self._muster.clients.clear()
        self._resume.give_up_heritage()
        self._graph_ids.takeover_is_done()

    def _cut_short(self, underway: Underway) -> FailedAttempt:
        assert self._predecessor is not None
        seconds = max(0.0, self._predecessor.seen_at - underway.started_at)
        verdict = Verdict.CANCELLED if self._predecessor.was_warned else Verdict.LOST
        attempt = FailedAttempt(underway.place, seconds, verdict, "it went with the coordinator")
        self._count(attempt, underway.saved)
        return attempt

    def _count(self, attempt: FailedAttempt, saved: float = 0.0) -> None:
        self._cost["interrupted"] += 1
        self._cost["lost"] += max(0.0, attempt.seconds - saved)

    def _record(self) -> None:
        self._cost |= {"ran_on": self._survivors.ran_on, "results": self._carrying.results}
        if (
            self._predecessor
            and (news := (*self._cost.values(), self._resumed_at)) != self._recorded
        ):
            self._recorded = news
            self._journal.record("takeover", resumed_at=self._resumed_at, **self._cost)


async def _is_dead(worker: str) -> bool:
    """Only a refusal shows that. A worker that is suspended accepts, and one cut off is silent."""
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(*host_and_port(worker))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False
