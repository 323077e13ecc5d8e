"""Dask's monitor lists all open files twice a second, and a coordinator has three for each rank."""

from __future__ import annotations

from distributed import Scheduler

MS_FOR_EACH_WORKER = 1.0


class MonitorPace:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._timer = scheduler, scheduler.periodic_callbacks["monitor"]
        self._configured = self._timer.callback_time

    def tick(self) -> None:
        for_its_size = MS_FOR_EACH_WORKER * len(self._scheduler.workers)
        self._timer.callback_time = max(self._configured, for_its_size)
