"""Shows one task for `tasks`, `explain` and `status`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from distributed.scheduler import TaskState

from elastic_mpi.core.progress.present import TaskDetails, TaskRow
from elastic_mpi.core.text import one_line, shorten
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.commands.waits import Waits
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    AbandonedAttempt,
    Assignment,
    Stage,
    TaskRecord,
    WorkerRecord,
)

RELATIVES_SHOWN = 5
ANCESTORS_SEARCHED = 10_000
# An attempt that outlives its task is listed in its own right.
Listed = TaskRecord | AbandonedAttempt
AnyAttempt = Assignment | AbandonedAttempt
WAITING = frozenset({Stage.BLOCKED, Stage.HELD, Stage.QUEUED, Stage.SENT, Stage.RETRACTING})


def call_of(listed: Listed) -> str | None:
    if isinstance(listed, AbandonedAttempt):
        return listed.call
    return describe_call(listed.ts.run_spec) if listed.ts.run_spec else None


def running_attempt_of(listed: Listed) -> AnyAttempt | None:
    if isinstance(listed, AbandonedAttempt):
        return listed
    assignment = listed.assignment
    return assignment if assignment and assignment.started_at is not None else None


class TaskRows:
    def __init__(self, state: PoolState, failures: Failures, waits: Waits) -> None:
        self._state = state
        self._failures = failures
        self._waits = waits

    def running(self) -> list[Listed]:
        """Return all that runs, oldest first."""
        attempts: list[AnyAttempt] = [*self._state.assignments.begun, *self._state.abandoned]
        attempts.sort(key=lambda attempt: attempt.started_at or 0.0)
        return [each.task if isinstance(each, Assignment) else each for each in attempts]

    def row(self, listed: Listed) -> TaskRow:
        row = TaskRow(str(listed.key), call_of(listed), "running")
        if attempt := running_attempt_of(listed):
            _set_place(row, attempt.worker)
            row.age = round(self._state.clock() - (attempt.started_at or 0.0), 3)
            row.memory = attempt.worker.ws.metrics.get("memory")
        if isinstance(listed, AbandonedAttempt):
            row.cancelled = True
        else:
            self._add_stage(row, listed)
        return row

    def _add_stage(self, row: TaskRow, task: TaskRecord) -> None:
        match task.stage:
            case Stage.RUNNING | Stage.RETURNED:
                row.attempt = self._failures.attempts_of(task) + 1
            case Stage.FAILED:
                row.state = "failed"
                row.reason = _error_of(task.ts)
            case Stage.FINISHED:
                row.state = "finished"
                holders = self._state.workers.of(task.ts.who_has)
                _set_place(row, next((each for each in holders if not each.has_left), None))
            case Stage.RELEASED | Stage.FORGOTTEN:
                row.state = "released"
                row.reason = "nothing needs its result now"
            case _:
                row.state = "waiting"
                row.reason = self._waits.reason(task)
                row.attempt = self._failures.attempts_of(task) + 1
                _set_place(row, task.assignment.worker if task.assignment else None)

    async def details(self, listed: Listed) -> TaskDetails:
        details = TaskDetails(self.row(listed))
        if isinstance(listed, TaskRecord) and listed.is_unfinished:
            worker = listed.assignment.worker if listed.assignment else None
            details.timeout = self._state.limits.of(listed, worker).seconds
        if attempt := running_attempt_of(listed):
            await self._inspect(attempt, details)
        elif isinstance(listed, TaskRecord) and listed.is_unfinished:
            inputs = self._state.tasks.of(islice(listed.ts.waiting_on or (), RELATIVES_SHOWN))
            blockers = (other for other in self._blockers(listed) if other not in inputs)
            details.inputs = list(map(self.row, inputs))
            details.blockers = list(map(self.row, islice(blockers, RELATIVES_SHOWN)))
        return details

    async def _inspect(self, attempt: AnyAttempt, details: TaskDetails) -> None:
        rank = attempt.worker.supervisor
        if rank is None:
            details.remark = "It runs on a stock Dask worker. Try client.call_stack()."
            return
        reply = await self._state.sections.inspect(rank, attempt.run_id)
        if reply is None:
            details.remark = "Its rank does not answer."
            if rank.hello.shares_gil:
                details.remark += " With --no-nanny, a task that holds the GIL has that effect."
            return
        details.stack = reply.stack
        details.remark = reply.remark
        details.subprocesses = reply.subprocesses
        details.row.memory = reply.memory
        if all(task.run_id != attempt.run_id for task in reply.running):
            details.remark = "It is in no thread of its worker: it begins or ends just now."

    def _blockers(self, task: TaskRecord) -> Iterator[Listed]:
        """Yield what has a task's threads, then its nearest ancestors that have their inputs."""
        if task.assignment:
            worker = task.assignment.worker
            yield from worker.abandoned
            yield from (each.task for each in self._state.assignments.running_on(worker))
        elif task.ts.state == "queued":
            yield from self.running()
        ancestors = [task.ts]
        seen = {task.ts}
        for ancestor in islice(ancestors, ANCESTORS_SEARCHED):
            unseen = (ancestor.waiting_on or set()) - seen
            ancestors += unseen
            seen |= unseen
        ready = self._state.tasks.of(ts for ts in ancestors[1:] if ts.state != "waiting")
        yield from sorted(ready, key=lambda each: running_attempt_of(each) is None)


def _set_place(row: TaskRow, worker: WorkerRecord | None) -> None:
    if worker:
        row.section = worker.place.section
        row.rank = worker.place.rank
        row.host = worker.place.host


def _error_of(ts: TaskState) -> str:
    culprit = ts.exception_blame or ts
    error = shorten(one_line(culprit.exception_text or "no reason is known"), 300)
    return error if culprit is ts else f"its input {culprit.key} failed: {error}"
