"""Decides which worker runs which outputs of a shuffle, so that each gets neighbouring ones.

Their shards lie side by side, so a worker reads those of a whole stretch of outputs at once.
Outputs are known here by their place in the order of the shards.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

W = TypeVar("W", bound=Hashable)
Priority = tuple[float, ...]

# These are the bytes of one input that a read is meant to get. Less than the first is no quicker.
SMALLEST_READ = 64 * 2**10
USUAL_READ = 2**20


class Lengths(NamedTuple):
    """How many outputs have their shards in the smallest read, and in the usual one."""

    least: int
    most: int


class Offer(NamedTuple):
    """What a shuffle has for a worker. The lowest offer is the best."""

    is_anothers: bool
    priority: Priority


def lengths_for(inputs: int, outputs: int, size: int) -> Lengths:
    shard = max(1.0, size / max(1, inputs * outputs))
    return Lengths(max(1, int(SMALLEST_READ / shard)), max(1, int(USUAL_READ / shard)))


class Stretches(Generic[W]):
    """Has the outputs that wait for a worker. A worker has at most one stretch of them."""

    def __init__(self) -> None:
        self._priorities: dict[int, Priority] = {}
        self._unclaimed: set[int] = set()
        self._heap: list[tuple[Priority, int]] = []  # It also has some that were claimed since.
        self._by_worker: dict[W, list[int]] = {}  # The output that is next comes last.

    def __bool__(self) -> bool:
        return bool(self._priorities)

    def add(self, output: int, priority: Priority) -> None:
        if output not in self._priorities:
            self._priorities[output] = priority
            self._unclaim(output)

    def stretch_of(self, worker: W) -> list[int]:
        return self._by_worker.get(worker, [])

    def give_back(self, worker: W) -> None:
        for output in self._by_worker.pop(worker, ()):
            self._unclaim(output)

    def offer(self, worker: W) -> Offer:
        if stretch := self._by_worker.get(worker):
            return Offer(False, self._priorities[stretch[-1]])
        if self._unclaimed:
            return Offer(False, self._priorities[self._first_unclaimed()])
        return Offer(True, self._priorities[self._longest()[-1]])

    def take(self, worker: W, length: int) -> int:
        """Return a worker's next output. If it has no stretch, it gets one of up to `length`."""
        if worker not in self._by_worker:
            outputs = self._claim(length) if self._unclaimed else self._halve_longest()
            # Within a stretch Dask's order holds, which lets the users of an output run first.
            self._by_worker[worker] = sorted(outputs, key=self._priorities.__getitem__)[::-1]
        stretch = self._by_worker[worker]
        output = stretch.pop()
        del self._priorities[output]
        if not stretch:
            del self._by_worker[worker]
        return output

    def _claim(self, length: int) -> set[int]:
        start = self._first_unclaimed() // length * length
        outputs = self._unclaimed.intersection(range(start, start + length))
        self._unclaimed -= outputs
        return outputs

    def _halve_longest(self) -> set[int]:
        """Take that half of the longest stretch which its worker would come to later."""
        owner = max(self._by_worker, key=lambda worker: len(self._by_worker[worker]))
        stretch = self._by_worker.pop(owner)
        in_order = sorted(stretch)
        count = math.ceil(len(stretch) / 2)
        outputs = set(in_order[:count] if stretch[-1] in in_order[count:] else in_order[-count:])
        if rest := [output for output in stretch if output not in outputs]:
            self._by_worker[owner] = rest
        return outputs

    def _longest(self) -> list[int]:
        return max(self._by_worker.values(), key=len)

    def _unclaim(self, output: int) -> None:
        self._unclaimed.add(output)
        heapq.heappush(self._heap, (self._priorities[output], output))

    def _first_unclaimed(self) -> int:
        while self._heap[0][1] not in self._unclaimed:
            heapq.heappop(self._heap)
        return self._heap[0][1]
