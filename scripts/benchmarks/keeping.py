"""Work whose results the script holds, on two workers with no faults. dask-mpi keeps no copies."""

import functools
import statistics
import time

from distributed import wait
from harness.waiting import wait_until

from benchmarks.testbed import OURS, check, fresh_pool

REPEATS = 3


def keeping(system, size):
    timed = {
        "persist": _persist,
        "persist and sum": _persist_and_sum,
        "rounds": _rounds,
        "small results": functools.partial(_map, _small, 1500),
        "records": functools.partial(_map, _records, 100),
        "scatter": _scatter,
    }
    with fresh_pool(system) as pool:
        pool.section("section", 2)
        pool.wait_for_workers(2)
        return {name: _seconds(pool.client, work, size, REPEATS) for name, work in timed.items()}


def slow_disk(system, size):
    with fresh_pool(system) as pool:
        preload = ["--preload", "benchmarks.slow_writes"] if system is OURS else []
        pool.section("section", 2, *preload)
        pool.wait_for_workers(2)
        return {"slow disk": _seconds(pool.client, functools.partial(_map, _slow, 60), size, 1)}


def _seconds(client, prepare, size, repeats):
    times = []
    for scale in [0.01] + [size] * repeats:  # The imports are not what is compared.
        work = prepare(client, scale)
        start = time.monotonic()
        held = work()
        times.append(time.monotonic() - start)
        del held, work
        wait_until(lambda: not client.nbytes(), "the results to go")
    return statistics.median(times[1:])


def _array(size):
    import dask.array as da

    return da.random.default_rng().random((max(2, round(32 * size)), 4 * 10**6), chunks=(1, -1))


def _finished(collection):
    check(all(future.status == "finished" for future in wait(collection).done), "a task failed")
    return collection


def _persist(client, size):
    return lambda: _finished(_array(size).persist())


def _persist_and_sum(client, size):
    def work():
        x = _array(size).persist()
        check(abs(x.mean().compute() - 0.5) < 0.01, "the mean is wrong")
        return x

    return work


def _rounds(client, size):
    def work():
        x = _array(size).persist()
        for _ in range(8):
            x = _finished((x * 1.01 + 1).persist())
        return x

    return work


def _map(function, count, client, size):
    return lambda: _finished(client.map(function, range(max(2, round(count * size))), pure=False))


def _scatter(client, size):
    import numpy as np

    arrays = list(np.random.default_rng().random((max(2, round(16 * size)), 4 * 10**6)))
    return lambda: client.scatter(arrays)


def _small(seed):
    import numpy as np

    return np.random.default_rng(seed).random(12_500)


def _records(seed):
    return [{"id": seed + n, "name": f"item {n}", "value": n / 3} for n in range(20_000)]


def _slow(seed):
    import numpy as np

    time.sleep(0.2)
    return np.full(20 * 10**6, seed, "u1")
