"""Persists two large tables and joins them, while sections are killed."""

import logging
import os
import sys

import click
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import wait

from benchmarks import report, trials
from benchmarks.headline import Workload
from benchmarks.testbed import OURS, check

ROWS, COLUMNS = 390_625, 16  # of a partition: 50 MB
MOST_RUNS = 1.05


def persist_and_join(count, slow, folder):
    """Each row on the left has one partner on the right. Three columns of each side are joined."""
    half = count // 2
    meta = _partition(0, half, rows=0)

    def load(number):
        with slow(number):
            return _partition(number, half)

    def compute():
        sides = range(half), range(half, 2 * half)
        tables = dask.persist(*(dd.from_map(load, side, meta=meta) for side in sides))
        wait(tables)
        left, right = (table[["row", "x0", "x1"]] for table in tables)
        joined = left.merge(right, on="row", broadcast=False)
        return joined.map_partitions(_summary).compute().sum().to_dict()

    def check_result(found):
        check(found == {"rows": half * ROWS, "matched": half * ROWS}, f"the join gave {found}")

    return compute, check_result


def _partition(number, half, rows=ROWS):
    values = np.random.default_rng(number).random((COLUMNS - 1, rows))
    row = np.arange(rows) + number % half * ROWS
    columns = {f"x{column}": each for column, each in enumerate(values)}
    return pd.DataFrame({"row": row, **columns, "x0": row / 2})


def _summary(joined):
    matched = (joined.x0_x == joined.row / 2) & (joined.x0_y == joined.row / 2)
    return pd.DataFrame({"rows": [len(joined)], "matched": [matched.sum()]})


@click.command()
@click.option("--size", default=20.0, type=click.FloatRange(0.1), show_default=True, help="In GB.")
@click.option(
    "--gap",
    default=15.0,
    type=click.FloatRange(0.1),
    show_default=True,
    help="Seconds between kills. The first comes after half of that.",
)
def main(size, gap):
    """Persist and join more data than the workers' memory holds, while sections are killed.

    Needs three times the size free in TMPDIR. Exits with 1 if tasks ran over 1.05 times each.
    """
    logging.disable(logging.ERROR)
    # Each section would otherwise take the whole machine's memory for its own.
    share = psutil.virtual_memory().total // (2 * trials.SECTIONS * trials.WORKERS)
    os.environ["DASK_ELASTIC_MPI__MEMORY_LIMIT"] = str(share)
    count = 2 * round(size * 1e9 / (2 * ROWS * COLUMNS * 8))
    workload = Workload("", persist_and_join, count, seconds=0.25)
    arguments = OURS, trials.Condition.SECTIONS, workload, count, gap, 120 + 60 * size
    figures = report.measure("gigabytes", trials.run, *arguments)
    if not figures or "seconds" not in figures:
        sys.exit(1)
    header = ["Data", "Kills", "Time (s)", "Runs of each partition's load", "Runs of each task"]
    runs = figures["runs"], figures["runs of all"]
    cells = [f"{size:g} GB", str(figures["kills"]), f"{figures['seconds']:.0f}"]
    print(report.table(header, [cells + [f"{each:.3f}" for each in runs]]))
    print(f"\nOne run, with a kill every {gap:g} s. {report.machine()}.")
    sys.exit(max(runs) > MOST_RUNS)
