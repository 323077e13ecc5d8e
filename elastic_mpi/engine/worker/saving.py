"""Copies a worker's results out of its section, and never one that a task may be changing.

A task's thread goes on to the next task while a file is written. It waits only for a small share of
its own time, since the next task may take the GIL or crash the worker. The copy of a quick result
that a script holds is deferred until the coordinator asks for it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.sizeof import safe_sizeof

from elastic_mpi.core.results.cost import MIN_SAVING_FACTOR, SMALL, RecomputeCost, timeout_for
from elastic_mpi.core.results.pacing import CopyAllowance
from elastic_mpi.engine import pickling
from elastic_mpi.engine.batches import SCALARS
from elastic_mpi.engine.comm.calls import RetryingCalls
from elastic_mpi.engine.compat.logs import dask_log_muted
from elastic_mpi.engine.wire import RunOptions, TaskReport
from elastic_mpi.engine.worker.folder import FolderAccess, file_size
from elastic_mpi.engine.worker.inspecting import (
    FindLocal,
    inspect,
    inspect_if_within,
    inspect_shallowly,
    is_tied,
)
from elastic_mpi.engine.worker.late_inspections import LateInspections
from elastic_mpi.runtime.disk_threads import ends_within
from elastic_mpi.site.jobs.local_folders import LocalFolders


@dataclass(eq=False)
class _Copy:
    """A copy that is being made."""

    is_void: bool = False  # A task has begun to use the result, or the result has gone.
    outcome: concurrent.futures.Future[TaskReport] = field(
        default_factory=concurrent.futures.Future
    )


class Saver:
    """Makes the copies of one worker's results."""

    def __init__(
        self,
        worker: Worker,
        calls: RetryingCalls,
        folder: FolderAccess,
        local: LocalFolders,
        is_in_use: Callable[[Key], bool],
    ) -> None:
        self.inspections = LateInspections(worker)
        self._calls = calls
        self._local = local
        self._worker = worker
        self._folder = folder
        self._is_in_use = is_in_use
        self._loop = asyncio.get_running_loop()
        self._allowance = CopyAllowance()
        self._copies: dict[Key, _Copy] = {}  # The coordinator has yet to hear of these.
        # The tasks that use each of these results wait until the given time.
        self._awaited: dict[Key, float] = {}

    # A task's thread calls these as the task ends.

    def on_result(
        self, key: Key, result: Any, options: RunOptions, cost: RecomputeCost, seconds: float
    ) -> TaskReport:
        """Inspect a new result, and copy it if that is worth the cost."""
        self._void(key)
        self.inspections.forget(key)
        find_local = functools.partial(self._find_local, options.local_paths)
        nbytes = safe_sizeof(result)
        if cost.worth_a_copy(seconds, nbytes) or (cost.is_held and type(result) in SCALARS):
            report = inspect(result, find_local)
        elif cost.is_held:
            return self._on_quick_result(key, result, nbytes, options, cost, find_local)
        else:
            return (inspect if options.needs_checksum else inspect_shallowly)(result, find_local)
        if is_tied(report):
            return report
        if not options.needs_checksum:
            report.pop("checksum", None)
        return report | self.copy(key, result, cost, seconds)

    def copy(self, key: Key, result: Any, cost: RecomputeCost, seconds: float) -> TaskReport:
        """Put a small result in the report, or begin to write a large one to a file."""
        report = _packed(result)
        if "size" not in report:
            return report
        # The size may be more than was thought, as sizeof ignores attributes.
        if not cost.worth_a_copy(seconds, report["size"]):
            return report
        return self._write_briefly(key, result, report["size"], seconds / MIN_SAVING_FACTOR)

    def _on_quick_result(
        self,
        key: Key,
        result: Any,
        nbytes: int,
        options: RunOptions,
        cost: RecomputeCost,
        find_local: FindLocal,
    ) -> TaskReport:
        began = time.monotonic()
        affordable = self._allowance.nbytes(began, cost.speed)
        report = inspect_if_within(result, find_local, affordable) if nbytes <= affordable else None
        # An array is quick to read while it is in the cache, and a derived one is often used again.
        is_derived_array = options.input_run_ids and pickling.plain_array(result) is not None
        if report is None and (is_derived_array or not options.is_final):
            return inspect(result, find_local)
        if report is None:
            report = inspect_shallowly(result, find_local)
            self.inspections.put_off(key, find_local)
        elif not is_tied(report):
            report |= _packed(result)
        self._allowance.spend(time.monotonic() - began)
        if "size" in report:
            report |= self._write_briefly(key, result, report["size"], 0.0)
        return report

    def _write_briefly(self, key: Key, result: Any, size: int, seconds: float) -> TaskReport:
        """Begin a write, and wait for so long and for what is left of the allowance."""
        if not self._may_write():  # The coordinator asks when the disk has caught up.
            return {"size": size, "unsaved": True}
        copy = self._copies[key] = _Copy()
        self._start_write(key, copy, result, size)
        began = time.monotonic()
        concurrent.futures.wait([copy.outcome], seconds + self._allowance.seconds(began))
        self._allowance.spend(max(0.0, time.monotonic() - began - seconds))
        if not copy.outcome.done():
            return {"size": size, "unsaved": True, "writing": True}
        self._copies.pop(key, None)
        return {**copy.outcome.result(), "unsaved": True}

    def _may_write(self) -> bool:
        behind = sum(not copy.outcome.done() for copy in list(self._copies.values()))
        return self._calls.is_open and behind < self._worker.state.nthreads

    def _find_local(self, of_inputs: Iterable[bytes], data: bytes) -> bytes | None:
        return self._local.named_in(data) or next((p for p in of_inputs if p in data), None)

    # The worker's event loop calls these.

    async def save_results(
        self, keys: Collection[Key], scattered: Collection[Key] = ()
    ) -> dict[Key, TaskReport]:
        """Copy the results that the coordinator asks for. An empty report says that one is in use.

        Scattered data is copied even then, because nothing else could bring it back.
        """
        held = [key for key in keys if key in self._worker.data]
        answers: dict[Key, TaskReport] = {
            key: {} for key in held if self._is_in_use(key) and key not in scattered
        }
        new = {key: _Copy() for key in held if key not in self._copies and key not in answers}
        self._copies |= new
        copies = {key: self._copies[key] for key in held if key not in answers}
        try:
            await self._begin(new)
        except BaseException:
            for key in new:
                self._void(key)
            raise
        for key, copy in copies.items():
            answers[key] = await self._outcome_of(key, copy)
        return answers

    def on_new_coordinator(self) -> None:
        """Forget the files that the last coordinator has granted, as the new one knows none."""
        for key in list(self._copies):
            self._void(key)
        self._awaited.clear()

    def hold_users(self, key: Key, seconds: float) -> None:
        """Hold back the tasks that use a result for so long. Zero releases them."""
        if seconds:
            self._awaited[key] = time.monotonic() + seconds
        else:
            self._awaited.pop(key, None)

    def is_awaited(self, inputs: Iterable[Key]) -> bool:
        if not self._awaited:
            return False
        now = time.monotonic()
        return any(self._awaited.get(key, 0.0) > now for key in inputs)

    def on_use(self, inputs: Iterable[Key]) -> None:
        """End the unfinished copies of a task's inputs, which could get the task's changes."""
        for key in inputs if self._copies else ():
            if (copy := self._copies.get(key)) and not copy.outcome.done():
                self._void(key)

    def forget_released(self) -> None:
        """End the copies of results that have gone, so that their memory goes too."""
        self.inspections.forget_released()
        tasks = self._worker.state.tasks
        for key in list(self._copies):
            if key not in tasks or tasks[key].state == "released":
                self._void(key)

    def _void(self, key: Key) -> None:
        if copy := self._copies.pop(key, None):
            copy.is_void = True

    async def _begin(self, copies: dict[Key, _Copy]) -> None:
        results = {key: self._worker.data[key] for key in copies}
        finders = {key: self.inspections.finder_for(key) or self._local.named_in for key in copies}

        def examine() -> dict[Key, tuple[TaskReport, TaskReport]]:
            return {key: _examined(results[key], finders[key]) for key in copies}

        examined = await asyncio.to_thread(examine) if copies else {}
        await self.inspections.tell({key: found for key, (found, _) in examined.items()})
        for key, (_, report) in examined.items():
            if copies[key].is_void:
                copies[key].outcome.set_result({})
            elif "size" in report:
                self._start_write(key, copies[key], results[key], report["size"], report["cpu"])
            else:
                copies[key].outcome.set_result(report)

    async def _outcome_of(self, key: Key, copy: _Copy) -> TaskReport:
        ts = self._worker.state.tasks.get(key)
        timeout = 0 if self._folder.stalled else timeout_for((ts and ts.nbytes) or 0)
        outcome = copy.outcome
        if not (outcome.done() or await ends_within(asyncio.wrap_future(outcome), timeout)):
            return {"stalled": True}
        if self._copies.get(key) is copy:
            del self._copies[key]
        return outcome.result()

    def _start_write(
        self, key: Key, copy: _Copy, result: Any, size: int, cpu_before: float = 0.0
    ) -> None:
        async def write() -> None:
            report = await self._write(key, copy, result, file_size(key, size))
            copy.outcome.set_result({**report, "cpu": cpu_before + report.get("cpu", 0.0)})

        asyncio.run_coroutine_threadsafe(write(), self._loop)

    async def _write(self, key: Key, copy: _Copy, result: Any, size: int) -> TaskReport:
        """Write a result to a new file. A report with only the size says that there is no room."""
        report: TaskReport = {"size": size}
        if why_not := self._folder.why_not_to_write():
            return report | why_not
        worker = self._worker
        try:
            grant = await worker.scheduler.reserve_result(key=key, worker=worker.address, size=size)
        except (OSError, RuntimeError):  # The worker is closing, or has closed its connections.
            return report
        if grant is None:
            return report
        report["file"] = grant["name"]
        nbytes = max(size, safe_sizeof(result))  # Many small objects take long to pickle.
        try:
            outcome = await self._folder.write(grant, key, result, nbytes, lambda: not copy.is_void)
        except Exception as error:
            outcome = _unpicklable(error)
        return report if copy.is_void else report | outcome


def _examined(result: Any, find_local: FindLocal) -> tuple[TaskReport, TaskReport]:
    """Return what an inspection finds, and either a final report or the size for a file."""
    began = time.thread_time()
    found = inspect(result, find_local)
    report = found if is_tied(found) else _packed(result)
    return found, {**report, "cpu": time.thread_time() - began}


def _packed(result: Any) -> TaskReport:
    """Report a small result's copy, or else its size."""
    token = dask_log_muted.set(True)
    try:
        packed = pickling.frames_or_size(result, SMALL)
    except Exception as error:
        return _unpicklable(error)
    finally:
        dask_log_muted.reset(token)
    return {"size": packed} if isinstance(packed, int) else {"copy": packed}


def _unpicklable(error: Exception) -> TaskReport:
    return {"unpicklable": str(error.__cause__ or error)[:300]}
