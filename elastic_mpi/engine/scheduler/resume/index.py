"""The index of stored copies that no task has, under two keys.

A copy is *offered* under its fingerprint, to any equal task of a later script. It is *awaited*
under its key and graph id, for the very task that had it under the last coordinator. It can be
both.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from elastic_mpi.core.resume.misses import may_be_random, without_token
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.store.results.copies import Copy, CopyStore


@dataclass(slots=True)
class OfferTerms:
    dropped_by: str | None  # Under --resume, nobody gets the copy while this process has a client.
    matched_by: str | None = None  # This process was the last to submit a task like the copy's.


class CopyIndex:
    def __init__(self, store: CopyStore, awaited: Iterable[Copy]) -> None:
        self._store = store
        # Both have the oldest copy first.
        self._offered: dict[str | None, dict[Copy, OfferTerms]] = {}
        self._awaited: dict[tuple[str, str], list[Copy]] = {}
        # These say which keys the offers have, so that most tasks need no fingerprint.
        self._stems: Counter[str] = Counter()
        self._hashed_stems: set[str] = set()
        for copy in filter(graph_id_on, awaited):
            self._awaited.setdefault(_slot_of(copy), []).append(copy)

    def remove(self, copy: Copy) -> None:
        """Take a copy out under both keys."""
        self.withdraw(copy)
        if self.is_awaited(copy):
            self._stop_awaiting(_slot_of(copy), [copy])

    # By fingerprint

    @property
    def has_offers(self) -> bool:
        return bool(self._offered)

    def is_offered(self, copy: Copy) -> bool:
        return copy in self._offered.get(copy.label.fingerprint, ())

    def offers(self) -> Iterator[Copy]:
        return chain.from_iterable(self._offered.values())

    def newest_offers(self) -> Iterator[tuple[Copy, OfferTerms]]:
        """Yield the offers backwards, with those that have one fingerprint together."""
        return chain.from_iterable(reversed(c.items()) for c in reversed(self._offered.values()))

    def offer_of(self, copy: Copy) -> OfferTerms:
        return self._offered[copy.label.fingerprint][copy]

    def with_fingerprint(self, fingerprint: str) -> dict[Copy, OfferTerms]:
        return self._offered.get(fingerprint, {})

    def has_stem(self, stem: str) -> bool:
        """Return whether some offer's key is this, once its token is left out."""
        return self._stems[stem] > 0

    def has_hashed_token(self, stem: str) -> bool:
        """Return whether an offer with this stem has had a token that is surely not random."""
        return stem in self._hashed_stems

    def offer(self, copy: Copy, dropped_by: str | None) -> None:
        if not self.is_offered(copy):
            self._offered.setdefault(copy.label.fingerprint, {})[copy] = OfferTerms(dropped_by)
            self._count(copy, 1)

    def renew(self, copy: Copy) -> None:
        """Make an offer the newest of those with its fingerprint."""
        copies = self._offered[copy.label.fingerprint]
        copies[copy] = copies.pop(copy)

    def withdraw(self, copy: Copy) -> None:
        if self.is_offered(copy):
            copies = self._offered[copy.label.fingerprint]
            del copies[copy]
            if not copies:
                del self._offered[copy.label.fingerprint]
            self._count(copy, -1)

    def _count(self, copy: Copy, change: int) -> None:
        key = copy.label.key
        stem = without_token(key)
        _add(self._stems, stem, change)
        if stem not in self._stems:
            self._hashed_stems.discard(stem)
        elif stem != key and not may_be_random(key):
            self._hashed_stems.add(stem)

    # By key and graph id

    @property
    def has_awaited(self) -> bool:
        return bool(self._awaited)

    def is_awaited(self, copy: Copy) -> bool:
        return self.has_awaited and copy in self._awaited.get(_slot_of(copy), ())

    def awaited_by(self, task: TaskRecord, kind: str) -> list[Copy]:
        """Return the copies of this kind that one graph has left for a task, newest first."""
        if not self._awaited:
            return []
        spare = filter(
            self._store.is_spare, reversed(self._awaited.get((kind, repr(task.key)), ()))
        )
        fitting = [copy for copy in spare if task.fits(graph_id_on(copy))]
        return [copy for copy in fitting if graph_id_on(copy) == graph_id_on(fitting[0])]

    def claim(self, task: TaskRecord, kind: str) -> list[Copy]:
        """Return the same as `awaited_by`, and await them no more."""
        copies = self.awaited_by(task, kind)
        if copies:
            self._stop_awaiting(_slot_of(copies[0]), copies)
        return copies

    def awaited_by_process(self, process: str) -> list[Copy]:
        copies = chain.from_iterable(self._awaited.values())
        return [copy for copy in copies if wire.process_of(graph_id_on(copy)) == process]

    def give_up_awaited(self) -> list[Copy]:
        """Await no copy any more, and return those that no task has claimed."""
        left = list(filter(self._store.is_spare, chain.from_iterable(self._awaited.values())))
        self._awaited.clear()
        return left

    def _stop_awaiting(self, slot: tuple[str, str], copies: list[Copy]) -> None:
        self._awaited[slot] = [copy for copy in self._awaited[slot] if copy not in copies]
        if not self._awaited[slot]:
            del self._awaited[slot]


def graph_id_on(copy: Copy) -> str:
    return str(copy.label.meta.get("mark") or "")


def key_on(copy: Copy) -> str:
    """Return the key of a copy's last task. Reuse can give it to a task with another key."""
    return str(copy.label.meta.get("for", copy.label.key))


def _slot_of(copy: Copy) -> tuple[str, str]:
    return copy.label.kind, key_on(copy)


def _add(counts: Counter[str], name: str, change: int) -> None:
    counts[name] += change
    if not counts[name]:
        del counts[name]
