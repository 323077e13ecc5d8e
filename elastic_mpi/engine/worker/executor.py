"""Dask's thread pool, with a cheaper way to a task's thread and back for quick tasks.

Dask's event loop goes on while a task runs, and is woken at its end. Both threads then contend for
the GIL, which costs more than a quick task does. Here the loop waits for such a task instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from distributed import Worker
from distributed.threadpoolexecutor import ThreadPoolExecutor

from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

QUICK = 0.0003  # seconds. Longer tasks may gain by running side by side
TIMEOUT = 0.005  # which is how long any task in Python keeps the GIL from the loop


class _WorkQueue(queue.SimpleQueue[Any]):
    """Far quicker than a `Queue`. A worker that closes calls `.queue.clear()` on it."""

    @property
    def queue(self) -> _WorkQueue:
        return self

    def clear(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.get_nowait()


class _Call:
    """An item of that queue. Whichever side is second to leave it has the future settled."""

    def __init__(self, function: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> None:
        self._function, self.future = function, loop.create_future()
        self._first_to_leave, self._running = threading.Lock(), threading.Lock()
        self._running.acquire()
        self._outcome: tuple[Callable[[Any], None], Any]

    def run(self) -> None:
        """On the task's thread."""
        if self.future.cancelled():
            return
        try:
            self._outcome = self.future.set_result, self._function()
        except BaseException as error:
            self._outcome = self.future.set_exception, error
        if self._first_to_leave.acquire(blocking=False):
            self._running.release()
        else:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.future.get_loop().call_soon_threadsafe(self._settle)

    def wait(self) -> None:
        self._running.acquire(timeout=TIMEOUT)
        if not self._first_to_leave.acquire(blocking=False):
            self._settle()

    def _settle(self) -> None:
        if not self.future.cancelled():
            set_outcome, outcome = self._outcome
            set_outcome(outcome)


class WaitedThreadPoolExecutor(ThreadPoolExecutor):
    """Dask knows a pool of threads by the end of this name."""

    def __init__(self, threads: int, thread_name_prefix: str) -> None:
        super().__init__(threads, thread_name_prefix=thread_name_prefix)  # type: ignore[no-untyped-call]
        self._work_queue = _WorkQueue()  # type: ignore[assignment]
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._caller: weakref.ref[Any] | None = None  # which ends up with the task's result

    def wait_for_next(self) -> None:
        """Have the loop wait a moment for what the present coroutine will submit."""
        self._caller = weakref.ref(asyncio.current_task(self._loop))

    def submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if not self._is_to_be_waited_for():
            return super().submit(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        call = _Call(functools.partial(fn, *args, **kwargs), self._loop)
        self._work_queue.put(call)
        self._adjust_thread_count()  # type: ignore[no-untyped-call]
        call.wait()
        return call.future  # which `run_in_executor` passes on, as it is the loop's own

    def _is_to_be_waited_for(self) -> bool:
        if threading.get_ident() != self._loop_thread:
            return False
        caller, self._caller = self._caller and self._caller(), None
        return caller is not None and caller is asyncio.current_task(self._loop)


def replace_executor(worker: Worker) -> WaitedThreadPoolExecutor | None:
    """Unless the user has chosen one."""
    stock = worker.executor
    if type(stock) is not ThreadPoolExecutor or not works(Patch.WAITED_TASKS):
        return None
    if not stock._thread_name_prefix.endswith("Dask-Default-Threads"):
        return None
    ours = WaitedThreadPoolExecutor(worker.state.nthreads, stock._thread_name_prefix)
    worker.executors["default"] = ours
    return ours
