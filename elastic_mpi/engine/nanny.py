"""Nanny plugins, such as `Environ` and `UploadDirectory`, without a Nanny process.

A rank runs no user code, so the plugins run in its worker, against a stand-in for the Nanny. Each
new worker fetches them before it registers, and the scheduler tells live workers to fetch again.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from distributed import Scheduler, Worker
from distributed.comm import Comm
from distributed.core import error_message
from distributed.protocol import pickle

logger = logging.getLogger(__name__)

MARK = "elastic-mpi-nanny-plugins"  # in the start-up information of a worker with a stand-in
SUPERVISED = "elastic-mpi"  # likewise, of a worker that its rank will replace

Response = dict[str, Any]


def attach(scheduler: Scheduler) -> None:
    """Make the scheduler's nanny plugins reach our workers as well as real Nannies."""
    relay = _Relay(scheduler)
    methods: dict[str, Callable[..., Any]] = {
        "register_nanny_plugin": relay.register,
        "unregister_nanny_plugin": relay.unregister,
    }
    for name, method in methods.items():
        scheduler.handlers[name] = method
        setattr(scheduler, name, method)  # scheduler plugins call it directly
    scheduler.handlers["fetch_nanny_plugins"] = relay.fetch


async def prepare(worker: Worker) -> None:
    """Set the pool's nanny plugins up in a worker that has not registered yet."""
    nanny = StandInNanny(worker)
    worker.startup_information[MARK] = lambda _: True
    worker.handlers["refresh_nanny_plugins"] = nanny.refresh
    await nanny.refresh()

    handle_scheduler, close = worker.handle_scheduler, worker.close

    async def refresh_then_handle(comm: Comm) -> None:
        # Nobody tells a worker of a plugin that comes between its first look and its registration.
        try:
            await nanny.refresh()
        except OSError as error:  # the handler below meets the same and closes the worker
            logger.debug("Lost the scheduler while fetching nanny plugins: %s", error)
        await handle_scheduler(comm)

    async def tear_down_then_close(*args: Any, **kwargs: Any) -> Any:
        await nanny.tear_down_all()
        return await close(*args, **kwargs)

    worker.handle_scheduler = refresh_then_handle  # type: ignore[method-assign]
    worker.close = tear_down_then_close  # type: ignore[method-assign]


class _Relay:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._register_with_nannies = scheduler.register_nanny_plugin
        self._unregister_with_nannies = scheduler.unregister_nanny_plugin
        self._serials: dict[str, int] = {}  # a name can be registered again with another plugin
        self._next_serial = itertools.count()

    async def register(
        self, comm: Comm | None, plugin: bytes, name: str, idempotent: bool
    ) -> dict[str, Any]:
        if idempotent and name in self._serials:
            return {}
        self._scheduler.nanny_plugins[name] = plugin
        self._serials[name] = next(self._next_serial)
        theirs = await self._register_with_nannies(comm, plugin, name, idempotent=False)  # type: ignore[arg-type]
        return await self._refresh_workers(name, theirs)

    async def unregister(self, comm: Comm | None, name: str) -> dict[str, Any]:
        self._serials.pop(name, None)
        theirs = await self._unregister_with_nannies(comm, name)  # type: ignore[arg-type]
        return await self._refresh_workers(name, theirs)

    def fetch(self, have: dict[str, int]) -> dict[str, tuple[int, bytes | None]]:
        """Every plugin's serial number, with its pickle unless the asker has that one."""
        pickles = self._scheduler.nanny_plugins
        return {
            name: (serial, None if have.get(name) == serial else pickles[name])
            for name, serial in self._serials.items()
        }

    async def _refresh_workers(self, name: str, theirs: dict[str, Any]) -> dict[str, Any]:
        workers = self._scheduler.workers
        ours = await self._scheduler.broadcast(
            msg={"op": "refresh_nanny_plugins", "about": name},
            workers=[address for address, ws in workers.items() if MARK in ws.extra],
            on_error="ignore",  # a worker that is lost meanwhile needs no plugin
        )
        stale = [
            address
            for address, response in ours.items()
            if response.get("restart")
            and address in workers
            and SUPERVISED in workers[address].extra
        ]
        if stale:
            await self._scheduler.restart_workers(
                stale, on_error="return", stimulus_id=f"nanny-plugin-{name}"
            )
        # Dask files a Nanny's answer under the wrong worker when only some workers have one.
        return ours | {f"nanny {index}": answer for index, answer in enumerate(theirs.values())}


class StandInNanny:
    """What a plugin gets as its `nanny`. The attributes that it lacks are the worker's."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lock = asyncio.Lock()
        self._serials: dict[str, int] = {}
        self._responses: dict[str, Response] = {}
        self.plugins: dict[str, Any] = {}
        self.env: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)

    @property
    def nthreads(self) -> int:
        return self._worker.state.nthreads

    @property
    def worker_address(self) -> str:
        return self._worker.address

    async def refresh(self, about: str = "") -> Response:
        """Catch up with the scheduler's plugins, and say how that went for the one named."""
        async with self._lock:
            wanted = await self._worker.scheduler.fetch_nanny_plugins(have=self._serials)
            for name in self._serials.keys() - wanted.keys():
                del self._serials[name]
                await self._attempt(name, self._tear_down)
            for name, (serial, pickled) in wanted.items():
                if pickled is not None:
                    self._serials[name] = serial
                    await self._attempt(name, self._set_up, pickled)
            return self._responses.get(about, {"status": "OK"})

    async def tear_down_all(self) -> None:
        for name in list(self.plugins):
            await self._attempt(name, self._tear_down)

    async def _attempt(self, name: str, step: Callable[..., Any], *args: Any) -> None:
        try:
            if isawaitable(result := step(name, *args)):
                await result
            os.environ.update(self.env)
        except Exception as error:
            logger.exception("The nanny plugin %s failed", name)
            self._responses[name] = dict(error_message(error))
        else:
            restart = getattr(self.plugins.get(name), "restart", False)
            self._responses[name] = {"status": "OK", "restart": bool(restart)}

    def _set_up(self, name: str, pickled: bytes) -> Any:
        self.plugins[name] = pickle.loads(pickled)
        return self.plugins[name].setup(nanny=self)

    def _tear_down(self, name: str) -> Any:
        plugin = self.plugins.pop(name, None)  # absent if it could not be unpickled
        return plugin and plugin.teardown(nanny=self)
