"""Gives a task what it had under the last coordinator: its value, its attempt, or its error."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork, Value
from elastic_mpi.engine.scheduler.failover.replays import ClientReplay, Replays
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.irreplaceable import Irreplaceable
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.resume.index import CopyIndex, graph_id_on
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.resume.reuse import Reuse
from elastic_mpi.engine.scheduler.shuffle.files import FileShuffles
from elastic_mpi.engine.scheduler.shuffle.p2p import barrier_behind, is_barrier
from elastic_mpi.engine.scheduler.state.assignments import Assignments
from elastic_mpi.engine.scheduler.state.errors import as_message, blame
from elastic_mpi.engine.scheduler.state.graph_ids import GraphIds
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.results.copies import Copy

STIMULUS = "takeover"
_UNFINISHED = ("waiting", "no-worker", "queued", "processing")


class Reconciler:
    def __init__(
        self,
        scheduler: Scheduler,
        graph_ids: GraphIds,
        heritage: CopyIndex,
        survivors: RecoveredWork,
        replays: Replays,
        resume: Retention,
        reuse: Reuse,
        results: ResultTracker,
        checkpoints: Checkpoints,
        shuffles: FileShuffles,
        irreplaceable: Irreplaceable,
        assignments: Assignments,
        endings: AttemptKiller,
        checksums: Checksums,
    ) -> None:
        self._scheduler, self._graph_ids, self._heritage = scheduler, graph_ids, heritage
        self._survivors, self._replays = survivors, replays
        self._resume, self._reuse, self._results = resume, reuse, results
        self._checkpoints, self._shuffles = checkpoints, shuffles
        self._assignments, self._endings = assignments, endings
        self._irreplaceable, self._checksums = irreplaceable, checksums
        self._values_only = False
        self._unkept: list[TaskState] = []  # whose lineage is yet to be traced
        self.results = 0

    def start(self, returns: dict[str, ClientReplay]) -> None:
        """Their tasks, or a part of them, have just been unparked."""
        scheduler = self._scheduler
        tasks = [ts for back in returns.values() for ts in back.tasks if ts.state == "released"]
        for ts in filter(is_barrier, tasks):
            self._shuffles.inherit(ts, self._heritage.take(ts, "shards"))
        for ts in tasks if self._heritage else ():
            for record in self._heritage.take(ts, CHECKSUM)[:1]:
                self._checksums.inherit(ts, record)
        # Values first, as an error spreads to every dependent that has none.
        self._values_only = True
        self._run(ts for ts in tasks if ts.who_wants and self._may_have_a_value(ts))
        self._values_only = False
        for client, back in returns.items():
            self._fail_again(back)
            self._catch_up(back.shared)
            wanted = [ts for ts in back.tasks if ts.who_wants and ts.state == "released"]
            self._reuse.client_returned(client, wanted)
        self._run(ts for ts in tasks if ts.who_wants or _has_waiters(ts))
        self.trace_lineage()
        for barrier in self._shuffles.unfinished.intersection(tasks):
            self._irreplaceable.hold_for(barrier, self._copy_of)
        for client, back in returns.items():
            finished = list(filter(None, map(scheduler.tasks.get, back.finished)))
            self._checksums.were_fetched(finished)  # for all that is known here
            for ts in finished:
                if ts.state in _UNFINISHED:
                    scheduler.client_send(client, {"op": "lost-data", "key": ts.key})
            if client not in self._replays.returns:
                scheduler.client_send(client, {"op": wire.CAUGHT_UP})

    def trace_lineage(self) -> None:
        """Not in the middle of Dask's transitions, which may yet claim the same copies."""
        unkept, self._unkept = self._unkept, []
        live = (ts for ts in unkept if ts.state == "memory" and not self._results.has_copy(ts))
        self._results.trace_lineage(live, self._copy_of)

    def _copy_of(self, ts: TaskState) -> Copy | None:
        for copy in self._heritage.take(ts, "result")[:1] if self._can_be_carried(ts) else ():
            self._graph_ids.give([ts], graph_id_on(copy))
            self._replays.placeholders.discard(ts)
            return copy
        return None

    def worker_came_late(self, ws: WorkerState, holdings: wire.Holdings) -> None:
        """Some of its keys may be those of tasks that have gone on without it."""
        keys = dict.fromkeys(each[0] for each in (*holdings["attempts"], *holdings["values"]))
        values = {key: graph_id for key, graph_id, _ in holdings["values"]}
        for ts in filter(None, map(self._scheduler.tasks.get, keys)):
            orphan = self._survivors.orphan_of(ts)
            fits = orphan or self._graph_ids.fits(ts, values.get(ts.key))
            if ts.state == "memory" and ts.run_id is None and (graph_id := self._graph_ids.of(ts)):
                for holder in self._survivors.take_values(ts, graph_id):
                    self._scheduler.add_replica(ts, holder)
            if ts.state in _UNFINISHED and fits and self._can_be_carried(ts):
                self._restart(ts, orphan.started_at if orphan and not orphan.has_ended else None)
            elif ts.state != "released" and self._survivors.has(ts.key, ws):
                self._survivors.release(ts.key, ws)
        self.trace_lineage()

    def instead_of_running(self, ts: TaskState) -> tuple[Any, ...] | None:
        """Dask's transition for a released task that is needed, or None to let it run."""
        if ts in self._replays.parked:
            return {}, {}, {}
        if (self._heritage or self._survivors) and self._can_be_carried(ts):
            if carried := self._carry_value(ts):
                return carried
            if not self._values_only and ts.run_spec:
                self._carry_attempt(ts)
        if self._values_only:
            return {}, {}, {}
        if ts in self._replays.placeholders:
            text = (
                f"The value of {ts.key!r} was lost in a change of coordinator: no worker has it, "
                "and the state folder has no copy. Submit or scatter it again."
            )
            blame(ts, as_message(ElasticMPIError(text)))
            return {ts.key: "erred"}, {}, {}
        return None

    def _may_have_a_value(self, ts: TaskState) -> bool:
        return self._survivors.has_a_value(ts.key) or self._heritage.has(ts, "result")

    def _can_be_carried(self, ts: TaskState) -> bool:
        """What Dask's own P2P had done went with its scheduler."""
        barrier = barrier_behind(ts)
        return not ts.actor and (barrier is None or self._shuffles.was_inherited(barrier))

    def _carry_value(self, ts: TaskState) -> tuple[Any, ...] | None:
        copy = self._copy_of(ts)
        if copy is None and ts.run_spec and self._survivors.orphan_of(ts):
            return None  # its outcome says more than its value does
        values = self._survivors.take_values(ts, graph_id_on(copy) if copy else None)
        if not (copy or values):
            return None
        on_disk = [Value(graph_id_on(copy), copy.label.meta["n"])] if copy else []
        graph_id, nbytes, _ = next(chain(on_disk, values.values()))
        self._graph_ids.give([ts], str(graph_id))
        self._replays.placeholders.discard(ts)
        self._survivors.forget(ts)
        self.results += 1
        self._unkept += [] if copy else [ts]
        for ws, value in values.items():
            if value.user and (user := self._scheduler.tasks.get(value.user)):
                self._results.was_used(ts, user, ws)
        return self._results.carry_over(ts, copy, list(values), nbytes)

    def _carry_attempt(self, ts: TaskState) -> None:
        for copy in self._heritage.take(ts, "checkpoint")[:1]:
            self._graph_ids.give([ts], graph_id_on(copy))
            self._checkpoints.inherit(ts, copy, self._resume.origins.on_label(ts, copy.label))
        if orphan := self._survivors.orphan_of(ts):
            self._survivors.pin(ts, orphan)
        else:
            self._survivors.awaits(ts)

    def _catch_up(self, keys: Iterable[Key]) -> None:
        """Tasks that began from nothing, before the client came that had got further with them."""
        for ts in filter(None, map(self._scheduler.tasks.get, keys)):
            is_on_disk = any(self._heritage.has(ts, kind) for kind in ("result", "checkpoint"))
            if ts.state in _UNFINISHED and is_on_disk and self._can_be_carried(ts):
                self._restart(ts, None)

    def _restart(self, ts: TaskState, running_since: float | None) -> None:
        """Through "released", where it finds what the worker has brought."""
        rival = self._assignments.by_key.get(ts.key)
        if rival and running_since and rival.started_at and rival.started_at < running_since:
            return self._survivors.make_way(ts.key)
        self._scheduler.transitions({ts.key: "released"}, STIMULUS)
        if rival and not self._assignments.running_on(rival.ws):
            self._endings.end(rival.id, is_urgent=False)

    def _fail_again(self, back: ClientReplay) -> None:
        tasks, errors = self._scheduler.tasks, list(back.errors)
        for key in back.finished:
            if key in tasks and tasks[key].actor:
                text = f"The actor {key!r} was lost, as actors do not outlive their coordinator."
                errors.append((key, as_message(ElasticMPIError(f"{text} Make it again."))))
        failed: dict[Key, Any] = {}
        for key, error in errors:
            if key in tasks and tasks[key].state == "released":
                blame(tasks[key], error)
                failed[key] = "erred"
        self._scheduler.transitions(failed, STIMULUS)

    def _run(self, tasks: Iterable[TaskState]) -> None:
        released = [ts for ts in tasks if ts.state == "released"]
        for ts in released:
            ts.priority = ts.priority or (0, 0, 0)
        released.sort(key=operator.attrgetter("priority"), reverse=True)
        self._scheduler.transitions({ts.key: "waiting" for ts in released}, STIMULUS)


def _has_waiters(ts: TaskState) -> bool:
    return any(dts.state == "waiting" for dts in ts.dependents)
