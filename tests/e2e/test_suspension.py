"""A job that is suspended as a whole, for longer than --lost-after."""

import contextlib
import os
import signal
import time

import psutil
import pytest
from distributed import Lock
from harness.waiting import wait_until

import elastic_mpi
from elastic_mpi.transport.control import request

LOST_AFTER = ["--lost-after", "3s"]


@contextlib.contextmanager
def suspended(pool, section, name=None):
    section.signal_all(signal.SIGSTOP)
    try:
        pool.wait_for_state(name or section.name, "lost")
        yield
    finally:
        section.signal_all(signal.SIGCONT)


def is_running_on(pool, section):
    return any(task["section"] == section for task in pool.json("tasks")["tasks"])


@pytest.mark.core
@pytest.mark.parametrize("protocol", ["elastic-mpi", "tcp"])
def test_its_tasks_outlive_any_number_of_suspensions(pool, gate, protocol):
    def task(number, value):
        gate.hold(number)
        elastic_mpi.checkpoint(number)
        return value

    pool.coordinator(*LOST_AFTER, "--max-losses", "2", "--protocol", protocol)
    section, client = pool.section("gang", 2), pool.client(2)
    value = client.submit(gate.note, "input")
    futures = client.map(task, range(2), value=value)
    gate.wait_for_starts(3)
    for stay, following in (("gang", "gang#2"), ("gang#2", "gang#3")):
        with suspended(pool, section, stay):
            pass
        wait_until(lambda: is_running_on(pool, following), "the tasks to go on")  # noqa: B023
        client.wait_for_workers(2, timeout=60)
    gate.open()
    assert client.gather(futures) == ["input"] * 2
    assert len(gate.starts()) == 3
    history = pool.history()
    assert history.sections["gang"].reason == "its job was suspended"
    assert (history.interrupted, history.sections["gang"].interrupted) == (0, 0)
    assert history.lost_seconds == pytest.approx(0)


def test_it_takes_back_what_has_begun_elsewhere_and_drops_what_has_finished(pool, gate):
    pool.coordinator(*LOST_AFTER)
    section, client = pool.section("gang", 2), pool.client(2)
    finished, begun = client.map(gate.hold_by_attempt, ["finished", "begun"])
    first = {start.task: psutil.Process(start.pid) for start in gate.wait_for_starts(2)}
    with suspended(pool, section):
        pool.section("other", 2)
        gate.wait_for_starts(4)
        gate.open("finished-2")
        assert finished.result(60) == 2
    wait_until(lambda: not first["finished"].is_running(), "the needless attempt to be ended")
    wait_until(lambda: is_running_on(pool, "gang#2"), "the other to go on")
    gate.open("begun-1")
    assert (begun.result(60), finished.result(60), len(gate.starts())) == (1, 2, 4)


def test_it_begins_no_task_that_was_waiting_though_the_coordinator_is_slow_to_say_so(pool, gate):
    def holds(key, dask_worker):
        return key in dask_worker.state.tasks

    coordinator = pool.coordinator(*LOST_AFTER)
    section, client = pool.section("gang", 1), pool.client(1)
    running = client.submit(lambda: gate.note("ended", gate.hold("running")))
    gate.wait_for_starts(1)
    waiting = client.submit(gate.note, "waiting")
    wait_until(lambda: any(client.run(holds, key=waiting.key).values()), "the task to be sent")
    with suspended(pool, section):
        pool.section("other", 1)
        gate.open()
        client.gather([running, waiting])
        coordinator.signal_all(signal.SIGSTOP)
    try:
        gate.wait_for_starts(2, "ended")
        wait_until(lambda: "is waiting" in section.output, "the section to miss the coordinator")
    finally:
        coordinator.signal_all(signal.SIGCONT)
    client.wait_for_workers(2, timeout=60)
    assert [start.section for start in gate.starts("waiting")] == ["other"]


def test_a_task_that_has_lost_its_lock_does_not_go_on(pool, gate):
    def locked():
        with Lock("file"):
            return gate.hold(0)

    pool.coordinator(*LOST_AFTER)
    section = pool.section("gang", 1)
    future = pool.client(1).submit(locked)
    worker = psutil.Process(gate.wait_for_starts(1)[0].pid)
    with suspended(pool, section):
        pass
    gate.wait_for_starts(2)
    assert not worker.is_running()
    gate.open()
    assert future.result(60) == 0


def test_an_mpi_program_goes_on_whichever_of_its_ranks_is_given_up_first(pool, gate, programs):
    pool.coordinator(*LOST_AFTER)
    section, client = pool.section("gang", 2), pool.client(2)
    ranks = {
        client.scheduler_info()["workers"][address]["name"]: psutil.Process(pid)
        for address, pid in client.run(os.getppid).items()
    }
    future = programs.submit(client, "wide", "mpi", ranks=2)
    programs.wait_for_starts(2)
    ranks["gang-1"].suspend()
    contact, later = pool.contact(), time.monotonic() + 0.5

    def leader_has_answered_later():
        found = request(contact, "tasks", states=["running"], text="", limit=1)["answer"]["tasks"]
        return found[0]["memory"] and time.monotonic() > later

    wait_until(leader_has_answered_later, "the other rank to have been silent for longer")
    with suspended(pool, section):
        pass
    client.wait_for_workers(2, timeout=60)
    gate.open()
    assert (future.result(60), len(programs.starts())) == ((0, "wide on 2"), 2)
