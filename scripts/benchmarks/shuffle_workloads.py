"""Two exchanges in which each of `pieces` inputs has a shard for each of as many outputs.

Each returns a Dask collection, and the total that its result must add up to.
"""

import math

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

COLUMNS = 4


def dataframe(pieces, nbytes):
    rows = max(1, nbytes // (8 * COLUMNS * pieces))
    frame = dd.from_map(_partition, range(pieces), rows=rows, meta=_partition(0, 0))
    shuffled = frame.shuffle("key", shuffle_method="p2p")
    # A plain sum would let Dask's optimiser drop the shuffle and the other columns.
    return shuffled.map_partitions(_sum_of_keys, meta=("key", int)), math.comb(pieces * rows, 2)


def array(pieces, nbytes):
    width = max(1, math.isqrt(nbytes // 8) // pieces)
    side = pieces * width
    chunks = (width,) * pieces, (side,)
    rows = da.map_blocks(_rows, width, side, chunks=chunks, meta=np.empty((0, 0), int))
    # Without the limit Dask would first join small inputs, and exchange far fewer shards.
    columns = rows.rechunk((side, width), method="p2p", block_size_limit=1)
    return columns.sum(axis=0), math.comb(side * side, 2)


def _partition(number, rows):
    values = np.random.default_rng(number).random((rows, COLUMNS - 1))
    frame = pd.DataFrame(values).add_prefix("x")
    return frame.assign(key=np.arange(rows) + number * rows)


def _sum_of_keys(partition):
    return partition[["key"]].sum()


def _rows(width, side, block_id=None):
    return np.arange(width * side).reshape(width, side) + block_id[0] * width * side
