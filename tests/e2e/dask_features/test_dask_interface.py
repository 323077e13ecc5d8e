"""What people know from dask-mpi, `dask worker` and a Nanny works here too."""

import os
import signal
import socket
import sys
import time

import pytest
from distributed import KilledWorker, NannyPlugin, Worker, get_worker
from distributed.diagnostics.plugin import Environ, UploadDirectory
from harness.pool import BIN, ELASTIC_MPI, mpirun
from harness.waiting import TIMEOUT, wait_until

from elastic_mpi.transport.scheduler_file import read_contact


def workers(client):
    return {w["name"]: w for w in client.scheduler_info(n_workers=-1)["workers"].values()}


def pids(client):
    return set(client.run(os.getpid).values())


def free_ports(count):
    """Return the first of so many free ports in a row, below those that the kernel hands out."""
    for first in range(20000 + os.getpid() % 5000, 30000, count):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise AssertionError("no free ports")


class Labelled(Worker):
    def __init__(self, *args, label, **kwargs):
        self.label = label
        super().__init__(*args, **kwargs)


def test_flags_reach_the_scheduler_and_the_workers(pool):
    port = free_ports(4)
    (pool.folder / "hook.py").write_text("def dask_setup(worker):\n    worker.hooked = True\n")
    pool.flags[2:] = ["--host", "127.0.0.2"]
    flags = [
        *("--scheduler-rank", "1", "--inclusive-workers", "--scheduler-port", port),
        *("--worker-port", f"{port + 1}:{port + 3}", "--nthreads", "3", "--memory-limit", "1 GiB"),
        *("--resources", "GPU=1", "--preload", "hook.py", "--local-directory", "my scratch"),
        *("--worker-class", f"{__name__}.Labelled", "--worker-options", '{"label": "blue"}'),
    ]
    section = pool.section(None, 2, *flags, leads=True)
    client = pool.client(workers=2)

    assert client.scheduler.address == f"elastic-mpi://127.0.0.2:{port}"
    assert workers(client).keys() == {"dask_mpi-0", "dask_mpi-1"}
    for worker in workers(client).values():
        assert (worker["nthreads"], worker["memory_limit"]) == (3, 2**30)
        assert worker["local_directory"].startswith(str(pool.folder / "my scratch"))
    assert set(client.nthreads()) < {f"elastic-mpi://127.0.0.2:{port + n}" for n in (1, 2, 3)}
    task = client.submit(lambda: (get_worker().label, get_worker().hooked), resources={"GPU": 1})
    assert task.result(TIMEOUT) == ("blue", True)

    client.shutdown()
    assert section.wait() == 0


def test_defaults_are_the_ranks_share_of_its_job(pool):
    pool.coordinator()
    argv = [*mpirun(2), ELASTIC_MPI, *pool.flags, "--no-scheduler"]
    pool.processes.start("section", argv, {"SLURM_MEM_PER_NODE": "2048", "SLURM_CPUS_ON_NODE": "2"})
    client = pool.client(workers=2)
    assert [(w["nthreads"], w["memory_limit"]) for w in workers(client).values()] == [
        (1, 2**30)
    ] * 2
    assert client.submit(os.getenv, "OPENBLAS_NUM_THREADS").result(TIMEOUT) == "1"


class Broken(NannyPlugin):
    def setup(self, nanny):
        raise LookupError("no such licence")


class Tidy(NannyPlugin):
    def __init__(self, path):
        self.path = path

    def teardown(self, nanny):
        self.path.touch()


def uploaded_value():
    from shipped import VALUE

    return VALUE, os.environ.get("FLAVOUR")


def hoard():
    held = b"x" * 600 * 10**6
    time.sleep(TIMEOUT)
    return len(held)


@pytest.mark.core
def test_the_rank_does_a_nannys_work(pool):
    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    section = pool.section("first", 1, "--memory-limit", "500MB")
    client = pool.client(workers=1)

    before, future = pids(client), client.submit(abs, -1)
    client.restart(timeout=TIMEOUT)
    assert future.cancelled()
    assert len(pids(client) - before) == 1
    before = pids(client)
    client.register_plugin(Tidy(pool.folder / "tidied"))
    assert client.restart_workers(["first-0"], timeout=TIMEOUT) == {"first-0": "OK"}
    assert (pool.folder / "tidied").exists()
    assert len(pids(client) - before) == 1

    package = pool.folder / "elsewhere" / "shipped"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("VALUE = 42")
    client.register_plugin(UploadDirectory(str(package), update_path=True, skip_words=()))
    before = pids(client)
    client.register_plugin(Environ({"FLAVOUR": "mint"}), name="flavour")
    assert len(pids(client) - before) == 1  # This plugin asks for a restart.
    assert client.submit(uploaded_value).result(TIMEOUT) == (42, "mint")
    with pytest.raises(LookupError, match="no such licence"):
        client.register_plugin(Broken(), name="broken")
    client.unregister_worker_plugin("broken", nanny=True)

    with pytest.raises(KilledWorker):
        client.submit(hoard).result(TIMEOUT)
    pool.section("late", 1)
    client.wait_for_workers(2, timeout=TIMEOUT)
    assert list(client.run(uploaded_value).values()) == [(42, "mint")] * 2
    assert section.running


def sum_of_ranks():
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)


@pytest.mark.core
def test_without_a_nanny_tasks_can_use_comm_world(pool):
    pool.coordinator()
    section = pool.section("mpi", 2, "--no-nanny")
    client = pool.client(workers=2)
    futures = [client.submit(sum_of_ranks, workers=name, pure=False) for name in workers(client)]
    assert [future.result(TIMEOUT) for future in futures] == [3, 3]
    client.shutdown()
    assert section.wait() == 0
    assert "Traceback" not in section.output


def test_an_address_takes_the_place_of_the_file(pool):
    pool.coordinator()
    address = read_contact(pool.scheduler_file).address
    argv = [*mpirun(1), ELASTIC_MPI, address, "--interface", "lo", "--no-scheduler"]
    elsewhere = pool.folder / "elsewhere"
    elsewhere.mkdir()
    section = pool.processes.start("section", argv, cwd=elsewhere)
    client = pool.client(workers=1)
    assert client.submit(abs, -1).result(TIMEOUT) == 1
    client.shutdown()
    assert section.wait() == 0


def hold_until_released(folder):
    (folder / f"started-{os.getpid()}").touch()
    wait_until((folder / "released").exists, "the release")
    return "done"


def test_stock_workers_join_and_their_loss_is_no_crash(pool):
    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    client = pool.client()
    future = client.submit(hold_until_released, pool.folder)
    options = '{"dashboard_address": "127.0.0.1:0"}'
    dask_mpi = [*mpirun(1), BIN / "dask-mpi", "--no-scheduler", "--worker-options", options]
    dask_worker = [sys.executable, "-m", "dask", "worker", "--dashboard-address", "127.0.0.1:0"]
    for count, argv in enumerate([dask_mpi, [*dask_worker, "--no-nanny"]], start=1):
        stock = pool.processes.start("stock", [*argv, *pool.flags, "--nthreads", "1"])
        wait_until(lambda n=count: len(list(pool.folder.glob("started-*"))) == n, "the task")
        stock.signal_all(signal.SIGSTOP)  # No Nanny then has time to report the death.
        stock.kill_all()

    (pool.folder / "released").touch()
    pool.section("ours", 1)
    assert future.result(TIMEOUT) == "done"


def test_a_section_says_what_a_stock_scheduler_lacks(pool):
    argv = [sys.executable, "-m", "dask", "scheduler", *pool.flags, "--port", "0"]
    pool.processes.start("stock", [*argv, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"])
    address = pool.client().scheduler.address
    by_file = pool.section("by-file", 2)
    by_address = pool.processes.start(
        "by-address", [*mpirun(2), ELASTIC_MPI, address, "--interface", "lo"]
    )
    for section in (by_file, by_address):
        assert section.wait() != 0
        assert section.output.count("stock Dask scheduler") == 1
        assert "Traceback" not in section.output


def test_idle_timeout_ends_the_pool(pool):
    section = pool.section("unused", 2, "--idle-timeout", "2s", leads=True)
    assert section.wait() == 0
    assert "idle" in section.output
    assert not pool.scheduler_file.exists()


def test_a_retired_worker_hands_over_its_data_and_its_section_lives_on(pool):
    pool.coordinator("--no-keep")
    section = pool.section("a", 2)
    client = pool.client(workers=2)
    names = client.run(lambda dask_worker: dask_worker.name)
    (first,) = (address for address, name in names.items() if name == "a-0")
    value = client.scatter("only here", workers=[first])

    assert client.retire_workers([first]).keys() == {first}

    section.wait_for_output("has left: a client retired its worker")
    assert "Rank 0 of section a has left" in section.output
    assert client.submit(str.upper, value).result(TIMEOUT) == "ONLY HERE"
    assert workers(client).keys() == {"a-1"}
    pool.wait_for_state("a", "active")

    client.shutdown()
    assert section.wait() == 0


@pytest.mark.core
def test_all_sections_hash_alike_though_no_seed_was_set(pool, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    pool.section("first", 2, leads=True)
    pool.section("second", 1)
    client = pool.client(2)
    hashes = {
        *client.run(lambda: hash("text")).values(),
        client.run_on_scheduler(lambda: hash("text")),
    }
    assert len(hashes) == 1
