"""Asks workers whether the modules and facts of kept results are still what they were."""

from __future__ import annotations

import asyncio
import functools
import logging
import time
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any

from distributed.scheduler import WorkerState

from elastic_mpi.core.resume.origins import Dependencies, DependencyList, lists_in
from elastic_mpi.core.resume.validation import (
    Fact,
    Freshness,
    Module,
    counts_at_a_restart,
    objection,
)
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord

logger = logging.getLogger(__name__)
ASKED_AT_ONCE = 8  # Each is in another section.
# A task may be holding a worker's GIL. After this long, the answers so far do, or more are asked.
ANSWER_TIMEOUT = 1.0
QUIET_WAIT = 5.0
POLL_INTERVAL = 0.05
_NONE_CAN = "stock Dask workers cannot check what they were computed with"
Findings = dict[Module | Fact, list[tuple[Freshness, str]]]
Objections = dict[object, str | None]
Answer = dict[str, Any]


class Validation:
    """What workers have found. Without findings, no worker could check."""

    def __init__(self, lists: Iterable[DependencyList], findings: Findings | None) -> None:
        """Judge each list from the findings. A list must come after its parts."""
        self._is_unchecked = findings is None
        self._lists = list(lists)
        self._found = {item: objection(item, each) for item, each in (findings or {}).items()}
        self._objections = _with_lists(self._found, self._lists)

    @functools.cached_property
    def _objections_at_a_restart(self) -> Objections:
        found = {item: why for item, why in self._found.items() if counts_at_a_restart(item)}
        return _with_lists(found, self._lists)

    def objection(self, depends_on: Dependencies, *, is_restart: bool) -> str | None:
        if self._is_unchecked:
            return _NONE_CAN
        return _first(self._objections_at_a_restart if is_restart else self._objections, depends_on)


def _with_lists(found: Mapping[Any, str | None], lists: list[DependencyList]) -> Objections:
    objections = dict(found)
    for each in lists:
        own = "they were discarded" if each.is_void else _first(objections, each.modules)
        objections[each] = own or _first(objections, each.parts)
    return objections


def _first(objections: Objections, items: Iterable[object]) -> str | None:
    return min(filter(None, map(objections.get, items)), default=None)


class CacheValidator:
    def __init__(self, state: PoolState) -> None:
        self._state = state

    async def validate(self, script: ScriptRecord, needed: Collection[Dependencies]) -> Validation:
        """Have workers check these dependencies. It waits for a worker, as the tasks would."""
        lists = list(lists_in(needed))
        modules = list({module for each in lists for module in each.modules})
        items = chain(*needed, *(each.parts for each in lists))
        facts = list({item for item in items if isinstance(item, Fact)})
        answers = await self._ask(
            script=script.name,
            pinned=script.modules,
            modules=list(map(tuple, modules)),
            facts=list(map(tuple, facts)),
        )
        findings: Findings = {}
        for answer in answers:
            for module, (finding, what) in zip(modules, answer["modules"], strict=True):
                findings.setdefault(module, []).append((Freshness(finding), what))
            for fact, finding in zip(facts, answer["facts"], strict=True):
                findings.setdefault(fact, []).append((Freshness(finding), ""))
        return Validation(lists, findings if answers else None)

    async def _ask(self, **question: Any) -> list[Answer]:
        """Return some workers' answers, or none if there are workers and none of them can say."""
        running = self._state.scheduler.running
        calls: dict[WorkerState, asyncio.Task[Answer | None]] = {}
        began = due = time.monotonic()
        has_spoken = False
        try:
            while True:
                now = time.monotonic()
                pending = [call for ws, call in calls.items() if not call.done() and ws in running]
                answers = [found for c in calls.values() if c.done() and (found := c.result())]
                if now >= due or not pending:
                    if answers:
                        return answers
                    for ws in self._choose(calls):
                        calls[ws] = asyncio.create_task(self._call(ws, question))
                        pending.append(calls[ws])
                    due = now + ANSWER_TIMEOUT
                if running and not pending:
                    return []
                if now - began > QUIET_WAIT and not has_spoken:
                    has_spoken = True
                    text = "Kept results wait for a worker to check that they still hold."
                    self._state.log.note(text)
                if pending:
                    await asyncio.wait(pending, timeout=POLL_INTERVAL)
                else:
                    await asyncio.sleep(POLL_INTERVAL)
        finally:
            for call in calls.values():
                call.cancel()

    def _choose(self, asked: Collection[WorkerState]) -> list[WorkerState]:
        """Choose the idlest worker of each of some sections."""
        running = self._state.workers.of(self._state.scheduler.running)
        able = [worker for worker in running if worker.supervisor and worker.ws not in asked]
        able.sort(key=lambda worker: len(worker.ws.processing), reverse=True)
        idlest = {worker.failure_domain: worker.ws for worker in able}
        return list(idlest.values())[-ASKED_AT_ONCE:]

    async def _call(self, ws: WorkerState, question: dict[str, Any]) -> Answer | None:
        call = getattr(self._state.scheduler.rpc(ws.address), wire.VALIDATE)
        try:
            answer: Answer = await call(**question)
        except OSError:
            # It is leaving. Until the scheduler has heard that, it would seem unable to check.
            await asyncio.sleep(ANSWER_TIMEOUT)
            return None
        except Exception as error:
            logger.warning("Worker %s could not check kept results: %r", ws.name, error)
            return None
        return answer
