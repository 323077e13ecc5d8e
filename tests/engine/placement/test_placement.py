"""Where a task goes: by its declared duration, by its past, and from the queue."""

import dask
import pytest
from distributed import get_worker

pytestmark = pytest.mark.core

HOUR = 3600


def timed(pool, duration, function, *arguments):
    with dask.annotate(duration=duration):
        return pool.client.submit(function, *arguments)


async def test_timed_tasks_queue_for_the_section_with_time_for_them(pool, gate):
    await pool.section("short", ends_in=600)
    await pool.section("long", ends_in=3 * HOUR)
    futures = [timed(pool, "1h", gate.hold, task) for task in range(4)]
    await pool.started(gate, 1)
    await pool.result(pool.client.submit(gate.note, "untimed"))
    gate.open()
    assert await pool.result(pool.client.gather(futures)) == [0, 1, 2, 3]
    assert {start.worker for start in gate.starts() if start.task != "untimed"} == {"long-0"}
    assert pool.warnings == []


@pytest.mark.filterwarnings("ignore:elastic-mpi")
async def test_a_task_that_fits_nowhere_runs_where_the_most_time_is_left(pool, gate):
    await pool.section("short", ends_in=600)
    await pool.section("long", ends_in=3 * HOUR)
    await pool.result(timed(pool, "1d", gate.note, 0))
    assert await pool.started(gate, 1) == ["long-0"]
    [warning] = pool.warnings
    assert "declares 1d, and no section has more than 3h left" in warning


@pytest.mark.filterwarnings("ignore:elastic-mpi")
async def test_it_waits_instead_if_a_new_section_would_have_the_time(pool, gate):
    class Fleet:
        expects_more, trouble = True, None

    pool.pool.fleet = Fleet()
    await pool.section("old", ends_in=100)
    await pool.advance(15)
    future = timed(pool, "90s", gate.note, 0)
    await pool.placed(future, "no-worker")
    await pool.section("new", ends_in=100)
    assert await pool.started(gate, 1) == ["new-0"]


async def test_a_waiting_task_leaves_a_section_whose_time_runs_short(pool, gate):
    await pool.section("ageing", ends_in=100)
    await pool.section("lasting", ends_in=HOUR)
    _busy = pool.client.submit(gate.hold, 0, workers=["ageing-0"])
    _fuller = pool.client.map(gate.hold, [1, 2], workers=["lasting-0"])
    await pool.started(gate, 2)
    waiting = timed(pool, "95s", gate.note, "timed")
    await pool.placed(waiting, "ageing-0")
    await pool.advance(4)
    assert pool.where(waiting) == "ageing-0"
    await pool.advance(2)
    await pool.placed(waiting, "no-worker")
    gate.open()
    assert await pool.started(gate, 1, "timed") == ["lasting-0"]


@pytest.mark.filterwarnings("ignore:elastic-mpi")
async def test_a_duration_that_cannot_be_read_is_warned_of_once_and_ignored(pool):
    await pool.section("one")
    assert await pool.result(pool.client.gather([timed(pool, "soon", abs, -n) for n in (1, 2)]))
    [warning] = pool.warnings
    assert "duration='soon' is not a duration" in warning


async def test_a_retry_goes_to_another_host(pool, gate):
    await pool.section("a", 2)
    await pool.section("b", 2)
    await pool.result(pool.client.submit(gate.fail_until, 0, 2, retries=1))
    assert {start.section for start in gate.starts()} == {"a", "b"}


async def test_the_last_retry_waits_for_another_host_that_is_busy(pool, gate):
    await pool.section("b")
    _busy = pool.client.submit(gate.hold, "busy")
    await pool.started(gate, 1)
    await pool.section("a")
    future = pool.client.submit(gate.fail_until, 0, 2, retries=1)
    await pool.until(lambda: pool.attempts, "the first attempt")
    await pool.advance(2)
    assert pool.where(future) == "b-0"
    gate.open()
    await pool.result(future)
    assert await pool.started(gate, 2, 0) == ["a-0", "b-0"]


def quick_then_held(task, gate):
    return gate.hold(task) if task >= 20 else task


@pytest.mark.parametrize(
    "prefetches", [True, pytest.param(False, marks=pytest.mark.pool(without="prefetch"))]
)
async def test_a_worker_of_quick_tasks_is_given_many(pool, gate, prefetches):
    await pool.section("one")
    _futures = pool.client.map(quick_then_held, range(60), gate=gate)
    await pool.started(gate, 1)
    [ws] = pool.scheduler.workers.values()
    assert (len(ws.processing) > 2) == prefetches


async def test_a_worker_that_pauses_is_given_nothing(pool):
    [paused], _ = await pool.section("paused"), await pool.section("other")
    paused.worker.status = type(paused.worker.status).paused
    await pool.until(lambda: len(pool.scheduler.running) == 1, "the pause")
    names = pool.client.map(lambda _: get_worker().name, range(10))
    assert set(await pool.result(pool.client.gather(names))) == {"other-0"}
