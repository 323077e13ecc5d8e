"""Tells the ledger how Dask finishes, spreads, loses and releases results, and does as it says."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.core.results.cost import RecomputeCost
from elastic_mpi.core.results.ledger import Ledger
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.checksums import Checksums
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.loss_reports import report_of_loss
from elastic_mpi.engine.scheduler.results.mirrors import Mirrors
from elastic_mpi.engine.scheduler.results.receiver import CopyReceiver
from elastic_mpi.engine.scheduler.resume.offers import Match
from elastic_mpi.engine.scheduler.resume.origins import CHECKSUM, Origin
from elastic_mpi.engine.scheduler.resume.retention import Retention
from elastic_mpi.engine.scheduler.shuffle.p2p import can_keep
from elastic_mpi.engine.scheduler.state.holders import Holders
from elastic_mpi.engine.wire import TaskReport
from elastic_mpi.store.results.copies import Copy, CopyStore

USERS_SAMPLED = 8
FLUSH_TIMEOUT = 1.0


class ResultTracker:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger[TaskState],
        holders: Holders,
        store: CopyStore,
        resume: Retention,
        keeper: Keeper,
        intake: CopyReceiver,
        mirrors: Mirrors,
        copier: Copier,
        checksums: Checksums,
        checkpoints: Checkpoints,
    ) -> None:
        self._scheduler, self._ledger, self._store = scheduler, ledger, store
        self._resume, self._keeper, self._intake = resume, keeper, intake
        self._holders, self._mirrors, self._copier = holders, mirrors, copier
        self._checksums, self._checkpoints = checksums, checkpoints
        # Inputs that their last user may have changed in place, with that task and its worker.
        self._used: dict[TaskState, tuple[TaskState, WorkerState]] = {}
        self.reused = 0
        store.on_lost = self._copy_lost

    # A task runs

    def will_run(self, ts: TaskState) -> None:
        """Before Dask looks at its inputs, put back those that it has released and we have not."""
        if ts.has_lost_dependencies:  # Dask forgets it instead
            return
        released = [dts for dts in ts.dependencies if dts.state == "released"]
        restore, dropped = self._ledger.will_run(ts, released)
        self._keeper.drop(dropped)
        for dts in restore:
            self.restore(dts)

    def restore(self, ts: TaskState) -> None:
        """Put a released result back in Dask's memory, from its copy."""
        ts.state = "memory"
        self._keeper.take_over(ts)

    def stakes(self, ts: TaskState) -> RecomputeCost | None:
        """What its worker needs to know to tell whether a result is worth a copy."""
        if not self._keeper.enabled or not can_keep(ts):
            return None
        stakes = self._ledger.stakes(_inputs(ts), wanted=self._must_be_kept(ts))
        return stakes._replace(of_users=_work_of_users(ts)) if len(ts.dependents) > 1 else stakes

    def needs_checksum(self, ts: TaskState) -> bool:
        has_users = len(ts.dependents) > 1 or bool(ts.who_wants) or ts in self._checksums
        return self._keeper.enabled and has_users

    def local_paths_of(self, results: Collection[TaskState]) -> list[bytes]:
        paths = self._intake.local_paths
        return list({paths[ts] for ts in results if ts in paths}) if paths else []

    @property
    def room(self) -> int:
        return self._keeper.room

    def began(self, ts: TaskState) -> None:
        if ts.dependencies:
            self._ledger.began(ts, ts.dependencies)
        for dts in ts.dependencies:
            if ts.processing_on and len(dts.waiters or ()) == 1:
                self.was_used(dts, ts, ts.processing_on)

    def was_used(self, ts: TaskState, user: TaskState, ws: WorkerState) -> None:
        self._used[ts] = user, ws

    def discard_used_inputs(self, ts: TaskState) -> list[TaskState]:
        """Drop the replicas that its last attempt has had. Return the inputs that have no other."""
        only_ones = []
        for dts in ts.dependencies if self._used else ():
            user, ws = self._used.get(dts, (None, None))
            if user is not ts or ws is None or ws not in (dts.who_has or ()):
                continue
            if any(other.processing_on is ws for other in dts.waiters or () if other is not ts):
                continue  # It is shared now, so a task that changes it has no defined outcome.
            if dts.who_has == {ws} and not self.has_copy(dts):
                if not (dts.actor or dts in self._intake.refused):
                    only_ones.append(dts)
                continue
            del self._used[dts]
            order = {"op": "free-keys", "keys": [dts.key], "stimulus_id": "used"}
            self._scheduler.worker_send(ws.address, order)
            self._scheduler.remove_replica(dts, ws)
        return only_ones

    def stopped(self, ts: TaskState) -> None:
        self._ledger.stopped(ts)

    def is_repeat(self, ts: TaskState) -> bool:
        return self._ledger.is_repeat(ts)

    def finished(
        self,
        ts: TaskState,
        ws: WorkerState,
        origin: Origin | None,
        nbytes: int,
        seconds: float,
        notes: TaskReport,
    ) -> None:
        """Call this before Dask hears of the result, and so before any dependent is sent."""
        shards = notes.get("shards", False)  # it says where they are, which no other run can use
        origins = self._resume.origins
        origin = origins.after_running(ts, origin, ws, self._holders.group_of(ws), notes)
        # What an earlier run has computed from another value must not be reused.
        origins.set(ts, None if shards or self._checksums.has_varied(ts) else origin)
        ts.set_nbytes(nbytes)
        self._checksums.note(ts, notes.get("checksum"))
        size, keepable = max(nbytes, notes.get("size", 0)), shards or can_keep(ts)
        self._keeper.drop(self._ledger.finished(ts, _inputs(ts), seconds, size, keepable=keepable))
        is_settled = not keepable or (notes and self._intake.take(ts, ws, notes))
        self._checksums.store(ts)
        if is_settled:
            return
        if self._holders.has_rank(ws) and "executor" not in (ts.annotations or ()):
            is_worth = "copy" in notes or "unsaved" in notes  # its worker has judged
        else:
            is_worth = self._ledger.is_worth_a_copy(ts) or len(ts.dependents) > 1
        if is_worth or self._must_be_kept(ts):
            self._copier.protect(ts, ws, blind="unwritten" in notes)

    def inherit(self, ts: TaskState, match: Match) -> tuple[Any, ...]:
        """Dask's transition to memory, for a released task whose result an earlier run has left."""
        self._keeper.drop(self._ledger.forgotten(ts))
        self._resume.take(match.copy, ts)
        self._resume.origins.set(ts, match.origin)
        self._checksums.note(ts, match.copy.label.meta.get(CHECKSUM))
        self.reused += 1
        ts.set_nbytes(match.copy.label.meta["n"])
        self._ledger.inherited(ts, ts.nbytes)
        self._keeper.adopt(ts, match.copy)
        self._checksums.store(ts)
        return self._put_in_memory(ts, [])

    def carry_over(
        self, ts: TaskState, copy: Copy | None, holders: list[WorkerState], nbytes: int
    ) -> tuple[Any, ...]:
        """Likewise, for one that had finished under the last coordinator."""
        self._keeper.drop(self._ledger.forgotten(ts))
        self._enter(ts, copy, nbytes)
        transition = self._put_in_memory(ts, holders)
        if not copy:
            self._copier.protect(ts, holders[0])
        return transition

    def trace_lineage(
        self, unkept: Iterable[TaskState], copy_of: Callable[[TaskState], Copy | None]
    ) -> None:
        """Have such results lean on the nearest copies again, as they did before."""
        ledger, entered = self._ledger, []
        for result in unkept:
            stack = [result]
            while stack:
                ts = stack[-1]
                inputs = (d for d in ts.dependencies if d.state == "released")
                if unknown := [dts for dts in inputs if not ledger.is_needed(dts)]:
                    for dts in unknown:
                        copy = copy_of(dts)
                        self._enter(dts, copy, copy.label.meta["n"] if copy else 0)
                        stack += [] if copy else [dts]
                    entered += unknown
                elif stack.pop().run_spec:
                    ledger.finished(ts, _inputs(ts), 0.0, ts.get_nbytes(), keepable=True)
        for ts in entered:
            self._keeper.drop(ledger.released(ts))

    def keep_released(self, ts: TaskState, copy: Copy) -> None:
        """For the caller to restore at once."""
        self._enter(ts, copy, copy.label.meta["n"])

    def _enter(self, ts: TaskState, copy: Copy | None, nbytes: int) -> None:
        ts.set_nbytes(nbytes)
        ts.type = "kept"
        if ts.run_spec:
            self._ledger.finished(ts, [], 0.0, nbytes, keepable=True)
        else:
            self._ledger.scattered(ts, nbytes)
        if copy:
            self._checksums.note(ts, copy.label.meta.get(CHECKSUM))
            self._resume.take(copy, ts)
            self._resume.origins.set(ts, self._resume.origins.on_label(ts, copy.label))
            self._keeper.adopt(ts, copy)

    def _put_in_memory(self, ts: TaskState, holders: list[WorkerState]) -> tuple[Any, ...]:
        if not holders:
            self._ledger.restored(ts)
        first, *others = holders or [self._keeper.stand_in]
        ts.waiters = {dts for dts in ts.dependents if dts.state == "waiting"}
        next_steps: dict[Key, Any] = {}
        to_clients: dict[str, Any] = {}
        self._scheduler._add_to_memory(ts, first, next_steps, to_clients, b"", "kept")
        for ws in others:
            self._scheduler.add_replica(ts, ws)
        for dts in ts.dependencies:
            if dts.state == "released":  # another task may just have asked for it to run
                next_steps.pop(dts.key, None)
        return next_steps, to_clients, {}

    # Its result is in memory

    def gained_holder(self, ts: TaskState, ws: WorkerState) -> None:
        if len(ts.who_has or ()) > 1:
            is_of_use = self._holders.has_rank(ws) and not self._intake.is_tied(ts)
            if is_of_use and (graph_id := self._resume.graph_ids.of(ts)):
                self._scheduler.worker_send(ws.address, wire.graph_id(ts.key, graph_id))
            self._keeper.hand_over(ts)
            self._mirrors.gained_holder(ts, ws)
            self._copier.plan_soon()

    def lose_holder(self, ts: TaskState, ws: WorkerState, remove: Callable[[], None]) -> None:
        """The keeper steps in before Dask's `remove`, so that the result always has a holder."""
        if stepping_in := ts.who_has == {ws} and ts in self._keeper.copies:
            self._keeper.take_over(ts)
        remove()
        self._mirrors.holders_changed(ts)
        if stepping_in:  # or a worker that waits for it would ask only a second later
            scheduler = self._scheduler
            for waiting in {dts.processing_on for dts in ts.waiters or ()}:
                if waiting and waiting.address in scheduler.stream_comms:
                    with contextlib.suppress(OSError):
                        scheduler.handle_request_refresh_who_has([ts.key], waiting.address, "kept")

    def left_memory(self, ts: TaskState) -> None:
        if ts.run_spec and (ts.waiters or ts.who_wants):
            self._keeper.delete(self._ledger.lost(ts))
        else:
            self._keeper.drop(self._ledger.released(ts))
        self._forget_value(ts)

    def forget(self, ts: TaskState) -> None:
        """Its copy too, even if something leans on it."""
        self._keeper.drop(self._ledger.forgotten(ts))
        self._forget_value(ts)

    def discard_copy(self, ts: TaskState) -> None:
        """It is about to be computed again, from the copies that it leans on."""
        self._keeper.delete(self._ledger.discard_copy(ts))

    def has_copy(self, ts: TaskState) -> bool:
        return ts in self._keeper.copies

    def is_being_saved(self, ts: TaskState) -> bool:
        return self._ledger.is_being_saved(ts) and not self._store.stalled

    async def flush(self, results: Iterable[TaskState]) -> None:
        """Wait a moment for their copies to reach the disk."""
        copies = filter(None, map(self._keeper.copies.get, results))
        if not self._store.broken and any(copy.entry is None for copy in copies):
            await self._store.flush_within(FLUSH_TIMEOUT)

    def is_settled(self, ts: TaskState) -> bool:
        """Whether a new coordinator could do without the graph that has made it."""
        if copy := self._keeper.copies.get(ts):
            return self._store.is_on_disk(copy)
        if ts.state == "released":
            return not (ts.who_wants or self._ledger.is_needed(ts))
        return ts.state == "forgotten"

    @property
    def depend_on_workers(self) -> bool:
        """Whether the last section would take results with it that a drain cannot save."""
        if not self._keeper.enabled:
            return bool(self._scheduler.tasks)
        return self._ledger.leaves_unkept or bool(self._intake.refused)

    def totals(self) -> dict[str, int]:
        return {
            "results": len(self._keeper.copies),
            "bytes": self._store.used,
            "limit": self._store.limit,
            "mirrored": self._ledger.mirrored,
            "reused": self.reused,
        }

    def advice(self) -> str | None:
        """What would help, if the run keeps repeating work."""
        if not self._ledger.repeats.are_alarming:
            return None
        if not self._keeper.enabled:
            return "Leave out --no-keep, so that results outlive their sections."
        if self._store.broken or self._store.stalled:
            return "Give --state-dir a folder that works, on a file system that all hosts share."
        if self._intake.refused:
            return "Have tasks return values that can be pickled and need nothing of their worker."
        return (
            "Raise --keep-limit, so that results and the shards of shuffles fit in the state "
            "folder, and do not use --shuffle p2p. Or add a section that is not preempted."
        )

    def _must_be_kept(self, ts: TaskState) -> bool:
        """A client or a checkpoint relies on it, or Dask will forget what it is computed from.

        A resumed script asks for each stage before it shows that the next makes this needless.
        """
        if ts.who_wants or ts in self._resume.scripts.asked_for or self._checksums.varies(ts):
            return True
        if self._checkpoints.saved and any(map(self._checkpoints.exists_for, ts.dependents)):
            return True
        return not all(
            dts.run_spec or dts.who_wants or self.has_copy(dts) for dts in ts.dependencies
        )

    def _forget_value(self, ts: TaskState) -> None:
        self._used.pop(ts, None)
        self._intake.forget(ts)
        self._mirrors.forget(ts)
        if not self.has_copy(ts):
            self._resume.origins.forget_value(ts)

    def _copy_lost(self, copy: Copy) -> None:
        if (ts := self._keeper.disown(copy)) is None:
            self._resume.withdraw(copy)
        elif ts not in self._keeper.stand_in.has_what:
            self._copier.protect(ts)
        elif ts.run_spec:
            self.recompute([ts])
        else:
            self._give_up_scattered(ts)

    def _give_up_scattered(self, ts: TaskState) -> None:
        scheduler, stimulus_id = self._scheduler, f"copy-lost-{time.time()}"
        report = report_of_loss(ts, "was in no worker, and its kept copy cannot be used")
        self._keeper.hand_over(ts)
        # Off their workers first: Dask miscounts a running task whose input it forgets.
        sent = [dts for dts in ts.waiters or () if dts.processing_on]
        scheduler.transitions({dts.key: "released" for dts in sent}, stimulus_id)
        scheduler.transitions({ts.key: "forgotten"}, stimulus_id)
        scheduler.report(report)
        scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)

    def recompute(self, results: list[TaskState]) -> None:
        stimulus_id = f"copy-lost-{time.time()}"
        for ts in results:
            self._keeper.hand_over(ts)  # Dask would write to it as to a worker
        self._scheduler.transitions({ts.key: "released" for ts in results}, stimulus_id)
        self._scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)


def _inputs(ts: TaskState) -> list[tuple[TaskState, int]]:
    return [(dts, len(dts.dependents)) for dts in ts.dependencies]


def _work_of_users(ts: TaskState) -> float:
    """Estimate their seconds. Dask seeds the parts of its collections, whose keys are tuples."""
    unknown = 0.0 if isinstance(ts.key, tuple) else math.inf
    sample = [dts.prefix.duration_average for dts in itertools.islice(ts.dependents, USERS_SAMPLED)]
    seconds = sum(unknown if each < 0 else each for each in sample)
    return seconds * len(ts.dependents) / len(sample)
