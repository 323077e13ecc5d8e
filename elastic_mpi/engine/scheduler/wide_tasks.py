"""The tasks that ask for several ranks, while they wait for them and once they have them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from dask.typing import Key
from distributed.collections import HeapSet
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.sections import Rank
from elastic_mpi.core.slots import Slot

RANKS, SAME_NODE = "ranks", "same_node"  # the annotations


def width_of(ts: TaskState) -> int | None:
    """None for a narrow task, and for one whose annotation `check_width` refuses."""
    given = ts.annotations.get(RANKS) if ts.annotations else None
    return int(given) if isinstance(given, numbers.Integral) and int(given) > 0 else None


def check_width(ts: TaskState) -> None:
    if (given := (ts.annotations or {}).get(RANKS)) is not None and width_of(ts) is None:
        raise ValueError(f"The annotation ranks={given!r} must be a whole number, 1 or more.")


class Shape(NamedTuple):
    width: int
    same_node: bool
    kind: Hashable  # tasks of one kind may run on the same workers


@dataclass(eq=False)
class Team:
    """The ranks of one attempt. The first one's worker runs the task."""

    key: Key
    leader: WorkerState
    ranks: list[Rank]
    priority: tuple[float, ...] = ()
    slots: tuple[Slot, ...] = ()
    run_id: int | None = None  # once the task is sent
    is_done: bool = False  # its outcome has come, and does not depend on its ranks any more

    def for_the_worker(self) -> dict[str, Any]:
        numbers = [rank.hello.rank for rank in self.ranks]
        return {"ranks": numbers, "slots": msgspec.to_builtins(self.slots)}


class WideTasks:
    def __init__(self) -> None:
        self.teams: dict[WorkerState, Team] = {}  # by their leaders
        self.starting: dict[TaskState, Team] = {}
        self.shapes: dict[TaskState, Shape] = {}  # of those that wait
        self.threads: dict[Key, int] = {}  # of each one's last team, for the account of its time
        self._queues: dict[Shape, HeapSet[TaskState]] = {}

    def leader_for(self, ts: TaskState, kind: Hashable) -> WorkerState | None:
        """Until it is given a team, the task waits here."""
        self.stop_waiting(ts)
        if team := self.starting.get(ts):
            return team.leader
        assert ts.annotations is not None
        shape = Shape(width_of(ts) or 1, bool(ts.annotations.get(SAME_NODE)), kind)
        if shape not in self._queues:
            self._queues[shape] = HeapSet(key=operator.attrgetter("priority"))
        self._queues[shape].add(ts)
        self.shapes[ts] = shape
        return None

    def forget(self, ts: TaskState) -> None:
        self.stop_waiting(ts)
        self.threads.pop(ts.key, None)

    def stop_waiting(self, ts: TaskState) -> None:
        if shape := self.shapes.pop(ts, None):
            self._queues[shape].discard(ts)
            if not self._queues[shape]:
                del self._queues[shape]

    def team_of(self, ws: WorkerState, run_id: int) -> Team | None:
        team = self.teams.get(ws)
        return team if team and team.run_id == run_id else None

    def queues(self) -> list[tuple[Shape, TaskState, int]]:
        """With the first task and the length of each. That of the earliest task comes first."""
        for queue in list(self._queues.values()):
            while queue and queue.peek().state != "no-worker":
                self.stop_waiting(queue.peek())
        heads = [(shape, queue.peek(), len(queue)) for shape, queue in self._queues.items()]
        return sorted(heads, key=lambda head: head[1].priority or ())

    def waiting(self, shape: Shape) -> Iterator[TaskState]:
        """Earliest first."""
        return (ts for ts in self._queues[shape].sorted() if ts.state == "no-worker")
