"""Scattered data that its client has dropped, while what was computed from it is still in use."""

import asyncio

import pytest
from dask import delayed
from distributed.client import FutureCancelledError

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]


async def scatter(pool, value):
    return (await pool.client.scatter({"table": value}))["table"]


async def drop(pool, data):
    data.release()
    await pool.until(lambda: pool.where(data) != "memory", "the data to be released")


async def hold_a_cheap_result_of_dropped_data(pool, gate, early=False):
    data = await scatter(pool, [1, 2])
    graph = delayed(gate.hold)(delayed(abs)(delayed(sum)(data)))
    future = pool.client.compute(graph, optimize_graph=False)
    if early:
        data.release()
    await pool.started(gate, 1)
    await drop(pool, data)
    return future


@pytest.mark.parametrize("early", [True, False])
async def test_a_loss_does_not_cancel_what_was_computed_from_it(pool, gate, early):
    ranks = await pool.section("first")
    future = await hold_a_cheap_result_of_dropped_data(pool, gate, early)
    for starts, name in enumerate(["second", "third"], 2):
        held = ranks[0].worker.data
        await pool.until(lambda held=held: "table" not in held, "its worker to free the data")
        ranks = await pool.replace(ranks, name)
        await pool.started(gate, starts)
    gate.open()
    assert await pool.result(future) == 3
    await pool.kept(results=1)
    future.release()
    await pool.until(lambda: not pool.scheduler.tasks, "all to be forgotten")


@pytest.mark.pool(keep_limit=2**20)
async def test_if_it_was_too_large_to_keep_a_cheap_result_of_it_is_kept_instead(pool, gate):
    ranks = await pool.section("first")
    data = await scatter(pool, bytes(2**21))
    _ahead = pool.client.submit(gate.hold, "ahead")  # so that the data is dropped before its use
    await pool.started(gate, 1)
    future = pool.client.compute(delayed(gate.hold)(delayed(len)(data)), optimize_graph=False)
    await pool.placed(future, "waiting")
    data.release()
    await pool.until(lambda: not pool.scheduler.tasks["table"].who_wants, "the data's release")
    gate.open("ahead")
    await pool.started(gate, 2)
    await pool.until(lambda: "table" not in pool.scheduler.tasks, "the data to be forgotten")
    await pool.replace(ranks, "second")
    gate.open()
    assert await pool.result(future) == 2**21


async def test_the_same_data_may_be_scattered_and_dropped_again(pool, gate):
    ranks = await pool.section("first")
    future = await hold_a_cheap_result_of_dropped_data(pool, gate)
    await drop(pool, await scatter(pool, [1, 2]))
    await pool.replace(ranks, "second")
    gate.open()
    assert await pool.result(future) == 3


@pytest.mark.parametrize("by_a_task", [True, False])
async def test_another_value_under_its_name_is_never_taken_for_it(pool, gate, by_a_task):
    ranks = await pool.section("first", 2)
    future = await hold_a_cheap_result_of_dropped_data(pool, gate)
    if by_a_task:
        graph = {"table": (list, (10, 20)), "total": (sum, "table")}
        total = pool.client.get(graph, "total", sync=False)
    else:
        total = pool.client.submit(sum, await scatter(pool, [10, 20]))
    assert await pool.result(total) == 30
    await pool.replace(ranks, "second")
    gate.open()
    with pytest.raises(FutureCancelledError):
        await pool.result(future)


async def test_what_needs_it_after_its_copy_has_gone_is_cancelled(pool, gate):
    ranks = await pool.section("first")
    future = await hold_a_cheap_result_of_dropped_data(pool, gate)
    [copy] = [copy for copy in pool.store.copies if copy.label.key == "'table'"]
    pool.store.lose(copy)
    await pool.replace(ranks, "second")
    with pytest.raises(FutureCancelledError):
        await pool.result(future)
    await pool.until(lambda: not pool.scheduler.tasks, "all to be forgotten")


@pytest.mark.parametrize("user_is_on", ["first-0", "second-0"])
async def test_data_that_a_late_order_has_freed_comes_from_its_copy(pool, user_is_on):
    [rank], _ = await pool.section("first"), await pool.section("second")
    worker, handlers = rank.worker, pool.scheduler.stream_handlers
    heard, release = asyncio.Event(), handlers["release-worker-data"]
    handlers["release-worker-data"] = lambda **news: heard.set() or release(**news)

    async def store_and_free(data, **options):
        answer = worker.update_data(data, **options)
        worker.stream_handlers["free-keys"](keys=list(data), stimulus_id="late")
        await heard.wait()  # The scheduler ignores that news, as it knows of no such data yet.
        return answer

    worker.handlers["update_data"] = store_and_free
    data = await pool.client.scatter(b"data", workers=[worker.address])
    await pool.until(lambda: not pool.scheduler.workers[worker.address].has_what, "the truth")
    assert await pool.result(pool.client.submit(len, data, workers=user_is_on)) == 4
