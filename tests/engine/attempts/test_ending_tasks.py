"""Tasks that are cancelled or time out, and the threads that they leave busy."""

from concurrent.futures import CancelledError

import dask
import dask.array
import dask.bag
import pytest

from elastic_mpi.core.failures.healing import REPLACE_BY

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore:elastic-mpi")]


async def running(pool):
    found = await pool.result(pool.scheduler.parts.commands.search.select(["running"], "", 100))
    return [(row.key, row.cancelled) for row in found.tasks]


async def cancel(pool, *keys):
    return await pool.result(pool.scheduler.parts.commands.cancelling.cancel(keys))


async def abandon(pool, future):
    await pool.result(future.cancel())
    await pool.until(lambda: pool.scheduler.parts.commands.present().cancelled, "the cancellation")
    # Dask's answer is still on the client's stream, and would cancel a new future of that key.
    heard = []
    pool.client.subscribe_topic("later", heard.append)
    await pool.until(lambda: pool.scheduler.log_event("later", 0) or heard, "the client to hear")


@pytest.mark.parametrize("count", [1, 3, 40])
async def test_nothing_waits_behind_a_cancelled_task_while_a_worker_is_free(pool, gate, count):
    await pool.section("one", 2)
    hung = pool.client.submit(gate.hold, "hung", key="hung")
    [busy] = await pool.started(gate, 1)
    await abandon(pool, hung)
    await pool.result(pool.client.gather(pool.client.map(gate.note, range(count))))
    assert busy not in [start.worker for start in gate.starts()[1:]]
    assert await running(pool) == [("hung", True)]
    gate.open()
    await pool.until(lambda: not pool.scheduler.parts.commands.present().cancelled, "its end")
    assert await running(pool) == []


async def test_queued_tasks_begin_when_the_only_thread_is_free_again(pool, gate):
    await pool.section("one")
    hung = pool.client.submit(gate.hold, "hung")
    await pool.started(gate, 1)
    await abandon(pool, hung)
    futures = pool.client.map(gate.note, range(20))
    await pool.until(lambda: {pool.where(future) for future in futures} == {"queued"}, "the queue")
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == list(range(20))


async def test_a_task_that_waited_behind_one_moves_when_that_is_cancelled(pool, gate):
    await pool.section("one")
    hung = pool.client.submit(gate.hold, "hung")
    await pool.started(gate, 1)
    behind = pool.client.submit(gate.note, "behind")
    await pool.placed(behind, "one-0")
    await abandon(pool, hung)
    await pool.section("late")
    assert await pool.result(behind) == "behind"
    assert await pool.started(gate, 2) == ["one-0", "late-0"]


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_cancelled_key_can_be_submitted_again(pool, gate, workers):
    await pool.section("one", workers)
    first = pool.client.submit(gate.hold, 0, key="same")
    await pool.started(gate, 1)
    await abandon(pool, first)
    again = pool.client.submit(gate.hold, 0, key="same")
    if workers == 2:
        assert len(set(await pool.started(gate, 2))) == 2
    await pool.until(lambda: pool.where(again), "its submission")
    gate.open()
    assert await pool.result(again) == 0
    await pool.until(
        lambda: not pool.scheduler.parts.commands.present().cancelled, "the first one's end"
    )


async def test_cancelling_a_step_of_a_graph_cancels_what_needs_it_and_nothing_else(pool, gate):
    await pool.section("one")
    other = pool.client.submit(gate.hold, "other")
    await pool.started(gate, 1)
    step = dask.delayed(gate.note)("step", dask_key_name="step")
    last = pool.client.compute(dask.delayed(str)(dask.delayed(str)(step)))
    await pool.until(lambda: "step" in pool.scheduler.tasks, "the graph")
    [done] = await cancel(pool, "ste")
    assert (done.key, done.problem, done.replaced) == ("step", None, None)
    assert done.dependents >= 2
    with pytest.raises(CancelledError, match="Task step was cancelled"):
        await pool.result(last.result())
    gate.open()
    assert await pool.result(other) == "other"
    assert await pool.result(pool.client.submit(gate.note, "later")) == "later"
    assert [start.task for start in gate.starts()] == ["other", "later"]


async def test_cancel_touches_neither_a_finished_task_nor_any_of_several_that_match(pool, gate):
    done = pool.client.submit(abs, -1, key="done")
    waiting = pool.client.map(abs, [1, 2], key=["twin-a", "twin-b"], resources={"GPU": 1})
    await pool.section("one")
    await pool.result(done)
    finished, twins, empty = await cancel(pool, "done", "twin", "")
    assert finished.ended_before and not finished.problem
    assert "is the start of 2 keys" in twins.problem and "is no task" in empty.problem
    assert await pool.result(done) == 1
    assert [pool.where(future) for future in waiting] == ["no-worker"] * 2


async def test_a_task_on_a_stock_worker_is_cancelled_as_far_as_it_can_be(pool, gate):
    async with pool.stock_worker(name="stock"):
        future = pool.client.submit(gate.hold, 0, key="held")
        await pool.started(gate, 1)
        await pool.until(lambda: pool.scheduler.parts.commands.present().oldest, "its heartbeat")
        [done] = await cancel(pool, "held")
        assert "runs on in worker stock" in done.problem
        await pool.until(future.cancelled, "the news")
        gate.open()


@pytest.mark.pool(task_timeout=10)
async def test_only_the_time_of_the_attempt_itself_counts(pool, gate):
    await pool.section("one")
    first = pool.client.submit(gate.hold, "first")
    await pool.started(gate, 1)
    second = pool.client.submit(gate.hold, "second")
    await pool.placed(second, "one-0")
    await pool.advance(9)
    gate.open("first")
    await pool.started(gate, 2)
    await pool.advance(9)
    assert (first.status, pool.attempts) == ("finished", {})
    await pool.advance(1.25)
    assert type(await pool.result(second.exception())) is TimeoutError


@pytest.mark.pool(task_timeout=10)
async def test_a_preempted_task_gets_its_whole_time_again(pool, gate):
    ranks = await pool.section("one")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.advance(9)
    await pool.replace(ranks, "two")
    await pool.started(gate, 2)
    await pool.advance(9)
    gate.open()
    assert await pool.result(future) == 0


@pytest.mark.pool(task_timeout=10)
async def test_the_limit_of_a_section_wins_over_the_pools(pool, gate):
    await pool.section("strict", task_timeout=2)
    await pool.section("plain", task_timeout=None)
    futures = [pool.client.submit(gate.hold, n, workers=[f"{n}-0"]) for n in ("strict", "plain")]
    await pool.started(gate, 2)
    for future, limit in zip(futures, (2, 10), strict=True):
        await pool.advance(limit + 0.5)
        assert f"{limit}s (--task-timeout)" in str(await pool.result(future.exception()))


def step(data, gate, name):
    gate.hold(name)
    return data


@pytest.mark.parametrize("with_others", [False, True])
@pytest.mark.parametrize("kind", ["array", "bag"])
async def test_the_timeout_of_a_step_outlives_dasks_fusion(pool, gate, kind, with_others):
    def then(collection, name):
        if kind == "bag":
            return collection.map(step, gate, name)
        return collection.map_blocks(step, gate, name, meta=collection)

    await pool.section("one")
    loaded = then(dask.bag.from_sequence([1]) if kind == "bag" else dask.array.ones(2), "load")
    with dask.annotate(timeout=lambda key: "3s"):
        solved = then(loaded, "solve")
    future, *_ = pool.client.compute([solved.sum(), *[dask.delayed(1)] * with_others])
    await pool.started(gate, 1, "load")
    if kind == "array":  # whose steps stay apart
        await pool.advance(10)
    gate.open("load")
    await pool.started(gate, 1, "solve")
    await pool.advance(3.5)
    assert "3s (its timeout annotation)" in str(await pool.result(future.exception()))


async def test_there_is_no_limit_by_default(pool, gate):
    await pool.section("one")
    future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    [assignment] = pool.scheduler.parts.state.assignments.begun
    assignment.started_at -= 10**7
    await pool.advance(2)
    gate.open()
    assert await pool.result(future) == 0


@pytest.mark.pool(task_timeout=2)
@pytest.mark.parametrize("given", ["soon", -1, [1]])
async def test_a_bad_annotation_is_named_and_the_pools_limit_holds(pool, gate, given):
    await pool.section("one")
    with dask.annotate(timeout=given):
        future = pool.client.submit(gate.hold, 0)
    await pool.started(gate, 1)
    await pool.advance(2.5)
    assert "2s (--task-timeout)" in str(await pool.result(future.exception()))
    [warning] = pool.warnings
    assert warning.startswith("The annotation timeout=")


async def test_a_long_task_finishes_among_short_ones_that_keep_timing_out(pool, gate):
    [rank] = await pool.section("one", nthreads=2)
    long = pool.client.submit(gate.hold, "long")
    for number in (1, 2):
        await pool.started(gate, number, "long")
        with dask.annotate(timeout=1):
            short = pool.client.submit(gate.hold, f"short{number}")
        await pool.started(gate, 1, f"short{number}")
        await pool.advance(1.25)
        assert type(await pool.result(short.exception())) is TimeoutError
        await pool.advance(REPLACE_BY + 1)
        assert rank.serial == 1
    gate.open("long")
    assert await pool.result(long) == "long"
    await pool.advance(REPLACE_BY + 1)
    assert (rank.serial, len(gate.starts("long"))) == (2, 2)
