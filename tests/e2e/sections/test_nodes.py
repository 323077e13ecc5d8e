"""What real nodes are like: containers, scratch in memory, firewalls, and other people's files."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from distributed import KilledWorker, Nanny, Worker, as_completed, get_worker
from harness.pool import ELASTIC_MPI, mpirun
from harness.tasks import LONGEST
from harness.waiting import wait_until

from elastic_mpi.site.jobs.shares import cgroup_folders
from elastic_mpi.transport.scheduler_file import host_and_port

MIB = 2**20
ONE_TRY = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc"]

needs_namespaces = pytest.mark.skipif(
    subprocess.run([*OWN_PIDS, "true"], capture_output=True).returncode != 0,
    reason="making namespaces needs root",
)


class OwnNanny(Nanny):
    pass


class SharingWorker(Worker):
    async def start_unsafe(self):
        await super().start_unsafe()
        self.local_directory = os.path.dirname(self.local_directory)
        return self


def section_under(pool, prefix, ranks, *flags, env=None):
    argv = [*mpirun(ranks), *prefix, ELASTIC_MPI, *pool.flags, "--no-scheduler", "--nthreads", "1"]
    return pool.processes.start("section", [*argv, *flags], env)


def use_memory(size, seconds):
    hoard = b"x" * size
    time.sleep(seconds)
    return len(hoard)


@pytest.mark.parametrize("name", ["OwnNanny", "SharingWorker"])
def test_another_worker_class_drains_and_deletes_only_its_own_files(pool, gate, name):
    (theirs := pool.folder / "scratch" / "dask-scratch-space" / "theirs").mkdir(parents=True)
    pool.coordinator()
    flags = ["--worker-class", f"test_nodes.{name}", "--local-directory", pool.folder / "scratch"]
    section, client = pool.section("one", 2, *flags, "--grace", "1h"), pool.client(2)
    future = client.submit(gate.hold, 0)
    gate.wait_for_starts(1)
    assert pool.wait_for_state("one", "active").workers == 2
    assert pool.cli("drain", "one").code == 0
    gate.open()
    assert (section.wait(), future.result(60), len(gate.starts())) == (0, 0, 1)
    assert theirs.exists()


@needs_namespaces
def test_ranks_in_containers_do_not_count_themselves_for_their_neighbours(pool):
    pool.coordinator(env=ONE_TRY)
    section_under(pool, OWN_PIDS, 3, env={"SLURM_MEM_PER_NODE": "1500", "MPIR_CVAR_NOLOCAL": "1"})
    client = pool.client(3)
    assert client.submit(use_memory, 500 * MIB, 1).result(60) == 500 * MIB
    with pytest.raises(KilledWorker) as caught:
        client.submit(use_memory, 1400 * MIB, LONGEST).result(60)
    assert "memory limit" in caught.value.__notes__[0]


@pytest.fixture
def cgroup():
    """Make a cgroup of 1,000 MiB. Ask for it before the pool, as it can go only when empty."""
    folders = cgroup_folders("memory")
    if not (folders and os.access(folders[0] / "memory.limit_in_bytes", os.W_OK)):
        pytest.skip("it needs root and cgroup v1")
    (folder := folders[0] / f"elastic-mpi-test-{os.getpid()}").mkdir()
    (folder / "memory.limit_in_bytes").write_text(str(1000 * MIB))
    yield folder
    wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
    folder.rmdir()


@needs_namespaces
def test_ranks_in_containers_end_a_worker_before_the_kernel_does(cgroup, pool):
    def grow():
        hoard = []
        while len(hoard) < 130:
            hoard.append(b"x" * 5 * MIB)
            time.sleep(0.05)
        time.sleep(LONGEST)

    pool.coordinator(env=ONE_TRY)
    prefix = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh", *OWN_PIDS]
    section_under(pool, prefix, 2, env={"MPIR_CVAR_NOLOCAL": "1"})
    client = pool.client(2)
    futures = [client.submit(grow, pure=False) for _ in range(2)]
    with pytest.raises(KilledWorker) as caught:
        next(as_completed(futures, timeout=60)).result()
    assert "it was over its share when the job used" in caught.value.__notes__[0]


@needs_namespaces
def test_scratch_in_memory_is_warned_of_and_counted(pool):
    def fill_scratch():
        with Path(get_worker().local_directory, "large").open("wb") as file:
            file.writelines(b"x" * MIB for _ in range(450))
        time.sleep(LONGEST)

    pool.coordinator(env=ONE_TRY)
    (scratch := pool.folder / "scratch").mkdir()
    mount = f'mount -t tmpfs -o size=500m none {scratch} && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    flags = ["--local-directory", scratch]
    section = section_under(pool, prefix, 1, *flags, env={"SLURM_MEM_PER_NODE": "500"})
    with pytest.raises(KilledWorker) as caught:
        pool.client(1).submit(fill_scratch).result(60)
    assert "of it in scratch files" in caught.value.__notes__[0]
    assert "is in memory (tmpfs)" in section.output


def test_the_control_port_comes_from_the_range_that_is_open(pool):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        refused = pool.cli("coordinator", "--interface", "lo", "--control-port", str(first))
        assert (refused.code, f"Check --control-port {first}" in refused.output) == (2, True)
        coordinator = pool.coordinator("--control-port", f"{first}:{first + 50}")
    assert first < host_and_port(pool.contact().control)[1] <= first + 50
    coordinator.signal(signal.SIGINT)
