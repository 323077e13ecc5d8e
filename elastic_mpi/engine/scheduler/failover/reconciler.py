"""Gives a task what it had under the last coordinator: its value, its attempt, or its error."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.failover.replays import ClientReplay, Replays
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.results.adoption import Transition
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.resume.index import graph_id_on
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM
from elastic_mpi.engine.scheduler.shuffle.files import FileShuffles
from elastic_mpi.engine.scheduler.state.barriers import barrier_behind, is_barrier
from elastic_mpi.engine.scheduler.state.errors import as_message, set_error
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Hold, TaskRecord, WorkerRecord
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.results.copies import Copy

STIMULUS = "takeover"


class Reconciler:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        results: Results,
        shuffles: FileShuffles,
        killer: AttemptKiller,
        replays: Replays,
        recovered: RecoveredWork,
    ) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._tasks = state.tasks
        self._index = resume.index
        self._reuse = resume.reuse
        self._results = results
        self._shuffles = shuffles
        self._killer = killer
        self._replays = replays
        self._recovered = recovered
        self._wants_values_only = False
        self._untraced: list[TaskRecord] = []  # They have come without a copy.
        self.carried_results = 0
        state.events.worker_rejoined.subscribe(self._on_worker_rejoined)

    def start(self, replays: dict[str, ClientReplay]) -> None:
        """Reconcile the tasks of these clients, whose hold has just been lifted."""
        everything = chain.from_iterable(replay.tasks for replay in replays.values())
        tasks = [task for task in everything if task.ts.state == "released"]
        barriers = [task for task in tasks if is_barrier(task.ts)]
        for barrier in barriers:
            self._shuffles.inherit(barrier, self._index.claim(barrier, "shards"))
        for task in tasks if self._index.has_awaited else ():
            for copy in self._index.claim(task, CHECKSUM)[:1]:
                self._results.adoption.adopt(task, copy)

        # Values come first, as an error spreads to every dependent that has none.
        self._wants_values_only = True
        self._run(task for task in tasks if task.ts.who_wants and self._may_have_a_value(task))
        self._wants_values_only = False
        for client, replay in replays.items():
            self._fail_again(replay)
            self._catch_up(replay.shared)
            wanted = [t for t in replay.tasks if t.ts.who_wants and t.ts.state == "released"]
            self._reuse.on_client_returned(client, wanted)
        self._run(task for task in tasks if task.ts.who_wants or _has_waiters(task.ts))
        self.trace_lineage()
        for barrier in filter(self._shuffles.is_under_way, barriers):
            self._shuffles.hold_inputs(barrier, self._claim_copy)
        for client, replay in replays.items():
            self._tell_client(client, replay)

    def trace_lineage(self) -> None:
        """Link carried values to their inputs' copies. Dask must not be in a transition."""
        live = [task for task in self._untraced if task.ts.state == "memory" and not task.copy]
        self._untraced = []
        self._results.adoption.trace_lineage(live, self._claim_copy)

    def instead_of_running(self, task: TaskRecord) -> Transition | None:
        """Return Dask's transition for a released task that is needed, or None to let it run."""
        if task.holds and Hold.REPLAY in task.holds:
            return {}, {}, {}
        if (self._index.has_awaited or self._recovered.has_any) and self._can_be_carried(task):
            if transition := self._carry_value(task):
                return transition
            if not self._wants_values_only and task.ts.run_spec:
                self._carry_attempt(task)
        if self._wants_values_only:
            return {}, {}, {}
        if self._replays.is_placeholder(task):
            text = (
                f"The value of {task.key!r} was lost in a change of coordinator: no worker has it, "
                "and the state folder has no copy. Submit or scatter it again."
            )
            set_error(task.ts, as_message(ElasticMPIError(text)))
            return {task.key: "erred"}, {}, {}
        return None

    def _tell_client(self, client: str, replay: ClientReplay) -> None:
        finished = self._tasks.find(replay.finished)
        self._results.checksums.mark_fetched(finished)  # The client may have had any of them.
        for task in finished:
            if task.is_unfinished:
                self._scheduler.client_send(client, {"op": "lost-data", "key": task.key})
        if client not in self._replays.by_client:
            self._scheduler.client_send(client, {"op": wire.CAUGHT_UP})

    def _on_worker_rejoined(self, worker: WorkerRecord, _: wire.Holdings) -> None:
        """Reconcile the tasks that have gone on without a worker which comes late."""
        for task in self._tasks.find(worker.orphans | worker.recovered_values):
            ts = task.ts
            orphan = self._recovered.best_orphan_for(task)
            value = worker.recovered_values.get(task.key)
            fits = orphan or (value and task.fits(value.graph_id))
            if ts.state == "memory" and ts.run_id is None and task.graph_id:
                for holder in self._recovered.take_values(task, task.graph_id):
                    self._scheduler.add_replica(ts, holder.ws)
            if task.is_unfinished and fits and self._can_be_carried(task):
                self._restart(task, orphan.started_at if orphan and not orphan.has_ended else None)
            elif ts.state != "released" and worker.has_brought(task.key):
                self._recovered.release(task.key, worker)
        self.trace_lineage()

    def _may_have_a_value(self, task: TaskRecord) -> bool:
        return self._recovered.has_a_value(task.key) or bool(self._index.awaited_by(task, "result"))

    def _can_be_carried(self, task: TaskRecord) -> bool:
        # What Dask's own P2P had done went with its scheduler.
        barrier = barrier_behind(task.ts)
        is_p2p = barrier is not None and not self._shuffles.was_inherited(self._tasks[barrier])
        return not (task.ts.actor or is_p2p)

    def _claim_copy(self, task: TaskRecord) -> Copy | None:
        copies = self._index.claim(task, "result") if self._can_be_carried(task) else []
        if not copies:
            return None
        self._tasks.set_graph_id([task], graph_id_on(copies[0]))
        self._replays.fill_placeholder(task)
        return copies[0]

    def _carry_value(self, task: TaskRecord) -> Transition | None:
        copy = self._claim_copy(task)
        if copy is None and task.ts.run_spec and self._recovered.best_orphan_for(task):
            return None  # The attempt's outcome says more than its value does.
        values = self._recovered.take_values(task, task.graph_id if copy else None)
        nbytes = 0
        if copy is None:
            if not values:
                return None
            graph_id, nbytes, _ = next(iter(values.values()))
            self._tasks.set_graph_id([task], str(graph_id))
            self._replays.fill_placeholder(task)
            self._untraced.append(task)
        self._recovered.detach(task)
        self.carried_results += 1
        for worker, value in values.items():
            if value.user and (user := self._tasks.get(value.user)):
                self._results.used_inputs.note(task, user, worker)
        return self._results.adoption.finish_without_running(task, copy, list(values), nbytes)

    def _carry_attempt(self, task: TaskRecord) -> None:
        for copy in self._index.claim(task, "checkpoint")[:1]:
            self._tasks.set_graph_id([task], graph_id_on(copy))
            self._results.adoption.adopt(task, copy)
        self._recovered.attach(task)

    def _catch_up(self, keys: Iterable[Key]) -> None:
        """Restart tasks that began from nothing, before the client came that had got further."""
        for task in self._tasks.find(keys):
            is_on_disk = any(
                self._index.awaited_by(task, kind) for kind in ("result", "checkpoint")
            )
            if task.is_unfinished and is_on_disk and self._can_be_carried(task):
                self._restart(task, None)

    def _restart(self, task: TaskRecord, running_since: float | None) -> None:
        """Send a task through "released", where it finds what the last coordinator has left."""
        rival = task.assignment
        if rival and running_since and rival.started_at and rival.started_at < running_since:
            self._recovered.release_all(task.key)
            return
        self._scheduler.transitions({task.key: "released"}, STIMULUS)
        if rival and not self._state.assignments.running_on(rival.worker):
            self._killer.end(rival.run_id, is_urgent=False)

    def _fail_again(self, replay: ClientReplay) -> None:
        errors = list(replay.errors)
        for task in self._tasks.find(replay.finished):
            if task.ts.actor:
                text = (
                    f"The actor {task.key!r} was lost, as actors do not outlive their coordinator. "
                    "Make it again."
                )
                errors.append((task.key, as_message(ElasticMPIError(text))))
        failed: dict[Key, Any] = {}
        for key, error in errors:
            ts = self._scheduler.tasks.get(key)
            if ts and ts.state == "released":
                set_error(ts, error)
                failed[key] = "erred"
        self._scheduler.transitions(failed, STIMULUS)

    def _run(self, tasks: Iterable[TaskRecord]) -> None:
        released = [task.ts for task in tasks if task.ts.state == "released"]
        for ts in released:
            ts.priority = ts.priority or (0, 0, 0)
        released.sort(key=operator.attrgetter("priority"), reverse=True)
        self._scheduler.transitions({ts.key: "waiting" for ts in released}, STIMULUS)


def _has_waiters(ts: TaskState) -> bool:
    return any(dts.state == "waiting" for dts in ts.dependents)
