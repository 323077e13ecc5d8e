"""Wide tasks whose programs are real MPI jobs, on one node. tests/slurm has them on two."""

import os
import signal
import subprocess

import pytest
from harness.waiting import TIMEOUT

import elastic_mpi

pytestmark = pytest.mark.core

GPUS = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}


def test_a_program_gets_just_its_ranks_cores_and_gpus_and_its_failures_are_its_own(
    pool, gate, programs
):
    pool.coordinator()
    pool.section("two", 2, "--gpus-per-worker", "1", env=GPUS)
    client = pool.client(workers=2)
    gate.open()
    cpus = sorted(os.sched_getaffinity(0))

    good = programs.submit(client, "good", "mpi", "daemon", ":", "-n", ranks=2)
    assert good.result(TIMEOUT) == (0, "good on 2")
    first, second = sorted(programs.starts("good"), key=lambda start: start["rank"])
    assert [first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]] == ["GPU-a", "GPU-b"]
    assert sorted(first["cpus"] + second["cpus"]) == cpus or len(cpus) == 1

    threaded = programs.submit(client, "threaded", ranks=2, mpi=False)
    assert threaded.result(TIMEOUT) == (0, "threaded on 1")
    [whole] = programs.starts("threaded")
    assert (whole["cpus"], whole["CUDA_VISIBLE_DEVICES"]) == (cpus, "GPU-a,GPU-b")
    assert int(whole["OMP_NUM_THREADS"]) == 2 * int(first["OMP_NUM_THREADS"])

    for name, how, code in [("abort", "aborts", 7), ("exit", "exits", 3)]:
        future = programs.submit(client, name, "mpi", how, "daemon", ranks=2, check=True)
        error = future.exception(TIMEOUT)
        assert isinstance(error, subprocess.CalledProcessError) and error.returncode == code
        assert len(programs.starts(name)) == 2
    lazy = programs.submit(client, "lazy", ranks=2, launcher="true")  # It starts no rank.
    assert lazy.result(TIMEOUT) == (-signal.SIGKILL, "")
    assert programs.living(programs.starts()) == []
    assert pool.history().totals.attempts == {"raised": 2}


def test_the_loss_of_any_rank_ends_the_whole_program_and_costs_no_retry(pool, gate, programs):
    pool.coordinator()
    pool.section("two", 2)
    client = pool.client(workers=2)
    slow = programs.submit(client, "slow", "mpi", "daemon", ranks=2, timeout=3)
    assert isinstance(slow.exception(TIMEOUT), subprocess.TimeoutExpired)
    assert programs.living(programs.starts()) == []

    future = programs.submit(client, "long", "mpi", "daemon", ranks=2)
    for attempt, local_rank in enumerate((1, 0), 1):
        starts = programs.wait_for_starts(2 * attempt, "long")
        workers = dict(client.run(lambda: (elastic_mpi.local_rank(), os.getpid())).values())
        os.kill(workers[local_rank], signal.SIGKILL)
        programs.wait_for_end(starts)
    gate.open()
    assert future.result(TIMEOUT) == (0, "long on 2")
    assert len(programs.starts("long")) == 6 and programs.living(programs.starts()) == []


def test_in_a_drain_a_program_keeps_all_its_ranks_and_each_hears_the_warning(pool, gate, programs):
    pool.coordinator()
    section = pool.section("old", 4)
    client = pool.client(workers=4)
    finisher = programs.submit(client, "finisher", "mpi", ranks=2)
    saver = programs.submit(client, "saver", "mpi", "saves", ranks=2, warning_signal="USR1")
    programs.wait_for_starts(4)
    section.signal(signal.SIGUSR1)
    programs.wait_for_end(programs.starts("saver"))
    assert len(list(gate.folder.glob("saved-saver-*"))) == 2

    pool.section("new", 2)
    programs.wait_for_starts(4, "saver")
    gate.open()
    assert client.gather([finisher, saver]) == [(0, "finisher on 2"), (0, "saver on 2")]
    assert len(programs.starts("finisher")) == 2 and section.wait() == 0
