"""Workloads of the form in graph_workloads.py, on dataframes whose partitions are slow to load."""

import dask.dataframe as dd
import numpy as np
import pandas as pd

ROWS = 50_000  # of a partition: 1.2 MB
KEYS = 997


def shuffle(count, slow, folder):
    frame = _frame(range(count), slow).shuffle("key", npartitions=max(2, count // 10))

    def check(totals):
        # A key whose rows reached two partitions would be here twice.
        pd.testing.assert_frame_equal(totals.sort_index(), _totals(_table(range(count))))

    return frame.map_partitions(_totals).compute, check


def join(count, slow, folder):
    """Each row on the left has its own partner on the right, and the client gets them all."""
    sides = range(count // 2), range(count // 2, count)
    left, right = (_frame(side, slow) for side in sides)

    def joined(left, right, **options):
        right = right.assign(row=right.row - len(sides[0]) * ROWS)
        return left.merge(right, on="row", **options)

    def check(result):
        result = result.sort_values("row", ignore_index=True)
        pd.testing.assert_frame_equal(result, joined(*map(_table, sides)))

    return joined(left, right, broadcast=False).compute, check


def _partition(number):
    generator = np.random.default_rng(number)
    keys, values = generator.integers(KEYS, size=ROWS), generator.normal(size=ROWS)
    return pd.DataFrame({"key": keys, "row": np.arange(ROWS) + number * ROWS, "value": values})


def _slow_partition(number, slow):
    with slow(number):
        return _partition(number)


def _frame(numbers, slow):
    return dd.from_map(_slow_partition, numbers, slow=slow, meta=_partition(0)[:0])


def _table(numbers):
    return pd.concat(map(_partition, numbers), ignore_index=True)


def _totals(table):
    return table.groupby("key").agg({"row": "sum", "value": "max"})
