"""Which ranks each wide task gets, and which are withheld from other tasks until it has them.

A plan is made from the present state alone. Tasks are served in order, and one that cannot start
lays a claim that later ones must respect, so none starves. A claim leaves ranks idle only while
it waits for narrow tasks: behind wide ones, narrow tasks go on filling the gaps.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

YIELDS_FOR = 2.0  # how long the first wide task lets earlier narrow ones pass
LOOKS_FURTHER_AFTER = 30.0  # its claim may be behind long tasks, so it lays another
MOST_CLAIMS = 4

R = TypeVar("R", bound=Hashable)
T = TypeVar("T")
Priority = Any  # lower is earlier
Nodes = Sequence[Sequence[R]]  # the ranks of one section


class RankRequest(NamedTuple, Generic[T]):
    task: T
    priority: Priority


@dataclass(frozen=True)
class RequestKind(Generic[R, T]):
    """Waiting tasks that have the same width, and can use the same ranks."""

    width: int
    same_node: bool
    sections: Sequence[Nodes[R]]  # in order of preference
    wishes: Iterable[RankRequest[T]]  # earliest first


@dataclass(frozen=True)
class Ranks(Generic[R]):
    idle: set[R]
    withheld: set[R]  # by the last plan, or by a task that has ended since
    reserved: Mapping[R, Priority]  # by the wide tasks that run


@dataclass
class Plan(Generic[R, T]):
    starts: list[tuple[T, list[R]]] = field(default_factory=list)
    withheld: set[R] = field(default_factory=set)


@dataclass(eq=False)
class _Claim:
    spare: int  # how many of its ranks later tasks may still take


def widest(nodes: Nodes[R], *, same_node: bool) -> int:
    return max(map(len, nodes), default=0) if same_node else sum(map(len, nodes))


def ranks_used_up(width: int, nodes: Nodes[R], *, same_node: bool) -> float | None:
    """What one task costs a section, with the ranks that are left over. None if it does not fit."""
    tasks = sum(len(group) // width for group in _groups(width, nodes, same_node))
    return sum(map(len, nodes)) / tasks if tasks else None


def plan(
    kinds: Iterable[RequestKind[R, T]],
    ranks: Ranks[R],
    first_narrow: Priority | None,
    waited: float,
) -> Plan[R, T]:
    """`waited` is how long the first task has been first."""
    planner = _Planner[R, T](ranks)
    for kind in kinds:
        groups = [g for nodes in kind.sections for g in _groups(kind.width, nodes, kind.same_node)]
        teams, unclaimed = planner.teams(kind.width, groups), None
        for wish in kind.wishes:
            is_overdue, claims = waited >= YIELDS_FOR, 1 + int(waited / LOOKS_FURTHER_AFTER)
            waited = 0.0
            may_claim = is_overdue or first_narrow is None or wish.priority < first_narrow
            planner.turn_of(wish, may_claim=may_claim)
            if team := next(teams, None):
                planner.start(wish.task, team)
                continue
            unclaimed = unclaimed or planner.best_to_claim(kind.width, groups)
            wanted = min(claims, MOST_CLAIMS) if may_claim else 0
            if not (chosen := list(itertools.islice(unclaimed, wanted))):
                break
            for group in chosen:
                planner.claim(kind.width, group)
    return planner.plan


def _groups(width: int, nodes: Nodes[R], same_node: bool) -> list[Sequence[R]]:
    """The sets of a section's ranks that a team may come from."""
    if same_node or widest(nodes, same_node=True) >= width:
        return [node for node in nodes if len(node) >= width]
    everyone = [rank for node in sorted(nodes, key=len, reverse=True) for rank in node]
    return [everyone] if len(everyone) >= width else []


class _Planner(Generic[R, T]):
    def __init__(self, ranks: Ranks[R]) -> None:
        self.plan = Plan[R, T]()
        self._ranks, self._reserved = ranks, dict(ranks.reserved)
        self._claims: dict[R, _Claim] = {}

    def turn_of(self, wish: RankRequest[T], *, may_claim: bool) -> None:
        self._priority, self._may_claim = wish.priority, may_claim

    def teams(self, width: int, groups: list[Sequence[R]]) -> Iterator[list[R]]:
        for group in groups:
            while len(team := list(itertools.islice(self._free_in(group), width))) == width:
                yield team

    def start(self, task: T, team: list[R]) -> None:
        self.plan.starts.append((task, team))
        for rank in team:
            self._reserved[rank] = self._priority
            self.plan.withheld.discard(rank)
            if claim := self._claims.get(rank):
                claim.spare -= 1

    def best_to_claim(self, width: int, groups: list[Sequence[R]]) -> Iterator[Sequence[R]]:
        def promise(group: Sequence[R]) -> tuple[bool, int, bool]:
            open_ = [rank for rank in group if rank not in self._reserved]
            idle = sum(rank in self._ranks.idle for rank in open_)
            return len(open_) >= width, idle, not self._ranks.withheld.isdisjoint(open_)

        ordered = sorted(groups, key=promise, reverse=True)
        return (group for group in ordered if self._claims.keys().isdisjoint(group))

    def claim(self, width: int, group: Sequence[R]) -> None:
        open_ = [rank for rank in group if rank not in self._reserved]
        if len(open_) >= width:  # the first of them to be free will be its team
            self.plan.withheld.update(open_)
            self._claims |= dict.fromkeys(open_, _Claim(0))
        else:
            later = sum(self._reserved.get(rank, self._priority) > self._priority for rank in group)
            self._claims |= dict.fromkeys(group, _Claim(len(group) - width - later))

    def _free_in(self, group: Sequence[R]) -> Iterator[R]:
        taken: dict[_Claim, int] = {}
        for rank in group:
            is_free = rank in self._ranks.idle and rank not in self._reserved
            # Narrow tasks have not been offered a rank that was withheld.
            if not is_free or (rank in self._ranks.withheld and not self._may_claim):
                continue
            if claim := self._claims.get(rank):
                taken[claim] = taken.get(claim, 0) + 1
                if taken[claim] > claim.spare:
                    continue
            yield rank
