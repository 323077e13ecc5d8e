"""Tells the ledger how Dask finishes, spreads, loses and releases results, and does as it says."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping
from itertools import islice

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.results.cost import RecomputeCost, timeout_for
from elastic_mpi.core.resume.misses import has_random_id
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.mirrors import Mirrors
from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.results.repeatable import are_repeatable
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.state.barriers import can_keep
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, TaskRecord, WorkerRecord

USERS_SAMPLED = 8
FLUSH_TIMEOUT = 1.0
POLL_INTERVAL = 0.01


class ResultTracker:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        keeper: Keeper,
        receiver: CopyReceiver,
        mirrors: Mirrors,
        copier: Copier,
        checksums: Checksums,
    ) -> None:
        self._state = state
        self._store = state.store
        self._origins = resume.origins
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._receiver = receiver
        self._mirrors = mirrors
        self._copier = copier
        self._checksums = checksums
        state.events.task_will_run.subscribe(self.will_run)
        state.events.task_forgotten.subscribe(self.forget)

    # A task runs

    def will_run(self, task: TaskRecord) -> None:
        """Put back the inputs that Dask has released and that have a copy, before Dask looks."""
        if task.ts.has_lost_dependencies:  # Dask forgets the task instead.
            return
        released = [dts for dts in task.ts.dependencies if dts.state == "released"]
        to_restore, needless = self._ledger.will_run(task, self._state.tasks.of(released))
        self._keeper.release(needless)
        for each in to_restore:
            self._keeper.restore(each)

    def recompute_cost(self, task: TaskRecord) -> RecomputeCost | None:
        """Return what a worker needs to tell whether the task's result is worth a copy."""
        ts = task.ts
        if not self._keeper.enabled or not can_keep(ts):
            return None
        inputs = inputs_with_users(self._state, task)
        is_held = _is_held(task)
        # A value that is computed again must be compared at once with the last.
        cannot_wait = self._ledger.repeats.is_costly or task.checksum is not None
        wanted = self._must_be_kept(task) or (is_held and cannot_wait)
        cost = self._ledger.recompute_cost(inputs, wanted=wanted)._replace(is_held=is_held)
        return cost._replace(dependents_cost=_work_of_users(ts)) if len(ts.dependents) > 1 else cost

    def needs_checksum(self, task: TaskRecord) -> bool:
        has_users = len(task.ts.dependents) > 1 or bool(task.ts.who_wants)
        return self._keeper.enabled and (has_users or task.checksum is not None)

    def on_task_begun(self, task: TaskRecord) -> None:
        if task.ts.dependencies:
            inputs = self._state.tasks.of(task.ts.dependencies)
            self._ledger.began(task, inputs)
            self._checksums.before_use(inputs)

    def on_task_stopped(self, task: TaskRecord) -> None:
        self._ledger.stopped(task)

    def is_repeat(self, task: TaskRecord) -> bool:
        return self._ledger.is_repeat(task)

    def on_task_finished(
        self, assignment: Assignment, nbytes: int, seconds: float, report: wire.TaskReport
    ) -> None:
        """Take a result before Dask hears of it, and so before any dependent is sent."""
        task = assignment.task
        worker = assignment.worker
        ts = task.ts
        origin = self._origins.after_running(assignment, report)
        # No other run can use the place of a shuffle's shards, nor a value that has varied.
        is_receipt = report.get("shards", False)
        self._origins.set(task, None if is_receipt or task.has_varied else origin)
        ts.set_nbytes(nbytes)
        task.finished_at = time.time()
        task.took = seconds
        self._checksums.set(task, report.get("checksum"))

        keepable = is_receipt or can_keep(ts)
        size = max(nbytes, report.get("size", 0))
        inputs = inputs_with_users(self._state, task)
        self._keeper.release(self._ledger.finished(task, inputs, seconds, size, keepable=keepable))
        is_settled = not keepable or (report and self._receiver.take(task, worker, report))
        self._checksums.store(task)
        if is_settled:
            return
        if worker.supervisor and "executor" not in (ts.annotations or ()):
            is_worth_it = "copy" in report or "unsaved" in report  # Its worker has judged.
        else:
            is_held_or_shared = _is_held(task) or len(ts.dependents) > 1
            is_worth_it = is_held_or_shared or self._ledger.is_worth_a_copy(task)
        if is_worth_it or self._must_be_kept(task):
            self._copier.protect(
                task, worker, cannot_write="unwritten" in report, is_writing="writing" in report
            )
        elif _is_held(task):
            self._copier.defer(task, worker, seconds)

    def on_inspected(self, worker: str, reports: Mapping[Key, wire.TaskReport]) -> list[Key]:
        """Take what a worker has found in results before their first use. Return those known."""
        holder = self._state.workers.get(worker)
        if holder is None:
            return []
        tasks = [task for task in self._state.tasks.find(reports) if task.ts in holder.ws.has_what]
        for task in tasks:
            report = reports[task.key]
            if task.checksum is not None or task.copy or self._receiver.has_refused(task):
                continue
            if "checksum" in report:
                self._checksums.set(task, report["checksum"])
                self._checksums.store(task)
            elif report:
                self._receiver.take(task, holder, report)
        return [task.key for task in tasks]

    def _must_be_kept(self, task: TaskRecord) -> bool:
        """Return whether a result is cached, is relied on, or comes from what Dask will forget."""
        ts = task.ts
        tasks = self._state.tasks
        # The parts of Dask's collections, whose keys are tuples, are too many to write them all.
        is_a_stage = isinstance(ts.key, str) and task.was_asked_for
        if self._state.settings.cache and is_a_stage and not has_random_id(repr(ts.key)):
            return True
        if self._checksums.varies(task) or self._checksums.is_behind_a_checkpoint(task):
            return True
        return not all(dts.run_spec or dts.who_wants or tasks[dts].copy for dts in ts.dependencies)

    # Its result is in memory

    def on_holder_added(self, task: TaskRecord, worker: WorkerRecord) -> None:
        if len(task.ts.who_has or ()) > 1:
            if task.graph_id and worker.supervisor and not task.tied_to:
                news = wire.graph_id(task.key, task.graph_id)
                self._state.scheduler.worker_send(worker.address, news)
            self._keeper.step_back(task)
            self._mirrors.on_holder_added(task, worker)
            self._copier.plan_soon()

    def remove_holder(self, task: TaskRecord, ws: WorkerState, remove: Callable[[], None]) -> None:
        """Have the keeper step in before Dask's `remove`, so that a result always has a holder."""
        steps_in = task.copy is not None and task.ts.who_has == {ws}
        if steps_in:
            self._keeper.step_in(task)
        remove()
        self._mirrors.on_holders_changed(task)
        if steps_in:
            self._point_to_keeper(task.ts)

    def _point_to_keeper(self, ts: TaskState) -> None:
        """Tell the workers that wait for a result where it is. They would ask a second later."""
        scheduler = self._state.scheduler
        for ws in {dts.processing_on for dts in ts.waiters or ()}:
            if ws and ws.address in scheduler.stream_comms:
                with contextlib.suppress(OSError):  # It is leaving too.
                    scheduler.handle_request_refresh_who_has([ts.key], ws.address, "kept")

    def on_left_memory(self, task: TaskRecord) -> None:
        if task.ts.run_spec and (task.ts.waiters or task.ts.who_wants):
            self._keeper.delete(self._ledger.lost(task))
        else:
            self._keeper.release(self._ledger.released(task))
        self._forget_value(task)

    def forget(self, task: TaskRecord) -> None:
        """Forget a result and let go of its copy, even if something relies on it."""
        self._keeper.release(self._ledger.forgotten(task))
        self._forget_value(task)

    def discard_copy(self, task: TaskRecord) -> None:
        """Delete the copy of a result that is about to be computed again."""
        self._keeper.delete(self._ledger.discard_copy(task))

    def _forget_value(self, task: TaskRecord) -> None:
        task.used_by = None
        self._receiver.forget_value(task)
        self._copier.forget_value(task)
        if not task.copy:
            self._origins.clear(task)

    # Questions

    async def wait_for_copies(self, results: list[TaskRecord]) -> None:
        """Wait for a while until these results have their copies, and those are on the disk.

        So must the results that they come from, if those may be random. If one were lost and came
        out otherwise, it would be too late to take back what a client has seen.
        """
        if self._ledger.leaves_unkept:
            sources = self._checksums.unfetched_sources(results)
            unkept = list(filter(self._ledger.wants_a_copy, sources - {*results}))
            if not are_repeatable(task.ts for task in self._checksums.unfetched_sources(unkept)):
                results = results + unkept
            self._copier.hurry(results)
        deadline = time.monotonic() + timeout_for(sum(task.ts.get_nbytes() for task in results))
        unsaved = results
        while any(map(self._is_being_saved, unsaved)) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_INTERVAL)
            unsaved = list(filter(self._ledger.wants_a_copy, unsaved))
        if not self._store.broken and any(task.copy and not task.copy.entry for task in results):
            await self._store.flush_within(FLUSH_TIMEOUT)

    def _is_being_saved(self, task: TaskRecord) -> bool:
        return self._ledger.is_being_saved(task) and not self._store.stalled

    def is_settled(self, task: TaskRecord) -> bool:
        """Return whether a new coordinator could do without the graph that has made a task."""
        if task.copy:
            return self._store.is_on_disk(task.copy)
        if task.ts.state == "released":
            return not (task.ts.who_wants or self._ledger.is_needed(task))
        return task.ts.state == "forgotten"

    @property
    def has_unkept_results(self) -> bool:
        """Return whether the last section would take results with it that no drain can save."""
        if not self._keeper.enabled:
            return len(self._state.tasks) > 0
        return self._ledger.leaves_unkept or self._receiver.has_refused_any

    def advice(self) -> str | None:
        """Say what would help, if the run keeps repeating work."""
        if not self._ledger.repeats.is_alarming:
            return None
        if not self._keeper.enabled:
            return "Leave out --no-keep, so that results outlive their sections."
        if self._store.broken or self._store.stalled:
            return "Give --state-dir a folder that works, on a file system that all hosts share."
        if self._receiver.has_refused_any:
            return "Have tasks return values that can be pickled and need nothing of their worker."
        return (
            "Raise --keep-limit, so that results and the shards of shuffles fit in the state "
            "folder, and do not use --shuffle p2p. Or add a section that is not preempted."
        )


def _is_held(task: TaskRecord) -> bool:
    # A resumed script asks for each stage before it shows that the next makes this needless.
    return bool(task.ts.who_wants) or task.was_asked_for


def inputs_with_users(state: PoolState, task: TaskRecord) -> list[tuple[TaskRecord, int]]:
    return [(state.tasks[dts], len(dts.dependents)) for dts in task.ts.dependencies]


def _work_of_users(ts: TaskState) -> float:
    """Estimate the seconds that a result's users take."""
    # Dask seeds the parts of its collections, whose keys are tuples. Any other may be random.
    unknown = 0.0 if isinstance(ts.key, tuple) else math.inf
    sample = [dts.prefix.duration_average for dts in islice(ts.dependents, USERS_SAMPLED)]
    seconds = sum(unknown if each < 0 else each for each in sample)
    return seconds * len(ts.dependents) / len(sample)
