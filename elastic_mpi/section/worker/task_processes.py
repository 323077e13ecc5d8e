"""Finds the subprocesses of one task among those of its worker, and ends them."""

from __future__ import annotations

import contextlib
import math
import shlex
from collections.abc import Collection, Iterable

import psutil

from elastic_mpi.core.pool.messages import Subprocess
from elastic_mpi.core.text import shorten
from elastic_mpi.section.worker.handle import WorkerHandle
from elastic_mpi.section.worker.shared_state import Attempt
from elastic_mpi.site.jobs import job_steps
from elastic_mpi.site.processes import linux, process_tree

TERM_TIMEOUT = 0.5
AGE_ERROR = 0.1  # A process that is older than the task by more than this is an earlier task's.
MAX_DESCRIBED = 50


def subprocesses_of(attempt: Attempt, worker: WorkerHandle) -> list[psutil.Process]:
    """Find an attempt's subprocesses. Beside other tasks, only its own thread's can be told."""
    others = [other for other in worker.shared.attempts() if other.run_id != attempt.run_id]
    if not others:
        pids = worker.family()[1:]
    elif any(other.thread == attempt.thread for other in others):  # The tasks are coroutines.
        pids = []
    else:
        children = process_tree.children_of_thread(worker.pid, attempt.native_thread)
        pids = process_tree.with_descendants(children)
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):  # It has just ended.
            process = psutil.Process(pid)
            command = " ".join(process.cmdline())
            # That process of multiprocessing serves all tasks.
            if command and "resource_tracker" not in command:
                found.append(process)
    return found


def describe(processes: list[psutil.Process]) -> tuple[Subprocess, ...]:
    described = []
    for process in processes[:MAX_DESCRIBED]:
        with contextlib.suppress(OSError, psutil.Error):
            pid = process.pid
            command = shorten(shlex.join(process.cmdline()), 1000)
            age = linux.process_age(pid)
            memory = linux.resident_memory([pid])
            described.append(Subprocess(pid, process.status(), age, memory, command))
    return tuple(described)


class Terminations:
    """Ends the subprocesses of one worker's attempts. SIGTERM comes first, to let them tidy up."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._begun: set[int] = set()
        # The key is the run id.
        self._terminated: dict[int, tuple[float, list[psutil.Process]]] = {}
        # Daemons have lost their parents, so only their age says whose they may be.
        self._daemons: list[psutil.Process] = []

    def step(self, run_ids: Collection[int], now: float) -> None:
        """End the subprocesses of these attempts, and kill those that have had their time."""
        self._begun.intersection_update(run_ids)
        if not (run_ids or self._terminated or self._daemons):
            return
        attempts = {attempt.run_id: attempt for attempt in self._worker.shared.attempts()}
        for run_id in (attempts.keys() & run_ids) - self._begun:
            self._begin(attempts[run_id], now)
        for run_id, (due, processes) in list(self._terminated.items()):
            if now >= due or run_id not in attempts:  # Its task may be about to run again.
                del self._terminated[run_id]
                _kill(processes)
        innocent = [attempt for run_id, attempt in attempts.items() if run_id not in run_ids]
        oldest = max((attempt.seconds for attempt in innocent), default=-math.inf)
        doubtful = [daemon for daemon in self._daemons if _is_younger(daemon, oldest)]
        _kill(daemon for daemon in self._daemons if daemon not in doubtful)
        self._daemons = doubtful

    def _begin(self, attempt: Attempt, now: float) -> None:
        self._begun.add(attempt.run_id)
        found = subprocesses_of(attempt, self._worker)
        own = [process for process in found if _is_younger(process, attempt.seconds)]
        self._terminated[attempt.run_id] = now + TERM_TIMEOUT, own
        for pid in self._worker.orphans() - {process.pid for process in found}:
            with contextlib.suppress(psutil.Error):
                daemon = psutil.Process(pid)
                if _is_younger(daemon, attempt.seconds):
                    self._daemons.append(daemon)
        for process in own:
            with contextlib.suppress(psutil.Error):
                process.terminate()


def _is_younger(process: psutil.Process, seconds: float) -> bool:
    try:
        return linux.process_age(process.pid) <= seconds + AGE_ERROR
    except OSError:  # It has ended.
        return False


def _kill(processes: Iterable[psutil.Process]) -> None:
    pids = [process.pid for process in processes if process.is_running()]
    if sruns := job_steps.kill_with_descendants(pids):
        job_steps.cancel_in_the_background(sruns)
