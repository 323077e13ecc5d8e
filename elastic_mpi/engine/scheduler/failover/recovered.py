"""What workers have brought from the last coordinator, until a task claims it or none can.

It may be of an earlier task with the same key. So whenever a key gets a value or an attempt in any
other way, what is left under that key goes first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.supervision.excerpts import label_of
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.engine.scheduler.state.sections import Clock


class Value(NamedTuple):
    graph_id: str | None
    nbytes: int
    user: Key | None = None  # the last task to have begun with it


@dataclass(eq=False, slots=True)
class Orphan:
    """An attempt that this coordinator has not sent."""

    key: Key
    ws: WorkerState
    graph_id: str | None
    run_id: int
    started_at: float
    has_ended: bool
    ts: TaskState | None = None  # which has claimed it, and may be waiting for its inputs

    @property
    def is_due(self) -> bool:
        """Whether it runs, and has yet to be claimed or to get its turn. Its calls wait so long."""
        return not (self.has_ended or (self.ts and self.ts.state == "waiting"))


class RecoveredWork:
    def __init__(
        self,
        scheduler: Scheduler,
        graph_ids: GraphIds,
        placement: WorkerChoice,
        abandoned: AbandonedAttempts,
        clock: Clock,
    ) -> None:
        self._scheduler, self._graph_ids, self._placement = scheduler, graph_ids, placement
        self._abandoned, self._clock = abandoned, clock
        self._values: dict[Key, dict[WorkerState, Value]] = {}
        self._orphans: dict[Key, dict[WorkerState, Orphan]] = {}
        self._brought: dict[WorkerState, set[Key]] = {}  # the keys of both
        self._unanswered: set[WorkerState] = set()
        # A task that holds the GIL keeps its worker from coming, but its rank has named it.
        self._named: dict[str, Rank] = {}
        self._awaited: dict[TaskState, Rank] = {}
        self.ran_on = 0

    def __bool__(self) -> bool:
        return bool(self._brought or self._named)

    @property
    def are_left(self) -> bool:
        """Whether there is anything for `tick` to do."""
        return bool(self or self._awaited or self._unanswered)

    def holds_back(self, ws: WorkerState) -> bool:
        return ws in self._brought

    def runs_on(self, ws: WorkerState) -> bool:
        return ws in self._brought and any(not each.has_ended for each in self.orphans_on(ws))

    def orphans_on(self, ws: WorkerState) -> list[Orphan]:
        found = (self._orphans.get(key, {}).get(ws) for key in self._brought.get(ws, ()))
        return list(filter(None, found))

    def orphans(self) -> Iterator[Orphan]:
        return (orphan for found in list(self._orphans.values()) for orphan in list(found.values()))

    def has(self, key: Key, ws: WorkerState) -> bool:
        return ws in self._values.get(key, ()) or ws in self._orphans.get(key, ())

    def has_a_value(self, key: Key) -> bool:
        return key in self._values

    def has_task(self, ts: TaskState) -> bool:
        """Whether its attempt is known to run on, though it has not been sent yet."""
        return ts in self._placement.pinned

    # They come and go

    def rank_came(self, rank: Rank) -> None:
        self._named.update(dict.fromkeys(rank.brings, rank))

    def worker_came(self, ws: WorkerState, holdings: wire.Holdings) -> None:
        users = dict(holdings["used"])
        for key, graph_id, nbytes in holdings["values"]:
            self._values.setdefault(key, {})[ws] = Value(graph_id, nbytes, users.get(key))
        for key, graph_id, run_id, seconds, has_ended in holdings["attempts"]:
            orphan = Orphan(key, ws, graph_id, run_id, self._clock() - seconds, has_ended)
            self._orphans.setdefault(key, {})[ws] = orphan
        if keys := {each[0] for each in (*holdings["values"], *holdings["attempts"])}:
            self._brought[ws] = keys
        self._unanswered.add(ws)

    def worker_left(self, ws: WorkerState) -> None:
        self._unanswered.discard(ws)
        for key in list(self._brought.get(ws, ())):
            self._remove(key, ws)

    def tick(self) -> None:
        self._named = {label: rank for label, rank in self._named.items() if _is_due(rank)}
        for ts in [ts for ts, rank in self._awaited.items() if not _is_due(rank)]:
            self._stop_awaiting(ts)
        for orphan in self.orphans():
            if orphan.ts and orphan.ts.state not in ("waiting", "no-worker"):
                self.release(orphan.key, orphan.ws)
        for ws in self._unanswered - {orphan.ws for orphan in self.orphans() if orphan.is_due}:
            self._unanswered.remove(ws)
            self._scheduler.worker_send(ws.address, {"op": wire.CAUGHT_UP})

    # A task claims them

    def take_values(self, ts: TaskState, graph_id: str | None) -> dict[WorkerState, Value]:
        """Those with this graph_id, or else with any one that fits."""
        found = self._values.get(ts.key, {})
        graph_id = graph_id or next(
            (v.graph_id for v in found.values() if self._graph_ids.fits(ts, v.graph_id)), None
        )
        taken = {
            ws: value for ws, value in found.items() if graph_id and value.graph_id == graph_id
        }
        for ws in taken:
            self._remove(ts.key, ws)
        return taken

    def orphan_of(self, ts: TaskState) -> Orphan | None:
        """The one that has got furthest."""
        if ts.key not in self._orphans:
            return None
        found = self._orphans[ts.key].values()
        fitting = [orphan for orphan in found if self._graph_ids.fits(ts, orphan.graph_id)]
        return min(fitting, key=lambda o: (not o.has_ended, o.started_at), default=None)

    def pin(self, ts: TaskState, orphan: Orphan) -> None:
        assert orphan.graph_id is not None
        self._graph_ids.give([ts], orphan.graph_id)
        orphan.ts, self._placement.pinned[ts] = ts, orphan.ws

    def awaits(self, ts: TaskState) -> bool:
        if rank := self._named and self._named.get(label_of(ts.key)):
            self._awaited[ts], self._placement.pinned[ts] = rank, None
        return bool(rank)

    def adopt(self, ts: TaskState, ws: WorkerState) -> Orphan | None:
        """The task is being sent to this worker."""
        if not self._brought:
            return None
        orphan = self._orphans.get(ts.key, {}).get(ws)
        adopted = orphan if orphan and orphan.ts is ts else None
        if adopted:
            self._remove(ts.key, ws)
            self.ran_on += not adopted.has_ended
        self.make_way(ts.key)
        return adopted

    def make_way(self, key: Key, *, is_replaced_on: WorkerState | None = None) -> None:
        if self._brought:
            if is_replaced_on and is_replaced_on in self._values.get(key, ()):
                self._remove(key, is_replaced_on)
            for ws in {*self._values.get(key, ()), *self._orphans.get(key, ())}:
                self.release(key, ws)

    def forget(self, ts: TaskState) -> None:
        self._placement.pinned.pop(ts, None)
        self._awaited.pop(ts, None)

    # None does

    def release(self, key: Key, ws: WorkerState) -> None:
        orphan = self._remove(key, ws)
        release = {"op": "free-keys", "keys": [key], "stimulus_id": "unclaimed"}
        self._scheduler.worker_send(ws.address, release)
        if orphan and not orphan.has_ended:
            self._abandoned.was_orphaned(key, ws, orphan.run_id, orphan.started_at)

    def release_values(self) -> None:
        for key in self._values.keys() - self._orphans.keys():
            self.make_way(key)

    def _remove(self, key: Key, ws: WorkerState) -> Orphan | None:
        orphan = self._orphans.get(key, {}).get(ws)
        for table in (self._values, self._orphans):
            if ws in (found := table.get(key, {})):
                del found[ws]
                if not found:
                    del table[key]
        self._brought.get(ws, set()).discard(key)
        if not self._brought.get(ws):
            self._brought.pop(ws, None)
        if orphan and orphan.ts:
            self._placement.pinned.pop(orphan.ts, None)
        return orphan

    def _stop_awaiting(self, ts: TaskState) -> None:
        del self._awaited[ts]
        if ts in self._placement.pinned and self._placement.pinned[ts] is None:
            del self._placement.pinned[ts]
            self._placement.place_again(ts)


def _is_due(rank: Rank) -> bool:
    return bool(rank.brings) and not rank.gone
