"""Checkpoints come before results, and the last good one stays until the next is safe."""

import shutil

import pytest
from harness import disk

import elastic_mpi
from elastic_mpi.errors import ElasticMPIError

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

MB = 10**6


def train(gate, *sizes):
    """Saves a state of each size, one for each opening of the gate. A later attempt only reads."""
    if (state := elastic_mpi.restore()) is not None or gate.is_open("restore"):
        return state and len(state)
    for step, size in enumerate(sizes):
        elastic_mpi.checkpoint(bytes(size))
        gate.hold(step)
    gate.hold("end")


async def restored(pool, gate, ranks, future):
    gate.open("restore")
    await pool.replace(ranks, "next")
    return await pool.result(future)


@pytest.mark.parametrize("blind", [False, True])
async def test_a_large_one_replaces_the_last_and_goes_with_its_task(pool, gate, monkeypatch, blind):
    if blind:
        disk.unseen_by_workers(monkeypatch)
    ranks = await pool.section("first")
    gate.open(0)
    future = pool.client.submit(train, gate, MB, 2 * MB)
    await pool.started(gate, 2)
    await pool.until(lambda: pool.store.used < 2.1 * MB, "the first to go")
    await pool.until(lambda: len(pool.files) == (not blind), "its file to go")
    assert await restored(pool, gate, ranks, future) == 2 * MB
    await pool.until(lambda: not pool.files and pool.store.used < MB, "the second to go")


@pytest.mark.pool(keep_limit=5 * MB)
async def test_it_takes_the_room_of_results_and_one_too_large_leaves_the_last(pool, gate):
    ranks = await pool.section("first")
    results = pool.client.map(gate.big, range(10, 14), nbytes=MB)
    await pool.kept(results=4)
    future = pool.client.submit(train, gate, 2 * MB, 4 * MB)
    await pool.started(gate, 1, task=0)
    await pool.kept(results=2)
    gate.open(0)
    with pytest.raises(ElasticMPIError, match=r"is not saved.*--keep-limit.*2.* MB of checkpoints"):
        await pool.result(future)
    await future.retry()
    assert await restored(pool, gate, ranks, future) == 2 * MB
    assert pool.store.used <= 5 * MB and len(await pool.result(results[0])) == MB


async def test_those_of_a_task_that_was_cancelled_and_submitted_again_count(pool, gate):
    [rank] = await pool.section("first")
    future = pool.client.submit(train, gate, 10, 20, key="train")
    await pool.started(gate, 1)
    future.release()  # which cancels it, with no answer that could reach the next future
    await pool.until(lambda: rank.worker.state.tasks["train"].state == "cancelled", "the cancel")
    future = pool.client.submit(train, gate, 10, 20, key="train")
    await pool.until(lambda: rank.worker.state.tasks["train"].state == "executing", "its return")
    gate.open(0)
    await pool.started(gate, 2)
    assert await restored(pool, gate, [rank], future) == 20


async def saves_after_9_of_10_seconds(pool, gate):
    future = pool.client.submit(train, gate, 10, 20)
    await pool.started(gate, 1)
    await pool.advance(9)
    gate.open(0)
    await pool.started(gate, 2)
    await pool.advance(1)
    return future


async def test_work_before_a_checkpoint_is_not_lost(pool, gate):
    ranks = await pool.section("first")
    await restored(pool, gate, ranks, await saves_after_9_of_10_seconds(pool, gate))
    await pool.advance(10)
    assert pool.history.compute.lost == pytest.approx(1) and pool.history.compute.useful >= 9


async def test_nor_is_it_lost_when_the_coordinator_goes_too(pool, gate):
    [rank] = await pool.section("first")
    future = await saves_after_9_of_10_seconds(pool, gate)
    await pool.end_coordinator()
    await rank.vanish()
    await pool.start_successor()
    await pool.section("next")
    assert await pool.result(future) == 20
    await pool.advance(10)
    assert pool.history.interrupted == 1 and pool.history.compute.useful >= 9


@pytest.mark.pool(keep_limit=MB, resume=True)
async def test_a_deleted_one_then_a_dead_client_then_a_full_store(pool, gate, tmp_path):
    ranks = await pool.section("first")
    future = pool.client.submit(train, gate, MB // 2)
    await pool.started(gate, 1)
    await pool.step()
    await pool.kill(*ranks)
    shutil.rmtree(next(tmp_path.glob("state/runs/*/kept")))
    checkpoints = pool.scheduler.parts.results.checkpoints
    assert await pool.result(checkpoints.get(pool.task(future), as_file=False)) == {}
    with pool.scheduler.parts.state.client_died.set_to(True):
        pool.scheduler.client_releases_keys([future.key], pool.client.id)
    await pool.section("second")
    futures = pool.client.map(gate.big, range(10, 18), nbytes=MB // 5)
    await pool.result(pool.client.gather(futures))
    await pool.kept(results=4)
    assert pool.store.used <= MB
