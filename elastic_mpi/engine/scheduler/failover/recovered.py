"""Has what workers have brought from the last coordinator, until a task claims it or none can.

It may be of an earlier task with the same key. So whenever a key gets a value or an attempt in any
other way, what is left under that key goes first.
"""

from __future__ import annotations

from itertools import chain

from dask.typing import Key

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.supervision.excerpts import label_of
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import (
    Assignment,
    Hold,
    Orphan,
    RecoveredValue,
    Stage,
    TaskRecord,
    WorkerRecord,
)


class RecoveredWork:
    def __init__(self, state: PoolState, killer: AttemptKiller) -> None:
        self._state = state
        self._killer = killer
        self._bringers: dict[Key, dict[WorkerRecord, None]] = {}
        self._orphans: dict[Orphan, None] = {}
        self._not_caught_up: set[WorkerRecord] = set()
        # A task that holds the GIL keeps its worker from coming, but its rank has named it.
        self._named_by: dict[str, Rank] = {}
        self.ran_on = 0
        state.events.worker_rejoined.subscribe(self._on_worker_rejoined)
        state.events.worker_leaving.subscribe(self._on_worker_leaving)
        state.events.task_assigned.subscribe(self._on_task_assigned)

    @property
    def has_any(self) -> bool:
        return bool(self._bringers or self._named_by)

    def orphans(self) -> list[Orphan]:
        return list(self._orphans)

    def has_a_value(self, key: Key) -> bool:
        return any(key in worker.recovered_values for worker in self._bringers.get(key, ()))

    # Workers come and go

    def on_rank_joined(self, rank: Rank) -> None:
        self._named_by.update(dict.fromkeys(rank.brings, rank))

    def _on_worker_rejoined(self, worker: WorkerRecord, holdings: wire.Holdings) -> None:
        users = dict(holdings["used"])
        now = self._state.clock()
        for key, graph_id, nbytes in holdings["values"]:
            worker.recovered_values[key] = RecoveredValue(graph_id, nbytes, users.get(key))
        for key, graph_id, run_id, seconds, has_ended in holdings["attempts"]:
            worker.orphans[key] = Orphan(key, worker, graph_id, run_id, now - seconds, has_ended)
        for key in chain(worker.recovered_values, worker.orphans):
            self._bringers.setdefault(key, {})[worker] = None
        self._orphans |= dict.fromkeys(worker.orphans.values())
        self._not_caught_up.add(worker)

    def _on_worker_leaving(self, worker: WorkerRecord, _was_expected: bool) -> None:
        self._not_caught_up.discard(worker)
        for key in worker.recovered_values.keys() | worker.orphans.keys():
            self._remove(key, worker)

    def tick(self) -> None:
        self._named_by = {label: rank for label, rank in self._named_by.items() if _is_due(rank)}
        for task in self._state.tasks.held(Hold.ITS_WORKER):
            if not (task.awaited_rank and _is_due(task.awaited_rank)):
                self._stop_awaiting(task)
        for orphan in self.orphans():
            if orphan.claimed_by and orphan.claimed_by.ts.state not in ("waiting", "no-worker"):
                self.release(orphan.key, orphan.worker)
        for worker in list(self._not_caught_up):
            if not any(map(_awaits_its_turn, worker.orphans.values())):
                self._not_caught_up.remove(worker)
                self._state.scheduler.worker_send(worker.address, {"op": wire.CAUGHT_UP})

    # A task claims them

    def take_values(
        self, task: TaskRecord, graph_id: str | None
    ) -> dict[WorkerRecord, RecoveredValue]:
        """Take a task's values with this graph id, or else with any one that fits."""
        workers = self._bringers.get(task.key, ())
        found = {w: value for w in workers if (value := w.recovered_values.get(task.key))}
        fitting = (value.graph_id for value in found.values() if task.fits(value.graph_id))
        graph_id = graph_id or next(fitting, None)
        taken = {w: value for w, value in found.items() if graph_id and value.graph_id == graph_id}
        for worker in taken:
            self._remove(task.key, worker)
        return taken

    def best_orphan_for(self, task: TaskRecord) -> Orphan | None:
        """Return the attempt of this task that has got furthest."""
        found = filter(None, (w.orphans.get(task.key) for w in self._bringers.get(task.key, ())))
        fitting = [orphan for orphan in found if task.fits(orphan.graph_id)]
        return min(fitting, key=lambda each: (not each.has_ended, each.started_at), default=None)

    def attach(self, task: TaskRecord) -> None:
        """Have a task go on with its attempt, or wait for the worker whose rank has named it."""
        if orphan := self.best_orphan_for(task):
            assert orphan.graph_id is not None
            self._state.tasks.set_graph_id([task], orphan.graph_id)
            orphan.claimed_by = task
            task.orphan = orphan
            self._stop_awaiting(task)
        elif self._named_by and (rank := self._named_by.get(label_of(task.key))):
            task.awaited_rank = rank
            self._state.tasks.hold(task, Hold.ITS_WORKER)

    def detach(self, task: TaskRecord) -> None:
        task.orphan = None
        self._stop_awaiting(task)

    def _stop_awaiting(self, task: TaskRecord) -> None:
        task.awaited_rank = None
        self._state.tasks.unhold(task, Hold.ITS_WORKER)

    def _on_task_assigned(self, assignment: Assignment) -> None:
        task = assignment.task
        if orphan := task.orphan:
            self._remove(task.key, orphan.worker)
            self.ran_on += not orphan.has_ended
        self.release_all(task.key)

    def on_holder_added(self, task: TaskRecord, worker: WorkerRecord) -> None:
        if task.key in self._bringers:
            if task.key in worker.recovered_values:  # The new value has replaced it there.
                self._remove(task.key, worker)
            self.release_all(task.key)

    # No task does

    def release(self, key: Key, worker: WorkerRecord) -> None:
        orphan = self._remove(key, worker)
        self._state.free_keys(worker, [key], "unclaimed")
        if orphan and not orphan.has_ended:
            self._state.abandoned.add(key, None, worker, orphan.run_id, orphan.started_at)
            self._killer.end_if_wanted_again(key, orphan.run_id)

    def release_all(self, key: Key) -> None:
        for worker in list(self._bringers.get(key, ())):
            self.release(key, worker)

    def release_values(self) -> None:
        for key, workers in list(self._bringers.items()):
            if not any(key in worker.orphans for worker in workers):
                self.release_all(key)

    def _remove(self, key: Key, worker: WorkerRecord) -> Orphan | None:
        worker.recovered_values.pop(key, None)
        orphan = worker.orphans.pop(key, None)
        workers = self._bringers.get(key, {})
        workers.pop(worker, None)
        if not workers:
            self._bringers.pop(key, None)
        if orphan:
            del self._orphans[orphan]
            if orphan.claimed_by and orphan.claimed_by.orphan is orphan:
                orphan.claimed_by.orphan = None
        return orphan


def _is_due(rank: Rank) -> bool:
    return bool(rank.brings) and not rank.gone


def _awaits_its_turn(orphan: Orphan) -> bool:
    """Return whether an attempt runs and is yet to be claimed or sent. Its calls wait so long."""
    lacks_inputs = orphan.claimed_by is not None and orphan.claimed_by.stage is Stage.BLOCKED
    return not (orphan.has_ended or lacks_inputs)
