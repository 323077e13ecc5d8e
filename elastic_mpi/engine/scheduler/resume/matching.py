"""Finds the offered copies that have the fingerprint of a task."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice

from distributed.scheduler import TaskState

from elastic_mpi.core.resume.misses import may_be_random, without_token
from elastic_mpi.core.resume.origins import Dependencies, Origin
from elastic_mpi.core.resume.retention import SCRIPT
from elastic_mpi.engine.scheduler.resume.dependencies import DependencyStore
from elastic_mpi.engine.scheduler.resume.fingerprints import FINAL
from elastic_mpi.engine.scheduler.resume.index import CopyIndex, OfferTerms
from elastic_mpi.engine.scheduler.resume.migration import Migration
from elastic_mpi.engine.scheduler.resume.origins import Origins
from elastic_mpi.engine.scheduler.resume.scripts import Scripts
from elastic_mpi.engine.scheduler.state.barriers import can_keep
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.state.scripts import Match, ScriptRecord
from elastic_mpi.store.results.copies import Copy

# --resume compares so many of the oldest copies with one fingerprint, and as many of the newest.
COMPARED = 64
# --cache compares so many of those that were last made or found valid.
COMPARED_IN_CACHE = 1000
_RANDOM = "their keys end in a random id, which makes each run's tasks new ones"
_NO_DEPENDENCIES = "the note of the code that computed them was lost or discarded"
Behind = dict[TaskState, Dependencies]


class Matcher:
    def __init__(
        self,
        state: PoolState,
        index: CopyIndex,
        origins: Origins,
        lists: DependencyStore,
        scripts: Scripts,
        migration: Migration | None,
    ) -> None:
        self._migration = migration
        self._index = index
        self._origins = origins
        self._lists = lists
        self._scripts = scripts
        self._is_cache = state.settings.cache

    @property
    def has_offers(self) -> bool:
        return self._index.has_offers

    def is_offered(self, match: Match) -> bool:
        return self._index.is_offered(match.copy)

    def still_fits(self, task: TaskRecord, match: Match) -> bool:
        """Return whether the task's inputs are still those for which the match was found."""
        return self._origins.foresee(task) == match.origin.fingerprint

    def match_all(
        self, script: ScriptRecord, tasks: Collection[TaskRecord]
    ) -> dict[TaskRecord, list[Match]]:
        """Return the matches of the tasks that have any, oldest first."""
        if self._migration:
            self._migration.migrate(tasks)
        found = {}
        behind: Behind = {}
        for task in tasks:
            if can_keep(task.ts) and (matches := self._match(script, task, behind)):
                found[task] = matches
        return found

    def alike(self, match: Match) -> list[Copy]:
        """Return all copies with a match's fingerprint that a script could get, however many."""
        offers = self._index.with_fingerprint(match.origin.fingerprint)
        return [copy for copy, offer in offers.items() if self._is_free(offer)]

    def _match(self, script: ScriptRecord, task: TaskRecord, behind: Behind) -> list[Match]:
        key = repr(task.key)
        stem = without_token(key)
        fingerprint = None
        if self._index.has_stem(stem):
            fingerprint = self._origins.foresee(task)
            script.asked.add(stem, fingerprint)
        candidates = self._candidates(script, fingerprint) if fingerprint else []
        script.asked.add_name(task.ts.prefix.name, is_matched=bool(candidates))
        if not (fingerprint and candidates):
            return []
        is_random = may_be_random(key) and not self._index.has_hashed_token(stem)
        of_inputs = self._origins.behind_values(task, behind)
        found = []
        objection = None
        for copy in candidates:
            if is_random and FINAL not in key and copy.label.key != key:
                objection = _RANDOM
            elif depends_on := self._lists.of_label(copy.label):
                if of_inputs:
                    depends_on = self._lists.join([depends_on, of_inputs])
                found.append(Match(copy, Origin(fingerprint, depends_on)))
            else:
                objection = _NO_DEPENDENCIES
        if objection and not found:
            script.asked.add_objection(objection)
        return found

    def _candidates(self, script: ScriptRecord, fingerprint: str) -> list[Copy]:
        offers = self._index.with_fingerprint(fingerprint)
        if offers and offers[next(reversed(offers))].matched_by != script.process:
            for offer in offers.values():
                offer.matched_by = script.process
        # The bounds are for a script that repeats one call, and so leaves a copy for each time.
        if self._is_cache:
            return _newest(offers, COMPARED_IN_CACHE)
        ends = dict.fromkeys([*islice(offers, COMPARED), *_newest(offers, COMPARED)])
        candidates = [copy for copy in ends if self._is_free(offers[copy])]
        if candidates:
            script.asked.add_predecessor(candidates[-1].label.meta.get(SCRIPT))
        return candidates

    def _is_free(self, offer: OfferTerms) -> bool:
        """Return whether no running script has dropped the copy."""
        return offer.dropped_by is None or self._scripts.of_process(offer.dropped_by) is None


def _newest(offers: dict[Copy, OfferTerms], count: int) -> list[Copy]:
    return list(islice(reversed(offers), count))[::-1]
