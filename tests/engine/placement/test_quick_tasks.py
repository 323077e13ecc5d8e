"""The shortcuts for quick tasks change nothing that a task or its client can see."""

import threading

import pytest
from distributed import get_worker, scheduler, worker_client

from elastic_mpi.engine.compat.fit import misfits
from elastic_mpi.engine.compat.uses import PATCHES

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    "pool", [{}, {"without": "small-messages,waited-tasks"}], indirect=True, ids=["with", "without"]
)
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


async def test_only_the_graph_of_a_submit_is_unpacked_on_the_event_loop(pool, monkeypatch):
    threads, unpack = [], scheduler._materialize_graph

    def noted(**graph):
        threads.append(threading.current_thread())
        return unpack(**graph)

    monkeypatch.setattr(scheduler, "_materialize_graph", noted)
    await pool.section("only")
    futures = [pool.client.submit(abs, -1), *pool.client.map(abs, [-2, -3])]
    assert await pool.result(pool.client.gather(futures)) == [1, 2, 3]
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


async def test_a_worker_answers_while_a_task_that_was_to_be_quick_runs_on(pool, gate):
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


async def test_such_a_task_can_secede_and_use_its_workers_loop_and_threads(pool):
    await pool.section("only")
    await pool.result(pool.client.submit(abs, 1))
    assert await pool.result(pool.client.submit(_use_the_loop_and_the_threads)) == (2, 3)
