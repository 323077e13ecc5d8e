"""A warned section finishes what runs, hands back the rest, saves its results and exits 0."""

import signal

import psutil
import pytest
from distributed import wait
from harness.processes import send
from harness.waiting import wait_until

import elastic_mpi


def ranks_of(gate):
    return [psutil.Process(pid).parent() for pid in {start.pid for start in gate.starts()}]


@pytest.mark.core
@pytest.mark.launcher
def test_every_kind_of_warning_drains_and_no_task_starts_twice(pool, gate):
    pool.coordinator()
    client = pool.client()
    futures = client.map(gate.hold, range(8))
    for turn, warning in enumerate(["SIGTERM", "SIGUSR1", "SIGUSR2", "command"]):
        section = pool.section(f"s{turn}", 2)
        running = gate.wait_for_starts(2 * turn + 2)[-2:]
        ranks = [psutil.Process(start.pid).parent() for start in running]
        for _ in range(2):
            if warning == "command":
                assert pool.cli("drain", section.name).code == 0
            else:
                send(ranks, signal.Signals[warning])
            pool.wait_for_state(section.name, "draining")
        for start in running:
            gate.open(start.task)
        assert section.wait() == 0
        assert len(gate.starts()) == 2 * turn + 2
    assert client.gather(futures) == list(range(8))
    assert client.nthreads() == {}
    assert pool.history().section_counts == {"left": 4}


def test_a_forwarded_usr1_costs_a_subprocess_no_retry_and_tasks_see_the_drain(pool, gate):
    def watchful():
        gate.note("watchful")
        return wait_until(elastic_mpi.draining, "the drain")

    pool.coordinator()
    section = pool.section("one", 2)
    client = pool.client(2)
    futures = [client.submit(gate.hold_in_subprocess, 0, True), client.submit(watchful)]
    gate.wait_for_starts(2)
    ranks = ranks_of(gate)
    send([*(child for rank in ranks for child in rank.children(True)), *ranks], signal.SIGUSR1)
    assert futures[1].result(60) is True
    assert section.wait() == 0
    gate.open()
    pool.section("two", 1)
    assert (futures[0].result(60), len(gate.starts())) == (0, 3)


def test_a_drain_saves_even_cheap_and_big_intermediates(pool, gate):
    pool.coordinator()
    section = pool.section("first", 1)
    client = pool.client(1)
    graph = {
        "cheap": (gate.note, 1),
        "big": (gate.big, 2, 40 * 2**20),
        "slow": (gate.hold, 3, "cheap", "big"),
        "end": (lambda cheap, big, slow: (cheap, len(big), slow), "cheap", "big", "slow"),
    }
    future = client.get(graph, "end", sync=False)
    gate.wait_for_starts(3)
    assert pool.cli("drain", "first").code == 0
    gate.open()
    assert section.wait() == 0
    pool.section("second", 1)
    assert future.result(60) == (1, 40 * 2**20, 3)
    assert len(gate.starts()) == 3


@pytest.mark.parametrize("limit", ["--grace=1s", "--walltime=12s"])
def test_a_drain_ends_by_its_deadline_and_the_task_is_requeued_free(pool, gate, limit):
    coordinator = pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    future = pool.client().submit(gate.hold_the_gil, 0, retries=0)
    section = pool.section("one", 1, limit)
    gate.wait_for_starts(1)
    if "grace" in limit:
        coordinator.signal(signal.SIGSTOP)
        send(ranks_of(gate), signal.SIGTERM)
    assert section.wait() == 0
    coordinator.signal(signal.SIGCONT)
    gate.open()
    pool.section("two", 1)
    assert future.result(60) == 0
    assert pool.history().totals.attempts == {"cancelled": 1}


def test_a_long_task_completes_on_sections_that_each_live_for_part_of_it(pool, gate):
    def long_task():
        for step in range(elastic_mpi.restore(0), 6):
            gate.hold(step)
            elastic_mpi.checkpoint(step + 1)
        return elastic_mpi.restore(None)

    pool.coordinator()
    client = pool.client()
    future = client.submit(long_task, key="long")
    for last in (2, 4):
        section = pool.section(f"until{last}", 1)
        for step in range(last):
            gate.open(step)
        gate.wait_for_starts(1, last)
        section.kill_all()
    gate.open()
    pool.section("last", 1)
    assert future.result(60) == 4
    assert [start.task for start in gate.starts()] == list("01223445")

    future.release()
    wait_until(lambda: not client.who_has(), "the key to be released")
    assert client.submit(elastic_mpi.restore, "nothing", key="long").result(60) == "nothing"


def test_the_task_helpers_are_harmless_outside_a_pool():
    elastic_mpi.checkpoint({"step": 1})
    assert (elastic_mpi.restore("default"), elastic_mpi.draining()) == ("default", False)


def test_a_thawed_attempt_cannot_replace_a_newer_checkpoint(pool, gate):
    def task():
        attempt = len(gate.starts())
        if attempt < 2:
            elastic_mpi.checkpoint(f"early {attempt}")
            gate.hold(attempt)
            elastic_mpi.checkpoint(f"late {attempt}")
            (gate.folder / "saved").touch()
            gate.hold("again")
        return elastic_mpi.restore()

    pool.coordinator("--lost-after", "3s")
    pool.section("frozen", 1)
    future = pool.client(1).submit(task)
    gate.wait_for_starts(1)
    send(ranks_of(gate), signal.SIGSTOP)  # The worker runs on, cut off from its rank.
    second = pool.section("second", 1)
    gate.wait_for_starts(2)
    gate.open(0)
    worker = psutil.Process(gate.starts()[0].pid)
    wait_until(
        lambda: (gate.folder / "saved").exists() or worker.status() == "zombie", "the old attempt"
    )
    second.kill_all()
    pool.section("third", 1)
    wait(future, 60)
    assert future.result() == "early 1"
