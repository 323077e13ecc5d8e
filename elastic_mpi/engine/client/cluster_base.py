"""Implements Dask's cluster interface for a scheduler that a subclass starts and stops."""

# mypy: allow-untyped-calls
from __future__ import annotations

import asyncio
import concurrent.futures.thread  # noqa: F401  # Its exit hook must be registered before ours.
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any, Self

import distributed  # Its private names are looked up only after the probe has passed.
from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.core import Status, rpc
from distributed.deploy.cluster import Cluster
from distributed.security import Security

from elastic_mpi.engine.compat import patches

EXIT_TIMEOUT = 120.0

_unclosed: weakref.WeakSet[ClusterBase] = weakref.WeakSet()


class ClusterBase(Cluster):
    """A cluster that starts at once if it is synchronous, and otherwise when it is awaited."""

    scheduler: Scheduler
    security: Security

    def __init__(self, *, asynchronous: bool, loop: Any, name: str | None) -> None:
        self._asynchronous = asynchronous
        self._starting: asyncio.Future[None] | None = None
        self._closing: asyncio.Future[None] | None = None
        self._patches = contextlib.ExitStack()
        super().__init__(asynchronous=asynchronous, loop=loop, name=name, quiet=True)
        if not asynchronous:
            self._loop_runner.start()
            try:
                self.sync(self._ensure_started)
            except BaseException:
                self.close()
                raise
            _unclosed.add(self)

    async def _start_pool(self) -> Scheduler:
        raise NotImplementedError

    async def _stop_pool(self) -> None:
        """Stop the pool. This is also called after a start that failed."""
        raise NotImplementedError

    def _check_workers_can_come(self) -> None:
        """Raise if it is of no use to wait for more workers."""
        raise NotImplementedError

    def _fleet_html(self) -> str:
        """Return rows for the two-column table in Dask's own view."""
        raise NotImplementedError

    def _repr_html_(self, cluster_status: str | None = None, *args: Any, **kwargs: Any) -> str:
        return str(super()._repr_html_(self._fleet_html(), *args, **kwargs))

    def _run_on_loop(self, action: Callable[[], object]) -> Any:
        """Run an action on the loop. As with Dask's `scale`, the result need not be awaited."""

        async def act() -> None:
            action()

        if not self.asynchronous:
            return self.sync(act)
        action()
        return self._done()

    def _done(self) -> Any:
        """Return the result of a method that has nothing left to do, but may be awaited."""
        return distributed.utils.NoOpAwaitable()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._ensure_started().__await__()

    def close(self, timeout: float | None = None) -> Any:
        """Stop the pool and all its sections."""
        closing = super().close(timeout)
        if not self._asynchronous and not self.asynchronous:
            _unclosed.discard(self)
            self._loop_runner.stop()
        return closing

    async def _ensure_started(self) -> Self:
        self._starting = self._starting or asyncio.ensure_future(self._start())
        try:
            await asyncio.shield(self._starting)
        except Exception:
            await self._close()
            raise
        return self

    async def _start(self, *args: Any, **kwargs: Any) -> None:
        self.status = Status.starting
        patches.for_schedulers.hold(self)
        self._patches.callback(patches.for_schedulers.release, self)
        patches.for_schedulers.apply(_quiet_logs)
        self.scheduler = await self._start_pool()
        self._patches.callback(patches.for_clients.release, self.scheduler.address)
        self.security = self.scheduler.security
        arguments = self.security.get_connection_args("client")
        self.scheduler_comm = rpc(self.scheduler.address, connection_args=arguments)
        await super()._start(*args, **kwargs)

    async def _close(self, *_: Any, **__: Any) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._shut_down())
        await asyncio.shield(self._closing)

    async def _shut_down(self) -> None:
        if self._starting:
            await asyncio.wait([self._starting])
        self.status = Status.closing  # This tells a client that the scheduler's end is intended.
        with self._patches:
            try:
                await self._stop_pool()
            finally:
                await super()._close()

    def _scheduler_info(self) -> Any:
        return distributed.objects.SchedulerInfo(self.scheduler.identity(n_workers=-1))

    def _update_worker_status(self, *args: Any, **kwargs: Any) -> None:
        self.scheduler_info = self._scheduler_info()

    async def _wait_for_workers(
        self, n_workers: int = 0, timeout: float | None = None, *_: Any, **__: Any
    ) -> None:
        seconds = parse_timedelta(timeout)
        began = time.monotonic()
        while True:
            self.scheduler_info = self._scheduler_info()
            workers = self.scheduler_info["workers"].values()
            running = sum(worker["status"] == Status.running.name for worker in workers)
            if running >= n_workers:
                return
            self._check_workers_can_come()
            if seconds and time.monotonic() - began > seconds:
                raise distributed.exceptions.WorkerStartTimeoutError(running, n_workers, seconds)
            await asyncio.sleep(0.1)

    def _widget(self, *_: Any, **__: Any) -> None:
        """Offer no widget, as Dask's would scale by workers. Notebooks show `_repr_html_`."""


def _quiet_logs() -> contextlib.AbstractContextManager[object]:
    """Show only Dask's warnings and errors, as `LocalCluster` does."""
    return distributed.utils.silence_logging_cmgr(logging.WARNING)


def _close_at_exit() -> None:
    for cluster in list(_unclosed):
        cluster.close(EXIT_TIMEOUT)


# Closing needs thread pools, which have shut down before `atexit` runs. Their own hook is this
# one, and hooks run in reverse order.
threading._register_atexit(_close_at_exit)  # type: ignore[attr-defined]
