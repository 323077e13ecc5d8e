"""Ends the scheduler's calls to a worker when that worker leaves, and those that depend on it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status

from elastic_mpi.engine.comm.gone import Gone, hang_up, refuse_to_dial

# A killed worker's connections close in any order, so a call may fail just before its removal.
REMOVAL_TIMEOUT = 1.0


class WorkerLeft(Exception):
    pass


class WorkerCalls:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._gone = scheduler, Gone()
        self._watches: dict[asyncio.Timeout, set[str]] = {}
        refuse_to_dial(scheduler.rpc, self._is_gone)

    def worker_left(self, address: str) -> None:
        self._gone.add(address)
        hang_up(self._scheduler.rpc, address)
        for watch in [watch for watch, needed in self._watches.items() if address in needed]:
            del self._watches[watch]
            watch.reschedule(0)

    async def replicate(
        self,
        keys: list[Key],
        workers: Iterable[str] | None,
        replicate: Callable[[list[Key], list[str]], Awaitable[dict[str, Any] | None]],
    ) -> dict[str, Any] | None:
        """Dask chooses its workers once, and would ask one that has left again and again."""
        scheduler = self._scheduler
        targets = scheduler.workers_list(workers)
        while targets := list(filter(self._is_running, targets)):
            holders = {ws.address for key in keys for ws in scheduler.tasks[key].who_has or ()}
            try:
                async with self._while_present({*targets, *holders}):
                    return await replicate(keys, targets)
            except WorkerLeft:  # the copies that were made so far count in the next round
                keys = [key for key in keys if key in scheduler.tasks]
        return {"status": "partial-fail", "keys": keys}

    async def fetch(
        self, who_has: Mapping[Key, list[str]], fetch: Callable[[], Awaitable[set[Key]]]
    ) -> set[Key]:
        """Returns the keys that failed. A stock worker may wait for a frozen holder for good."""
        try:
            async with self._while_present(set().union(*who_has.values())):
                return await fetch()
        except WorkerLeft:
            return set(who_has)

    async def without_the_departed(self, answers: dict[str, Any]) -> dict[str, Any]:
        """Raises the error of a worker that stays, or any error if no worker has answered."""
        errors = {address: e for address, e in answers.items() if isinstance(e, Exception)}
        deadline = asyncio.get_running_loop().time() + REMOVAL_TIMEOUT
        for address, error in errors.items():
            if len(errors) == len(answers) or not isinstance(error, OSError):
                raise error
            with contextlib.suppress(WorkerLeft):
                async with self._while_present({address}):
                    await asyncio.sleep(deadline - asyncio.get_running_loop().time())
                raise error
        return {address: answer for address, answer in answers.items() if address not in errors}

    @contextlib.asynccontextmanager
    async def _while_present(self, needed: set[str]) -> AsyncIterator[None]:
        """Stops its block with `WorkerLeft` as soon as one of these workers is gone."""
        if any(map(self._has_left, needed)):
            raise WorkerLeft
        watch = asyncio.timeout(None)
        self._watches[watch] = needed
        try:
            async with watch:
                yield
        except Exception as error:
            if watch in self._watches:
                raise
            raise WorkerLeft from error  # also if Dask tripped over the departure first
        finally:
            self._watches.pop(watch, None)

    def _is_running(self, address: str) -> bool:
        ws = self._scheduler.workers.get(address)
        return ws is not None and ws.status is Status.running

    def _has_left(self, address: str) -> bool:
        return address in self._gone and address not in self._scheduler.workers

    async def _is_gone(self, address: str) -> bool:
        # A closed pool would raise RuntimeError, which callers take for a fault of ours.
        return self._scheduler.rpc.status != Status.running or self._has_left(address)
