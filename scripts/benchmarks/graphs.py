"""scripts/graphs: how much finished work each shape of graph repeats when sections are killed."""

import collections
import functools
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass

import click
from harness.background import in_background

from benchmarks import frame_workloads, graph_workloads, report, tasks, xarray_workloads
from benchmarks.testbed import OURS, fresh_pool

SECTIONS, WORKERS = 2, 2  # workers in each section
TARGET = "1.05 or less"


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable
    count: int  # of slow tasks
    seconds: float  # of each


WORKLOADS = {
    "fan": Workload("Two cheap tasks behind each, then a sum", graph_workloads.fan, 80, 1.0),
    "chain": Workload("Chains of 8 MB results, then a tree", graph_workloads.chain, 80, 1.0),
    "bag": Workload("A bag fold", graph_workloads.bag, 80, 1.0),
    "shuffle": Workload("A dataframe shuffle", frame_workloads.shuffle, 200, 0.4),
    "join": Workload("A dataframe join", frame_workloads.join, 100, 0.8),
    "climatology": Workload("An xarray monthly climatology", xarray_workloads.climatology, 36, 2.2),
    "netcdf": Workload("xarray `to_netcdf`", xarray_workloads.netcdf, 36, 2.2),
    "zarr": Workload("A rechunk, then xarray `to_zarr`", xarray_workloads.zarr, 36, 2.2),
}


def run(workload, count, gap, limit):
    """`gap` is the least and most time between kills, or None. No "seconds" means unfinished."""
    with fresh_pool(OURS) as pool:
        sections = [pool.section(f"first{number}", WORKERS) for number in range(SECTIONS)]
        ends = pool.folder / "ends"
        ends.touch()
        slow = functools.partial(tasks.sleep_and_note_end, seconds=workload.seconds, ends=str(ends))
        compute, check_result = workload.build(count, slow, pool.folder)
        pool.wait_for_workers(SECTIONS * WORKERS)

        start = time.monotonic()
        future = in_background(compute)
        kills = _kill_in_turn(pool, sections, future, gap, start + limit) if gap else 0
        figures = {"kills": kills}
        if _ends_by(future, start + limit):
            result = future.result()
            figures["seconds"] = time.monotonic() - start
            check_result(result)
        return figures | {"runs": len(ends.read_text().split()) / count}


def _kill_in_turn(pool, sections, future, gap, deadline):
    """Replace the oldest section until the future is done. Returns how often."""
    gaps = random.Random(1)  # the same for every workload
    sections, kills = collections.deque(sections), 0
    while (due := time.monotonic() + gaps.uniform(*gap)) < deadline and not _ends_by(future, due):
        sections.popleft().kill_all()
        sections.append(pool.section(f"late{kills}", WORKERS))
        kills += 1
    return kills


def _ends_by(future, deadline):
    return bool(wait([future], max(0, deadline - time.monotonic())).done)


def _cells(figures, limit):
    if figures is None:
        return ["FAILED", "", ""]
    seconds = figures.get("seconds")
    took = f"unfinished at {limit:g}" if seconds is None else report.rounded(seconds)
    return [str(figures["kills"]), took, f"{figures['runs']:.2f}"]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--size", default=1.0, type=click.FloatRange(0.01), help="Scale the number of tasks.")
@click.option("--only", type=click.Choice(["undisturbed", "killed"]), help="Skip the other run.")
@click.option(
    "--gap",
    default=(6, 12),
    nargs=2,
    type=click.FloatRange(0.1),
    show_default=True,
    help="The least and most seconds between kills.",
)
@click.option(
    "--limit",
    default=120,
    type=click.FloatRange(0.1),
    show_default=True,
    help="Seconds after which a run is given up.",
)
def main(names, size, only, gap, limit):
    """Run the named workloads, or all, undisturbed and then with sections killed unwarned.

    Prints a Markdown table, and exits with 1 if a run was wrong or did not finish.
    """
    rows, failed = [], False
    for name in names or WORKLOADS:
        workload = WORKLOADS[name]
        count = max(2, round(workload.count * size))
        for how, between in ("undisturbed", None), ("killed", gap):
            if only in (None, how):
                figures = report.measure(f"{name}, {how}", run, workload, count, between, limit)
                failed |= "seconds" not in (figures or {})
                rows.append([workload.title, str(count), how, *_cells(figures, limit), TARGET])
    header = ["Workload", "Slow tasks", "Run", "Kills", "Time (s)", "Completed runs of each"]
    print(report.table([*header, "Target"], rows))
    print(
        f"\n{SECTIONS} sections of {WORKERS} workers. In a killed run the oldest is replaced every "
        f"{gap[0]:g} to {gap[1]:g} s. {report.machine()}."
    )
    sys.exit(failed)


if __name__ == "__main__":
    main(prog_name="scripts/graphs")
