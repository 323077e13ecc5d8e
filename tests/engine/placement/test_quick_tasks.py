"""Quick tasks, which workers prefetch, behave as they do in stock Dask."""

import functools

import dask
import pytest
from distributed import get_worker, worker_client

from elastic_mpi.engine.compat.fit import misfits
from elastic_mpi.engine.compat.uses import PATCHES

pytestmark = pytest.mark.core


async def test_many_quick_tasks_give_their_results_and_errors(pool):
    await pool.section("only")
    futures = pool.client.map(lambda n: 600 // (n % 50), range(1, 200))
    results = await pool.result(pool.client.gather(futures, errors="skip"))
    assert results == [600 // (n % 50) for n in range(1, 200) if n % 50]
    assert isinstance(await futures[49].exception(), ZeroDivisionError)
    await pool.kept(results=len(results))


async def test_dask_still_fits_once_its_functions_are_replaced(pool):
    await pool.section("only")
    assert [misfit for uses in PATCHES.values() for misfit in misfits(uses)] == []


async def test_a_worker_answers_while_a_slow_task_follows_a_quick_one(pool, gate):
    await pool.section("only")
    await pool.result(pool.client.submit(abs, 1))
    slow = pool.client.submit(gate.hold, "slow")
    await pool.started(gate, 1)
    assert list((await pool.result(pool.client.run(int))).values()) == [0]
    gate.open()
    assert await pool.result(slow) == "slow"


def _use_the_loop_and_the_threads():
    with worker_client() as client:
        inner = client.submit(abs, -2).result()
        return inner, get_worker().executor.submit(abs, -3).result()


async def test_a_task_can_secede_and_use_its_workers_loop_and_threads(pool):
    await pool.section("only")
    await pool.result(pool.client.submit(abs, 1))
    assert await pool.result(pool.client.submit(_use_the_loop_and_the_threads)) == (2, 3)


def quick_until(gate, first_slow, number):
    return gate.hold(number) if first_slow <= number < 1000 else number


@pytest.mark.parametrize("urgent_tasks", [10, 150])
async def test_prefetched_tasks_make_way_for_urgent_ones(pool, gate, urgent_tasks):
    [rank] = await pool.section("only")
    ws = pool.scheduler.workers[rank.worker.address]
    step = functools.partial(quick_until, gate, 100)
    ordinary = pool.client.map(step, range(300))
    await pool.started(gate, 1)
    await pool.until(lambda: len(ws.processing) > 5, "slow tasks to be prefetched")
    urgent = pool.client.map(step, range(1000, 1000 + urgent_tasks), priority=100)
    await pool.placed(urgent[-1], "queued")
    await pool.advance(0.25)
    await pool.until(lambda: len(ws.processing) <= 2, "the prefetched tasks to be taken back")
    for ts in ws.processing:  # Stock Dask would have sent these too.
        gate.open(ts.run_spec.args[0])
    await pool.result(pool.client.gather(urgent))
    assert len(gate.starts()) <= 3
    gate.open()
    assert await pool.result(pool.client.gather(ordinary)) == list(range(300))
    assert len(gate.starts()) == 200


async def test_prefetched_tasks_stay_for_an_urgent_one_that_cannot_use_their_worker(pool, gate):
    [rank] = await pool.section("short", ends_in=3600)
    await pool.section("long")
    ws = pool.scheduler.workers[rank.worker.address]
    _busy = pool.client.map(gate.hold, "abc", workers=["long-0"])
    _ordinary = pool.client.map(functools.partial(quick_until, gate, 100), range(300))
    await pool.started(gate, 2)
    await pool.until(lambda: len(ws.processing) > 5, "slow tasks to be prefetched")
    with dask.annotate(duration="2h"):
        urgent = pool.client.submit(abs, -1, priority=100)
    await pool.placed(urgent, "no-worker")
    await pool.advance(1)
    assert not pool.scheduler.parts.placement.retractions.unanswered
    assert len(ws.processing) > 5
