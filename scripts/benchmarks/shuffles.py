"""scripts/shuffles: shuffles through the state folder against Dask's own, with no faults."""

import contextlib
import statistics
import sys
import time

import click
from harness.waiting import wait_until

from benchmarks import report, shuffle_workloads, slow_opens
from benchmarks.testbed import OURS, PATIENCE, Pool, check, owned_processes

WORKERS = 2
NBYTES = 256_000_000
PIECES = 32, 500
WORKLOADS = {"dataframe": shuffle_workloads.dataframe, "array": shuffle_workloads.array}
METHODS = {"p2p": ["--shuffle", "p2p"], "files": []}  # the coordinator's flags
DISKS = {"local": "1.1 x or less", "slow": "1.5 x or less"}  # and their targets


@contextlib.contextmanager
def pool_for_each_method(disk):
    with owned_processes() as processes, contextlib.ExitStack() as clients:
        pools = {}
        for method, flags in METHODS.items():
            pool = pools[method] = Pool(OURS, processes, flags, method)
            clients.callback(pool.client.close)
            preload = ["--preload", slow_opens.__name__] if disk == "slow" else []
            env = {slow_opens.FOLDER_VARIABLE: f"{pool.scheduler_file}.state"}
            pool.section(f"{method}-section", WORKERS, *preload, env=env)
        for pool in pools.values():
            pool.wait_for_workers(WORKERS)
            if disk == "slow":
                _check_delay(pool)
        yield pools


def _check_delay(pool):
    for worker in pool.client.nthreads():
        probe = f"{pool.scheduler_file}.state/probe"
        seconds = pool.client.run(slow_opens.quickest_open, probe, workers=[worker])[worker]
        check(seconds >= slow_opens.DELAY, "a worker's opens are not delayed")


def timed(pool, workload, pieces, nbytes):
    with pool.client.as_current():
        collection, total = workload(pieces, nbytes)
        start = time.monotonic()
        result = pool.client.compute(collection).result(PATIENCE)
        seconds = time.monotonic() - start
    check(result.sum() == total, "values were lost or repeated")
    # Or this pool would clear up while the other one is timed.
    wait_until(lambda: not pool.client.run_on_scheduler(_task_count), "an empty pool", PATIENCE)
    return seconds


def _task_count(dask_scheduler):
    return len(dask_scheduler.tasks)


def compare(pools, workload, pieces, nbytes, rounds, turn):
    """Each method's median time. `turn` decides which goes first."""
    samples = {method: [] for method in pools}
    for number in range(turn, turn + rounds):
        for method in reversed(pools) if number % 2 else pools:
            samples[method].append(timed(pools[method], workload, pieces, nbytes))
    return {method: statistics.median(times) for method, times in samples.items()}


def _cells(figures):
    if figures is None:
        return ["FAILED", "", ""]
    p2p, files = figures["p2p"], figures["files"]
    return [report.rounded(p2p), report.rounded(files), f"{files / p2p:.2f} x"]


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
@click.option("--disk", "only", type=click.Choice(list(DISKS)), help="Skip the other disk.")
def main(names, rounds, size, pieces, only):
    """Time the named workloads, or both, on a pool with --shuffle p2p and on a default one.

    Prints a Markdown table. Use an idle machine.
    """
    nbytes, rows, failed = round(NBYTES * size), [], False
    for disk in [only] if only else DISKS:
        with pool_for_each_method(disk) as pools:
            for name in names or WORKLOADS:
                for pool in pools.values():
                    timed(pool, WORKLOADS[name], 2 * WORKERS, 1000)  # imports are not compared
                for count in pieces:
                    case = [name, f"{count} x {count}", disk]
                    arguments = pools, WORKLOADS[name], count, nbytes, rounds, len(rows)
                    figures = report.measure(", ".join(case), compare, *arguments)
                    failed |= figures is None
                    rows.append([*case, *_cells(figures), DISKS[disk]])
    header = ["Workload", "Partitions", "Disk", "p2p (s)", "files (s)", "Ratio", "Target"]
    print(report.table(header, rows))
    print(
        f"\nMedian of {rounds} rounds, of {nbytes / 1e6:g} MB on {WORKERS} workers. The slow disk "
        f"adds {slow_opens.DELAY * 1000:g} ms to each open in the state folder. {report.machine()}."
    )
    sys.exit(failed)


if __name__ == "__main__":
    main(prog_name="scripts/shuffles")
