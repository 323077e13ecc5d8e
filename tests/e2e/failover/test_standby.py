"""Any job may hold the coordinator, and there is never more than one in charge."""

import os
import signal
import sys
import time

import psutil
import pytest
from distributed import MultiLock
from harness import network
from harness.processes import send
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.transport.scheduler_file import read_stop_marker

WITHOUT_LOCKS = "import fcntl\nfcntl.flock = lambda *_: None\n"


def holder(sections, contact):
    return next(each for each in sections if contact.pid in [p.pid for p in each.family()])


@pytest.mark.core
def test_any_job_may_be_killed_and_the_next_to_start_takes_over(pool, gate):
    sections = [pool.standby(name) for name in "abc"]
    first = pool.contact()
    client = pool.client(3)
    pool.wait_for_standbys(2)
    futures = client.map(gate.hold, range(3))
    gate.wait_for_starts(3)

    victim = holder(sections, first)
    victim.kill_all()
    second = pool.contact(after=first)
    gate.open()
    assert client.gather(futures) == [0, 1, 2]
    assert len(gate.starts()) == 4
    assert pool.json("status")["takeovers"][0]["reason"] == "it was killed"

    for section in sections:
        section.kill_all()
    later = client.submit(sum, futures)
    last = pool.standby("d")
    assert later.result(TIMEOUT) == 3
    assert pool.contact().epoch > second.epoch
    assert len(gate.starts()) == 4
    client.shutdown()
    assert last.wait() == 0, last.output


@pytest.mark.core
def test_a_warned_coordinator_hands_over_first_to_the_standby_with_most_time(pool, gate):
    warned = pool.standby("warned", 1, "--resume")
    first = pool.contact()
    client = pool.client(1)
    future = client.submit(gate.hold, "task")
    gate.wait_for_starts(1)
    others = [pool.standby(name, 1, "--walltime", name) for name in ("1h", "3h", "2h")]
    pool.wait_for_standbys(3)

    warned.signal(signal.SIGUSR1)
    assert holder(others, pool.contact(after=first)).name == "3h"
    pool.wait_for_state("warned", "draining")
    assert pool.history().pool.resume
    gate.open()
    assert future.result(TIMEOUT) == "task"
    assert warned.wait() == 0
    assert len(gate.starts()) == 1
    assert "as it got SIGUSR1" in pool.cli("status").output
    assert pool.cli("stop").code == 0
    assert [section.wait() for section in others] == [0, 0, 0]


def test_half_a_result_is_not_believed_across_a_handover(pool, gate):
    cancelled = pool.standby("cancelled")
    first, client = pool.contact(), pool.client(1)
    future = client.submit(gate.hold_in_subprocess, "task", False)
    gate.wait_for_starts(1)
    pool.standby("other")
    pool.wait_for_standbys(1)
    coordinator = [each for each in cancelled.family() if each.pid == first.pid]
    send(coordinator, signal.SIGKILL)
    ranks = [each for each in cancelled.family() if "elastic-mpi" in " ".join(each.cmdline()[:2])]
    send([*ranks, *map(psutil.Process, gate.children())], signal.SIGTERM)
    gate.wait_for_starts(2)
    gate.open()
    assert future.result(TIMEOUT) == "task"


def test_a_coordinator_hands_over_before_its_time_is_up(pool):
    short = pool.standby("short", 1, "--walltime", "15s")
    first = pool.contact()
    lasting = pool.lone_standby()
    assert pool.contact(after=first).pid == lasting.pid
    assert pool.history().pool.takeovers[0].reason == "its walltime is nearly over"
    assert short.wait() == 0


def test_of_standbys_that_race_without_locks_one_wins_and_a_frozen_one_does_no_harm(
    pool, gate, tmp_path
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(WITHOUT_LOCKS)
    env = {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{os.environ['PYTHONPATH']}"}
    standbys = [pool.lone_standby("--lost-after", "3s", env=env) for _ in range(4)]
    pool.section("a", 1)
    first = pool.contact()
    client = pool.client(1)
    pool.wait_for_standbys(3)
    done = client.submit(gate.big, 1, 10**6)
    running = client.submit(gate.hold, "running", done)
    gate.wait_for_starts(2)

    def first_run_has_kept():
        return sorted(pool.folder.glob("*.state/runs/000001*/kept/*"))

    wait_until(first_run_has_kept, "the result to be written")
    frozen = holder(standbys, first)
    frozen.signal(signal.SIGSTOP)
    second = pool.contact(after=first)
    pool.wait_for_standbys(2)
    assert (first.epoch, second.epoch) == (1, 2)
    kept = first_run_has_kept()
    frozen.signal(signal.SIGINT)  # This would have stopped the pool.
    frozen.signal(signal.SIGCONT)
    assert frozen.wait() == 0
    assert f"process {second.pid} on {second.host} took over" in frozen.output

    assert pool.contact() == second
    assert read_stop_marker(pool.scheduler_file) is None
    assert kept and all(path.exists() for path in kept)
    gate.open()
    assert running.result(TIMEOUT) == "running"
    assert len(gate.starts()) == 2


def under_a_lock(number):
    with MultiLock(["shared", f"own-{number}"]):
        return number


def lock_requests(dask_scheduler):
    return len(dask_scheduler.extensions["multi_locks"].requests)


def test_tasks_that_wait_for_a_lock_at_a_frozen_coordinator_get_it_from_the_next(pool):
    frozen, first = pool.coordinator("--lost-after", "3s"), pool.contact()
    pool.lone_standby()
    pool.section("a", 4)
    client = pool.client(4)
    pool.wait_for_standbys(1)
    with MultiLock(["shared"], client=client):
        futures = client.map(under_a_lock, range(4))
        wait_until(lambda: client.run_on_scheduler(lock_requests) == 5, "all tasks to wait")
        frozen.signal(signal.SIGSTOP)
        pool.contact(after=first)
        pool.wait_for_state("a", "active")
    assert client.gather(futures) == [0, 1, 2, 3]


def hold_the_loop(seconds):
    time.sleep(seconds)


def test_a_busy_coordinator_is_not_deposed_and_its_client_notices_nothing(pool, caplog):
    pool.coordinator("--lost-after", "2s")
    first, client = pool.contact(), pool.client()
    pool.lone_standby()
    pool.wait_for_standbys(1)
    client.run_on_scheduler(hold_the_loop, 5)
    assert pool.contact() == first
    assert "Lost the coordinator" not in caplog.text


SCRIPT = """
import sys
from distributed import Client
from harness.tasks import Gate

client = Client(scheduler_file="scheduler.json")
print("results", client.gather(client.map(Gate(sys.argv[1]).hold, range(3))))
"""


@pytest.mark.skipif(network.why_unavailable(), reason=str(network.why_unavailable()))
def test_a_coordinator_that_is_cut_off_is_replaced_but_a_standby_that_is_deposes_nobody(
    processes, gate
):
    net = network.Network(processes)
    one, two, three = (net.host(f"host{n}", net0=f"10.77.0.{n}") for n in (1, 2, 3))
    old = one.pool("net0").coordinator("--lost-after", "3s")
    pool = two.pool("net0")
    first = pool.contact()
    pool.section("a", 1)
    standby = three.pool("net0").lone_standby()
    standby.wait_for_output("Standing by")
    script = two.start("script", [sys.executable, "-c", SCRIPT, gate.folder])
    gate.wait_for_starts(1)

    net.cut(three, "net0")
    cut_at = time.monotonic()
    wait_until(lambda: time.monotonic() > cut_at + 6 or pool.contact() != first, "two timeouts")
    assert pool.contact() == first
    net.plug(three, "net0")
    wait_until(lambda: "1 ready to take over" in pool.cli("status").output, "the standby's return")

    net.cut(one, "net0")
    assert pool.contact(after=first).host == "host3"
    assert old.wait() == 0
    net.plug(one, "net0")
    gate.open()
    assert script.wait() == 0, script.output
    assert "results [0, 1, 2]" in script.output
    assert len(gate.starts()) == 3


def test_the_heir_imports_the_packages_that_graphs_need_but_no_module_of_the_user(pool, tmp_path):
    folders = {"own": tmp_path, "installed": tmp_path / "site-packages"}
    for name, folder in folders.items():
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(f"import os\nos.mkdir(f'{name}-{{os.getpid()}}')\n")
    env = {"PYTHONPATH": os.pathsep.join(map(str, folders.values()))}
    pool.coordinator(env=env)
    preferred = pool.lone_standby(env=env)
    pool.client().run_on_scheduler(exec, "import own, installed")
    wait_until((pool.folder / f"installed-{preferred.pid}").exists, "the standby's import")
    assert not (pool.folder / f"own-{preferred.pid}").exists()


def test_a_section_whose_coordinator_was_deposed_stands_by_again(pool, gate):
    woken = pool.standby("woken", 1, "--lost-after", "3")
    first = pool.contact()
    client = pool.client(1)
    other = pool.standby("other", 1, "--lost-after", "3")
    pool.wait_for_standbys(1)
    woken.signal_all(signal.SIGSTOP)
    wait_until(lambda: pool.contact().epoch > first.epoch, "the other to take over")
    woken.signal_all(signal.SIGCONT)
    wait_until(lambda: "took over" in woken.output, "the first to give way")
    pool.wait_for_standbys(1)
    future = client.submit(gate.hold, "held")
    gate.wait_for_starts(1)
    other.kill_all()
    gate.open()
    assert future.result(60) == "held"
    assert pool.contact().pid == first.pid
