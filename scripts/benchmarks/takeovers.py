"""What a change of coordinator costs, and what a client remembers for one."""

import gc
import os
import signal
import time

import psutil
from distributed import Client, wait
from harness.pool import Pool
from harness.waiting import wait_until

from benchmarks import tasks
from benchmarks.testbed import OURS, TIMEOUT, check, fresh_pool, owned_processes

WINDOW = 5000


def pause(finished, one_by_one):
    """Seconds from a SIGKILL to the coordinator's whole job until its task runs elsewhere."""
    with owned_processes() as processes:
        pool, starts = Pool(processes), processes.folder / "starts"
        sections = [pool.standby("first")]
        first = pool.contact()
        with Client(scheduler_file=str(pool.scheduler_file)) as client:
            client.wait_for_workers(1, timeout=TIMEOUT)
            running = client.submit(tasks.note_start, 0, processes.folder, key="running")
            sections += [pool.standby(name) for name in ("second", "third")]
            client.wait_for_workers(3, timeout=TIMEOUT)
            pool.wait_for_standbys(2)
            others = {"workers": ["second-0", "third-0"]}
            if one_by_one:
                held = [client.submit(tasks.no_op, n, **others) for n in range(finished)]
            else:
                held = client.map(tasks.no_op, range(finished), **others)
            wait(held, TIMEOUT)
            earlier = len(starts.read_text().splitlines())
            os.kill(first.pid, signal.SIGSTOP)
            killed_at = time.monotonic()
            sections[0].kill_all()
            wait_until(lambda: starts.read_text().count("\n") > earlier, "the task", TIMEOUT)
            (processes.folder / "end").touch()
            running.result()
            check(client.gather(held) == list(range(finished)), "a result is wrong")
            return {"seconds": float(starts.read_text().split()[-1]) - killed_at}


def clients_memory(count):
    """In windows, of each of which one future is kept, with a chain through all of them."""
    with fresh_pool(OURS) as pool:
        pool.section("only", 2)
        pool.wait_for_workers(2)
        client, kept, link, sizes = pool.client, [], 0, []
        for first in range(0, count, WINDOW):
            futures = client.map(tasks.no_op, range(first, first + WINDOW))
            link = client.submit(max, link, futures[-1])
            wait([link, *futures], TIMEOUT)
            kept.append(futures[0])
            del futures
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
        check(link.result() == first + WINDOW - 1, "the chain's result is wrong")
        return {quarter: sizes[(len(sizes) - 1) * quarter // 4] for quarter in (1, 2, 3, 4)}
