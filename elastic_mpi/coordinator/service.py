"""Runs a coordinator on an event loop. It handles no signals, so any process can hold one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_size
from elastic_mpi.coordinator import packages
from elastic_mpi.coordinator.control_plane import ControlPlane
from elastic_mpi.coordinator.leader_lease import LeaderLease, TakeoverRequest
from elastic_mpi.coordinator.pool import LivePool
from elastic_mpi.coordinator.state import (
    OpenState,
    open_state,
    own_allocation,
    start_fields,
    why_it_ended,
    with_predecessor,
)
from elastic_mpi.coordinator.task_requests import TaskRequests
from elastic_mpi.core.failover.standby import ALERT_FOR, Standbys, longest_rest
from elastic_mpi.core.pool.messages import Request, SectionSpec
from elastic_mpi.core.pool.sections import PoolSection, SectionState
from elastic_mpi.engine.compat.probe import dask_warning
from elastic_mpi.engine.scheduler.resume.script_ends import ScriptEnds
from elastic_mpi.engine.scheduler.server import PoolScheduler
from elastic_mpi.engine.scheduler.start import has_dashboard, http_address
from elastic_mpi.engine.scheduler.state.pool import Predecessor
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.service import FleetService
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within, in_thread
from elastic_mpi.runtime.periodic import INTERNAL_ERROR, Jobs
from elastic_mpi.store import handover
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.output_log import OutputLog
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import CopyStore
from elastic_mpi.transport import keys, scheduler_file
from elastic_mpi.transport.control import ControlServer
from elastic_mpi.transport.scheduler_file import Contact, host_and_port

logger = logging.getLogger(__name__)

TICK = 0.05
SLOW_TICK = 0.5
REBALANCE_TICK = 0.02
GOODBYE_TIMEOUT = 5.0
CLOSING_TIMEOUT = 35.0  # Ranks get this much more while they say that their workers are closing.
CLOSING_SILENCE = 2.0
LATECOMER_TIMEOUT = 60.0
SAVE_TIMEOUT = 10.0
DISK_TIMEOUT = 10.0  # An ending coordinator waits this long for a step beside the scheduler file.
STOP_TIMEOUT = 30.0  # A stop is put off for this long while the epochs cannot be read.
WARNING_SPREAD = 0.2  # Jobs that are warned together get their signals within this time.


class Coordinator:
    """Starts the parts of a pool, runs their periodic jobs, answers commands, and ends them."""

    contact: Contact
    scheduler: PoolScheduler
    fleet: FleetService
    journal: Journal

    def __init__(
        self, settings: Settings, *, local_fleet: bool = False, own: SectionSpec | None = None
    ) -> None:
        """`own` is the section that this coordinator is a rank of."""
        self.settings = settings
        self._local_fleet = local_fleet
        self._own = own
        self._resources = contextlib.AsyncExitStack()
        self._periodic_tasks: list[asyncio.Task[None]] = []
        self._winding_up: asyncio.Task[None] | None = None
        self._standbys = Standbys()
        # One thread takes the lease, publishes and releases, in that order even if cancelled.
        self._lease_thread = DiskThreads(1)
        self._publishing = asyncio.Lock()
        self._started = False
        self._saves_at_the_end = True

    async def start(self, takeover: TakeoverRequest | None = None) -> None:
        try:
            await self._start(takeover)
        except BaseException:
            await self._resources.aclose()
            if hasattr(self, "scheduler"):
                await self.scheduler.close()
            raise

    async def finished(self) -> None:
        await self.scheduler.finished()  # type: ignore[no-untyped-call]

    async def stop(self, reason: str, *, saves_results: bool = True) -> None:
        """End the pool and all its sections, once the copies that are on their way have arrived."""
        self._saves_at_the_end = saves_results
        await self.scheduler.close(reason=reason)

    @property
    def script_ends(self) -> ScriptEnds:
        return self._pool.script_ends

    @property
    def has_standbys(self) -> bool:
        return self._standbys.count(time.monotonic()) > 0

    @property
    def was_deposed(self) -> bool:
        return self._leader_lease.deposed_by is not None

    def has_standby_outlasting(self, moment: float) -> bool:
        """Return whether there is a standby whose job lasts beyond this moment."""
        return self._standbys.preferred(time.monotonic(), moment) is not None

    @property
    def why_its_section_leaves(self) -> str | None:
        own = self._own_section()
        return own.reason if own and own.state is not SectionState.ACTIVE else None

    async def step_down(self, reason: str, deadline: float) -> None:
        """Hand over to a standby. If there is none, wait for the own section, save, and end."""
        warned_at = time.monotonic()
        self._pool.retention.coordinator_ends()  # Its clients are likely to be signalled too.
        await self._store.flush()
        own = self._own_section()
        if own:
            self._pool.drain(own, reason)

        def may_go() -> bool:
            # A standby whose job is warned at the same time withdraws with its next report.
            now = time.monotonic()
            is_known = self._standbys.all_heard_since(warned_at + WARNING_SPREAD, now)
            return is_known and (self.has_standbys or not (own and own.live))

        await _wait_until(may_go, deadline - time.monotonic())
        if not self.has_standbys:
            await self._save_results()
        await self.hand_over(reason)

    async def _save_results(self) -> None:
        self._pool.ledger.coordinator_ends()
        await _wait_until(lambda: not self._pool.ledger.is_busy, SAVE_TIMEOUT)

    async def hand_over(self, reason: str) -> None:
        """End, and leave the sections, the clients and the fleet to a successor."""
        await self._wind_up(reason, for_good=False)
        await self.stop(reason)

    async def _start(self, takeover: TakeoverRequest | None) -> None:
        settings = self.settings
        pool_id = secrets.token_hex(6)
        await self._take_charge(pool_id, takeover)
        leader_lease = self._leader_lease
        key = await in_thread(keys.ensure_key)
        state = await self._open_state(pool_id)
        self._control = ControlPlane()
        self._resources.callback(self._control.close)
        await self._open_stores(state)

        pool = LivePool(settings, self.journal, self._log, self._control.send)
        self._pool = pool
        self.fleet = await in_thread(
            lambda: FleetService(
                settings,
                pool,
                self.journal,
                state.run,
                local=self._local_fleet,
                in_charge=leader_lease.still_holds,
            )
        )
        pool.fleet = self.fleet
        await pool.start(self._store, self._wind_up, self._handover, self._predecessor())
        self.scheduler = pool.scheduler
        pool.on_output = self._output.add
        self._task_requests = TaskRequests(pool, self._output)
        pool.membership.published(leader_lease.may_listen_until)
        if self._own:
            pool.greeted[self._own.id] = set()
            pool.own_section = self._own.id

        host, _ = host_and_port(self.scheduler.address)
        server = ControlServer(host, key, settings.control_port)
        self.contact = Contact(
            address=self.scheduler.address,
            control=self._control.open(server, pool, self._answer),
            pool=pool_id,
            host=leader_lease.claim.host,
            pid=leader_lease.claim.pid,
            started=self.journal.now(),
            state_dir=str(settings.state_folder) if state.run else None,
            key_id=keys.key_id(key),
            campaign=leader_lease.claim.campaign,
            epoch=leader_lease.claim.epoch,
        )
        self.scheduler.publish(self.contact, settings.scheduler_file, settings.death_timeout)
        self._record_start(takeover)
        self._introduce(state.error)
        await self._begin_serving()

    async def _begin_serving(self) -> None:
        path = self.settings.scheduler_file
        identity = self.scheduler.identity()

        def publish() -> bool:
            self._leader_lease.publish(self.contact, identity)
            return bool(path and scheduler_file.read_stop_marker(path))

        # Whoever reads the new file may stop the pool at once, and `_wind_up` then waits for this.
        async with self._publishing:
            was_stopped = await self._lease_thread.run(publish)
            self._start_jobs()
            self._started = True
        if was_stopped:  # `elastic-mpi stop` has just found nobody to tell.
            self._stop_soon()

    async def _take_charge(self, pool_id: str, takeover: TakeoverRequest | None) -> None:
        thread = self._lease_thread
        holding = contextlib.ExitStack()

        def take() -> LeaderLease:
            leader_lease = LeaderLease(self.settings, pool_id)
            holding.enter_context(leader_lease.held(takeover))
            return leader_lease

        async def release() -> None:
            await _finish_on_disk(
                thread.run(holding.close), "The scheduler file may be left behind"
            )

        self._resources.callback(thread.close)
        self._resources.push_async_callback(release)
        self._leader_lease = await thread.run(take)

    async def _open_state(self, pool_id: str) -> OpenState:
        """Open the state folder, and begin this run's journal."""
        leader_lease = self._leader_lease
        campaign = leader_lease.claim.campaign if leader_lease.predecessor else None
        opening = in_thread(lambda: open_state(self.settings, pool_id, campaign))
        if not await ends_within(opening, DISK_TIMEOUT):
            logger.warning("Waiting for %s, which is slow or failing.", self.settings.state_folder)
        state = await opening
        history = with_predecessor(leader_lease.predecessor_contact, state.history)
        self.journal = Journal(state.run, history, leader_lease.clock_offset)
        self._resources.push_async_callback(in_thread, self.journal.close)
        self._log = PoolLog(self.journal)
        return state

    async def _open_stores(self, state: OpenState) -> None:
        log = self._log
        holds = self._leader_lease.holds
        self._store = CopyStore(state.kept, self.settings.keep_limit, log.warn, holds, log.cleared)
        self._resources.push_async_callback(self._store.close)
        notes = state.run and state.run.parent / handover.FOLDER_NAME
        campaign = self._leader_lease.claim.campaign
        self._handover = Handover(notes, campaign, log.warn, holds, log.cleared)
        self._resources.push_async_callback(self._handover.close)
        await in_thread(self._handover.load)
        self._output = OutputLog(state.run, log.warn, log.cleared, self.journal.now)
        self._resources.push_async_callback(self._output.close)

    def _start_jobs(self) -> None:
        pool = self._pool
        self._serving = Jobs(
            self._limit_listening, self._control.receive, pool.tick, self._note_listening
        )
        self._fleet_task = asyncio.create_task(self.fleet.run())
        repeating = (
            Jobs(self._tick).repeat(TICK),
            Jobs(pool.tick_slowly, self._output.tick, self._update_lease).repeat(SLOW_TICK),
            Jobs(pool.rebalance).repeat(REBALANCE_TICK),
            self._store.keep_writing(),
        )
        self._periodic_tasks = [asyncio.create_task(jobs) for jobs in repeating]

    def _stop_jobs(self) -> None:
        for task in self._periodic_tasks:
            task.cancel()
        self._leader_lease.note(rest=0.0)  # Once the ports close, standbys go by the lease.

    def _own_section(self) -> PoolSection | None:
        return self._pool.section_of(self._own.id) if self._own else None

    def _stop_soon(self) -> None:
        # The event loop holds a task only weakly.
        self._stopping = asyncio.create_task(self.stop("it was stopped (elastic-mpi stop)"))

    def _predecessor(self) -> Predecessor | None:
        leader_lease = self._leader_lease
        if leader_lease.predecessor is None:
            return None
        was_warned = self.journal.history.pool.ended_at is not None
        return Predecessor(
            leader_lease.claim.generation, leader_lease.predecessor_seen_at, was_warned
        )

    def _record_start(self, takeover: TakeoverRequest | None) -> None:
        history = self.journal.history
        last = self._leader_lease.predecessor
        why = why_it_ended(history, takeover.why if takeover else None)
        self.journal.record(
            "pool-started",
            **start_fields(self.contact, history, why, self._leader_lease.predecessor_seen_at),
            dashboard=self._url() if has_dashboard(self.settings) else None,
            resume=self.settings.reuses,
            **own_allocation(self.journal.now()),
        )
        if last:
            logger.info("Taking over from the coordinator on %s: %s.", last.host, why)

    def _url(self) -> str:
        host, port = http_address(self.scheduler)
        return f"http://{host}:{port}/{'status' if has_dashboard(self.settings) else 'metrics'}"

    def _introduce(self, disk_error: OSError | None) -> None:
        """Tell the user where the pool is, and what to beware of."""
        settings = self.settings
        contact = self.contact
        host, port = http_address(self.scheduler)
        through = f", through {settings.scheduler_file}" if settings.scheduler_file else ""
        logger.info("The pool is at %s%s.", contact.address, through)
        tunnel = f" (from elsewhere: ssh -L {port}:127.0.0.1:{port} {contact.host})"
        what = "Dashboard" if has_dashboard(settings) else "Metrics"
        logger.info("%s: %s%s", what, self._url(), tunnel if host == "127.0.0.1" else "")
        if disk_error:
            self._log.warn(
                "disk",
                f"Cannot use {settings.state_folder}: {disk_error.strerror}. The run goes on with "
                "no journal and no results on disk. Give --state-dir a writable folder.",
            )
        elif contact.state_dir and settings.keep:
            limit = "half of its free room"
            if settings.keep_limit is not None:
                limit = format_size(settings.keep_limit)
            logger.info("Results are kept in %s, up to %s.", contact.state_dir, limit)
        elif contact.state_dir:
            logger.info("The journal is in %s. Results are not kept.", contact.state_dir)
        if settings.protocol == "tcp":
            self._log.warn(
                "open",
                "With --protocol tcp, anyone who can reach this pool's ports can run code as you.",
            )
        if settings.reuses and not (settings.keep and settings.state_folder):
            remedy = "Give scheduler_file or state_dir" if settings.keep else "Leave out --no-keep"
            self._log.warn(
                "reuse", f"{settings.reuse_flag} has no effect, as no result is kept. {remedy}."
            )
        if settings.resume and not settings.cache and settings.protocol in ("tcp", "tls"):
            self._log.note(
                f"With --protocol {settings.protocol}, --resume cannot tell that a script has "
                "succeeded, so it reuses results after a success too. Only 'elastic-mpi run' can."
            )
        if untested := dask_warning():
            self._log.warn("dask", untested)
        self._pool.retention.announce()

    def _tick(self) -> None:
        if self._leader_lease.deposed_by:
            self._stopping = asyncio.create_task(self.hand_over("it was deposed"))
        else:
            self._serving.run()

    def _limit_listening(self) -> None:
        """Let the membership count as much listening time as the lease on disk shows."""
        membership = self._pool.membership
        now = time.monotonic()
        if self._standbys.may_be_taking_over(now, membership.heard_at, self.settings.lost_after):
            membership.stop_listening()  # This lets the workers live to see the successor.
        else:
            membership.published(self._leader_lease.may_listen_until)

    def _note_listening(self) -> None:
        """Update the lease, which rests unless a standby or a removed rank may be reading it."""
        now = time.monotonic()
        is_read = self._standbys.is_any_overdue(now)
        is_read |= now - self._pool.membership.removed_at < ALERT_FOR
        rest = 0.0 if is_read else longest_rest(self.settings.lost_after)
        self._leader_lease.note(listened=round(self._pool.listened, 2), rest=rest)

    def _update_lease(self) -> None:
        hears_others = self._pool.hears_other_hosts(self._own.id if self._own else None)
        preferred = self._standbys.preferred(time.monotonic())
        own = self._own_section()
        timeout = round(own.least_timeout) if own else 0
        self._leader_lease.note(
            hears_others=hears_others, preferred_standby=preferred, least_timeout=timeout
        )
        self._leader_lease.note_bounds(self.fleet.bounds)

    def _on_standby_report(self, name: str, section: str | None, left: float, leaves: bool) -> None:
        now = time.monotonic()
        its = self._pool.section_of(section) if section else None
        if leaves or (its and its.state not in (SectionState.STARTING, SectionState.ACTIVE)):
            self._standbys.withdrew(name)
        else:
            self._standbys.heard(name, min(left, its.time_left(now)) if its else left, now)

    async def _answer(self, request: Request) -> dict[str, Any]:
        match request.verb, request.args:
            case "ping", _:
                versions = self._pool.membership.versions
                workers = len(self.scheduler.running)
                return {"pool": self.contact.pool, "workers": workers, "versions": versions}
            case "status", _:
                self._pool.tick_slowly()
                present = msgspec.to_builtins(self._pool.present())
                present["standbys"] = self._standbys.count(time.monotonic())
                history = self.journal.snapshot()
                return {"history": history, "present": present, "now": self.journal.now()}
            case "standby", {"name": name, "section": section, "left": left, "leaves": leaves}:
                self._on_standby_report(name, section, left, leaves)
                is_preferred = name == self._standbys.preferred(time.monotonic())
                return {"packages": packages.loaded()} if is_preferred else {}
            case "drain", {"section": str(name)}:
                sections = self._find_sections(name)
                for section in sections:
                    self._pool.drain(section, "it was asked to (elastic-mpi drain)")
                return {"sections": [section.id for section in sections]}
            case "unban", {"hosts": list(hosts)}:
                return {"hosts": self._pool.unban(hosts)}
            case "scale", arguments:
                return await self._scale(**arguments)
            case "keep-limit", {"limit": int() | None as limit}:
                self._leader_lease.note(keep_limit="auto" if limit is None else str(limit))
                self._pool.set_keep_limit(limit)
                return {"room": self._pool.room.in_words()}
            case "keep-limit", _:
                return {"room": self._pool.room.in_words()}
            case "discard", _:
                return self._pool.retention.discard()
            case "stop", _:
                self._stop_soon()
                return {}
        return await self._task_requests.answer(request)

    async def _scale(self, path: str | None = None, **arguments: Any) -> dict[str, Any]:
        real_path = await in_thread(lambda: os.path.realpath(path)) if path else None
        return self.fleet.scale(path=real_path, **arguments)

    def _find_sections(self, name: str) -> list[PoolSection]:
        """Find the live sections with this id, name or job id."""
        live = [section for section in self._pool.sections() if section.live]
        found = [s for s in live if name in (s.id, s.spec.name, s.spec.job)]
        if not found:
            known = ", ".join(section.id for section in live[:20]) or "none"
            raise ElasticMPIError(f"No live section is called {name!r}. The live ones: {known}.")
        return found

    async def _wind_up(self, reason: str, *, for_good: bool = True) -> None:
        """End this coordinator, and the whole pool if `for_good`. The first call decides."""
        async with self._publishing:
            pass
        if self._started:
            self._winding_up = self._winding_up or asyncio.create_task(self._end(reason, for_good))
            await asyncio.shield(self._winding_up)

    async def _end(self, reason: str, for_good: bool) -> None:
        leader_lease = self._leader_lease
        self._pool.retention.coordinator_ends()
        self._fleet_task.cancel()
        async with self._resources:
            if await self._is_deposed(STOP_TIMEOUT if for_good else GOODBYE_TIMEOUT):
                return await self._end_as_deposed()
            logger.info("The %s ends: %s.", "pool" if for_good else "coordinator", reason)
            clients_go_on = not for_good and self._pool.expects_clients()
            if for_good:
                leader_lease.note(ended="stopped")
                if self._saves_at_the_end and not self._store.broken:
                    await self._save_results()
                await _reported(self._dismiss_all(reason))
                self._handover.discard()
            else:
                self._update_lease()
                self._pool.leave_notes()
                self._hang_up()
            await _reported(self.fleet.close(cancel_jobs=for_good))
            self._stop_jobs()
            self._pool.retention.close(clients_go_on=clients_go_on)
            self._pool.record_all()
            self.journal.record("pool-ended", reason=reason)

    async def _is_deposed(self, timeout: float) -> bool:
        """Return whether a successor is known. Each step on a job or a file asks again."""
        try:
            return not await self._leader_lease.still_holds(timeout)
        except OSError as error:
            logger.warning(
                "This coordinator cannot tell whether it is still in charge (%s). Until it can, it "
                "touches no job and no kept result.",
                error,
            )
            return False

    def _hang_up(self) -> None:
        self._stop_jobs()
        self.scheduler.hang_up()
        self._control.close()

    async def _end_as_deposed(self) -> None:
        """End, and touch no job, file or stop marker, since all are the successor's now."""
        successor = self._leader_lease.deposed_by
        assert successor is not None
        logger.warning(
            "This coordinator ends: it was frozen or cut off, and process %d on %s took over.",
            successor.pid,
            successor.host,
        )
        self._hang_up()
        await _reported(self.fleet.close(cancel_jobs=False))

    async def _dismiss_all(self, reason: str) -> None:
        """Tell all ranks that the pool has ended, and give them time to leave."""
        pool = self._pool
        path = self.settings.scheduler_file
        pool.stop(f"the pool has ended: {reason}")
        if path:
            if_in_charge = self._leader_lease.if_in_charge
            await _finish_on_disk(
                in_thread(lambda: if_in_charge(scheduler_file.write_stop_marker, path, reason)),
                "Jobs still queued will not know that the pool has ended",
            )
        elif own := self._own:  # With no marker to read, its late ranks must be told directly.
            await _wait_until(lambda: len(pool.greeted[own.id]) >= own.size, LATECOMER_TIMEOUT)
        ranks = pool.membership.ranks
        await _wait_until(lambda: not ranks, GOODBYE_TIMEOUT)
        await _wait_until(
            lambda: all(time.monotonic() - r.heard_at > CLOSING_SILENCE for r in ranks.values()),
            CLOSING_TIMEOUT,
        )


async def _reported(work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except Exception:
        logger.exception(INTERNAL_ERROR)


async def _finish_on_disk(work: asyncio.Future[None], consequence: str) -> None:
    """Wait for a last step on disk. If it fails or hangs, warn, and let the coordinator end."""
    try:
        if await ends_within(work, DISK_TIMEOUT):
            work.result()
        else:
            logger.warning("%s: the disk does not answer.", consequence)
    except OSError as error:
        logger.warning("%s: %s", consequence, error)


async def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
