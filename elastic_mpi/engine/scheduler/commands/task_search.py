"""Finds tasks for `tasks` and `explain`, without holding up the scheduler."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.progress.present import Matches, TaskList, TaskRow
from elastic_mpi.engine.scheduler.commands.task_rows import (
    WAITING,
    Listed,
    TaskRows,
    call_of,
    running_attempt_of,
)
from elastic_mpi.engine.scheduler.placement.lines import priority_of
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Stage

BATCH = 1000
MATCHES_LISTED = 30
MEMORY_TIMEOUT = 1.0


class TaskSearch:
    def __init__(self, state: PoolState, rows: TaskRows) -> None:
        self._state = state
        self._rows = rows

    async def select(self, states: Sequence[str], text: str, limit: int) -> TaskList:
        candidates = [each for state in states for each in self._in_state(state)]
        found = await _matching(candidates, lambda each: _mentions(each, text), limit + 1)
        rows: list[TaskRow] = []
        for start in range(0, min(limit, len(found)), BATCH):
            rows += map(self._rows.row, found[start : min(start + BATCH, limit)])
            await asyncio.sleep(0)
        await self._measure_memory(found, rows)
        return TaskList([row for row in rows if row.state in states], len(found) > limit)

    async def explain(self, subject: str, *, exactly: bool) -> Matches:
        """Find a task by its key, or else the start of one, or else a part of a key or call."""
        running = self._rows.running()
        everything = list(dict.fromkeys([*running, *self._state.tasks]))
        tests: list[Callable[[Listed], bool]] = [
            lambda each: str(each.key) == subject,
            lambda each: str(each.key).startswith(subject),
            lambda each: _mentions(each, subject),
        ]
        found: list[Listed] = []
        for test in tests[: 1 if exactly else None]:
            found = found or await _matching(everything, test, MATCHES_LISTED + 1)
        rows = list(map(self._rows.row, found[:MATCHES_LISTED]))
        is_one = len({each.key for each in found}) == 1
        details = await asyncio.gather(*map(self._rows.details, found if is_one else ()))
        return Matches(TaskList(rows, len(found) > MATCHES_LISTED), list(details))

    def _in_state(self, state: str) -> Iterable[Listed]:
        if state == "running":
            return self._rows.running()
        if state == "failed":
            failed = [task for task in self._state.tasks if task.stage is Stage.FAILED]
            return sorted(failed, key=lambda task: task.ts.exception_blame is not task.ts)
        waiting = [task for task in self._state.tasks if task.stage in WAITING]
        return sorted(waiting, key=lambda task: (task.ts.state == "waiting", priority_of(task)))

    async def _measure_memory(self, found: list[Listed], rows: list[TaskRow]) -> None:
        """Ask ranks, as a worker leaves out subprocesses, and is mute if a task has the GIL."""

        async def measure(rank: Rank, its_rows: list[TaskRow]) -> None:
            if reply := await self._state.sections.inspect(rank):
                for row in its_rows:
                    row.memory = reply.memory or row.memory

        by_rank: defaultdict[Rank, list[TaskRow]] = defaultdict(list)
        for listed, row in zip(found, rows, strict=False):
            attempt = running_attempt_of(listed)
            if attempt and (rank := attempt.worker.supervisor):
                by_rank[rank].append(row)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(MEMORY_TIMEOUT):
                await asyncio.gather(*(measure(*item) for item in by_rank.items()))


def _mentions(listed: Listed, text: str) -> bool:
    return text in str(listed.key) or text in (call_of(listed) or "")


async def _matching(
    candidates: list[Listed], test: Callable[[Listed], bool], limit: int
) -> list[Listed]:
    found: list[Listed] = []
    for start in range(0, len(candidates), BATCH):
        found += filter(test, candidates[start : start + BATCH])
        if len(found) >= limit:
            break
        await asyncio.sleep(0)
    return found[:limit]
