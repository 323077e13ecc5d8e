"""Replaces a worker that still answers. It is withheld, its results are saved, and then it goes."""

from __future__ import annotations

from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord, Withhold, WorkerRecord


class Replacements:
    def __init__(self, state: PoolState, copier: Copier) -> None:
        self._state = state
        self._copier = copier

    def save(self, worker: WorkerRecord) -> bool:
        """Save a withheld worker's results, and return whether all that can be saved has been."""
        return self._copier.rescue(worker)

    def unsaved_on(self, worker: WorkerRecord) -> list[TaskRecord]:
        return self._copier.unsaved_on(worker)

    def replace(self, worker: WorkerRecord, because: str) -> None:
        rank = worker.supervisor
        if rank and not self.is_ordered(worker):
            self._state.log.note(f"Replacing {worker.title} {because}.")
            self._state.sections.replace_worker(rank, f"its worker was replaced {because}")

    def spare(self, worker: WorkerRecord, reason: Withhold) -> None:
        """Drop one reason to replace a worker, unless its rank already has the order."""
        if not self.is_ordered(worker):
            self._state.workers.restore(worker, reason)

    def is_ordered(self, worker: WorkerRecord) -> bool:
        rank = worker.supervisor
        return rank is not None and rank.replace_worker == worker.serial
