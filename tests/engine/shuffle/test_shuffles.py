"""Shuffles, joins and rechunks outlive their sections, and give what Dask's own give."""

import asyncio
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, Scheduler
from harness import disk

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

MATRIX = np.arange(64).reshape(8, 8)


def table(rows=300):
    random = np.random.default_rng(1)
    keys = random.integers(0, 40, rows)
    return pd.DataFrame(
        {
            "key": keys,
            "value": random.random(rows),
            "text": [None if key % 7 == 0 else f"row {key}" for key in keys],
            "kind": pd.Categorical(keys % 3),
            "day": pd.Timestamp("2000-01-01", tz="UTC") + pd.to_timedelta(keys, "D"),
        },
        index=pd.Index(np.arange(rows) * 2, name="place"),
    )


def collections():
    frame = dd.from_pandas(table(), npartitions=5)
    gappy = frame.map_partitions(lambda part: part[(part.index < 100) | (part.index > 300)])
    cube = da.from_array(np.arange(210).reshape(5, 6, 7), chunks=((2, 0, 3), 4, 3))
    return [
        frame.shuffle("key", npartitions=7),
        gappy.shuffle("key", npartitions=60).partitions[[3, 11, 59]],
        gappy.assign(kind=gappy.text.astype("category")).shuffle("value", npartitions=3),
        frame.set_index("key", divisions=[0, 10, 20, 39]),
        frame.merge(gappy, on="key", how="outer", broadcast=False),
        cube.rechunk((5, 1, (1, 6)), method="p2p", block_size_limit=1),
        cube.astype(object).rechunk((1, 6, 7), method="p2p", block_size_limit=1)[1:3],
    ]


@pytest.mark.core
@pytest.mark.parametrize(
    ("pool", "fits"),
    [({}, True), ({"keep_limit": 30_000}, False), ({"keep_limit": 1}, False)],
    ids=["all fit", "some fit", "none fit"],
    indirect=["pool"],
)
async def test_results_equal_dasks_own_in_their_order(pool, fits):
    async def compute(client):
        with dask.config.set({"dataframe.shuffle.method": "p2p"}):
            return [await client.compute(collection) for collection in collections()]

    await pool.section("one", 2)
    ours = await asyncio.wait_for(compute(pool.client), 60)
    assert not pool.scheduler.extensions["shuffle"]._shuffles
    assert not pool.warnings if fits else any("Part of a shuffle" in w for w in pool.warnings)
    async with (
        Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as stock,
        pool.stock_worker(stock),
        Client(stock.address, asynchronous=True, set_as_default=False) as client,
    ):
        for mine, theirs in zip(ours, await compute(client), strict=True):
            if isinstance(theirs, pd.DataFrame):
                pd.testing.assert_frame_equal(mine, theirs, check_categorical=False)
            else:
                np.testing.assert_array_equal(mine, theirs, strict=True)
    await pool.until(lambda: not pool.files, "the shards to go")


def rechunk(pool, gate, hold_at, rows=None):
    """Its inputs and outputs note their starts, and wait from the start numbered `hold_at`."""

    def pause(block, phase):
        name = f"{phase}{block[0, 0]}"
        if len(gate.starts()) < hold_at:
            return gate.slow(name, block)
        gate.hold(name)
        return block

    rows = da.from_array(MATRIX, chunks=(1, 8)) if rows is None else rows
    columns = rows.map_blocks(pause, "in", meta=rows._meta).rechunk(
        (8, 1), method="p2p", block_size_limit=1
    )
    return pool.client.compute(columns.map_blocks(pause, "out", meta=rows._meta))


def inputs_run(gate):
    return sum(start.task.startswith("in") for start in gate.starts())


async def is_right(pool, gate, future):
    gate.open()
    np.testing.assert_array_equal(await pool.result(future), MATRIX)


@pytest.mark.core
@pytest.mark.parametrize("hold_at", [5, 11], ids=["transfers", "outputs"])
@pytest.mark.parametrize("warned", [False, True], ids=["killed", "drained"])
async def test_a_late_section_takes_over_where_the_first_one_left(pool, gate, hold_at, warned):
    [leaving] = await pool.section("leaving")
    future = rechunk(pool, gate, hold_at)
    await pool.started(gate, hold_at + 1)
    cut_short = gate.starts()[-1].task
    assert pool.files
    await pool.section("late")
    await pool.started(gate, hold_at + 2)  # it shares this phase
    if warned:
        leaving.warning = "it got SIGTERM"
        await pool.step()
    else:
        await pool.kill(leaving)
    await is_right(pool, gate, future)
    await pool.until(lambda: leaving.gone, "the rank to leave")
    runs = Counter(start.task for start in gate.starts())
    twice = {task for task, count in runs.items() if count > 1}
    assert {task for task in twice if task.startswith("in")} <= {cut_short}
    assert not twice or not warned


@pytest.mark.core
@pytest.mark.pool(shuffle="p2p")
@pytest.mark.parametrize("warned", [False, True], ids=["killed", "drained"])
async def test_dasks_own_can_be_chosen_and_starts_again(pool, gate, warned):
    [leaving], _ = await pool.section("leaving"), await pool.section("lasting")
    future = rechunk(pool, gate, 11)
    await pool.started(gate, 12)
    assert pool.scheduler.extensions["shuffle"].active_shuffles and not pool.files
    if warned:
        leaving.warning = "it got SIGTERM"
        await pool.step()
    else:
        await pool.kill(leaving)
    await pool.section("late")
    await is_right(pool, gate, future)
    await pool.until(lambda: leaving.gone, "the rank to leave")


@pytest.mark.core
@pytest.mark.pool(shuffle="p2p")
async def test_a_new_start_keeps_what_unfinished_inputs_wait_with(pool, gate):
    ranks = await pool.section("leaving", 2)
    late = dask.delayed(max)(dask.delayed(gate.slow)("slow", -1), dask.delayed(gate.hold)(0))
    rows = [da.from_delayed(dask.delayed(np.add)(MATRIX[:4], late), (4, 8), int), MATRIX[4:]]
    columns = da.concatenate(rows).rechunk((8, 1), method="p2p", block_size_limit=1)
    future = pool.client.compute(columns, optimize_graph=False)
    await pool.until(lambda: pool.scheduler.extensions["shuffle"].active_shuffles, "its start")
    await pool.started(gate, 2)
    await pool.kept(results=1)
    await pool.replace(ranks, "late")
    await is_right(pool, gate, future)
    assert len(gate.starts("slow")) == 1


@pytest.mark.core
@pytest.mark.parametrize("hold_at", [5, 11], ids=["transfers", "outputs"])
async def test_p2p_can_take_over_though_the_inputs_were_scattered_and_dropped(
    pool, gate, monkeypatch, hold_at
):
    await pool.section("one")
    blocks = await pool.client.scatter(np.split(MATRIX, 8))
    rows = da.concatenate([da.from_delayed(block, (1, 8), int) for block in blocks])
    future = rechunk(pool, gate, hold_at, rows)
    keys = [block.key for block in blocks]
    for block in blocks:
        block.release()
    await pool.started(gate, hold_at + 1)
    await pool.step()
    disk.unseen_by_workers(monkeypatch)
    await pool.section("blind")
    await pool.started(gate, hold_at + 2)
    await is_right(pool, gate, future)
    assert any("falls back to Dask's P2P" in warning for warning in pool.warnings)
    await pool.until(lambda: not pool.scheduler.tasks.keys() & keys, "the data to be forgotten")


async def test_the_same_shuffle_can_follow_itself_between_two_ticks(pool, gate):
    await pool.section("one")
    future = rechunk(pool, gate, 99)
    await future
    future.release()
    async with asyncio.timeout(10):
        while pool.scheduler.tasks:
            await asyncio.sleep(0.01)
    gate.folder.joinpath("starts").unlink()
    await is_right(pool, gate, rechunk(pool, gate, 99))
    assert not pool.warnings and inputs_run(gate) == 8


@pytest.mark.parametrize("damage", ["deleted", "wiped", "cut"])
async def test_lost_shards_are_made_again(pool, gate, damage):
    ranks = await pool.section("first")
    future = rechunk(pool, gate, 9)
    await pool.started(gate, 10)
    [path] = pool.files
    size = path.stat().st_size
    path.unlink() if damage == "deleted" else path.write_bytes(bytes(size * (damage == "wiped")))
    await pool.replace(ranks, "second")
    await is_right(pool, gate, future)
    [warning] = pool.warnings
    assert "A shuffle starts again" in warning and inputs_run(gate) == 16


@pytest.mark.pool(keep_limit=3000)
async def test_shards_that_do_not_fit_stay_with_their_workers_with_one_warning(pool, gate):
    await pool.section("one", 2)
    for _ in range(2):
        await is_right(pool, gate, rechunk(pool, gate, 99))
        await pool.emptied()
    [warning] = [text for text in pool.warnings if "a shuffle" in text.lower()]
    assert all(flag in warning for flag in ("--keep-limit", "--state-dir"))
    assert inputs_run(gate) == 2 * 8
    await pool.until(lambda: not pool.files, "the shards to go")


@pytest.mark.pool(keep_limit=10**7)
async def test_shards_may_need_the_room_that_their_inputs_give_up(pool, gate):
    ranks = await pool.section("one")
    matrix = da.ones((8, 125_000), chunks=(1, -1))  # 8 MB
    rows = pool.client.persist(matrix)
    await pool.kept(results=8)
    await pool.kill(*ranks)
    future = pool.client.compute(rows.rechunk((8, 25_000), method="p2p", block_size_limit=1).sum())
    del rows
    wanted = pool.scheduler.clients[pool.client.id].wants_what
    await pool.until(lambda: len(wanted) == 1, "the inputs to be let go")
    await pool.section("two")
    assert await pool.result(future) == 10**6
    assert not pool.warnings


@pytest.mark.parametrize("hold_at", [5, 11], ids=["transfers", "outputs"])
@pytest.mark.parametrize("newcomer", ["stock", "blind"])
async def test_a_worker_that_cannot_use_the_shards_brings_in_p2p(
    pool, gate, monkeypatch, newcomer, hold_at
):
    [ours] = await pool.section("ours")
    future = rechunk(pool, gate, hold_at)
    await pool.started(gate, hold_at + 1)
    assert pool.files
    await pool.kill(ours)
    if newcomer == "stock":
        async with pool.stock_worker():
            await is_right(pool, gate, future)
    else:
        disk.unseen_by_workers(monkeypatch)
        await pool.section("blind")
        await is_right(pool, gate, future)
    assert sum("falls back to Dask's P2P" in warning for warning in pool.warnings) == 1
