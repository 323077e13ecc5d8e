"""Many ranks against one coordinator: real ones in a burst, and simulated ones by the thousand."""

import collections
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness.waiting import wait_until

from benchmarks import tasks
from benchmarks.simulated import simulator
from benchmarks.testbed import OURS, PATIENCE, check, fresh_pool, megabytes_of
from elastic_mpi.config.settings import Settings
from elastic_mpi.core.history.fold import History
from elastic_mpi.transport.control import request
from elastic_mpi.transport.scheduler_file import read_contact

FOR_EVER = 10**6  # seconds
LOSSES = 3


def burst(sections, ranks):
    """Real sections start together, while a client keeps the coordinator busy with no-ops."""
    with fresh_pool(OURS) as pool, ThreadPoolExecutor(1) as thread:
        pool.section("first", 2)
        pool.wait_for_workers(2)
        enough = threading.Event()
        load = thread.submit(_keep_busy, pool.client, enough)
        try:
            start = time.monotonic()
            names = [pool.section(f"burst{number}", ranks).name for number in range(sections)]
            _wait_for_workers(pool, 2 + sections * ranks)
        finally:
            enough.set()
        load.result()
        joined = [at for name in names for at in pool.arrivals(name)]
        return {
            "ranks joined": len(joined),
            "seconds": max(joined) - start,
            "sections given up": _ended_sections(pool),
        }


def _keep_busy(client, enough):
    for start in itertools.count(step=1000):
        numbers = list(range(start, start + 1000))
        check(client.gather(client.map(tasks.no_op, numbers)) == numbers, "a result is wrong")
        if enough.is_set():
            return


def crowd(sections, ranks):
    """Simulated sections start together, run a sweep, sit out a silence limit and suffer losses."""
    count, figures = sections * ranks, {}
    with fresh_pool(OURS) as pool, simulator(pool) as start_section:
        coordinator = psutil.Process(pool.scheduler.pid)
        start = time.monotonic()
        processes = {name: start_section(name, ranks) for name in map(str, range(sections))}
        _wait_for_workers(pool, count)
        figures["admission"] = time.monotonic() - start

        start = time.monotonic()
        naps = pool.client.map(
            tasks.nap, range(count), seconds=1, starts=str(pool.folder / "short")
        )
        check(pool.client.gather(naps) == list(range(count)), "a result is wrong")
        figures["sweep"] = time.monotonic() - start

        # Each loss must leave a free worker for each of its tasks.
        starts, busy = Starts(pool.folder / "long"), count - LOSSES * ranks
        naps = pool.client.map(tasks.nap, range(busy), seconds=FOR_EVER, starts=str(starts.path))
        wait_until(lambda: len(starts.read()) == busy, "every task to start", PATIENCE)
        figures["load"] = coordinator.cpu_percent(interval=Settings().lost_after + 1)
        figures["memory"] = megabytes_of([coordinator])
        figures["open files"] = coordinator.num_fds()

        figures["requeue"] = max(_lose_the_busiest(processes, starts) for _ in range(LOSSES))
        figures["ranks given up"] = count - LOSSES * ranks - _ask(pool, "ping")["workers"]
        check(all(nap.status == "pending" for nap in naps), "a task has failed")
    return figures


def _lose_the_busiest(processes, starts):
    """Seconds from a section's SIGKILL until the last of its tasks has started elsewhere."""
    [(victim, _)] = collections.Counter(s for s, _ in starts.read().values()).most_common(1)
    moving = [number for number, (section, _) in starts.read().items() if section == victim]
    killed_at = time.monotonic()
    processes[victim].kill()

    def restarted_at():
        latest = starts.read()
        times = [latest[number][1] for number in moving]
        return min(times) > killed_at and max(times)

    return wait_until(restarted_at, "the lost tasks to start again", PATIENCE) - killed_at


class Starts:
    """Follows the log in which simulated workers note each start of a task."""

    def __init__(self, path):
        self.path, self._latest, self._offset = path, {}, 0
        path.touch()

    def read(self):
        """The section and time of each task's latest start."""
        with self.path.open() as log:
            log.seek(self._offset)
            lines = log.read().split("\n")[:-1]
        for line in lines:
            number, worker, at = line.split()
            self._latest[number] = worker.rpartition("-")[0], float(at)
            self._offset += len(line) + 1
        return self._latest


def turnover(sections, ranks=4, at_once=10):
    """Simulated sections arrive, finish some tasks and are killed in the middle of others."""
    with fresh_pool(OURS) as pool, simulator(pool) as start_section:
        coordinator = psutil.Process(pool.scheduler.pid)

        def wave(name):
            processes = [start_section(f"{name}.{number}", ranks) for number in range(at_once)]
            _wait_for_workers(pool, at_once * ranks)
            starts, numbers = Starts(pool.folder / name), range(at_once * ranks)
            log = str(starts.path)
            pool.client.gather(
                pool.client.map(tasks.nap, numbers, seconds=0, starts=f"{log}.short")
            )
            naps = pool.client.map(tasks.nap, numbers, seconds=FOR_EVER, starts=log)
            wait_until(lambda: len(starts.read()) == len(naps), "every task to start", PATIENCE)
            for process in processes:
                process.kill()
            wait_until(lambda: not _ask(pool, "ping")["workers"], "the losses", PATIENCE)
            pool.client.cancel(naps)

        def held(when):
            time.sleep(2)  # for the last verdicts and hang-ups
            return {
                f"memory {when}": coordinator.memory_info().rss / 1e6,
                f"threads {when}": coordinator.num_threads(),
                f"open files {when}": coordinator.num_fds(),
            }

        wave("warm-up")
        before = held("before")
        waves = max(1, sections // at_once)
        for number in range(waves):
            wave(f"wave{number}")
        return {**before, **held("after")}


def _ask(pool, verb):
    return request(read_contact(pool.scheduler_file), verb, timeout=PATIENCE)


def _wait_for_workers(pool, count):
    """`Client.wait_for_workers` fetches the details of all workers each time, which is a load."""

    def enough():
        time.sleep(0.1)
        return _ask(pool, "ping")["workers"] >= count

    wait_until(enough, f"{count} workers", PATIENCE)


def _ended_sections(pool):
    sections = History.from_dict(_ask(pool, "status")["history"]).sections
    return sum(section.state != "active" for section in sections.values())
