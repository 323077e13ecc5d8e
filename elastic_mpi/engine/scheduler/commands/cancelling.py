"""Carries out `elastic-mpi cancel`."""

from __future__ import annotations

import asyncio
import bisect
from collections import defaultdict
from collections.abc import Sequence

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.core.progress.present import Cancellation
from elastic_mpi.core.text import counted
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.attempts.replacements import Replacements
from elastic_mpi.engine.scheduler.clients.children import UNFINISHED
from elastic_mpi.engine.scheduler.commands.task_rows import Attempt, Task, TaskRows
from elastic_mpi.engine.scheduler.state.abandoned import Abandoned, AbandonedAttempts
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.sections import Clock
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.store.journal.pool_log import PoolLog

TIMEOUT = 6.0
REASON = "elastic-mpi cancel"


class Cancelling:
    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        endings: AttemptKiller,
        replacements: Replacements,
        failures: Failures,
        rows: TaskRows,
        log: PoolLog,
        clock: Clock,
    ) -> None:
        self._scheduler, self._roster, self._assignments = scheduler, roster, assignments
        self._abandoned, self._endings, self._failures = abandoned, endings, failures
        self._replacements, self._rows, self._log, self._clock = replacements, rows, log, clock

    async def cancel(self, subjects: Sequence[str]) -> list[Cancellation]:
        """Each subject is a key, or the start of one. Returns when their attempts have ended."""
        by_key: defaultdict[str, list[Task]] = defaultdict(list)
        for task in (*self._abandoned, *self._scheduler.tasks.values()):
            by_key[str(task.key)].append(task)
        keys, done, attempts = sorted(by_key), [], []
        for subject in dict.fromkeys(subjects):
            start, end = (
                bisect.bisect_left(keys, text) for text in (subject, f"{subject}\U0010ffff")
            )
            found = [subject] if subject in by_key else keys[start:end] if subject else []
            if len(found) == 1:
                done.append(Cancellation(found[0]))
                attempts.append(self._cancel(by_key[found[0]], done[-1]))
            else:
                done.append(Cancellation(subject, problem=_why_not_one(found)))
                attempts.append([])
        await self._wait_for([attempt for group in attempts for attempt in group])
        for cancellation, group in zip(done, attempts, strict=True):
            for attempt in group:
                self._tell_of(attempt, cancellation)
        return done

    def _cancel(self, tasks: list[Task], cancellation: Cancellation) -> list[Attempt]:
        """Returns the attempts that were running."""
        attempts = list(filter(None, map(self._rows.attempt_of, tasks)))
        run_ids = [attempt.id for attempt in attempts]
        for ts in tasks:
            if isinstance(ts, Abandoned):
                continue
            if ts.state in UNFINISHED:
                if assignment := self._assignments.by_key.get(ts.key):
                    run_ids.append(assignment.id)
                    if assignment in attempts:
                        place = self._roster.place_of(assignment.ws)
                        self._failures.ended_by_hand(
                            ts, place, self._assignments.age_of(assignment)
                        )
                cancellation.dependents = self._release(ts) - 1
                self._log.note(f"Task {ts.key} was cancelled ({REASON}).")
            elif not attempts:
                cancellation.ended_before = True
        for run_id in run_ids:
            self._endings.end(run_id, is_urgent=True)
        return attempts

    def _release(self, ts: TaskState) -> int:
        """With all that wait for it. Dask's own way fails for a task that no client holds."""
        doomed, seen = [ts], {ts}
        for task in doomed:
            doomed += (unseen := {d for d in task.dependents if d.state in UNFINISHED} - seen)
            seen |= unseen
        wanted: defaultdict[str, list[Key]] = defaultdict(list)
        for task in doomed:
            for client in task.who_wants or ():
                wanted[client.client_key].append(task.key)
        for name, keys in wanted.items():
            news = {"keys": keys, "reason": REASON, "msg": f"Task {ts.key} was cancelled by hand."}
            self._scheduler.client_send(name, {"op": "cancelled-keys", **news})
            self._scheduler.client_releases_keys(keys, name)
        return len(doomed)

    async def _wait_for(self, attempts: list[Attempt]) -> None:
        deadline = self._clock() + TIMEOUT
        while self._clock() < deadline and any(map(self._may_run_on, attempts)):
            await asyncio.sleep(0.02)

    def _may_run_on(self, attempt: Attempt) -> bool:
        """A worker that closes reports the end of a task whose thread is still alive."""
        return attempt.id in self._abandoned.by_id or self._replacements.is_ordered(attempt.ws)

    def _tell_of(self, attempt: Attempt, cancellation: Cancellation) -> None:
        name = self._roster.name_of(attempt.ws)
        entry = self._roster.supervised.get(attempt.ws)
        if attempt.ws.address not in self._scheduler.workers:
            cancellation.replaced = str(attempt.ws.name)
        elif entry is None:
            cancellation.problem = f"runs on in {name}, which is a stock Dask worker"
        elif attempt.id in self._abandoned.by_id and not self._endings.can_end(attempt.ws):
            cancellation.problem = f"runs on in {name}: --no-nanny lets only subprocesses be ended"
        elif self._may_run_on(attempt):
            cancellation.problem = f"has not ended yet in {name}. Its job may be suspended"


def _why_not_one(found: list[str]) -> str:
    if not found:
        return "is no task that the scheduler knows. 'elastic-mpi tasks' lists the running ones"
    return f"is the start of {counted(len(found), 'key')}, such as {found[0]}. Give more of one"
