"""Gives the tasks of a new graph the results that earlier runs have left for them.

Only a worker knows what it would import and which files it sees. So a task that has a match, and
all that it is computed from, is held until some workers have checked the match's dependencies.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from elastic_mpi.core.resume.retention import CAMPAIGN, SCRIPT
from elastic_mpi.engine.scheduler.resume.matching import Matcher
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM
from elastic_mpi.engine.scheduler.resume.reports import ReuseReports
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.resume.script_ends import ScriptEnds
from elastic_mpi.engine.scheduler.resume.scripts import Scripts
from elastic_mpi.engine.scheduler.resume.validator import CacheValidator, Validation
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Hold, Stage, TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import Match, ScriptRecord

logger = logging.getLogger(__name__)
_UNSENT = (Stage.BLOCKED, Stage.HELD, Stage.QUEUED)


@dataclass
class _Batch:
    """The matches of one script that are checked together, with earlier stages first."""

    matches: dict[TaskRecord, list[Match]] = field(default_factory=dict)
    held: set[TaskRecord] = field(default_factory=set)


class Reuse:
    def __init__(
        self,
        state: PoolState,
        scripts: Scripts,
        script_ends: ScriptEnds,
        retention: Retention,
        matcher: Matcher,
        validator: CacheValidator,
        reports: ReuseReports,
    ) -> None:
        self._state = state
        self._is_cache = state.settings.cache
        self._scripts = scripts
        self._script_ends = script_ends
        self._retention = retention
        self._matcher = matcher
        self._validator = validator
        self._reports = reports
        self._batches: dict[ScriptRecord, _Batch] = {}
        self._being_checked: tuple[ScriptRecord, _Batch] | None = None
        self._work: asyncio.Task[None] | None = None
        state.events.task_forgotten.subscribe(self._on_task_forgotten)

    def on_client_returned(self, client: str, wanted: list[TaskRecord]) -> None:
        self.look_for_copies(self._scripts.submitter(client, None), wanted)

    def look_for_copies(self, script: ScriptRecord, wanted: list[TaskRecord]) -> None:
        if not self._state.settings.reuses:
            return
        # A cache is to spare each stage of a graph, however cheap that is to compute again.
        for task in self._to_compute(wanted) if self._is_cache else wanted:
            task.was_asked_for = True
        if not self._matcher.has_offers:
            return
        if found := self._matcher.match_all(script, self._to_compute(wanted)):
            self._check_soon(script, found)
        elif all(script is not other for other, _ in self._unsettled()):
            self._reports.schedule(script)

    def close(self) -> None:
        if self._work:
            self._work.cancel()

    def _unsettled(self) -> list[tuple[ScriptRecord, _Batch]]:
        return [*self._batches.items(), *filter(None, [self._being_checked])]

    def _on_task_forgotten(self, task: TaskRecord) -> None:
        if Hold.VALIDATION in task.holds:
            for _, batch in self._unsettled():
                batch.matches.pop(task, None)
                batch.held.discard(task)

    def _to_compute(self, wanted: Iterable[TaskRecord]) -> list[TaskRecord]:
        def lacks_a_value(task: TaskRecord) -> bool:
            return task.ts.state == "released" and task.copy is None

        tasks = list(filter(lacks_a_value, wanted))
        seen = set(tasks)
        for task in tasks:
            inputs = self._state.tasks.of(task.ts.dependencies)
            unseen = [each for each in inputs if each not in seen and lacks_a_value(each)]
            seen.update(unseen)
            tasks += unseen
        return tasks

    def _check_soon(self, script: ScriptRecord, found: dict[TaskRecord, list[Match]]) -> None:
        batch = self._batches.setdefault(script, _Batch())
        batch.matches.update(reversed(found.items()))
        for task in self._to_compute(found):
            batch.held.add(task)
            self._state.tasks.hold(task, Hold.VALIDATION)
        self._reports.postpone(script)
        if self._work is None or self._work.done():
            self._work = asyncio.create_task(self._check_all())

    async def _check_all(self) -> None:
        while self._batches:
            script = next(iter(self._batches))
            batch = self._batches.pop(script)
            self._being_checked = script, batch
            try:
                await self._check(script, batch)
            except Exception:
                logger.exception("The coordinator met an internal error, and reuses nothing.")
            self._being_checked = None
            self._unhold(batch)
            if script not in self._batches:
                self._reports.schedule(script)

    async def _check(self, script: ScriptRecord, batch: _Batch) -> None:
        if not self._is_cache:
            await self._script_ends.catch_up()  # The copies' script may just have succeeded.
        matches = filter(self._matcher.is_offered, chain.from_iterable(batch.matches.values()))
        if needed := {match.origin.dependencies for match in matches}:
            self._settle(script, batch, await self._validator.validate(script, needed))

    def _settle(self, script: ScriptRecord, batch: _Batch, validation: Validation) -> None:
        """Accept later stages first, since they may make the earlier ones needless."""
        for task, found in list(reversed(batch.matches.items())):
            matches = list(filter(self._matcher.is_offered, found))
            if any(match.copy.label.meta.get(SCRIPT) != script.signature for match in matches):
                self._retention.inherit(script, self._matcher.alike(matches[0]))
            valid = self._valid_among(script, matches, validation)
            if task.stage in _UNSENT:
                self._accept(script, task, valid)

    def _valid_among(
        self, script: ScriptRecord, matches: list[Match], validation: Validation
    ) -> list[Match]:
        """Return the matches that still hold. A cache has use only for the newest of each kind."""

        def objection(match: Match) -> str | None:
            is_restart = match.copy.label.meta.get(CAMPAIGN) == script.campaign
            return validation.objection(match.origin.dependencies, is_restart=is_restart)

        objections = {match: objection(match) for match in matches}
        valid = [match for match in matches if not objections[match]]
        values = [match for match in matches if match.copy.label.kind != CHECKSUM]
        if values and all(map(objections.get, values)):
            script.asked.add_objection(str(objections[values[-1]]))
        newest = {match.copy.label.kind: match for match in valid}
        for match in matches:
            is_superseded = self._is_cache and match is not newest.get(match.copy.label.kind)
            is_outdated = is_superseded or bool(objections[match])
            self._retention.on_compared(match.copy, is_outdated=is_outdated)
        return list(newest.values()) if self._is_cache else valid

    def _accept(self, script: ScriptRecord, task: TaskRecord, matches: list[Match]) -> None:
        checksums = [match for match in matches if match.copy.label.kind == CHECKSUM]
        values = [match for match in matches if match.copy.label.kind != CHECKSUM]
        if checksums:
            self._state.events.match_accepted(task, checksums[0])
        best = _best(task, values)
        if best and self._matcher.still_fits(task, best):
            self._state.events.match_accepted(task, best)
            script.reused += best.copy.label.kind == "result" and not self._matcher.is_offered(best)

    def _unhold(self, batch: _Batch) -> None:
        free = batch.held.difference(*(other.held for other in self._batches.values()))
        for task in sorted(free, key=lambda task: task.ts.priority or ()):
            self._state.tasks.unhold(task, Hold.VALIDATION)


def _best(task: TaskRecord, matches: list[Match]) -> Match | None:
    """Choose the oldest result, or else the newest checkpoint.

    A call that is repeated so gets its values in their first order.
    """
    results = [match for match in matches if match.copy.label.kind == "result"]
    key = repr(task.key)
    return min(results or matches[::-1], key=lambda m: m.copy.label.key != key, default=None)
