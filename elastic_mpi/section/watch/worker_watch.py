"""Ends a worker that uses too much memory, has frozen, or was told to end on its own."""

from __future__ import annotations

from elastic_mpi.core.pool.reasons import Death, EndReason
from elastic_mpi.core.supervision.vitals import Signs, Vitals
from elastic_mpi.section.watch.memory import MemoryWatch
from elastic_mpi.section.worker.process import WorkerProcess
from elastic_mpi.site.processes import linux

VITALS_EVERY = 0.5
MUCH_DATA = 2**20  # Dask spills results, and reads them back, on the event loop.
# A SIGTERM that the worker got, but not its rank, was meant for the worker alone.
LONE_SIGTERM_TIMEOUT = 3.0


class WorkerWatch:
    """Applies the checks on one worker's process, and kills it when one fails."""

    def __init__(self, worker: WorkerProcess, memory: MemoryWatch, ttl: float | None) -> None:
        self._worker = worker
        self._memory = memory
        self._vitals = Vitals(ttl)
        self._vitals_due = 0.0

    def step(
        self, family: list[int], now: float, awake: float, *, warned: bool, work_waits: bool
    ) -> None:
        worker = self._worker
        if worker.signalled_at and not warned and now - worker.signalled_at > LONE_SIGTERM_TIMEOUT:
            worker.kill(
                Death(EndReason.SIGNALLED, "SIGTERM, sent to the worker but not to its rank")
            )
        if cause := self._memory.check(family, worker.scratch):
            worker.kill(Death(EndReason.MEMORY, cause))
        if now >= self._vitals_due and not worker.is_dismissed:
            self._vitals_due = now + VITALS_EVERY
            if death := self._vitals.diagnose(self._signs(), work_waits, awake):
                worker.kill(death)

    def _signs(self) -> Signs:
        worker = self._worker
        shared = self._worker.shared
        progress = shared.pulse, linux.bytes_moved(worker.pid) // MUCH_DATA
        return Signs(
            stopped=linux.is_stopped(worker.pid),
            progress=progress if worker.scratch else None,  # Its preloads may take any time.
            has_task=bool(shared.attempts()),
            in_call=shared.calls > 0,
        )
