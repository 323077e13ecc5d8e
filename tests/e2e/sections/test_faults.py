"""A task's own faults still fail it, and cost its neighbours nothing."""

import traceback

import pytest
from distributed import KilledWorker, wait
from harness.tasks import Mine, Witness
from harness.waiting import wait_until

BUDGET = 4  # Dask's allowed-failures is 3.


def diagnosis(future):
    wait(future, 90)
    assert type(future.exception()) is KilledWorker
    return "".join(traceback.format_exception(future.exception()))


def test_an_exception_uses_retries_as_in_dask(pool, gate):
    pool.coordinator()
    pool.section("one", 1)
    client = pool.client(1)
    assert client.submit(gate.fail_until, "enough", 3, retries=2).result(60) == "enough"
    with pytest.raises(ValueError, match="start 2"):
        client.submit(gate.fail_until, "short", 3, retries=1).result(60)
    assert (len(gate.starts("enough")), len(gate.starts("short"))) == (3, 2)


@pytest.mark.core
def test_a_task_that_kills_its_worker_fails_within_its_budget(pool, gate):
    pool.coordinator()
    section = pool.section(
        "one", 2, "--memory-limit", "400MB", "--worker-class", "distributed.Worker"
    )
    client = pool.client(2)
    causes = {
        "segfault": "SIGSEGV",
        "exit": "exit code 7",
        "sys.exit": "exit code 3",
        "kill": "SIGKILL",
        "memory": "memory limit: a peak of",
    }
    for how, cause in causes.items():
        poison = client.submit(gate.crash, how, how, retries=5)
        innocents = client.map(gate.note, [f"{how}{i}" for i in range(6)])
        assert cause in diagnosis(poison)
        assert len(gate.starts(how)) == BUDGET
        assert client.gather(innocents) == [f"{how}{i}" for i in range(6)]
    assert "SIGSEGV" in diagnosis(client.submit(repr, Mine()))
    client.wait_for_workers(2, timeout=60)
    assert section.running
    assert pool.history().totals.attempts["crashed"] == BUDGET * (len(causes) + 1)


def test_tasks_in_the_other_threads_of_a_crashed_worker_succeed(pool, gate):
    pool.coordinator()
    pool.section("threads", 1, "--nthreads", "3")
    client = pool.client(1)
    innocents = client.map(gate.hold, range(2))
    poison = client.submit(gate.crash_in_company, "poison", 2)
    wait_until(lambda: pool.history().totals.attempts.get("bystander") == 3, "the first crash")
    gate.open()
    assert "SIGSEGV" in diagnosis(poison)
    assert client.gather(innocents) == [0, 1]
    assert len(gate.starts("poison")) == BUDGET + 1


def test_tasks_are_unpickled_one_at_a_time_on_the_main_thread(pool):
    pool.coordinator()
    pool.section("threads", 1, "--nthreads", "4")
    client = pool.client(1)
    futures = [client.submit(tuple, [n, Witness()]) for n in range(8)]
    assert client.gather(futures) == [(n, "MainThread") for n in range(8)]
    with pytest.raises(ImportError, match="only on workers"):
        client.submit(repr, Witness(fails=True)).result(60)


def test_an_input_that_crashes_whoever_receives_it_fails_its_task(pool):
    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1"})
    client = pool.client()
    mine = client.scatter(Mine(), hash=False)
    section = pool.section("one", 1)
    assert "SIGSEGV" in diagnosis(client.submit(repr, mine))
    assert client.submit(abs, -1).result(60) == 1
    assert section.running
