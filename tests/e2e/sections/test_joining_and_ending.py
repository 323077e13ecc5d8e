"""Sections find their pool in any order, and nothing is left when they end."""

import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from distributed.comm import CommClosedError
from harness.pool import ELASTIC_MPI, mpirun
from harness.waiting import wait_until

from elastic_mpi.doctor.job_findings import diagnose_failed_join


def assert_ends_cleanly(*sections):
    for section in sections:
        assert section.wait() == 0
        assert "Traceback" not in section.output
        wait_until(lambda ended=section: not ended.family(), "its processes to end")


@pytest.mark.core
def test_three_launches_in_any_order_make_one_pool(pool):
    flags = ("--worker-class", "distributed.Worker")
    sections = [pool.section(name, 2, *flags) for name in ("section2", "section3")]
    sections[0].wait_for_output("scheduler.json does not exist")
    sections.append(pool.section(None, 2, *flags, leads=True))
    assert pool.cli("wait", "--workers", "5").code == 0
    client = pool.client()
    names = {worker["name"] for worker in client.scheduler_info(-1)["workers"].values()}
    assert names == {"dask_mpi-1", "section2-0", "section2-1", "section3-0", "section3-1"}
    assert client.gather(client.map(abs, range(-20, 0))) == list(range(20, 0, -1))
    client.shutdown()
    assert_ends_cleanly(*sections)
    assert not pool.scheduler_file.exists()
    assert len(sections[1].output.splitlines()) <= 4


def test_a_section_reads_on_through_empty_torn_and_stale_files(pool):
    earlier = pool.coordinator()
    stale = pool.scheduler_file.read_text()
    earlier.kill_all()
    sections = []
    for name, text, words in [
        ("empty", "", "is empty"),
        ("torn", stale[:40], "half-written"),
        ("stale", stale, "does not answer"),
    ]:
        pool.scheduler_file.write_text(text)
        sections.append(pool.section(name, 1))
        sections[-1].wait_for_output(words)
    pool.coordinator()
    pool.client(3)
    assert pool.cli("stop").code == 0
    assert_ends_cleanly(*sections)


def test_a_section_gives_up_after_the_death_timeout_and_says_so_once(pool):
    section = pool.section("alone", 3, "--death-timeout", "1s")
    assert section.wait() != 0
    assert section.output.count("Gave up waiting for a coordinator") == 1
    assert "Traceback" not in section.output


def test_the_doctor_reads_from_a_real_log_what_its_section_has_lacked(pool, tmp_path):
    def diagnosis(name):
        section = pool.section(name, 1, "--death-timeout", "1s")
        assert section.wait() != 0
        return next(diagnose_failed_join("It ended", str(section.log), tmp_path)).check

    assert diagnosis("early") == "state folder"
    pool.coordinator().kill_all()
    assert diagnosis("late") == "coordinator"


def test_a_dropped_first_connection_is_retried(pool):
    pool.coordinator()
    published = pool.scheduler_file.read_text()
    with socket.create_server(("127.0.0.1", 0)) as rude:
        rude.settimeout(60)
        contact = json.loads(published)
        contact["elastic-mpi"]["control"] = f"tcp://127.0.0.1:{rude.getsockname()[1]}"
        pool.scheduler_file.write_text(json.dumps(contact))
        pool.section("patient", 1)
        for _ in range(2):
            rude.accept()[0].close()
    pool.scheduler_file.write_text(published)
    assert pool.client(1).submit(abs, -1).result(60) == 1


def test_a_second_coordinator_leaves_a_live_pool_alone(pool):
    pool.coordinator()
    before = pool.scheduler_file.read_bytes()
    second = pool.processes.run("second", [ELASTIC_MPI, "coordinator", *pool.flags])
    assert second.code != 0
    assert "already running" in second.output
    assert pool.scheduler_file.read_bytes() == before


def test_stop_ends_sections_that_are_starting_but_not_the_next_pools(pool, gate):
    coordinator = pool.coordinator()
    busy = pool.section("busy", 1)
    future = pool.client(1).submit(gate.hold_the_gil, 0)
    gate.wait_for_starts(1)
    starting = pool.section("starting", 2)
    wait_until(lambda: len(starting.family()) >= 3, "its ranks to exist")
    starting.signal_all(signal.SIGSTOP)
    assert pool.cli("stop").code == 0
    starting.signal_all(signal.SIGCONT)
    assert_ends_cleanly(coordinator, busy, starting)
    del future

    early = pool.section("early", 1)
    early.wait_for_output("is waiting")
    pool.coordinator()
    pool.wait_for_state("early", "active")


def test_an_idle_section_leaves_and_a_busy_one_stays(pool, gate):
    pool.coordinator()
    client = pool.client()
    future = client.submit(gate.hold, 0)
    busy = pool.section("busy", 1, "--idle-exit", "2s")
    gate.wait_for_starts(1)
    assert_ends_cleanly(pool.section("idle", 1, "--idle-exit", "2s"))
    assert pool.history().sections["busy"].state == "active"
    gate.open()
    assert_ends_cleanly(busy)
    assert future.result(60) == 0


@pytest.mark.core
@pytest.mark.parametrize("ending", ["SIGINT to mpirun", "SIGKILL to mpirun", "SIGKILL to ranks"])
def test_no_process_outlives_its_section(pool, gate, ending):
    def start_daemons():
        subprocess.Popen(["sleep", "150"])
        subprocess.Popen(["sleep", "150"], start_new_session=True)
        subprocess.run("sleep 150 &", shell=True)
        return gate.hold_the_gil(0)

    pool.coordinator()
    section = pool.section("one", 1)
    client = pool.client(1)
    future = client.submit(start_daemons)
    rank = psutil.Process(gate.wait_for_starts(1)[0].pid).parent()

    def pipes():
        with contextlib.suppress(FileNotFoundError):  # One of its timers has just been renewed.
            names = {os.readlink(f"/proc/{rank.pid}/fd/{fd}") for fd in signalling(rank)}
            return {name for name in names if name.startswith("pipe")}
        return ()

    if "SIGKILL" in ending:  # MPICH passes that on to the ranks at once.
        # The rank looks for new process groups ten times a second, and arms a pipe for each.
        wait_until(lambda: len(pipes()) == 2, "the rank to see the daemon")
    if ending == "SIGKILL to ranks":
        rank.kill()
    else:
        section.signal(signal.Signals[ending.split()[0]])
    wait_until(lambda: not section.family(), "all its processes to end", timeout=15)
    assert not future.done()


def signalling(process):
    for fd in os.listdir(f"/proc/{process.pid}/fdinfo"):
        try:
            with open(f"/proc/{process.pid}/fdinfo/{fd}") as info:
                flags = int(info.read().split("flags:")[1].split()[0], 8)
        except FileNotFoundError:
            continue
        if flags & os.O_ASYNC:
            yield fd


@pytest.mark.core
def test_a_task_may_use_mpi_and_fork(pool):
    command = [*map(str, mpirun(2)), sys.executable, "-c"]

    def import_mpi():
        from mpi4py import MPI

        return MPI.COMM_WORLD.Get_size()

    def call_mpirun():
        program = "from mpi4py import MPI; print(MPI.COMM_WORLD.size, end='')"
        return subprocess.run([*command, program], capture_output=True, text=True).stdout

    def fork_a_pool():
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as children:
            return children.map(abs, [-1, -2])

    pool.coordinator()
    pool.section("one", 2)
    client = pool.client(2)
    assert client.submit(call_mpirun).result(60) == "22"
    assert client.submit(fork_a_pool).result(60) == [1, 2]
    assert client.submit(import_mpi).result(60) == 1


def test_defaults_come_from_the_ranks_share_of_the_job(pool, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    pool.coordinator()
    limited = ["sh", "-c", 'ulimit -Sn 512; exec "$@"', "sh"]
    argv = [*limited, *mpirun(2), ELASTIC_MPI, *pool.flags, "--no-scheduler"]
    pool.processes.start("shares", argv, {"SLURM_MEM_PER_NODE": "1000", "SLURM_CPUS_ON_NODE": "2"})
    client = pool.client(2)
    for worker in client.scheduler_info()["workers"].values():
        assert (worker["nthreads"], worker["memory_limit"]) == (1, 500 * 2**20)
    assert client.submit(os.getenv, "OPENBLAS_NUM_THREADS").result(60) == "1"
    soft, hard = client.submit(resource.getrlimit, resource.RLIMIT_NOFILE).result(60)
    assert soft == hard


def test_a_worker_may_pass_its_share_until_the_job_nears_its_limit(pool, gate):
    def hoard(task, megabytes):
        held = b"x" * (megabytes * 2**20)
        gate.hold(task)
        return len(held) // 2**20

    pool.coordinator(env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"})
    pool.section("shares", 2, env={"SLURM_MEM_PER_NODE": "1400"})
    client = pool.client(2)
    gate.open("alone")
    assert client.submit(hoard, "alone", 800).result(60) == 800

    small = client.submit(hoard, "small", 350, workers="shares-0")
    gate.wait_for_starts(1, "small")
    large = client.submit(hoard, "large", 900, workers="shares-1")
    assert "the largest worker" in large.exception(60).__notes__[0]
    gate.open()
    assert small.result(60) == 350


def test_the_coordinators_rank_outlasts_its_sections_workers(pool, gate):
    lead = pool.section("lead", 2, "--inclusive-workers", leads=True)
    assert pool.cli("wait", "--workers", "2").code == 0
    futures = pool.client().map(gate.hold, range(2))
    for start in gate.wait_for_starts(2):
        psutil.Process(start.pid).parent().send_signal(signal.SIGUSR1)
    pool.wait_for_state("lead", "draining")
    gate.open()
    assert_ends_cleanly(lead)
    del futures
    status = json.loads(pool.cli("status", "--json").output)
    assert [section["state"] for section in status["sections"]] == ["left"]
    assert not pool.scheduler_file.with_name("scheduler.json.stopped").exists()


def test_a_signalled_coordinator_ends_though_its_workers_are_frozen_or_hang_up(pool):
    def hang_up_at_the_goodbye(dask_scheduler):
        """Stand in for a worker that closes just then, which is a narrow race."""

        async def close():
            raise CommClosedError

        next(iter(dask_scheduler.stream_comms.values())).close = close

    def flood(dask_scheduler):
        for address in dask_scheduler.workers:
            dask_scheduler.worker_send(address, {"op": "keep-alive", "ballast": bytes(2**26)})

    for trouble in (hang_up_at_the_goodbye, flood):
        coordinator = pool.coordinator()
        section = pool.section("one", 1)
        client = pool.client(1)
        section.signal_all(signal.SIGSTOP)
        client.run_on_scheduler(trouble)
        client.close()
        coordinator.signal(signal.SIGTERM)
        assert coordinator.wait(15) == 0
        assert "Traceback" not in coordinator.output
        section.kill_all()
