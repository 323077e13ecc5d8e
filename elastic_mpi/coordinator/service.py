"""A coordinator's life on an event loop. It owns no signal and no process, so any can hold one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_size
from elastic_mpi.coordinator.control_plane import ControlPlane
from elastic_mpi.coordinator.pool import Pool
from elastic_mpi.coordinator.task_requests import TaskRequests
from elastic_mpi.core.messages import Request, SectionSpec
from elastic_mpi.core.sections import Section
from elastic_mpi.engine.compat.probe import dask_warning
from elastic_mpi.engine.scheduler.server import PoolScheduler
from elastic_mpi.engine.scheduler.start import has_dashboard, http_address
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.service import Fleet
from elastic_mpi.site import batch
from elastic_mpi.store.copies import CopyStore
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.journal import Journal
from elastic_mpi.store.kept import KeptStore
from elastic_mpi.store.output_log import OutputLog
from elastic_mpi.store.pool_log import PoolLog
from elastic_mpi.transport import keys, scheduler_file
from elastic_mpi.transport.lock import hold_lock
from elastic_mpi.transport.scheduler_file import Contact, host_and_port

logger = logging.getLogger(__name__)

TICK = 0.05
SLOW_TICK = 0.5
REBALANCE_TICK = 0.02
GOODBYE_PATIENCE = 5.0
CLOSING_PATIENCE = 35.0  # more, for ranks that say that their workers are still closing
CLOSING_SILENCE = 2.0
LATECOMER_PATIENCE = 60.0
SAVE_PATIENCE = 10.0


class Coordinator:
    contact: Contact
    scheduler: PoolScheduler
    fleet: Fleet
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
        self._started = False

    async def start(self) -> None:
        try:
            await self._start()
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

    async def step_down(self, reason: str, deadline: float) -> None:
        """Save, outlast the own section, and end. Other sections wait for a successor."""
        parts = self.scheduler.parts
        parts.resume.coordinator_ends()  # its clients are likely to be signalled too
        await self._store.flush()
        own = [s for s in self._pool.sections() if self._own and s.spec.id == self._own.id]
        for section in own:
            self._pool.drain(section, reason)
        await _until(lambda: not any(s.live for s in own), deadline - time.monotonic())
        parts.ledger.coordinator_ends()
        await _until(lambda: not parts.ledger.is_busy, SAVE_PATIENCE)
        await self._wind_up(reason, for_good=False)
        await self.stop(reason)

    async def _start(self) -> None:
        settings, path, pool_id = self.settings, self.settings.scheduler_file, secrets.token_hex(6)
        if path:
            self._resources.enter_context(hold_lock(path))
            scheduler_file.clear_stop_marker(path)
            self._resources.callback(scheduler_file.remove_contact, path, pool_id)
        key = keys.ensure_key()
        run, on_disk, disk_error = await asyncio.to_thread(_open_state, settings, pool_id)
        self.journal = Journal(run)
        self._resources.callback(self.journal.close)
        self._log, self._control = PoolLog(self.journal), ControlPlane()
        self._resources.callback(self._control.close)
        self._store = CopyStore(on_disk, settings.keep_limit, self._log.warn)
        self._resources.push_async_callback(self._store.close)
        pool = self._pool = Pool(settings, self.journal, self._log, self._control.send)
        await pool.start(self._store, before_closing=self._wind_up)
        self.scheduler = pool.scheduler
        output = OutputLog(run, self._log.warn)
        self._resources.push_async_callback(output.close)
        pool.on_output, self._task_requests = output.add, TaskRequests(pool, output)
        if self._own:
            pool.greeted[self._own.id] = set()

        host, _ = host_and_port(self.scheduler.address)
        self.contact = Contact(
            address=self.scheduler.address,
            control=self._control.open(host, key, pool, self._answer),
            pool=pool_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=time.time(),
            state_dir=str(settings.state_folder) if run else None,
            key_id=keys.key_id(key),
            takes_new_fields=True,
        )
        self.scheduler.published = self.contact.to_json()
        self._introduce(disk_error)
        self.fleet = pool.fleet = Fleet(settings, pool, self.journal, run, local=self._local_fleet)
        if path:
            scheduler_file.write_contact(path, self.contact, self.scheduler.identity())
        self._fleet_chore = asyncio.create_task(_reported(self.fleet.run()))
        chores = (
            _every(TICK, self._tick),
            _every(SLOW_TICK, pool.tick_slowly),
            _every(SLOW_TICK, output.tick),
            _every(REBALANCE_TICK, pool.rebalance),
            self._store.keep_writing(),
        )
        self._chores = [asyncio.create_task(_reported(chore)) for chore in chores]
        self._started = True

    def _introduce(self, disk_error: OSError | None) -> None:
        settings, contact = self.settings, self.contact
        host, port = http_address(self.scheduler)
        url = f"http://{host}:{port}/{'status' if has_dashboard(settings) else 'metrics'}"
        self.journal.record(
            "pool-started",
            **{name: getattr(contact, name) for name in ("pool", "address", "host", "pid")},
            dashboard=url if has_dashboard(settings) else None,
            resume=settings.resume,
            **_own_allocation(),
        )
        through = f", through {settings.scheduler_file}" if settings.scheduler_file else ""
        logger.info("The pool is at %s%s.", contact.address, through)
        tunnel = f" (from elsewhere: ssh -L {port}:127.0.0.1:{port} {contact.host})"
        what = "Dashboard" if has_dashboard(settings) else "Metrics"
        logger.info("%s: %s%s", what, url, tunnel if host == "127.0.0.1" else "")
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
        self.scheduler.parts.resume.announce()

    def _tick(self) -> None:
        self._control.receive()
        self._pool.tick()

    async def _answer(self, request: Request) -> dict[str, Any]:
        match request.verb, request.args:
            case "ping", _:
                versions, workers = self._pool.membership.versions, len(self.scheduler.running)
                return {"pool": self.contact.pool, "workers": workers, "versions": versions}
            case "status", _:
                self._pool.tick_slowly()
                present = msgspec.to_builtins(self.scheduler.parts.present())
                return {"history": self.journal.snapshot(), "present": present}
            case "drain", {"section": str(name)}:
                sections = self._find(name)
                for section in sections:
                    self._pool.drain(section, "it was asked to (elastic-mpi drain)")
                return {"sections": [section.id for section in sections]}
            case "scale", arguments:
                return self.fleet.scale(**arguments)
            case "discard", _:
                return self.scheduler.parts.resume.discard()
            case "stop", _:
                self._stopping = asyncio.create_task(self.stop("it was stopped (elastic-mpi stop)"))
                return {}
        return await self._task_requests.answer(request)

    def _find(self, name: str) -> list[Section]:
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
        logger.info("The %s ends: %s.", "pool" if for_good else "coordinator", reason)
        parts = self.scheduler.parts
        parts.resume.coordinator_ends()
        self._fleet_chore.cancel()
        async with self._resources:
            if for_good:
                await _reported(self._dismiss_all(reason))
            await _reported(self.fleet.close(cancel_jobs=for_good))
            for chore in self._chores:
                chore.cancel()
            parts.resume.close()
            self._pool.record_sections()
            parts.progress.record()
            self.journal.record("pool-ended", reason=reason)

    async def _dismiss_all(self, reason: str) -> None:
        pool, path = self._pool, self.settings.scheduler_file
        pool.stop(f"the pool has ended: {reason}")
        if path:
            try:
                scheduler_file.write_stop_marker(path, reason)
            except OSError as error:
                logger.warning("Jobs still queued will not know that the pool has ended: %s", error)
        elif own := self._own:  # with no marker to read, its late ranks must be told in person
            await _until(lambda: len(pool.greeted[own.id]) >= own.size, LATECOMER_PATIENCE)
        ranks = pool.membership.ranks
        await _until(lambda: not ranks, GOODBYE_PATIENCE)
        await _until(
            lambda: all(time.monotonic() - r.heard_at > CLOSING_SILENCE for r in ranks.values()),
            CLOSING_PATIENCE,
        )


def _own_allocation() -> dict[str, Any]:
    if (own := batch.current_allocation()) is None or not own.cores:
        return {}
    return {"allocation": own.id, "cores": own.cores, "allocated_at": own.began_at or time.time()}


def _open_state(
    settings: Settings, pool_id: str
) -> tuple[Path | None, KeptStore | None, OSError | None]:
    if settings.state_folder is None:
        return None, None, None
    try:
        folder = StateFolder.open(settings.state_folder)
        run = folder.new_run(pool_id)
        return run, KeptStore(folder, run) if settings.keep else None, None
    except OSError as error:
        return None, None, error


async def _every(period: float, chore: Callable[[], None]) -> None:
    """A chore that takes long runs less often, and one that fails runs again."""
    while True:
        began = time.monotonic()
        try:
            chore()
        except Exception:
            logger.exception("The coordinator met an internal error, and goes on.")
            await asyncio.sleep(1)
        await asyncio.sleep(max(period, min(10 * period, 4 * (time.monotonic() - began))))


async def _reported(work: Coroutine[Any, Any, None]) -> None:
    try:
        await work
    except Exception:
        logger.exception("The coordinator met an internal error, and goes on.")


async def _until(condition: Callable[[], bool], patience: float) -> None:
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
