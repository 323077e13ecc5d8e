"""What is in a run's way: mended if a new worker will do, and otherwise said once."""

import warnings

import dask
import pytest
from distributed.core import Status
from harness.stopwatch import declare

from elastic_mpi.core.failures.healing import PAUSE_TIMEOUT
from elastic_mpi.core.progress import stalls
from elastic_mpi.core.progress.forecast import STRAGGLER_FROM

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]


def standing(pool):
    return pool.scheduler.parts.commands.present().stalls


def takes(seconds, gate, task):
    declare(seconds)
    return gate.hold(task)


async def pause(pool, rank):
    rank.worker.status = Status.paused
    ws = pool.scheduler.workers[rank.worker.address]
    await pool.until(lambda: ws.status is Status.paused, "the pause")


async def submit(pool, *call, **options):
    future = pool.client.submit(*call, **options)
    await pool.until(lambda: pool.where(future), "its submission")
    return future


@pytest.mark.parametrize(
    ("needs", "said"),
    [
        ({"resources": {"GPU": 1}}, "the resources GPU=1, which no worker offers."),
        ({"resources": {"RAM": 8}}, "RAM=8, which no worker offers (the most is RAM=4)"),
        ({"workers": ["late-0"]}, "the worker late-0 (workers=), which is not in the pool"),
    ],
)
async def test_a_need_that_nobody_meets_is_said_once_and_while_it_lasts(pool, gate, needs, said):
    await pool.section("one", resources={"RAM": 4})
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        futures = pool.client.map(gate.note, range(3), **needs)
        await pool.placed(futures[-1], "no-worker")
        await pool.advance(stalls.TIMEOUT - 1)
        assert standing(pool) == []
        await pool.advance(stalls.IDLE_TIMEOUT + 5)
        [text] = standing(pool)
        assert said in text and pool.warnings == [text]
        await pool.section("late", resources={"GPU": 1, "RAM": 8})
        await pool.result(pool.client.gather(futures))
    assert [str(each.message) for each in told if said in str(each.message)] == [
        f"elastic-mpi: {text}"
    ]
    await pool.advance(1)
    assert standing(pool) == []


async def test_a_resource_that_is_only_in_use_is_no_stall(pool, gate):
    await pool.section("one", nthreads=2, resources={"GPU": 1})
    futures = pool.client.map(gate.hold, range(4), resources={"GPU": 1})
    await pool.started(gate, 1)
    await pool.advance(stalls.IDLE_TIMEOUT + 5)
    assert (pool.warnings, len(futures)) == ([], 4)


@pytest.mark.parametrize(("usual", "said_after"), [(0.5, STRAGGLER_FROM), (3, 30)])
async def test_a_task_that_takes_ten_times_as_long_as_its_siblings(pool, gate, usual, said_after):
    await pool.section("one", 2)
    for task in range(1, 5):
        gate.open(task)
    futures = pool.client.map(takes, [usual] * 5, [gate] * 5, range(5))
    await pool.result(pool.client.gather(futures[1:]))
    await pool.started(gate, 5)
    await pool.advance(said_after - 1)
    assert pool.warnings == []
    await pool.advance(5)
    [text] = pool.warnings
    assert text.startswith(f"Task {futures[0].key}, takes(") and "4 finished siblings" in text
    assert pool.scheduler.parts.commands.present().time_left is None
    gate.open()
    await pool.result(futures[0])
    await pool.advance(1)
    assert standing(pool) == []


async def test_work_that_waits_for_a_first_worker_is_said(pool):
    future = await submit(pool, abs, 1)
    await pool.advance(stalls.IDLE_TIMEOUT + 2)
    [text] = pool.warnings
    assert f"{future.key} waits for a worker, and the pool has none" in text


@pytest.mark.parametrize(("duration", "count"), [(None, 1), ("1h", 0)])
async def test_work_that_waits_long_behind_a_task_is_said_unless_that_was_declared(
    pool, gate, monkeypatch, duration, count
):
    monkeypatch.setattr(stalls, "BUSY_TIMEOUT", 40)
    await pool.section("one")
    with dask.annotate(**({"duration": duration} if duration else {})):
        held = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.advance(45)
    behind = await submit(pool, gate.note, 1)
    await pool.advance(35)
    assert pool.warnings == []
    await pool.advance(20)
    assert [f"of 1 running is {held.key}" in text for text in pool.warnings] == [True] * count
    assert not behind.done()


async def test_the_rate_and_the_time_left_of_a_sweep(pool, gate):
    await pool.section("one", 2)
    futures = pool.client.map(takes, [4] * 20, [gate] * 20, range(20))
    assert pool.scheduler.parts.commands.present().time_left is None
    for wave in range(3):
        await pool.started(gate, 2 * wave + 2)
        await pool.advance(4)
        for start in gate.starts():
            gate.open(start.task)
    await pool.started(gate, 8)
    await pool.until(lambda: sum(future.done() for future in futures) == 6, "six results")
    present = pool.scheduler.parts.commands.present()
    assert present.rate == pytest.approx(0.5, rel=0.05)
    assert present.time_left == pytest.approx(14 * 4 / 2, rel=0.05)


@pytest.mark.parametrize("pool", [{}, {"keep": False}], indirect=True)
async def test_a_paused_worker_is_replaced_once_work_waits_and_loses_nothing(pool, gate):
    paused, _ = await pool.section("one", 2)
    result = pool.client.submit(gate.note, "cheap", workers=["one-0"], allow_other_workers=True)
    await pool.placed(result, "memory")
    await pause(pool, paused)
    await pool.advance(2 * PAUSE_TIMEOUT)
    assert paused.serial == 0
    futures = pool.client.map(gate.hold, range(4))
    await pool.started(gate, 2)
    await pool.advance(PAUSE_TIMEOUT + 1)
    await pool.until(lambda: paused.serial == 1, "its replacement")
    gate.open()
    assert await pool.result(pool.client.gather([result, futures])) == ["cheap", [0, 1, 2, 3]]
    assert len(gate.starts()) == 5


async def test_a_paused_worker_that_runs_a_task_or_recovers_is_left_alone(pool, gate):
    [rank] = await pool.section("one")
    held = pool.client.submit(gate.hold, "held")
    await pool.started(gate, 1)
    await pause(pool, rank)
    waiting = await submit(pool, gate.note, "waiting")
    await pool.advance(2 * PAUSE_TIMEOUT)
    gate.open()
    await pool.result(held)
    await pool.advance(PAUSE_TIMEOUT - 1)
    rank.worker.status = Status.running
    await pool.result(waiting)
    await pool.advance(5)
    assert rank.serial == 0


@pytest.mark.pool(keep=False)
async def test_scattered_data_outlives_the_replacement_of_the_only_worker(pool, gate):
    [rank] = await pool.section("one")
    data = await pool.result(pool.client.scatter("data"))
    await pause(pool, rank)
    future = await submit(pool, gate.note, data)
    await pool.advance(PAUSE_TIMEOUT + 1)
    assert (await pool.result(future), rank.serial) == ("data", 1)


async def test_a_paused_worker_that_has_an_actor_stays_and_is_named(pool, gate):
    [rank] = await pool.section("one")
    actor = pool.client.submit(dict, actor=True)
    await pool.placed(actor, "memory")
    await pause(pool, rank)
    future = await submit(pool, gate.note, 0)
    await pool.advance(PAUSE_TIMEOUT + 5)
    [text] = standing(pool)
    assert "is paused" in text and "1 result that cannot be saved" in text
    rank.worker.status = Status.running
    assert (await pool.result(future), rank.serial) == (0, 0)


async def test_workers_that_pause_as_they_start_are_not_replaced_for_ever(pool, gate):
    [rank] = await pool.section("one")
    await pause(pool, rank)
    future = await submit(pool, gate.note, 0, resources={"later": 1})
    await pool.advance(PAUSE_TIMEOUT + 1)
    await pool.until(lambda: rank.serial == 1, "its replacement")
    await pause(pool, rank)
    await pool.advance(2 * PAUSE_TIMEOUT)
    assert any("new workers pause before their first task" in text for text in standing(pool))
    assert (rank.serial, future.done()) == (1, False)


async def test_a_stall_is_said_again_if_it_comes_back(pool, gate):
    await pool.section("plain")
    for times in (1, 2):
        future = await submit(pool, gate.note, times, resources={"GPU": 1})
        await pool.advance(stalls.TIMEOUT + 2)
        assert sum("GPU=1" in warning for warning in pool.warnings) == times
        future.release()
        await pool.until(lambda: not pool.scheduler.tasks, "its release")
        await pool.advance(2)
        assert not standing(pool)
