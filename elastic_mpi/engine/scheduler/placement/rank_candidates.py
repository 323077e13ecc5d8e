"""Which ranks a wide task could have, and what it means for the pool if there are none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from distributed import Scheduler
from distributed.scheduler import TaskState

from elastic_mpi.core.placement import reservations
from elastic_mpi.core.pool.sections import PoolSection, Rank, SectionState
from elastic_mpi.core.progress.stalls import TOO_WIDE, Stall
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.wide_tasks import Shape, WideTasks
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster

ALL_JOIN_WITHIN = 30.0
SHAPES_EXAMINED = 32

Nodes = list[list[Rank]]


class RankCandidates:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        wide: WideTasks,
        placement: WorkerChoice,
        clock: Clock,
    ) -> None:
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._wide, self._placement, self._clock = wide, placement, clock

    def candidates(self, ts: TaskState, shape: Shape) -> list[Nodes]:
        """The sections that are wide enough, each with the ranks that may have the task."""
        eligible, supervised = self._placement.eligible(ts), self._roster.supervised
        avoided, found = self._placement.steering_of(ts).avoid_hosts, []

        def may_have_it(rank: Rank) -> bool:
            ws = self._roster.worker_of(rank)
            # One whose worker is on its way counts, or the task would be spread over nodes.
            is_away = ws not in self._scheduler.running and not rank.leave
            return is_away or (ws in eligible and bool(ws and supervised[ws].identity.slot))

        with_eligible = {supervised[ws].rank.section for ws in eligible if ws in supervised}
        for section in self._settled():
            if section in with_eligible:
                nodes = [list(filter(may_have_it, node)) for node in _nodes_of(section)]
                nodes.sort(key=lambda node: bool(node) and node[0].hello.host in avoided)
                if reservations.widest(nodes, same_node=shape.same_node) >= shape.width:
                    found.append((section.hosts <= avoided, nodes))
        return [nodes for _, nodes in sorted(found, key=lambda pair: pair[0])]

    def too_wide(self, shape: Shape) -> str | None:
        """It continues "waits for". None also if there is no section to compare it with."""
        staying = (s for s in self._sections.by_id.values() if s.live and not s.warned)
        widest = max((self._widest(shape, section) for section in staying), default=None)
        if widest is None or widest >= shape.width:
            return None
        where = "on one node" if shape.same_node else "of one section"
        return f"{shape.width} ranks {where}, and the most that any section has is {widest}"

    def stalls(self) -> Iterator[Stall]:
        for shape, ts, count in self._wide.waiting.heads()[:SHAPES_EXAMINED]:
            if (need := self.too_wide(shape)) and not self._replace_the_maimed(shape):
                alike = f" The same holds for {count - 1:,} more." if count > 1 else ""
                advice = "Start a section with more ranks, or ask for fewer"
                text = f"{TOO_WIDE}: {ts.key} waits for {need}.{alike} {advice}."
                yield Stall(f"ranks {shape.width}", text, patience=0)

    def _replace_the_maimed(self, shape: Shape) -> bool:
        """A section of the fleet's that has lost a rank would keep its place for ever."""
        for section in self._settled():
            if section.spec.ticket and len(section.ranks) < shape.width <= section.spec.size:
                self._sections.drain(section, "it has lost a rank, and tasks need all of them")
                return True
        return False

    def _widest(self, shape: Shape, section: PoolSection) -> int:
        if not self._is_settled(section):
            return section.spec.size
        return reservations.widest(_nodes_of(section), same_node=shape.same_node)

    def _settled(self) -> list[PoolSection]:
        active = (s for s in self._sections.by_id.values() if s.state is SectionState.ACTIVE)
        return list(filter(self._is_settled, active))

    def _is_settled(self, section: PoolSection) -> bool:
        """Whether it has all the ranks that it will have."""
        is_late = self._clock() - section.joined_at > ALL_JOIN_WITHIN
        is_whole = len(section.ranks) >= section.spec.size
        return not section.on_hold and (is_whole or is_late or section.vanished_at is not None)


def _nodes_of(section: PoolSection) -> Nodes:
    nodes = defaultdict(list)
    for rank in sorted(section.ranks.values(), key=lambda rank: rank.hello.rank):
        nodes[rank.hello.host].append(rank)
    return list(nodes.values())
