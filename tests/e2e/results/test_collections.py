"""Dataframes and arrays stay right while sections come and go."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import futures_of, wait
from distributed.shuffle._exceptions import P2PConsistencyError
from harness.waiting import wait_until


@pytest.mark.slow
def test_a_2_gb_dataframe_loses_a_section_at_90_percent_and_redoes_only_what_ran(pool, gate):
    rows = 6_250_000  # of one float64: 50 MB

    def partition(number):
        gate.hold(number) if number >= 36 else gate.note(number)
        return pd.DataFrame({"x": np.full(rows, float(number))})

    pool.coordinator()
    doomed = pool.section("doomed", 2, "--memory-limit", "3GB")
    pool.section("other", 2, "--memory-limit", "3GB")
    client = pool.client(4)
    meta = pd.DataFrame({"x": [0.0]})
    parts = client.map(partition, range(36))
    wait(parts, 120)
    parts += client.map(partition, range(36, 40))
    frame = dd.from_delayed(parts, meta=meta, verify_meta=False).persist()
    gate.wait_for_starts(40)

    def all_safe():
        kept, done = pool.history().totals.kept, client.who_has()
        held = [key for key, workers in done.items() if workers]
        return len(held) >= 36 and kept["mirrored"] + kept["results"] == len(held)

    wait_until(all_safe, "the mirrors", 120)
    doomed.kill_all()
    gate.open()
    wait(futures_of(frame), 120)
    assert frame.x.sum().compute() == rows * sum(range(40))
    assert len(gate.starts()) == 42


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["transfer", "unpack"])
@pytest.mark.parametrize("shuffle", ["files", "p2p"])
def test_shuffles_and_rechunks_survive_kills_drains_and_arrivals(pool, gate, phase, shuffle):
    def pause(block, task):
        gate.hold(task) if len(gate.starts()) % 7 == 5 else gate.note(task)
        return block

    def paused(collection, when):
        if when != phase:
            return collection
        if isinstance(collection, da.Array):
            return collection.map_blocks(pause, "array", meta=collection._meta)
        return collection.map_partitions(pause, "frame", meta=collection._meta)

    random = np.random.default_rng(0)
    table = pd.DataFrame({"key": random.integers(0, 50, 20_000), "value": np.arange(20_000)})
    matrix = random.random((240, 240))
    pool.coordinator("--shuffle", shuffle)
    killed, drained = pool.section("killed", 2), pool.section("drained", 2, "--grace", "1s")
    client = pool.client(4)
    with dask.config.set({"dataframe.shuffle.method": "p2p"}):
        frame = paused(dd.from_pandas(table, npartitions=12), "transfer").shuffle("key")
        array = paused(da.from_array(matrix, chunks=(20, 240)), "transfer")
        array = array.rechunk((240, 20), method="p2p", block_size_limit=1)
        futures = [client.compute(paused(result, "unpack")) for result in (frame, array)]
    gate.wait_for_starts(6)
    assert not all(future.done() for future in futures)
    pool.section("late", 2)
    killed.kill_all()
    pool.wait_for_state("late", "active")
    assert pool.cli("drain", "drained").code == 0
    gate.open()
    shuffled, rechunked = client.gather(futures)
    pd.testing.assert_frame_equal(shuffled.sort_index(), table)
    np.testing.assert_array_equal(rechunked, matrix)
    assert drained.wait() == 0


def test_an_inconsistent_shuffle_starts_again_only_if_it_has_lost_a_worker(pool, gate):
    def spoil_the_next_barrier(dask_worker):
        """Stands in for a race that is too narrow to stage."""
        plugin = dask_worker.plugins["shuffle"]

        def barrier(*arguments):
            del plugin.barrier
            gate.note("barrier")
            raise P2PConsistencyError("No active shuffle")

        plugin.barrier = barrier

    def pause(part):
        (gate.hold if part.index[0] == 90 else gate.note)(part.index[0])
        return part

    table = pd.DataFrame({"key": [row % 7 for row in range(100)]})
    frame = dd.from_pandas(table, npartitions=10).map_partitions(pause, meta=table[:0])
    pool.coordinator("--shuffle", "p2p")
    pool.section("lasting", 1)
    doomed = pool.section("doomed", 1)
    client = pool.client(2)
    client.run(spoil_the_next_barrier)
    future = client.compute(frame.shuffle("key", shuffle_method="p2p"))
    wait_until(lambda: any("transfer" in str(k) for k in client.nbytes(summary=False)), "rows")
    doomed.kill_all()
    pool.wait_for_state("doomed", "lost")
    gate.open()
    pd.testing.assert_frame_equal(future.result(60).sort_index(), table)
    assert len(gate.starts("barrier")) == 1

    client.run(spoil_the_next_barrier)
    with pytest.raises(P2PConsistencyError):
        frame.shuffle("key", npartitions=3, shuffle_method="p2p").compute()
