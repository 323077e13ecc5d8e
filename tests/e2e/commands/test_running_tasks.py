"""Tests seeing and ending what runs, in real ranks: `tasks`, `explain`, `cancel` and timeouts."""

import asyncio
import ctypes
import os
import re
import signal
import subprocess
import time
from concurrent.futures import CancelledError

import dask
import psutil
import pytest
from distributed import WorkerPlugin, wait
from harness.tasks import LONGEST
from harness.waiting import wait_until

from elastic_mpi.transport.control import request
from elastic_mpi.transport.scheduler_file import read_contact

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

NASTY = "[bold]é\x1b[2J$(id)"


def schläft_with_the_gil(gate, task):
    """Sleep while holding the GIL. A signal to this thread would end the call early."""
    gate.note(task)
    return ctypes.PyDLL(None).sleep(LONGEST)


def outlives_its_subprocess(gate, task):
    child = subprocess.Popen(["sh", "-c", f"trap '' TERM; sleep {LONGEST}"])
    (gate.folder / f"child-{child.pid}").touch()
    gate.note(task)
    child.wait()
    time.sleep(LONGEST)


async def awaits(gate, task):
    gate.note(task)
    await asyncio.sleep(LONGEST)


class SlowToClose(WorkerPlugin):
    async def teardown(self, worker):
        await asyncio.sleep(0.5)


def keys_on(dask_scheduler):
    return list(dask_scheduler.tasks)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.core
def test_tasks_and_explain_show_what_runs_and_why_the_rest_waits(pool, gate):
    pool.coordinator()
    pool.section("a", 2, "--nthreads", "2")
    client = pool.client(2)
    done, failed = client.submit(abs, -1, key="done"), client.submit(int, "x", key="bad")
    wait([done, failed], 60)
    futures = []
    for key, worker, *call in (
        (("child", 0), "a-0", gate.hold_in_subprocess, "child", True),
        (NASTY, "a-0", gate.hold, NASTY),
        ("gil", "a-1", schläft_with_the_gil, gate, "gil"),
    ):
        futures.append(client.submit(*call, key=key, workers=[worker]))
        gate.wait_for_starts(len(futures))
    futures.append(client.submit(str, client.submit(str, futures[2], key="next"), key="last"))
    futures.append(client.submit(abs, 1, key="gpu", resources={"GPU": 1}))

    rows = pool.json("tasks")["tasks"]
    assert [row["key"] for row in rows] == ["('child', 0)", NASTY, "gil"]
    assert rows[0]["age"] > rows[2]["age"] > 0
    assert "schläft_with_the_gil(" in rows[2]["call"]
    for row in rows:
        assert (row["state"], row["attempt"], row["section"]) == ("running", 1, "a")
        assert row["host"] and row["memory"] > 10**7
    listed = pool.cli("tasks", "--state", "all").output
    assert "[bold]é$(id)" in listed and "\x1b" not in listed
    assert re.search(r"bad .* failed .*ValueError", listed)
    assert re.search(r"gpu .* waits for the resources GPU=1, which no worker offers", listed)
    assert [row["key"] for row in pool.json("tasks", "schläft")["tasks"]] == ["gil"]
    assert re.search(r"Oldest +\('child', 0\), for ", pool.cli("status").output)

    of_the_gil = pool.cli("explain", "gil").output
    assert re.search(r"test_running_tasks.py\", line \d+ in schläft_with_the_gil", of_the_gil)
    assert "holds the GIL" in of_the_gil
    of_the_parent, [child] = pool.cli("explain", "('child'").output, gate.children()
    assert "in hold_in_subprocess" in of_the_parent and "in wait_until" not in of_the_parent
    assert re.search(rf"{child} .* sh -c", of_the_parent)
    of_its_neighbour = pool.cli("explain", NASTY).output
    assert "in wait_until" in of_its_neighbour and "Subprocesses" not in of_its_neighbour
    of_the_last = pool.cli("explain", "last").output
    assert re.search(
        r"1 of its 1 input.*missing:.*next .*behind:.*gil .*running", of_the_last, re.S
    )
    assert "Task done finished" in pool.cli("explain", "done").output
    assert not any(future.done() for future in futures)
    assert len(gate.starts()) == 3


@pytest.mark.core
def test_cancel_ends_any_task_in_time_and_costs_the_others_nothing(pool, gate):
    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    pool.section("a", 1, "--nthreads", "2")
    client = pool.client(1)
    finished = [client.submit(gate.big, task, size) for task, size in enumerate((10, 10**7))]
    wait(finished, 60)
    neighbour = client.submit(gate.hold, "neighbour")

    def cancel(key, *call):
        future = client.submit(*call, key=key)
        dependent = client.submit(str, future)
        [start] = gate.wait_for_starts(1, key)
        wait_until(lambda: dependent.key in str(client.run_on_scheduler(keys_on)), "its dependent")
        began = time.monotonic()
        [done] = request(read_contact(pool.scheduler_file), "cancel", keys=[key])["answer"]
        if done["replaced"]:
            wait_until(lambda: is_gone(start.pid), "its worker's end")
        wait_until(lambda: all(map(is_gone, gate.children())), "its subprocesses' end")
        assert time.monotonic() - began < 5
        for each in (future, dependent):
            with pytest.raises(CancelledError, match="elastic-mpi cancel"):
                each.result(60)
        return done["replaced"]

    gate.wait_for_starts(1, "neighbour")
    assert cancel("child", gate.hold_in_subprocess, "child", True) is None
    assert len(gate.starts("neighbour")) == 1
    for number, task in enumerate((schläft_with_the_gil, outlives_its_subprocess, awaits), 2):
        assert cancel(f"k{number}", task, gate, f"k{number}") == "a-0"
        gate.wait_for_starts(number, "neighbour")

    gate.open()
    assert neighbour.result(60) == "neighbour"
    assert list(map(len, client.gather(finished))) == [10, 10**7]
    assert len(gate.starts(0)) == len(gate.starts(1)) == 1
    assert pool.history().totals.attempts == {"cancelled": 3}
    assert "was ended by 'elastic-mpi cancel'" in pool.cli("explain", "k2").output
    assert "replaced to end task k3" in pool.cli("explain", neighbour.key).output


def test_cancel_waits_for_a_worker_that_is_slow_to_close(pool, gate):
    pool.coordinator()
    pool.section("a", 1)
    client = pool.client(1)
    client.register_plugin(SlowToClose())
    future = client.submit(gate.hold, "hung", key="hung")
    gate.wait_for_starts(1)
    done = pool.cli("cancel", future.key)
    assert "Cancelled hung. Its worker a-0 had to be replaced." in done.output


def test_a_cancelled_futures_thread_is_shown_and_can_be_ended(pool, gate):
    pool.coordinator()
    pool.section("a", 2)
    client = pool.client(2)
    hung = client.submit(schläft_with_the_gil, gate, "hung", key="hung")
    [start] = gate.wait_for_starts(1)
    hung.cancel()
    assert client.gather(client.map(gate.slow, range(6), range(6))) == list(range(6))
    [row] = pool.json("tasks")["tasks"]
    assert (row["key"], row["state"], row["cancelled"]) == ("hung", "running", True)
    assert "1 running (1 cancelled but still busy)" in pool.cli("status").output
    assert "in schläft_with_the_gil" in pool.cli("explain", "hung").output

    done = pool.cli("cancel", "hu", "nothing")
    assert f"Cancelled hung. Its worker {start.worker} had to be replaced." in done.output
    assert done.code and "'nothing' is no task that the scheduler knows" in done.output
    assert is_gone(start.pid)
    assert pool.json("tasks")["tasks"] == []


@pytest.mark.core
def test_a_timeout_costs_a_retry_and_its_error_has_the_call_and_the_stack(pool, gate):
    pool.coordinator("--task-timeout", "1s")
    pool.section("a", 2)
    client = pool.client(2)
    with dask.annotate(timeout=None):
        unlimited = client.submit(gate.hold, "unlimited")
    with dask.annotate(timeout="0.5s"):
        retried = client.submit(schläft_with_the_gil, gate, "retried", retries=1)
    with pytest.raises(
        TimeoutError, match=r"(?s)'retried'\) ran for longer than 0.5s.* in schläft"
    ):
        retried.result(60)
    with pytest.raises(TimeoutError, match=r"(?s)1s \(--task-timeout\).*Subprocesses:\s+sh -c"):
        client.submit(gate.hold_in_subprocess, "child", False).result(60)
    pids = [start.pid for start in gate.starts("retried")]
    wait_until(lambda: all(map(is_gone, [*pids, *gate.children()])), "the attempts' ends")
    gate.open()
    assert unlimited.result(60) == "unlimited"
    assert (len(pids), len(gate.starts("unlimited"))) == (2, 1)
    assert pool.history().totals.attempts == {"raised": 3}


def test_time_in_a_suspended_job_does_not_count(pool, gate):
    pool.coordinator("--lost-after", "2m")
    section = pool.section("a", 1)
    client = pool.client(1)
    with dask.annotate(timeout=6):
        future = client.submit(gate.hold, 0)
    gate.wait_for_starts(1)
    section.signal_all(signal.SIGSTOP)
    wait_until(lambda: pool.json("tasks")["tasks"][0]["age"] > 8, "the limit to be long past")
    section.signal_all(signal.SIGCONT)
    assert "in hold" in pool.cli("explain", future.key).output
    assert future.status == "pending"
    with pytest.raises(TimeoutError, match="longer than 6s"):
        future.result(60)


def test_without_a_nanny_only_subprocesses_can_be_ended_and_it_says_so(pool, gate):
    pool.coordinator()
    pool.section("a", 1, "--no-nanny", "--nthreads", "2")
    client = pool.client(1)
    futures = [client.submit(gate.hold, "held", key="held")]
    futures.append(client.submit(gate.hold_in_subprocess, "child", True, key="child"))
    gate.wait_for_starts(2)
    assert "in hold_in_subprocess" in pool.cli("explain", "child").output
    done = pool.cli("cancel", "child", "held")
    assert "Cancelled child." in done.output and is_gone(*gate.children())
    assert done.code and re.search(r"'held' runs on in worker a-0.*--no-nanny", done.output)
    assert client.submit(os.getpid).result(60) == gate.starts()[0].pid


@pytest.mark.slow
@pytest.mark.alone
def test_listing_stays_quick_with_100_000_tasks(pool, gate):
    def count_tasks(dask_scheduler):
        return len(dask_scheduler.tasks)

    pool.coordinator()
    pool.section("a", 1)
    client = pool.client(1)
    began = time.monotonic()
    futures = client.map(gate.hold, range(100_000))
    gate.wait_for_starts(1)
    wait_until(lambda: client.run_on_scheduler(count_tasks) == 100_000, "all tasks to arrive")
    submitting = time.monotonic() - began
    for arguments, count in (
        ([], 1),
        (["--state", "waiting"], 10_000),
        (["--state=all", "99999)"], 1),
    ):
        began = time.monotonic()
        assert len(pool.json("tasks", *arguments)["tasks"]) == count
        assert time.monotonic() - began < submitting / 2
    assert "waits for a free thread" in pool.cli("explain", futures[-1].key).output
