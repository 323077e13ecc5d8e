"""Finds the ranks that a wide task could have, and says what it means if there are none."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import cast

from elastic_mpi.core.placement import reservations
from elastic_mpi.core.pool.sections import PoolSection, Rank, SectionState
from elastic_mpi.core.progress.stalls import Stall
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.lines import LineHead, Lines, Shape
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Shortage, TaskRecord

ALL_JOIN_WITHIN = 30.0
SHAPES_EXAMINED = 32
RanksByNode = list[list[Rank]]


class RankCandidates:
    def __init__(self, state: PoolState, lines: Lines, choice: WorkerChoice) -> None:
        self._state = state
        self._sections = state.sections
        self._lines = lines
        self._choice = choice

    def waiting(self) -> list[tuple[Shape, LineHead]]:
        """Return the lines of wide tasks, the earliest first."""
        return [(cast(Shape, head.line.kind), head) for head in self._lines.heads(Shortage.RANKS)]

    def sections_for(self, task: TaskRecord, shape: Shape) -> list[RanksByNode]:
        """Return the sections that are wide enough, each with the ranks that may have the task."""
        workers = self._state.workers
        eligible = self._choice.eligible(task)
        steering = task.steering

        def may_have_it(rank: Rank) -> bool:
            worker = workers.supervised_by(rank)
            if worker is None or worker.ws not in self._state.scheduler.running:
                # A rank whose worker is on its way counts, or the task would be spread over nodes.
                return not rank.leave
            return worker.ws in eligible and bool(worker.identity and worker.identity.slot)

        found = []
        for section in self._settled_sections():
            members = workers.in_section.get(section.id, ())
            if not any(ws in eligible and workers[ws].supervisor for ws in members):
                continue
            nodes = [list(filter(may_have_it, node)) for node in _nodes_of(section)]
            nodes.sort(key=lambda node: bool(node) and node[0].hello.host in steering.avoid_hosts)
            if reservations.widest(nodes, same_node=shape.same_node) >= shape.width:
                doubts = (
                    section.hosts <= steering.avoid_hosts,
                    section.id in steering.avoid_sections,
                )
                found.append((doubts, nodes))
        return [nodes for _, nodes in sorted(found, key=operator.itemgetter(0))]

    def too_wide(self, shape: Shape) -> str | None:
        """Say what a task waits for if it is wider than all sections, and there are some."""
        staying = (s for s in self._sections.by_id.values() if s.live and not s.warned)
        widest = max((self._widest(shape, section) for section in staying), default=None)
        if widest is None or widest >= shape.width:
            return None
        where = "on one node" if shape.same_node else "of one section"
        return f"{shape.width} ranks {where}, and the most that any section has is {widest}"

    def stalls(self) -> Iterator[Stall]:
        for shape, (_, task, count) in self.waiting()[:SHAPES_EXAMINED]:
            need = self.too_wide(shape)
            if need and not self._drain_a_shrunken_section(shape):
                alike = f" The same holds for {count - 1:,} more." if count > 1 else ""
                advice = "Start a section with more ranks, or ask for fewer"
                text = f"A task is wider than any section: {task.key} waits for {need}.{alike}"
                topic = f"ranks {shape.width}"
                yield Stall(topic, f"{text} {advice}.", delay=0, is_too_wide=True)

    def _drain_a_shrunken_section(self, shape: Shape) -> bool:
        """Make way for a new job. One of the fleet's that has lost a rank would stay for ever."""
        for section in self._settled_sections():
            if section.spec.ticket and len(section.ranks) < shape.width <= section.spec.size:
                self._sections.drain(section, "it has lost a rank, and tasks need all of them")
                return True
        return False

    def _widest(self, shape: Shape, section: PoolSection) -> int:
        if not self._is_settled(section):
            return section.spec.size
        return reservations.widest(_nodes_of(section), same_node=shape.same_node)

    def _settled_sections(self) -> list[PoolSection]:
        active = (s for s in self._sections.by_id.values() if s.state is SectionState.ACTIVE)
        return list(filter(self._is_settled, active))

    def _is_settled(self, section: PoolSection) -> bool:
        """Return whether a section has all the ranks that it will have."""
        is_late = self._state.clock() - section.joined_at > ALL_JOIN_WITHIN
        is_whole = len(section.ranks) >= section.spec.size
        return not section.on_hold and (is_whole or is_late or section.vanished_at is not None)


def _nodes_of(section: PoolSection) -> RanksByNode:
    nodes = defaultdict(list)
    for rank in sorted(section.ranks.values(), key=lambda rank: rank.hello.rank):
        nodes[rank.hello.host].append(rank)
    return list(nodes.values())
