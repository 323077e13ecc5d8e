"""Plans which ranks each multi-rank task gets, and which are withheld until it has them all.

A task is called wide here if it needs several ranks, and narrow if it is an ordinary one. A plan is
made from the present state alone. Wide tasks are served in order, and one that cannot start lays a
claim that later ones must respect, so none starves. A claim leaves ranks idle only while it waits
for narrow tasks. While it waits for wide ones, narrow tasks go on filling the gaps.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

YIELD_SECONDS = 2.0  # The first wide task lets earlier narrow ones pass for this long.
EXTRA_CLAIM_EVERY = 30.0  # Its claim may be behind long tasks, so it lays another this often.
MAX_CLAIMS = 4

R = TypeVar("R", bound=Hashable)
T = TypeVar("T")
Priority = Any  # A lower priority runs earlier.
Nodes = Sequence[Sequence[R]]  # These are the ranks of one section, node by node.


class RankRequest(NamedTuple, Generic[T]):
    """A wide task that waits for its ranks."""

    task: T
    priority: Priority


@dataclass(frozen=True)
class RequestKind(Generic[R, T]):
    """Waiting tasks that have the same width, and can use the same ranks."""

    width: int
    same_node: bool
    sections: Sequence[Nodes[R]]  # The preferred section comes first.
    requests: Iterable[RankRequest[T]]  # The earliest comes first.


@dataclass(frozen=True)
class Ranks(Generic[R]):
    """The state of the pool's ranks when a plan is made."""

    idle: set[R]
    withheld: set[R]  # The last plan withheld these, or a task that has ended since had them.
    reserved: Mapping[R, Priority]  # Running wide tasks have these.


@dataclass
class Plan(Generic[R, T]):
    """The wide tasks to start, each with its ranks, and the ranks that get no narrow task."""

    starts: list[tuple[T, list[R]]] = field(default_factory=list)
    withheld: set[R] = field(default_factory=set)


@dataclass(eq=False)
class _RankClaim:
    spare: int  # Later tasks may still take this many of the claimed ranks.


def widest(nodes: Nodes[R], *, same_node: bool) -> int:
    """Return the most ranks that one task can get in a section."""
    return max(map(len, nodes), default=0) if same_node else sum(map(len, nodes))


def ranks_used_up(width: int, nodes: Nodes[R], *, same_node: bool) -> float | None:
    """Return how many of a section's ranks one task uses up, or None if it does not fit.

    The ranks that are left over when the section is full of such tasks are shared among them.
    """
    tasks = sum(len(candidate) // width for candidate in _candidates(width, nodes, same_node))
    return sum(map(len, nodes)) / tasks if tasks else None


def plan(
    kinds: Iterable[RequestKind[R, T]],
    ranks: Ranks[R],
    first_narrow: Priority | None,
    waited: float,
) -> Plan[R, T]:
    """Start the wide tasks that can start, and claim ranks for those that cannot.

    `first_narrow` is the priority of the earliest narrow task that waits. `waited` is how long the
    first wide task has been first.
    """
    planner = _Planner[R, T](ranks)
    for kind in kinds:
        candidates = [
            c for nodes in kind.sections for c in _candidates(kind.width, nodes, kind.same_node)
        ]
        free_groups = planner.free_groups(kind.width, candidates)
        unclaimed = None
        for request in kind.requests:
            is_overdue = waited >= YIELD_SECONDS
            claims = 1 + int(waited / EXTRA_CLAIM_EVERY)
            waited = 0.0  # Only the first task is credited with its wait.
            may_claim = is_overdue or first_narrow is None or request.priority < first_narrow
            planner.begin_turn(request, may_claim=may_claim)
            if group := next(free_groups, None):
                planner.start(request.task, group)
                continue
            unclaimed = unclaimed or planner.best_to_claim(kind.width, candidates)
            wanted = min(claims, MAX_CLAIMS) if may_claim else 0
            chosen = list(itertools.islice(unclaimed, wanted))
            if not chosen:
                break
            for candidate in chosen:
                planner.claim(kind.width, candidate)
    return planner.plan


def _candidates(width: int, nodes: Nodes[R], same_node: bool) -> list[Sequence[R]]:
    """Return the sets of a section's ranks from which one task's group may be taken."""
    if same_node or widest(nodes, same_node=True) >= width:
        return [node for node in nodes if len(node) >= width]
    ranks = [rank for node in sorted(nodes, key=len, reverse=True) for rank in node]
    return [ranks] if len(ranks) >= width else []


class _Planner(Generic[R, T]):
    """Builds one plan, a request at a time."""

    def __init__(self, ranks: Ranks[R]) -> None:
        self.plan = Plan[R, T]()
        self._ranks = ranks
        self._reserved = dict(ranks.reserved)
        self._claims: dict[R, _RankClaim] = {}

    def begin_turn(self, request: RankRequest[T], *, may_claim: bool) -> None:
        self._priority = request.priority
        self._may_claim = may_claim

    def free_groups(self, width: int, candidates: list[Sequence[R]]) -> Iterator[list[R]]:
        """Yield groups of free ranks. The caller must start a task on each before the next."""
        for candidate in candidates:
            while len(group := list(itertools.islice(self._free_in(candidate), width))) == width:
                yield group

    def start(self, task: T, group: list[R]) -> None:
        self.plan.starts.append((task, group))
        for rank in group:
            self._reserved[rank] = self._priority
            self.plan.withheld.discard(rank)
            if claim := self._claims.get(rank):
                claim.spare -= 1

    def best_to_claim(self, width: int, candidates: list[Sequence[R]]) -> Iterator[Sequence[R]]:
        """Yield the unclaimed candidates, those first that are likely to be free soonest."""

        def preference(candidate: Sequence[R]) -> tuple[bool, int, bool]:
            unreserved = [rank for rank in candidate if rank not in self._reserved]
            idle = sum(rank in self._ranks.idle for rank in unreserved)
            return len(unreserved) >= width, idle, not self._ranks.withheld.isdisjoint(unreserved)

        ordered = sorted(candidates, key=preference, reverse=True)
        return (candidate for candidate in ordered if self._claims.keys().isdisjoint(candidate))

    def claim(self, width: int, candidate: Sequence[R]) -> None:
        unreserved = [rank for rank in candidate if rank not in self._reserved]
        if len(unreserved) >= width:  # The first of them to be free will be the task's group.
            self.plan.withheld.update(unreserved)
            self._claims |= dict.fromkeys(unreserved, _RankClaim(0))
        else:
            later = sum(
                self._reserved.get(rank, self._priority) > self._priority for rank in candidate
            )
            self._claims |= dict.fromkeys(candidate, _RankClaim(len(candidate) - width - later))

    def _free_in(self, candidate: Sequence[R]) -> Iterator[R]:
        taken: dict[_RankClaim, int] = {}
        for rank in candidate:
            is_free = rank in self._ranks.idle and rank not in self._reserved
            # Narrow tasks have not been offered a rank that was withheld.
            if not is_free or (rank in self._ranks.withheld and not self._may_claim):
                continue
            if claim := self._claims.get(rank):
                taken[claim] = taken.get(claim, 0) + 1
                if taken[claim] > claim.spare:
                    continue
            yield rank
