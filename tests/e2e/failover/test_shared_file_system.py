"""A pool outlives the faults of its shared file system and its hosts' clocks, and spares both."""

import errno
import json
import shutil
import time

import pytest
from distributed import wait
from harness.faulty_host import FaultyHost
from harness.pool import ELASTIC_MPI
from harness.waiting import TIMEOUT, wait_until

DAY = 86_400


def failures(host):
    return sum(call.startswith("failed") for call in host.calls())


@pytest.mark.parametrize(
    ("number", "within"),
    [(errno.EDQUOT, ""), (errno.ENOSPC, "/.scheduler.json."), (errno.EIO, "")],
    ids=["quota", "no room to publish", "I/O error"],
)
def test_a_standby_takes_over_once_its_disk_works_again(pool, gate, tmp_path, number, within):
    host = FaultyHost(tmp_path / "host")
    first = pool.coordinator()
    standby = pool.lone_standby(env=host.env)
    pool.section("a", 1)
    client = pool.client(1)
    pool.wait_for_standbys(1)
    future = client.submit(gate.hold, "task")
    gate.wait_for_starts(1)
    with host.failing(number, within):
        first.kill_all()
        standby.wait_for_output("cannot take over now")
    gate.open()
    assert future.result(TIMEOUT) == "task"
    assert pool.contact().pid == standby.pid
    assert len(gate.starts()) == 1


def test_a_successor_waits_for_a_failing_state_folder_and_loses_nothing(pool, gate, tmp_path):
    host = FaultyHost(tmp_path / "host")
    first = pool.coordinator()
    pool.lone_standby(env=host.env)
    section = pool.section("a", 1)
    client = pool.client(1)
    pool.wait_for_standbys(1)
    gate.open()
    result = client.submit(gate.hold, "task")
    scattered = client.scatter(b"scattered")
    wait(result)

    def is_on_disk():
        segments = pool.folder.glob("*.state/runs/*/kept/*.seg")
        kept = b"".join(path.read_bytes() for path in segments)
        return all(future.key.encode() in kept for future in (result, scattered))

    wait_until(is_on_disk, "both copies")
    with host.failing(errno.EIO, "/kept"):
        section.kill_all()
        first.kill_all()
        wait_until(lambda: failures(host) > 3, "the successor to try again")
    pool.section("b", 1)
    both = client.submit(lambda *values: values, result, scattered)
    assert both.result(TIMEOUT) == ("task", b"scattered")
    assert len(gate.starts()) == 1


def test_a_pool_that_starts_on_a_full_disk_keeps_results_once_there_is_room(pool, tmp_path):
    host = FaultyHost(tmp_path / "host")
    with host.failing(errno.ENOSPC, ".state"):
        pool.coordinator(env=host.env).wait_for_output("No space left")
    pool.section("a", 1)
    client = pool.client(1)
    held = []

    def keeps_a_result():
        held.append(client.submit(time.sleep, 0.1, pure=False))
        wait(held)
        return list(pool.folder.glob("*.state/runs/*/kept/*.seg"))

    wait_until(keeps_a_result, "a result on disk")


def test_standbys_end_with_a_pool_that_had_no_room_for_its_stop_marker(pool, tmp_path):
    host = FaultyHost(tmp_path / "host")
    pool.coordinator(env=host.env)
    standby = pool.lone_standby()
    standby.wait_for_output("Standing by")
    with host.failing(errno.ENOSPC):
        assert pool.cli("stop").code == 0
        assert standby.wait() == 0


@pytest.mark.parametrize("epochs_too", [False, True], ids=["files", "epochs too"])
def test_a_job_script_may_begin_by_deleting_the_scheduler_file(pool, epochs_too):
    coordinator = pool.coordinator()
    first = pool.contact()
    for path in pool.folder.glob("scheduler.json*"):
        if path.is_file():
            path.unlink()
    if epochs_too:
        shutil.rmtree(f"{pool.scheduler_file}.epochs")
        pool.contact()
    pool.standby("a")
    pool.client(1)
    pool.wait_for_standbys(1)
    assert pool.contact() == first
    coordinator.kill_all()
    assert pool.contact(after=first).succeeds(first)


def test_a_second_coordinator_is_refused_while_the_file_cannot_come_back(pool, tmp_path):
    host = FaultyHost(tmp_path / "host")
    first = pool.coordinator(env=host.env)
    with host.failing(errno.ENOSPC):
        pool.scheduler_file.unlink()
        pool.scheduler_file.with_suffix(".json.lock").unlink()
        first.wait_for_output("may not find this pool")
        argv = [ELASTIC_MPI, "coordinator", *pool.flags, "--no-dashboard"]
        second = pool.processes.run("second", [*argv, "--dashboard-address", "127.0.0.1:0"])
        assert "Another coordinator is already running" in second.output
    assert pool.contact().pid == first.pid


def test_an_idle_pool_leaves_the_file_system_nearly_alone(pool, tmp_path):
    host = FaultyHost(tmp_path / "host")
    for name in "ab":
        pool.standby(name, env=host.env)
    pool.client(2)
    pool.wait_for_standbys(1)
    seen = []

    def calls_in_ten_seconds():
        now = time.monotonic()
        seen.append((now, len(host.calls())))
        return [seen[-1][1] - count for at, count in seen if at < now - 10][-1:]

    # Each of these opens a file, to which a read or a write and a close belong.
    wait_until(lambda: any(count <= 10 for count in calls_in_ten_seconds()), "a quiet time")


@pytest.mark.parametrize("ahead", [DAY, -DAY])
def test_a_campaign_goes_on_with_one_clock_on_a_host_that_has_another(pool, gate, tmp_path, ahead):
    host = FaultyHost(tmp_path / "host", clock_ahead=ahead)
    began = time.time()
    coordinator = pool.coordinator()
    first = pool.contact()
    pool.section("a", 1)
    future = pool.client(1).submit(gate.hold, "task")
    gate.wait_for_starts(1)
    coordinator.kill_all()
    pool.coordinator(env=host.env)
    assert pool.contact().succeeds(first)
    gate.open()
    assert future.result(TIMEOUT) == "task"

    status = pool.cli("status", "--json", env=host.env).output
    for found in (pool.json("status"), json.loads(status)):
        took = time.time() - began
        assert began < found["takeovers"][0]["at"] <= found["pool"]["as_of"] < began + took + 1
        assert 0 < found["takeovers"][0]["pause"] < took
        assert found["core_hours"]["allocated"] * 3600 < 2 * took


def test_a_stop_on_a_host_whose_clock_is_ahead_does_not_end_the_next_pools_jobs(pool, tmp_path):
    assert pool.cli("stop", env=FaultyHost(tmp_path / "host", clock_ahead=DAY).env).code == 0
    pool.section("a", 1).wait_for_output("is waiting up to")


def test_a_stop_on_a_host_whose_clock_is_behind_ends_the_waiting_jobs(pool, tmp_path):
    section = pool.section("a", 1)
    section.wait_for_output("is waiting up to")
    assert pool.cli("stop", env=FaultyHost(tmp_path / "host", clock_ahead=-DAY).env).code == 0
    assert section.wait() == 0
