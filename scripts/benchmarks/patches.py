"""Measures what each optimisation of Dask buys, by running with and without it."""

import os
import statistics
import sys
from collections import defaultdict
from unittest import mock

import click

from benchmarks import full_pool, overheads, report
from benchmarks.testbed import OURS
from elastic_mpi.engine.compat.probe import WITHOUT_VARIABLE
from elastic_mpi.engine.compat.uses import Patch

EXPERIMENTS = {
    "throughput": lambda size: overheads.throughput(OURS, size),
    "launch": lambda size: overheads.launch(OURS, size),
    "crowd": lambda size: full_pool.full_pool(max(2, round(100 * size))),
}
# Each row has a patch, the experiment in which it should show, the figure and its title.
ROWS = [
    (Patch.PREFETCH, "throughput", "map", "No-op tasks a second"),
    (Patch.LATE_NUMPY, "launch", "launch", "Launch of 8 ranks (s)"),
    (Patch.LATE_NUMPY, "launch", "idle memory", "Memory of an idle rank (MB)"),
    (Patch.SHARED_VERSIONS, "crowd", "admission", "All ranks admitted (s)"),
    (Patch.QUEUE_CHOICE, "crowd", "takeover", "All ranks back at work (s)"),
    (Patch.BATCHED_DEPARTURES, "crowd", "loss", "Requeue of half the ranks' tasks (s)"),
]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option("--size", default=1.0, type=click.FloatRange(0.01), help="Scale every experiment.")
def main(names, rounds, size):
    """Measure what each patch on Dask buys.

    Runs the named experiments, or all, with and without each patch.
    """
    rows = [row for row in ROWS if row[1] in (names or EXPERIMENTS)]
    runs = list(dict.fromkeys((name, off) for patch, name, *_ in rows for off in ("", patch)))
    samples = defaultdict(list)
    failed = False
    for number in range(rounds):
        for name, off in reversed(runs) if number % 2 else runs:
            with mock.patch.dict(os.environ, {WITHOUT_VARIABLE: off}):
                figures = report.measure(f"{name} without {off or 'none'}", EXPERIMENTS[name], size)
            failed |= figures is None
            for figure, value in (figures or {}).items():
                samples[name, off, figure].append(value)

    table = []
    for patch, name, figure, title in rows:
        both = samples[name, "", figure], samples[name, patch, figure]
        if all(both):
            ratio = statistics.median(both[0]) / statistics.median(both[1])
            table.append([f"`{patch}`", title, *map(report.with_spread, both), f"{ratio:.2f} x"])
    print(report.table(["Patch", "Measure", "With", "Without", "Ratio"], table))
    print(f"\nMedian (lowest to highest) of {rounds} rounds, at size {size:g}. {report.machine()}.")
    sys.exit(failed)
