"""Times shuffles through the state folder against Dask's own, with no faults."""

import contextlib
import statistics
import sys
import time

import click
from harness.waiting import wait_until

from benchmarks import report, shuffle_workloads, slow_calls
from benchmarks.testbed import OURS, TIMEOUT, Pool, check, owned_processes

WORKERS = 2
NBYTES = 256_000_000
PIECES = 32, 500
LIMIT = 900  # seconds for one shuffle
WORKLOADS = {"dataframe": shuffle_workloads.dataframe, "array": shuffle_workloads.array}
# The coordinator's flags. P2P keeps its shards out of the state folder, so one such pool is the
# baseline for both disks. That matters, as each of its 500 x 500 runs takes minutes of CPU.
POOLS = {"p2p": ["--shuffle", "p2p"], "local": [], "slow": []}


@contextlib.contextmanager
def all_pools():
    with owned_processes() as processes, contextlib.ExitStack() as clients:
        pools = {}
        for name, flags in POOLS.items():
            pool = pools[name] = Pool(OURS, processes, ["--no-dashboard", *flags], name)
            clients.callback(pool.client.close)
            preload = ["--preload", slow_calls.__name__] if name == "slow" else []
            env = {slow_calls.FOLDER_VARIABLE: f"{pool.scheduler_file}.state"}
            pool.section(f"{name}-section", WORKERS, *preload, env=env)
        for pool in pools.values():
            pool.wait_for_workers(WORKERS)
        _check_delay(pools["slow"])
        yield pools


def _check_delay(pool):
    for worker in pool.client.nthreads():
        probe = f"{pool.scheduler_file}.state/probe"
        calls = pool.client.run(slow_calls.calls_in_a_round_trip, probe, workers=[worker])[worker]
        check(calls >= 5, "a worker's calls are not all delayed")


def timed(pool, workload, pieces, nbytes):
    with pool.client.as_current():
        collection, total = workload(pieces, nbytes)
        start = time.monotonic()
        result = pool.client.compute(collection).result(LIMIT)
        seconds = time.monotonic() - start
    check(result.sum() == total, "values were lost or repeated")
    # Or this pool would clear up while the next one is timed.
    wait_until(lambda: not pool.client.run_on_scheduler(_task_count), "an empty pool", TIMEOUT)
    return seconds


def _task_count(dask_scheduler):
    return len(dask_scheduler.tasks)


def compare(pools, workload, pieces, nbytes, rounds):
    """Each pool's median time. The pools take turns, and the order flips each round."""
    samples = {name: [] for name in pools}
    for number in range(rounds):
        for name in reversed(pools) if number % 2 else pools:
            samples[name].append(timed(pools[name], workload, pieces, nbytes))
    return {name: statistics.median(times) for name, times in samples.items()}


def _cells(figures):
    if figures is None:
        return ["FAILED", "", "", "", ""]
    cells = [report.rounded(figures["p2p"])]
    for disk in "local", "slow":
        cells += [report.rounded(figures[disk]), f"{figures[disk] / figures['p2p']:.2f} x"]
    return cells


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", default=1, type=click.IntRange(1), show_default=True)
@click.option("--size", default=1.0, type=click.FloatRange(0.001), help="Scale the bytes.")
@click.option(
    "--pieces",
    default=PIECES,
    multiple=True,
    type=click.IntRange(2),
    show_default=True,
    help="The partitions before and after. May be repeated.",
)
def main(names, rounds, size, pieces):
    """Time shuffles through files, beside Dask's P2P.

    Runs the named workloads, or both. The files are on the local disk, and on a slow one.
    """
    nbytes, rows, failed = round(NBYTES * size), [], False
    with all_pools() as pools:
        for name in names or WORKLOADS:
            for pool in pools.values():
                timed(pool, WORKLOADS[name], 2 * WORKERS, 1000)  # the imports are not compared
            for count in pieces:
                case = [name, f"{count} x {count}"]
                arguments = pools, WORKLOADS[name], count, nbytes, rounds
                figures = report.measure(", ".join(case), compare, *arguments)
                failed |= figures is None
                rows.append([*case, *_cells(figures)])
    header = ["Workload", "Partitions", "P2P (s)", "Files, local disk (s)", "Ratio"]
    print(report.table([*header, "Files, slow disk (s)", "Ratio"], rows))
    print(
        f"\nMedian of {rounds} rounds, of {nbytes / 1e6:g} MB on {WORKERS} workers. The slow disk "
        f"adds {slow_calls.DELAY * 1000:g} ms to each open, read, write and close in the "
        f"state folder. {report.machine()}."
    )
    sys.exit(failed)
