"""Runs nanny plugins, such as `Environ` and `UploadDirectory`, without a Nanny process.

A rank runs no user code, so the plugins run in its worker, against a stand-in for the Nanny.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from distributed import Worker
from distributed.core import error_message
from distributed.protocol import pickle

from elastic_mpi.engine.worker.tracebacks import WrappersHidden

logger = logging.getLogger(__name__)

Response = dict[str, Any]


class StandInNanny:
    """The object that a plugin gets as its `nanny`. It has all the worker's attributes too."""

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
        """Catch up with the scheduler's plugins, and return the outcome for the one named."""
        async with self._lock:
            wanted = await self._worker.scheduler.fetch_nanny_plugins(have=self._serials)
            for name in self._serials.keys() - wanted.keys():
                del self._serials[name]
                await self._apply(name, self._tear_down)
            for name, (serial, pickled) in wanted.items():
                if pickled is not None:
                    self._serials[name] = serial
                    await self._apply(name, self._set_up, pickled)
            return self._responses.get(about, {"status": "OK"})

    async def tear_down_all(self) -> None:
        for name in list(self.plugins):
            await self._apply(name, self._tear_down)

    async def _apply(self, name: str, step: Callable[..., Any], *args: Any) -> None:
        try:
            with WrappersHidden():
                result = step(name, *args)
                if isawaitable(result):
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
        plugin = self.plugins.pop(name, None)  # It is absent if it could not be unpickled.
        return plugin and plugin.teardown(nanny=self)
