"""Finds the subprocesses of one task among those of its worker, and ends them."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Collection

import psutil

from elastic_mpi.core.messages import Subprocess
from elastic_mpi.core.text import shorten
from elastic_mpi.section.shared_state import Attempt
from elastic_mpi.section.worker_handle import WorkerHandle
from elastic_mpi.site import linux

TERM_PATIENCE = 0.5
AGE_ERROR = 0.1  # a process that is older than the task by more than this is an earlier task's
MAX_DESCRIBED = 50


def subprocesses_of(attempt: Attempt, worker: WorkerHandle) -> list[psutil.Process]:
    """Beside other tasks, only those that its own thread has started can be told to be its."""
    others = [other for other in worker.shared.attempts() if other.run_id != attempt.run_id]
    if not others:
        pids = worker.family()[1:]
    elif any(other.thread == attempt.thread for other in others):  # they are coroutines
        pids = []
    else:
        children = linux.children_of_thread(worker.pid, attempt.native_thread)
        pids = linux.with_descendants(children)
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):  # it has just ended
            command = " ".join((process := psutil.Process(pid)).cmdline())
            if command and "resource_tracker" not in command:  # multiprocessing's, for all tasks
                found.append(process)
    return found


def describe(processes: list[psutil.Process]) -> tuple[Subprocess, ...]:
    described = []
    for process in processes[:MAX_DESCRIBED]:
        with contextlib.suppress(OSError, psutil.Error):
            pid, command = process.pid, shorten(shlex.join(process.cmdline()), 1000)
            age, memory = linux.process_age(pid), linux.resident_memory([pid])
            described.append(Subprocess(pid, process.status(), age, memory, command))
    return tuple(described)


class Terminations:
    """SIGTERM first, so that a launcher among them can end its own. Of one worker."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._begun: set[int] = set()
        self._kill_at: dict[psutil.Process, float] = {}

    def step(self, run_ids: Collection[int], now: float) -> None:
        self._begun.intersection_update(run_ids)
        if new := set(run_ids) - self._begun:
            for attempt in self._worker.shared.attempts():
                if attempt.run_id in new:
                    self._begin(attempt, now)
        for process in [process for process, due in self._kill_at.items() if now >= due]:
            del self._kill_at[process]
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _begin(self, attempt: Attempt, now: float) -> None:
        self._begun.add(attempt.run_id)
        for process in subprocesses_of(attempt, self._worker):
            with contextlib.suppress(OSError, psutil.Error):
                if linux.process_age(process.pid) <= attempt.seconds + AGE_ERROR:
                    self._kill_at[process] = now + TERM_PATIENCE
                    process.terminate()
