"""A sweep on two sections, of which the older is warned, killed and replaced every few seconds."""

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


def warning(system, size):
    endings, gaps = max(1, round(2 * size)), random.Random(0)  # the same for every system and round
    more_than_fit = int((endings + 2) * GAP_SECONDS[1] / TASK_SECONDS) * 2 * WORKERS
    with fresh_pool(system) as pool:
        log = pool.folder / "starts"
        futures = pool.client.map(
            tasks.nap, range(more_than_fit), seconds=TASK_SECONDS, starts=str(log)
        )
        sections = collections.deque(pool.section(name, WORKERS) for name in ("first", "second"))
        pool.wait_for_workers(WORKERS)
        for number in range(endings):
            time.sleep(gaps.uniform(*GAP_SECONDS))
            victim = sections.popleft()
            send(ranks_of(victim), signal.SIGTERM)
            time.sleep(WARNING_SECONDS)
            victim.signal_all(signal.SIGKILL)
            sections.append(pool.section(f"late{number}", WORKERS))
        time.sleep(GAP_SECONDS[0])

        held = {n: future for n, future in enumerate(futures) if future.status == "finished"}
        check(any(future.status == "pending" for future in futures), "the workers ran out of tasks")
        check(list(pool.client.gather(held).values()) == list(held), "a result is wrong")
        starts = collections.Counter(log.read_text().split())
    return {"started twice": sum(count > 1 for count in starts.values())}
