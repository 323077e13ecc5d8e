"""What a task, a launch, an idle rank and a crash cost."""

import statistics
import sys
import time

import psutil
from harness.pool import mpirun

from benchmarks import tasks
from benchmarks.testbed import (
    OURS,
    TIMEOUT,
    System,
    check,
    fresh_pool,
    megabytes_of,
    owned_processes,
    ranks_of,
)

FUTURES = System("mpi4py.futures")
TASKS = 4000
RANKS = 8


def throughput(system, size):
    count = round(TASKS * size)
    if system is FUTURES:
        with owned_processes() as processes:
            argv = [sys.executable, "-m", "mpi4py.futures", "-m", "benchmarks.futures_peer", count]
            peer = processes.run("futures", [*mpirun(3), *argv], timeout=TIMEOUT)
            check(peer.code == 0, "mpi4py.futures failed")
            return {"map": float(peer.output.split()[-1])}

    with fresh_pool(system) as pool:
        pool.section("section", 2)
        pool.wait_for_workers(2)
        client = pool.client

        def rate(submit, numbers):
            start = time.monotonic()
            futures = submit(numbers)
            check(client.gather(futures) == list(numbers), "a result is wrong")
            seconds = time.monotonic() - start
            client.cancel(futures)  # waits, so that releasing them is no part of the next figure
            return len(numbers) / seconds

        def with_map(numbers):
            return client.map(tasks.no_op, numbers)

        def with_submit(numbers):
            return [client.submit(tasks.no_op, number) for number in numbers]

        rate(with_map, range(-100, 0))
        return {
            "map": rate(with_map, range(count)),
            "submit": rate(with_submit, range(count, count + count // 2)),
        }


def cost_of_a_task(count):
    """One `map` of no-ops on two workers, with every result held to the end."""
    with fresh_pool(OURS) as pool:
        pool.section("section", 2)
        pool.wait_for_workers(2)
        client, coordinator = pool.client, psutil.Process(pool.scheduler.pid)
        client.gather(client.map(tasks.no_op, range(-1000, 0)))
        before, start = coordinator.memory_info().rss, time.monotonic()
        futures = client.map(tasks.no_op, range(count))
        check(client.gather(futures) == list(range(count)), "a result is wrong")
        seconds, grown = time.monotonic() - start, coordinator.memory_info().rss - before
        return {"time": 1e3 * seconds / count, "memory": grown / 1e3 / count}


def launch(system, size):
    count = max(2, round(RANKS * size))
    with fresh_pool(system) as pool:
        start = time.monotonic()
        section = pool.section("section", count)
        pool.wait_for_workers(count)
        seconds = max(pool.arrivals("section")) - start
        time.sleep(1)  # for anything that start-up has left to end
        ranks = ranks_of(section)
        check(len(ranks) == count, f"found {len(ranks)} of {count} ranks")
        children = [child for rank in ranks for child in rank.children(recursive=True)]
        return {"launch": seconds, "idle memory": megabytes_of(ranks + children) / count}


def crash(system, size):
    with fresh_pool(system) as pool:
        pool.section("section", 1)
        pool.wait_for_workers(1)
        markers = [str(pool.folder / f"crash{number}") for number in range(max(1, round(3 * size)))]
        pauses = [pool.client.submit(tasks.crash_once, path).result(TIMEOUT) for path in markers]
        return {"crash": statistics.median(pauses)}
