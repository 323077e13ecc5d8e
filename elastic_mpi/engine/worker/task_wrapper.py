"""Wraps each task for Dask: the wrapper unpickles the task, and watches one attempt of it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn, Protocol

import msgspec
from dask.typing import Key

from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.core.results.cost import RecomputeCost
from elastic_mpi.engine.current import current_task, running
from elastic_mpi.engine.packing import as_bytes, unpack_task, why_not_loaded
from elastic_mpi.engine.wire import RunOptions, TaskReport, process_of
from elastic_mpi.engine.worker import printing, subprocesses, writers
from elastic_mpi.engine.worker.checkpoints import Checkpoint, Checkpointer, TaskReleased
from elastic_mpi.engine.worker.inspecting import checksum_of
from elastic_mpi.engine.worker.observing import hooks
from elastic_mpi.engine.worker.observing.service import ObservedAttempt, Observing
from elastic_mpi.engine.worker.saving import Saver
from elastic_mpi.engine.worker.tracebacks import WrappersHidden

_UNOBSERVED = contextlib.nullcontext()


class RankMemory(Protocol):
    """The memory that a worker shares with its rank, which can read it even after a crash."""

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

    def reset_for_new_scheduler(self) -> None: ...

    def secede(self, slot: int) -> None: ...

    def attempts(self) -> Sequence[Any]: ...

    def end(self, slot: int) -> None: ...


class TaskServices(NamedTuple):
    """The parts of a worker that all of its tasks use."""

    shared: RankMemory
    saver: Saver
    checkpointer: Checkpointer
    sources: SourceWatcher
    observing: Observing


class TaskWrapper:
    """One attempt of a task. Dask calls it in the task's place, and it is the `CurrentTask`."""

    def __init__(
        self,
        key: Key,
        packed: Sequence[Any],
        options: RunOptions,
        code: Snapshot | None,
        services: TaskServices,
    ) -> None:
        self.key = key
        self.is_coro = options.is_coro
        self.alone = options.alone
        self.graph_id = options.graph_id
        self.code = code
        self._is_checkpoint_due = options.has_checkpoint
        self._earlier: Checkpoint | None = None  # An earlier attempt has saved this.
        self.ranks: Sequence[int] = options.rank_group["ranks"] if options.rank_group else ()
        self.slots: Sequence[Slot] = ()
        if options.rank_group:
            self.slots = msgspec.convert(options.rank_group["slots"], tuple[Slot, ...])
        self.is_abandoned = False
        self.run_id = -1  # It gets its run id when it begins.
        self.began_at = 0.0
        self.slot: int | None = None
        self.report: TaskReport = {}  # This goes to the scheduler along with the outcome.
        self._packed = packed
        self.options = options
        self._cost = RecomputeCost(*options.cost) if options.cost else None
        self._shared = services.shared
        self._saver = services.saver
        self._checkpointer = services.checkpointer
        self._sources = services.sources
        self._observing = services.observing
        self._observed: ObservedAttempt | None = None
        self.was_called = False
        self._task: Any = None
        self._wrote_output = False
        self._inputs: dict[Key, Any] = {}
        self._input_checksums: list[tuple[Key, int]] = []

    def __repr__(self) -> str:
        return repr(self._task or self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the plain task, for an executor that uses other processes."""
        return unpack_task, (self.key, *as_bytes(self._packed))

    @property
    def has_begun(self) -> bool:
        return self.run_id >= 0

    def unpack(self) -> None:
        """Unpickle the task on the event loop, as Dask does.

        Threads that import one package at the same time can break it.
        """
        slot = self._shared.begin(self.run_id, self.key)
        if self.options.is_observed:
            self._observed = self._observing.new_attempt(is_coroutine=self.is_coro)
        try:
            with self._observed.unpickling() if self._observed else _UNOBSERVED:
                self._task = unpack_task(self.key, *self._packed, loads=writers.loads)
        except Exception as error:
            self._task = functools.partial(_raise, _explained(error))
        if slot is not None:  # A SystemExit skips this, so that the rank sees which task raised it.
            self._shared.end(slot)

    def __call__(self, data: dict[Key, Any]) -> Any:
        if self.is_coro:
            return self._call_async(data)
        before = self._begin(data)
        try:
            self._stamp_names()
            began = time.monotonic()
            with WrappersHidden(), self._observed or _UNOBSERVED:
                result = self._task(data)
            if type(result) is writers.WrittenPath and self.options.is_final:
                result = str(result)  # A client need not have this package.
            self._finish(result, began)
            return result
        except (SystemExit, KeyboardInterrupt):
            # These end the worker, and the rank must still see which task raised them.
            self.slot = None
            raise
        finally:
            self._end(before)

    async def _call_async(self, data: dict[Key, Any]) -> Any:
        before = self._begin(data)
        try:
            await asyncio.to_thread(self._stamp_names)
            began = time.monotonic()
            with WrappersHidden(), self._observed or _UNOBSERVED:
                result = await self._task(data)
            await asyncio.to_thread(self._finish, result, began)
            return result
        finally:
            self._end(before)

    def _begin(self, data: dict[Key, Any]) -> subprocesses.SubprocessCount:
        self.slot = self._shared.begin(self.run_id, self.key)
        self.was_called = True
        self._inputs = data
        if self.slots:
            self._shared.borrowed = sum(slot.node == self.slots[0].node for slot in self.slots[1:])
        current_task.set(self)  # Dask gives each task a context of its own.
        running.add(self)
        printing.on_task_start(self, self.run_id, self.key)
        return subprocesses.count()

    def _stamp_names(self) -> None:
        if self._observed:
            inputs = list(self._inputs.values())
            self._observed.prepare(self._task, self._packed[0], inputs, process_of(self.graph_id))

    def _evidence(self, *, is_finished: bool) -> TaskReport:
        if self._observed is None:
            self._sources.stamp_new_modules(for_resume=False)
            return {}
        with hooks.Aside():
            report = self._observed.report(is_finished=is_finished)
            self._sources.stamp_new_modules()
        return report

    def _finish(self, result: Any, began: float) -> None:
        seconds = time.monotonic() - began
        self.report |= self._evidence(is_finished=True)
        # Dask keeps this wrapper for as long as the result.
        self._task = None
        self._observed = None
        if self._cost:
            self.report = self._save_result(result, self._cost, seconds) | self.report

    def _save_result(self, result: Any, cost: RecomputeCost, seconds: float) -> TaskReport:
        if self._wrote_output:
            return self._saver.copy(self.key, result, cost, seconds)
        return self._saver.on_result(self.key, result, self.options, cost, seconds)

    def _end(self, before: subprocesses.SubprocessCount) -> None:
        if self._observed:  # The task has failed, but may have filled a cache for the next.
            self._evidence(is_finished=False)
            self._observed = None
        if (signalled := subprocesses.ended_since(before)) is not None:
            self._on_subprocess_end(signalled=signalled, shielded=False)
        if self.slots:
            self._shared.borrowed = 0
        printing.on_task_end(self)
        slot = self.slot
        self.slot = None
        running.discard(self)
        self._earlier = None
        self._inputs = {}
        if slot is not None:
            self._shared.end(slot)

    def _on_subprocess_end(self, *, signalled: bool, shielded: bool) -> None:
        self.report["signalled"] = signalled or self.report.get("signalled", False)
        self.report["shielded"] = shielded and self.report.get("shielded", True)

    # The rest implements `CurrentTask`, which the task itself can call.

    @property
    def draining(self) -> bool:
        return bool(self._shared.draining)

    def _checksum_inputs(self) -> None:
        """Take the inputs' checksums before the task changes them.

        A checkpoint is valid only for the same inputs.
        """
        inputs = self._inputs
        self._inputs = {}
        for key, value in inputs.items() if self._cost else ():
            if (checksum := checksum_of(value)) is not None:
                self._input_checksums.append((key, checksum))

    def restore(self, default: Any) -> Any:
        self._checksum_inputs()
        return self.last_saved(default)

    def last_saved(self, default: Any) -> Any:
        self._inputs = {}
        try:
            with self._unobserved():
                self._find_earlier_checkpoint()
                return self._earlier.load(default) if self._earlier else default
        except TaskReleased:
            self.void_outcome()  # A task that is submitted again would take over this attempt.
            raise

    def _find_earlier_checkpoint(self) -> None:
        if self._is_checkpoint_due:
            self._earlier = self._checkpointer.last_checkpoint(self.key)
            self._is_checkpoint_due = False

    def save(self, state: object, *, irreversible: bool = False) -> None:
        with self._unobserved():
            self._checksum_inputs()
            report = self._evidence(is_finished=False)
            report["inputs"] = self._input_checksums
            with contextlib.suppress(TaskReleased):  # Its checkpoint has been deleted with it.
                self._find_earlier_checkpoint()
                self._checkpointer.save(self.key, state, report, irreversible=irreversible)

    def _unobserved(self) -> AbstractContextManager[None]:
        return hooks.unobserved() if self._observed else _UNOBSERVED

    def running_program(
        self, words: Sequence[str], folder: Any, environ: Mapping[Any, Any] | None
    ) -> AbstractContextManager[None]:
        hooks.tell_of_program(words, folder, environ)
        return self._unobserved()

    @property
    def guard_lease_seconds(self) -> float:
        until = self._shared.guards_ms
        return until / 1000 - time.monotonic() if until else math.inf

    def void_outcome(self) -> None:
        self._on_subprocess_end(signalled=False, shielded=False)
        self.report["interrupted"] = True

    def program_failed(self, *, signalled: bool) -> None:
        self._on_subprocess_end(signalled=signalled, shielded=False)
        self.report["program_failed"] = True

    def program_succeeded(self, *, shielded: bool) -> None:
        self._on_subprocess_end(signalled=False, shielded=shielded)

    def result_stands_for(self, value: object) -> None:
        if (checksum := checksum_of(value)) is not None:
            self.report["checksum"] = checksum

    def wrote_output(self, scratch: str | None = None) -> None:
        self._wrote_output = True
        self._cost = self._cost and RecomputeCost(math.inf)
        if scratch:
            self.report["scratch"] = scratch

    def wrote_shards(self) -> None:
        self.report["shards"] = True
        self._cost = RecomputeCost(math.inf)


def _explained(error: Exception) -> Exception:
    if why := why_not_loaded(error, "worker"):
        error.args = (why,)
        if isinstance(error, ImportError):
            error.msg = why
    return error


def _raise(error: Exception, data: object) -> NoReturn:
    raise error
