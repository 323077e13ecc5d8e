"""Many sections that come to one coordinator: real ones in a burst, and simulated ones in turn."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from distributed import wait
from harness.waiting import wait_until

from benchmarks import gauge, tasks
from benchmarks.simulated import Section, simulator
from benchmarks.testbed import OURS, TIMEOUT, Arrivals, check, fresh_pool
from elastic_mpi.core.history.fold import History
from elastic_mpi.transport.control import request
from elastic_mpi.transport.scheduler_file import read_contact

FOR_EVER = 10**6  # seconds
NODES = 2000  # of the cluster on which simulated sections come and go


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


def turnover(sections, ranks=1, at_once=50):
    """Simulated sections arrive, finish some tasks and are killed in the middle of others.

    Returns what the coordinator holds at the start, and after each quarter of them.
    """
    with fresh_pool(OURS) as pool, simulator(pool) as start_section:
        coordinator, count = psutil.Process(pool.scheduler.pid), at_once * ranks
        pool.client.unregister_scheduler_plugin(Arrivals.name)  # which remembers every worker
        hosts = itertools.cycle(f"node{number}" for number in range(NODES))

        def naps(seconds, starts):
            return pool.client.map(tasks.nap, range(count), [seconds] * count, starts=str(starts))

        def wave(name):
            sections = (Section(f"{name}.{n}", ranks, host=next(hosts)) for n in range(at_once))
            processes = list(map(start_section, sections))
            _wait_for_workers(pool, count)
            wait(naps(0, pool.folder / f"{name}.short"), TIMEOUT)
            (starts := pool.folder / name).touch()
            running = naps(FOR_EVER, starts)
            wait_until(lambda: starts.read_text().count("\n") >= count, "all to start", TIMEOUT)
            for process in processes:
                process.kill()
            wait_until(lambda: not _ask(pool, "ping")["workers"], "the losses", TIMEOUT)
            pool.client.cancel(running)

        def held(quarter):
            time.sleep(2)  # for the last verdicts and hang-ups
            return {
                f"memory {quarter}": coordinator.memory_info().rss / 1e6,
                f"threads {quarter}": coordinator.num_threads(),
                f"open files {quarter}": coordinator.num_fds(),
            }

        pool.client.run_on_scheduler(gauge.fill_caches)
        wave("warm-up")
        figures, waves = held(0), max(1, sections // at_once)
        for quarter in 1, 2, 3, 4:
            for number in range(waves * (quarter - 1) // 4, waves * quarter // 4):
                wave(f"wave{number}")
            figures |= held(quarter)
            print(f"quarter {quarter}: {figures[f'memory {quarter}']:.1f} MB", file=sys.stderr)
        return figures


def _ask(pool, verb):
    return request(read_contact(pool.scheduler_file), verb, timeout=TIMEOUT)


def _wait_for_workers(pool, count):
    """`Client.wait_for_workers` fetches the details of all workers each time, which is a load."""

    def enough():
        time.sleep(0.1)
        return _ask(pool, "ping")["workers"] >= count

    wait_until(enough, f"{count} workers", TIMEOUT)


def _ended_sections(pool):
    sections = History.from_dict(_ask(pool, "status")["history"]).sections
    return sum(section.state != "active" for section in sections.values())
