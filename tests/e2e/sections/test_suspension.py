"""A job that is suspended as a whole. What the pool has given up must not run when it wakes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Lock
from harness.pool import mpirun
from harness.waiting import TIMEOUT, wait_until

import elastic_mpi

LOST_AFTER = ["--lost-after", "3s"]
FREEZERS = Path("/sys/fs/cgroup/freezer")

# It spins, so that it needs only microseconds after a wake-up to leave its trace.
SPINNER = """
touch "$0/spins-$$"
until [ -e "$0/woken" ] || [ $SECONDS -gt 60 ]; do :; done
echo $$ >>"$0/wrote"
"""


@contextlib.contextmanager
def stopped(section):
    section.signal_all(signal.SIGSTOP)
    try:
        yield
    finally:
        section.signal_all(signal.SIGCONT)


@contextlib.contextmanager
def frozen(section):
    """Suspend as Slurm does with version 1 of cgroups, where even SIGKILL waits for the thaw."""
    if not os.access(FREEZERS, os.W_OK):
        pytest.skip("there is no freezer to make a cgroup in")
    (group := FREEZERS / f"test-{uuid.uuid4().hex}").mkdir()
    try:
        for process in section.family():
            with contextlib.suppress(ProcessLookupError):
                (group / "cgroup.procs").write_text(str(process.pid))
        (group / "freezer.state").write_text("FROZEN")
        yield
    finally:
        (group / "freezer.state").write_text("THAWED")

        def removed():
            for pid in (group / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    (FREEZERS / "cgroup.procs").write_text(pid)
            with contextlib.suppress(OSError):
                group.rmdir()
            return not group.exists()

        wait_until(removed, "the cgroup to be empty")


def spin(folder, how):
    """Only the first attempt spins."""
    if list(folder.glob("spins-*")):
        return "second"
    argv = ["bash", "-c", SPINNER, str(folder)]
    if how == "subprocess":
        subprocess.run(argv)
    elif how == "python":
        (folder / f"spins-{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while not (folder / "woken").exists() and time.monotonic() < deadline:
            pass
        (folder / "wrote").touch()
    else:
        elastic_mpi.run_program(["timeout", "100", "setsid", "--wait", *argv])
    return "first"


def wait_for_spinners(pool, count):
    """Wait for the spinners, and until their rank has seen them, as its taking a stack shows."""
    wait_until(lambda: len(list(pool.folder.glob("spins-*"))) == count, "the spinners")
    assert pool.cli("explain", "spin").code == 0


@pytest.mark.parametrize(
    ("suspended", "how"),
    [
        pytest.param(stopped, "program", marks=pytest.mark.core),
        (stopped, "python"),
        (stopped, "mpi"),
        (frozen, "subprocess"),
        (frozen, "program"),
    ],
)
def test_an_attempt_that_was_given_up_does_nothing_and_its_section_rejoins(pool, suspended, how):

    ranks = 2 if how == "mpi" else 1
    pool.coordinator(*LOST_AFTER)
    section, client = pool.section("old", ranks), pool.client(ranks)
    with dask.annotate(ranks=2 if how == "mpi" else None):
        future = client.submit(spin, pool.folder, how, key="spin")
    wait_for_spinners(pool, ranks)
    with suspended(section):
        pool.section("new", ranks)
        assert future.result(TIMEOUT) == "second"
        pool.wait_for_state("old", "lost")
        (pool.folder / "woken").touch()
    pool.wait_for_state("old#2", "active")
    assert client.submit(abs, -1, workers=["old-0"]).result(TIMEOUT) == 1
    assert not (pool.folder / "wrote").exists()
    assert pool.history().sections["old"].reason == "its job was suspended"


def test_a_short_suspension_costs_nothing(pool, gate, programs):
    def locked():
        with Lock("file"):
            return gate.hold("locked")

    pool.coordinator("--lost-after", "6s")
    section, client = pool.section("one", 3), pool.client(3)
    futures = [programs.submit(client, "wide", "mpi", ranks=2)]
    programs.wait_for_starts(2)
    futures.append(client.submit(locked))
    gate.wait_for_starts(1)
    with stopped(section):
        time.sleep(2)
    gate.open()
    assert client.gather(futures) == [(0, "wide on 2"), "locked"]
    assert (len(gate.starts()), len(programs.starts())) == (1, 2)


def test_a_job_that_runs_in_turns_is_waited_for_once_that_is_its_habit(pool, gate):
    pool.coordinator("--lost-after", "2s", "--max-losses", "3")
    section, client = pool.section("gang", 1), pool.client(1)
    future = client.submit(gate.hold, 0)
    for turn, stay in enumerate(["gang", "gang#2"], 1):
        gate.wait_for_starts(turn)
        with stopped(section):
            time.sleep(3)
            pool.wait_for_state(stay, "lost")
    gate.wait_for_starts(3)
    with stopped(section):
        time.sleep(3)
    gate.open()
    assert (future.result(TIMEOUT), len(gate.starts())) == (0, 3)


def test_tasks_outlast_a_frozen_coordinator_and_one_may_hold_the_gil_throughout(pool, gate):
    coordinator = pool.coordinator(*LOST_AFTER)
    pool.section("one", 2)
    client = pool.client(2)
    futures = [client.submit(gate.hold, 0), client.submit(gate.hold_the_gil, 1)]
    gate.wait_for_starts(2)
    with stopped(coordinator):
        time.sleep(5)
    gate.open()
    assert (client.gather(futures), len(gate.starts())) == ([0, 1], 2)


def test_tasks_outlast_a_busy_coordinator_that_has_no_scheduler_file(pool):
    script = """
import time, elastic_mpi, distributed
elastic_mpi.initialize(interface="lo", dashboard=False, lost_after="3s")
client = distributed.Client()
before = client.run(__import__("os").getpid)
client.run_on_scheduler(lambda: time.sleep(5))
assert client.run(__import__("os").getpid) == before
"""
    assert pool.processes.run("script", [*mpirun(3), sys.executable, "-c", script]).code == 0


def test_a_successor_waits_for_the_end_of_a_section_that_it_cannot_reach(pool, gate):
    first = pool.coordinator("--lost-after", "8s")
    pool.lone_standby()
    section, client = pool.section("old", 1), pool.client(1)
    future = client.submit(gate.hold_by_attempt, "task")
    worker = psutil.Process(gate.wait_for_starts(1)[0].pid)
    pool.section("new", 1)
    client.wait_for_workers(2, timeout=TIMEOUT)
    pool.wait_for_standbys(1)
    with stopped(section):
        first.kill_all()
        gate.wait_for_starts(2)
        assert worker.status() == psutil.STATUS_ZOMBIE
    gate.open()
    assert future.result(TIMEOUT) == 2
