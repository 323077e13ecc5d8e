"""What SIGSTOP does, for a worker on the test's own event loop."""

import asyncio
import contextlib

from elastic_mpi.config.settings import Settings


class Frozen:
    """A worker that answers no call, and keeps its connections open when it is removed."""

    def __init__(self, pool, worker, rank):
        self._pool, self._worker, self._rank = pool, worker, rank
        self.calls = []
        self.thawed = asyncio.Event()
        worker.periodic_callbacks["heartbeat"].stop()
        worker.close = self._delayed(worker.close)
        if rank:  # nor does it see its stream end
            rejoining = worker._rejoining
            rejoining.wait_for_successor = self._delayed(rejoining.wait_for_successor)
        for op in worker.handlers:
            worker.handlers[op] = self._unanswered(op)

    def _delayed(self, call):
        async def delayed(*args, **kwargs):
            await self.thawed.wait()
            return await call(*args, **kwargs)

        return delayed

    def _unanswered(self, op):
        async def handler(comm, **_):
            self.calls.append(op)
            await self.thawed.wait()
            comm.abort()

        return handler

    async def called(self, count=1):
        await self._pool.until(lambda: len(self.calls) >= count, "a call to the frozen worker")

    async def evict(self):
        pool, address = self._pool, self._worker.address
        if self._rank:
            self._rank.frozen = True
            await pool.advance(Settings().lost_after + 1)
        else:  # as Dask does when its heartbeats stop
            await pool.scheduler.remove_worker(address, stimulus_id="silent")
        await pool.until(lambda: address not in pool.scheduler.workers, "the eviction")


@contextlib.contextmanager
def frozen(pool, rank=None, *, stock=None):
    state = Frozen(pool, stock or rank.worker, rank)
    try:
        yield state
    finally:
        state.thawed.set()


@contextlib.asynccontextmanager
async def unheard(pool, op="add-keys", about=None):
    """Wait until a worker sends such news, and hold up all its news from that on."""

    async def hear_late(**message):
        if message.get("key") != about:
            return hear(**message)
        handlers[op] = hear
        has_come.set()
        await may_hear.wait()
        hear(**message)

    handlers, has_come, may_hear = pool.scheduler.stream_handlers, asyncio.Event(), asyncio.Event()
    hear, handlers[op] = handlers[op], hear_late
    await pool.until(has_come.is_set, op)
    yield
    may_hear.set()
