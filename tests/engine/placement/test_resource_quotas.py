"""A large sweep with `resources=` waits at the coordinator, and runs as it would under Dask."""

import asyncio

import dask
import pytest
from distributed import secede

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]

GPU = {"resources": {"GPU": 1}}
MANY = 120


def assigned(pool):
    return {ws.name: len(ws.processing) for ws in pool.scheduler.workers.values()}


async def sweep(pool, task, *inputs, **options):
    before = len(pool.scheduler.tasks)
    futures = pool.client.map(task, range(MANY), *([each] * MANY for each in inputs), **options)
    await pool.until(lambda: len(pool.scheduler.tasks) == before + MANY, "the tasks to arrive")
    return futures


@pytest.mark.parametrize("is_early", [True, False], ids=["before the worker", "after it"])
async def test_the_first_worker_gets_a_few_and_a_later_one_needs_no_recall(pool, gate, is_early):
    if not is_early:
        await pool.section("first", **GPU)
    futures = await sweep(pool, gate.hold, **GPU)
    if is_early:
        await pool.section("first", **GPU)
    await pool.started(gate, 1)
    assert assigned(pool) == {"first-0": 3}
    row = pool.scheduler.parts.commands.rows.row(pool.task(futures[-1]))
    assert row.reason == "a free thread and resources"

    await pool.section("plain")
    await pool.section("later", **GPU)
    assert await pool.started(gate, 2) == ["first-0", "later-0"]
    assert assigned(pool) == {"first-0": 3, "plain-0": 0, "later-0": 3}
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(MANY))
    assert len(gate.starts()) == MANY


async def test_it_goes_on_with_no_tick_and_in_order(pool, gate):
    await pool.section("only", **GPU)
    shared = await pool.result(pool.client.scatter("shared"))
    futures = await sweep(pool, gate.hold, shared, **GPU)
    assert assigned(pool) == {"only-0": 3}
    gate.open()
    async with asyncio.timeout(30):
        await pool.client.gather(futures)
    assert [int(start.task) for start in gate.starts()] == list(range(MANY))


async def test_it_outlives_all_its_workers_and_its_coordinator(pool, gate):
    ranks = await pool.section("doomed", 2, **GPU)
    futures = await sweep(pool, gate.hold, **GPU)
    await pool.started(gate, 2)
    await pool.kill(*ranks)
    await pool.section("next", **GPU)
    await pool.started(gate, 3)
    await pool.end_coordinator()
    await pool.start_successor()
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(MANY))
    assert len(gate.starts()) == MANY + 2


async def test_tasks_that_wait_for_one_resource_keep_out_none_that_ask_for_another(pool, gate):
    await pool.section("both", nthreads=2, resources={"GPU": 1, "DB": 1})
    _held = await sweep(pool, gate.hold, **GPU)
    await pool.started(gate, 1)
    _others = await sweep(pool, gate.note, resources={"DB": 1})
    [ws] = pool.scheduler.workers.values()
    assert ws.used_resources == {"GPU": 6, "DB": 6}


async def test_a_worker_with_the_resources_serves_it_before_a_long_plain_queue(pool, gate):
    _plain = await sweep(pool, gate.hold, priority=1)
    futures = await sweep(pool, abs, **GPU)
    await pool.section("gpu", **GPU)
    assert await pool.result(pool.client.gather(futures)) == list(range(MANY))


async def test_an_urgent_task_of_the_same_function_is_the_next_to_begin(pool, gate):
    await pool.section("only", **GPU)
    _held = await sweep(pool, gate.hold, **GPU)
    await pool.started(gate, 1)
    urgent = pool.client.submit(gate.hold, "urgent", priority=1, **GPU)
    await pool.placed(urgent, "only-0")
    await pool.result(pool.client.run(int))  # the worker has read it
    gate.open(0)
    await pool.started(gate, 2)
    assert [start.task for start in gate.starts()] == ["0", "urgent"]


def steps_aside(number, gate):
    secede()
    return gate.hold(number)


@pytest.mark.parametrize("is_stock", [False, True], ids=["ours", "stock"])
async def test_tasks_that_secede_make_way_for_more(pool, gate, is_stock):
    async def eight_run_at_once():
        futures = await sweep(pool, steps_aside, gate, **GPU)
        await pool.started(gate, 8)
        gate.open()
        assert await pool.result(pool.client.gather(futures)) == list(range(MANY))

    if is_stock:
        async with pool.stock_worker(resources={"GPU": 8}):
            await eight_run_at_once()
    else:
        await pool.section("only", resources={"GPU": 8})
        await eight_run_at_once()


async def test_a_wide_task_gets_its_ranks_and_gives_them_back(pool, gate):
    await pool.section("both", 2, **GPU)
    futures = await sweep(pool, gate.hold, **GPU)
    first = await pool.started(gate, 2)
    with dask.annotate(ranks=2):
        wide = pool.client.submit(gate.hold, "wide", priority=1)
    await pool.until(lambda: sum(assigned(pool).values()) == len(first), "the recalls")
    for start in gate.starts():
        gate.open(start.task)
    await pool.started(gate, 1, "wide")
    assert len(gate.starts()) == 3
    gate.open()
    assert await pool.result(pool.client.gather([wide, *futures])) == ["wide", *range(MANY)]


async def test_tasks_with_inputs_of_their_own_go_to_those_at_once(pool, gate):
    await pool.section("holder", **GPU)
    inputs = await sweep(pool, abs)
    await pool.result(pool.client.gather(inputs))
    _held = pool.client.map(gate.hold, inputs, **GPU)
    await pool.until(lambda: assigned(pool) == {"holder-0": MANY}, "all to be sent")


async def test_none_waits_where_dask_would_fail_it_for_waiting(pool, gate):
    pool.scheduler.no_workers_timeout = 60
    await pool.section("only", **GPU)
    _held = await sweep(pool, gate.hold, **GPU)
    await pool.until(lambda: assigned(pool) == {"only-0": MANY}, "all to be sent")
