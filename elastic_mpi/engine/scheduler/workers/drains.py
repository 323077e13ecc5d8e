"""Stops sending tasks to a section that drains, and lets each rank go once its work is safe."""

from __future__ import annotations

from elastic_mpi.core.pool.sections import PoolSection, SectionState
from elastic_mpi.engine.scheduler.results.copier import Copier
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Withhold, WorkerRecord


class Drains:
    def __init__(self, state: PoolState, copier: Copier, p2p: PoolShuffles) -> None:
        self._state = state
        self._workers = state.workers
        self._copier = copier
        self._p2p = p2p

    def on_section_changed(self, section: PoolSection) -> None:
        workers = self._workers.of_section(section)
        if section.state is not SectionState.DRAINING:
            for worker in workers:
                self._workers.refresh(worker)
            return
        new = [worker for worker in workers if Withhold.DRAINING not in worker.withheld]
        for worker in new:
            self._workers.withhold(worker, Withhold.DRAINING)
        self._p2p.restart_without(new)
        for worker in new:
            self._copier.rescue(worker)

    def tick(self) -> None:
        for worker in self._workers.of(self._workers.withheld[Withhold.DRAINING]):
            rank = worker.rank
            if rank is None or rank.leave or rank.gone or worker.is_reserved:
                continue
            if all(map(self._may_go, self._workers.of_rank(rank))):
                self._state.sections.dismiss(rank, rank.section.reason or "it has drained")

    def _may_go(self, worker: WorkerRecord) -> bool:
        has_work = worker.ws.processing or worker.orphans or worker.recovered_values
        return not has_work and self._copier.rescue(worker)
