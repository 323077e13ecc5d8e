"""Stops sending tasks to a section that drains, and lets each rank go once its work is safe."""

from __future__ import annotations

from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.core.pool.sections import PoolSection, SectionState
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.sections import Sections
from elastic_mpi.engine.scheduler.state.workers import Roster


class Drains:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        recalls: Retractions,
        copier: Copier,
        shuffles: PoolShuffles,
        survivors: RecoveredWork,
    ) -> None:
        self._survivors = survivors
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._recalls, self._copier, self._shuffles = recalls, copier, shuffles

    def section_changed(self, section: PoolSection) -> None:
        workers = self._roster.all_of(section)
        new = [ws for ws in workers if ws not in self._roster.draining]
        for ws in workers:  # each is given its status anew, in the light of its section's
            own = entry.own_status if (entry := self._roster.supervised.get(ws)) else ws.status
            self._scheduler.handle_worker_status_change(own, ws, "section-changed")
        if section.state is SectionState.DRAINING:
            self._shuffles.restart_without(new)
            for ws in new:
                self._copier.reconsider(ws)
                self._copier.rescue(ws)
                self._recalls.ask_for_all(ws, "its section drains")

    def tick(self) -> None:
        for ws in list(self._roster.draining):
            rank = self._roster.rank_of(ws)
            if rank is None or rank.leave or rank.gone or rank in self._roster.withheld:
                continue
            if all(map(self._may_go, self._roster.guests_of(rank) or [ws])):
                self._sections.dismiss(rank, rank.section.reason or "it has drained")

    def _may_go(self, ws: WorkerState) -> bool:
        return not (ws.processing or self._survivors.holds_back(ws)) and self._copier.rescue(ws)
