"""Asks workers whether the modules and files of kept results are still what they were."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection, Iterable
from typing import Any

from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.core.resume.validation import File, FileNow, Freshness, Module, objection
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.resume.dependencies import (
    Dependencies,
    DependencyList,
    records_in,
)
from elastic_mpi.engine.scheduler.resume.file_histories import FileHistories
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.store.journal.pool_log import PoolLog

logger = logging.getLogger(__name__)

ASKED_AT_ONCE = 8  # each in another section
TIMEOUT = 1.0  # for the others, and before more are asked: a task may be holding the GIL
QUIET_WAIT = 5.0
POLL_INTERVAL = 0.05

_NONE_CAN = "stock Dask workers cannot check what they were computed with"

Findings = dict[Module | File, list[tuple[Freshness, str]]]


class Validation:
    def __init__(self, records: Iterable[DependencyList], findings: Findings | None) -> None:
        """`records` come after their parts."""
        self._is_blind = findings is None
        self._objections: dict[object, str | None] = {}
        self._busy: dict[object, bytes | None] = {}
        for item, found in (findings or {}).items():
            self._objections[item] = objection(item, found)
            if isinstance(item, File) and max(found)[0] is Freshness.BUSY:
                self._busy[item] = item.name
        for record in records:
            own = "they were discarded" if record.is_void else self._first(record.modules)
            self._objections[record] = own or self._first(record.parts)
            self._busy[record] = self.busy_file(record.parts)

    def objection(self, basis: Dependencies) -> str | None:
        return _NONE_CAN if self._is_blind else self._first(basis)

    def busy_file(self, items: Iterable[object]) -> bytes | None:
        """One that has changed, and is not held against the basis."""
        return next(filter(None, map(self._busy.get, items)), None)

    def _first(self, items: Iterable[object]) -> str | None:
        return min(filter(None, map(self._objections.get, items)), default=None)


class CacheValidator:
    def __init__(
        self, scheduler: Scheduler, roster: Roster, histories: FileHistories, log: PoolLog
    ) -> None:
        self._scheduler, self._roster = scheduler, roster
        self._histories, self._log = histories, log

    async def examine(self, script: ScriptRecord, bases: Collection[Dependencies]) -> Validation:
        """It waits for a worker, as the tasks would."""
        records = list(records_in(bases))
        modules = list({module for record in records for module in record.modules})
        lists = (*bases, *(record.parts for record in records))
        files = {item for items in lists for item in items if isinstance(item, File)}
        names = list({file.name for file in files})
        answers = await self._ask(
            script=script.name,
            pinned=script.modules,
            modules=list(map(tuple, modules)),
            files=names,
        )
        findings: Findings = {}
        for answer in answers:
            for module, (finding, what) in zip(modules, answer["modules"], strict=True):
                findings.setdefault(module, []).append((Freshness(finding), what))
            now = {n: FileNow(*s) for n, s in zip(names, answer["files"], strict=True) if s}
            for file in files:
                finding = self._histories.judge(file, now.get(file.name))
                findings.setdefault(file, []).append((finding, ""))
        return Validation(records, findings if answers else None)

    async def _ask(self, **question: Any) -> list[dict[str, Any]]:
        """Empty if there are workers, and none can answer."""
        calls: dict[WorkerState, asyncio.Task[dict[str, Any] | None]] = {}
        began = due = time.monotonic()
        has_spoken = False
        try:
            while True:
                now, present = time.monotonic(), self._scheduler.running
                open_calls = [
                    call for ws, call in calls.items() if not call.done() and ws in present
                ]
                answers = [found for c in calls.values() if c.done() and (found := c.result())]
                if answers and (now >= due or not open_calls):
                    return answers
                if now >= due or not open_calls:
                    for ws in self._choose(calls):
                        calls[ws] = asyncio.create_task(self._call(ws, question))
                        open_calls.append(calls[ws])
                    due = now + TIMEOUT
                if present and not open_calls:
                    return []
                if now - began > QUIET_WAIT and not has_spoken:
                    has_spoken = True
                    self._log.note("Kept results wait for a worker to check that they still hold.")
                if open_calls:
                    await asyncio.wait(open_calls, timeout=POLL_INTERVAL)
                else:
                    await asyncio.sleep(POLL_INTERVAL)
        finally:
            for call in calls.values():
                call.cancel()

    def _choose(self, asked: Collection[WorkerState]) -> list[WorkerState]:
        able = [
            ws for ws in self._scheduler.running if ws not in asked and self._roster.has_rank(ws)
        ]
        able.sort(key=lambda ws: len(ws.processing), reverse=True)
        idlest = {self._roster.group_of(ws): ws for ws in able}
        return list(idlest.values())[-ASKED_AT_ONCE:]

    async def _call(self, ws: WorkerState, question: dict[str, Any]) -> dict[str, Any] | None:
        try:
            answer: dict[str, Any] = await getattr(self._scheduler.rpc(ws.address), wire.EXAMINE)(
                **question
            )
        except OSError:  # it is leaving, which the scheduler must hear before it is given up on
            await asyncio.sleep(TIMEOUT)
            return None
        except Exception as error:
            logger.warning("Worker %s could not check kept results: %r", ws.name, error)
            return None
        return answer
