"""An array reduction and a dataframe shuffle on two workers, with no faults."""

import math
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.testbed import check, fresh_pool, megabytes_of

PIECES = 32
ROWS, COLUMNS = 500_000, 8  # of each piece: 32 MB


def bulk(system, size):
    figures = {}
    with fresh_pool(system) as pool:
        pool.section("section", 2)
        pool.wait_for_workers(2)
        # The reduction is so brief that a virtual machine's first touch of its memory swamps it.
        for name, compute, repeats in ("array", _reduce, 5), ("shuffle", _shuffle, 1):
            compute(2, 1000)  # the imports are not what is compared
            pieces = max(2, round(PIECES * size))
            runs = [_watch(pool.family(), compute, pieces, ROWS) for _ in range(repeats)]
            seconds, peak = map(statistics.median, zip(*runs, strict=True))
            figures |= {f"{name} time": seconds, f"{name} memory": peak}
    return figures


def _watch(processes, compute, *arguments):
    """How long `compute` takes, and the peak memory of the processes meanwhile."""
    finished = threading.Event()

    def peak():
        most = megabytes_of(processes)
        while not finished.wait(0.1):
            most = max(most, megabytes_of(processes))
        return most

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(peak)
        start = time.monotonic()
        try:
            compute(*arguments)
            seconds = time.monotonic() - start
        finally:
            finished.set()
        return seconds, watcher.result()


def _reduce(pieces, rows):
    import dask.array as da

    x = da.random.default_rng(0).random((pieces * rows, COLUMNS), chunks=(rows, COLUMNS))
    deviation = (x - x.mean(axis=0)).std().compute()  # needs all of x in memory at once
    check(math.isclose(deviation, 12**-0.5, rel_tol=0.02), "the reduction is wrong")


def _shuffle(pieces, rows):
    import dask.dataframe as dd

    frame = dd.from_map(_partition, range(pieces), rows=rows, meta=_partition(0, 0))
    # A plain sum would let Dask's optimiser drop the shuffle and the other columns.
    sums = frame.shuffle("key").map_partitions(_sum_of_keys, meta=("key", int)).compute()
    check(sums.sum() == math.comb(pieces * rows, 2), "the shuffle lost or repeated rows")


def _partition(number, rows):
    import numpy as np
    import pandas as pd

    values = np.random.default_rng(number).random((rows, COLUMNS - 1))
    frame = pd.DataFrame(values, columns=[f"x{column}" for column in range(COLUMNS - 1)])
    return frame.assign(key=np.arange(number * rows, (number + 1) * rows))


def _sum_of_keys(partition):
    return partition[["key"]].sum()
