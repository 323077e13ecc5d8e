"""Gets results onto the disk that did not get there as their tasks ended."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from dask.typing import Key
from distributed.worker import get_data_from_worker

from elastic_mpi.core.results.cost import BIG
from elastic_mpi.core.results.ledger import Ledger, Save
from elastic_mpi.engine import wire
from elastic_mpi.engine.packing import pack_value, size_of
from elastic_mpi.engine.scheduler.results.deferred import DeferredCopies
from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, WorkerRecord

logger = logging.getLogger(__name__)
BATCH_BYTES = 32 * 2**20
BATCH_RESULTS = 1000
FETCHES_AT_ONCE = 4  # This bounds those that pass through the coordinator's memory.
SLOW_AFTER = 2.0  # A fetch from a worker whose task holds the GIL must not hold up the others.
BUSY_PAUSE = 0.2
Saves = dict[Key, Save[TaskRecord]]


class Fetches:
    def __init__(
        self,
        state: PoolState,
        ledger: Ledger[TaskRecord],
        receiver: CopyReceiver,
        deferred: DeferredCopies,
    ) -> None:
        self._state = state
        self._ledger = ledger
        self._receiver = receiver
        self._deferred = deferred
        self._queues: dict[WorkerRecord, deque[Save[TaskRecord]]] = {}
        self._slots = asyncio.Semaphore(FETCHES_AT_ONCE)

    @property
    def busy_workers(self) -> Collection[WorkerRecord]:
        return self._queues.keys()

    def start(
        self, save: Save[TaskRecord], source: WorkerRecord, after_each_batch: Callable[[], None]
    ) -> None:
        if source not in self._queues:
            self._queues[source] = deque()
            self._state.run_in_background(self._empty_queue, source, after_each_batch)
        self._queues[source].append(save)

    async def _empty_queue(
        self, worker: WorkerRecord, after_each_batch: Callable[[], None]
    ) -> None:
        try:
            while batch := self._next_batch(self._queues[worker]):
                try:
                    await self._save(worker, batch)
                except OSError:  # It has left, or cannot be reached.
                    await asyncio.sleep(BUSY_PAUSE)
                except Exception:  # These saves must not count as under way for ever.
                    logger.exception("Could not save the results on %s.", worker.address)
                for save in batch.values():
                    if save.key.ts in worker.ws.has_what:
                        self._ledger.failed(save, self._state.clock())
                    else:
                        self._ledger.try_another(save)
                after_each_batch()
        finally:
            del self._queues[worker]

    def _next_batch(self, queue: deque[Save[TaskRecord]]) -> Saves:
        batch: Saves = {}
        nbytes = 0
        while queue and nbytes < BATCH_BYTES and len(batch) < BATCH_RESULTS:
            save = queue.popleft()
            if self._ledger.stands(save):
                task = save.key
                batch[task.key] = save
                nbytes += task.ts.get_nbytes()
        return batch

    async def _save(self, worker: WorkerRecord, batch: Saves) -> None:
        if worker.supervisor:
            call = getattr(self._state.scheduler.rpc(worker.address), wire.SAVE_RESULTS)
            scattered = [key for key, save in batch.items() if not save.key.ts.run_spec]
            reports: dict[Key, wire.TaskReport] = await call(keys=list(batch), scattered=scattered)
            for key, report in reports.items():
                nbytes = batch[key].key.ts.get_nbytes()
                self._deferred.measured(worker, nbytes, report.get("cpu", 0.0))
                if "unwritten" in report:
                    self._receiver.discard(batch[key].key, worker, report)
                    if report["size"] > BIG:
                        self._ledger.try_a_peer_first(batch[key])
                else:
                    self._on_report(worker, batch[key], report)
        if rest := {key: save for key, save in batch.items() if self._ledger.stands(save)}:
            async with self._slots:
                fetching = asyncio.ensure_future(self._fetch(worker, rest))
                await asyncio.wait([fetching], timeout=SLOW_AFTER)
            await fetching

    async def _fetch(self, worker: WorkerRecord, batch: Saves) -> None:
        """Take the values from a worker that does not write to the state folder."""
        if self._state.store.is_behind:
            await self._state.store.flush()
        try:
            rpc = self._state.scheduler.rpc
            reply = await get_data_from_worker(rpc, list(batch), worker.address)
        except OSError:
            raise
        except Exception as error:
            for save in batch.values():
                self._on_report(worker, save, {"unpicklable": repr(error)})
            return
        if reply["status"] != "OK":
            await asyncio.sleep(BUSY_PAUSE)
            for save in batch.values():
                self._ledger.try_another(save)
            return
        values: dict[Key, Any] = reply["data"]
        for key, value in values.items():
            if _is_error(value.header):
                self._on_report(worker, batch[key], {"unpicklable": "see its worker's log"})
            else:
                frames = pack_value(value)
                self._on_report(worker, batch[key], {"copy": frames, "size": size_of(frames)})

    def _on_report(
        self, worker: WorkerRecord, save: Save[TaskRecord], report: wire.TaskReport
    ) -> None:
        if not self._ledger.stands(save):
            self._receiver.discard(save.key, worker, report)
        elif not self._receiver.take(save.key, worker, report):
            self._ledger.failed(save, self._state.clock(), nbytes=report.get("size", 0))


def _is_error(header: dict[str, Any]) -> bool:
    return header.get("serializer") == "error" or any(map(_is_error, header.get("sub-headers", ())))
