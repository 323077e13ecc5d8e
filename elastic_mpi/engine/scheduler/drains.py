"""Stops sending tasks to a section that drains, and lets each rank go once its work is safe."""

from __future__ import annotations

from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.core.sections import Section, State
from elastic_mpi.engine.keeping.copier import Copier
from elastic_mpi.engine.keeping.shuffles import PoolShuffles
from elastic_mpi.engine.scheduler.recalls import Recalls
from elastic_mpi.engine.scheduler.roster import Roster
from elastic_mpi.engine.scheduler.sections import Sections
from elastic_mpi.engine.scheduler.survivors import Survivors


class Drains:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        recalls: Recalls,
        copier: Copier,
        shuffles: PoolShuffles,
        survivors: Survivors,
    ) -> None:
        self._survivors = survivors
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._recalls, self._copier, self._shuffles = recalls, copier, shuffles

    def section_changed(self, section: Section) -> None:
        workers = self._roster.all_of(section)
        new = [ws for ws in workers if ws not in self._roster.draining]
        for ws in workers:  # each is given its status anew, in the light of its section's
            own = entry.own_status if (entry := self._roster.supervised.get(ws)) else ws.status
            self._scheduler.handle_worker_status_change(own, ws, "section-changed")
        if section.state is State.DRAINING:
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
