"""A sweep on two sections, of which the older is ended and replaced every few seconds."""

import collections
import random
import signal
import time

from harness.processes import send

from benchmarks import tasks
from benchmarks.testbed import check, fresh_pool, ranks_of

TASK_SECONDS = 0.5
WORKERS = 4  # in each section
GAP_SECONDS = 4, 7
WARNING_SECONDS = 1.5


def goodput(system, size):
    with fresh_pool(system) as pool:
        held, possible = _sweep(pool, endings=max(1, round(4 * size)), warned=False)
    return {"goodput": 100 * held / possible}


def warning(system, size):
    with fresh_pool(system) as pool:
        _sweep(pool, endings=max(1, round(2 * size)), warned=True)
        starts = collections.Counter((pool.folder / "starts").read_text().split())
    return {"started twice": sum(count > 1 for count in starts.values())}


def _sweep(pool, endings, warned):
    """The results held at the end, and how many the workers had time to finish."""
    gaps = random.Random(0)  # the same for every system and round
    more_than_fit = int((endings + 2) * GAP_SECONDS[1] / TASK_SECONDS) * 2 * WORKERS
    futures = pool.client.map(
        tasks.nap, range(more_than_fit), seconds=TASK_SECONDS, starts=str(pool.folder / "starts")
    )
    sections = collections.deque(pool.section(name, WORKERS) for name in ("first", "second"))
    pool.wait_for_workers(WORKERS)
    ended = {}
    for number in range(endings):
        time.sleep(gaps.uniform(*GAP_SECONDS))
        victim = sections.popleft()
        if warned:
            send(ranks_of(victim), signal.SIGTERM)
            time.sleep(WARNING_SECONDS)
        victim.signal_all(signal.SIGKILL)
        ended[victim.name] = time.monotonic()
        sections.append(pool.section(f"late{number}", WORKERS))
    time.sleep(GAP_SECONDS[0])

    held = {number: future for number, future in enumerate(futures) if future.status == "finished"}
    ended |= dict.fromkeys((section.name for section in sections), time.monotonic())
    check(any(future.status == "pending" for future in futures), "the workers ran out of tasks")
    check(list(pool.client.gather(held).values()) == list(held), "a result is wrong")
    lifetimes = [end - joined for name, end in ended.items() for joined in pool.arrivals(name)]
    return len(held), sum(max(0, lifetime) // TASK_SECONDS for lifetime in lifetimes)
