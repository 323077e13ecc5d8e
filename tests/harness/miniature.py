"""The real scheduler and workers on the test's event loop, with a clock that the test moves."""

import asyncio
import sys

from distributed import Worker

from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.sections import PoolSection, Rank
from elastic_mpi.doctor.miniature import Miniature
from elastic_mpi.engine.scheduler.invariants import validate
from harness.invariants import leftovers, validate_after_each_event

TICK = 0.25
LINGERING_TICKS = 120  # A section that never comes is awaited for 20 s.


class ControlledPool(Miniature):
    """Time stands still, also in `until` and `result`, except in `advance`."""

    def __init__(self, folder, **settings):
        self.now = 1000.0
        self._broken = []
        super().__init__(folder, lambda: self.now, **settings)

    @property
    def history(self):
        return self.journal.history

    @property
    def attempts(self):
        """How many gave no result, by verdict."""
        return self.history.totals.attempts

    @property
    def warnings(self):
        return [note["text"] for note in self.history.notes if note["level"] == "warning"]

    @property
    def files(self):
        """Those that workers have written."""
        return sorted(self._folder.glob("state/runs/*/kept/**/*.dat"))

    async def kept(self, **counts):
        def reached():
            return all(self.history.totals.kept.get(name) == n for name, n in counts.items())

        await self.step()
        await self.until(reached, f"the keeper to have {counts}")

    async def replace(self, ranks, name):
        """Kill a section, and start another of its size."""
        await self.kill(*ranks)
        return await self.section(name, len(ranks))

    async def step(self):
        await super().step()
        self.scheduler.validate_state()
        validate(self.scheduler.parts)
        if self._broken:
            raise self._broken.pop(0)

    async def _start_coordinator(self):
        await super()._start_coordinator()
        validate_after_each_event(self.scheduler, self._broken)

    def task(self, future):
        return self.scheduler.parts.state.tasks.get(future.key)

    async def emptied(self):
        """Wait until no task is left, and then until nothing refers to one or to a lost worker."""
        await self.until(lambda: not self.scheduler.tasks, "all tasks to be forgotten")
        for _ in range(LINGERING_TICKS):
            if not leftovers(self.scheduler.parts):
                break
            await self.advance(TICK)
        assert leftovers(self.scheduler.parts) == []

    async def advance(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + TICK)
            await self.step()
            await asyncio.sleep(0)

    def where(self, future):
        """The name of the worker that has the task, or else its state."""
        ts = self.scheduler.tasks.get(future.key)
        return ts and (ts.processing_on.name if ts.processing_on else ts.state)

    async def placed(self, future, where):
        await self.until(lambda: self.where(future) == where, f"{future.key} to be at {where}")

    async def started(self, gate, count, task=None):
        """The workers of each start so far, once there are that many and the scheduler knows."""
        await self.until(lambda: len(gate.starts(task)) >= count, f"{count} starts")
        await self.result(self.client.scheduler.identity())
        return [start.worker for start in gate.starts(task)]

    def stock_worker(self, scheduler=None, **options):
        options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
        address = (scheduler or self.scheduler).address
        return Worker(address, nthreads=1, local_directory=str(self._folder), **options)

    async def cut_off(self, worker, scheduler=None):
        """It ends without a word."""
        workers = (scheduler or self.scheduler).workers
        worker.batched_stream.abort()
        await worker.close(executor_wait=False)
        await self.until(lambda: worker.address not in workers, "its removal")

    async def kill(self, *ranks):
        for rank in ranks:
            rank.gone = True
        for rank in ranks:
            await self.cut_off(rank.worker)
        await self.step()

    async def crash(self, rank, how="faulted", cause="SIGSEGV"):
        """The rank outlives its worker, says so, and starts another."""
        report = WorkerEnded(rank.serial, how, cause, rank.shared.running())
        await self.cut_off(rank.worker)
        rank.say(report)
        await rank.start_worker()


def guard_core_state(monkeypatch):
    """Only `core/` may write into a section or a rank."""

    def write(self, name, value):
        writer = sys._getframe(1).f_globals["__name__"]
        assert writer.startswith("elastic_mpi.core."), f"{writer} sets {name} without an event"
        object.__setattr__(self, name, value)

    for cls in (PoolSection, Rank):
        monkeypatch.setattr(cls, "__setattr__", write)
