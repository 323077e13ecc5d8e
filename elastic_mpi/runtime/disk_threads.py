"""Runs calls on a disk that may hang, away from the event loop."""

from __future__ import annotations

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from elastic_mpi.core.clock import AwakeClock

T = TypeVar("T")

POLL_INTERVAL = 0.1

_Call = tuple[Future[Any], Callable[[], Any], float]


class DiskThreads:
    """A pool of daemon threads, which start with the first call.

    Unlike in a `ThreadPoolExecutor`, a call that never returns does not keep the process alive.
    """

    def __init__(self, count: int) -> None:
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._deadlines: dict[Future[Any], float] = {}
        self._count = count
        self._started = 0

    @property
    def overdue(self) -> bool:
        """Return whether a call has been running for longer than its timeout."""
        now = time.monotonic()
        return any(now > deadline for deadline in list(self._deadlines.values()))

    def submit(self, call: Callable[[], T], timeout: float) -> Future[T]:
        """Queue a call. The timeout never ends the call, but only makes it `overdue`."""
        while self._started < self._count:
            threading.Thread(target=self._serve, name="state-folder", daemon=True).start()
            self._started += 1
        future: Future[T] = Future()
        self._calls.put((future, call, timeout))
        return future

    def run(self, call: Callable[[], T], timeout: float = math.inf) -> asyncio.Future[T]:
        """Queue a call as `submit` does, and return a future of the running event loop."""
        return asyncio.wrap_future(self.submit(call, timeout))

    def close(self) -> None:
        """Let the threads end once they have made the calls that are queued."""
        for _ in range(self._count):
            self._calls.put(None)

    def _serve(self) -> None:
        # No variable holds the last call here, so an idle thread keeps no data alive.
        while self._run(self._calls.get()):
            pass

    def _run(self, item: _Call | None) -> bool:
        if item is None:
            return False
        future, call, timeout = item
        if future.set_running_or_notify_cancel():
            self._deadlines[future] = time.monotonic() + timeout
            try:
                try:
                    result = call()
                finally:
                    del self._deadlines[future]
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        return True


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Make one call on a daemon thread of its own, so that no other call waits behind it."""
    thread = DiskThreads(1)
    future = thread.run(call)
    thread.close()
    return future


async def ends_within(work: asyncio.Future[Any], seconds: float) -> bool:
    """Wait for `work`, and return whether it has ended. It is not cancelled.

    Whatever holds up the loop, such as a task that keeps the GIL however briefly, holds up the
    disk's thread too. That is not the disk's fault, so it counts as a suspension.
    """
    clock = AwakeClock(suspended_after=POLL_INTERVAL, clamps=True)
    while not work.done() and clock.read(time.monotonic()) < seconds:
        await asyncio.wait([work], timeout=POLL_INTERVAL)
    return work.done()
