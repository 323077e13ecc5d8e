"""Gets results onto the disk that did not get there as their tasks ended."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState
from distributed.worker import get_data_from_worker

from elastic_mpi.core.results.ledger import Ledger, Save
from elastic_mpi.engine import wire
from elastic_mpi.engine.packing import pack_value, size_of
from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.state.holders import Holders
from elastic_mpi.store.results.copies import CopyStore

logger = logging.getLogger(__name__)

BATCH_BYTES = 32 * 2**20
BATCH_RESULTS = 1000
FETCHES_AT_ONCE = 4  # of those that pass through the coordinator's memory
SLOW_AFTER = 2.0  # a fetch from a worker whose task holds the GIL must not hold up the others
BUSY_PAUSE = 0.2

Batch = dict[Key, Save[TaskState]]


class Fetches:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger[TaskState],
        holders: Holders,
        store: CopyStore,
        intake: CopyReceiver,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler, self._ledger, self._holders = scheduler, ledger, holders
        self._store, self._intake, self._clock = store, intake, clock
        self._queues: dict[WorkerState, deque[Save[TaskState]]] = {}
        self._turns = asyncio.Semaphore(FETCHES_AT_ONCE)

    def start(self, save: Save[TaskState], source: WorkerState, then: Callable[[], None]) -> None:
        """`then` is called after each batch."""
        if source not in self._queues:
            self._queues[source] = deque()
            self._scheduler._ongoing_background_tasks.call_soon(self._empty_queue, source, then)
        self._queues[source].append(save)

    async def _empty_queue(self, ws: WorkerState, then: Callable[[], None]) -> None:
        try:
            while batch := self._next_batch(self._queues[ws]):
                try:
                    await self._save(ws, batch)
                except OSError:  # it has left, or cannot be reached
                    await asyncio.sleep(BUSY_PAUSE)
                except Exception:  # they must not count as under way for ever
                    logger.exception("Could not save the results on %s.", ws.address)
                for save in batch.values():
                    if save.key in ws.has_what:
                        self._ledger.failed(save, self._clock())
                    else:
                        self._ledger.try_another(save)
                then()
        finally:
            del self._queues[ws]

    def _next_batch(self, queue: deque[Save[TaskState]]) -> Batch:
        batch: Batch = {}
        nbytes = 0
        while queue and nbytes < BATCH_BYTES and len(batch) < BATCH_RESULTS:
            if self._ledger.stands(save := queue.popleft()):
                batch[save.key.key] = save
                nbytes += save.key.get_nbytes()
        return batch

    async def _save(self, ws: WorkerState, batch: Batch) -> None:
        if self._holders.has_rank(ws):
            ask = getattr(self._scheduler.rpc(ws.address), wire.SAVE_RESULTS)
            answers: dict[Key, wire.TaskReport] = await ask(keys=list(batch))
            for key, notes in answers.items():
                if "unwritten" in notes:
                    self._intake.discard(batch[key].key, notes)
                else:
                    self._answered(ws, batch[key], notes)
        if rest := {key: save for key, save in batch.items() if self._ledger.stands(save)}:
            async with self._turns:
                fetching = asyncio.ensure_future(self._fetch(ws, rest))
                await asyncio.wait([fetching], timeout=SLOW_AFTER)
            await fetching

    async def _fetch(self, ws: WorkerState, batch: Batch) -> None:
        """From a worker that does not write to the state folder."""
        if self._store.is_behind:
            await self._store.flush()
        try:
            reply = await get_data_from_worker(self._scheduler.rpc, list(batch), ws.address)
        except OSError:
            raise
        except Exception as error:
            for save in batch.values():
                self._answered(ws, save, {"unpicklable": repr(error)})
            return
        if reply["status"] != "OK":
            await asyncio.sleep(BUSY_PAUSE)
            for save in batch.values():
                self._ledger.try_another(save)
            return
        values: dict[Key, Any] = reply["data"]
        for key, value in values.items():
            if _is_error(value.header):
                self._answered(ws, batch[key], {"unpicklable": "see its worker's log"})
            else:
                frames = pack_value(value)
                self._answered(ws, batch[key], {"copy": frames, "size": size_of(frames)})

    def _answered(self, ws: WorkerState, save: Save[TaskState], notes: wire.TaskReport) -> None:
        if not self._ledger.stands(save):
            self._intake.discard(save.key, notes)
        elif not self._intake.take(save.key, ws, notes):
            self._ledger.failed(save, self._clock(), nbytes=notes.get("size", 0))


def _is_error(header: dict[str, Any]) -> bool:
    return header.get("serializer") == "error" or any(map(_is_error, header.get("sub-headers", ())))
