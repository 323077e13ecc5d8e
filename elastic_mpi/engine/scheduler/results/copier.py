"""Carries out the ledger's plans for results that have no copy yet, and has their users wait."""

from __future__ import annotations

from collections.abc import Callable

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.config.units import format_size
from elastic_mpi.core.results.cost import BIG, SMALL, timeout_for
from elastic_mpi.core.results.ledger import Ledger, Save, Unkept, Way
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.results.fetches import Fetches
from elastic_mpi.engine.scheduler.results.keeper import Keeper
from elastic_mpi.engine.scheduler.results.mirrors import Mirrors
from elastic_mpi.engine.scheduler.state.holders import Holders
from elastic_mpi.store.journal.pool_log import PoolLog
from elastic_mpi.store.results.copies import CopyStore


class Copier:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger[TaskState],
        holders: Holders,
        store: CopyStore,
        keeper: Keeper,
        fetches: Fetches,
        mirrors: Mirrors,
        log: PoolLog,
        clock: Callable[[], float],
    ) -> None:
        self._scheduler, self._ledger, self._holders = scheduler, ledger, holders
        self._store, self._keeper, self._log, self._clock = store, keeper, log, clock
        self._fetches, self._mirrors = fetches, mirrors
        self._held_back: dict[TaskState, WorkerState] = {}
        self._will_plan = False

    def protect(self, ts: TaskState, ws: WorkerState | None = None, *, blind: bool = False) -> None:
        """The tasks that use it on `ws` wait meanwhile, as they might change it.

        `blind` says that this worker cannot write to the state folder.
        """
        if not self._keeper.enabled:
            return
        holder = ws or next(iter(ts.who_has or ()), None)
        blind = blind or not (holder and self._holders.has_rank(holder))
        self._ledger.protect(ts, peer_first=blind and ts.get_nbytes() > BIG)
        self._mirrors.holders_changed(ts)
        # A small result that nothing waits for yet is not worth the two messages.
        may_be_used = ts.waiters or ts.get_nbytes() > SMALL or not ts.run_spec
        if ws and may_be_used and self._holders.has_rank(ws) and self._ledger.is_being_saved(ts):
            self._held_back[ts] = ws
            self._scheduler.worker_send(ws.address, wire.saving(ts.key, timeout_for(ts.nbytes)))
        self.plan_soon()

    def reconsider(self, ws: WorkerState) -> None:
        """It is about to leave, or no longer is."""
        for ts in ws.has_what:
            self._mirrors.holders_changed(ts)
            self._ledger.try_again(ts)

    def rescue(self, ws: WorkerState) -> bool:
        """Save all that would leave with a worker. Returns whether that is done."""
        alone = self._leaving_with(ws)
        for ts in sorted(alone, key=lambda ts: (not ts.who_wants, ts.nbytes)):
            big = ts.get_nbytes() > BIG and not self._holders.has_rank(ws)
            self._ledger.protect(ts, peer_first=big, only_rescue=True)
        return not any(map(self._ledger.is_being_saved, alone))

    def unsaved_on(self, ws: WorkerState) -> list[TaskState]:
        return [ts for ts in self._leaving_with(ws) if ts not in self._keeper.copies]

    def _leaving_with(self, ws: WorkerState) -> list[TaskState]:
        return [ts for ts in ws.has_what if all(map(self._holders.is_leaving, ts.who_has or ()))]

    def plan_soon(self) -> None:
        """Not at once, as Dask may be in the middle of a transition."""
        if not self._will_plan and (self._ledger.has_plans or self._held_back):
            self._will_plan = True
            self._scheduler.loop.add_callback(self._plan)

    def tick(self, now: float) -> None:
        self._mirrors.tick(now)
        self._plan()

    def _plan(self) -> None:
        self._will_plan = False
        while plans := list(self._ledger.plan(self._clock(), self._keeper.room)):
            for plan in plans:
                self._carry_out(plan)
        for ts in [ts for ts in self._held_back if not self._ledger.is_being_saved(ts)]:
            if (ws := self._held_back.pop(ts)).address in self._scheduler.stream_comms:
                self._scheduler.worker_send(ws.address, wire.saving(ts.key, 0))

    def _carry_out(self, plan: Save[TaskState] | Unkept[TaskState]) -> None:
        if isinstance(plan, Unkept):
            if plan.too_large and self._keeper.enabled and not self._store.broken:
                self._warn_of_room()
            return
        ts = plan.key
        maker = self._held_back.get(ts)  # which may be writing it already
        source = maker if maker and ts in maker.has_what else next(iter(ts.who_has or ()), None)
        if source is None:
            self._ledger.failed(plan, self._clock())
        elif plan.way is Way.DISK:
            self._fetches.start(plan, source, then=self.plan_soon)
        else:
            self._mirrors.start(plan, source)

    def _warn_of_room(self) -> None:
        self._log.warn(
            "full",
            f"Some results are not kept: they do not fit in --keep-limit "
            f"({format_size(self._store.limit)}) or in another section's memory. If their "
            "section goes they are computed again. Raise the limit, with --state-dir on a "
            "larger disk.",
        )
