"""A coordinator's life on an event loop. It owns no signal and no process, so any can hold one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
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
    including,
    open_state,
    own_allocation,
    start_of,
    why_it_ended,
)
from elastic_mpi.coordinator.task_requests import TaskRequests
from elastic_mpi.core.failover.standby import Standbys
from elastic_mpi.core.pool.messages import Request, SectionSpec
from elastic_mpi.core.pool.sections import PoolSection, SectionState
from elastic_mpi.engine.compat.probe import dask_warning
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.server import PoolScheduler
from elastic_mpi.engine.scheduler.start import has_dashboard, http_address
from elastic_mpi.engine.scheduler.state.pool import Predecessor
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.service import FleetService
from elastic_mpi.runtime.periodic import Jobs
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
CLOSING_TIMEOUT = 35.0  # more, for ranks that say that their workers are still closing
CLOSING_SILENCE = 2.0
LATECOMER_TIMEOUT = 60.0
SAVE_TIMEOUT = 10.0
SAME_BREATH = 0.2


class Coordinator:
    contact: Contact
    scheduler: PoolScheduler
    fleet: FleetService
    journal: Journal

    def __init__(
        self, settings: Settings, *, local_fleet: bool = False, own: SectionSpec | None = None
    ) -> None:
        """`own` is the section that this coordinator is a rank of."""
        self.settings = settings
        self._local_fleet, self._own = local_fleet, own
        self._resources = contextlib.AsyncExitStack()
        self._chores: list[asyncio.Task[None]] = []
        self._winding_up: asyncio.Task[None] | None = None
        self._standbys = Standbys()
        self._started = False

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

    async def stop(self, reason: str) -> None:
        """End the pool and all its sections."""
        await self.scheduler.close(reason=reason)

    @property
    def retention(self) -> Retention:
        return self._pool.retention

    @property
    def has_standbys(self) -> bool:
        return self._standbys.count(time.monotonic()) > 0

    @property
    def was_deposed(self) -> bool:
        return self._leader_lease.deposed_by is not None

    def has_heir(self, outlasting: float) -> bool:
        return self._standbys.heir(time.monotonic(), outlasting) is not None

    @property
    def why_its_section_leaves(self) -> str | None:
        own = self._pool.section_of(self._own.id) if self._own else None
        return own.reason if own and own.state is not SectionState.ACTIVE else None

    async def step_down(self, reason: str, deadline: float) -> None:
        """Hand over to a standby. With none, outlast the own section, save, and end."""
        warned_at = time.monotonic()
        self._pool.retention.coordinator_ends()  # its clients are likely to be signalled too
        await self._store.flush()
        own = self._pool.section_of(self._own.id) if self._own else None
        if own:
            self._pool.drain(own, reason)

        def may_go() -> bool:
            # A standby whose job is warned in the same breath withdraws with its next report.
            now = time.monotonic()
            is_known = self._standbys.all_heard_since(warned_at + SAME_BREATH, now)
            return is_known and (self.has_standbys or not (own and own.live))

        await _until(may_go, deadline - time.monotonic())
        if not self.has_standbys:
            self._pool.ledger.coordinator_ends()
            await _until(lambda: not self._pool.ledger.is_busy, SAVE_TIMEOUT)
        await self.hand_over(reason)

    async def hand_over(self, reason: str) -> None:
        """End, and leave the sections, the clients and the fleet to a successor."""
        await self._wind_up(reason, for_good=False)
        await self.stop(reason)

    async def _start(self, takeover: TakeoverRequest | None) -> None:
        settings, path, pool_id = self.settings, self.settings.scheduler_file, secrets.token_hex(6)
        leader_lease = self._leader_lease = LeaderLease(settings, pool_id)
        self._resources.enter_context(leader_lease.held(takeover))
        key, claim = keys.ensure_key(), leader_lease.claim
        campaign = claim.campaign if leader_lease.predecessor else None
        state = await asyncio.to_thread(open_state, settings, pool_id, campaign)
        history = including(leader_lease.predecessor_contact, state.history)
        run, self.journal = state.run, Journal(state.run, history)
        self._resources.callback(self.journal.close)
        self._log, self._control = PoolLog(self.journal), ControlPlane()
        self._resources.callback(self._control.close)
        self._store = CopyStore(state.kept, settings.keep_limit, self._log.warn, leader_lease.holds)
        self._resources.push_async_callback(self._store.close)
        notes = run and run.parent / handover.FOLDER_NAME
        self._handover = Handover(notes, claim.campaign, self._log.warn, leader_lease.holds)
        self._resources.push_async_callback(self._handover.close)
        await asyncio.to_thread(self._handover.load)
        pool = self._pool = LivePool(settings, self.journal, self._log, self._control.send)
        predecessor = self._predecessor()
        await pool.start(self._store, self._wind_up, self._handover, predecessor)
        self.scheduler = pool.scheduler
        output = OutputLog(run, self._log.warn)
        self._resources.push_async_callback(output.close)
        pool.on_output, self._task_requests = output.add, TaskRequests(pool, output)
        pool.membership.published(leader_lease.listened_on_disk)
        if self._own:
            pool.greeted[self._own.id] = set()

        host, _ = host_and_port(self.scheduler.address)
        self.contact = Contact(
            address=self.scheduler.address,
            control=self._control.open(
                ControlServer(host, key, settings.control_port), pool, self._answer
            ),
            pool=pool_id,
            host=claim.host,
            pid=claim.pid,
            started=time.time(),
            state_dir=str(settings.state_folder) if run else None,
            key_id=keys.key_id(key),
            campaign=claim.campaign,
            epoch=claim.epoch,
        )
        self.scheduler.publish(self.contact, path, settings.death_timeout)
        self._record_start(takeover)
        self._introduce(state.error)
        self.fleet = pool.fleet = FleetService(
            settings,
            pool,
            self.journal,
            run,
            local=self._local_fleet,
            in_charge=leader_lease.still_holds,
        )
        leader_lease.publish(self.contact, self.scheduler.identity())
        self._fleet_chore = asyncio.create_task(_reported(self.fleet.run()))
        chores = (
            Jobs(self._tick).repeat(TICK),
            Jobs(pool.tick_slowly, output.tick, self._update_lease).repeat(SLOW_TICK),
            Jobs(pool.rebalance).repeat(REBALANCE_TICK),
            self._store.keep_writing(),
        )
        self._chores = [asyncio.create_task(_reported(chore)) for chore in chores]
        self._started = True
        if path and scheduler_file.read_stop_marker(path):  # `stop` has just found nobody to tell
            self._stop_soon()

    def _stop_soon(self) -> None:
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
        history, last = self.journal.history, self._leader_lease.predecessor
        why = why_it_ended(history, takeover.why if takeover else None)
        self.journal.record(
            "pool-started",
            **start_of(self.contact, history, why, self._leader_lease.predecessor_seen_at),
            dashboard=self._url() if has_dashboard(self.settings) else None,
            resume=self.settings.resume,
            **own_allocation(),
        )
        if last:
            logger.info("Taking over from the coordinator on %s: %s.", last.host, why)

    def _url(self) -> str:
        host, port = http_address(self.scheduler)
        return f"http://{host}:{port}/{'status' if has_dashboard(self.settings) else 'metrics'}"

    def _introduce(self, disk_error: OSError | None) -> None:
        settings, contact = self.settings, self.contact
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
            limit = format_size(settings.keep_limit)
            logger.info("Results are kept in %s, up to %s.", contact.state_dir, limit)
        elif contact.state_dir:
            logger.info("The journal is in %s. Results are not kept.", contact.state_dir)
        if settings.protocol == "tcp":
            self._log.warn(
                "open",
                "With --protocol tcp, anyone who can reach this pool's ports can run code as you.",
            )
        if settings.resume and settings.protocol in ("tcp", "tls"):
            self._log.note(
                f"With --protocol {settings.protocol}, --resume cannot tell a script's exception "
                "from its success, and deletes its results. Only 'elastic-mpi run' can."
            )
        if untested := dask_warning():
            self._log.warn("dask", untested)
        self._pool.retention.announce()

    def _tick(self) -> None:
        if self._leader_lease.deposed_by:
            self._stopping = asyncio.create_task(self.hand_over("it was deposed"))
        else:
            membership, lost_after = self._pool.membership, self.settings.lost_after
            if self._standbys.may_be_taking_over(time.monotonic(), membership.heard_at, lost_after):
                membership.stop_listening()  # so that the workers live to see the successor
            else:
                membership.published(self._leader_lease.listened_on_disk)
            self._control.receive()
            self._pool.tick()
            self._leader_lease.note(listened=round(self._pool.listened, 2))

    def _update_lease(self) -> None:
        hears_others = self._pool.hears_other_hosts(self._own.id if self._own else None)
        heir = self._standbys.heir(time.monotonic())
        own = self._pool.section_of(self._own.id) if self._own else None
        patience = round(own.patience) if own else 0
        self._leader_lease.note(hears_others=hears_others, heir=heir, patience=patience)
        self._leader_lease.note_bounds(self.fleet.bounds)

    def _hear_standby(self, name: str, section: str | None, left: float, leaves: bool) -> None:
        now, its = time.monotonic(), self._pool.section_of(section) if section else None
        if leaves or (its and its.state not in (SectionState.STARTING, SectionState.ACTIVE)):
            self._standbys.withdrew(name)
        else:
            self._standbys.heard(name, min(left, its.time_left(now)) if its else left, now)

    async def _answer(self, request: Request) -> dict[str, Any]:
        match request.verb, request.args:
            case "ping", _:
                versions, workers = self._pool.membership.versions, len(self.scheduler.running)
                return {"pool": self.contact.pool, "workers": workers, "versions": versions}
            case "status", _:
                self._pool.tick_slowly()
                present = msgspec.to_builtins(self._pool.present())
                present["standbys"] = self._standbys.count(time.monotonic())
                return {"history": self.journal.snapshot(), "present": present}
            case "standby", {"name": name, "section": section, "left": left, "leaves": leaves}:
                self._hear_standby(name, section, left, leaves)
                is_heir = name == self._standbys.heir(time.monotonic())
                return {"packages": packages.loaded()} if is_heir else {}
            case "drain", {"section": str(name)}:
                sections = self._find(name)
                for section in sections:
                    self._pool.drain(section, "it was asked to (elastic-mpi drain)")
                return {"sections": [section.id for section in sections]}
            case "unban", {"hosts": list(hosts)}:
                return {"hosts": self._pool.unban(hosts)}
            case "scale", arguments:
                return self.fleet.scale(**arguments)
            case "discard", _:
                return self._pool.retention.discard()
            case "stop", _:
                self._stop_soon()
                return {}
        return await self._task_requests.answer(request)

    def _find(self, name: str) -> list[PoolSection]:
        """The live sections with this id, name or job id."""
        live = [section for section in self._pool.sections() if section.live]
        found = [s for s in live if name in (s.id, s.spec.name, s.spec.job)]
        if not found:
            known = ", ".join(section.id for section in live[:20]) or "none"
            raise ElasticMPIError(f"No live section is called {name!r}. The live ones: {known}.")
        return found

    async def _wind_up(self, reason: str, *, for_good: bool = True) -> None:
        """The first call decides. Not `for_good`, a successor may take over the sections."""
        if self._started:
            self._winding_up = self._winding_up or asyncio.create_task(self._end(reason, for_good))
            await asyncio.shield(self._winding_up)

    async def _end(self, reason: str, for_good: bool) -> None:
        leader_lease = self._leader_lease
        self._pool.retention.coordinator_ends()
        self._fleet_chore.cancel()
        async with self._resources:
            if not await leader_lease.still_holds():
                return await self._give_way()
            logger.info("The %s ends: %s.", "pool" if for_good else "coordinator", reason)
            clients_go_on = not for_good and self._pool.expects_clients()
            if for_good:
                leader_lease.note(ended="stopped")
                await _reported(self._dismiss_all(reason))
                self._handover.discard()
            else:
                self._update_lease()
                self._pool.leave_notes()
                self._hang_up()
            await _reported(self.fleet.close(cancel_jobs=for_good))
            for chore in self._chores:
                chore.cancel()
            self._pool.retention.close(clients_go_on=clients_go_on)
            self._pool.record_all()
            self.journal.record("pool-ended", reason=reason)

    def _hang_up(self) -> None:
        for chore in self._chores:
            chore.cancel()
        self.scheduler.hang_up()
        self._control.close()

    async def _give_way(self) -> None:
        """All belongs to the successor now: jobs, files and the stop marker."""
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
        pool, path = self._pool, self.settings.scheduler_file
        pool.stop(f"the pool has ended: {reason}")
        if path:
            try:
                scheduler_file.write_stop_marker(path, reason)
            except OSError as error:
                logger.warning("Jobs still queued will not know that the pool has ended: %s", error)
        elif own := self._own:  # with no marker to read, its late ranks must be told in person
            await _until(lambda: len(pool.greeted[own.id]) >= own.size, LATECOMER_TIMEOUT)
        ranks = pool.membership.ranks
        await _until(lambda: not ranks, GOODBYE_TIMEOUT)
        await _until(
            lambda: all(time.monotonic() - r.heard_at > CLOSING_SILENCE for r in ranks.values()),
            CLOSING_TIMEOUT,
        )


async def _reported(work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except Exception:
        logger.exception("The coordinator met an internal error, and goes on.")


async def _until(condition: Callable[[], bool], patience: float) -> None:
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
