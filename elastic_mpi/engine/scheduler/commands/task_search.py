"""Finds tasks for `tasks`, `explain` and `cancel`, without holding up the scheduler."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from distributed import Scheduler

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.progress.present import Matches, TaskList, TaskRow
from elastic_mpi.engine.scheduler.clients.children import UNFINISHED
from elastic_mpi.engine.scheduler.commands.task_rows import Task, TaskRows, call_of
from elastic_mpi.engine.scheduler.state.sections import Sections
from elastic_mpi.engine.scheduler.state.workers import Roster

BATCH = 1000
MATCHES_LISTED = 30
MEMORY_TIMEOUT = 1.0


class TaskSearch:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        rows: TaskRows,
    ) -> None:
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._rows = rows

    async def select(self, states: Sequence[str], text: str, limit: int) -> TaskList:
        candidates = [task for state in states for task in self._in_state(state)]
        found = await _matching(candidates, lambda task: _mentions(task, text), limit + 1)
        rows: list[TaskRow] = []
        for start in range(0, min(limit, len(found)), BATCH):
            rows += map(self._rows.row, found[start : min(start + BATCH, limit)])
            await asyncio.sleep(0)
        await self._measure(found, rows)
        return TaskList([row for row in rows if row.state in states], len(found) > limit)

    async def explain(self, subject: str, *, exactly: bool) -> Matches:
        """`subject` is a key, or else its start, or else a part of a key or call."""
        everything = self.everything()
        tests: list[Callable[[Task], bool]] = [
            lambda task: str(task.key) == subject,
            lambda task: str(task.key).startswith(subject),
            lambda task: _mentions(task, subject),
        ]
        found: list[Task] = []
        for test in tests[: 1 if exactly else None]:
            found = found or await _matching(everything, test, MATCHES_LISTED + 1)
        rows = list(map(self._rows.row, found[:MATCHES_LISTED]))
        is_one = len({task.key for task in found}) == 1
        details = await asyncio.gather(*map(self._rows.details, found if is_one else ()))
        return Matches(TaskList(rows, len(found) > MATCHES_LISTED), list(details))

    def everything(self) -> list[Task]:
        """Running ones first."""
        running = self._rows.running()
        others = set(running)
        return [*running, *(ts for ts in self._scheduler.tasks.values() if ts not in others)]

    def _in_state(self, state: str) -> Iterable[Task]:
        tasks = self._scheduler.tasks.values()
        if state == "running":
            return self._rows.running()
        if state == "failed":
            failed = [ts for ts in tasks if ts.state == "erred"]
            return sorted(failed, key=lambda ts: ts.exception_blame is not ts)
        running = set(self._rows.running())
        waiting = [ts for ts in tasks if ts.state in UNFINISHED and ts not in running]
        return sorted(waiting, key=lambda ts: (ts.state == "waiting", ts.priority or ()))

    async def _measure(self, tasks: list[Task], rows: list[TaskRow]) -> None:
        """A worker's own figure leaves out its subprocesses, and is old if a task has the GIL."""

        async def measure(rank: Rank, its_rows: list[TaskRow]) -> None:
            if sight := await self._sections.look(rank):
                for row in its_rows:
                    row.memory = sight.memory or row.memory

        by_rank: defaultdict[Rank, list[TaskRow]] = defaultdict(list)
        for task, row in zip(tasks, rows, strict=False):
            attempt = self._rows.attempt_of(task)
            if attempt and (entry := self._roster.supervised.get(attempt.ws)):
                by_rank[entry.rank].append(row)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(MEMORY_TIMEOUT):
                await asyncio.gather(*(measure(*item) for item in by_rank.items()))


def _mentions(task: Task, text: str) -> bool:
    return text in str(task.key) or text in (call_of(task) or "")


async def _matching(tasks: list[Task], test: Callable[[Task], bool], limit: int) -> list[Task]:
    found: list[Task] = []
    for start in range(0, len(tasks), BATCH):
        found += filter(test, tasks[start : start + BATCH])
        if len(found) >= limit:
            break
        await asyncio.sleep(0)
    return found[:limit]
