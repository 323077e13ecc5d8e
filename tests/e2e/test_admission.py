"""A worker that joins late gets work that was waiting, and no task runs twice for it."""

import dask
import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pytest
from harness.tasks import Gate
from harness.waiting import wait_until


def by_submit(client, gate):
    return [client.submit(gate.hold, task) for task in range(12)]


def by_map_of_a_small_group(client, gate):
    return client.map(gate.hold, range(2))


def by_delayed(client, gate):
    return client.compute([dask.delayed(gate.hold)(task) for task in range(3)])


def by_array(client, gate):
    def held(block):
        gate.hold(int(block[0]))
        return block

    array = da.arange(3, chunks=1)
    return [client.compute(array.map_blocks(held, meta=array._meta).sum())]


def by_dataframe(client, gate):
    def held(part):
        gate.hold(int(part.x.iloc[0]))
        return part

    frame = dd.from_pandas(pd.DataFrame({"x": range(3)}), npartitions=3)
    return [client.compute(frame.map_partitions(held, meta=frame._meta).x.sum())]


def with_a_large_shared_input(client, gate):
    shared = client.submit(bytes, 100 * 2**20)
    return [client.submit(gate.hold, task, shared) for task in range(3)]


def behind_the_gil(client, gate):
    return client.map(gate.hold_the_gil, range(2))


WAYS = [
    by_submit,
    by_map_of_a_small_group,
    by_delayed,
    by_array,
    by_dataframe,
    with_a_large_shared_input,
    behind_the_gil,
]


def assert_nothing_ran_twice(gate):
    tasks = [start.task for start in gate.starts()]
    assert len(tasks) == len(set(tasks))


def test_a_late_worker_joins_the_running_computation(pool):
    pool.coordinator()
    pool.section("early", 1)
    client = pool.client(1)
    for submit in WAYS:
        gate = Gate(pool.folder / submit.__name__)
        futures = submit(client, gate)
        gate.wait_for_starts(1)
        late = pool.section(submit.__name__, 1)
        assert [start.section for start in gate.wait_for_starts(2)] == ["early", late.name]
        gate.open()
        client.gather(futures)
        assert_nothing_ran_twice(gate)
        late.kill_all()
        pool.wait_for_state(late.name, "lost")


@pytest.mark.core
def test_tasks_that_need_one_gpu_of_an_eight_thread_worker_spread(pool, gate):
    flags = ("--nthreads", "8", "--resources", "GPU=1")
    pool.coordinator()
    pool.section("early", 1, *flags)
    client = pool.client(1)
    futures = client.map(gate.hold, range(5), resources={"GPU": 1})
    gate.wait_for_starts(1)
    pool.section("plain", 1)
    pool.section("late", 2, *flags)
    assert {start.worker for start in gate.wait_for_starts(3)} == {"early-0", "late-0", "late-1"}
    gate.open()
    assert client.gather(futures) == list(range(5))
    assert_nothing_ran_twice(gate)


def test_a_graph_for_an_empty_pool_spreads_over_all_who_come(pool, gate):
    pool.coordinator()
    client = pool.client()
    futures = [client.submit(gate.hold, task, key=f"own{'x' * task}name") for task in range(4)]
    pool.section("same", 2)
    pool.section("same", 2)
    assert len({start.worker for start in gate.wait_for_starts(4)}) == 4
    gate.open()
    assert client.gather(futures) == list(range(4))
    assert_nothing_ran_twice(gate)


def test_prefetched_tasks_move_when_their_function_turns_slow(pool, gate):
    def jumpy(task):
        return task if task < 300 else gate.hold(task)

    pool.coordinator()
    pool.section("early", 1)
    client = pool.client(1)
    futures = client.map(jumpy, range(320))
    gate.wait_for_starts(1)
    wait_until(lambda: sum(map(len, client.processing().values())) > 2, "a deep prefetch")
    pool.section("late", 2)
    assert len({start.worker for start in gate.wait_for_starts(3)}) == 3
    gate.open()
    assert client.gather(futures) == list(range(320))
    assert_nothing_ran_twice(gate)


def test_a_task_waits_for_a_section_with_time_for_it(pool, gate):
    pool.coordinator()
    pool.section("short", 1, "--walltime", "10m")
    pool.section("long", 1, "--walltime", "3h")
    client = pool.client(2)
    with dask.annotate(duration="1h"):
        futures = client.map(gate.hold, range(4))
    gate.wait_for_starts(1)
    assert client.submit(gate.note, "brief").result(60) == "brief"
    gate.open()
    client.gather(futures)
    assert {start.section for start in gate.starts() if start.task != "brief"} == {"long"}

    with pytest.warns(UserWarning, match="declares 1d"), dask.annotate(duration="1-00:00:00"):
        assert client.submit(gate.note, "endless").result(60) == "endless"
    assert gate.starts("endless")[0].section == "long"
