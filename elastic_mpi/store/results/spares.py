"""Orders the copies that no task needs, so that the least useful gives way first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from enum import IntEnum

from elastic_mpi.store.results.changes import Copy

MAX_SPARES = 500_000  # The label of each spare copy takes memory in the coordinator.
# A loop that drops its results for weeks must fill neither the disk nor that memory.
MAX_DROPPED = 100_000
MAX_DROPPED_BYTES = 10**9


class Tier(IntEnum):
    """A lower tier is emptied first, and within a tier the oldest copy goes first."""

    OUTDATED = 0  # It was found stale, or a newer copy of the same result is valid too.
    INNER = 1  # No client has asked for it.
    DROPPED = 2  # Its script has dropped it, and no run can reuse it.
    WANTED = 3


class Spares:
    def __init__(self) -> None:
        self._queues: list[OrderedDict[Copy, None]] = [OrderedDict() for _ in Tier]
        self._bytes = [0 for _ in Tier]
        self._tiers: dict[Copy, Tier] = {}

    def __contains__(self, copy: Copy) -> bool:
        return copy in self._tiers

    @property
    def bytes(self) -> int:
        return sum(self._bytes)

    @property
    def are_too_many(self) -> bool:
        return len(self._tiers) > MAX_SPARES

    def tier_of(self, copy: Copy) -> Tier | None:
        return self._tiers.get(copy)

    def add(self, copy: Copy, tier: Tier) -> None:
        """Put a copy at the end of a tier, wherever it was before."""
        self.remove(copy)
        self._tiers[copy] = tier
        self._queues[tier][copy] = None
        self._bytes[tier] += copy.whole_size

    def remove(self, copy: Copy) -> None:
        tier = self._tiers.pop(copy, None)
        if tier is not None:
            del self._queues[tier][copy]
            self._bytes[tier] -= copy.whole_size

    def newest_first(self) -> Iterator[Copy]:
        """Yield the copies that are not outdated."""
        return (copy for copy, tier in reversed(self._tiers.items()) if tier is not Tier.OUTDATED)

    def least_useful(self) -> Copy:
        return next(iter(next(filter(None, self._queues))))

    def dropped_in_excess(self) -> Copy | None:
        """Return the oldest of the dropped copies, if they are beyond their own bounds."""
        dropped = self._queues[Tier.DROPPED]
        is_over = len(dropped) > MAX_DROPPED or self._bytes[Tier.DROPPED] > MAX_DROPPED_BYTES
        return next(iter(dropped)) if is_over else None
