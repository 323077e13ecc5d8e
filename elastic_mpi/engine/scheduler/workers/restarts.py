"""Has ranks replace their workers, as Nannies would for `Client.restart`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from distributed import Scheduler
from distributed.scheduler import WorkerState

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster

LATE = "timed out"  # Dask's word


class Restarts:
    def __init__(
        self, scheduler: Scheduler, sections: Sections, roster: Roster, clock: Clock
    ) -> None:
        self._scheduler, self._sections = scheduler, sections
        self._roster, self._clock = roster, clock

    async def restart(
        self,
        workers: Iterable[WorkerState],
        *,
        timeout: float = 30,
        wait_for_workers: bool = True,
        on_error: str = "raise",
        **_: object,
    ) -> dict[str, str]:
        """The arguments and the result are those of Dask's `restart_workers`."""
        old = {ws: self._roster.supervised[ws].rank for ws in workers}
        for rank in old.values():
            self._sections.replace_worker(rank)
        deadline = self._clock() + timeout
        while True:
            outcomes = {ws.address: self._outcome(ws, old[ws], wait_for_workers) for ws in old}
            late = [address for address, outcome in outcomes.items() if outcome == LATE]
            if not late or self._clock() > deadline:
                break
            await asyncio.sleep(0.05)
        if late and on_error == "raise":
            raise TimeoutError(f"These workers were not replaced within {timeout} s: {late}")
        return outcomes

    def _outcome(self, old: WorkerState, rank: Rank, wait: bool) -> str:
        new = self._roster.worker_of(rank)
        if new is old:
            return LATE
        if rank.gone:
            return "removed"
        return "OK" if not wait or new in self._scheduler.running else LATE
