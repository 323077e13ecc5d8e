"""Large values, and a disk that really fills, with real processes."""

import asyncio
import os
import shutil
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest
from distributed import wait
from harness.waiting import TIMEOUT, wait_until

import elastic_mpi

pytestmark = pytest.mark.filterwarnings("ignore:elastic-mpi")

MB = 10**6


def kept(pool):
    return pool.history().totals.kept


def lose(pool, section):
    section.kill_all()
    pool.wait_for_state(section.name, "lost")


def peak_memory():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def peak_of(client):
    [peak] = client.run(peak_memory).values()
    return peak


def large(kind):
    if kind == "array":
        return np.ones(700 * MB, "u1")
    return types.SimpleNamespace(reads=[bytes([n % 256]) * MB for n in range(700)])


def size_of(value):
    return sum(map(len, getattr(value, "reads", [value])))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array", "object"])
def test_a_value_of_half_a_workers_memory_is_kept_and_restored(pool, gate, kind):
    pool.coordinator()
    section = pool.section("one", 1, "--memory-limit", "1.4GB")
    client = pool.client(1)
    client.submit(size_of, b"").result(TIMEOUT)  # Its imports are no part of the copy.
    before = peak_of(client)
    value = client.submit(lambda: large(gate.note(kind)))
    wait_until(lambda: kept(pool)["bytes"] > 700 * MB and kept(pool)["results"], "its copy")
    assert peak_of(client) - before < 800 * MB
    lose(pool, section)
    pool.section("two", 1, "--memory-limit", "1.4GB")
    assert client.submit(size_of, value).result(TIMEOUT) == 700 * MB
    assert peak_of(client) - before < 800 * MB
    assert len(gate.starts()) == 1


@pytest.mark.slow
def test_a_scattered_array_is_restored_without_a_second_copy(pool):
    pool.coordinator()
    client = pool.client()
    value = client.scatter(large("array"), hash=False)
    pool.section("one", 1, "--memory-limit", "1.4GB")
    client.submit(size_of, b"").result(TIMEOUT)
    before = peak_of(client)
    assert client.submit(size_of, value).result(TIMEOUT) == 700 * MB
    assert peak_of(client) - before < 800 * MB


@pytest.mark.slow
def test_a_large_checkpoint_is_safe_on_return_and_takes_no_second_copy(pool, gate):
    def train():
        if (state := elastic_mpi.restore()) is None:
            elastic_mpi.checkpoint(state := large("object"))
            gate.hold(peak_memory())
        return size_of(state), peak_memory()

    first = pool.standby("one")
    client = pool.client(1)
    client.submit(size_of, b"").result(TIMEOUT)
    before = peak_of(client)
    future = client.submit(train)
    [saved] = gate.wait_for_starts(1)
    first.kill_all()
    pool.standby("two")
    size, restored_peak = future.result(TIMEOUT)
    assert size == 700 * MB and len(gate.starts()) == 1
    assert max(int(saved.task), restored_peak) - before < 800 * MB


def test_the_checkpoint_of_a_coroutine_is_safe_on_return(pool, gate):
    async def train():
        if (step := elastic_mpi.restore()) is None:
            elastic_mpi.checkpoint(5)
            gate.note("saved")
            os.kill(os.getpid(), 9)
        await asyncio.sleep(0)
        return step

    pool.coordinator()
    pool.section("one", 1)
    assert pool.client(1).submit(train).result(TIMEOUT) == 5
    assert len(gate.starts()) == 1


def test_the_limit_is_changed_on_a_running_pool_and_a_successor_keeps_it(pool, gate):
    first = pool.coordinator("--keep-limit", "3MB")
    pool.lone_standby()
    pool.section("one", 1)
    client = pool.client(1)
    futures = client.map(gate.big, range(8), nbytes=MB)
    wait(futures, TIMEOUT)
    wait_until(lambda: kept(pool)["results"] == 2, "the limit to be reached")
    assert "--keep-limit (3 MB), which holds 2 MB of results" in pool.cli("keep-limit").output
    assert "like 200GB" in pool.cli("keep-limit", "200").output
    assert "half of the disk's room" in pool.cli("keep-limit", "auto").output
    wait_until(lambda: kept(pool)["results"] == 8, "the others to be kept")
    assert kept(pool)["limit"] == pytest.approx(shutil.disk_usage(pool.folder).free / 2, rel=0.2)
    assert pool.cli("keep-limit", "5.5MB").code == 0
    wait_until(lambda: len(list(pool.folder.glob("*.state/runs/*/kept/*.dat"))) == 5, "deletions")
    pool.wait_for_standbys(1)
    wait_until(
        lambda: "5500000" in next(pool.folder.glob("*.epochs/1.lease")).read_text(), "a note"
    )
    contact = pool.contact()
    first.kill_all()
    pool.contact(after=contact)
    assert "--keep-limit (5.5 MB)" in pool.cli("keep-limit").output


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 60 MB."""
    (folder := tmp_path / "disk").mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60000000", "small", folder])
    if mount.returncode:
        pytest.skip("only root can mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("limit", ["auto", "1GB"])
def test_the_pool_leaves_room_on_a_small_disk_for_the_users_output(small_disk, pool, gate, limit):
    pool.coordinator("--state-dir", small_disk / "state", "--keep-limit", limit)
    pool.section("one", 1)
    client = pool.client(1)
    wait_until(lambda: kept(pool)["limit"] <= 10**9, "the disk to be measured")
    futures = client.map(gate.big, range(16), nbytes=5 * MB)
    assert client.gather(futures) == [bytes([task]) * 5 * MB for task in range(16)]
    wait_until(lambda: 20 * MB < shutil.disk_usage(small_disk).used < 32 * MB, "half of the disk")
    (small_disk / "output").write_bytes(bytes(25 * MB))
    assert len(gate.starts()) == 16


@pytest.mark.parametrize("lost", ["the coordinator", "the worker", "both, in one job"])
def test_large_scattered_data_survives_one_loss_as_soon_as_the_call_returns(pool, lost):
    if lost == "both, in one job":
        victim = pool.standby("one")
    else:
        coordinator = pool.coordinator()
        pool.lone_standby()
        section = pool.section("one", 1)
        victim = section if lost == "the worker" else coordinator
        pool.wait_for_standbys(1)
    client = pool.client(1)
    data = client.scatter(np.ones(50 * MB, "u1"))
    victim.kill_all()
    pool.standby("two")
    assert client.submit(np.count_nonzero, data).result(TIMEOUT) == 50 * MB
