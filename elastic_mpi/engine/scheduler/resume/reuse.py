"""Gives the tasks of a new graph the results that earlier runs have left for them.

Only a worker knows what it would import and which files it sees. So a task that has a match, and
all that it is computed from, waits until some workers have examined the match's basis.
"""

from __future__ import annotations

import asyncio
import logging
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.engine.carried import Graph
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.resume.offers import Match
from elastic_mpi.engine.scheduler.resume.old_fingerprints import OldPrint
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.resume.validator import CacheValidator, Validation
from elastic_mpi.engine.scheduler.shuffle.p2p import can_keep
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.engine.scheduler.state.sections import Clock

logger = logging.getLogger(__name__)

_UNSTARTED = ("waiting", "no-worker", "queued")


@dataclass
class _Batch:
    matches: dict[TaskState, list[Match]] = field(default_factory=dict)  # earlier stages first
    held: set[TaskState] = field(default_factory=set)


class Reuse:
    def __init__(
        self,
        scheduler: Scheduler,
        resume: Retention,
        results: ResultTracker,
        checkpoints: Checkpoints,
        checksums: Checksums,
        placement: WorkerChoice,
        examinations: CacheValidator,
        clock: Clock,
    ) -> None:
        self._scheduler, self._resume, self._results = scheduler, resume, results
        self._checkpoints, self._checksums, self._placement = checkpoints, checksums, placement
        self._examinations, self._clock = examinations, clock
        self._batches: dict[ScriptRecord, _Batch] = {}
        self._examined: ScriptRecord | None = None
        self._work: asyncio.Task[None] | None = None
        self.accepted: dict[TaskState, Match] = {}  # on their way through "released" to memory

    def graph_came(
        self, graph: Graph, wanted: list[TaskState], tasks: list[TaskState], *, is_replayed: bool
    ) -> None:
        """Before any of its tasks is placed. A replayed one first takes what was its own."""
        resume = self._resume
        resume.scripts.own(script := resume.scripts.submitter(graph.client, graph.parent), tasks)
        if graph.parent:
            resume.origins.submitted(graph.parent, tasks)
        if resume.enabled and not (graph.has_actors or is_replayed):
            self._look_for_offers(script, wanted)

    def client_returned(self, client: str, wanted: list[TaskState]) -> None:
        if self._resume.enabled:
            self._look_for_offers(self._resume.scripts.submitter(client, None), wanted)

    def _look_for_offers(self, script: ScriptRecord, wanted: list[TaskState]) -> None:
        resume = self._resume
        resume.scripts.asked_for.update(wanted)
        resume.lend_to(script)
        if not resume.offers:
            return
        old: dict[TaskState, OldPrint | None] = {}
        found = {}
        for ts in self._to_compute(wanted):
            if can_keep(ts) and (matches := resume.offers.matches(ts, script, old)):
                found[ts] = matches
        if found:
            batch = self._batches.setdefault(script, _Batch())
            batch.matches.update(reversed(found.items()))
            held = self._to_compute(found)
            batch.held.update(held)
            self._placement.on_offer.update(held)
            resume.reports.postpone(script)
            if self._work is None or self._work.done():
                self._work = asyncio.create_task(self._work_off())
        elif script not in self._batches and script is not self._examined:
            resume.reports.changed(script, self._clock())

    def close(self) -> None:
        if self._work:
            self._work.cancel()

    def _to_compute(self, wanted: Iterable[TaskState]) -> list[TaskState]:
        def lacks_a_value(ts: TaskState) -> bool:
            return ts.state == "released" and not self._results.has_copy(ts)

        tasks = list(filter(lacks_a_value, wanted))
        seen = set(tasks)
        for ts in tasks:
            inputs = list(filter(lacks_a_value, ts.dependencies - seen))
            seen.update(inputs)
            tasks += inputs
        return tasks

    async def _work_off(self) -> None:
        while self._batches:
            script = self._examined = next(iter(self._batches))
            batch = self._batches.pop(script)
            bases = {match.origin.basis for found in batch.matches.values() for match in found}
            try:
                self._settle(script, batch, await self._examinations.examine(script, bases))
            except Exception:
                logger.exception("The coordinator met an internal error, and reuses nothing.")
            self._examined = None
            self._let_go(batch)
            if script not in self._batches:
                self._resume.reports.changed(script, self._clock())

    def _settle(self, script: ScriptRecord, batch: _Batch, verdicts: Validation) -> None:
        for ts, matches in reversed(batch.matches.items()):
            good = []
            for match in matches:
                if objection := verdicts.objection(match.origin.basis):
                    script.objections[match.copy] = objection
                elif match.copy in self._resume.offers:
                    good.append(match)
            records = [match for match in good if match.copy.label.kind == CHECKSUM]
            if records and ts.state in _UNSTARTED:
                self._checksums.inherit(ts, records[0].copy)
            good = [match for match in good if match.copy.label.kind != CHECKSUM]
            if good and ts.state in _UNSTARTED:
                match = _best(ts, good, verdicts)
                if self._resume.origins.foresee(ts) == match.origin.fingerprint:
                    self._accept(script, ts, match)
                    if name := verdicts.busy_file(match.origin.basis):
                        self._resume.reports.overlooked(script, name)

    def _accept(self, script: ScriptRecord, ts: TaskState, match: Match) -> None:
        if match.copy.label.kind == "checkpoint":
            return self._checkpoints.inherit(ts, *match)
        self.accepted[ts] = match
        self._scheduler.transitions({ts.key: "released"}, "reuse")
        if self.accepted.pop(ts, None) is None:
            script.reused += 1

    def _let_go(self, batch: _Batch) -> None:
        free = batch.held.difference(*(other.held for other in self._batches.values()))
        self._placement.on_offer -= free
        waiting = [ts for ts in free if ts.state == "no-worker"]
        for ts in sorted(waiting, key=operator.attrgetter("priority")):
            self._placement.place_again(ts)


def _best(ts: TaskState, matches: list[Match], verdicts: Validation) -> Match:
    """The oldest result, so that a repeated call gets its values in turn. Else a checkpoint."""

    def doubts(match: Match) -> tuple[bool, bool]:
        return bool(verdicts.busy_file(match.origin.basis)), match.copy.label.key != repr(ts.key)

    results = [match for match in matches if match.copy.label.kind == "result"]
    return min(results or matches[::-1], key=doubts)
