"""Finds the offered copies that have the fingerprint of a task."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from elastic_mpi.core.resume.misses import may_be_random, without_token
from elastic_mpi.core.resume.origins import Origin
from elastic_mpi.engine.scheduler.resume.dependencies import DependencyStore
from elastic_mpi.engine.scheduler.resume.fingerprints import FINAL
from elastic_mpi.engine.scheduler.resume.index import CopyIndex
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.state.barriers import can_keep
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import Match, ScriptRecord
from elastic_mpi.store.results.copies import Copy

# This many of the oldest copies with one fingerprint are compared, and as many of the newest.
COMPARED = 64
_RANDOM = "their keys end in a random id, which makes each run's tasks new ones"
_NO_DEPENDENCIES = "the note of the code that computed them was lost or discarded"


class Matcher:
    def __init__(self, index: CopyIndex, origins: Origins, lists: DependencyStore) -> None:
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
        found = {}
        for task in tasks:
            if can_keep(task.ts) and (matches := self._match(script, task)):
                found[task] = matches
        return found

    def _match(self, script: ScriptRecord, task: TaskRecord) -> list[Match]:
        key = repr(task.key)
        stem = without_token(key)
        script.asked.names.add(task.ts.prefix.name)
        if not self._index.has_stem(stem):
            return []
        fingerprint = self._origins.foresee(task)
        script.asked.add(stem, fingerprint)
        if fingerprint is None:
            return []
        is_random = may_be_random(key) and not self._index.has_hashed_token(stem)
        found = []
        for copy in self._candidates(script, fingerprint):
            if is_random and FINAL not in key and copy.label.key != key:
                script.objections[copy] = _RANDOM
            elif depends_on := self._lists.of_label(copy.label):
                found.append(Match(copy, Origin(fingerprint, depends_on)))
            else:
                script.objections[copy] = _NO_DEPENDENCIES
        return found

    def _candidates(self, script: ScriptRecord, fingerprint: str) -> Iterator[Copy]:
        copies = self._index.with_fingerprint(fingerprint)
        if copies and next(reversed(copies)) not in script.matched:
            script.matched.update(copies)
        return (copy for copy in _both_ends(copies) if copy not in script.lent)


def _both_ends(copies: dict[Copy, None]) -> Iterable[Copy]:
    """Bound the work for a script that repeats one call, and so leaves a copy for each time."""
    if len(copies) <= 2 * COMPARED:
        return copies
    return [*islice(copies, COMPARED), *reversed(list(islice(reversed(copies), COMPARED)))]
