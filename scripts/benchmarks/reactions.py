"""How soon a pool answers an arrival, a cancellation and an exception."""

import signal
import time

from harness.processes import send
from harness.waiting import wait_until

from benchmarks import tasks
from benchmarks.testbed import TIMEOUT, fresh_pool


def reactions(system, size):
    with fresh_pool(system) as pool:
        pool.section("early", 1)
        pool.wait_for_workers(1)
        client, log = pool.client, pool.folder / "starts"
        log.touch()

        def start(number):
            """When the task that began as this one in order did so."""
            wait_until(lambda: log.read_text().count("\n") > number, "a task to start", TIMEOUT)
            return float(log.read_text().splitlines()[number].split()[-1])

        # Two tasks are too few for Dask's queue, so both are sent to the only worker.
        futures = client.map(tasks.note_start, range(2), folder=str(pool.folder))
        start(0)
        late = pool.section("late", 1)
        figures = {"admission": start(1) - pool.arrivals("late")[0]}

        pool.section("spare", 1)
        pool.wait_for_workers(3)
        family, killed_at = late.family(), time.monotonic()
        send(family, signal.SIGKILL)
        figures["requeue"] = start(2) - killed_at
        (pool.folder / "end").touch()
        client.gather(futures)

        [raised_at] = client.submit(tasks.raise_now).exception(TIMEOUT).args
        return {**figures, "exception": time.monotonic() - raised_at}
