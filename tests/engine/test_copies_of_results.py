"""Where a result's copy goes, and what happens when it has nowhere to go."""

import dask.array as da
import numpy as np
import pytest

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
async def test_a_rechunk_is_right_after_a_section_leaves_with_its_outputs(pool, gate, warned):
    def pause(block):
        gate.hold(0) if len(gate.starts()) >= 3 else gate.note(0)
        return block

    matrix = np.arange(64).reshape(8, 8)
    [leaving], _ = await pool.section("leaving"), await pool.section("lasting")
    columns = da.from_array(matrix, chunks=(1, 8)).rechunk((8, 1), method="p2p")
    future = pool.client.compute(columns.map_blocks(pause, meta=columns._meta))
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
