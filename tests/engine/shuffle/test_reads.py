"""A shuffle reads the state folder in few calls, and each byte about once."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

PIECES = 48
SHARD = 4096  # These are numbers of 8 bytes.


@pytest.fixture
def reads(monkeypatch):
    """It has the size of each read of a worker's file in the state folder."""
    sizes = []
    preadv = os.preadv

    def counted(descriptor, *arguments):
        size = preadv(descriptor, *arguments)
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".dat"):
            sizes.append(size)
        return size

    monkeypatch.setattr(os, "preadv", counted)
    return sizes


def frame(step):
    def part(number):
        rows = PIECES * SHARD // 2  # The index is the other half.
        return pd.DataFrame({"key": (np.arange(rows) + number * rows) * step})

    return dd.from_map(part, range(PIECES), meta=part(0)[:0])


def shuffle():
    return frame(1).shuffle("key").map_partitions(len), PIECES, PIECES**2 * SHARD // 2


def join():
    joined = frame(1).merge(frame(2), on="key", broadcast=False)
    return joined.map_partitions(len), 2 * PIECES, PIECES**2 * SHARD // 4


def rechunk():
    cube = da.ones((PIECES, 6, 8 * SHARD), chunks=(1, -1, -1))
    columns = cube.rechunk((-1, 1, SHARD), method="p2p", block_size_limit=1)
    return columns.sum(axis=0), PIECES, cube.size


@pytest.mark.pool(without="prefetch")  # It would send neighbouring outputs to a worker by chance.
@pytest.mark.parametrize("workload", [shuffle, join, rechunk])
async def test_reads_grow_with_the_inputs_and_not_with_the_outputs(pool, reads, workload):
    await pool.section("one", 3)
    with dask.config.set({"dataframe.shuffle.method": "p2p"}):
        collection, inputs, total = workload()
        assert (await pool.result(pool.client.compute(collection))).sum() == total
    # One by one, an input's shards would take 2 * PIECES reads.
    assert inputs <= len(reads) <= 30 * inputs
    data = inputs * PIECES * SHARD * 8
    assert data <= sum(reads) <= 1.6 * data
