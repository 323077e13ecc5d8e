"""One run of a workload on one system, while its jobs are killed and replaced."""

import collections
import functools
import json
import time
from concurrent.futures import wait
from enum import StrEnum

from harness.background import in_background

from benchmarks import notes
from benchmarks.testbed import OURS, Pool, check, owned_processes

SECTIONS, WORKERS = 2, 2  # workers in each section


class Condition(StrEnum):
    """Which jobs are killed."""

    UNDISTURBED = "none"
    SECTIONS = "sections"  # the scheduler is a process of its own, and is spared
    ALL = "all"  # the scheduler is in a section's job


class Jobs:
    """The live sections, oldest first."""

    def __init__(self, system, processes, condition):
        self._all_may_lead = condition is Condition.ALL and system is OURS
        self.killed_at, self._live = {}, collections.deque()
        if condition is Condition.ALL:
            self.pool = Pool(system, processes, [], "job0", WORKERS, _named("job0"))
            self._live.append(self.pool.scheduler)
        else:
            self.pool = Pool(system, processes, [])
        while len(self._live) < SECTIONS:
            self._launch(leads=False)

    def replace_oldest(self):
        victim = self._live.popleft()
        victim.kill_all()
        self.killed_at[victim.name] = time.monotonic()
        self._launch(leads=victim is self.pool.scheduler)

    def worker_seconds(self, start, end):
        """Of each worker from when it joined the pool until it was killed."""
        names = [*self.killed_at, *(job.name for job in self._live)]
        firsts, total = names[:SECTIONS], 0.0
        for name in names:
            arrivals = [start] * WORKERS if name in firsts else self.pool.arrivals(name)
            until = min(end, self.killed_at.get(name, end))
            total += sum(max(0.0, until - joined) for joined in arrivals)
        return total

    def _launch(self, leads):
        name = f"job{len(self.killed_at) + len(self._live)}"
        launch = self.pool.leading_section if leads or self._all_may_lead else self.pool.section
        self._live.append(launch(name, WORKERS, env=_named(name)))


def _named(section):
    return {notes.SECTION_VARIABLE: section}


def run(system, condition, workload, count, gap, limit):
    """Its figures. They have "seconds" if it has finished, and "error" if it has raised."""
    with owned_processes() as processes:
        jobs = Jobs(system, processes, condition)
        with jobs.pool.client:
            path = processes.folder / "notes"
            path.touch()
            slow = functools.partial(notes.slow, seconds=workload.seconds, path=str(path))
            compute, check_result = workload.build(count, slow, jobs.pool)
            jobs.pool.wait_for_workers(SECTIONS * WORKERS)

            start = time.monotonic()
            future = in_background(lambda: (compute(), time.monotonic()))
            due = start + (limit if condition is Condition.UNDISTURBED else gap / 2)
            while due < start + limit and not _ends_by(future, due):
                if path.stat().st_size:  # on a busy machine the client may not have connected yet
                    jobs.replace_oldest()
                due += gap
            has_ended = _ends_by(future, start + limit)

            figures = {"kills": len(jobs.killed_at)} | notes.tally(path.read_text(), jobs.killed_at)
            if has_ended and (error := future.exception()):
                return figures | {"error": error, "failed after": time.monotonic() - start}
            if has_ended:
                result, end = future.result()
                check_result(result)
                check(figures["completed"] == count, "a slow task has left no note")
                figures |= {"seconds": end - start, "alive": jobs.worker_seconds(start, end)}
                figures |= _figures_by_status(jobs.pool) if system is OURS else {}
            return figures


def _ends_by(future, deadline):
    return bool(wait([future], max(0, deadline - time.monotonic())).done)


def _figures_by_status(pool):
    command = ["elastic-mpi", "status", "--json", "--scheduler-file", pool.scheduler_file]
    status = json.loads(pool.processes.run("status", command).output)
    tasks = status["tasks"]
    runs = 1 + tasks["repeated"] / max(1, tasks["finished"])
    return {"status": 100 * status["compute"]["goodput"], "runs of all": runs}
