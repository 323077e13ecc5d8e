"""Carries out the ledger's plans for results that have no copy yet, and has their users wait."""

from __future__ import annotations

from collections.abc import Iterable

from elastic_mpi.core.results.cost import BIG, SMALL, timeout_for
from elastic_mpi.core.results.ledger import Save, Unkept, Way
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.results.deferred import DeferredCopies
from elastic_mpi.engine.scheduler.results.fetches import Fetches
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.mirrors import Mirrors
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import LEAVING, TaskRecord, Withhold, WorkerRecord

FULL = "full"  # This is the topic of a warning.


class Copier:
    def __init__(
        self,
        state: PoolState,
        keeper: Keeper,
        fetches: Fetches,
        mirrors: Mirrors,
        deferred: DeferredCopies,
    ) -> None:
        self._state = state
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._fetches = fetches
        self._mirrors = mirrors
        self._deferred = deferred
        # On each of these workers, the tasks that use that result wait for its copy.
        self._awaited_on: dict[TaskRecord, WorkerRecord] = {}
        self._will_plan = False
        self._is_full = False
        state.events.worker_withheld.subscribe(self._reconsider)
        state.events.worker_restored.subscribe(self._reconsider)

    def protect(
        self,
        task: TaskRecord,
        worker: WorkerRecord | None = None,
        *,
        cannot_write: bool = False,
        is_writing: bool = False,
    ) -> None:
        """Get a result a copy. Its users on this worker wait meanwhile, as they might change it."""
        if not self._keeper.enabled:
            return
        ts = task.ts
        holder = worker or self._any_holder(task)
        cannot_write = cannot_write or not (holder and holder.supervisor)
        peer_first = cannot_write and ts.get_nbytes() > BIG
        self._ledger.protect(task, peer_first=peer_first, has_room=is_writing)
        self._mirrors.on_holders_changed(task)
        # A small result that nothing waits for yet is not worth the two messages.
        may_be_used = ts.waiters or ts.get_nbytes() > SMALL or not ts.run_spec
        if worker and worker.supervisor and may_be_used and self._ledger.is_being_saved(task):
            self._awaited_on[task] = worker
            order = wire.saving(task.key, timeout_for(ts.nbytes))
            self._state.scheduler.worker_send(worker.address, order)
        self.plan_soon()

    def defer(self, task: TaskRecord, worker: WorkerRecord, seconds: float) -> None:
        """Get a result that took so many seconds a copy when its worker has time for that."""
        if self._keeper.enabled:
            self._ledger.protect(task, deferred=True)
            self._deferred.add(task, worker, seconds)

    def hurry(self, results: Iterable[TaskRecord]) -> None:
        for task in results:
            self._deferred.forget(task)
            self._ledger.hurry(task)
        self.plan_soon()

    def forget_value(self, task: TaskRecord) -> None:
        self._deferred.forget(task)
        self._mirrors.cancel(task)

    def tick(self) -> None:
        self._deferred.release_due(self._fetches.busy_workers)
        self.plan()

    def rescue(self, worker: WorkerRecord) -> bool:
        """Save all that would leave with a worker, and return whether that is done."""
        at_risk = self._leaving_with(worker)
        for task in sorted(at_risk, key=lambda task: (not task.ts.who_wants, task.ts.nbytes)):
            peer_first = task.ts.get_nbytes() > BIG and not worker.supervisor
            self._ledger.protect(task, peer_first=peer_first, only_rescue=True)
            self._ledger.hurry(task)
        return not any(map(self._ledger.is_being_saved, at_risk))

    def unsaved_on(self, worker: WorkerRecord) -> list[TaskRecord]:
        return [task for task in self._leaving_with(worker) if not task.copy]

    def plan_soon(self) -> None:
        """Plan in the next turn of the loop, since Dask may be in the middle of a transition."""
        if not self._will_plan and (self._ledger.has_plans or self._awaited_on):
            self._will_plan = True
            self._state.scheduler.loop.add_callback(self.plan)

    def plan(self) -> None:
        self._will_plan = False
        while plans := list(self._ledger.plan(self._state.clock(), self._keeper.room.bytes)):
            for plan in plans:
                self._carry_out(plan)
        for task in [task for task in self._awaited_on if not self._ledger.is_being_saved(task)]:
            worker = self._awaited_on.pop(task)
            if not worker.has_left:
                self._state.scheduler.worker_send(worker.address, wire.saving(task.key, 0))
        if not (self._ledger.leaves_unkept or self._keeper.count):
            self._is_full = False
            self._state.log.cleared(FULL)

    def _reconsider(self, worker: WorkerRecord, reason: Withhold) -> None:
        """Plan anew for the results of a worker that is about to leave, or no longer is."""
        if reason in LEAVING:
            for task in self._state.tasks.of(worker.ws.has_what):
                self._mirrors.on_holders_changed(task)
                self._ledger.try_again(task)

    def _leaving_with(self, worker: WorkerRecord) -> list[TaskRecord]:
        workers = self._state.workers
        return self._state.tasks.of(
            ts
            for ts in worker.ws.has_what
            if all(workers[ws].is_leaving for ws in ts.who_has or ())
        )

    def _any_holder(self, task: TaskRecord) -> WorkerRecord | None:
        ws = next(iter(task.ts.who_has or ()), None)
        return self._state.workers[ws] if ws else None

    def _carry_out(self, plan: Save[TaskRecord] | Unkept[TaskRecord]) -> None:
        if isinstance(plan, Unkept):
            if plan.too_large and self._keeper.enabled and not self._state.store.broken:
                self._warn_of_room()
            return
        task = plan.key
        maker = self._awaited_on.get(task)  # It may be writing the result already.
        source = maker if maker and task.ts in maker.ws.has_what else self._any_holder(task)
        if source is None:
            self._ledger.failed(plan, self._state.clock())
        elif plan.way is Way.DISK:
            self._fetches.start(plan, source, after_each_batch=self.plan_soon)
        else:
            self._mirrors.start(plan, source)

    def _warn_of_room(self) -> None:
        if self._is_full:  # To say what uses the room takes a look at every copy.
            return
        self._is_full = True
        self._state.log.warn(
            FULL,
            f"Some results are not kept: they fit neither in {self._keeper.room.in_words()}, nor "
            "in another section's memory. If their section goes they are computed again. Raise "
            "the limit with 'elastic-mpi keep-limit', or give --state-dir a larger disk.",
        )
