"""Writes in the background, one batch at a time, and goes on after any error."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from elastic_mpi.runtime.disk_threads import POLL_INTERVAL, DiskThreads, ends_within
from elastic_mpi.runtime.periodic import ErrorReporter

Step = Callable[[], object]


class Write(NamedTuple):
    """One batch of changes.

    The `steps` run in order on the writer's thread. An `OSError` ends the batch, since the disk
    would refuse the rest as well, and the owner tells the user. Any other exception is a bug: the
    writer reports it and takes the next step. `finish` is always called, with the last error.
    """

    steps: Iterable[Step]
    finish: Callable[[Exception | None], None]
    timeout: float = math.inf  # After so many seconds, the disk counts as stalled.


class BackgroundWriter:
    """Asks its owner for a batch whenever the last one has ended, and writes it on a thread.

    An owner that lives on an event loop calls `tick` and `flush`, and is called back on that loop.
    An owner that must write even while the loop is busy calls `run_every` instead, and is called
    back on the writer's thread.
    """

    def __init__(self, collect: Callable[[], Write | None]) -> None:
        """`collect` returns all that has changed since its last call, or None if nothing has."""
        self.disk = DiskThreads(1)  # The owner may queue reads here, between the writes.
        self._collect = collect
        self._errors = ErrorReporter()
        self._writing: asyncio.Future[Exception | None] | None = None
        self._repeating: concurrent.futures.Future[None] | None = None
        self._closed = threading.Event()

    @property
    def busy(self) -> bool:
        return self._writing is not None

    @property
    def stalled(self) -> bool:
        return self.disk.overdue

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def tick(self) -> None:
        """Begin the next batch, unless one is being written."""
        if self.busy or self.closed:
            return
        with self._errors.catching("collect"):
            if write := self._collect():
                self._begin(write)

    async def flush(self, timeout: float = math.inf) -> bool:
        """Wait until all changes so far have been written or have failed.

        Return False if the disk stalls or the time runs out first. The writing then goes on.
        """
        if self.stalled:
            return False
        draining = asyncio.ensure_future(self._drain())
        while timeout > 0 and not self.stalled:
            if await ends_within(draining, POLL_INTERVAL):
                return True
            timeout -= POLL_INTERVAL
        return False

    def run_every(self, period: float, *, retry_after: float) -> None:
        """Write now, then after each period, and one last time when the writer is closed."""

        def repeat() -> None:
            while not self.closed:
                succeeded = self._write_here()
                self._closed.wait(period if succeeded else retry_after)
            self._write_here()

        self._repeating = self.disk.submit(repeat, math.inf)

    def close(self, timeout: float = 0.0) -> bool:
        """Stop writing. Return whether the last write of `run_every` ended within the timeout."""
        self._closed.set()
        self.disk.close()
        if self._repeating:
            concurrent.futures.wait([self._repeating], timeout)
        return self._repeating is None or self._repeating.done()

    async def _drain(self) -> None:
        if self._writing:  # It may have begun before the latest change.
            await asyncio.wait([self._writing])
        self.tick()
        if self._writing:
            await asyncio.wait([self._writing])

    def _begin(self, write: Write) -> None:
        try:
            self._writing = self.disk.run(lambda: self._run_steps(write), write.timeout)
        except RuntimeError as error:  # The process may start no more threads.
            write.finish(error)
            raise
        self._writing.add_done_callback(functools.partial(self._on_written, write))

    def _on_written(self, write: Write, writing: asyncio.Future[Exception | None]) -> None:
        self._writing = None
        with self._errors.catching("finish"):
            write.finish(writing.result())

    def _write_here(self) -> bool:
        """Write one batch on the calling thread, and return whether the disk took it."""
        error = None
        with self._errors.catching("collect or finish"):
            if write := self._collect():
                error = self._run_steps(write)
                write.finish(error)
        return not isinstance(error, OSError)

    def _run_steps(self, write: Write) -> Exception | None:
        bug = None
        steps = iter(write.steps)
        while True:
            try:
                step = next(steps, None)  # A generator of steps can raise too.
                if step is None:
                    break
                step()
            except OSError as error:
                return error
            except Exception as error:
                self._errors.report("step", error)
                bug = error
        if bug is None:
            self._errors.clear("step")
        return bug
