"""Runs periodic jobs. A job that raises is reported, runs again, and does not stop the others."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Hashable, Iterator

logger = logging.getLogger(__name__)

INTERNAL_ERROR = "elastic-mpi met an internal error, and goes on."
REPORT_INTERVAL = 60.0  # A source that keeps failing is reported this often.

Job = Callable[[], object]


class ErrorReporter:
    """Logs unexpected exceptions, without letting one source of them fill the log."""

    def __init__(self) -> None:
        self._reported_at: dict[Hashable, float] = {}

    def report(self, source: Hashable, error: BaseException) -> None:
        now = time.monotonic()
        if source not in self._reported_at or now - self._reported_at[source] >= REPORT_INTERVAL:
            self._reported_at[source] = now
            logger.error(INTERNAL_ERROR, exc_info=error)

    def clear(self, source: Hashable) -> None:
        """Note that the source works again, so that its next error is reported at once."""
        if self._reported_at:
            self._reported_at.pop(source, None)

    @contextlib.contextmanager
    def catching(self, source: Hashable) -> Iterator[None]:
        """Report an exception that ends the block, and go on after it."""
        try:
            yield
        except Exception as error:
            self.report(source, error)


class Jobs:
    """A list of jobs that run together, in the order in which they were added."""

    def __init__(self, *jobs: Job) -> None:
        self._jobs = list(jobs)
        self._errors = ErrorReporter()

    def add(self, job: Job) -> None:
        self._jobs.append(job)

    def run(self) -> None:
        """Run each job once."""
        for job in self._jobs:
            try:
                job()
            except Exception as error:
                self._errors.report(job, error)
            else:
                self._errors.clear(job)

    async def repeat(self, period: float, wake: asyncio.Event | None = None) -> None:
        """Run the jobs until cancelled. Slow jobs run less often, so that the loop stays free.

        Setting `wake` brings the next run forward.
        """
        while True:
            began = time.monotonic()
            self.run()
            spent = time.monotonic() - began
            pause = max(period, min(10 * period, 4 * spent))
            if wake is None:
                await asyncio.sleep(pause)
            else:
                await _wait_for(wake, pause)


async def _wait_for(event: asyncio.Event, timeout: float) -> None:
    if event.is_set():
        await asyncio.sleep(0)  # A job that sets the event itself must not starve the loop.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    event.clear()
