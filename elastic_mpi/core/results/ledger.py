"""The ledger of results: which get a copy, where it goes, and how long it is needed.

A result without a copy *leans on* its inputs: if it is lost, it is computed from them again. So
an input's copy is held, even after Dask has released the input, for as long as anything leans on
it. The seconds of work that lie between a result and those copies add up along the graph, and
once they are worth a copy the result gets its own, and leans on nothing.

That is the invariant: a loss undoes at most `MIN_SAVING_FACTOR` times what it would have taken to
copy the lost results, and those of their inputs that other tasks share.

Events that can end the need for copies return the keys whose copies are to be deleted.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

from elastic_mpi.core.results.cost import FIRST_SPEED, MIN_SAVING_FACTOR, SMALL, RecomputeCost
from elastic_mpi.core.results.repeats import Repeats

K = TypeVar("K", bound=Hashable)

EAGER_MULTIPLE = 2.0  # in place of MIN_SAVING_FACTOR, while losses make the run repeat work
REVIEW_EVERY = 1.0
_REVIEWS_AT_ONCE = 10_000
LONGEST_PAUSE = 30.0  # between tries to save one result


class Way(Enum):
    DISK = auto()
    PEER = auto()  # the memory of a worker in another section


@dataclass(eq=False, frozen=True, slots=True)
class Save(Generic[K]):
    """Answer with `copied`, `spread` or `failed`, as long as it `stands`."""

    key: K
    way: Way
    uses: int  # of the result, up to now


@dataclass(frozen=True, slots=True)
class Unkept(Generic[K]):
    """There is nowhere to put this result for now."""

    key: K
    too_large: bool


class _ResultState(Enum):
    LIVE = auto()  # in Dask's memory
    LOST = auto()  # and being computed again
    RELEASED = auto()


@dataclass(eq=False, slots=True)
class _Entry(Generic[K]):
    key: K
    state: _ResultState = _ResultState.LIVE
    nbytes: int = 0
    cost: float = 0.0  # seconds of work since the copies that it leans on
    frees: float = 0.0  # its share of their bytes
    inputs: tuple[_Entry[K], ...] = ()  # what it leans on
    leaners: int = 0
    readers: int = 0  # running tasks that have it as an input
    uses: int = 0  # how many have begun
    kept: bool = False
    keepable: bool = True
    scattered: bool = False
    restored: bool = False  # the value that workers have came from the copy


@dataclass(eq=False, slots=True)
class _PendingCopy(Generic[K]):
    """A live result that should have a copy, and has none on disk."""

    ways: tuple[Way, ...]
    only_rescue: bool = False  # it is not worth a copy, but its holders are leaving
    spread: bool = False  # another section has it
    save: Save[K] | None = None
    failed: tuple[Way, ...] = ()
    retry_at: float = 0.0
    pause: float = REVIEW_EVERY
    given_up: bool = False


class Ledger(Generic[K]):
    def __init__(self) -> None:
        self.repeats = Repeats()
        self._entries: dict[K, _Entry[K]] = {}
        self._errands: dict[K, _PendingCopy[K]] = {}
        self._due: dict[K, None] = {}  # errands for the next `plan`
        self._reading: dict[K, list[_Entry[K]]] = {}  # the inputs of each running task
        self._to_repeat: set[K] = set()
        self._speed = FIRST_SPEED
        self._review_at = 0.0
        self._mirrors_will_do = True

    # A task runs

    def recompute_cost(self, inputs: Iterable[tuple[K, int]], *, wanted: bool) -> RecomputeCost:
        """Each input comes with the number of tasks that use it, which share its cost."""
        cost, frees, eager = 0.0, 0.0, self.repeats.is_costly
        for key, users in inputs:
            if (entry := self._entries.get(key)) is None:
                continue
            errand = self._errands.get(key)
            # A mirror goes when Dask releases its result, so it is less than a copy.
            if entry.kept or (errand and not errand.given_up and not eager):
                frees += entry.nbytes / users
            else:
                cost += entry.cost / users
                frees += entry.frees / users
        return RecomputeCost(math.inf if wanted else cost, frees, self._multiple, self._speed)

    def began(self, key: K, inputs: Iterable[K]) -> None:
        """The task may change its inputs in place, so copies that are under way are void."""
        self.stopped(key)
        self._reading[key] = entries = self._known(inputs)
        for entry in entries:
            entry.readers += 1
            entry.uses += 1
            if not entry.scattered and (errand := self._errands.get(entry.key)):
                errand.save = None

    def stopped(self, key: K) -> None:
        for entry in self._reading.pop(key, ()):
            entry.readers -= 1
            self._review(entry.key)

    def is_repeat(self, key: K) -> bool:
        return key in self._to_repeat

    def finished(
        self, key: K, inputs: list[tuple[K, int]], seconds: float, nbytes: int, *, keepable: bool
    ) -> list[K]:
        self.repeats.add(seconds, repeated=key in self._to_repeat)
        self._to_repeat.discard(key)
        stakes = self.recompute_cost(inputs, wanted=False)
        entry = self._enter(key, nbytes)
        entry.cost, entry.frees, entry.keepable = stakes.cost + seconds, stakes.frees, keepable
        before, entry.inputs = entry.inputs, tuple(self._known(key for key, _ in inputs))
        for leaned_on in entry.inputs:
            leaned_on.leaners += 1
        return self._let_go(before)

    def scattered(self, key: K, nbytes: int) -> None:
        self._enter(key, nbytes).scattered = True

    # Its result gets a copy

    def is_worth_a_copy(self, key: K) -> bool:
        entry = self._entries[key]
        return RecomputeCost(0.0, entry.frees, self._multiple, self._speed).worth_a_copy(
            entry.cost, entry.nbytes
        )

    def protect(self, key: K, *, peer_first: bool = False, only_rescue: bool = False) -> None:
        entry = self._entries.get(key)
        if (
            entry is None
            or entry.state is not _ResultState.LIVE
            or entry.kept
            or not entry.keepable
        ):
            return
        if errand := self._errands.get(key):
            errand.only_rescue &= only_rescue
        else:
            ways = (Way.PEER, Way.DISK) if peer_first else (Way.DISK, Way.PEER)
            self._errands[key], self._due[key] = _PendingCopy(ways, only_rescue), None

    def plan(self, now: float, room: int) -> Iterator[Save[K] | Unkept[K]]:
        """`room` is how many bytes the disk would take."""
        if now >= self._review_at:
            self._review_at = now + REVIEW_EVERY * max(1, len(self._errands) / _REVIEWS_AT_ONCE)
            self._due.update(dict.fromkeys(self._errands))
        due, self._due = self._due, {}
        for key in due:
            errand = self._errands.get(key)
            if errand is None or errand.save or self._may_be_changed(entry := self._entries[key]):
                continue
            if now >= errand.retry_at:
                errand.failed = ()
            fits = entry.nbytes <= room
            if way := next((way for way in errand.ways if self._is_open(way, errand, fits)), None):
                room -= entry.nbytes if way is Way.DISK else 0
                errand.save = Save(key, way, entry.uses)
                yield errand.save
            elif not errand.spread and not errand.given_up:
                errand.given_up = True
                yield Unkept(key, too_large=not fits)

    def stands(self, save: Save[K]) -> bool:
        errand = self._errands.get(save.key)
        return errand is not None and errand.save is save

    def is_unchanged_since(self, save: Save[K]) -> bool:
        """Then what it brings is good, even if it was given up as too slow."""
        entry = self._entries.get(save.key)
        return entry is not None and (entry.scattered or entry.uses == save.uses)

    def copied(self, key: K) -> list[K]:
        entry = self._entries[key]
        self._end_errand(key)
        entry.kept, before, entry.inputs = True, entry.inputs, ()
        return self._let_go(before)

    def spread(self, key: K, is_spread: bool) -> None:
        """Whether the loss of any one section would leave the result in another."""
        if (errand := self._errands.get(key)) is None or errand.spread == is_spread:
            return
        errand.spread, errand.given_up, self._due[key] = is_spread, False, None
        if is_spread and errand.only_rescue:
            self._end_errand(key)
        elif is_spread and errand.save and errand.save.way is Way.PEER:
            errand.save = None

    def failed(self, save: Save[K], now: float, *, nbytes: int = 0) -> None:
        """`nbytes` is the size that the result turned out to have."""
        if self.stands(save):
            entry, errand = self._entries[save.key], self._errands[save.key]
            entry.nbytes = max(entry.nbytes, nbytes)
            errand.failed, errand.retry_at = (*errand.failed, save.way), now + errand.pause
            errand.pause = min(2 * errand.pause, LONGEST_PAUSE)
            self.try_another(save)

    def try_another(self, save: Save[K]) -> None:
        """The way is not at fault, but the worker that was to give or take the result."""
        if self.stands(save):
            self._errands[save.key].save, self._due[save.key] = None, None

    def try_again(self, key: K) -> None:
        """Now, whatever has failed before."""
        if errand := self._errands.get(key):
            errand.failed, self._due[key] = (), None

    def cannot_be_copied(self, key: K) -> None:
        self._end_errand(key)
        if entry := self._entries.get(key):
            entry.keepable = False

    def measured(self, nbytes: int, seconds: float) -> None:
        """A worker has written a copy. Large ones say more of the disk's speed than small ones."""
        weight = nbytes / (nbytes + 256 * SMALL)
        self._speed = 1 / ((1 - weight) / self._speed + weight * seconds / max(nbytes, 1))

    def coordinator_ends(self) -> None:
        """A mirror on a worker is of no use to a successor."""
        self._mirrors_will_do = False
        for key, errand in self._errands.items():
            if errand.save and errand.save.way is Way.PEER:
                errand.save = None
            self.try_again(key)

    # It is lost or released

    def restored(self, key: K) -> None:
        """No worker has the result, and its copy stands in for it."""
        entry = self._entries[key]
        entry.state, entry.restored = _ResultState.LIVE, True

    def copy_lost(self, key: K) -> None:
        if entry := self._entries.get(key):
            entry.kept = False

    def lost(self, key: K) -> list[K]:
        """It has left Dask's memory though it is needed. A copy, if it has one, will not do."""
        self._end_errand(key)
        self._to_repeat.add(key)
        if (entry := self._entries.get(key)) is None:
            return []
        entry.state = _ResultState.LOST
        return self._discard_copy(entry)

    def will_run(self, key: K, released_inputs: Iterable[K]) -> tuple[list[K], list[K]]:
        """Returns the inputs to restore from their copies, and the copies to delete."""
        restore = []
        for needed in released_inputs:
            if (entry := self._entries.get(needed)) and entry.kept:
                restore.append(needed)
            elif key in self._to_repeat:
                self._to_repeat.add(needed)
        return restore, self.discard_copy(key)  # it has one if a client has asked for it anew

    def discard_copy(self, key: K) -> list[K]:
        entry = self._entries.get(key)
        return self._discard_copy(entry) if entry else []

    def released(self, key: K) -> list[K]:
        self._end_errand(key)
        if (entry := self._entries.get(key)) is None:
            return []
        entry.state = _ResultState.RELEASED
        entry.leaners += 1
        return self._let_go([entry])

    def forgotten(self, key: K) -> list[K]:
        """Its key may come back with another meaning."""
        self._to_repeat.discard(key)
        if (entry := self._entries.get(key)) is None:
            return []
        dropped = self._discard_copy(entry) + self.released(key)
        self._entries.pop(key, None)
        return dropped

    # Questions

    @property
    def has_plans(self) -> bool:
        return bool(self._due)

    @property
    def is_busy(self) -> bool:
        return bool(self._due) or any(errand.save for errand in self._errands.values())

    @property
    def leaves_unkept(self) -> bool:
        return bool(self._errands)

    @property
    def mirrored(self) -> int:
        return sum(errand.spread for errand in self._errands.values())

    def wants_a_copy(self, key: K) -> bool:
        return key in self._errands

    def is_being_saved(self, key: K) -> bool:
        """Whether to wait for that before the result is changed, or its holder leaves."""
        errand = self._errands.get(key)
        return errand is not None and not errand.spread and bool(errand.save or key in self._due)

    def is_kept(self, key: K) -> bool:
        return key in self._entries and self._entries[key].kept

    def is_needed(self, key: K) -> bool:
        """Whether it is live, or something leans on it."""
        return key in self._entries

    def expendable(self) -> list[K]:
        """The results whose copies may make room for a checkpoint, those to go first in front."""
        entries = (entry for entry in self._entries.values() if entry.kept and not entry.scattered)
        order = sorted(entries, key=lambda entry: (entry.restored, entry.cost / (entry.nbytes + 1)))
        return [entry.key for entry in order]

    @property
    def _multiple(self) -> float:
        return EAGER_MULTIPLE if self.repeats.is_costly else MIN_SAVING_FACTOR

    def _enter(self, key: K, nbytes: int) -> _Entry[K]:
        entry = self._entries.get(key) or self._entries.setdefault(key, _Entry(key))
        entry.state, entry.nbytes, entry.restored = _ResultState.LIVE, nbytes, False
        return entry

    def _known(self, keys: Iterable[K]) -> list[_Entry[K]]:
        return [entry for key in keys if (entry := self._entries.get(key))]

    def _may_be_changed(self, entry: _Entry[K]) -> bool:
        """By a task that may run again, and would then change it twice."""
        return bool(entry.readers or entry.leaners) and not entry.scattered

    def _is_open(self, way: Way, errand: _PendingCopy[K], fits: bool) -> bool:
        if way in errand.failed:
            return False
        if way is Way.PEER:
            return self._mirrors_will_do and not errand.spread
        mirror_is_better = errand.spread and errand.ways[0] is Way.PEER and self._mirrors_will_do
        return fits and not mirror_is_better

    def _review(self, key: K) -> None:
        if key in self._errands:
            self._due[key] = None

    def _end_errand(self, key: K) -> None:
        if self._errands.pop(key, None):
            self._due.pop(key, None)

    def _discard_copy(self, entry: _Entry[K]) -> list[K]:
        had_one, entry.kept = entry.kept, False
        return [entry.key] if had_one else []

    def _let_go(self, leaned_on: Iterable[_Entry[K]]) -> list[K]:
        """Each has one leaner less, and is forgotten if that was all that it was needed for."""
        dropped, stack = [], list(leaned_on)
        while stack:
            entry = stack.pop()
            entry.leaners -= 1
            if entry.leaners:
                continue
            if entry.state is not _ResultState.RELEASED:
                self._review(entry.key)
                continue
            stack += entry.inputs
            entry.inputs = ()
            dropped += self._discard_copy(entry)
            if self._entries.get(entry.key) is entry:
                del self._entries[entry.key]
        return dropped
