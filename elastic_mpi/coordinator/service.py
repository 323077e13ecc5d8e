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

from elastic_mpi.coordinator.pool_view import PoolView
from elastic_mpi.coordinator.switchboard import Switchboard
from elastic_mpi.core.messages import Launch, Request
from elastic_mpi.engine.launching import has_dashboard, http_address, start_scheduler
from elastic_mpi.engine.scheduler import PoolScheduler
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.service import Fleet
from elastic_mpi.settings import Settings
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.journal import Journal
from elastic_mpi.store.kept import KeptStore
from elastic_mpi.store.vault import Vault
from elastic_mpi.transport import keys, scheduler_file
from elastic_mpi.transport.claim import claim
from elastic_mpi.transport.scheduler_file import Contact, host_and_port
from elastic_mpi.units import format_size

logger = logging.getLogger(__name__)

TICK = 0.05
SLOW_TICK = 0.5
ADMISSION_TICK = 0.02
GOODBYE_PATIENCE = 5.0
LATECOMER_PATIENCE = 60.0
SAVE_PATIENCE = 10.0


class Coordinator:
    contact: Contact
    scheduler: PoolScheduler
    fleet: Fleet
    journal: Journal

    def __init__(
        self, settings: Settings, *, local_fleet: bool = False, own: Launch | None = None
    ) -> None:
        """`own` is the launch that this coordinator is a rank of."""
        self.settings = settings
        self._local_fleet, self._own = local_fleet, own
        self._resources = contextlib.AsyncExitStack()
        self._chores: list[asyncio.Task[None]] = []
        self._winding_up: asyncio.Task[None] | None = None
        self._for_good = True  # False when a successor may take over the sections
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
        self.scheduler.resume.sparing = True  # its clients are likely to be signalled too
        await self._vault.flush()
        own = [s for s in self._pool.sections() if self._own and s.launch.id == self._own.id]
        for section in own:
            self._pool.drain(section, reason)
        await _until(lambda: not any(s.live for s in own), deadline - time.monotonic())
        self.scheduler.copier.bring_home()
        await _until(lambda: not self.scheduler.copier.busy, SAVE_PATIENCE)
        self._for_good = self._winding_up is not None
        await self.stop(reason)

    async def _start(self) -> None:
        settings, path, pool_id = self.settings, self.settings.scheduler_file, secrets.token_hex(6)
        if path:
            self._resources.enter_context(claim(path))
            scheduler_file.clear_stop_marker(path)
            self._resources.callback(scheduler_file.remove_contact, path, pool_id)
        key = keys.ensure_key()
        run, store, disk_error = await asyncio.to_thread(_open_state, settings, pool_id)
        self.journal = Journal(run)
        self._resources.callback(self.journal.close)
        board = self._board = Switchboard(settings, self.journal, self._wind_up)
        self._resources.callback(board.close)
        self._vault = Vault(store, settings.keep_limit, board.warn)
        self._resources.push_async_callback(self._vault.close)
        self.scheduler = board.scheduler = await start_scheduler(board, self._vault)
        if self._own:
            board.greeted[self._own.id] = set()

        self.contact = Contact(
            address=self.scheduler.address,
            control=board.open(host_and_port(self.scheduler.address)[0], key, self._answer),
            pool=pool_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=time.time(),
            state_dir=str(settings.state_folder) if run else None,
            key_id=keys.key_id(key),
        )
        self.scheduler.published = self.contact.to_json()
        self._pool = PoolView(board, self.contact, run)
        self._introduce(disk_error)
        self.fleet = board.fleet = Fleet(
            settings, self._pool, self.journal, local=self._local_fleet
        )
        if path:
            scheduler_file.write_contact(path, self.contact, self.scheduler.identity())
        self._fleet_chore = asyncio.create_task(_reported(self.fleet.run()))
        chores = (
            _every(TICK, self._tick),
            _every(SLOW_TICK, self._tick_slowly),
            _every(ADMISSION_TICK, self.scheduler.admission.tick),
            self._vault.keep_writing(),
        )
        self._chores = [asyncio.create_task(_reported(chore)) for chore in chores]
        self._started = True

    def _introduce(self, disk_error: OSError | None) -> None:
        settings, contact, board = self.settings, self.contact, self._board
        host, port = http_address(self.scheduler)
        url = f"http://{host}:{port}/{'status' if has_dashboard(board) else 'metrics'}"
        self.journal.record(
            "pool-started",
            **{name: getattr(contact, name) for name in ("pool", "address", "host", "pid")},
            dashboard=url if has_dashboard(board) else None,
            resume=settings.resume,
        )
        through = f", through {settings.scheduler_file}" if settings.scheduler_file else ""
        logger.info("The pool is at %s%s.", contact.address, through)
        tunnel = f" (from elsewhere: ssh -L {port}:127.0.0.1:{port} {contact.host})"
        what = "Dashboard" if has_dashboard(board) else "Metrics"
        logger.info("%s: %s%s", what, url, tunnel if host == "127.0.0.1" else "")
        if disk_error:
            board.warn(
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
            board.warn(
                "open",
                "With --protocol tcp, anyone who can reach this pool's ports can run code as you.",
            )
        self.scheduler.resume.announce()

    def _tick(self, now: float) -> None:
        self._board.tick(now)
        self.scheduler.tick(now)

    def _tick_slowly(self, now: float) -> None:
        self._board.tick_slowly(now)
        self.scheduler.tick_slowly()

    def _answer(self, request: Request) -> dict[str, Any]:
        match request.verb, request.args:
            case "ping", _:
                versions, workers = self._board.membership.versions, len(self.scheduler.running)
                return {"pool": self.contact.pool, "workers": workers, "versions": versions}
            case "status", _:
                self._tick_slowly(time.monotonic())
                return {"history": self.journal.snapshot()}
            case "drain", {"section": str(name)}:
                sections = self._pool.find(name)
                for section in sections:
                    self._pool.drain(section, "it was asked to (elastic-mpi drain)")
                return {"sections": [section.id for section in sections]}
            case "scale", arguments:
                return self.fleet.scale(**arguments)
            case "stop", _:
                self._stopping = asyncio.create_task(self.stop("it was stopped (elastic-mpi stop)"))
                return {}
        raise ElasticMPIError(f"This coordinator does not know the request {request.verb!r}.")

    async def _wind_up(self, reason: str) -> None:
        if self._started:
            self._winding_up = self._winding_up or asyncio.create_task(self._end(reason))
            await asyncio.shield(self._winding_up)

    async def _end(self, reason: str) -> None:
        logger.info("The %s ends: %s.", "pool" if self._for_good else "coordinator", reason)
        self.scheduler.resume.sparing = True
        self._fleet_chore.cancel()
        async with self._resources:
            if self._for_good:
                await _reported(self._dismiss_all(reason))
            await _reported(self.fleet.close(cancel_jobs=self._for_good))
            for chore in self._chores:
                chore.cancel()
            self.scheduler.resume.close()
            self._board.record_sections()
            self.scheduler.progress.record()
            self.journal.record("pool-ended", reason=reason)

    async def _dismiss_all(self, reason: str) -> None:
        board, path = self._board, self.settings.scheduler_file
        board.carry_out(board.membership.stop(f"the pool has ended: {reason}", time.monotonic()))
        if path:
            try:
                scheduler_file.write_stop_marker(path, reason)
            except OSError as error:
                logger.warning("Jobs still queued will not know that the pool has ended: %s", error)
        elif own := self._own:  # with no marker to read, its late ranks must be told in person
            await _until(lambda: len(board.greeted[own.id]) >= own.size, LATECOMER_PATIENCE)
        await _until(lambda: not board.membership.ranks, GOODBYE_PATIENCE)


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


async def _every(period: float, chore: Callable[[float], None]) -> None:
    """A chore that takes long runs less often, and one that fails runs again."""
    while True:
        began = time.monotonic()
        try:
            chore(began)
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
