"""A worker that joins late gets work that was waiting, and no task runs twice for it."""

import dask
import pytest


def assert_nothing_ran_twice(gate):
    tasks = [start.task for start in gate.starts()]
    assert len(tasks) == len(set(tasks))


@pytest.mark.core
def test_a_late_worker_takes_a_task_from_behind_one_that_holds_the_gil(pool, gate):
    pool.coordinator()
    pool.section("early", 1)
    client = pool.client(1)
    futures = client.map(gate.hold_the_gil, range(2))
    gate.wait_for_starts(1)
    pool.section("late", 1)
    assert [start.section for start in gate.wait_for_starts(2)] == ["early", "late"]
    gate.open()
    assert client.gather(futures) == [0, 1]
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
