"""Large functions and arguments cost no more than on stock Dask."""

import gc
import weakref

import pytest
from distributed import SchedulerPlugin

pytestmark = pytest.mark.core

MB = 2**20


def with_a_table(nbytes):
    table = bytes(nbytes)
    return lambda index: table[index]


@pytest.mark.parametrize(("nbytes", "is_prefetched"), [(1000, True), (5 * MB, False)])
async def test_a_worker_is_sent_many_quick_tasks_only_if_they_are_small(
    pool, nbytes, is_prefetched
):
    await pool.section("one")
    [ws], most = pool.scheduler.workers.values(), 0

    class Watch(SchedulerPlugin):
        def transition(self, *_, **__):
            nonlocal most
            most = max(most, len(ws.processing))

    pool.scheduler.add_plugin(Watch())
    futures = pool.client.map(with_a_table(nbytes), range(40))
    assert await pool.result(pool.client.gather(futures)) == [0] * 40
    assert (most > 2) == is_prefetched


async def test_the_coordinator_keeps_no_function_of_a_released_task(pool):
    await pool.section("one")
    future = pool.client.submit(with_a_table(1000), 0)
    await pool.result(future)
    function = weakref.ref(pool.scheduler.tasks[future.key].run_spec.func)
    future.release()
    await pool.until(lambda: not pool.scheduler.tasks, "its release")
    await pool.until(lambda: gc.collect() is not None and function() is None, "the function to go")


class OneWay:
    """It arrives as something that cannot be pickled."""

    def __reduce__(self):
        return make_a_generator, ()


def make_a_generator():
    return (number for number in ())


async def test_a_task_that_cannot_be_pickled_again_fails_with_that_error(pool):
    await pool.section("one")
    futures = pool.client.map(repr, [OneWay() for _ in range(20)], pure=False)
    after = pool.client.submit(len, futures[0])
    others = pool.client.map(abs, range(20))
    for future in (*futures, after):
        error = await pool.result(future.exception())
        assert isinstance(error, TypeError) and "cannot pickle 'generator'" in str(error)
    assert await pool.result(pool.client.gather(others)) == list(range(20))


@pytest.mark.parametrize("size", [0, 3, 10**5])
@pytest.mark.parametrize("order", ["C", "F"])
async def test_arrays_in_a_task_arrive_whole_and_are_each_tasks_own(pool, size, order):
    import numpy

    table = numpy.arange(2 * size).reshape(2, size).copy(order)

    def spoil(argument, _=None):
        total = int(table[-1].sum() + argument[0].sum())
        table[:], argument[:] = 0, 0
        return total

    await pool.section("one")
    futures = pool.client.map(spoil, [table.copy(order)] * 3, pure=False)
    futures.append(pool.client.submit(spoil, table.copy(order), lambda: "needs cloudpickle"))
    assert await pool.result(pool.client.gather(futures)) == [table.sum()] * 4
