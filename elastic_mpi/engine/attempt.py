"""One run of a task on a worker. Dask takes this for the task, and calls it in a thread."""

from __future__ import annotations

import asyncio
import functools
import logging
import pickle
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from dask.sizeof import sizeof
from dask.typing import Key
from distributed.protocol import pickle as dask_pickle

from elastic_mpi.core.keeping import SMALL, worth_keeping
from elastic_mpi.engine import current, subprocesses
from elastic_mpi.engine.logs import muted
from elastic_mpi.engine.parcel import pack_value, size_of, unpack_task

if TYPE_CHECKING:
    from elastic_mpi.engine.worker import PoolWorker

logger = logging.getLogger(__name__)

SAVE_SECONDS = 120.0


class Board(Protocol):
    """Where the rank reads what was running, even after a crash."""

    @property
    def draining(self) -> bool: ...

    @property
    def crowded(self) -> bool: ...

    def begin(self, run_id: int) -> int | None: ...

    def secede(self, slot: int) -> None: ...

    def end(self, slot: int) -> None: ...


class TaskAttempt:
    def __init__(
        self,
        worker: PoolWorker,
        key: Key,
        parcel: tuple[bytes | None, bytes],
        is_coro: bool,
        cost: float | None,
        alone: bool,
        resumes: bool,
    ) -> None:
        self.key, self.is_coro = key, is_coro
        self.alone = alone
        self.resumes = resumes  # an earlier attempt has left a checkpoint
        self.run_id = -1
        self.checkpoint: bytes | None = None
        self.slot: int | None = None
        self.notes: dict[str, Any] = {}  # for the scheduler, along with the outcome
        self._worker, self._parcel = worker, parcel
        self._cost = cost  # of its unkept inputs; infinite if a client waits, None for never keep
        self._task: Any = None

    def __repr__(self) -> str:
        return repr(self._task or self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        """An executor that uses other processes gets the plain task."""
        return unpack_task, (self.key, *self._parcel)

    def unpack(self) -> None:
        """On the event loop, as in Dask: threads that import one package at once can break it."""
        slot = self._worker.board.begin(self.run_id)
        try:
            self._task = unpack_task(self.key, *self._parcel)
        except Exception as error:
            self._task = functools.partial(_raise, error)
        if slot is not None:  # not after SystemExit, so that the rank sees who did it
            self._worker.board.end(slot)

    def __call__(self, data: dict[Key, Any]) -> Any:
        if self.is_coro:
            return self._call_async(data)
        before, began = self._begin(), time.monotonic()
        try:
            return self._finish(self._task(data), began)
        except (SystemExit, KeyboardInterrupt):
            self.slot = None  # these end the worker, and the rank must still see who did it
            raise
        finally:
            self._end(before)

    async def _call_async(self, data: dict[Key, Any]) -> Any:
        before, began = self._begin(), time.monotonic()
        try:
            return self._finish(await self._task(data), began)
        finally:
            self._end(before)

    def _begin(self) -> subprocesses.Tally:
        self.slot = self._worker.board.begin(self.run_id)
        current.attempt.set(self)  # Dask gives each task a context of its own
        return subprocesses.tally()

    def _finish(self, result: Any, began: float) -> Any:
        if self._cost is not None:
            self._copy(result, self._cost + time.monotonic() - began)
        return result

    def _end(self, before: subprocesses.Tally) -> None:
        if (signalled := subprocesses.ended_since(before)) is not None:
            self.notes["signalled"] = signalled
        slot, self.slot, self.checkpoint = self.slot, None, None
        if slot is not None:
            self._worker.board.end(slot)

    def _copy(self, result: Any, cost: float) -> None:
        """A small result travels with the news of it, before the next task can take the GIL."""
        token = muted.set(True)
        try:
            nbytes = sizeof(result)
            if nbytes <= SMALL and worth_keeping(cost, nbytes):
                frames = pack_value(result)
                if size_of(frames) <= 2 * SMALL:  # sizeof does not look inside objects
                    self.notes["copy"] = [bytes(frame) for frame in frames]
        except Exception as error:
            self.notes["unpicklable"] = str(error.__cause__ or error)[:300]
        finally:
            muted.reset(token)

    # What the task itself can call

    @property
    def draining(self) -> bool:
        return self._worker.board.draining

    def restore(self, default: Any) -> Any:
        return default if self.checkpoint is None else pickle.loads(self.checkpoint)

    def save(self, state: object) -> None:
        sending: Coroutine[Any, Any, None] = self._worker.send_checkpoint(
            self, dask_pickle.dumps(state)
        )
        sent = asyncio.run_coroutine_threadsafe(sending, self._worker.loop.asyncio_loop)  # type: ignore[attr-defined]
        if self.is_coro:  # it runs on the loop, and cannot wait for it
            return
        try:
            sent.result(SAVE_SECONDS)
        except (OSError, asyncio.CancelledError) as error:
            logger.warning("A checkpoint of %s did not reach the coordinator: %r", self.key, error)


def _raise(error: Exception, data: object) -> NoReturn:
    raise error
