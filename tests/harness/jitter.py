"""Delays at random, as a busy machine gives them, so that a rare race becomes a common one."""

import asyncio
import functools
import random
import time

from distributed.batched import BatchedSend
from distributed.core import ConnectionPool

from elastic_mpi.engine.worker.task_wrapper import TaskWrapper
from elastic_mpi.runtime.disk_threads import DiskThreads

CHANCE = 0.1


def add_jitter(monkeypatch, longest):
    """Round each task, and before disk calls, new connections and batches of messages."""
    submit, connect, batch = DiskThreads.submit, ConnectionPool._connect, BatchedSend.__init__

    def delay():
        return random.uniform(0, longest) if random.random() < CHANCE else 0

    def late(call):
        @functools.wraps(call)
        def delayed(*args):
            time.sleep(delay())
            return call(*args)

        return delayed

    async def connect_late(*args, **options):
        await asyncio.sleep(delay())
        return await connect(*args, **options)

    def batch_slowly(self, *args, **options):
        batch(self, *args, **options)
        self.interval += delay()

    monkeypatch.setattr(TaskWrapper, "_begin", late(TaskWrapper._begin))
    monkeypatch.setattr(TaskWrapper, "_end", late(TaskWrapper._end))
    monkeypatch.setattr(
        DiskThreads, "submit", lambda self, call, timeout: submit(self, late(call), timeout)
    )
    monkeypatch.setattr(ConnectionPool, "_connect", connect_late)
    monkeypatch.setattr(BatchedSend, "__init__", batch_slowly)
