"""Where a result's copy goes, and what happens when it has nowhere to go."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed.shuffle._exceptions import P2PConsistencyError

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

MB = 2**20


async def kept(pool, **counts):
    def reached():
        return all(pool.history.totals.kept.get(name) == n for name, n in counts.items())

    await pool.step()
    await pool.until(reached, f"the keeper to have {counts}")


async def test_a_big_result_is_mirrored_in_another_section_and_stays_there(pool, gate):
    first, second = await pool.section("first"), await pool.section("second")
    client = pool.client
    future = client.submit(gate.big, 1, 20 * MB, workers="first-0", allow_other_workers=True)
    await kept(pool, mirrored=1, results=0)
    await client.amm.run_once()
    assert len((await client.who_has(future))[future.key]) == 2
    await pool.kill(*first)
    await kept(pool, mirrored=0, results=1)  # with no other section, the disk takes it
    await pool.kill(*second)
    assert await pool.result(future) == b"\1" * 20 * MB
    assert len(gate.starts()) == 1


async def test_the_keeper_is_no_worker_and_serves_no_old_value(pool):
    class Counter:
        count = 0

    ranks, client = await pool.section("one"), pool.client
    old = client.submit(str, "old", key="reused")
    assert await pool.result(old) == "old"
    old.release()
    await kept(pool, results=0)
    new = client.submit(str, "new", key="reused")
    twice = [(await client.scatter({"name": value}))["name"] for value in ("first", "second")]
    actor = client.submit(Counter, actor=True)
    await pool.until(lambda: new.done() and actor.done(), "the results")
    await kept(pool, results=2)
    assert len(await client.nthreads()) == len(await client.run(int)) == 1
    await pool.kill(*ranks)
    assert await client.nthreads() == await client.run(int) == {}
    assert await client.gather([new, *twice]) == ["new", "second", "second"]
    assert await (await client.scatter({"name": "third"}))["name"] == "third"
    await pool.result(client.restart())
    await kept(pool, results=0)


@pytest.mark.parametrize("warned", [False, True])
@pytest.mark.parametrize("phase", ["transfer", "unpack"])
async def test_a_rechunk_is_right_after_a_section_leaves_in_its_midst(pool, gate, phase, warned):
    def pause(block):
        gate.hold(0) if len(gate.starts()) >= 3 else gate.note(0)
        return block

    def paused(array, when):
        return array.map_blocks(pause, meta=array._meta) if when == phase else array

    matrix = np.arange(64).reshape(8, 8)
    [leaving], _ = await pool.section("leaving"), await pool.section("lasting")
    rows = paused(da.from_array(matrix, chunks=(1, 8)), "transfer")
    future = pool.client.compute(paused(rows.rechunk((8, 1), method="p2p"), "unpack"))
    await pool.started(gate, 4)
    if warned:
        leaving.warning = "it got SIGTERM"
        await pool.step()
    else:
        await pool.kill(leaving)
    await pool.section("late")
    gate.open()
    np.testing.assert_array_equal(await pool.result(future), matrix)
    await pool.until(lambda: leaving.gone, "the rank to leave")


async def test_an_inconsistent_shuffle_starts_again_only_if_it_has_lost_a_worker(pool, gate):
    def spoil_the_next_barrier(rank):
        """Stands in for a race that is too narrow to stage."""
        plugin = rank.worker.plugins["shuffle"]

        def barrier(*arguments):
            del plugin.barrier
            gate.note("barrier")
            raise P2PConsistencyError("No active shuffle")

        plugin.barrier = barrier

    def pause(part):
        (gate.hold if part.index[0] == 90 else gate.note)(part.index[0])
        return part

    def has_transferred():
        return any(
            "transfer" in str(key) and ts.who_has for key, ts in pool.scheduler.tasks.items()
        )

    table = pd.DataFrame({"key": [row % 7 for row in range(100)]})
    frame = dd.from_pandas(table, npartitions=10).map_partitions(pause, meta=table[:0])
    [lasting], doomed = await pool.section("lasting"), await pool.section("doomed")
    spoil_the_next_barrier(lasting)
    future = pool.client.compute(frame.shuffle("key", shuffle_method="p2p"))
    await pool.until(has_transferred, "some rows")
    await pool.kill(*doomed)
    gate.open()
    pd.testing.assert_frame_equal((await pool.result(future)).sort_index(), table)
    assert len(gate.starts("barrier")) == 1

    spoil_the_next_barrier(lasting)
    again = pool.client.compute(frame.shuffle("key", npartitions=3, shuffle_method="p2p"))
    assert isinstance(await pool.result(again.exception()), P2PConsistencyError)
