"""The limit follows the disk, and what matters most gets the room."""

import errno

import pytest
from harness.stopwatch import declare

from elastic_mpi.engine.scheduler.results import disk_watch
from elastic_mpi.store.results import files, values

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

MB = 10**6


def costly(task, nbytes=MB):
    declare(1 + task)
    return bytes([task]) * nbytes


def on_disk(pool):
    return sum(path.stat().st_size for path in pool.files if path.exists())


async def test_the_cheapest_copies_go_as_the_user_fills_the_disk_and_come_back(pool, monkeypatch):
    disk = {"size": 21 * MB}
    monkeypatch.setattr(disk_watch, "free_bytes", lambda _: disk["size"] - on_disk(pool))
    await pool.section("one")
    await pool.advance(disk_watch.MEASURE_EVERY + 1)
    await pool.kept(limit=disk["size"] // 2)
    futures = pool.client.map(costly, range(8))
    await pool.kept(results=8)
    disk["size"] = 9 * MB
    await pool.advance(disk_watch.MEASURE_EVERY + 1)
    await pool.until(lambda: len(pool.files) == 4, "half of the files to go")
    assert [bool(pool.task(future).copy) for future in futures] == [False] * 4 + [True] * 4
    disk["size"] = 100 * MB
    await pool.advance(2 * disk_watch.MEASURE_EVERY)
    await pool.kept(results=8)


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EDQUOT])
async def test_a_write_that_meets_a_full_disk_gives_half_of_the_room_back(
    pool, gate, monkeypatch, error
):
    def within_a_hidden_quota(*arguments, write=values.write, **options):
        if on_disk(pool) > 7.5 * MB:
            raise OSError(error, "no room")
        write(*arguments, **options)

    monkeypatch.setattr(values, "write", within_a_hidden_quota)
    await pool.section("one")
    futures = pool.client.map(costly, range(8))
    await pool.kept(results=8)
    futures.append(pool.client.submit(costly, 8))
    await pool.until(lambda: 3 * MB <= on_disk(pool) < 4.1 * MB, "room for the user")
    assert await pool.result(pool.client.gather(futures)) == list(map(costly, range(9)))
    assert on_disk(pool) < 4.1 * MB and not pool.history.totals.tasks["repeated"]


@pytest.mark.pool(keep_limit=int(4.01 * MB))
@pytest.mark.parametrize("comer", ["scattered", "direct", "small"])
async def test_it_takes_the_room_of_the_cheapest_large_result(pool, comer):
    ranks = await pool.section("first")
    held = pool.client.map(costly, range(4))
    await pool.kept(results=4)
    await pool.advance(3)
    if comer == "small":
        new = pool.client.submit(costly, 9, 50_000)
    else:
        new = await pool.result(pool.client.scatter(costly(9, MB // 2), direct=comer == "direct"))
    await pool.until(lambda: pool.task(new) and pool.task(new).copy, "its copy")
    assert [bool(pool.task(future).copy) for future in held] == [False, True, True, True]
    await pool.until(lambda: pool.warnings, "a warning")
    assert "--keep-limit (4.01 MB), which holds 3" in pool.warnings[0]
    await pool.kill(*ranks)
    assert (await pool.result(new))[0] == 9


async def test_no_folder_holds_all_files(pool, monkeypatch):
    monkeypatch.setattr(files, "FILES_IN_A_FOLDER", 4)
    ranks = await pool.section("first")
    futures = pool.client.map(costly, range(10))
    await pool.kept(results=10)
    assert sorted({len(list(path.parent.glob("*.dat"))) for path in pool.files}) == [3, 4]
    await pool.kill(*ranks)
    await pool.end_coordinator()
    await pool.start_successor()
    assert await pool.result(pool.client.gather(futures)) == list(map(costly, range(10)))
