"""Has ranks replace their workers, as Nannies would for `Client.restart`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from enum import StrEnum

from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import WorkerRecord

POLL_INTERVAL = 0.05


class RestartOutcome(StrEnum):
    """The values are Dask's."""

    DONE = "OK"
    REMOVED = "removed"
    LATE = "timed out"


class Restarts:
    def __init__(self, state: PoolState) -> None:
        self._state = state

    async def restart(
        self,
        workers: Iterable[WorkerRecord],
        *,
        timeout: float = 30,
        wait_for_workers: bool = True,
        on_error: str = "raise",
        **_: object,
    ) -> dict[str, str]:
        """Restart supervised workers, with the arguments and result of Dask's `restart_workers`."""
        ranks = {worker: worker.rank for worker in workers if worker.rank}
        for rank in ranks.values():
            self._state.sections.replace_worker(rank)
        deadline = self._state.clock() + timeout
        while True:
            outcomes = {
                old.address: self._outcome(old, rank, wait_for_workers)
                for old, rank in ranks.items()
            }
            late = [address for address in outcomes if outcomes[address] is RestartOutcome.LATE]
            if not late or self._state.clock() > deadline:
                break
            await asyncio.sleep(POLL_INTERVAL)
        if late and on_error == "raise":
            raise TimeoutError(f"These workers were not replaced within {timeout} s: {late}")
        return {address: outcome.value for address, outcome in outcomes.items()}

    def _outcome(self, old: WorkerRecord, rank: Rank, wait: bool) -> RestartOutcome:
        if not old.has_left:
            return RestartOutcome.LATE
        if rank.gone:
            return RestartOutcome.REMOVED
        new = self._state.workers.supervised_by(rank)
        is_running = new is not None and new.ws in self._state.scheduler.running
        return RestartOutcome.DONE if is_running or not wait else RestartOutcome.LATE
