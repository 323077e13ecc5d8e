"""What Dask calls in a task's place: it unpickles the task, and watches one attempt of it."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NoReturn, Protocol

import msgspec
from dask.typing import Key
from distributed.protocol import pickle as dask_pickle

from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.core.results.cost import RecomputeCost
from elastic_mpi.engine.current import current_task
from elastic_mpi.engine.packing import as_bytes, unpack_task, why_not_loaded
from elastic_mpi.engine.wire import RunOptions, TaskReport
from elastic_mpi.engine.worker import printing, subprocesses, writers
from elastic_mpi.engine.worker.checkpoints import Checkpointer
from elastic_mpi.engine.worker.evidence import InputFiles
from elastic_mpi.engine.worker.inspecting import checksum_of
from elastic_mpi.engine.worker.saving import Saver
from elastic_mpi.engine.worker.tracebacks import WrappersHidden

logger = logging.getLogger(__name__)

SAVE_SECONDS = 120.0  # and one more for each MB


class RankMemory(Protocol):
    """Where the rank reads what was running, even after a crash."""

    closing: int
    draining: int
    crowded: int
    epoch: int
    guards_ms: int
    pulse: int
    calls: int
    spill_error: int
    borrowed: int

    def begin(self, run_id: int, key: object) -> int | None: ...

    def claim(self, run_id: int) -> bool: ...

    def pass_barrier(self, number: int) -> None: ...

    def forget_the_scheduler(self) -> None: ...

    def secede(self, slot: int) -> None: ...

    def attempts(self) -> Sequence[Any]: ...

    def end(self, slot: int) -> None: ...


class TaskWrapper:
    def __init__(
        self,
        key: Key,
        packed: Sequence[Any],
        terms: RunOptions,
        code: Snapshot | None,
        shared: RankMemory,
        saver: Saver,
        checkpointer: Checkpointer,
        sources: SourceWatcher,
    ) -> None:
        self.key, self.is_coro = key, terms.is_coro
        self.alone, self.graph_id, self.code = terms.alone, terms.graph_id, code
        self.awaits_checkpoint = terms.has_checkpoint
        self.ranks: Sequence[int] = terms.team["ranks"] if terms.team else ()
        self.slots: Sequence[Slot] = ()
        if terms.team:
            self.slots = msgspec.convert(terms.team["slots"], tuple[Slot, ...])
        self.is_abandoned = False
        self.run_id = -1  # until it begins
        self.began_at = 0.0
        self.checkpoint: bytes | None = None
        self.slot: int | None = None
        self.notes: TaskReport = {}  # for the scheduler, along with the outcome
        self._packed, self.terms = packed, terms
        self._stakes = RecomputeCost(*terms.stakes) if terms.stakes else None
        self._shared, self._saver, self._checkpointer = shared, saver, checkpointer
        self._sources, self._vouch = sources, terms.vouch
        self._files: InputFiles | None = None
        self.was_called = False
        self._last_checkpoint: Future[None] | None = None
        self._task: Any = None
        self._wrote_output = False
        self._inputs: dict[Key, Any] = {}
        self._checksums_of_inputs: list[tuple[Key, int]] = []

    def __repr__(self) -> str:
        return repr(self._task or self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        """An executor that uses other processes gets the plain task."""
        return unpack_task, (self.key, *as_bytes(self._packed))

    @property
    def has_begun(self) -> bool:
        return self.run_id >= 0

    def unpack(self) -> None:
        """On the event loop, as in Dask: threads that import one package at once can break it."""
        slot = self._shared.begin(self.run_id, self.key)
        try:
            self._task = unpack_task(self.key, *self._packed, loads=writers.loads)
        except Exception as error:
            self._task = functools.partial(_raise, _explained(error))
        if slot is not None:  # not after SystemExit, so that the rank sees who did it
            self._shared.end(slot)

    def __call__(self, data: dict[Key, Any]) -> Any:
        if self.is_coro:
            return self._call_async(data)
        before, began = self._begin(data), time.monotonic()
        try:
            with WrappersHidden():
                result = self._task(data)
            if type(result) is writers.WrittenPath and self.terms.is_final:
                result = str(result)  # for a client, which need not have this package
            self._finish(result, began)
            return result
        except (SystemExit, KeyboardInterrupt):
            self.slot = None  # these end the worker, and the rank must still see who did it
            raise
        finally:
            self._end(before)

    async def _call_async(self, data: dict[Key, Any]) -> Any:
        before, began = self._begin(data), time.monotonic()
        try:
            with WrappersHidden():
                result = await self._task(data)
            await asyncio.to_thread(self._finish, result, began)
            return result
        finally:
            self._end(before)

    def _begin(self, data: dict[Key, Any]) -> subprocesses.SubprocessCount:
        self.slot, self.was_called = self._shared.begin(self.run_id, self.key), True
        self._inputs = data
        if self.slots:
            self._shared.borrowed = sum(slot.node == self.slots[0].node for slot in self.slots[1:])
        if self._vouch:
            self._files = InputFiles([self._task, *data.values()])
        current_task.set(self)  # Dask gives each task a context of its own
        printing.task_begins(self, self.run_id, self.key)
        return subprocesses.tally()

    def _evidence(self) -> TaskReport:
        self._sources.look()
        return self._files.notes() if self._files else {}

    def _finish(self, result: Any, began: float) -> None:
        seconds = time.monotonic() - began
        self._task = None  # Dask holds on to this wrapper for as long as to the result
        if self._stakes:
            save = self._saver.copy if self._wrote_output else self._saver.secure
            self.notes = save(self.key, result, self.terms, self._stakes, seconds) | self.notes
        self.notes |= self._evidence()

    def _end(self, before: subprocesses.SubprocessCount) -> None:
        if (signalled := subprocesses.ended_since(before)) is not None:
            self._subprocess_ended(signalled=signalled, shielded=False)
        if self.slots:
            self._shared.borrowed = 0
        printing.task_ends(self)
        slot, self.slot, self.checkpoint, self._inputs = self.slot, None, None, {}
        if slot is not None:
            self._shared.end(slot)

    def _subprocess_ended(self, *, signalled: bool, shielded: bool) -> None:
        self.notes["signalled"] = signalled or self.notes.get("signalled", False)
        self.notes["shielded"] = shielded and self.notes.get("shielded", True)

    # What the task itself can call

    @property
    def draining(self) -> bool:
        return bool(self._shared.draining)

    def _note_the_inputs(self) -> None:
        """A checkpoint holds only for these inputs. Look before the task changes them."""
        inputs, self._inputs = self._inputs, {}
        for key, value in inputs.items() if self._stakes else ():
            if (checksum := checksum_of(value)) is not None:
                self._checksums_of_inputs.append((key, checksum))

    def restore(self, default: Any) -> Any:
        self._note_the_inputs()
        return self.last_saved(default)

    def last_saved(self, default: Any) -> Any:
        self._inputs = {}
        return default if self.checkpoint is None else pickle.loads(self.checkpoint)

    def save(self, state: object, *, durably: bool = False) -> None:
        pickled = dask_pickle.dumps(state)
        self._note_the_inputs()
        notes = self._evidence()
        notes["inputs"] = self._checksums_of_inputs
        sent = self._checkpointer.send(
            self.key, pickled, notes, self._last_checkpoint, durably=durably
        )
        self._last_checkpoint = sent
        if self.is_coro:  # it runs on the loop, and cannot wait for it
            return
        if durably:
            return sent.result()
        try:
            self._checkpointer.wait(sent, SAVE_SECONDS + len(pickled) / 1e6)
        except (OSError, CancelledError) as error:
            logger.warning("A checkpoint of %s did not reach the coordinator: %r", self.key, error)

    @property
    def guards_may_run_for(self) -> float:
        until = self._shared.guards_ms
        return until / 1000 - time.monotonic() if until else math.inf

    def void_the_outcome(self) -> None:
        self._subprocess_ended(signalled=False, shielded=False)
        self.notes["interrupted"] = True

    def program_failed(self, *, signalled: bool) -> None:
        self._subprocess_ended(signalled=signalled, shielded=False)
        self.notes["program_failed"] = True

    def program_succeeded(self, *, shielded: bool) -> None:
        self._subprocess_ended(signalled=False, shielded=shielded)

    def result_stands_for(self, value: object) -> None:
        if (checksum := checksum_of(value)) is not None:
            self.notes["checksum"] = checksum

    def wrote_output(self, scratch: str | None = None) -> None:
        self._wrote_output, self._stakes = True, self._stakes and RecomputeCost(math.inf)
        if scratch:
            self.notes["scratch"] = scratch

    def wrote_shards(self) -> None:
        self.notes["shards"] = True
        self._stakes = RecomputeCost(math.inf)


def _explained(error: Exception) -> Exception:
    if why := why_not_loaded(error, "worker"):
        error.args = (why,)
        if isinstance(error, ImportError):
            error.msg = why
    return error


def _raise(error: Exception, data: object) -> NoReturn:
    raise error
