"""A cancelled or silent section costs no task a retry."""

import random
import signal
import time

import psutil
import pytest
from distributed import KilledWorker, wait
from harness.processes import send
from harness.waiting import wait_until


def signal_one_by_one(section, number, seed, gap):
    """The gaps are part of the fault: a batch system walks through a job's processes."""
    family = sorted(section.family(), key=lambda process: process.pid)
    random.Random(seed).shuffle(family)
    for process in family:
        if process.is_running():
            send([process], number)
            time.sleep(gap)


def workers_first(section, gate, gap=0.3):
    for pid in {start.pid for start in gate.starts()} & {p.pid for p in section.family()}:
        psutil.Process(pid).kill()
        time.sleep(gap)
    section.kill_all()


@pytest.mark.core
def test_the_same_tasks_survive_ten_cancellations(pool, gate):
    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    client = pool.client()
    futures = client.map(gate.hold, range(2), retries=0)
    cancellations = [
        lambda section, _: section.signal(signal.SIGTERM),
        lambda section, _: section.signal_all(signal.SIGTERM),
        lambda section, _: section.kill_all(),
        lambda section, _: workers_first(section, gate),
        lambda section, seed: signal_one_by_one(section, signal.SIGKILL, seed, 0.1),
    ]
    for turn in range(10):
        section = pool.section(f"s{turn}", 2, "--grace", "0")
        wait_until(
            lambda name=section.name: (
                len({s.worker for s in gate.starts() if s.section == name}) == 2
            ),
            "both tasks to run",
        )
        cancellations[turn % 5](section, turn)
        wait_until(lambda gone=section: not gone.family(), "the section to end")
    gate.open()
    pool.section("last", 1)
    assert client.gather(futures) == [0, 1]
    assert "crashed" not in pool.history().totals.attempts


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_task_whose_subprocess_was_hit_first_runs_again(pool, gate, number):
    pool.coordinator()
    section = pool.section("doomed", 2)
    client = pool.client(2)
    futures = client.map(gate.hold_in_subprocess, [0, 1], [True, False], retries=0)
    gate.wait_for_starts(2)
    for pid in gate.children():
        psutil.Process(pid).send_signal(number)
        time.sleep(0.15)  # The cancellation walks through the job meanwhile.
    section.signal_all(number)
    wait_until(lambda: not section.family(), "the section to end")
    pool.section("next", 2)
    gate.wait_for_starts(4)
    gate.open()
    assert client.gather(futures) == [0, 1]


def test_a_signalled_subprocess_in_a_healthy_section_is_the_tasks_own_affair(pool, gate):
    pool.coordinator()
    pool.section("well", 1)
    future = pool.client(1).submit(gate.hold_in_subprocess, 0, True)
    gate.wait_for_starts(1)
    psutil.Process(gate.children()[0]).terminate()
    with pytest.raises(RuntimeError, match="ended with -15"):
        future.result(60)
    assert len(gate.starts()) == 1


def test_a_task_that_keeps_losing_sections_fails_and_names_the_flag(pool, gate):
    pool.coordinator("--max-losses", "4")
    client = pool.client()
    with pytest.warns(UserWarning, match="executing in 3 sections"):
        future = client.submit(gate.hold, 0)
        for turn in range(4):
            section = pool.section(f"s{turn}", 1)
            gate.wait_for_starts(turn + 1)
            section.kill_all()
        wait(future, 60)
    assert isinstance(future.exception(), KilledWorker)
    assert "--max-losses is 4" in str(future.exception())


@pytest.mark.core
def test_a_frozen_section_is_given_up_and_rejoins_as_a_new_one(pool, gate):
    pool.coordinator("--lost-after", "3s")
    frozen = pool.section("frozen", 2)
    client = pool.client(2)
    futures = client.map(gate.hold, range(2))
    gate.wait_for_starts(2)
    frozen.signal_all(signal.SIGSTOP)
    pool.section("spare", 2)
    gate.wait_for_starts(4)
    assert "--lost-after" in pool.wait_for_state("frozen", "lost").reason

    gate.open()
    assert client.gather(futures) == [0, 1]
    frozen.signal_all(signal.SIGCONT)
    pool.wait_for_state("frozen#2", "active")
    client.wait_for_workers(4, timeout=60)
    wait_until(lambda: not pool.json("tasks")["tasks"], "the thawed attempts to end")
    history = pool.history()
    assert (history.sections["spare"].tasks_done, history.totals.tasks["finished"]) == (2, 2)
    assert [len(holders) for holders in client.who_has(futures).values()] == [1, 1]


def test_one_rank_of_a_section_is_lost_and_the_other_works_on(pool, gate):
    pool.coordinator("--lost-after", "3s")
    pool.section("wide", 2)
    client = pool.client(2)
    future = client.submit(gate.hold, 0, retries=0)
    worker = psutil.Process(gate.wait_for_starts(1)[0].pid)
    send([worker.parent(), worker], signal.SIGSTOP)
    first, second = gate.wait_for_starts(2)
    assert first.worker != second.worker
    gate.open()
    assert future.result(60) == 0
    history = pool.history()
    assert (history.sections["wide"].state, history.totals.attempts) == ("active", {"lost": 1})


def test_a_task_that_holds_the_gil_is_not_disturbed(pool, gate):
    pool.coordinator("--lost-after", "2s")
    pool.section("busy", 1)
    client = pool.client(1)
    future = client.submit(gate.hold_the_gil, 0)
    gate.wait_for_starts(1)
    # A section that freezes later and is given up shows that the time to do so has passed twice.
    for name in ("clock1", "clock2"):
        clock = pool.section(name, 1)
        pool.wait_for_state(name, "active")
        clock.signal_all(signal.SIGSTOP)
        pool.wait_for_state(name, "lost")

    async def let_dasks_own_limit_pass(dask_scheduler):
        for ws in dask_scheduler.workers.values():
            ws.last_seen -= dask_scheduler.worker_ttl
        await dask_scheduler.check_worker_ttl()

    client.run_on_scheduler(let_dasks_own_limit_pass)
    gate.open()
    assert future.result(60) == 0
    assert len(gate.starts()) == 1
