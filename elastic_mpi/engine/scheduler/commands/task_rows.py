"""One task as `tasks`, `explain` and `status` show it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.progress.present import TaskDetails, TaskRow
from elastic_mpi.core.text import one_line, shorten
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.clients.children import UNFINISHED
from elastic_mpi.engine.scheduler.commands.waits import Waits
from elastic_mpi.engine.scheduler.state.abandoned import Abandoned, AbandonedAttempts
from elastic_mpi.engine.scheduler.state.annotations import TimeLimits
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster

RELATIVES_SHOWN = 5
ANCESTORS_SEARCHED = 10_000

Task = TaskState | Abandoned
Attempt = Assignment | Abandoned


def call_of(task: Task) -> str | None:
    if isinstance(task, Abandoned):
        return task.call
    return describe_call(task.run_spec) if task.run_spec else None


class TaskRows:
    def __init__(
        self,
        sections: Sections,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        failures: Failures,
        limits: TimeLimits,
        waits: Waits,
        clock: Clock,
    ) -> None:
        self._sections, self._roster, self._assignments = sections, roster, assignments
        self._abandoned, self._failures, self._limits = abandoned, failures, limits
        self._waits, self._clock = waits, clock

    def running(self) -> list[Task]:
        """Oldest first."""
        attempts: list[Attempt] = [*self._assignments.begun, *self._abandoned]
        attempts.sort(key=lambda attempt: attempt.started_at or 0.0)
        return [attempt.ts if isinstance(attempt, Assignment) else attempt for attempt in attempts]

    def attempt_of(self, task: Task) -> Attempt | None:
        """The one that is running."""
        if isinstance(task, Abandoned):
            return task
        assignment = self._assignments.by_key.get(task.key)
        return assignment if assignment in self._assignments.begun else None

    def row(self, task: Task) -> TaskRow:
        row = TaskRow(str(task.key), call_of(task), "running")
        if attempt := self.attempt_of(task):
            self._place(row, attempt.ws)
            row.age = round(self._clock() - (attempt.started_at or 0.0), 3)
            row.memory = attempt.ws.metrics.get("memory")
        if isinstance(task, Abandoned):
            row.cancelled = True
        elif task.state in UNFINISHED:
            row.attempt = self._failures.attempts_of(task.key) + 1
            if not attempt:
                row.state, row.reason = "waiting", self._waits.reason(task)
                self._place(row, task.processing_on)
        elif task.state == "erred":
            row.state, row.reason = "failed", _error_of(task)
        elif task.state == "memory":
            row.state = "finished"
            workers = (ws for ws in task.who_has or () if ws.pid)  # the keeper has none
            self._place(row, next(workers, None))
        else:
            row.state, row.reason = "released", "nothing needs its result now"
        return row

    async def details(self, task: Task) -> TaskDetails:
        details = TaskDetails(self.row(task))
        if isinstance(task, TaskState) and task.state in UNFINISHED:
            details.timeout = self._limits.of(task, task.processing_on).seconds
        if attempt := self.attempt_of(task):
            await self._look_into(attempt, details)
        elif isinstance(task, TaskState) and task.state in UNFINISHED:
            inputs = list(islice(task.waiting_on or (), RELATIVES_SHOWN))
            blockers = (other for other in self._blockers(task) if other not in inputs)
            details.inputs = list(map(self.row, inputs))
            details.blockers = list(map(self.row, islice(blockers, RELATIVES_SHOWN)))
        return details

    async def _look_into(self, attempt: Attempt, details: TaskDetails) -> None:
        entry = self._roster.supervised.get(attempt.ws)
        if entry is None:
            details.remark = "It runs on a stock Dask worker. Try client.call_stack()."
        elif (sight := await self._sections.look(entry.rank, attempt.id)) is None:
            why = "With --no-nanny, a task that holds the GIL has that effect."
            details.remark = (
                f"Its rank does not answer. {why * entry.rank.hello.shares_gil}".strip()
            )
        else:
            details.stack, details.remark = sight.stack, sight.remark
            details.subprocesses, details.row.memory = sight.subprocesses, sight.memory
            if all(task.run_id != attempt.id for task in sight.running):
                details.remark = "It is in no thread of its worker: it begins or ends just now."

    def _blockers(self, ts: TaskState) -> Iterator[Task]:
        """Those that have its worker's threads, or the nearest ancestors that have their inputs."""
        if ws := ts.processing_on:
            yield from self._abandoned.by_worker.get(ws, ())
            yield from (assignment.ts for assignment in self._assignments.running_on(ws))
        elif ts.state == "queued":
            yield from self.running()
        ancestors, seen = [ts], {ts}
        for ancestor in islice(ancestors, ANCESTORS_SEARCHED):
            unseen = (ancestor.waiting_on or set()) - seen
            ancestors += unseen
            seen |= unseen
        ready = [ancestor for ancestor in ancestors[1:] if ancestor.state != "waiting"]
        yield from sorted(ready, key=lambda ancestor: self.attempt_of(ancestor) is None)

    def _place(self, row: TaskRow, ws: WorkerState | None) -> None:
        if ws:
            place = self._roster.place_of(ws)
            row.section, row.rank, row.host = place.section, place.rank, place.host


def _error_of(ts: TaskState) -> str:
    culprit = ts.exception_blame or ts
    error = shorten(one_line(culprit.exception_text or "no reason is known"), 300)
    return error if culprit is ts else f"its input {culprit.key} failed: {error}"
