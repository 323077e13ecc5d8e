"""Checkpoints come before results, and the last good one stays until the next is safe."""

import contextvars
import errno
import os
import shutil
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from harness import disk

import elastic_mpi
from elastic_mpi.engine.worker import checkpoints
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.results import values
from elastic_mpi.store.results.kept import KeptStore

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
    stored = pool.scheduler.parts.results.checkpoints
    assert await pool.result(stored.get(pool.task(future), as_file=False)) == {}
    with pool.scheduler.parts.state.client_died.set_to(True):
        pool.scheduler.client_releases_keys([future.key], pool.client.id)
    await pool.section("second")
    futures = pool.client.map(gate.big, range(10, 18), nbytes=MB // 5)
    await pool.result(pool.client.gather(futures))
    await pool.kept(results=4)
    assert pool.store.used <= MB


async def test_it_outlasts_an_error_in_the_last_line_until_its_future_goes(pool, gate):
    def simulate():
        if (step := elastic_mpi.restore()) and gate.is_open("licence"):
            return step
        elastic_mpi.checkpoint(bytes(MB))
        raise ConnectionError("the licence server is down")

    await pool.section("one")
    retried, released = (pool.client.submit(simulate, pure=False) for _ in range(2))
    await pool.until(lambda: {retried.status, released.status} == {"error"}, "the errors")
    released.release()
    await pool.until(lambda: len(pool.files) == 1, "one checkpoint to go")
    gate.open("licence")
    await retried.retry()
    assert await pool.result(retried) == bytes(MB)


async def test_a_retry_does_not_go_on_from_a_checkpoint_of_another_input(pool, gate):
    def fit(sample):
        fitted_to = elastic_mpi.restore(sample)
        elastic_mpi.checkpoint(fitted_to)
        if not gate.is_open("fit"):
            raise ConnectionError
        return fitted_to == sample

    await pool.section("one")
    future = pool.client.compute(
        dask.delayed(fit)(dask.delayed(os.urandom)(16)), optimize_graph=False
    )
    await pool.until(future.done, "the error")
    await pool.advance(3)
    gate.open("fit")
    await future.retry()
    assert await pool.result(future)


@pytest.mark.parametrize("size", [10, MB])
async def test_without_a_coordinator_the_call_waits_for_the_next(pool, gate, size):
    ranks = await pool.section("first")
    future = pool.client.submit(train, gate, 5, size)
    await pool.started(gate, 1)
    await pool.end_coordinator()
    gate.open(0)
    await pool.until(saving_threads, "the task to save")
    assert not gate.starts(1)
    await pool.start_successor()
    await pool.started(gate, 1, task=1)
    await pool.end_coordinator()
    await ranks[0].vanish()
    await pool.start_successor()
    gate.open("restore")
    await pool.section("next")
    assert await pool.result(future) == size


def saving_threads():
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return sum(frame.f_code.co_name == "_try_to_save" for stack in stacks for frame, _ in stack)


@pytest.mark.parametrize("size", [10, MB])
@pytest.mark.parametrize("lasts", [False, True])
async def test_a_full_disk_is_tried_again_and_then_raises(pool, gate, monkeypatch, size, lasts):
    refusals = []

    def refusing(real):
        def write(*arguments, **options):
            if gate.is_open(0) and (lasts or len(refusals) < 3):
                refusals.append(arguments)
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments, **options)

        return write

    monkeypatch.setattr(values, "write", refusing(values.write))
    monkeypatch.setattr(KeptStore, "put", refusing(KeptStore.put))
    monkeypatch.setattr(checkpoints, "RETRY_AFTER", 0.01)
    monkeypatch.setattr(checkpoints, "GIVE_UP_AFTER", 0.1 if lasts else 60)
    ranks = await pool.section("first")
    future = pool.client.submit(train, gate, 5, size)
    await pool.started(gate, 1)
    gate.open(0)
    if lasts:
        with pytest.raises(ElasticMPIError, match=r"is not saved.*(is full|No space)"):
            await pool.result(future)
    else:
        await pool.started(gate, 1, task=1)
        assert await restored(pool, gate, ranks, future) == size
    assert len(refusals) >= 3


async def test_a_thread_of_a_task_saves_only_with_the_tasks_context(pool):
    def in_threads():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(contextvars.copy_context().run, elastic_mpi.checkpoint, 1).result()
            calls = (elastic_mpi.restore, lambda: elastic_mpi.checkpoint(2))
            return [str(thread.submit(call).exception()) for call in calls]

    await pool.section("one")
    errors = await pool.result(pool.client.submit(in_threads))
    assert all("copy_context" in error for error in errors)


@pytest.mark.parametrize("size", [10, MB])
async def test_restore_gives_the_earlier_attempts_state_also_after_a_new_one(pool, gate, size):
    def save_and_look(number):
        elastic_mpi.checkpoint(bytes([len(gate.starts())]) * number)
        gate.hold("look")
        return elastic_mpi.restore()

    ranks = await pool.section("first")
    future = pool.client.submit(save_and_look, size)
    await pool.started(gate, 1)
    await pool.replace(ranks, "second")
    await pool.started(gate, 2)
    await pool.until(lambda: len(pool.files) == (size == MB), "the first file to go")
    gate.open()
    assert await pool.result(future) == bytes(size)
