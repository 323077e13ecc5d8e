"""Runs a pool on one event loop, on loopback: a real scheduler and workers, with simulated ranks.

There is no MPI, ZeroMQ or child process, and nothing happens on a timer: `step` is one turn of the
coordinator and of every rank. `doctor` tries the installed Dask with it, and so do the tests.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import msgspec
from distributed import Client

from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.config.settings import Settings
from elastic_mpi.coordinator.pool import LivePool
from elastic_mpi.core.pool.messages import (
    Beat,
    Goodbye,
    Hello,
    InspectReply,
    InspectRequest,
    Message,
    Orders,
    Running,
    SectionSpec,
    WorkerEnded,
)
from elastic_mpi.core.pool.reasons import EndReason
from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.engine.scheduler.server import PoolScheduler
from elastic_mpi.engine.scheduler.state.pool import Predecessor
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.engine.wire import Home, Identity
from elastic_mpi.engine.worker.main import WorkerOrder, make_worker
from elastic_mpi.section.worker.shared_state import SharedState
from elastic_mpi.store.folder import StateFolder
from elastic_mpi.store.handover import Handover
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import CopyStore
from elastic_mpi.store.results.kept import KeptStore
from elastic_mpi.transport import keys
from elastic_mpi.transport.scheduler_file import Contact, write_contact

TIMEOUT = 10.0


class MiniatureRank:
    """Stands in for a rank's supervisor, with a worker in this process."""

    def __init__(
        self, pool: LivePool, home: Home, settings: Settings, sources: SourceWatcher, hello: Hello
    ) -> None:
        self._pool = pool
        self._home = home
        self._settings = settings
        self._sources = sources
        self._serials = itertools.count()
        self.hello = hello
        self.name = f"{hello.spec.name}-{hello.rank}"
        self.peer = f"{hello.spec.id}-{hello.rank}"
        self.orders = Orders()
        self.warning: str | None = None
        self.scratch_trouble: str | None = None
        self.frozen = False
        self.gone = False
        self._stepped_at: float | None = None

    def say(self, message: Message) -> None:
        self._pool.heard(self.peer, message)

    def answer(self, request: InspectRequest) -> None:
        if not self.frozen:
            running = (Running(a.run_id, a.awake_seconds) for a in self.shared.attempts())
            self.say(InspectReply(request.number, running=tuple(running)))

    async def start_worker(self) -> None:
        self.serial = next(self._serials)
        self.shared = SharedState()
        slot = Slot(self.hello.host, self.hello.host, 0, tuple(os.sched_getaffinity(0)), 1)
        identity = Identity(self.peer, self.serial, None, slot=slot)
        order = WorkerOrder(self._home, self.name, self._settings.nthreads or 1, 0, identity)
        self.worker = make_worker(self._settings, order, self.shared, self._sources)
        await self.worker

    def follow(self, pool: LivePool, home: Home) -> None:
        """Move to a new coordinator, unless the rank is frozen or gone."""
        if not (self.gone or self.frozen):
            self._pool = pool
            self._home = home
            self.orders = Orders()
            running = tuple(attempt.key for attempt in self.shared.attempts())
            self.shared.epoch = home.epoch
            self.say(msgspec.structs.replace(self.hello, brings=running))
            self.worker.move_to(home, self.peer)

    async def vanish(self) -> None:
        """Disappear, as if the rank were killed along with its worker."""
        self.gone = True
        self.worker.batched_stream.abort()
        await self.worker.close()

    async def step(self, now: float) -> None:
        elapsed = now - (self._stepped_at or now)
        self._stepped_at = now
        if self.gone or self.frozen:
            return
        self.shared.awake_ms += round(1000 * elapsed)
        self.shared.draining = bool(self.warning or self.orders.drain)
        barred = self.shared.bar(self.orders.barrier, self.serial)
        trouble = self.scratch_trouble
        self.say(Beat(self.orders.probe, self.warning, scratch_trouble=trouble, barred=barred))
        if reason := self.orders.leave:
            await self.worker.close()
            self.say(Goodbye(reason))
            self.gone = True
        elif self.orders.replace_worker == self.serial:
            cause = self.orders.replace_because or "its rank closed the worker"
            await self.worker.close()
            self.say(WorkerEnded(self.serial, EndReason.CLOSED, cause, self.shared.running()))
            await self.start_worker()


class Miniature:
    """A whole pool, which runs inside `async with`. Its `client` is a stock, asynchronous one."""

    scheduler: PoolScheduler
    _handover: Handover

    def __init__(self, folder: Path, clock: Clock = time.monotonic, **settings: Any) -> None:
        local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
        self._settings = Settings(**{**local, "local_directory": folder, **settings})
        self._folder = folder
        self._clock = clock
        self._ranks: dict[str, MiniatureRank] = {}
        self._unreachable: set[str] = set()
        self._spec_ids = itertools.count()
        self._epochs = itertools.count(1)
        self.journal = Journal(None)

    async def __aenter__(self) -> Self:
        keys.ensure_key()
        async with contextlib.AsyncExitStack() as stack:
            self._sources = stack.enter_context(contextlib.closing(SourceWatcher(time.time())))
            stack.push_async_callback(lambda: self._coordinator.aclose())
            await self._start_coordinator()
            client = Client(self.scheduler.address, asynchronous=True, set_as_default=False)
            self.client = await stack.enter_async_context(client)
            self._resources = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    async def end_coordinator(self) -> None:
        """End the coordinator as if it were killed just after it had written all that it had."""
        await self.step()
        await self._handover.flush()
        self.scheduler.hang_up()
        self._is_hung_up = True
        await self._coordinator.aclose()

    async def start_successor(self) -> None:
        await self._start_coordinator()
        for rank in self._ranks.values():
            rank.follow(self.pool, self.home)

    async def _start_coordinator(self) -> None:
        epoch = next(self._epochs)
        self._coordinator = contextlib.AsyncExitStack()
        self._is_hung_up = False
        log = PoolLog(self.journal)
        state = StateFolder.open(self._folder / "state")
        on_disk = KeptStore(state, state.new_run("miniature"))
        self.store = CopyStore(on_disk, self._settings.keep_limit, log.warn, cleared=log.cleared)
        handover_path = state.path / "runs" / "handover"
        self._handover = Handover(handover_path, "miniature", log.warn, cleared=log.cleared)
        self._handover.load()
        for part in (self.store, self._handover):
            self._coordinator.push_async_callback(part.close)
        self.pool = LivePool(self._settings, self.journal, log, self._send, self._clock)
        predecessor = Predecessor(epoch - 1, time.time(), was_warned=True) if epoch > 1 else None
        await self.pool.start(self.store, self._close_workers, self._handover, predecessor)
        self.scheduler = await self._coordinator.enter_async_context(self.pool.scheduler)
        shared = (str(self._folder),)
        self.home = Home(self.scheduler.address, f"miniature-{epoch}", epoch, shared)
        contact = Contact(self.home.address, pool=self.home.pool, campaign="miniature", epoch=epoch)
        path = self._folder / "miniature.json"
        self.scheduler.publish(contact, path, TIMEOUT)
        write_contact(path, contact, {})

    async def section(
        self,
        name: str,
        ranks: int = 1,
        *,
        host: str | None = None,
        nodes: int = 1,
        ends_in: float | None = None,
        **settings: Any,
    ) -> list[MiniatureRank]:
        """Add a section, and return its ranks once their workers have registered.

        The workers are called `name-0`, `name-1` and so on.
        """
        spec = SectionSpec(f"{name}.{next(self._spec_ids)}", name, ranks)
        own = dataclasses.replace(self._settings, **settings)
        joined = []
        for number in range(ranks):
            node = f"{name}{number * nodes // ranks}" if nodes > 1 else host or name
            hello = Hello(spec, number, node, ends_in, task_timeout=own.task_timeout)
            rank = MiniatureRank(self.pool, self.home, own, self._sources, hello)
            rank.say(hello)
            await rank.start_worker()
            self._ranks[rank.peer] = rank
            joined.append(rank)
        return joined

    async def step(self) -> None:
        for rank in list(self._ranks.values()):
            await rank.step(self._clock())
        while self._unreachable:
            self.pool.unreachable(self._unreachable.pop())
        self.pool.rebalance()
        self.pool.tick()
        self.pool.tick_slowly()
        await self.store.flush()

    async def until(self, condition: Callable[[], object], what: str) -> None:
        """Step until the condition holds. `what` completes "waited in vain for"."""
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited in vain for {what}")
            await self.step()
            await asyncio.sleep(0.002)

    async def result(self, awaitable: Any, what: str = "a result") -> Any:
        """Await something of the client's, while the pool steps."""
        waiting = asyncio.ensure_future(awaitable)
        try:
            await self.until(waiting.done, what)
            return waiting.result()
        finally:
            waiting.cancel()

    def _send(self, peer: str, message: Message) -> None:
        rank = self._ranks.get(peer)
        if rank is None:
            return
        if rank.gone:
            self._unreachable.add(peer)
        elif isinstance(message, Orders):
            rank.orders = message
        elif isinstance(message, InspectRequest):
            rank.answer(message)

    async def _close_workers(self, reason: str) -> None:
        if not self._is_hung_up:
            await asyncio.gather(*(rank.worker.close() for rank in self._ranks.values()))
