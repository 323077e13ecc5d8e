"""The copies that a later script can take, and those that match the tasks of a new graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from distributed.scheduler import TaskState

from elastic_mpi.core.resume.misses import may_be_random, without_token
from elastic_mpi.engine.scheduler.resume import old_fingerprints
from elastic_mpi.engine.scheduler.resume.dependencies import Dependencies, DependencyStore
from elastic_mpi.engine.scheduler.resume.fingerprints import FINAL
from elastic_mpi.engine.scheduler.resume.old_fingerprints import OldPrint, old_print
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM, Origin, Origins, inputs_first
from elastic_mpi.engine.scheduler.state.scripts import ScriptRecord
from elastic_mpi.store.results.copies import Copy

COMPARED = 64  # of the oldest and of the newest copies with one fingerprint

_AMBIGUOUS = "an earlier release did not note which scattered input was which"
_RANDOM = "their keys end in a random id, which makes each run's tasks new ones"
_NO_BASIS = "the note of the code that computed them was lost or discarded"


class Match(NamedTuple):
    """It is for the task, if the workers find its basis unchanged."""

    copy: Copy
    origin: Origin


class Offers:
    def __init__(self, origins: Origins, bases: DependencyStore) -> None:
        self._origins, self._bases = origins, bases
        self._by_print: dict[str | None, dict[Copy, None]] = {}  # oldest first
        self._stems: Counter[str] = Counter()  # keys less their tokens
        self._not_random: set[str] = set()  # those that have had a token that is surely Dask's
        self._old_keys: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._by_print)

    def __contains__(self, copy: Copy) -> bool:
        return copy in self._by_print.get(copy.label.fingerprint, ())

    def __iter__(self) -> Iterator[Copy]:
        return (copy for copies in self._by_print.values() for copy in copies)

    def values(self) -> list[Copy]:
        return [copy for copy in self if copy.label.kind != CHECKSUM]

    def add(self, copy: Copy) -> None:
        if copy not in self:
            self._by_print.setdefault(copy.label.fingerprint, {})[copy] = None
            self._count(copy, 1)

    def withdraw(self, copy: Copy) -> None:
        if copy in self:
            copies = self._by_print[copy.label.fingerprint]
            del copies[copy]
            if not copies:
                del self._by_print[copy.label.fingerprint]
            self._count(copy, -1)

    def _count(self, copy: Copy, change: int) -> None:
        self._stems[stem := without_token(copy.label.key)] += change
        if stem != copy.label.key and not may_be_random(copy.label.key):
            self._not_random.add(stem)
        if is_old(copy):
            self._old_keys[copy.label.key] += change

    def matches(
        self, ts: TaskState, script: ScriptRecord, old: dict[TaskState, OldPrint | None]
    ) -> list[Match]:
        """`old` is a cache for one graph."""
        script.asked.names.add(ts.prefix.name)
        if not self._stems[stem := without_token(key := repr(ts.key))]:
            return []
        script.asked.add(stem, fingerprint := self._origins.foresee(ts))
        if fingerprint is None:
            return []
        earlier = self._foresee_old(ts, old) if self._old_keys[key] else None
        is_random = may_be_random(key) and stem not in self._not_random and FINAL not in key
        found = []
        for wanted in filter(None, (fingerprint, earlier and earlier.fingerprint)):
            copies = self._by_print.get(wanted, {})
            if copies and next(reversed(copies)) not in script.matched:
                script.matched.update(copies)
            for copy in _both_ends(copies):
                if copy in script.lent:
                    continue
                if is_random and copy.label.key != key:
                    script.objections[copy] = _RANDOM
                elif isinstance(basis := self._basis_of(copy, earlier), str):
                    script.objections[copy] = basis
                else:
                    found.append(Match(copy, Origin(fingerprint, basis)))
        return found

    def _basis_of(self, copy: Copy, earlier: OldPrint | None) -> Dependencies | str:
        """Or why there is none."""
        if earlier is None or not is_old(copy):
            return self._bases.of_label(copy.label) or _NO_BASIS
        if earlier.is_ambiguous:
            return _AMBIGUOUS
        return self._bases.of_old_copy(copy, earlier.names, earlier.packages) or _NO_BASIS

    def _foresee_old(
        self, wanted: TaskState, prints: dict[TaskState, OldPrint | None]
    ) -> OldPrint | None:
        for ts in inputs_first(wanted, prints.__contains__):
            if ts.run_spec is None:
                content = self._origins.content_of(ts)
                prints[ts] = OldPrint(content) if content else None
            else:
                prints[ts] = old_print(ts, prints.get)
        return prints[wanted]


def _both_ends(copies: dict[Copy, None]) -> Iterable[Copy]:
    """A script that repeats one call leaves a copy for each time."""
    if len(copies) <= 2 * COMPARED:
        return copies
    return [*islice(copies, COMPARED), *reversed(list(islice(reversed(copies), COMPARED)))]


def is_old(copy: Copy) -> bool:
    return len(copy.label.fingerprint or "") == old_fingerprints.LENGTH
