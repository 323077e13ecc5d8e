"""Replaces a worker that still answers: it takes no more tasks, its results are saved, it goes."""

from __future__ import annotations

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.engine.scheduler.placement.retractions import Retractions
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.state.sections import Sections
from elastic_mpi.engine.scheduler.state.workers import Roster
from elastic_mpi.store.journal.pool_log import PoolLog


class Replacements:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        recalls: Retractions,
        copier: Copier,
        log: PoolLog,
    ) -> None:
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._recalls, self._copier, self._log = recalls, copier, log

    def hold(self, ws: WorkerState, purpose: str) -> None:
        purposes = self._roster.held.setdefault(ws, set())
        if purpose not in purposes:
            purposes.add(purpose)
            self._give_status(ws)
            self._recalls.ask_for_all(ws, "its worker may be replaced")
            self._copier.reconsider(ws)

    def let_go(self, ws: WorkerState, purpose: str) -> None:
        """It can stay after all."""
        if purpose in self._roster.held.get(ws, ()) and not self.is_ordered(ws):
            self._roster.held[ws].remove(purpose)
            if not self._roster.held[ws]:
                del self._roster.held[ws]
                self._copier.reconsider(ws)
                self._give_status(ws)

    def save(self, ws: WorkerState) -> bool:
        """Returns whether all that can be saved has been."""
        return self._copier.rescue(ws)

    def unsaved_on(self, ws: WorkerState) -> list[TaskState]:
        return self._copier.unsaved_on(ws)

    def replace(self, ws: WorkerState, because: str) -> None:
        if not self.is_ordered(ws):
            self._log.note(f"Replacing {self._roster.name_of(ws)} {because}.")
            self.order(ws, because)

    def order(self, ws: WorkerState, because: str) -> None:
        if not self.is_ordered(ws):
            rank = self._roster.supervised[ws].rank
            self._sections.replace_worker(rank, f"its worker was replaced {because}")

    def is_ordered(self, ws: WorkerState) -> bool:
        entry = self._roster.supervised.get(ws)
        return entry is not None and entry.rank.replace_worker == entry.identity.serial

    def _give_status(self, ws: WorkerState) -> None:
        own = self._roster.supervised[ws].own_status
        self._scheduler.handle_worker_status_change(own, ws, "held")
