"""The tasks that ask for several ranks, while they wait for them and once they have them."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.engine.scheduler.state.queues import TaskQueues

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
class RankGroup:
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
        self.teams: dict[WorkerState, RankGroup] = {}  # by their leaders
        self.starting: dict[TaskState, RankGroup] = {}
        self.waiting = TaskQueues[Shape]()
        self.threads: dict[Key, int] = {}  # of each one's last team, for the account of its time

    def leader_for(self, ts: TaskState, kind: Hashable) -> WorkerState | None:
        """Until it is given a team, the task waits here."""
        if team := self.starting.get(ts):
            self.waiting.discard(ts)
            return team.leader
        assert ts.annotations is not None
        self.waiting.add(ts, Shape(width_of(ts) or 1, bool(ts.annotations.get(SAME_NODE)), kind))
        return None

    def forget(self, ts: TaskState) -> None:
        self.waiting.discard(ts)
        self.threads.pop(ts.key, None)

    def team_of(self, ws: WorkerState, run_id: int) -> RankGroup | None:
        team = self.teams.get(ws)
        return team if team and team.run_id == run_id else None
