"""Threads for calls on a disk that may hang."""

from __future__ import annotations

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_INTERVAL = 0.1


class DiskThreads:
    """Unlike a ThreadPoolExecutor's, a call that never returns does not keep the process alive."""

    def __init__(self, count: int) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._deadlines: dict[Future[Any], float] = {}
        self._count, self._started = count, False

    @property
    def overdue(self) -> bool:
        """Whether a call has been running for longer than its patience."""
        now = time.monotonic()
        return any(now > deadline for deadline in list(self._deadlines.values()))

    def submit(self, call: Callable[[], T], patience: float) -> Future[T]:
        if not self._started:
            self._started = True
            for _ in range(self._count):
                threading.Thread(target=self._serve, name="state-folder", daemon=True).start()
        future: Future[T] = Future()
        self._calls.put((future, call, patience))
        return future

    def close(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)

    def _serve(self) -> None:
        while self._run(self._calls.get()):
            pass

    def _run(self, item: tuple[Future[Any], Callable[[], Any], float] | None) -> bool:
        if item is None:
            return False
        future, call, patience = item
        if future.set_running_or_notify_cancel():
            self._deadlines[future] = time.monotonic() + patience
            try:
                try:
                    result = call()
                finally:
                    del self._deadlines[future]
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        return True


async def ends_within(work: asyncio.Future[Any], seconds: float) -> bool:
    """Time in which the loop stood still, as for a task that holds the GIL, does not count."""
    while not work.done() and seconds > 0:
        await asyncio.wait([work], timeout=_POLL_INTERVAL)
        seconds -= _POLL_INTERVAL
    return work.done()
