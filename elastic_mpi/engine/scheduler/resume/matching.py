"""Finds the offered copies that have the fingerprint of a task."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from distributed.scheduler import TaskState

from elastic_mpi.core.resume.misses import may_be_random, without_token
from elastic_mpi.core.resume.origins import Dependencies, Origin
from elastic_mpi.engine.scheduler.resume.dependencies import DependencyStore
from elastic_mpi.engine.scheduler.resume.fingerprints import FINAL
from elastic_mpi.engine.scheduler.resume.index import CopyIndex, is_old
from elastic_mpi.engine.scheduler.resume.old_fingerprints import OldPrint, old_print
from elastic_mpi.engine.scheduler.resume.origins import Origins, content_of, inputs_first
from elastic_mpi.engine.scheduler.state.barriers import can_keep
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import Match, ScriptRecord
from elastic_mpi.store.results.copies import Copy

COMPARED = (
    64  # This many of the oldest copies with one fingerprint are compared, and of the newest.
)
_AMBIGUOUS = "an earlier release did not note which scattered input was which"
_RANDOM = "their keys end in a random id, which makes each run's tasks new ones"
_NO_DEPENDENCIES = "the note of the code that computed them was lost or discarded"
OldPrints = dict[TaskState, OldPrint | None]


class Matcher:
    def __init__(
        self, state: PoolState, index: CopyIndex, origins: Origins, lists: DependencyStore
    ) -> None:
        self._tasks = state.tasks
        self._index = index
        self._origins = origins
        self._lists = lists

    @property
    def has_offers(self) -> bool:
        return self._index.has_offers

    def is_offered(self, match: Match) -> bool:
        return self._index.is_offered(match.copy)

    def still_fits(self, task: TaskRecord, match: Match) -> bool:
        """Return whether the task's inputs are still those for which the match was found."""
        return self._origins.foresee(task) == match.origin.fingerprint

    def match_all(
        self, script: ScriptRecord, tasks: Iterable[TaskRecord]
    ) -> dict[TaskRecord, list[Match]]:
        old_prints: OldPrints = {}
        found = {}
        for task in tasks:
            if can_keep(task.ts) and (matches := self._match(script, task, old_prints)):
                found[task] = matches
        return found

    def _match(self, script: ScriptRecord, task: TaskRecord, old_prints: OldPrints) -> list[Match]:
        key = repr(task.key)
        stem = without_token(key)
        script.asked.names.add(task.ts.prefix.name)
        if not self._index.has_stem(stem):
            return []
        fingerprint = self._origins.foresee(task)
        script.asked.add(stem, fingerprint)
        if fingerprint is None:
            return []
        old = self._foresee_old(task.ts, old_prints) if self._index.has_old_copy(key) else None
        is_random = may_be_random(key) and not self._index.has_hashed_token(stem)
        found = []
        for copy in self._candidates(script, [fingerprint, *([old.fingerprint] if old else [])]):
            if is_random and FINAL not in key and copy.label.key != key:
                script.objections[copy] = _RANDOM
            elif old and is_old(copy) and old.is_ambiguous:
                script.objections[copy] = _AMBIGUOUS
            elif depends_on := self._dependencies_of(copy, old):
                found.append(Match(copy, Origin(fingerprint, depends_on)))
            else:
                script.objections[copy] = _NO_DEPENDENCIES
        return found

    def _candidates(self, script: ScriptRecord, fingerprints: list[str]) -> Iterator[Copy]:
        for fingerprint in fingerprints:
            copies = self._index.with_fingerprint(fingerprint)
            if copies and next(reversed(copies)) not in script.matched:
                script.matched.update(copies)
            yield from (copy for copy in _both_ends(copies) if copy not in script.lent)

    def _dependencies_of(self, copy: Copy, old: OldPrint | None) -> Dependencies | None:
        if old and is_old(copy):
            return self._lists.of_old_copy(copy, old.names, old.packages)
        return self._lists.of_label(copy.label)

    def _foresee_old(self, wanted: TaskState, prints: OldPrints) -> OldPrint | None:
        for ts in inputs_first(wanted, prints.__contains__):
            if ts.run_spec is None:
                content = content_of(self._tasks[ts])
                prints[ts] = OldPrint(content) if content else None
            else:
                prints[ts] = old_print(ts, prints.get)
        return prints[wanted]


def _both_ends(copies: dict[Copy, None]) -> Iterable[Copy]:
    """Bound the work for a script that repeats one call, and so leaves a copy for each time."""
    if len(copies) <= 2 * COMPARED:
        return copies
    return [*islice(copies, COMPARED), *reversed(list(islice(reversed(copies), COMPARED)))]
