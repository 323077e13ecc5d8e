"""Ends the scheduler's calls to a worker when that worker leaves, and those that depend on it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

from dask.typing import Key
from distributed.core import Status

from elastic_mpi.engine.comm.gone import DepartedPeers, hang_up, refuse_to_dial
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

# A killed worker's connections close in any order, so a call may fail just before its removal.
REMOVAL_TIMEOUT = 1.0


class WorkerLeft(Exception):
    pass


class WorkerCalls:
    def __init__(self, state: PoolState) -> None:
        self._scheduler = state.scheduler
        self._gone = DepartedPeers()
        self._watches: dict[asyncio.Timeout, set[str]] = {}
        refuse_to_dial(state.scheduler.rpc, self._is_gone)
        state.events.worker_leaving.subscribe(self._on_worker_leaving)

    async def replicate(
        self,
        keys: list[Key],
        workers: Iterable[str] | None,
        replicate: Callable[[list[Key], list[str]], Awaitable[dict[str, Any] | None]],
    ) -> dict[str, Any] | None:
        """Call Dask's `replicate` anew whenever a worker leaves. It would ask that one for ever."""
        tasks = self._scheduler.tasks
        targets = self._scheduler.workers_list(workers)
        while targets := list(filter(self._is_running, targets)):
            holders = {ws.address for key in keys for ws in tasks[key].who_has or ()}
            try:
                async with self._while_present({*targets, *holders}):
                    return await replicate(keys, targets)
            except WorkerLeft:  # The copies that were made so far count in the next round.
                keys = [key for key in keys if key in tasks]
        return {"status": "partial-fail", "keys": keys}

    async def fetch(
        self, who_has: Mapping[Key, list[str]], fetch: Callable[[], Awaitable[set[Key]]]
    ) -> set[Key]:
        """Return the keys that failed. A stock worker would wait for a frozen holder for good."""
        try:
            async with self._while_present(set().union(*who_has.values())):
                return await fetch()
        except WorkerLeft:
            return set(who_has)

    async def without_the_departed(self, answers: dict[str, Any]) -> dict[str, Any]:
        """Drop the errors of workers that leave. Raise any other, or any if none has answered."""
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

    def _on_worker_leaving(self, worker: WorkerRecord, _was_expected: bool) -> None:
        self._gone.add(worker.address)
        hang_up(self._scheduler.rpc, worker.address)
        for watch in [watch for watch, needed in self._watches.items() if worker.address in needed]:
            del self._watches[watch]
            watch.reschedule(0)

    @contextlib.asynccontextmanager
    async def _while_present(self, needed: set[str]) -> AsyncIterator[None]:
        """Stop this block with `WorkerLeft` as soon as one of these workers is gone."""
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
            raise WorkerLeft from error  # Dask may have tripped over the departure first.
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
