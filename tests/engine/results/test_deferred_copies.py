"""A copy is off its task's path, and still no answer changes."""

import os
import threading

import dask.array as da
import numpy as np
import pytest
from distributed import futures_of, get_worker
from harness.stopwatch import declare
from harness.tasks import LONGEST

from elastic_mpi.core.results import pacing
from elastic_mpi.store.results import values

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

MB = 10**6


@pytest.fixture
def never_idle(monkeypatch):
    """No worker has time to spare, so a quick result is copied only if something needs that."""
    monkeypatch.setattr(pacing, "ALLOWANCE", 0)
    monkeypatch.setattr(pacing.CopyBacklog, "take_due", lambda *_, **__: [])


@pytest.fixture
def slow_disk(monkeypatch):
    """Workers write only once this is set."""
    ready, write = threading.Event(), values.write
    monkeypatch.setattr(values, "write", lambda *a, **k: ready.wait(LONGEST) and write(*a, **k))
    yield ready
    ready.set()


def draw(nbytes=MB, seconds=0.0):
    declare(seconds)
    return np.frombuffer(bytearray(os.urandom(nbytes)), "u1")


async def finished(pool, *futures):
    await pool.until(lambda: all(future.status == "finished" for future in futures), "results")
    return futures[0]


async def test_the_next_task_runs_while_a_copy_is_written(pool, gate, slow_disk):
    await pool.section("one")
    costly = pool.client.submit(draw, MB, seconds=1)
    await finished(pool, costly, pool.client.submit(gate.note, "next", priority=-1))
    assert not pool.files
    slow_disk.set()
    await pool.until(lambda: pool.task(costly).copy, "its copy")
    assert len(pool.files) == 1


@pytest.mark.pool(keep_limit=9 * MB)
async def test_a_wave_of_slow_copies_that_just_fits_is_kept(pool, slow_disk):
    ranks = await pool.section("first", 4)
    wave = [pool.client.submit(draw, 2 * MB, 1, workers=f"first-{n}", pure=False) for n in range(4)]
    await finished(pool, *wave)
    await pool.advance(3)
    slow_disk.set()
    await pool.kept(results=4)
    await pool.kill(*ranks)
    assert {future.status for future in wave} == {"finished"} and not pool.warnings


async def test_quick_results_are_copied_when_their_worker_is_idle(pool, monkeypatch):
    monkeypatch.setattr(pacing, "ALLOWANCE", 0)
    await pool.section("one")
    futures = pool.client.map(draw, [100_000, MB, 2 * MB])
    await pool.kept(results=len(futures))


async def test_rounds_of_quick_results_are_not_copied_until_a_drain(pool, never_idle):
    [rank] = await pool.section("first")
    x = da.ones((2, MB), chunks=(1, -1))
    for _ in range(3):
        x = pool.client.persist(x + 1)
        await finished(pool, *futures_of(x))
    assert await pool.result(pool.client.compute(x.mean())) == 4
    assert not pool.files
    rank.warning = "it got SIGTERM"
    await pool.until(lambda: rank.gone, "the drain")
    assert len(pool.files) == 2


async def test_after_a_loss_has_cost_work_no_copy_is_put_off(pool, never_idle):
    ranks = await pool.section("first")
    future = await finished(pool, pool.client.submit(draw, 20 * MB, seconds=0.3))
    assert not pool.files
    await pool.replace(ranks, "second")
    await pool.kept(results=1)
    await finished(pool, future, other := pool.client.submit(draw, MB))
    await pool.kept(results=2)
    assert other.status == "finished"


@pytest.mark.parametrize("where", ["first-0", "other-0"])
async def test_the_users_of_a_lost_quick_result_see_one_value(pool, never_idle, where):
    def digest(drawn):
        declare(1)
        return drawn[:16].tobytes()

    first, other = await pool.section("first"), await pool.section("other")
    loosely = {"allow_other_workers": True}
    drawn = await finished(pool, pool.client.submit(draw, workers="first-0", **loosely))
    assert pool.task(drawn).checksum is None
    early = await finished(pool, pool.client.submit(digest, drawn, workers=where, **loosely))
    assert pool.task(drawn).checksum is not None and not pool.files
    await pool.kill(*first, *other)
    await pool.section("next")
    late = await finished(pool, pool.client.submit(digest, drawn, pure=False))
    assert await pool.result(early) == await pool.result(late)


@pytest.mark.parametrize("as_collection", [False, True])
async def test_what_the_script_has_seen_of_a_held_random_result_stays_true(
    pool, never_idle, as_collection
):
    ranks = await pool.section("first")
    client = pool.client
    if as_collection:
        x = client.persist(da.zeros(MB, "u1", chunks=-1).map_blocks(lambda _: draw(), dtype="u1"))
        [drawn] = futures_of(x)
    else:
        drawn = client.submit(draw)
    await finished(pool, drawn)
    seen = await pool.result(client.submit(np.sum, drawn))
    await pool.replace(ranks, "second")
    assert (await pool.result(drawn)).sum() == seen


async def test_a_copy_that_a_task_overtakes_is_void(pool, gate, slow_disk, monkeypatch):
    def shift(zeros):
        zeros += 1
        gate.hold("shift")
        return zeros.mean()

    monkeypatch.setattr(pacing, "ALLOWANCE", 0)
    ranks = await pool.section("first")
    zeros = await finished(pool, pool.client.submit(np.zeros, MB))
    await pool.until(lambda: pool.store.used > 8 * MB, "its copy to begin")
    shifted = pool.client.submit(shift, zeros)
    await pool.started(gate, 1)
    slow_disk.set()
    await pool.until(lambda: pool.store.used < MB, "its copy to be given up")
    await pool.replace(ranks, "second")
    gate.open()
    assert await pool.result(shifted) == 1


async def test_a_local_path_deep_in_a_quick_result_is_found_before_its_first_use(pool, never_idle):
    def listing():
        return [*map(str, range(10**4)), get_worker().local_directory]

    await pool.section("one")
    listed = await finished(pool, pool.client.submit(listing))
    await finished(pool, pool.client.submit(len, listed))
    assert pool.task(listed).tied_to and not pool.task(listed).copy
