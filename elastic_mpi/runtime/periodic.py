"""Runs periodic jobs. A job that raises is reported, runs again, and does not stop the others."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

INTERNAL_ERROR = "The coordinator met an internal error, and goes on."
REPORT_INTERVAL = 60.0  # A job that keeps failing is reported this often.

Job = Callable[[], object]


class Jobs:
    """A list of jobs that run together, in the order in which they were added."""

    def __init__(self, *jobs: Job) -> None:
        self._jobs = list(jobs)
        self._reported_at: dict[Job, float] = {}

    def add(self, job: Job) -> None:
        self._jobs.append(job)

    def run(self) -> None:
        """Run each job once."""
        for job in self._jobs:
            try:
                job()
            except Exception:
                self._report(job)
            else:
                if self._reported_at:
                    self._reported_at.pop(job, None)

    async def repeat(self, period: float) -> None:
        """Run the jobs until cancelled. Slow jobs run less often, so that the loop stays free."""
        while True:
            began = time.monotonic()
            self.run()
            spent = time.monotonic() - began
            await asyncio.sleep(max(period, min(10 * period, 4 * spent)))

    def _report(self, job: Job) -> None:
        now = time.monotonic()
        if job not in self._reported_at or now - self._reported_at[job] >= REPORT_INTERVAL:
            self._reported_at[job] = now
            logger.exception(INTERNAL_ERROR)
