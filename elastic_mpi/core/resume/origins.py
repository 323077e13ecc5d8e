"""Records what a result was computed from: its task, its inputs, and the modules and facts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from elastic_mpi.core.resume.validation import Fact, Module


@dataclass(eq=False, slots=True, weakref_slot=True)
class DependencyList:
    """Dependencies that are stored once, under a name, for all the results that share them."""

    name: str
    modules: tuple[Module, ...] = ()
    parts: Dependencies = frozenset()
    is_void: bool = False  # It was discarded, so what depends on it is never offered.


Dependencies = frozenset[DependencyList | Fact]


class Origin(NamedTuple):
    """The fingerprint of a result's task, with the modules and facts that the result depends on."""

    fingerprint: str
    dependencies: Dependencies = frozenset()
    content: str | None = None  # For scattered data, this is the hash of its pickle.


def lists_in(several: Iterable[Dependencies]) -> Iterator[DependencyList]:
    """Yield each list that these contain at any depth once, and after its parts."""
    seen: set[DependencyList] = set()
    stack = [(item, False) for depends_on in several for item in depends_on]
    while stack:
        item, parts_are_done = stack.pop()
        if not isinstance(item, DependencyList):
            continue
        if parts_are_done:
            yield item
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((part, False) for part in item.parts)]
