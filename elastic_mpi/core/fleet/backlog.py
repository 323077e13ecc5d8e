"""Works out how many sections of each job script the backlog needs.

Workers that the fleet did not bring take their part first, then each script in turn. A script
passes on the tasks that its workers cannot run, and those that its missing jobs would have run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic_mpi.core.placement.reservations import ranks_used_up

Amounts = frozenset[tuple[str, float]]
_ROUNDING = 1e-9


class Need(NamedTuple):
    """The resources and ranks that one task asks for."""

    resources: Amounts = frozenset()
    ranks: int | None = None  # Only a multi-rank task has this.
    same_node: bool = False


class WorkerGroup(NamedTuple):
    """A group of workers on one node that are alike."""

    number: int
    threads: int
    resources: Amounts = frozenset()

    def places_each(self, need: Need) -> int:
        """Count the tasks with this need that one of the workers runs at once."""
        own = dict(self.resources)
        fitting = (own.get(name, 0) / amount for name, amount in need.resources if amount > 0)
        return int(min([self.threads, *fitting]) + _ROUNDING)


Offer = tuple[WorkerGroup, ...]  # An offer lists the workers of one section.


@dataclass(frozen=True)
class Backlog:
    """The tasks that run or could run, and the offers of the sections that stay, by their ids."""

    tasks: Mapping[Need, int] = field(default_factory=dict)
    offers: Mapping[str, Offer] = field(default_factory=dict)
    work_waits: bool = False
    holds_unkept_results: bool = False


@dataclass(frozen=True)
class SectionSource:
    """The bounds and the state of one job script."""

    minimum: int
    maximum: int
    offer: Offer | None = None  # It is unknown until the script's first job has joined.
    working: int = 0
    overdue: float = 0  # It will not fill these places soon. They are infinite if it cannot submit.


def places(offer: Offer, need: Need) -> int:
    """Count the tasks with this need that one section runs at once."""
    if need.ranks is None:
        return sum(group.number * group.places_each(need) for group in offer)
    nodes = [list(range(group.number)) for group in offer if group.places_each(need)]
    each = ranks_used_up(need.ranks, nodes, same_node=need.same_node)
    return round(sum(map(len, nodes)) / each) if each else 0


def sections_needed(
    tasks: Mapping[Need, int], others: Sequence[Offer], sources: Sequence[SectionSource]
) -> list[int]:
    """Return the number of sections for each source. `others` are not the fleet's sections."""
    # The most demanding tasks come first, or those that can run anywhere would take their places.
    order = sorted(tasks, key=lambda need: (-len(need.resources), -(need.ranks or 0)))
    left = {need: float(tasks[need]) for need in order}
    for offer in others:
        _serve(left, offer, 1)
    return [_take_turn(left, source, sources[n + 1 :]) for n, source in enumerate(sources)]


def _take_turn(
    left: dict[Need, float], source: SectionSource, later: Sequence[SectionSource]
) -> int:
    """Return how many sections a script should keep, and take their tasks out of `left`."""
    offer = source.offer
    any_left = any(count > _ROUNDING for count in left.values())
    needed = math.ceil(_sections_for(left, offer) - _ROUNDING) if offer else int(any_left)
    wanted = min(max(needed, source.minimum), source.maximum)
    missing = max(0, min(source.overdue, wanted - source.working))
    if missing == wanted:
        return wanted
    if offer is None:  # It may run them all, but that is no reason to stop what is known to work.
        for need in left:
            if need == Need() or not any(places(each.offer or (), need) for each in later):
                left[need] = 0.0
        return wanted
    _serve(left, offer, wanted - missing)
    unserved = _sections_for(left, offer)
    if unserved > missing:  # Beyond the script's maximum, tasks wait their turn.
        left.update(
            {need: n * missing / unserved for need, n in left.items() if places(offer, need)}
        )
    return wanted


def _sections_for(left: Mapping[Need, float], offer: Offer) -> float:
    """Count the sections that would run at once all the tasks that suit this offer."""
    return sum(count / each for need, count in left.items() if (each := places(offer, need)))


def _serve(left: dict[Need, float], offer: Offer, sections: float) -> None:
    """Take out of `left` the tasks that so many sections run at once."""
    for need, count in left.items():
        if each := places(offer, need):
            used = min(sections, count / each)
            left[need] = max(0.0, count - used * each)
            sections -= used
