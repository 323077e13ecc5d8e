"""Carries out `elastic-mpi cancel`."""

from __future__ import annotations

import asyncio
import bisect
from collections import defaultdict
from collections.abc import Sequence

from dask.typing import Key
from distributed.scheduler import TaskState

from elastic_mpi.core.progress.present import Cancellation
from elastic_mpi.core.text import counted
from elastic_mpi.engine.scheduler.attempts import Attempts
from elastic_mpi.engine.scheduler.commands.task_rows import (
    AnyAttempt,
    Listed,
    TaskRows,
    running_attempt_of,
)
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import UNFINISHED, TaskRecord
from elastic_mpi.engine.scheduler.workers.replacements import Replacements

END_TIMEOUT = 6.0
POLL_INTERVAL = 0.02
REASON = "elastic-mpi cancel"


class Cancelling:
    def __init__(
        self, state: PoolState, attempts: Attempts, replacements: Replacements, rows: TaskRows
    ) -> None:
        self._state = state
        self._killer = attempts.killer
        self._failures = attempts.failures
        self._replacements = replacements
        self._rows = rows

    async def cancel(self, subjects: Sequence[str]) -> list[Cancellation]:
        """Cancel tasks by their keys or the starts of those, and wait for their attempts to end."""
        by_key: defaultdict[str, list[Listed]] = defaultdict(list)
        for each in (*self._state.abandoned, *self._state.tasks):
            by_key[str(each.key)].append(each)
        keys = sorted(by_key)
        done: list[tuple[Cancellation, list[AnyAttempt]]] = []
        for subject in dict.fromkeys(subjects):
            found = [subject] if subject in by_key else _starting_with(subject, keys)
            if len(found) == 1:
                cancellation = Cancellation(found[0])
                done.append((cancellation, self._cancel(by_key[found[0]], cancellation)))
            else:
                done.append((Cancellation(subject, problem=_why_not_one(found)), []))
        await self._wait_for([attempt for _, attempts in done for attempt in attempts])
        for cancellation, attempts in done:
            for attempt in attempts:
                self._describe_end(attempt, cancellation)
        return [cancellation for cancellation, _ in done]

    def _cancel(self, same_key: list[Listed], cancellation: Cancellation) -> list[AnyAttempt]:
        """Cancel all that has one key, and return the attempts that were running."""
        attempts = list(filter(None, map(running_attempt_of, same_key)))
        run_ids = [attempt.run_id for attempt in attempts]
        for task in (each for each in same_key if isinstance(each, TaskRecord)):
            if not task.is_unfinished:
                cancellation.ended_before = not attempts
                continue
            if task.assignment:
                run_ids.append(task.assignment.run_id)
                if task.assignment in attempts:
                    self._failures.on_cancelled_by_hand(task.assignment)
            cancellation.dependents = self._release(task.ts) - 1
            self._state.log.note(f"Task {task.key} was cancelled ({REASON}).")
        for run_id in run_ids:
            self._killer.end(run_id, is_urgent=True)
        return attempts

    def _release(self, ts: TaskState) -> int:
        """Release a task and all that wait for it. Dask cannot, for one that no client holds."""
        doomed = [ts]
        seen = {ts}
        for each in doomed:
            unseen = {dts for dts in each.dependents if dts.state in UNFINISHED} - seen
            doomed += unseen
            seen |= unseen
        wanted: defaultdict[str, list[Key]] = defaultdict(list)
        for each in doomed:
            for client in each.who_wants or ():
                wanted[client.client_key].append(each.key)
        for name, keys in wanted.items():
            news = {"keys": keys, "reason": REASON, "msg": f"Task {ts.key} was cancelled by hand."}
            self._state.scheduler.client_send(name, {"op": "cancelled-keys", **news})
            self._state.scheduler.client_releases_keys(keys, name)
        return len(doomed)

    async def _wait_for(self, attempts: list[AnyAttempt]) -> None:
        deadline = self._state.clock() + END_TIMEOUT
        while self._state.clock() < deadline and any(map(self._may_run_on, attempts)):
            await asyncio.sleep(POLL_INTERVAL)

    def _may_run_on(self, attempt: AnyAttempt) -> bool:
        # A worker that closes reports the end of a task whose thread is still alive.
        is_abandoned = self._state.abandoned.get(attempt.run_id) is not None
        return is_abandoned or self._replacements.is_ordered(attempt.worker)

    def _describe_end(self, attempt: AnyAttempt, cancellation: Cancellation) -> None:
        worker = attempt.worker
        name = worker.title
        if worker.has_left:
            cancellation.replaced = str(worker.ws.name)
        elif not worker.supervisor:
            cancellation.problem = f"runs on in {name}, which is a stock Dask worker"
        elif self._state.abandoned.get(attempt.run_id) and not self._killer.can_end(worker):
            cancellation.problem = f"runs on in {name}: --no-nanny lets only subprocesses be ended"
        elif self._may_run_on(attempt):
            cancellation.problem = f"has not ended yet in {name}. Its job may be suspended"


def _starting_with(start: str, sorted_keys: list[str]) -> list[str]:
    first = bisect.bisect_left(sorted_keys, start)
    end = bisect.bisect_left(sorted_keys, f"{start}\U0010ffff")
    return sorted_keys[first:end] if start else []


def _why_not_one(found: list[str]) -> str:
    if not found:
        return "is no task that the scheduler knows. 'elastic-mpi tasks' lists the running ones"
    return f"is the start of {counted(len(found), 'key')}, such as {found[0]}. Give more of one"
