"""The ledger decides which results get a copy, where it goes, and how long it is needed.

A result without a copy *relies on* its inputs: if it is lost, it is computed from them again. So an
input's copy is held, even after Dask has released the input, for as long as anything relies on it.
The seconds of work that lie between a result and those copies add up along the graph. Once they are
worth a copy, the result gets its own and relies on nothing.

The invariant is that a loss undoes at most `MIN_SAVING_FACTOR` times what it would have taken to
copy the lost results, and those of their inputs that other tasks share.

A result that a script holds gets a copy however cheap it is. Until `pacing` gives its turn, that
copy is *deferred*, and the result counts as one without a copy.

Events that can end the need for copies return the keys whose copies are to be deleted.

Copying every result behind a slow task would also bound a loss, but a chain of large, cheap results
would then be written at each step. Holding the slow task's copy costs nothing more.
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

EAGER_SAVING_FACTOR = 2.0  # This replaces MIN_SAVING_FACTOR while losses make the run repeat work.
REVIEW_EVERY = 1.0
_REVIEWS_AT_ONCE = 10_000
MAX_RETRY_DELAY = 30.0


class Way(Enum):
    """The place that a copy goes to."""

    DISK = auto()
    PEER = auto()  # The copy is a mirror in the memory of a worker in another section.


@dataclass(eq=False, frozen=True, slots=True)
class Save(Generic[K]):
    """An order to copy a result.

    While `Ledger.stands` is true of it, answer it with `copied`, `spread` or `failed`.
    """

    key: K
    way: Way
    uses: int  # This many tasks had begun to use the result when the order was given.


@dataclass(frozen=True, slots=True)
class Unkept(Generic[K]):
    """A notice that there is nowhere to put a result for now."""

    key: K
    too_large: bool


class _ResultState(Enum):
    LIVE = auto()  # The result is in Dask's memory.
    LOST = auto()  # The result is being computed again.
    RELEASED = auto()


@dataclass(eq=False, slots=True)
class _Result(Generic[K]):
    """A result that is live, or that another result relies on."""

    key: K
    state: _ResultState = _ResultState.LIVE
    nbytes: int = 0
    cost: float = 0.0  # This many seconds of work lie between it and the copies that it relies on.
    frees: float = 0.0  # This is its share of those copies' bytes.
    inputs: tuple[_Result[K], ...] = ()  # It relies on these.
    dependents: int = 0  # This many results rely on it.
    readers: int = 0  # This many running tasks have it as an input.
    uses: int = 0  # This many tasks have begun with it as an input.
    kept: bool = False
    keepable: bool = True
    scattered: bool = False
    restored: bool = False  # The workers' value came from the copy.


@dataclass(eq=False, slots=True)
class _PendingCopy(Generic[K]):
    """A live result that should have a copy, and has none on disk."""

    ways: tuple[Way, ...]
    only_rescue: bool = False  # The result is not worth a copy, but its holders are leaving.
    deferred: bool = False
    has_room: bool = False  # Its worker has been given room, and is writing it already.
    spread: bool = False  # Another section has the result too.
    save: Save[K] | None = None
    failed: tuple[Way, ...] = ()
    retry_at: float = 0.0
    retry_delay: float = REVIEW_EVERY
    given_up: bool = False


class Ledger(Generic[K]):
    """Follows every result from its task's start to its release, and plans the copies."""

    def __init__(self) -> None:
        self.repeats = Repeats()
        self._entries: dict[K, _Result[K]] = {}
        self._pending: dict[K, _PendingCopy[K]] = {}
        self._due: dict[K, None] = {}  # The next `plan` looks at these pending copies, in order.
        self._reading: dict[K, list[_Result[K]]] = {}  # These are the inputs of each running task.
        self._to_repeat: set[K] = set()
        self._speed = FIRST_SPEED
        self._review_at = 0.0
        self._mirrors_suffice = True

    # These events follow a task as it runs.

    def recompute_cost(self, inputs: Iterable[tuple[K, int]], *, wanted: bool) -> RecomputeCost:
        """Return what it would cost to compute a task's inputs again.

        Each input comes with the number of tasks that use it, which share its cost.
        """
        cost = 0.0
        frees = 0.0
        eager = self.repeats.is_costly
        for key, users in inputs:
            entry = self._entries.get(key)
            if entry is None:
                continue
            pending = self._pending.get(key)
            # A mirror goes when Dask releases its result, so it is less than a copy.
            if entry.kept or (pending and not (pending.given_up or pending.deferred or eager)):
                frees += entry.nbytes / users
            else:
                cost += entry.cost / users
                frees += entry.frees / users
        return RecomputeCost(math.inf if wanted else cost, frees, self._saving_factor, self._speed)

    def began(self, key: K, inputs: Iterable[K]) -> None:
        """Note a task's start, and void the copies of its inputs that are under way.

        The task may change its inputs in place.
        """
        self.stopped(key)
        self._reading[key] = self._known(inputs)
        for entry in self._reading[key]:
            entry.readers += 1
            entry.uses += 1
            if not entry.scattered and (pending := self._pending.get(entry.key)):
                pending.save = None
                pending.has_room = False

    def stopped(self, key: K) -> None:
        for entry in self._reading.pop(key, ()):
            entry.readers -= 1
            self._review(entry.key)

    def is_repeat(self, key: K) -> bool:
        """Return whether the task runs again because a result was lost."""
        return key in self._to_repeat

    def finished(
        self, key: K, inputs: list[tuple[K, int]], seconds: float, nbytes: int, *, keepable: bool
    ) -> list[K]:
        self.repeats.add(seconds, repeated=key in self._to_repeat)
        self._to_repeat.discard(key)
        upstream = self.recompute_cost(inputs, wanted=False)
        entry = self._enter(key, nbytes)
        entry.cost = upstream.cost + seconds
        entry.frees = upstream.frees
        entry.keepable = keepable
        old_inputs = entry.inputs
        entry.inputs = tuple(self._known(key for key, _ in inputs))
        for needed in entry.inputs:
            needed.dependents += 1
        return self._drop_dependent(old_inputs)

    def scattered(self, key: K, nbytes: int) -> None:
        self._enter(key, nbytes).scattered = True

    # These methods get a result its copy.

    def is_worth_a_copy(self, key: K) -> bool:
        entry = self._entries[key]
        rule = RecomputeCost(0.0, entry.frees, self._saving_factor, self._speed)
        return rule.worth_a_copy(entry.cost, entry.nbytes)

    def protect(
        self,
        key: K,
        *,
        peer_first: bool = False,
        only_rescue: bool = False,
        deferred: bool = False,
        has_room: bool = False,
    ) -> None:
        """Ask for a copy of a live result, unless it has one or cannot have one."""
        entry = self._entries.get(key)
        if (
            entry is None
            or entry.state is not _ResultState.LIVE
            or entry.kept
            or not entry.keepable
        ):
            return
        if pending := self._pending.get(key):
            pending.only_rescue &= only_rescue
        else:
            ways = (Way.PEER, Way.DISK) if peer_first else (Way.DISK, Way.PEER)
            self._pending[key] = _PendingCopy(ways, only_rescue, deferred, has_room)
            self._review(key)

    def hurry(self, key: K) -> None:
        """Put off a deferred copy no longer."""
        if (pending := self._pending.get(key)) and pending.deferred:
            pending.deferred = False
            self._review(key)

    def plan(self, now: float, room: int) -> Iterator[Save[K] | Unkept[K]]:
        """Yield the copies to make now. `room` is how many bytes the disk would take."""
        if now >= self._review_at:
            self._review_at = now + REVIEW_EVERY * max(1, len(self._pending) / _REVIEWS_AT_ONCE)
            self._due.update({k: None for k, each in self._pending.items() if not each.deferred})
        due = self._due
        self._due = {}
        for key in due:
            pending = self._pending.get(key)
            if pending is None or pending.save:
                continue
            entry = self._entries[key]
            if self._may_be_changed(entry):
                continue
            if now >= pending.retry_at:
                pending.failed = ()
            # Room is made for scattered data when it comes.
            fits = entry.nbytes <= room or pending.has_room or entry.scattered
            way = next((way for way in pending.ways if self._can_use(way, pending, fits)), None)
            if way:
                room -= entry.nbytes if way is Way.DISK and not pending.has_room else 0
                pending.save = Save(key, way, entry.uses)
                yield pending.save
            elif not pending.spread and not pending.given_up:
                pending.given_up = True
                yield Unkept(key, too_large=entry.nbytes > room)

    def stands(self, save: Save[K]) -> bool:
        """Return whether the order is still in force."""
        pending = self._pending.get(save.key)
        return pending is not None and pending.save is save

    def is_unchanged_since(self, save: Save[K]) -> bool:
        """Return whether no task can have changed the result since the order was given.

        If so, the copy is good even if the order was given up as too slow.
        """
        entry = self._entries.get(save.key)
        return entry is not None and (entry.scattered or entry.uses == save.uses)

    def copied(self, key: K) -> list[K]:
        """Note that the result has a copy on disk, and so no longer relies on its inputs."""
        entry = self._entries[key]
        self._drop_pending(key)
        entry.kept = True
        old_inputs = entry.inputs
        entry.inputs = ()
        return self._drop_dependent(old_inputs)

    def spread(self, key: K, is_spread: bool) -> None:
        """Note whether the loss of any one section would leave the result in another."""
        pending = self._pending.get(key)
        if pending is None or pending.spread == is_spread:
            return
        pending.spread = is_spread
        pending.given_up = False
        self._review(key)
        if is_spread and pending.only_rescue:
            self._drop_pending(key)
        elif is_spread and pending.save and pending.save.way is Way.PEER:
            pending.save = None

    def failed(self, save: Save[K], now: float, *, nbytes: int = 0) -> None:
        """Note that a copy has failed, and avoid its way for a while.

        `nbytes` is the size that the result turned out to have.
        """
        if self.stands(save):
            entry = self._entries[save.key]
            pending = self._pending[save.key]
            entry.nbytes = max(entry.nbytes, nbytes)
            pending.failed = (*pending.failed, save.way)
            pending.has_room = False
            pending.retry_at = now + pending.retry_delay
            pending.retry_delay = min(2 * pending.retry_delay, MAX_RETRY_DELAY)
            self.try_another(save)

    def try_another(self, save: Save[K]) -> None:
        """Plan the copy anew, because the worker that was to give or take the result has failed."""
        if self.stands(save):
            self._pending[save.key].save = None
            self._review(save.key)

    def try_a_peer_first(self, save: Save[K]) -> None:
        """Plan the copy anew as a mirror, unless that has been tried."""
        if self.stands(save) and self._pending[save.key].ways[0] is Way.DISK:
            self._pending[save.key].ways = Way.PEER, Way.DISK
            self.try_another(save)

    def try_again(self, key: K) -> None:
        """Plan the copy anew at once, even by a way that has failed before."""
        if pending := self._pending.get(key):
            pending.failed = ()
            self._review(key)

    def cannot_be_copied(self, key: K) -> None:
        self._drop_pending(key)
        if entry := self._entries.get(key):
            entry.keepable = False

    def measured(self, nbytes: int, seconds: float) -> None:
        """Update the disk's speed from a copy that a worker has written. Large ones weigh more."""
        weight = nbytes / (nbytes + 256 * SMALL)
        self._speed = 1 / ((1 - weight) / self._speed + weight * seconds / max(nbytes, 1))

    def coordinator_ends(self) -> None:
        """Send every pending copy to disk, because a mirror is of no use to a successor."""
        self._mirrors_suffice = False
        for key, pending in self._pending.items():
            if pending.save and pending.save.way is Way.PEER:
                pending.save = None
            pending.deferred = False
            self.try_again(key)

    # These events follow a result as it is lost or released.

    def restored(self, key: K) -> None:
        """Note that no worker has the result, and that its copy stands in for it."""
        entry = self._entries[key]
        entry.state = _ResultState.LIVE
        entry.restored = True

    def copy_lost(self, key: K) -> None:
        if entry := self._entries.get(key):
            entry.kept = False

    def lost(self, key: K) -> list[K]:
        """Note that a needed result must be computed again. Any copy of it is of no use."""
        self._drop_pending(key)
        self._to_repeat.add(key)
        entry = self._entries.get(key)
        if entry is None:
            return []
        entry.state = _ResultState.LOST
        return self._discard_copy(entry)

    def will_run(self, key: K, released_inputs: Iterable[K]) -> tuple[list[K], list[K]]:
        """Return the inputs to restore from their copies, and the copies to delete."""
        restore = []
        for needed in released_inputs:
            if (entry := self._entries.get(needed)) and entry.kept:
                restore.append(needed)
            elif key in self._to_repeat:
                self._to_repeat.add(needed)
        # The task itself has a copy if a client has asked for it anew.
        return restore, self.discard_copy(key)

    def discard_copy(self, key: K) -> list[K]:
        entry = self._entries.get(key)
        return self._discard_copy(entry) if entry else []

    def released(self, key: K) -> list[K]:
        self._drop_pending(key)
        entry = self._entries.get(key)
        if entry is None:
            return []
        entry.state = _ResultState.RELEASED
        entry.dependents += 1  # The next line takes this back, and drops the entry if it can.
        return self._drop_dependent([entry])

    def forgotten(self, key: K) -> list[K]:
        """Drop the result and its copy, because its key may come back with another meaning."""
        self._to_repeat.discard(key)
        entry = self._entries.get(key)
        if entry is None:
            return []
        dropped = self._discard_copy(entry) + self.released(key)
        self._entries.pop(key, None)
        return dropped

    # These methods only answer questions.

    @property
    def has_plans(self) -> bool:
        return bool(self._due)

    @property
    def is_busy(self) -> bool:
        return bool(self._due) or any(pending.save for pending in self._pending.values())

    @property
    def leaves_unkept(self) -> bool:
        return bool(self._pending)

    @property
    def mirrored(self) -> int:
        return sum(pending.spread for pending in self._pending.values())

    def wants_a_copy(self, key: K) -> bool:
        return key in self._pending

    def is_being_saved(self, key: K) -> bool:
        """Return whether to wait for a copy before the result is changed or its holder leaves."""
        pending = self._pending.get(key)
        return pending is not None and not pending.spread and bool(pending.save or key in self._due)

    def is_kept(self, key: K) -> bool:
        return key in self._entries and self._entries[key].kept

    def is_needed(self, key: K) -> bool:
        """Return whether the result is live, or another relies on it."""
        return key in self._entries

    def expendable(self) -> list[K]:
        """Return the results whose copies may make room, in the order to go."""
        entries = (entry for entry in self._entries.values() if entry.kept and not entry.scattered)
        return sorted((entry.key for entry in entries), key=self.worth)

    def worth(self, key: K) -> float:
        """Return the seconds that each byte of a result's copy saves."""
        entry = self._entries[key]
        # A restored result has been lost once, and may be in no worker's memory.
        return math.inf if entry.restored else entry.cost / (entry.nbytes + 1)

    @property
    def _saving_factor(self) -> float:
        return EAGER_SAVING_FACTOR if self.repeats.is_costly else MIN_SAVING_FACTOR

    def _enter(self, key: K, nbytes: int) -> _Result[K]:
        entry = self._entries.get(key) or self._entries.setdefault(key, _Result(key))
        entry.state = _ResultState.LIVE
        entry.nbytes = nbytes
        entry.restored = False
        return entry

    def _known(self, keys: Iterable[K]) -> list[_Result[K]]:
        return [entry for key in keys if (entry := self._entries.get(key))]

    def _may_be_changed(self, entry: _Result[K]) -> bool:
        """Return whether a task that may run again can have changed the result in place.

        A copy made now would let that task change it twice.
        """
        return bool(entry.readers or entry.dependents) and not entry.scattered

    def _can_use(self, way: Way, pending: _PendingCopy[K], fits: bool) -> bool:
        if way in pending.failed:
            return False
        if way is Way.PEER:
            return self._mirrors_suffice and not pending.spread
        mirror_is_better = pending.spread and pending.ways[0] is Way.PEER and self._mirrors_suffice
        return fits and not mirror_is_better

    def _review(self, key: K) -> None:
        """Have the next `plan` look at the result's pending copy, if it has one."""
        if (pending := self._pending.get(key)) and not pending.deferred:
            self._due[key] = None

    def _drop_pending(self, key: K) -> None:
        if self._pending.pop(key, None):
            self._due.pop(key, None)

    def _discard_copy(self, entry: _Result[K]) -> list[K]:
        had_one = entry.kept
        entry.kept = False
        return [entry.key] if had_one else []

    def _drop_dependent(self, inputs: Iterable[_Result[K]]) -> list[K]:
        """Take one dependent from each input, and forget those that nothing else needs."""
        dropped = []
        stack = list(inputs)
        while stack:
            entry = stack.pop()
            entry.dependents -= 1
            if entry.dependents:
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
